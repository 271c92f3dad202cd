//! The configuration key `retention`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error as _};

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RetentionPolicy {
    /// How long after its end a run is erased, such as `30d`.
    #[serde(deserialize_with = "deserialize_duration")]
    #[schemars(with = "String")]
    pub older_than: Duration,
    /// Delete instead of scrubbing.
    #[serde(default)]
    pub delete: bool,
    /// If absent, the policy applies to each tenant that has no policy of its own.
    pub tenant: Option<String>,
}

fn deserialize_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let text = String::deserialize(deserializer)?;
    // `m` parses as minutes, so a user who meant months would have runs erased far too early.
    if text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "m") {
        return Err(D::Error::custom("`m` could be misread: write `min` or `months`"));
    }
    humantime::parse_duration(&text).map_err(D::Error::custom)
}

/// How long the runs of `tenant` are retained before deletion or, if `delete` is false, scrubbing.
pub fn get_retention_period(
    policies: &[RetentionPolicy],
    tenant: &str,
    delete: bool,
) -> Option<Duration> {
    let policy_tenant =
        policies.iter().any(|policy| policy.tenant.as_deref() == Some(tenant)).then_some(tenant);
    let is_applicable = |policy: &&RetentionPolicy| {
        policy.tenant.as_deref() == policy_tenant && policy.delete == delete
    };
    policies.iter().filter(is_applicable).map(|policy| policy.older_than).min()
}
