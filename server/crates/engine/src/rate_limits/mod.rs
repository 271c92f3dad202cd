//! The rate limits of providers, models and tools. Each has an allowance in the store, and a
//! server's dispatchers admit calls from the blocks that it has leased.

mod allowance;
mod listing;
mod sync;

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use runlog_agent::split_queue;
use runlog_common::{Millis, error::Result};
use runlog_config::Config;
use runlog_kernel::RateFeedback;
use tokio::{sync::Notify, time::Instant};

use self::allowance::{Amount, Rates, calculate_pause_ms};
use crate::Engine;

/// The tokens that a call is expected to use beyond the estimate for its prompt, until one has ended.
const INITIAL_EXTRA_TOKENS: f64 = 256.0;
/// The weight of the latest call in the moving average of that number.
const SMOOTHING_FACTOR: f64 = 0.2;

/// What a call is sent to.
#[derive(Clone, Copy)]
pub struct RateTarget<'a> {
    pub queue: &'a str,
    /// Without its provider. Empty for other calls.
    pub model: &'a str,
    pub tenant: &'a str,
}

/// Identifies an allowance. `model` is empty for a whole provider or a tool. `tenant` is set only
/// for the throttle of a model that a worker serves, whose 429s must not slow other tenants.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct LimitId {
    queue: String,
    model: String,
    tenant: String,
}

fn get_rates(config: &Config, queue: &str, model: &str) -> Rates {
    let rates = match split_queue(queue) {
        (_, "tool", name) => config.tools.get(name).map(|tool| (tool.requests_per_min, None)),
        (_, "model", name) => config.providers.get(name).and_then(|provider| match model {
            "" => Some((provider.requests_per_min, provider.tokens_per_min)),
            _ => provider
                .models
                .get(model)
                .map(|model| (model.requests_per_min, model.tokens_per_min)),
        }),
        _ => None,
    };
    let (requests_per_min, tokens_per_min) = rates.unwrap_or_default();
    Rates { requests_per_min, tokens_per_min }
}

impl LimitId {
    fn get_rates(&self, config: &Config) -> Rates {
        match self.tenant.is_empty() {
            true => get_rates(config, &self.queue, &self.model),
            false => Rates::default(),
        }
    }
}

impl RateTarget<'_> {
    fn build_id(self, model: &str, tenant: &str) -> LimitId {
        LimitId { queue: self.queue.into(), model: model.into(), tenant: tenant.into() }
    }

    /// The allowance that a 429 affects.
    fn get_throttle_id(self) -> LimitId {
        let (is_built_in, ..) = split_queue(self.queue);
        self.build_id(self.model, if is_built_in { "" } else { self.tenant })
    }

    /// Every allowance that may apply, the narrowest first.
    fn list_ids(self) -> Vec<LimitId> {
        let mut ids =
            vec![self.get_throttle_id(), self.build_id(self.model, ""), self.build_id("", "")];
        ids.dedup();
        ids
    }
}

/// This server's state for one allowance.
#[derive(Default)]
struct LocalLimit {
    /// What is left of its blocks.
    balance: Amount,
    /// Reserved tokens minus used tokens, of the calls whose results the store does not have yet.
    unsettled_tokens: f64,
    /// The pause for a 429 that the store does not have yet.
    unstored_pause_ms: Option<Millis>,
    /// The `resume_at` of the throttle. It is 0 until the throttle is stored.
    throttle_version: Option<Millis>,
    paused_until: Option<Instant>,
    is_outage: bool,
    /// No block is available before this time.
    next_lease_at: Option<Instant>,
    /// For a model: the moving average of the tokens that calls use beyond their prompts' estimates.
    extra_tokens: Option<f64>,
    last_synced_at: Option<Instant>,
}

impl LocalLimit {
    /// What one call of `tokens` needs beyond the balance.
    fn calculate_shortfall(&self, rates: Rates, tokens: f64) -> Amount {
        let counts_requests = rates.requests_per_min.is_some() || self.throttle_version.is_some();
        Amount {
            requests: if counts_requests { (1.0 - self.balance.requests).max(0.0) } else { 0.0 },
            tokens: rates.tokens_per_min.map_or(0.0, |_| (tokens - self.balance.tokens).max(0.0)),
        }
    }
}

#[derive(Default)]
pub struct RateLimiter {
    limits: Mutex<BTreeMap<LimitId, LocalLimit>>,
    /// A time of the allowances' shared clock, and when it was current.
    clock_anchor: Mutex<Option<(Millis, Instant)>>,
    sync_requested: Notify,
}

/// What one call has taken from this server's blocks.
#[derive(Default)]
pub struct RatePermit {
    amounts: Vec<(LimitId, Amount)>,
    /// 0 if no token limit applies.
    pub reserved_tokens: u64,
}

/// Why a call cannot start yet.
pub struct RateRefusal {
    pub retry_after: Duration,
    /// Whether it applies to all calls in the queue.
    pub is_queue_wide: bool,
    /// Whether a call that has a fallback model should use it.
    pub is_outage: bool,
}

impl RateLimiter {
    /// It is called for every call, so it allocates nothing unless some model is under a limit.
    pub fn is_limited(&self, config: &Config, target: RateTarget) -> bool {
        let has_rates = |model| get_rates(config, target.queue, model) != Rates::default();
        if has_rates("") {
            return true;
        }
        !target.model.is_empty()
            && (has_rates(target.model) || {
                let limits = self.limits.lock();
                let limit = (!limits.is_empty()).then(|| limits.get(&target.get_throttle_id()));
                limit.flatten().is_some_and(|limit| limit.throttle_version.is_some())
            })
    }

    /// Returns the amounts of a call that did not start.
    pub fn release_permit(&self, permit: RatePermit) {
        let mut limits = self.limits.lock();
        for (id, amount) in permit.amounts {
            let balance = &mut limits.entry(id).or_default().balance;
            balance.requests += amount.requests;
            balance.tokens += amount.tokens;
        }
    }

    fn update_limit<T>(&self, id: &LimitId, update: impl FnOnce(&mut LocalLimit) -> T) -> T {
        update(self.limits.lock().entry(id.clone()).or_default())
    }

    /// The allowances that apply to `target`, with their configured rates.
    fn list_active_limits(&self, config: &Config, target: RateTarget) -> Vec<(LimitId, Rates)> {
        let limits = self.limits.lock();
        let is_throttled =
            |id: &LimitId| limits.get(id).is_some_and(|limit| limit.throttle_version.is_some());
        let ids = target.list_ids().into_iter().map(|id| {
            let rates = id.get_rates(config);
            (id, rates)
        });
        ids.filter(|(id, rates)| *rates != Rates::default() || is_throttled(id)).collect()
    }

    fn estimate_tokens(&self, target: RateTarget, input_tokens: u64) -> f64 {
        let limits = self.limits.lock();
        let extra_tokens =
            limits.get(&target.get_throttle_id()).and_then(|limit| limit.extra_tokens);
        (input_tokens as f64 + extra_tokens.unwrap_or(INITIAL_EXTRA_TOKENS)).ceil().max(1.0)
    }
}

impl Engine {
    /// Takes one request and the expected tokens from every limit of `target`, and leases blocks as
    /// needed.
    pub(crate) async fn acquire_rate_permit(
        &self,
        target: RateTarget<'_>,
        input_tokens: u64,
    ) -> Result<Result<RatePermit, RateRefusal>> {
        let (limiter, config) = (&self.rate_limiter, self.config());
        if !limiter.is_limited(&config, target) {
            return Ok(Ok(RatePermit::default()));
        }
        let limits = limiter.list_active_limits(&config, target);
        let tokens = limiter.estimate_tokens(target, input_tokens);
        for (id, rates) in &limits {
            if let Some(refusal) = self.ensure_balance(id, *rates, tokens).await? {
                return Ok(Err(refusal));
            }
        }
        let mut permit = RatePermit::default();
        for (id, rates) in limits {
            let amount = limiter.update_limit(&id, |limit| {
                let amount = Amount {
                    requests: limit.balance.requests.clamp(0.0, 1.0),
                    tokens: rates.tokens_per_min.map_or(0.0, |_| tokens),
                };
                limit.balance.requests -= amount.requests;
                limit.balance.tokens -= amount.tokens;
                amount
            });
            permit.reserved_tokens = permit.reserved_tokens.max(amount.tokens as u64);
            permit.amounts.push((id, amount));
        }
        Ok(Ok(permit))
    }

    /// Leases a block, unless the balance of `id` covers one call of `tokens`.
    async fn ensure_balance(
        &self,
        id: &LimitId,
        rates: Rates,
        tokens: f64,
    ) -> Result<Option<RateRefusal>> {
        loop {
            let now = Instant::now();
            let (shortfall, refusal) = self.rate_limiter.update_limit(id, |limit| {
                let shortfall = limit.calculate_shortfall(rates, tokens);
                let paused_until = limit.paused_until.filter(|time| *time > now);
                let next_lease_at = limit
                    .next_lease_at
                    .filter(|time| *time > now && shortfall != Amount::default());
                let refusal = paused_until.or(next_lease_at).map(|time| RateRefusal {
                    retry_after: time - now,
                    is_queue_wide: id.model.is_empty(),
                    is_outage: limit.is_outage && paused_until.is_some(),
                });
                (shortfall, refusal)
            });
            // Rounding can leave a fraction of a token uncovered.
            if refusal.is_some() || (shortfall.requests == 0.0 && shortfall.tokens < 0.5) {
                return Ok(refusal);
            }
            self.sync_limit(id, rates, shortfall).await?;
        }
    }

    pub(crate) fn apply_rate_feedback(&self, target: RateTarget, feedback: RateFeedback) {
        let (limiter, throttle_id) = (&self.rate_limiter, target.get_throttle_id());
        match feedback {
            RateFeedback::Settled { reservation, used_tokens } => {
                let (config, used_tokens) = (self.config(), used_tokens as f64);
                for id in target.list_ids() {
                    if id.get_rates(&config).tokens_per_min.is_some() {
                        let unused_tokens = reservation.total_tokens as f64 - used_tokens;
                        limiter.update_limit(&id, |limit| limit.unsettled_tokens += unused_tokens);
                    }
                }
                if used_tokens > 0.0 {
                    let sample = used_tokens.min(u32::MAX.into()) - reservation.input_tokens as f64;
                    limiter.update_limit(&throttle_id, |limit| {
                        let mean = limit.extra_tokens.unwrap_or(sample);
                        limit.extra_tokens = Some(mean + SMOOTHING_FACTOR * (sample - mean));
                        limit.last_synced_at = Some(Instant::now());
                    });
                }
            }
            RateFeedback::Rejected { retry_after_ms } => {
                let pause_ms = calculate_pause_ms(retry_after_ms);
                limiter.update_limit(&throttle_id, |limit| {
                    limit.unstored_pause_ms = limit.unstored_pause_ms.max(Some(pause_ms));
                    limit.throttle_version.get_or_insert(0);
                    limit.balance.requests = 0.0;
                    // The next call stores the pause, and learns how long it is.
                    limit.next_lease_at = None;
                });
            }
        }
        limiter.sync_requested.notify_one();
    }
}
