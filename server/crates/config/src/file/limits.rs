//! The configuration key `limits`.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use runlog_common::bounds::check_budget;
use runlog_proto::{Money, catalog::Budget};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::yaml::checked;

#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct LimitsConfig {
    /// The default limits, applied to each tenant separately.
    #[serde(deserialize_with = "checked::deserialize_or_default")]
    default: Limits,
    /// Overrides by tenant. Each field that is set replaces the default.
    #[serde(deserialize_with = "checked::deserialize_named_map")]
    tenants: BTreeMap<String, Limits>,
}

/// An absent field sets no limit.
#[derive(Clone, Copy, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The request rate limit on each server. Workers' calls are not counted.
    pub requests_per_s: Option<f64>,
    /// The maximum burst of requests. The default is `requests_per_s`.
    #[serde(deserialize_with = "checked::deserialize_count")]
    pub burst: Option<u32>,
    /// Includes child runs and sessions.
    pub max_open_runs: Option<u64>,
    /// Per UTC day.
    pub daily_tokens: Option<u64>,
    pub daily_cost: Option<Money>,
    /// Per UTC month.
    pub monthly_tokens: Option<u64>,
    pub monthly_cost: Option<Money>,
    /// Spend limits for each of the tenant's users.
    pub per_user: SpendLimits,
    /// The maximum budget of a run or a turn.
    pub budget: Budget,
}

/// An absent field sets no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SpendLimits {
    /// Per UTC day.
    pub daily_tokens: Option<u64>,
    pub daily_cost: Option<Money>,
    /// Per UTC month.
    pub monthly_tokens: Option<u64>,
    pub monthly_cost: Option<Money>,
}

impl SpendLimits {
    pub fn is_unlimited(&self) -> bool {
        *self == Self::default()
    }

    fn with_defaults(self, defaults: Self) -> Self {
        Self {
            daily_tokens: self.daily_tokens.or(defaults.daily_tokens),
            daily_cost: self.daily_cost.or(defaults.daily_cost),
            monthly_tokens: self.monthly_tokens.or(defaults.monthly_tokens),
            monthly_cost: self.monthly_cost.or(defaults.monthly_cost),
        }
    }
}

impl LimitsConfig {
    pub fn get_limits(&self, tenant: &str) -> &Limits {
        self.tenants.get(tenant).unwrap_or(&self.default)
    }

    pub(super) fn list_tenants(&self) -> Vec<String> {
        self.tenants.keys().cloned().collect()
    }

    pub(super) fn normalize_and_validate(&mut self) -> anyhow::Result<()> {
        self.default.validate_fields().context("default")?;
        for (name, tenant_limits) in &mut self.tenants {
            *tenant_limits = tenant_limits.with_defaults(self.default);
            tenant_limits.validate_fields().with_context(|| format!("tenants.{name}"))?;
        }
        Ok(())
    }
}

impl Limits {
    /// The spend limits of the tenant as a whole.
    pub fn get_spend_limits(&self) -> SpendLimits {
        let Self { daily_tokens, daily_cost, monthly_tokens, monthly_cost, .. } = *self;
        SpendLimits { daily_tokens, daily_cost, monthly_tokens, monthly_cost }
    }

    /// Whether the tenant or its users have a spend limit.
    pub fn has_spend_limit(&self) -> bool {
        !(self.get_spend_limits().is_unlimited() && self.per_user.is_unlimited())
    }

    fn with_defaults(self, defaults: Self) -> Self {
        Self {
            requests_per_s: self.requests_per_s.or(defaults.requests_per_s),
            burst: self.burst.or(defaults.burst),
            max_open_runs: self.max_open_runs.or(defaults.max_open_runs),
            daily_tokens: self.daily_tokens.or(defaults.daily_tokens),
            daily_cost: self.daily_cost.or(defaults.daily_cost),
            monthly_tokens: self.monthly_tokens.or(defaults.monthly_tokens),
            monthly_cost: self.monthly_cost.or(defaults.monthly_cost),
            per_user: self.per_user.with_defaults(defaults.per_user),
            budget: self.budget.or(defaults.budget),
        }
    }

    fn validate_fields(&self) -> anyhow::Result<()> {
        ensure!(
            self.requests_per_s.is_none_or(|rate| (0.001..=1e9).contains(&rate)),
            "`requests_per_s` must be between 0.001 and a billion"
        );
        ensure!(
            self.burst.is_none() || self.requests_per_s.is_some(),
            "`burst` needs `requests_per_s`"
        );
        Ok(check_budget(&self.budget)?)
    }
}
