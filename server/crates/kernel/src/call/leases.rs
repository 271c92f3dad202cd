//! Lease renewal, resending after a reconnection, and expiry.

use std::{collections::BTreeSet, sync::Arc};

use runlog_common::{Millis, codec::decode, error::Result, kv::entry_kind::EntryKind};
use runlog_proto::catalog::error_type;

use super::get_call_kind;
use crate::{
    Effect, Failure,
    state::{
        call::{Call, ClockId, Lease, Phase, RevokedLease},
        keys,
    },
    step::{reduce::MAX_OPEN_CALLS, run::Run},
};

/// The minimum grace period. Workers need time to reconnect after an outage, however short their
/// leases are.
const MIN_GRACE_MS: u64 = 3_000;
/// Prevents a server in a crash loop from extending a dead worker's lease indefinitely.
const MAX_GRACE_PERIODS: u8 = 3;

/// If `clock` set the times of `lease` and has been stepped since, shifts them by that offset.
fn adjust_for_clock_step(lease: &mut Lease, clock: ClockId) {
    if lease.clock.server_id == clock.server_id {
        let step_ms = clock.offset_ms - std::mem::replace(&mut lease.clock, clock).offset_ms;
        let Lease { granted_at, expires_at, timeout_at, grace_until, .. } = lease;
        for time in [granted_at, expires_at, grace_until].into_iter().chain(timeout_at) {
            *time = time.saturating_add_signed(step_ms);
        }
    }
}

impl Run<'_, '_> {
    /// Leaves the internal timer unchanged. It is rescheduled when it fires.
    pub fn renew_lease(&mut self, call: &mut Call) {
        if let Phase::Leased(lease) = &mut call.phase {
            let clock = self.transition.host.get_clock_id();
            adjust_for_clock_step(lease, clock);
            (lease.expires_at, lease.clock) = (self.transition.now + lease.ttl_ms, clock);
            if lease.timeout_at.is_none_or(|timeout_time| self.transition.now < timeout_time) {
                lease.grace_count = 0;
            }
        }
        self.put_call(call.clone());
    }

    pub fn check_lease(&mut self, mut call: Call, as_of: Millis) -> Result<()> {
        let resumed_at: Millis =
            self.transition.buffer.read(&keys::outage_end_key())?.unwrap_or_default();
        let Phase::Leased(lease) = &mut call.phase else { return Ok(()) };
        let (clock, now) = (self.transition.host.get_clock_id(), self.transition.now);
        let as_of = as_of.min(now);
        adjust_for_clock_step(lease, clock);
        let outage_grace_until = resumed_at + lease.ttl_ms.max(MIN_GRACE_MS);
        let was_interrupted = lease.granted_at <= resumed_at && as_of < outage_grace_until;
        // Another server's clock may be behind this server's, so its lease expires only after this
        // server has waited for a renewal itself.
        let has_waited = lease.grace_count > 0 && lease.grace_clock == clock;
        let skew_grace_until =
            (lease.clock != clock && !has_waited).then_some(now + lease.ttl_ms / 2);
        if let Some(grace_until) =
            was_interrupted.then_some(outage_grace_until).max(skew_grace_until)
            && lease.get_due_time() <= as_of
            && lease.grace_count < MAX_GRACE_PERIODS
        {
            (lease.grace_until, lease.grace_clock) = (grace_until, clock);
            lease.grace_count += 1;
        }
        let due_at = lease.get_due_time();
        if due_at > as_of {
            self.set_call_timer(&mut call, Some(due_at));
            self.put_call(call);
            return Ok(());
        }
        match lease.timeout_at.filter(|timeout_time| *timeout_time <= lease.expires_at) {
            Some(timeout_time) => {
                let reason = format!(
                    "no result within {} s",
                    (timeout_time - lease.granted_at) as f64 / 1e3
                );
                self.revoke_lease(&mut call, &reason, false)?;
                self.fail_attempt(call, &Failure::new(error_type::TIMEOUT, reason))
            }
            None => {
                let reason = format!("the lease of worker {:?} expired", lease.worker_name);
                self.handle_lost_attempt(call, &reason, true)
            }
        }
    }

    /// Handles an attempt with an unknown outcome. `should_revoke` is true if the worker did not
    /// abandon the attempt itself, and may still be running it.
    pub fn handle_lost_attempt(
        &mut self,
        mut call: Call,
        reason: &str,
        should_revoke: bool,
    ) -> Result<()> {
        let kind = get_call_kind(&call);
        let is_superseded = kind.is_loss_superseded(self, &call);
        if should_revoke {
            self.revoke_lease(&mut call, reason, is_superseded)?;
        } else {
            self.exit_phase(&mut call)?;
        }
        self.observe_loss(&call);
        kind.handle_lost_attempt(self, call, reason)
    }

    /// Like [`Run::exit_phase`], and also notifies the worker if `call` is leased.
    pub fn revoke_lease(
        &mut self,
        call: &mut Call,
        reason: &str,
        is_superseded: bool,
    ) -> Result<()> {
        if let Some(Lease { secret, worker_id, worker_name, .. }) = call.get_lease().cloned() {
            let revoked_lease = RevokedLease {
                request_id: call.id.clone(),
                call_id: get_call_kind(call).get_late_report_id(call),
                attempt: call.attempt_count,
                worker_name,
                reason: reason.into(),
                is_superseded,
                is_fence_recorded: false,
                is_stale_result_recorded: false,
            };
            self.transition.buffer.write(self.key.revoked_lease_key(secret), &revoked_lease);
            // A task that was granted earlier in this transition is never sent.
            self.transition.effects.retain(|effect| !effect.is_push_for_lease(secret));
            if !self.transition.host.is_connected(&worker_id) {
                self.transition.buffer.add(keys::worker_notification_key(&worker_id), 1);
            }
            self.transition.effects.push(Effect::RevokeLease { worker_id, secret });
            return self.exit_phase(call).map(|()| self.observe_revocation(call));
        }
        self.exit_phase(call)
    }

    pub fn resend_tasks(
        &mut self,
        worker_id: &str,
        session: u64,
        held_secrets: &BTreeSet<u64>,
    ) -> Result<()> {
        let mut tasks = Vec::new();
        for mut call in self.list_leased_calls(worker_id)? {
            if let Some(lease) =
                call.get_lease().filter(|lease| !held_secrets.contains(&lease.secret)).cloned()
            {
                self.renew_lease(&mut call);
                tasks.push(self.build_task(&call, &lease));
            }
        }
        for task in tasks {
            let (token, task) = task?;
            self.transition.effects.push(Effect::ResendTask {
                worker_id: worker_id.into(),
                session,
                token,
                task,
            });
        }
        Ok(())
    }

    /// Expires the leases of a dead worker now, without the grace period that follows an outage.
    pub fn expire_worker_leases(&mut self, worker_id: &str) -> Result<()> {
        for mut call in self.list_leased_calls(worker_id)? {
            if let Phase::Leased(lease) = &mut call.phase {
                (lease.expires_at, lease.grace_until, lease.grace_count) =
                    (lease.granted_at, 0, MAX_GRACE_PERIODS);
            }
            self.set_call_timer(&mut call, Some(self.transition.now));
            self.put_call(call);
        }
        Ok(())
    }

    fn list_leased_calls(&mut self, worker_id: &str) -> Result<Vec<Call>> {
        if self.get_entry::<u32>(&EntryKind::Worker.build_key(worker_id))?.is_none() {
            return Ok(Vec::new());
        }
        let limit = MAX_OPEN_CALLS as usize;
        let entries = [EntryKind::Request, EntryKind::Delivery]
            .map(|kind| self.list_entries(kind, limit))
            .concat();
        let mut calls =
            entries.iter().map(|(_, value)| decode(value)).collect::<Result<Vec<Call>>>()?;
        calls.retain(|call| call.get_lease().is_some_and(|lease| &*lease.worker_id == worker_id));
        Ok(calls)
    }

    /// Adds `count_delta` to the worker's lease count, and updates the grant index, where its next
    /// session finds its leases.
    pub fn update_lease_count(&mut self, worker_id: &Arc<str>, count_delta: i32) -> Result<()> {
        let key = EntryKind::Worker.build_key(&**worker_id);
        let previous_count: u32 = self.get_entry(&key)?.unwrap_or_default();
        debug_assert!(
            previous_count.checked_add_signed(count_delta).is_some()
                || self.transition.buffer.has_missed(),
            "worker {worker_id:?} has no lease to release"
        );
        if previous_count == 0 {
            match self.record.idle_workers.iter().position(|idle_worker| idle_worker == worker_id) {
                Some(index) => drop(self.record.idle_workers.remove(index)),
                None => {
                    self.transition.buffer.set(self.key.grant_key(worker_id), Default::default())
                }
            }
        }
        match previous_count.saturating_add_signed(count_delta) {
            0 => {
                self.remove_entry(&key);
                self.record.idle_workers.push(worker_id.clone());
                self.prune_idle_workers(4);
            }
            count => self.put_entry(key, &count),
        }
        Ok(())
    }

    pub fn prune_idle_workers(&mut self, max_count: usize) {
        let excess_count = self.record.idle_workers.len().saturating_sub(max_count);
        for worker_id in self.record.idle_workers.drain(..excess_count) {
            self.transition.buffer.clear(self.key.grant_key(&worker_id));
        }
    }
}
