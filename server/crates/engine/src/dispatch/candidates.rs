//! The queued calls that a poll has found, and the order in which they are served: tenants take
//! turns, and within a tenant a higher priority goes first.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use runlog_common::{Millis, kv::Key};
use runlog_kernel::state::{index::QueuedCall, lane::Lane};
use runlog_proto::catalog::Priority;

/// A waiting lane is served once this many calls of a higher priority have gone before it.
fn get_max_skip_count(priority: Priority) -> u32 {
    if priority == Priority::Low { 16 } else { 8 }
}

pub struct Candidate {
    pub key: Key,
    pub queued_at: Millis,
    pub call: QueuedCall,
}

pub struct LaneCalls {
    pub lane: Lane,
    pub calls: VecDeque<Candidate>,
    /// Whether the lane has more calls, which were not read.
    pub is_truncated: bool,
}

pub struct TenantCalls {
    pub tenant: Arc<str>,
    pub lanes: Vec<LaneCalls>,
}

impl TenantCalls {
    pub fn has_calls(&self) -> bool {
        self.lanes.iter().any(|lane| lane.is_truncated || !lane.calls.is_empty())
    }

    /// Removes the lane at `index`, and the other lanes of its model, which must not get a block
    /// that arrives during this poll. Those with a fallback are kept, since they may not need one.
    pub fn remove_refused_lanes(&mut self, index: usize) {
        let refused_lane = self.lanes.remove(index).lane;
        self.lanes.retain(|LaneCalls { lane, .. }| {
            lane.model != refused_lane.model || (lane.has_fallback && !refused_lane.has_fallback)
        });
    }
}

/// The oldest calls of each lane, with the tenants in round-robin order.
#[derive(Default)]
pub struct Candidates {
    pub by_tenant: Vec<TenantCalls>,
    /// Whether there are calls whose kind of attempt no worker can accept now.
    pub has_skipped_calls: bool,
    /// Whether there are more tenants, which were not read.
    pub has_more_tenants: bool,
}

impl Candidates {
    /// Returns the lane of `call`. Calls must be added in key order.
    pub fn get_or_add_lane(&mut self, call: &QueuedCall) -> &mut LaneCalls {
        if self.by_tenant.last().is_none_or(|calls| calls.tenant != call.run.tenant) {
            self.by_tenant.push(TenantCalls { tenant: call.run.tenant.clone(), lanes: Vec::new() });
        }
        let lanes = &mut self.by_tenant.last_mut().expect("a tenant was added").lanes;
        if lanes.last().is_none_or(|calls| calls.lane != call.lane) {
            let lane = call.lane.clone();
            lanes.push(LaneCalls { lane, calls: VecDeque::new(), is_truncated: false });
        }
        lanes.last_mut().expect("a lane was added")
    }
}

/// For each waiting lane: how many calls of a higher priority were served since its last call.
#[derive(Default)]
pub struct SkipCounts(BTreeMap<Arc<str>, BTreeMap<Lane, u32>>);

impl SkipCounts {
    /// Returns the index of the lane to serve next. `None` if there is no call, or the next one may
    /// not have been read.
    pub fn select_lane(&self, TenantCalls { tenant, lanes }: &TenantCalls) -> Option<usize> {
        if lanes.iter().any(|lane| lane.is_truncated && lane.calls.is_empty()) {
            return None;
        }
        let counts = self.0.get(tenant);
        let ranks =
            lanes.iter().enumerate().filter_map(|(index, LaneCalls { lane, calls, .. })| {
                let skip_count = counts.and_then(|counts| counts.get(lane)).copied().unwrap_or(0);
                let overdue_count = skip_count.checked_sub(get_max_skip_count(lane.priority));
                Some(((overdue_count, lane.priority, Reverse(calls.front()?.queued_at)), index))
            });
        ranks.max().map(|(_, index)| index)
    }

    /// Removes the first call of the lane at `index`, and counts it against the lower lanes.
    pub fn take_call(&mut self, calls: &mut TenantCalls, index: usize) -> Option<Candidate> {
        let candidate = calls.lanes[index].calls.pop_front()?;
        let served_lane = &candidate.call.lane;
        let counts = self.0.entry(calls.tenant.clone()).or_default();
        counts.remove(served_lane);
        for LaneCalls { lane, calls, .. } in &calls.lanes {
            if lane.priority < served_lane.priority && !calls.is_empty() {
                *counts.entry(lane.clone()).or_default() += 1;
            }
        }
        if counts.is_empty() {
            self.0.remove(&calls.tenant);
        }
        Some(candidate)
    }

    /// Forgets the lanes that `candidates` shows to be empty.
    pub fn prune(&mut self, candidates: &Candidates) {
        self.0.retain(|tenant, counts| {
            let Some(calls) = candidates.by_tenant.iter().find(|calls| calls.tenant == *tenant)
            else {
                return candidates.has_more_tenants;
            };
            counts.retain(|lane, _| calls.lanes.iter().any(|calls| calls.lane == *lane));
            !counts.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use runlog_kernel::state::{call::CallKey, index::AttemptKind, keys::RunKey};

    use super::*;

    /// Serves `call_count` calls, one a poll, from lanes that never empty. Returns the first letter
    /// of each one's priority.
    fn serve_calls(priorities: &[Priority], call_count: usize) -> String {
        let mut skip_counts = SkipCounts::default();
        let serve_call = |_| {
            let mut candidates = Candidates::default();
            for (queued_at, &priority) in (0..).zip(priorities) {
                let call = QueuedCall {
                    run: RunKey::new("tenant", "run"),
                    root: "run".into(),
                    call: CallKey::Request(1),
                    attempt_kind: AttemptKind::First,
                    lane: Lane { priority, ..Lane::default() },
                    demand: None,
                };
                let lane = candidates.get_or_add_lane(&call);
                lane.calls.push_back(Candidate { key: Key::new(), queued_at, call });
            }
            skip_counts.prune(&candidates);
            let calls = &mut candidates.by_tenant[0];
            let index = skip_counts.select_lane(calls).unwrap();
            skip_counts.take_call(calls, index).unwrap().call.lane.priority.to_string().remove(0)
        };
        (0..call_count).map(serve_call).collect()
    }

    #[test]
    fn higher_priority_goes_first_and_lower_ones_keep_a_share() {
        use Priority::{High, Low, Normal};
        assert_eq!(serve_calls(&[Low, High], 34), "hhhhhhhhhhhhhhhhl".repeat(2));
        assert_eq!(serve_calls(&[Normal, High], 18), "hhhhhhhhn".repeat(2));
        let order = serve_calls(&[Low, Normal, High], 1_000);
        let [low_count, normal_count] = ['l', 'n'].map(|letter| order.matches(letter).count());
        assert!((50..60).contains(&low_count) && (95..112).contains(&normal_count), "{order}");
    }
}
