//! Assigns queued calls to this server's workers, within the rate limits and the spend limits. A
//! queue has a dispatcher while a worker serves it.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use futures::future::join_all;
use rand::seq::SliceRandom;
use runlog_common::{
    codec::decode,
    error::Result,
    kv::{Key, KeyRange, Row},
};
use runlog_kernel::{
    Admission, Command, GrantResult, Reply,
    state::{
        index::{AttemptKind, QueuedCall},
        keys::{self, RunKey},
    },
};
use tokio::time::sleep;

use super::{
    candidates::{Candidate, Candidates, SkipCounts},
    spend_check::{SpendCheck, SpendVerdict},
    workers::Queue,
};
use crate::{
    Engine,
    rate_limits::{RatePermit, RateRefusal, RateTarget},
    run_until_cancelled,
};

const MAX_GRANTS_PER_POLL: usize = 256;
/// While a limit holds calls back, few are granted at a time, so a poll reads only this many a lane.
const LIMITED_LANE_SIZE: usize = 16;
/// The delay after a poll that could not grant a call although there seemed to be capacity.
const RETRY_DELAY: Duration = Duration::from_millis(100);
/// While a limit holds calls back, new calls cause at most one poll in this interval.
const LIMITED_POLL_INTERVAL: Duration = Duration::from_millis(20);
/// Dispatchers that share a limit race for its next block. The last winner is this much later, so
/// that it loses to any other. The bucket keeps filling meanwhile.
const YIELD_DELAY: Duration = Duration::from_millis(10);

struct Dispatcher {
    engine: Arc<Engine>,
    queue: Arc<Queue>,
    /// The key at which the round-robin over tenants continues.
    tenant_cursor: Key,
    /// Another server took a call that this one selected, so calls are now selected at random.
    is_contended: bool,
    /// A limit held calls back in the last poll.
    is_limited: bool,
    skip_counts: SkipCounts,
}

/// How many calls a poll may still read from the queue.
struct ScanLimits {
    capacity: usize,
    lane_size: usize,
    retry_capacity: usize,
    last_attempt_capacity: usize,
}

/// The calls that a poll takes from the queue.
#[derive(Default)]
struct Selection {
    calls: Vec<(Candidate, Admission, RatePermit)>,
    /// When a limit may admit a call that it has held back.
    retry_after: Option<Duration>,
}

impl Engine {
    pub(crate) fn start_dispatcher(self: &Arc<Self>, queue: Arc<Queue>) {
        let mut dispatcher = Dispatcher {
            engine: self.clone(),
            queue: queue.clone(),
            tenant_cursor: Key::new(),
            is_contended: false,
            is_limited: false,
            skip_counts: SkipCounts::default(),
        };
        let dispatch_loop = async move {
            loop {
                if dispatcher.poll_queue().await.is_err() {
                    sleep(5 * RETRY_DELAY).await;
                }
            }
        };
        let drain_token = self.drain_token.clone();
        self.spawn_critical("a dispatcher", async move {
            run_until_cancelled(
                &drain_token,
                run_until_cancelled(&queue.close_token, dispatch_loop),
            )
            .await
            .map_or((), drop)
        });
    }
}

impl Dispatcher {
    /// Polls the queue once, and waits until another poll could make progress.
    async fn poll_queue(&mut self) -> Result<()> {
        let (engine, queue) = (self.engine.clone(), self.queue.clone());
        let get_capacity = |attempt_kind| {
            engine.workers.get_free_capacity(&queue, attempt_kind).min(MAX_GRANTS_PER_POLL)
        };
        if get_capacity(AttemptKind::First) == 0 {
            queue.is_starved.store(true, SeqCst);
            // A slot that was freed just before the flag was set sent no notification.
            if get_capacity(AttemptKind::First) == 0 {
                drop(tokio::time::timeout(10 * RETRY_DELAY, queue.poll_requested.notified()).await);
            }
            return Ok(());
        }
        let notification_key = keys::queue_notification_key(&queue.name);
        let version = engine.db.get(&notification_key).await?;
        let free_slot_count = get_capacity(AttemptKind::First);
        let mut candidates = self
            .find_candidates(
                free_slot_count,
                [get_capacity(AttemptKind::Retry), get_capacity(AttemptKind::Last)],
            )
            .await?;
        let Selection { calls, retry_after } =
            self.select_calls(&mut candidates, free_slot_count).await?;
        // Calls that wait for a limit do not need the free slots.
        let has_more = candidates.has_skipped_calls
            || candidates.has_more_tenants
            || candidates.by_tenant.iter().any(|calls| calls.has_calls());
        queue.is_starved.store(has_more, SeqCst);
        self.is_limited = retry_after.is_some();

        let grants = calls.into_iter().map(|(Candidate { key, call, .. }, admission, permit)| {
            let engine = &engine;
            async move {
                let command = Command::GrantLease { queued_call: call, key, admission };
                let reply = engine.execute_command(command).await;
                // After an error, the lease may have been granted.
                if matches!(&reply, Ok(Reply::Grant(result)) if *result != GrantResult::Leased) {
                    engine.rate_limiter.release_permit(permit);
                }
                reply
            }
        });
        let replies = join_all(Vec::from_iter(grants)).await;
        let has_result = |expected| {
            replies
                .iter()
                .any(|reply| matches!(reply, Ok(Reply::Grant(result)) if *result == expected))
        };
        let has_failed = has_result(GrantResult::StillQueued) || replies.iter().any(Result::is_err);
        if !replies.is_empty() {
            self.is_contended =
                has_result(GrantResult::AlreadyDequeued) && engine.db.store.is_shared();
        }
        if has_failed {
            queue.is_starved.store(true, SeqCst);
        }
        let has_returned_permits =
            has_result(GrantResult::Dequeued) || has_result(GrantResult::AlreadyDequeued);
        let has_progressed = has_returned_permits || has_result(GrantResult::Leased);
        if ((has_more || has_failed) && has_progressed) || (self.is_limited && has_returned_permits)
        {
            return Ok(());
        }
        let mut retry_after = retry_after.unwrap_or_default();
        if self.is_limited && has_result(GrantResult::Leased) {
            retry_after += YIELD_DELAY;
        }
        let min_delay = retry_after.min(LIMITED_POLL_INTERVAL);
        if self.is_limited {
            sleep(min_delay).await;
        }
        tokio::select! {
            biased;
            () = sleep(RETRY_DELAY), if has_failed => {}
            () = sleep((retry_after - min_delay).min(10 * RETRY_DELAY)), if self.is_limited => {}
            () = sleep(10 * RETRY_DELAY), if has_more => {}
            () = queue.poll_requested.notified(), if !has_failed => {}
            () = engine.db.store.wait_for_change(&notification_key, version.as_ref()), if !has_failed => {}
        }
        if self.is_contended {
            sleep(Duration::from_millis(engine.generate_random_u64() % 10)).await;
        }
        Ok(())
    }

    fn build_tenant_range(&self, tenant: &str) -> KeyRange {
        KeyRange::from_prefix(&keys::extend(&keys::queue_prefix(&self.queue.name), tenant))
    }

    /// Finds enough calls for `capacity` slots, with at most `retry_capacity` retries and
    /// `last_attempt_capacity` last attempts.
    async fn find_candidates(
        &self,
        capacity: usize,
        [retry_capacity, last_attempt_capacity]: [usize; 2],
    ) -> Result<Candidates> {
        let full_range = if self.queue.tenant.is_empty() {
            KeyRange::from_prefix(&keys::queue_prefix(&self.queue.name))
        } else {
            self.build_tenant_range(&self.queue.tenant)
        };
        let range_from_cursor = full_range.clone().with_start(self.tenant_cursor.clone());
        let range_before_cursor =
            KeyRange { begin: full_range.begin, end: range_from_cursor.begin.clone() };
        let lane_size = if self.is_limited { capacity.min(LIMITED_LANE_SIZE) } else { capacity };
        let lane_size = (if self.is_contended { 4 * lane_size } else { lane_size }).max(1);
        let mut limits = ScanLimits { capacity, lane_size, retry_capacity, last_attempt_capacity };
        let mut candidates = Candidates::default();
        for mut range in [range_from_cursor, range_before_cursor] {
            while range.begin < range.end && !candidates.has_more_tenants {
                let rows = self.engine.db.read_page(&mut range, lane_size.max(16) + 1).await?;
                range = self.add_candidates(&mut candidates, &mut limits, rows, range)?;
            }
        }
        Ok(candidates)
    }

    /// Adds the calls in `rows`. Returns `remaining_range` without the lanes that are now full.
    fn add_candidates(
        &self,
        candidates: &mut Candidates,
        limits: &mut ScanLimits,
        rows: Vec<Row>,
        mut remaining_range: KeyRange,
    ) -> Result<KeyRange> {
        for (key, value) in rows {
            let call: QueuedCall = decode(&value)?;
            let last_tenant = candidates.by_tenant.last().map(|calls| &calls.tenant);
            // All lanes of a tenant are read, since any of them may be the next.
            if candidates.by_tenant.len() > limits.capacity && last_tenant != Some(&call.run.tenant)
            {
                candidates.has_more_tenants = true;
                break;
            }
            if !self.engine.should_execute(&call.run.tenant, &call.root) {
                continue;
            }
            let allowance = match call.attempt_kind {
                AttemptKind::First => &mut 1,
                AttemptKind::Retry => &mut limits.retry_capacity,
                AttemptKind::Last => &mut limits.last_attempt_capacity,
            };
            if *allowance == 0 {
                candidates.has_skipped_calls = true;
                continue;
            }
            let lane = candidates.get_or_add_lane(&call);
            if lane.calls.len() < limits.lane_size {
                *allowance -= 1;
                let (.., queued_at) = RunKey::parse_queued_call_key(&key)?;
                lane.calls.push_back(Candidate { key, queued_at, call });
            } else {
                lane.is_truncated = true;
                let prefix = call.run.lane_prefix(&self.queue.name, &call.lane);
                remaining_range = remaining_range.with_start(KeyRange::from_prefix(&prefix).end);
            }
        }
        Ok(remaining_range)
    }

    /// Selects up to `capacity` calls, round-robin across tenants. The lanes that a limit holds back
    /// are removed from `candidates`.
    async fn select_calls(
        &mut self,
        candidates: &mut Candidates,
        capacity: usize,
    ) -> Result<Selection> {
        if self.is_contended {
            let mut rng = self.engine.rng.lock();
            let lanes = candidates.by_tenant.iter_mut().flat_map(|calls| &mut calls.lanes);
            lanes.for_each(|lane| lane.calls.make_contiguous().shuffle(&mut *rng));
        }
        self.skip_counts.prune(candidates);
        let mut spend_check = self.engine.read_spend_limits(candidates).await?;
        let mut selection = Selection::default();
        let mut tenant_indexes = VecDeque::from_iter(0..candidates.by_tenant.len());
        // If no tenant is served, the next poll reads the tenants that this one has left out.
        let mut last_tenant = candidates.by_tenant.last().map(|calls| calls.tenant.clone());
        last_tenant = last_tenant.filter(|_| candidates.has_more_tenants);
        while selection.calls.len() < capacity
            && let Some(tenant_index) = tenant_indexes.pop_front()
        {
            let calls = &mut candidates.by_tenant[tenant_index];
            let Some(lane_index) = self.skip_counts.select_lane(calls) else { continue };
            let call = &calls.lanes[lane_index].calls[0].call;
            let refusal = match self.admit_call(call, &mut spend_check).await? {
                Ok((admission, permit)) => {
                    let candidate = self.skip_counts.take_call(calls, lane_index);
                    selection.calls.extend(candidate.map(|call| (call, admission, permit)));
                    last_tenant = Some(calls.tenant.clone());
                    tenant_indexes.push_back(tenant_index);
                    continue;
                }
                Err(refusal) => refusal,
            };
            let previous_delay = selection.retry_after.unwrap_or(Duration::MAX);
            selection.retry_after = Some(previous_delay.min(refusal.retry_after));
            if refusal.is_queue_wide {
                last_tenant = last_tenant.filter(|_| !selection.calls.is_empty());
                *candidates = Candidates::default();
                break;
            }
            calls.remove_refused_lanes(lane_index);
            tenant_indexes.push_front(tenant_index);
        }
        if let Some(tenant) = last_tenant.filter(|_| self.queue.tenant.is_empty()) {
            self.tenant_cursor = self.build_tenant_range(&tenant).end;
        }
        Ok(selection)
    }

    async fn admit_call(
        &self,
        call: &QueuedCall,
        spend_check: &mut SpendCheck,
    ) -> Result<Result<(Admission, RatePermit), RateRefusal>> {
        let admission = match spend_check.check_call(call) {
            SpendVerdict::Exhausted { reason } => Admission::Exhausted { reason },
            SpendVerdict::UserReserved => Admission::Deferred,
            SpendVerdict::TenantReserved => {
                let retry_after = RETRY_DELAY;
                return Ok(Err(RateRefusal {
                    retry_after,
                    is_queue_wide: false,
                    is_outage: false,
                }));
            }
            SpendVerdict::Allowed => {
                let (queue, tenant) = (&*self.queue.name, &*call.run.tenant);
                let target = RateTarget { queue, model: &call.lane.model, tenant };
                let input_tokens = call.demand.map_or(0, |demand| demand.input_tokens);
                match self.engine.acquire_rate_permit(target, input_tokens).await? {
                    Ok(permit) => {
                        spend_check.reserve_call(call);
                        let reserved_tokens = permit.reserved_tokens;
                        return Ok(Ok((Admission::Granted { reserved_tokens }, permit)));
                    }
                    Err(refusal) if refusal.is_outage && call.lane.has_fallback => {
                        Admission::Unavailable
                    }
                    Err(refusal) => return Ok(Err(refusal)),
                }
            }
        };
        Ok(Ok((admission, RatePermit::default())))
    }
}
