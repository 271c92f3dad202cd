//! The configuration key `tools`.

use std::collections::BTreeMap;

use anyhow::ensure;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{approval::ApprovalRule, yaml::checked};

/// A command tool or, without `command`, the policy for a tool of a worker or an MCP server.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ToolConfig {
    /// A program and its arguments. It reads JSON on stdin and prints its result.
    #[serde(deserialize_with = "checked::deserialize_command")]
    pub command: Option<Vec<String>>,
    /// Environment variables to set for the command.
    #[serde(deserialize_with = "checked::deserialize_env")]
    pub env: BTreeMap<String, String>,
    /// The server's environment variables that the command inherits.
    #[serde(deserialize_with = "checked::deserialize_variables")]
    pub pass_env: Vec<String>,
    /// The maximum number of concurrent processes of the command per server.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub concurrency: Option<u32>,
    /// The rate limit for its calls, shared by all servers and tenants.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub requests_per_min: Option<u32>,
    pub description: Option<String>,
    /// A JSON Schema for the arguments.
    #[serde(deserialize_with = "checked::deserialize_schema")]
    pub parameters: Option<serde_json::Value>,
    pub delivery: Option<Delivery>,
    pub requires_approval: Option<ApprovalRule>,
    /// Whether a run's calls to it are made one at a time, in the order of their requests.
    #[serde(deserialize_with = "checked::deserialize_present")]
    pub sequential: Option<bool>,
    /// The only tenants that may use it.
    pub tenants: Option<Vec<String>>,
    #[serde(deserialize_with = "checked::deserialize_seconds")]
    pub timeout_s: Option<f64>,
    #[serde(deserialize_with = "checked::deserialize_lease_seconds")]
    pub lease_ttl_s: Option<f64>,
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub max_attempts: Option<u32>,
    /// An approval that is not answered in this time is denied.
    #[serde(deserialize_with = "checked::deserialize_seconds")]
    pub approval_expiry_s: Option<f64>,
}

impl ToolConfig {
    /// Whether a tool would be less protected without this entry.
    pub fn is_restrictive(&self) -> bool {
        !matches!(self.requires_approval, None | Some(ApprovalRule::Constant(false)))
            || self.sequential == Some(true)
            || self.delivery == Some(Delivery::AtMostOnce)
            || self.tenants.is_some()
            || self.parameters.is_some()
    }

    pub(super) fn validate_fields(&self) -> anyhow::Result<()> {
        let is_policy_only =
            self.env.is_empty() && self.pass_env.is_empty() && self.concurrency.is_none();
        ensure!(
            self.command.is_some() || is_policy_only,
            "`env`, `pass_env` and `concurrency` need a `command`"
        );
        Ok(())
    }
}

/// Whether a call is retried after a lost attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Delivery {
    AtMostOnce,
    AtLeastOnce,
}
