//! The counts and the latency of ended runs, by day and agent, and the RPC `ListOutcomes`.

use std::collections::BTreeMap;

use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::KeyRange,
};
use runlog_kernel::state::{
    keys,
    spend_limits::convert_to_date,
    usage::{DAY_MS, OutcomeItem},
};
use runlog_proto::{catalog::OutcomeKind, v1};
use serde::{Deserialize, Serialize};

use super::{
    PAGE_SIZE,
    query::{convert_to_days, parse_grouping, parse_page_token, truncate_to_page},
};
use crate::{Caller, Engine};

const MAX_ROWS: usize = 1_000;
/// Durations that agree in this many leading bits share a bucket, so a doubling has 16 buckets.
const SIGNIFICANT_BITS: u32 = 5;

/// A day and an agent. Those that a query does not group by are empty.
type Group = (u64, String);

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct OutcomeSum {
    counts_by_kind: BTreeMap<String, u64>,
    /// The runs that succeeded, by the midpoint of their duration's bucket in milliseconds.
    counts_by_duration: BTreeMap<u64, u64>,
}

fn round_to_bucket(duration_ms: u64) -> u64 {
    let bit_count = u64::BITS - duration_ms.leading_zeros();
    let bucket_width = 1u64 << bit_count.saturating_sub(SIGNIFICANT_BITS);
    duration_ms / bucket_width * bucket_width + bucket_width / 2
}

fn add_counts<K: Ord>(counts: &mut BTreeMap<K, u64>, other_counts: BTreeMap<K, u64>) {
    for (key, count) in other_counts {
        *counts.entry(key).or_default() += count;
    }
}

impl OutcomeSum {
    pub fn add_outcome(&mut self, OutcomeItem { kind, duration_ms, .. }: OutcomeItem) {
        *self.counts_by_kind.entry(kind.to_string()).or_default() += 1;
        if kind == OutcomeKind::Success {
            *self.counts_by_duration.entry(round_to_bucket(duration_ms)).or_default() += 1;
        }
    }

    pub fn add_sum(&mut self, other: Self) {
        add_counts(&mut self.counts_by_kind, other.counts_by_kind);
        add_counts(&mut self.counts_by_duration, other.counts_by_duration);
    }

    /// The shortest duration that `percent` of the successful runs did not exceed.
    fn find_percentile(&self, percent: u64) -> Option<u64> {
        let rank = (self.counts_by_duration.values().sum::<u64>() * percent).div_ceil(100);
        let mut run_count = 0;
        self.counts_by_duration.iter().find_map(|(duration_ms, count)| {
            run_count += count;
            (run_count >= rank).then_some(*duration_ms)
        })
    }

    fn calculate_latency(&self) -> Option<v1::Latency> {
        Some(v1::Latency {
            p50_ms: self.find_percentile(50)?,
            p95_ms: self.find_percentile(95)?,
            p99_ms: self.find_percentile(99)?,
        })
    }
}

impl Engine {
    pub async fn list_outcomes(
        &self,
        caller: &Caller,
        request: v1::ListOutcomesRequest,
    ) -> Result<v1::ListOutcomesResponse> {
        if caller.user.is_some() {
            let message = "outcomes are counted for a whole tenant, and this request is a user's";
            return Err(Error::Rejected(ErrorReason::Denied, message.into()));
        }
        let [by_day, by_agent] = parse_grouping(&request.by, ["day", "agent"])?;
        let days = convert_to_days(request.since, request.until);
        let last_group: Option<Group> = parse_page_token(&request.page_token)?;
        let first_day = last_group.as_ref().map_or(0, |(day, _)| *day).max(days.start);
        let prefix = keys::outcomes_prefix(&caller.tenant);
        let full_range = KeyRange::from_prefix(&prefix);
        let [begin, end] = [first_day, days.end].map(|day| keys::extend(&prefix, day));
        let mut range = KeyRange { begin, end };
        self.aggregate_usage().await?;
        // It keeps one group more than a page, which shows that another page follows.
        let mut sums = BTreeMap::<Group, OutcomeSum>::new();
        while range.begin < range.end && !(by_day && by_agent && sums.len() > MAX_ROWS) {
            for (key, value) in self.db.read_page(&mut range, PAGE_SIZE).await? {
                let (day, agent): Group = keys::unpack_suffix(&full_range, &key)?;
                let group =
                    (if by_day { day } else { 0 }, if by_agent { agent } else { String::new() });
                if last_group.as_ref().is_none_or(|last_group| group > *last_group) {
                    sums.entry(group).or_default().add_sum(decode(&value)?);
                }
                if sums.len() > MAX_ROWS + 1 {
                    sums.pop_last();
                }
            }
        }
        let next_page_token = truncate_to_page(&mut sums, MAX_ROWS);
        let rows = sums.into_iter().map(|((day, agent), sum)| v1::OutcomeRow {
            day: by_day.then(|| convert_to_date(day * DAY_MS).to_string()),
            agent: by_agent.then_some(agent),
            latency: sum.calculate_latency(),
            runs: sum.counts_by_kind,
        });
        Ok(v1::ListOutcomesResponse { rows: rows.collect(), next_page_token })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bucket_is_within_a_32nd_of_the_duration() {
        for duration_ms in (0..5_000).chain([DAY_MS, 365 * DAY_MS, u64::MAX]) {
            assert!(round_to_bucket(duration_ms).abs_diff(duration_ms) <= duration_ms / 32);
        }
    }

    #[test]
    fn percentiles_cover_only_successful_runs_and_survive_merging() {
        let (mut sum, mut other_sum) = (OutcomeSum::default(), OutcomeSum::default());
        sum.add_outcome(OutcomeItem { day: 0, kind: OutcomeKind::Timeout, duration_ms: DAY_MS });
        assert_eq!(sum.calculate_latency(), None);
        for index in 1..=100 {
            let item = OutcomeItem { day: 0, kind: OutcomeKind::Success, duration_ms: index * 100 };
            let target = if index % 3 == 0 { &mut sum } else { &mut other_sum };
            target.add_outcome(item);
        }
        sum.add_sum(other_sum);
        let [p50_ms, p95_ms, p99_ms] = [5_000, 9_500, 9_900].map(round_to_bucket);
        assert_eq!(sum.calculate_latency(), Some(v1::Latency { p50_ms, p95_ms, p99_ms }));
        assert_eq!(sum.counts_by_kind, [("success".into(), 100), ("timeout".into(), 1)].into());
    }
}
