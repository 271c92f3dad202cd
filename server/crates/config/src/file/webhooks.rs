//! The configuration key `webhooks`.

use anyhow::ensure;
use runlog_common::{bounds::check_count, names};
use runlog_proto::DEFAULT_TENANT;
use schemars::JsonSchema;
use serde::Deserialize;

use crate::yaml::checked;

/// The prefix of the names of the webhooks' consumer groups. No worker can declare such a name.
pub const WEBHOOK_GROUP_PREFIX: &str = "runlog.webhook.";
const MAX_TYPES: usize = 32;

/// Sends events to a URL, signed as Standard Webhooks specifies.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WebhookConfig {
    #[serde(deserialize_with = "checked::deserialize_required_url")]
    pub url: String,
    /// The event types to send. In a pattern, `*` matches any text.
    pub types: Vec<String>,
    /// The environment variable that contains the signing secret: `whsec_` and base64. Several
    /// secrets, separated by spaces, each give a signature.
    #[serde(deserialize_with = "checked::deserialize_required_variable")]
    pub secret_env: String,
    /// The tenant whose events are sent. The default is `default`.
    pub tenant: Option<String>,
    /// The attempts after which an event is parked. The default is 20.
    #[serde(default, deserialize_with = "checked::deserialize_count")]
    pub max_attempts: Option<u32>,
    /// The timeout of one attempt. The default is 15.
    #[serde(default, deserialize_with = "checked::deserialize_seconds")]
    pub timeout_s: Option<f64>,
    /// The maximum number of concurrent requests, per runlog server. The default is 32.
    #[serde(default, deserialize_with = "checked::deserialize_count")]
    pub concurrency: Option<u32>,
}

pub fn format_webhook_group(name: &str) -> String {
    [WEBHOOK_GROUP_PREFIX, name].concat()
}

impl WebhookConfig {
    pub fn get_tenant(&self) -> &str {
        self.tenant.as_deref().unwrap_or(DEFAULT_TENANT)
    }

    pub fn get_timeout_s(&self) -> f64 {
        self.timeout_s.unwrap_or(15.0)
    }

    pub(super) fn validate_fields(&self, name: &str) -> anyhow::Result<()> {
        let max_name_bytes = names::MAX_NAME_BYTES - WEBHOOK_GROUP_PREFIX.len();
        ensure!(name.len() <= max_name_bytes, "the name has more than {max_name_bytes} bytes");
        names::check_name("tenant", self.get_tenant())?;
        check_count("the number of types", self.types.len(), MAX_TYPES)?;
        for pattern in &self.types {
            names::check_pattern(pattern)?;
            // A misspelled type would silently send nothing.
            let known_types = runlog_proto::catalog::Payload::TYPES.iter().copied();
            ensure!(
                !runlog_proto::ids::is_engine_type(pattern)
                    || known_types.clone().any(|known| runlog_proto::ids::matches(pattern, known)),
                "types: {pattern:?} matches no event type{}",
                names::format_suggestion(pattern, known_types)
            );
        }
        Ok(())
    }
}
