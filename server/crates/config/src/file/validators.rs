//! The configuration key `validators`.

use std::collections::BTreeMap;

use anyhow::ensure;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::{expression::Expression, yaml::checked};

/// One of `schema`, `expression` and `command`, or with none the policy for a worker's validator.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ValidatorConfig {
    /// A JSON Schema that the candidate, parsed as JSON, must match.
    #[serde(deserialize_with = "checked::deserialize_schema")]
    pub schema: Option<serde_json::Value>,
    /// CEL over `candidate` and `context`. It returns a boolean, or `{ok, feedback, score}`.
    pub expression: Option<Expression>,
    /// A program and its arguments. Exit code 0 accepts the candidate, and its output is the
    /// feedback.
    #[serde(deserialize_with = "checked::deserialize_command")]
    pub command: Option<Vec<String>>,
    /// What the command receives on stdin.
    pub stdin: Option<ValidatorInput>,
    /// Environment variables to set for the command.
    #[serde(deserialize_with = "checked::deserialize_env")]
    pub env: BTreeMap<String, String>,
    /// The server's environment variables that the command inherits.
    #[serde(deserialize_with = "checked::deserialize_variables")]
    pub pass_env: Vec<String>,
    /// The maximum number of concurrent processes of the command per server.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub concurrency: Option<u32>,
    #[serde(deserialize_with = "checked::deserialize_seconds")]
    pub timeout_s: Option<f64>,
    #[serde(deserialize_with = "checked::deserialize_lease_seconds")]
    pub lease_ttl_s: Option<f64>,
    /// The maximum number of attempts, when attempts are lost.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub max_attempts: Option<u32>,
    /// The only tenants that may use it.
    pub tenants: Option<Vec<String>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ValidatorInput {
    /// The candidate's text. This is the default.
    Candidate,
    /// `{candidate, validator, context}` as JSON.
    Request,
}

impl ValidatorConfig {
    fn count_kinds(&self) -> usize {
        let kinds = [self.schema.is_some(), self.expression.is_some(), self.command.is_some()];
        kinds.into_iter().filter(|is_set| *is_set).count()
    }

    /// Whether the server executes the validator, rather than a worker.
    pub fn is_built_in(&self) -> bool {
        self.count_kinds() > 0
    }

    pub(super) fn validate_fields(&self) -> anyhow::Result<()> {
        ensure!(self.count_kinds() <= 1, "give only one of `schema`, `expression` and `command`");
        let has_no_process_options =
            self.env.is_empty() && self.pass_env.is_empty() && self.stdin.is_none();
        ensure!(
            self.command.is_some() || has_no_process_options && self.concurrency.is_none(),
            "`stdin`, `env`, `pass_env` and `concurrency` need a `command`"
        );
        if let Some(expression) = &self.expression {
            expression.references().check_variables("expression", &["candidate", "context"])?;
        }
        Ok(())
    }
}
