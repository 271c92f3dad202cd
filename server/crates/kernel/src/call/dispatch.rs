//! Call dispatch. A call is admitted, then leased in the same commit if a worker has a free slot,
//! and otherwise queued.

use runlog_agent::split_queue;
use runlog_common::{
    Millis,
    codec::decode,
    error::{Error, Result},
    kv::Key,
};
use runlog_proto::{ids::ALGORITHM_PREFIX, v1};

use super::{get_call_kind, kind::LeaseOptions, leased_task::LeasedTask};
use crate::{
    Admission, Effect, Failure, GrantResult, Reply, SlotRequest, SlotReservation, Transition,
    budget::reservation::get_possible_spend,
    state::{
        call::{Call, CallKey, Lease, LeaseToken, Phase, SpendReservation, Work, hash_root_id},
        index::{QueuedCall, WorkerSessionRecord},
        keys,
        pending_input::InputKind,
    },
    step::run::Run,
};

impl Transition<'_> {
    pub(crate) fn grant_queued(
        &mut self,
        queued_call: &QueuedCall,
        key: &Key,
        admission: &Admission,
    ) -> Result<Reply> {
        if self.buffer.get(key).is_none() {
            return Ok(Reply::Grant(GrantResult::AlreadyDequeued));
        }
        self.with_run(&queued_call.run, |run| {
            run.dispatch_with_admission(queued_call.call, Some((queued_call, admission)))
        })?;
        let is_own_task = |effect: &Effect| matches!(effect, Effect::PushTask { token, .. } if token.run == queued_call.run && token.call == queued_call.call);
        Ok(Reply::Grant(if self.effects.iter().any(is_own_task) {
            GrantResult::Leased
        } else if self.buffer.get(key).is_none() {
            GrantResult::Dequeued
        } else {
            GrantResult::StillQueued
        }))
    }

    pub(crate) fn reject_queued(
        &mut self,
        queued_call: &QueuedCall,
        key: &Key,
        reason: &str,
    ) -> Result<Reply> {
        if self.buffer.get(key).is_some() {
            self.with_run(&queued_call.run, |run| {
                let call = run.load_call(queued_call.call)?;
                let is_live = run.is_active() || call.can_outlive_run();
                if is_live { run.reject_call(call, reason) } else { Ok(()) }
            })?;
        }
        Ok(Reply::Done)
    }
}

impl Run<'_, '_> {
    pub fn load_call(&mut self, key: CallKey) -> Result<Call> {
        self.get_call(key)?
            .ok_or_else(|| Error::Corrupt(format!("{} lacks its call {key:?}", self.key)))
    }

    /// Runs the guards and the budget reservation for `call`, which must have no reservation.
    pub fn admit_call(&mut self, call: Call) -> Result<()> {
        if let Some(message) = call.denial_message.clone() {
            return self.fail_denied_call(call, message);
        }
        if call.needs_new_approval {
            return self.repeat_approval_request(call);
        }
        if let Some(subject) = self.find_unchecked_subject(&call) {
            return self.evaluate_guards(call, subject, Default::default());
        }
        let Some(call) = self.reuse_call_result(call)? else { return Ok(()) };
        get_call_kind(&call).admit_call(self, call)
    }

    pub fn mark_ready(&mut self, call: Call) {
        self.ready_calls.push(call.key);
        self.put_call(Call { phase: Phase::Ready, ..call });
    }

    /// Leases the ready or queued call at `key`, or queues it if it is under a limit or no worker
    /// has a free slot.
    pub fn dispatch_call(&mut self, key: CallKey) -> Result<()> {
        self.dispatch_with_admission(key, None)
    }

    /// `admitted_call` is present if a dispatcher has checked the call's limits.
    fn dispatch_with_admission(
        &mut self,
        key: CallKey,
        admitted_call: Option<(&QueuedCall, &Admission)>,
    ) -> Result<()> {
        let Some(mut call) = self.get_call(key)? else { return Ok(()) };
        let has_waited = match call.phase {
            Phase::Ready => false,
            Phase::Queued { .. } => true,
            _ => return Ok(()),
        };
        if !call.can_outlive_run()
            && (!self.is_active()
                || self.is_stopped_by_interruption(&call)
                || self.has_ended_ancestor())
        {
            // The run is about to end, which drops the call.
            self.exit_phase(&mut call)?;
            self.put_call(call);
            return Ok(());
        }
        if self.pause_call_if_needed(&mut call)? || self.reevaluate_changed_guards(&call)? {
            return Ok(());
        }
        let options = get_call_kind(&call).prepare_attempt(self, &mut call)?;
        let Some(options) = options else { return Ok(()) };
        // A tool's policy was checked already, and a guard in the run's definition must still be
        // called.
        let (_, kind, name) = split_queue(&options.queue);
        let is_restricted = matches!(kind, "model" | "validator");
        if is_restricted
            && !self
                .transition
                .host
                .as_read_only()
                .is_queue_allowed(&self.key.tenant, &options.queue)
        {
            return self
                .reject_call(call, &format!("the tenant may no longer use the {kind} {name:?}"));
        }
        let may_start = match admitted_call.map(|(_, admission)| admission) {
            None => !self.is_under_limit(&call, &options.queue)?,
            Some(Admission::Granted { .. }) => true,
            Some(Admission::Deferred) => return self.defer_call(call),
            Some(Admission::Exhausted { reason }) => return self.stop_at_spend_limit(call, reason),
            Some(Admission::Unavailable) => return self.skip_unavailable_model(call),
        };
        if may_start && let Some(reservation) = self.reserve_worker_slot(&options, has_waited)? {
            self.exit_phase(&mut call)?;
            let spend_reservation = admitted_call.and_then(|(queued_call, admission)| {
                self.reserve_limits(&mut call, queued_call.demand?, admission)
            });
            return self.grant_lease(call, &options, reservation, spend_reservation);
        }
        if !has_waited {
            self.enqueue_call(call, options)?;
        }
        Ok(())
    }

    /// Fails `call` without a retry, unless a fallback model takes over.
    pub fn reject_call(&mut self, mut call: Call, reason: &str) -> Result<()> {
        // The event for a fallback has the attempt's number in its id.
        call.attempt_count += u32::from(matches!(call.work, Work::Model(_)));
        let error_type = get_call_kind(&call).get_denial_error_type();
        let failure =
            Failure { unbilled: true, no_effect: true, ..Failure::new(error_type, reason) };
        self.fail_attempt(call, &failure)
    }

    fn reserve_worker_slot(
        &mut self,
        options: &LeaseOptions,
        has_waited: bool,
    ) -> Result<Option<SlotReservation>> {
        let (_, _, queue_name) = split_queue(&options.queue);
        let is_for_algorithm = queue_name.starts_with(ALGORITHM_PREFIX);
        let Some(reservation) = self.transition.host.reserve_slot(&SlotRequest {
            preferred_worker: self.record.algorithm_worker.as_deref().filter(|_| is_for_algorithm),
            queue: &options.queue,
            tenant: &self.key.tenant,
            root: self.record.get_root_id(&self.key),
            attempt_kind: options.attempt_kind,
            has_waited,
        }) else {
            return Ok(None);
        };
        // Reading the worker's session record serializes this grant with its next connection, which
        // either finds the grant or makes it conflict.
        let stored_session = self
            .transition
            .buffer
            .get_hot_key(&keys::extend(&keys::workers_prefix(), &*reservation.worker_id));
        let session_record =
            stored_session.map(|bytes| decode::<WorkerSessionRecord>(&bytes)).transpose()?;
        if session_record
            .is_some_and(|session_record| session_record.session == reservation.session)
        {
            return Ok(Some(reservation));
        }
        self.transition.effects.push(Effect::EvictSession {
            worker_id: reservation.worker_id,
            session: reservation.session,
        });
        Ok(None)
    }

    fn enqueue_call(
        &mut self,
        mut call: Call,
        LeaseOptions { queue, attempt_kind, timeout_ms, .. }: LeaseOptions,
    ) -> Result<()> {
        let (lane, demand) = (self.select_lane(&call)?, self.estimate_demand(&call)?);
        let (queued_at, root) = (self.transition.now, self.record.get_root_id(&self.key).clone());
        let queued_call = QueuedCall {
            run: self.key.clone(),
            root,
            call: call.key,
            attempt_kind,
            lane: lane.clone(),
            demand,
        };
        self.transition
            .buffer
            .write(self.key.queued_call_key(&queue, &lane, queued_at, call.key), &queued_call);
        self.transition.buffer.add(keys::queue_notification_key(&queue), 1);
        call.phase = Phase::Queued { queue, queued_at, lane };
        if get_call_kind(&call).can_expire_in_queue() {
            self.set_call_timer(
                &mut call,
                timeout_ms.map(|timeout| queued_at.saturating_add(timeout)),
            );
        }
        self.put_call(call);
        Ok(())
    }

    fn grant_lease(
        &mut self,
        mut call: Call,
        options: &LeaseOptions,
        reservation: SlotReservation,
        spend_reservation: Option<SpendReservation>,
    ) -> Result<()> {
        let now = self.transition.now;
        let lease = Lease {
            secret: self.transition.host.generate_random(),
            worker_id: reservation.worker_id,
            worker_name: reservation.worker_name,
            ttl_ms: options.ttl_ms,
            granted_at: now,
            expires_at: now + options.ttl_ms,
            timeout_at: options.timeout_ms.map(|timeout| now.saturating_add(timeout)),
            grace_until: 0,
            grace_count: 0,
            last_delta_number: 0,
            clock: self.transition.host.get_clock_id(),
            grace_clock: Default::default(),
            spend_reservation,
        };
        self.update_lease_count(&lease.worker_id, 1)?;
        self.set_call_timer(&mut call, Some(lease.get_due_time()));
        call.attempt_count += 1;
        call.phase = Phase::Leased(lease.clone());
        self.put_call(call.clone());
        get_call_kind(&call).record_attempt_start(self, &call, &lease)?;
        let (token, task) = self.build_task(&call, &lease)?;
        self.transition.effects.push(Effect::PushTask {
            slot_index: reservation.slot_index,
            token,
            task,
        });
        Ok(())
    }

    pub fn build_task(
        &mut self,
        call: &Call,
        lease: &Lease,
    ) -> Result<(LeaseToken, Box<LeasedTask>)> {
        let token = LeaseToken {
            run: self.key.clone(),
            incarnation: self.record.incarnation,
            tree_hash: hash_root_id(self.record.get_root_id(&self.key)),
            call: call.key,
            secret: lease.secret,
        };
        let (mut event, omitted_tools) = self.load_task_event(call)?;
        let kind = get_call_kind(call).build_task_kind(self, call, lease, &mut event)?;
        let (traceparent, tracestate) = self.build_trace_context(call, lease);
        let message = v1::Task {
            lease: token.to_text(),
            lease_ttl_ms: lease.ttl_ms,
            attempt: call.attempt_count,
            event: Some(event),
            user: self.record.user.clone(),
            incarnation: self.record.incarnation,
            kind: Some(kind),
            traceparent,
            tracestate,
        };
        Ok((token, Box::new(LeasedTask { message, omitted_tools })))
    }

    /// Removes the timer and index entries of the current phase of `call`. The caller must then
    /// store or close it.
    pub fn exit_phase(&mut self, call: &mut Call) -> Result<()> {
        self.set_call_timer(call, None);
        match (std::mem::replace(&mut call.phase, Phase::Ready), &call.work) {
            (Phase::Queued { queue, queued_at, lane }, _) => {
                self.transition
                    .buffer
                    .clear(self.key.queued_call_key(&queue, &lane, queued_at, call.key));
            }
            (Phase::Leased(lease), _) => {
                self.observe_attempt(call, &lease);
                if let Some(reservation) = lease.spend_reservation {
                    self.update_spend_reservation(reservation, -1);
                }
                self.update_lease_count(&lease.worker_id, -1)?;
            }
            (Phase::AwaitingApproval, Work::Tool(tool)) => {
                self.clear_approval_request(tool, call.seq)?
            }
            (Phase::AwaitingAnswer, Work::Tool(tool)) => {
                self.clear_pending_input(InputKind::Question, &tool.call_id)?
            }
            (Phase::AwaitingBudget(owner), _) => self.remove_budget_waiter(&owner, call.seq)?,
            (Phase::Paused(owner), _) => {
                self.transition.buffer.clear(self.build_paused_call_key(&owner, call.seq))
            }
            (Phase::Parked, Work::Delivery(_)) => self.unpark_delivery(call.key),
            _ => {}
        }
        Ok(())
    }

    /// Drops a request of a run that has ended, without recording a result.
    pub fn drop_call(&mut self, mut call: Call) -> Result<()> {
        // A task that was granted in this transition has not been sent yet.
        let has_pending_push = |lease: &Lease| {
            self.transition.effects.iter().any(|effect| effect.is_push_for_lease(lease.secret))
        };
        let is_unsent = call.get_lease().is_some_and(has_pending_push);
        let spend = if call.get_lease().is_some() && !is_unsent {
            get_possible_spend(&call)
        } else {
            Default::default()
        };
        self.revoke_lease(&mut call, "the run ended", false)?;
        self.record.open_call_count = self.record.open_call_count.saturating_sub(1);
        get_call_kind(&call).discard_state(self, &mut call)?;
        if !is_unsent {
            self.record_interruption(&call)?;
        }
        self.settle_reservation(&mut call, spend)
    }

    /// Admits `call` again after `wait_ms`.
    pub fn schedule_retry(&mut self, mut call: Call, wait_ms: Millis) {
        self.set_call_timer(&mut call, Some(self.transition.now + wait_ms));
        self.put_call(Call { phase: Phase::Backoff, ..call });
    }

    /// Returns an exponential backoff delay with jitter: 50 to 100% of a delay that doubles with
    /// each failure.
    pub fn calculate_backoff_ms(&mut self, failure_count: u32) -> Millis {
        const INITIAL_BACKOFF_MS: u64 = 500;
        const MAX_BACKOFF_MS: u64 = 60_000;
        let delay_ms =
            (INITIAL_BACKOFF_MS << failure_count.saturating_sub(1).min(16)).min(MAX_BACKOFF_MS);
        delay_ms / 2 + self.transition.host.generate_random() % (delay_ms / 2)
    }

    pub fn handle_call_timer(&mut self, mut call: Call, as_of: Millis) -> Result<()> {
        call.timer_due_at = None;
        let is_live = self.is_active() || call.can_outlive_run();
        match call.phase {
            Phase::Leased(_) if is_live => self.check_lease(call, as_of),
            Phase::AwaitingApproval if is_live => self.expire_approval(call),
            Phase::AwaitingAnswer if is_live => self.expire_question(call),
            Phase::Queued { .. } if is_live => self.expire_check(call),
            Phase::Backoff if is_live => get_call_kind(&call).resume_after_backoff(self, call),
            _ => {
                self.put_call(call);
                Ok(())
            }
        }
    }
}
