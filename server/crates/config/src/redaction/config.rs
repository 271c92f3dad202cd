//! The key `redaction` of the configuration file.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::Deserialize;

use crate::yaml::checked;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct RedactionConfig {
    /// Additional keys whose values are secret. `password`, `token` and similar keys are built in.
    pub keys: Vec<String>,
    /// Additional patterns, by name. A match becomes `[REDACTED:<name>]`.
    #[serde(deserialize_with = "checked::deserialize_named_map")]
    pub patterns: BTreeMap<String, String>,
    /// The built-in keys and patterns to disable, by name.
    pub except: Vec<String>,
}
