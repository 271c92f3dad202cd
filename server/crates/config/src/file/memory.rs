//! The configuration key `memory`.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::yaml::checked;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MemoryConfig {
    pub store: MemoryStoreKind,
    /// The timeout of one attempt, in seconds. The default is 20.
    #[serde(deserialize_with = "checked::deserialize_seconds")]
    pub timeout_s: Option<f64>,
    /// The maximum number of attempts of a retryable operation. The default is 3.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub max_attempts: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MemoryStoreKind {
    /// Stored in the server's store. This is the default.
    #[default]
    BuiltIn,
    /// Stored by a worker.
    Worker,
}

impl MemoryConfig {
    pub fn is_built_in(&self) -> bool {
        self.store == MemoryStoreKind::BuiltIn
    }
}
