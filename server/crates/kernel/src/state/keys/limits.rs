//! The keys of rate limits, spend limits and usage.

use runlog_common::kv::Key;

use super::{NOTIFICATION, pack};

const RATE_ALLOWANCE: u16 = 110;
const THROTTLE: u16 = 111;
const USAGE_JOURNAL: u16 = 112;
const TENANT_USAGE: u16 = 113;
const USER_USAGE: u16 = 114;
const MONTHLY_SPEND: u16 = 115;
const USER_SPEND: u16 = 116;
const ERASED_RUN_USER: u16 = 117;
const OUTCOMES: u16 = 118;

/// Prefix, followed by queue, model and tenant: the allowance of each rate limit.
pub fn rate_allowances_prefix() -> Key {
    pack(RATE_ALLOWANCE)
}

/// Prefix, followed by queue, model and tenant: the models that a provider's 429 has slowed.
pub fn throttles_prefix() -> Key {
    pack(THROTTLE)
}

/// Incremented when a key under [`throttles_prefix`] is written.
pub fn throttle_notification_key() -> Key {
    pack((NOTIFICATION, THROTTLE))
}

/// Prefix, followed by a versionstamp: the spend that is not yet in the aggregates.
pub fn usage_journal_prefix() -> Key {
    pack(USAGE_JOURNAL)
}

/// Prefix, followed by tenant, day, agent and model: the aggregated spend.
pub fn tenant_usage_prefix() -> Key {
    pack(TENANT_USAGE)
}

/// Prefix, followed by tenant, user, day, agent and model: the same spend by user.
pub fn user_usage_prefix() -> Key {
    pack(USER_USAGE)
}

/// Prefix, followed by day and agent: the counts and durations of the runs that have ended.
pub fn outcomes_prefix(tenant: &str) -> Key {
    pack((OUTCOMES, tenant))
}

/// Prefix, followed by month, kind and shard: the counters for the tenant's monthly limits.
pub fn monthly_spend_prefix(tenant: &str) -> Key {
    pack((MONTHLY_SPEND, tenant))
}

/// Prefix, followed by whether the period is a month, its number, the user's hash, kind and shard:
/// the counters for the tenant's `per_user` limits.
pub fn user_spend_prefix(tenant: &str) -> Key {
    pack((USER_SPEND, tenant))
}

/// Prefix, followed by user: the users of whom an unfinished erasure has removed a run.
pub fn erased_run_users_prefix(tenant: &str) -> Key {
    pack((ERASED_RUN_USER, tenant))
}
