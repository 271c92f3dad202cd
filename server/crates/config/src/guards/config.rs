//! The configuration key `guards`. A run is subject to these and to the guards that it started
//! with.

use std::collections::BTreeMap;

use runlog_common::names;
use runlog_proto::guard::{Action, Mode, Stage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::yaml::checked;

/// One of `regex`, `denylist`, `max_length`, `tool_allowlist`, `llm_judge` and `worker`.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GuardConfig {
    pub name: String,
    /// Logged with each verdict. The default is "1".
    pub version: Option<String>,
    /// The default is all four.
    pub stages: Option<Vec<Stage>>,
    /// The tenants whose runs it guards. The default is all.
    pub tenants: Option<Vec<String>>,
    #[serde(default)]
    pub mode: Mode,
    #[serde(default)]
    pub on_error: OnError,
    /// The timeout, in seconds, for a worker or a judge to accept the check, and again for it to
    /// respond. The default is 10 for a worker and 60 for a judge.
    #[serde(default, deserialize_with = "checked::deserialize_seconds")]
    pub timeout_s: Option<f64>,
    /// The action on a match or a violation. The default is `block`.
    pub action: Option<Action>,
    /// The text that `redact` substitutes for a match. The default is `[REDACTED]`.
    pub replacement: Option<String>,

    /// Patterns by category. Matching is case-insensitive.
    pub regex: Option<BTreeMap<String, String>>,
    /// Phrases, matched case-insensitively as whole words.
    pub denylist: Option<Vec<String>>,
    /// The maximum number of characters.
    pub max_length: Option<usize>,
    pub tool_allowlist: Option<AllowlistConfig>,
    pub llm_judge: Option<JudgeConfig>,
    /// A worker implements the guard, under the guard's name.
    #[serde(default)]
    pub worker: bool,
    /// With `auth`, lets a tenant's own worker serve it for that tenant, and not only the shared pool.
    #[serde(default)]
    pub tenants_may_serve: bool,
}

/// The behavior when a guard fails.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum OnError {
    /// Fail closed: block. This is the default.
    #[default]
    Closed,
    /// Fail open: allow.
    Open,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AllowlistConfig {
    pub allowed: Vec<String>,
    /// Tools whose calls need approval.
    pub escalate: Vec<String>,
    /// CEL over `tool` and `arguments`, which must be true for a call to an allowed tool.
    pub arguments: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JudgeConfig {
    /// `provider/model`.
    pub model: String,
    /// What is forbidden, by category.
    pub policies: BTreeMap<String, String>,
    /// Longer text is an error of the guard. The default is 20,000.
    #[serde(default, deserialize_with = "checked::deserialize_count")]
    pub max_chars: Option<usize>,
    /// Parameters that are passed to the provider. No sampling parameter is sent unless it is set
    /// here.
    pub params: Option<BTreeMap<String, Value>>,
}

impl GuardConfig {
    /// Refuses an `escalate` entry that misspells an `allowed` tool, which would run unapproved. Any
    /// other misspelled entry leaves its tool blocked.
    pub fn check_tool_names(&self) -> anyhow::Result<()> {
        let Some(AllowlistConfig { allowed, escalate, .. }) = &self.tool_allowlist else {
            return Ok(());
        };
        for tool in allowed.iter().filter(|tool| !escalate.contains(tool)) {
            let is_misspelled = |entry: &&String| {
                !allowed.contains(entry) && names::is_same_ignoring_style(entry, tool)
            };
            if let Some(entry) = escalate.iter().find(is_misspelled) {
                let guard = &self.name;
                anyhow::bail!(
                    "guards.{guard}: `escalate` has {entry:?}, and `allowed` has {tool:?}: spell them alike"
                );
            }
        }
        Ok(())
    }

    pub fn applies_to_tenant(&self, tenant: &str) -> bool {
        self.tenants.as_ref().is_none_or(|tenants| tenants.iter().any(|name| name == tenant))
    }
}
