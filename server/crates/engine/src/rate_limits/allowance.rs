//! The stored state of one rate limit: a token bucket from which servers lease blocks.
//!
//! A block is leased whenever the bucket has no debt, and may leave it in debt. So a large call never
//! starves, and a bucket at its limit is written about ten times a second, however many servers there are.

use runlog_common::Millis;
use runlog_kernel::MAX_WAIT_BEFORE_FALLBACK_MS;
use serde::{Deserialize, Serialize};

/// The bucket holds this many seconds of its rate.
const BURST_S: f64 = 1.0;
const BLOCK_S: f64 = 0.1;
/// The use of the last minute is kept in intervals of this length.
const USAGE_INTERVAL_MS: Millis = 2_000;
const USAGE_INTERVAL_COUNT: u64 = 30;

const DEFAULT_PAUSE_MS: Millis = 1_000;
const MIN_PAUSE_MS: Millis = 250;
/// One response must not stop every caller for long. The call that received it waits in full.
const MAX_PAUSE_MS: Millis = 60_000;
/// Without a known request rate, a model resumes at this rate, which doubles every second.
const PROBE_RATE: f64 = 10.0;
const PROBE_DURATION_MS: Millis = 10_000;
/// From a known rate, it resumes at this fraction and recovers slowly.
const DECREASE_FACTOR: f64 = 0.7;
const RECOVERY_DOUBLING_MS: Millis = 20_000;
pub const RECOVERY_DURATION_MS: Millis = 120_000;
const MIN_RATE: f64 = 0.5;
/// A model is unavailable after this many pauses that each began soon after the previous one.
const MAX_CONSECUTIVE_PAUSES: u32 = 3;
const CONSECUTIVE_PAUSE_GAP_MS: Millis = 3_000;

/// The configured limits.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Rates {
    pub requests_per_min: Option<u32>,
    pub tokens_per_min: Option<u32>,
}

/// Leaves space for a burst, so that no minute has more than `per_min`.
fn convert_to_per_s(per_min: u32) -> f64 {
    f64::from(per_min) / (60.0 + BURST_S)
}

fn count_block_requests(per_s: f64) -> f64 {
    (per_s * BLOCK_S).floor().max(1.0)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amount {
    pub requests: f64,
    pub tokens: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Allowance {
    pub updated_at: Millis,
    /// Negative amounts are debt.
    level: Amount,
    pub throttle: Option<Throttle>,
    /// What was leased and not returned in each recent interval, by the interval's number.
    #[serde(default)]
    recent_usage: Vec<(u64, Amount)>,
}

/// The reaction to a provider's 429: a pause, and then a request rate that rises.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Throttle {
    pub resume_at: Millis,
    /// Requests a second, at `resume_at`.
    initial_rate: f64,
    is_probing: bool,
    consecutive_pause_count: u32,
}

impl Throttle {
    fn get_rate(&self, now: Millis) -> f64 {
        let doubling_ms = if self.is_probing { 1_000 } else { RECOVERY_DOUBLING_MS };
        self.initial_rate * (now.saturating_sub(self.resume_at) as f64 / doubling_ms as f64).exp2()
    }

    fn has_expired(&self, now: Millis) -> bool {
        let duration_ms = if self.is_probing { PROBE_DURATION_MS } else { RECOVERY_DURATION_MS };
        now >= self.resume_at + duration_ms
    }

    /// Whether calls that have a fallback model should not wait.
    pub fn is_outage(&self, now: Millis) -> bool {
        self.resume_at > now + MAX_WAIT_BEFORE_FALLBACK_MS
            || (self.resume_at > now && self.consecutive_pause_count >= MAX_CONSECUTIVE_PAUSES)
    }
}

pub fn calculate_pause_ms(retry_after_ms: Millis) -> Millis {
    match retry_after_ms {
        0 => DEFAULT_PAUSE_MS,
        _ => retry_after_ms.clamp(MIN_PAUSE_MS, MAX_PAUSE_MS),
    }
}

impl Allowance {
    /// A bucket that is full at its first refill.
    pub fn new() -> Self {
        Self { updated_at: 0, level: Amount::default(), throttle: None, recent_usage: Vec::new() }
    }

    fn record_usage(&mut self, amount: Amount) {
        let interval = self.updated_at / USAGE_INTERVAL_MS;
        match self.recent_usage.last_mut() {
            Some((last_interval, sum)) if *last_interval == interval => {
                sum.requests += amount.requests;
                sum.tokens += amount.tokens;
            }
            _ => self.recent_usage.push((interval, amount)),
        }
    }

    /// The use in the minute before `updated_at`.
    pub fn sum_recent_usage(&self) -> Amount {
        let amounts = self.recent_usage.iter().map(|(_, amount)| amount);
        Amount {
            requests: amounts.clone().map(|amount| amount.requests).sum(),
            tokens: amounts.map(|amount| amount.tokens).sum::<f64>().max(0.0),
        }
    }

    /// Requests a second, at `updated_at`.
    fn get_request_rate(&self, rates: Rates) -> Option<f64> {
        let throttled_rate = self.throttle.map(|throttle| throttle.get_rate(self.updated_at));
        rates
            .requests_per_min
            .map(convert_to_per_s)
            .into_iter()
            .chain(throttled_rate)
            .reduce(f64::min)
    }

    /// Advances to `now`, and adds `returned_tokens`, which is negative if calls used more than
    /// they reserved.
    pub fn refill(&mut self, rates: Rates, now: Millis, returned_tokens: f64) {
        let previous_time = std::mem::replace(&mut self.updated_at, now);
        let get_elapsed_s = |start: Millis| now.saturating_sub(start) as f64 / 1e3;
        let resume_at = self.throttle.map_or(0, |throttle| throttle.resume_at);
        self.throttle.take_if(|throttle| throttle.has_expired(now));
        self.recent_usage
            .retain(|(interval, _)| interval + USAGE_INTERVAL_COUNT > now / USAGE_INTERVAL_MS);
        self.record_usage(Amount { requests: 0.0, tokens: -returned_tokens });
        self.level.requests = self.get_request_rate(rates).map_or(0.0, |rate| {
            let capacity = (rate * BURST_S - count_block_requests(rate)).max(0.0);
            (self.level.requests + rate * get_elapsed_s(previous_time.max(resume_at))).min(capacity)
        });
        self.level.tokens = rates.tokens_per_min.map(convert_to_per_s).map_or(0.0, |rate| {
            let level = self.level.tokens + returned_tokens + rate * get_elapsed_s(previous_time);
            // Workers report the usage. A false report must not stop a model for long.
            level.clamp(-rate * 600.0, rate * (BURST_S - BLOCK_S))
        });
    }

    /// Applies a 429.
    pub fn start_pause(&mut self, rates: Rates, pause_ms: Millis) {
        let (now, rate) = (self.updated_at, self.get_request_rate(rates));
        let resume_at = now + pause_ms;
        self.level.requests = 0.0;
        self.throttle = Some(match self.throttle {
            // The call was sent before the pause began, so it says nothing about the lower rate.
            Some(throttle) if now < throttle.resume_at => {
                Throttle { resume_at: resume_at.max(throttle.resume_at), ..throttle }
            }
            previous => {
                // A probe doubles quickly, so the last rate that worked is half of the current one.
                let was_probing = previous.is_some_and(|throttle| throttle.is_probing);
                let factor = if was_probing { 0.5 } else { DECREASE_FACTOR };
                let recent =
                    previous.filter(|throttle| now < throttle.resume_at + CONSECUTIVE_PAUSE_GAP_MS);
                Throttle {
                    resume_at,
                    initial_rate: rate.map_or(PROBE_RATE, |rate| (rate * factor).max(MIN_RATE)),
                    is_probing: rate.is_none(),
                    consecutive_pause_count: 1 + recent
                        .map_or(0, |throttle| throttle.consecutive_pause_count),
                }
            }
        });
    }

    /// Takes a block that covers `shortfall`, or returns how long to wait for one.
    pub fn lease_block(&mut self, rates: Rates, shortfall: Amount) -> Result<Amount, Millis> {
        let request_rate = self.get_request_rate(rates).filter(|_| shortfall.requests > 0.0);
        let token_rate =
            rates.tokens_per_min.map(convert_to_per_s).filter(|_| shortfall.tokens > 0.0);
        let calculate_wait_ms = |level: f64, rate: Option<f64>| {
            rate.map_or(0, |rate| (-level / rate * 1e3).ceil().max(0.0) as Millis)
        };
        let wait_ms = self
            .throttle
            .map_or(0, |throttle| throttle.resume_at.saturating_sub(self.updated_at))
            .max(calculate_wait_ms(self.level.requests, request_rate))
            .max(calculate_wait_ms(self.level.tokens, token_rate));
        if wait_ms > 0 {
            return Err(wait_ms);
        }
        let block = Amount {
            requests: request_rate.map_or(0.0, count_block_requests),
            tokens: token_rate.map_or(0.0, |rate| (rate * BLOCK_S).max(shortfall.tokens)),
        };
        self.level.requests -= block.requests;
        self.level.tokens -= block.tokens;
        self.record_usage(block);
        Ok(block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Millis = 1_800_000_000_000;
    const ONE_REQUEST: Amount = Amount { requests: 1.0, tokens: 0.0 };

    /// Leases all that `allowance` gives for `duration_ms`. Returns each block and its time.
    fn lease_all(
        allowance: &mut Allowance,
        rates: Rates,
        shortfall: Amount,
        duration_ms: Millis,
    ) -> Vec<(Millis, Amount)> {
        let start = allowance.updated_at.max(START);
        let (mut now, mut blocks) = (start, Vec::new());
        while now < start + duration_ms {
            allowance.refill(rates, now, 0.0);
            match allowance.lease_block(rates, shortfall) {
                Ok(block) => blocks.push((now, block)),
                Err(wait_ms) => now += wait_ms,
            }
        }
        blocks
    }

    #[test]
    fn every_minute_is_nearly_full_and_never_over_the_limit() {
        for limit in [1, 3, 60, 500, 10_000, 1_000_000] {
            let rates = Rates { requests_per_min: Some(limit), tokens_per_min: None };
            let blocks = lease_all(&mut Allowance::new(), rates, ONE_REQUEST, 600_000);
            let count_from = |start: Millis, duration_ms| -> f64 {
                let window =
                    blocks.iter().filter(|(time, _)| (start..start + duration_ms).contains(time));
                window.map(|(_, block)| block.requests).sum()
            };
            let limit = f64::from(limit);
            assert!(blocks.iter().step_by(7).all(|(time, _)| count_from(*time, 60_000) <= limit));
            assert!(count_from(START, 600_000) >= 9.7 * limit, "limit {limit}");
            assert!(blocks.len() < 600 * 20, "{} writes", blocks.len());
        }
    }

    #[test]
    fn recent_usage_is_the_last_minute_without_returned_tokens() {
        let rates = Rates { requests_per_min: Some(600), tokens_per_min: Some(1_000_000) };
        let (mut allowance, call) = (Allowance::new(), Amount { requests: 1.0, tokens: 100.0 });
        lease_all(&mut allowance, rates, call, 180_000);
        let usage = allowance.sum_recent_usage();
        assert!((560.0..=600.0).contains(&usage.requests), "{usage:?}");
        allowance.refill(rates, allowance.updated_at, 5_000.0);
        assert_eq!((usage.tokens - allowance.sum_recent_usage().tokens).round(), 5_000.0);
        allowance.refill(rates, allowance.updated_at + 60_000, 0.0);
        assert_eq!(allowance.sum_recent_usage(), Amount::default());
    }

    #[test]
    fn call_above_the_burst_is_admitted_and_unused_tokens_shorten_the_wait() {
        let rates = Rates { requests_per_min: None, tokens_per_min: Some(61_000) };
        let (mut allowance, call) = (Allowance::new(), Amount { requests: 0.0, tokens: 20_900.0 });
        allowance.refill(rates, START, 0.0);
        assert_eq!(allowance.lease_block(rates, call), Ok(call));
        assert_eq!(allowance.lease_block(rates, call), Err(20_000));
        allowance.refill(rates, START, 15_000.0);
        assert_eq!(allowance.lease_block(rates, call), Err(5_000));
        allowance.refill(rates, START, -3_000.0);
        assert_eq!(allowance.lease_block(rates, call), Err(8_000));
    }

    #[test]
    fn rejections_pause_the_model_and_lower_its_rate_once() {
        let rates = Rates { requests_per_min: Some(6_100), tokens_per_min: None };
        let mut allowance = Allowance::new();
        allowance.refill(rates, START, 0.0);
        (0..50).for_each(|_| allowance.start_pause(rates, 2_000));
        assert_eq!(allowance.lease_block(rates, ONE_REQUEST), Err(2_000));
        assert_eq!(allowance.get_request_rate(rates), Some(70.0));
        allowance.refill(rates, START + 15_000, 0.0);
        assert_eq!(allowance.get_request_rate(rates), Some(100.0));
        allowance.refill(rates, START + 2_000 + RECOVERY_DURATION_MS, 0.0);
        assert_eq!(allowance.throttle, None);
    }

    #[test]
    fn model_without_a_limit_resumes_gradually_and_repeated_pauses_are_an_outage() {
        let (rates, mut allowance) = (Rates::default(), Allowance::new());
        allowance.refill(rates, START, 0.0);
        allowance.start_pause(rates, 1_000);
        let blocks = lease_all(&mut allowance, rates, ONE_REQUEST, 2_000);
        assert_eq!(blocks[0].0, START + 1_000);
        assert!((10..20).contains(&blocks.len()), "{} requests", blocks.len());
        for is_outage in [false, true] {
            let now = allowance.updated_at + 1_000;
            allowance.refill(rates, now, 0.0);
            allowance.start_pause(rates, 1_000);
            assert_eq!(allowance.throttle.unwrap().is_outage(now), is_outage);
        }
    }
}
