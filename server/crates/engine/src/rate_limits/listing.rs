//! The RPC `ListRateLimits`.

use std::collections::BTreeMap;

use runlog_agent::{format_model_queue, format_tool_queue, split_queue};
use runlog_common::{codec::decode, error::Result, kv::KeyRange};
use runlog_config::Config;
use runlog_kernel::state::keys;
use runlog_proto::v1;

use super::{LimitId, allowance::Allowance, sync::PAGE_SIZE};
use crate::{Caller, Engine};

/// The response must fit in one message.
const MAX_LIMITS: usize = 2_000;

/// Each tool, provider and model of `config`, whether or not it has a limit.
fn list_configured_ids(config: &Config) -> Vec<LimitId> {
    let build_id =
        |queue, model: &str| LimitId { queue, model: model.into(), tenant: String::new() };
    let mut ids =
        Vec::from_iter(config.tools.keys().map(|name| build_id(format_tool_queue(true, name), "")));
    for (name, provider) in &config.providers {
        let models = provider.models.keys().map(String::as_str).chain([""]);
        ids.extend(models.map(|model| build_id(format_model_queue(true, name), model)));
    }
    ids
}

impl Engine {
    pub async fn list_rate_limits(
        &self,
        _: &Caller,
        _: v1::ListRateLimitsRequest,
    ) -> Result<v1::ListRateLimitsResponse> {
        let config = self.config();
        // A limit has no stored allowance before its first call.
        let ids = list_configured_ids(&config).into_iter();
        let mut allowances = Vec::from_iter(ids.map(|id| (id, Allowance::new())));
        let full_range = KeyRange::from_prefix(&keys::rate_allowances_prefix());
        let mut range = full_range.clone();
        while range.begin < range.end {
            for (key, value) in self.db.read_page(&mut range, PAGE_SIZE).await? {
                let (queue, model, tenant) = keys::unpack_suffix(&full_range, &key)?;
                allowances.push((LimitId { queue, model, tenant }, decode(&value)?));
            }
        }
        // A name can have an allowance for its built-in queue and another for its workers' queue.
        // The one that was used last applies.
        allowances.sort_by_key(|(_, allowance)| allowance.updated_at);
        let mut limits = BTreeMap::new();
        for (id, mut allowance) in allowances {
            let (rates, now) = (id.get_rates(&config), self.read_rate_clock(allowance.updated_at));
            allowance.refill(rates, now, 0.0);
            let ((_, kind, name), usage) = (split_queue(&id.queue), allowance.sum_recent_usage());
            let build_usage = |limit: Option<u32>, used: f64| {
                limit
                    .map(|limit_per_min| v1::RateUsage { limit_per_min, used: used.round() as u64 })
            };
            let limit = v1::RateLimit {
                kind: kind.into(),
                name: name.into(),
                model: id.model.clone(),
                tenant: id.tenant.clone(),
                requests: build_usage(rates.requests_per_min, usage.requests),
                tokens: build_usage(rates.tokens_per_min, usage.tokens),
                throttled: allowance.throttle.is_some(),
                paused_ms: allowance
                    .throttle
                    .map_or(0, |throttle| throttle.resume_at.saturating_sub(now)),
            };
            if limit.requests.is_some() || limit.tokens.is_some() || limit.throttled {
                limits.insert([&*id.tenant, kind, name, &*id.model].map(String::from), limit);
            }
        }
        Ok(v1::ListRateLimitsResponse { limits: limits.into_values().take(MAX_LIMITS).collect() })
    }
}
