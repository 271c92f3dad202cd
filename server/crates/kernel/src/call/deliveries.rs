//! Consumer groups and subscriptions. Deliveries are written with the event, for registered
//! patterns only. A group has at most one event of a run in flight.

use std::sync::Arc;

use runlog_agent::{format_group_queue, resolve_timeout_ms};
use runlog_common::{
    error::{Error, Result},
    kv::KeyRange,
    names,
};
use runlog_proto::{
    Json,
    catalog::Payload,
    ids,
    limits::{MAX_OUTCOME_BYTES, MAX_REASON_BYTES},
    v1,
};

use super::{
    external::{check_action_ids, check_snapshot},
    kind::{CallKind, LeaseOptions, Rejection},
};
use crate::{
    EventDraft, Failure, HandlerResult,
    state::{
        call::{Call, CallKey, DeliveryWork, Lease, Phase, Work},
        group::{FeedEntry, Group, ParkedDelivery},
        index::AttemptKind,
        keys::{self, GroupKey},
        log::Envelope,
    },
    step::run::{ALGORITHM_SOURCE, EventOrigin, Run},
};

fn get_delivery_work(call: &mut Call) -> Result<&mut DeliveryWork> {
    match &mut call.work {
        Work::Delivery(delivery) => Ok(delivery),
        _ => Err(build_wrong_kind_error(&call.id)),
    }
}

fn build_wrong_kind_error(call_id: &str) -> Error {
    Error::Corrupt(format!("call {call_id} is not a delivery"))
}

pub struct DeliveryCall;

impl CallKind for DeliveryCall {
    fn admit_call(&self, run: &mut Run, call: Call) -> Result<()> {
        run.mark_ready(call);
        Ok(())
    }

    fn prepare_attempt(&self, run: &mut Run, call: &mut Call) -> Result<Option<LeaseOptions>> {
        run.get_delivery_lease_options(call.key)
    }

    fn build_task_kind(
        &self,
        run: &mut Run,
        call: &Call,
        _: &Lease,
        _: &mut v1::Event,
    ) -> Result<v1::task::Kind> {
        let Work::Delivery(delivery) = &call.work else {
            return Err(build_wrong_kind_error(&call.id));
        };
        Ok(v1::task::Kind::Group(run.build_group_task(&delivery.group)))
    }

    fn apply_value(&self, _: &mut Run, _: Call, _: &Json) -> Result<Rejection> {
        Ok(Some("a group's task is answered with `handled`".into()))
    }

    fn apply_handler_result(
        &self,
        run: &mut Run,
        call: Call,
        handler_result: &HandlerResult,
    ) -> Result<Rejection> {
        run.complete_delivery(call, handler_result)
    }

    fn handle_failed_attempt(&self, run: &mut Run, call: Call, failure: &Failure) -> Result<()> {
        let error = format!("{}: {}", failure.error_type, failure.message);
        run.fail_delivery(call, &error, failure.park)
    }

    fn handle_lost_attempt(&self, run: &mut Run, call: Call, reason: &str) -> Result<()> {
        run.fail_delivery(call, reason, false)
    }
}

impl Run<'_, '_> {
    pub fn load_groups(&mut self) -> Result<Arc<[Group]>> {
        if self.groups.is_none() {
            self.groups = Some(Group::load_shared(self.transition.buffer, &self.key.tenant)?);
        }
        Ok(self.groups.clone().unwrap_or_default())
    }

    /// The group of a delivery, unless it has been deleted.
    fn find_group(&mut self, key: CallKey) -> Result<Option<Group>> {
        Ok(self.load_groups()?.iter().find(|group| key == CallKey::Delivery(group.id)).cloned())
    }

    fn build_group_key(&self, call: CallKey) -> GroupKey {
        GroupKey { tenant: self.key.tenant.clone(), id: call.to_tuple().1 }
    }

    pub fn has_external_algorithm(&self) -> bool {
        self.record.session.is_none() && self.definition.is_external
    }

    pub fn is_algorithm_group(&self, group: &Group) -> bool {
        group.get_algorithm_agent() == Some(&self.record.agent) && self.has_external_algorithm()
    }

    /// Routes a new event to the groups and subscriptions that match its type.
    pub fn route_event(&mut self, event: &Envelope, payload: &Payload) -> Result<()> {
        // The algorithm has reacted to an early result already.
        let is_early = matches!(payload, Payload::ToolCompleted(result) if result.early.is_some());
        for group in self.load_groups()?.iter() {
            let is_recipient = group
                .get_algorithm_agent()
                .is_none_or(|agent| !is_early && agent == self.record.agent);
            if is_recipient && group.matches_event(event) {
                self.route_to_group(group, event)?;
            }
        }
        Ok(())
    }

    pub fn route_to_group(&mut self, group: &Group, event: &Envelope) -> Result<()> {
        let key = CallKey::Delivery(group.id);
        let group_key = self.build_group_key(key);
        if group.user.as_ref().is_some_and(|user| **user != self.record.user) {
            return Ok(());
        }
        if group.is_subscription() {
            let (run_id, incarnation) = (self.key.id.clone(), self.record.incarnation);
            self.transition.buffer.append_versionstamped(
                group_key.feed_prefix(),
                &FeedEntry { run_id, incarnation, seq: event.seq },
            );
            self.transition.buffer.add(group_key.feed_notification_key(), 1);
            return Ok(());
        }
        let is_other_algorithm = group.get_algorithm_agent().is_some()
            && !(self.is_open() && self.is_algorithm_group(group));
        if is_other_algorithm || self.record.is_erased {
            return Ok(());
        }
        self.transition.buffer.add(group_key.backlog_count_key(), 1);
        if let Some(mut call) = self.get_call(key)? {
            get_delivery_work(&mut call)?.backlog_count += 1;
            self.put_call(call);
            self.transition.buffer.set(
                keys::extend(&self.key.backlog_prefix(group.id), event.seq),
                Default::default(),
            );
        } else {
            self.transition
                .buffer
                .set(keys::extend(&group_key.runs_prefix(), &*self.key.id), Default::default());
            let work = Work::Delivery(DeliveryWork {
                group: group.name.clone(),
                backlog_count: 0,
                parked_steps: Vec::new(),
            });
            self.mark_ready(Call::new(key, event.seq, String::new(), work));
        }
        Ok(())
    }

    fn get_delivery_lease_options(&mut self, key: CallKey) -> Result<Option<LeaseOptions>> {
        let Some(group) = self.find_group(key)? else {
            return self.drop_deliveries(key.to_tuple().1).map(|()| None);
        };
        let queue = format_group_queue(&group.name);
        Ok(Some(LeaseOptions {
            queue,
            ttl_ms: group.lease_ttl_ms,
            timeout_ms: Some(resolve_timeout_ms(group.timeout_ms)),
            attempt_kind: AttemptKind::First,
        }))
    }

    /// Acknowledges an event and records the events of `handler_result`, or returns the reason why
    /// they are rejected.
    pub fn complete_delivery(
        &mut self,
        call: Call,
        handler_result: &HandlerResult,
    ) -> Result<Rejection> {
        let Some(group) = self.find_group(call.key)? else {
            return self.drop_deliveries(call.key.to_tuple().1).map(|()| None);
        };
        // An interrupted run makes no more decisions.
        if self.record.interruption.is_some() && self.is_algorithm_group(&group) {
            match check_snapshot(&group, handler_result) {
                Err(Error::Invalid(rejection_reason)) => return Ok(Some(rejection_reason)),
                result => result?,
            }
            self.save_algorithm_state(call.seq, handler_result);
            return self.acknowledge_delivery(call).map(|()| None);
        }
        let drafts = &handler_result.drafts;
        let cause_seq = match self.is_algorithm_group(&group) {
            true => self.find_action_cause_seq(call.seq, drafts)?,
            false => None,
        };
        let stored_seqs = match self.check_handler_result(&group, handler_result, cause_seq) {
            Err(Error::Invalid(rejection_reason) | Error::Rejected(_, rejection_reason)) => {
                return Ok(Some(rejection_reason));
            }
            stored_seqs => stored_seqs?,
        };
        let delivered_event_id =
            if drafts.is_empty() { String::new() } else { self.load_event(call.seq, 0)?.0.id };
        if self.is_algorithm_group(&group) {
            self.save_algorithm_state(call.seq, handler_result);
            self.prefer_lease_holder(&call);
        }
        self.acknowledge_delivery(call)?;
        self.record_handler_events(&group, &delivered_event_id, drafts, stored_seqs).map(|()| None)
    }

    /// Returns the seq of each draft that is already stored. Writes nothing. `cause_seq` is the one
    /// that action ids may contain.
    pub fn check_handler_result(
        &mut self,
        group: &Group,
        handler_result: &HandlerResult,
        cause_seq: Option<u64>,
    ) -> Result<Vec<Option<u64>>> {
        self.check_handler_events(group, &handler_result.drafts)?;
        check_action_ids(&handler_result.drafts, cause_seq)?;
        check_snapshot(group, handler_result)?;
        self.find_stored_seqs(&handler_result.drafts)
    }

    /// Records the `drafts` that have no entry in `stored_seqs`.
    pub fn record_handler_events(
        &mut self,
        group: &Group,
        delivered_event_id: &str,
        drafts: &[EventDraft],
        stored_seqs: Vec<Option<u64>>,
    ) -> Result<()> {
        let new_drafts =
            (0..).zip(drafts).zip(stored_seqs).filter(|(_, stored_seqs)| stored_seqs.is_none());
        for ((ordinal, draft), _) in new_drafts {
            let id = match draft.id.as_str() {
                "" => ids::derived(&format!("{delivered_event_id}/{}", group.id), ordinal),
                id => id.into(),
            };
            let cause = if draft.cause.is_empty() { delivered_event_id } else { &draft.cause };
            match &draft.payload {
                Payload::RunCompleted(outcome) => {
                    // The worker has dropped the algorithm's state already.
                    self.record.algorithm_worker = None;
                    self.end_run(outcome.clone(), cause, ALGORITHM_SOURCE)?
                }
                _ if group.get_algorithm_agent().is_some() && !self.is_open() => {}
                _ => {
                    let draft = self.resolve_tool_specs(draft);
                    let origin = EventOrigin::new(id, cause, group.name.clone());
                    self.record_event(origin, draft.payload.clone())?;
                }
            }
        }
        Ok(())
    }

    fn check_handler_events(&self, group: &Group, drafts: &[EventDraft]) -> Result<()> {
        self.check_action_capacity(drafts.len())?;
        let is_algorithm = self.is_algorithm_group(group);
        drafts.iter().try_for_each(|draft| match &draft.payload {
            Payload::Other { event_type, .. } if !ids::is_engine_type(event_type) => Ok(()),
            Payload::TimerSet(_) | Payload::ChildRequested(_) | Payload::AlgorithmWoken(_)
                if is_algorithm =>
            {
                Ok(())
            }
            Payload::LlmRequested(request_payload) if is_algorithm => {
                names::check_label("tag", &request_payload.tag)?;
                names::check_label(
                    "model",
                    request_payload.request.model.as_deref().unwrap_or_default(),
                )?;
                match &request_payload.conv {
                    Some(_) if !request_payload.request.messages.is_empty() => Err(Error::invalid(
                        "request.messages",
                        "must be empty when there is a `conv`",
                    )),
                    Some(conv) => names::check_label("conv.prev", &conv.prev),
                    None => Ok(()),
                }
            }
            Payload::ToolRequested(request_payload) if is_algorithm => {
                names::check_label("call_id", &request_payload.call_id)?;
                match request_payload.step {
                    Some(_) => names::check_name("step name", &request_payload.name),
                    None => names::check_label("name", &request_payload.name),
                }
            }
            Payload::MemoryRequested(request_payload) if is_algorithm => {
                names::check_label("tag", &request_payload.tag)
            }
            Payload::ValidateRequested(request_payload) if is_algorithm => {
                names::check_name("validator", &request_payload.validator)
            }
            Payload::RunCompleted(outcome) if is_algorithm && !outcome.kind.is_engines() => {
                names::check_length("outcome", outcome.value.as_str(), MAX_OUTCOME_BYTES)
            }
            other_payload => Err(Error::Invalid(format!(
                "group {} may not append this {}",
                group.name,
                other_payload.event_type()
            ))),
        })
    }

    /// Advances the group to the run's next event, if there is one.
    fn acknowledge_delivery(&mut self, mut call: Call) -> Result<()> {
        self.exit_phase(&mut call)?;
        let group_key = self.build_group_key(call.key);
        self.transition.buffer.add(group_key.backlog_count_key(), -1);
        let work = get_delivery_work(&mut call)?;
        self.resume_parked_steps(std::mem::take(&mut work.parked_steps))?;
        if work.backlog_count == 0 {
            self.remove_call(call.key);
            self.transition.buffer.clear(keys::extend(&group_key.runs_prefix(), &*self.key.id));
            return Ok(());
        }
        work.backlog_count -= 1;
        let backlog_range = KeyRange::from_prefix(&self.key.backlog_prefix(group_key.id));
        let remaining_range = backlog_range
            .clone()
            .with_start_after(&keys::extend(&self.key.backlog_prefix(group_key.id), call.seq));
        let Some((key, _)) = self.transition.buffer.scan(&remaining_range, 1).pop() else {
            return Err(Error::Corrupt(format!("{} lacks a group's backlog entry", self.key)));
        };
        let seq = keys::unpack_suffix(&backlog_range, &key)?;
        self.transition.buffer.clear(key);
        self.mark_ready(Call { seq, attempt_count: 0, ..call });
        Ok(())
    }

    /// `call` must have exited its phase.
    fn fail_delivery(&mut self, call: Call, error: &str, should_park: bool) -> Result<()> {
        self.put_call(call.clone());
        let group = self.find_group(call.key)?;
        if group.as_ref().is_some_and(|group| self.is_algorithm_group(group)) {
            self.record.algorithm_worker = None;
        }
        match group {
            None => self.drop_deliveries(call.key.to_tuple().1)?,
            Some(group) if !should_park && call.attempt_count < group.max_attempts => {
                let wait_ms = self.calculate_backoff_ms(call.attempt_count);
                self.schedule_retry(call, wait_ms);
            }
            Some(_) => {
                let group = self.build_group_key(call.key);
                let error = names::truncate_text(error, MAX_REASON_BYTES);
                let parked_at = Some(self.transition.now);
                let parked_delivery =
                    ParkedDelivery { run: self.key.clone(), seq: call.seq, error, parked_at };
                self.transition
                    .buffer
                    .write(keys::extend(&group.parked_prefix(), &*self.key.id), &parked_delivery);
                self.transition.buffer.add(group.parked_count_key(), 1);
                self.put_call(Call { phase: Phase::Parked, ..call });
            }
        }
        Ok(())
    }

    pub fn unpark_delivery(&mut self, key: CallKey) {
        let group = self.build_group_key(key);
        self.transition.buffer.clear(keys::extend(&group.parked_prefix(), &*self.key.id));
        self.transition.buffer.add(group.parked_count_key(), -1);
    }

    pub fn retry_parked_delivery(&mut self, group_id: u64) -> Result<()> {
        let call = self.get_call(CallKey::Delivery(group_id))?;
        if let Some(mut call) = call.filter(|call| matches!(call.phase, Phase::Parked)) {
            self.exit_phase(&mut call)?;
            self.mark_ready(Call { attempt_count: 0, ..call });
        }
        Ok(())
    }

    pub fn drop_deliveries(&mut self, group_id: u64) -> Result<()> {
        let key = CallKey::Delivery(group_id);
        let group_key = self.build_group_key(key);
        self.transition.buffer.clear(keys::extend(&group_key.runs_prefix(), &*self.key.id));
        let Some(mut call) = self.get_call(key)? else { return Ok(()) };
        self.revoke_lease(&mut call, "the delivery was dropped", false)?;
        self.remove_call(key);
        let work = get_delivery_work(&mut call)?;
        if self.is_active() {
            self.resume_parked_steps(std::mem::take(&mut work.parked_steps))?;
        }
        let backlog_count = work.backlog_count;
        self.transition.buffer.add(group_key.backlog_count_key(), -1 - backlog_count as i64);
        if backlog_count > 0 {
            self.transition
                .buffer
                .clear_range(KeyRange::from_prefix(&self.key.backlog_prefix(group_id)));
        }
        Ok(())
    }

    /// Drops the external algorithm's snapshot and deliveries, which an ended run does not need.
    pub fn drop_algorithm_deliveries(&mut self) -> Result<()> {
        self.drop_snapshot();
        self.release_algorithm_worker();
        self.find_algorithm_group()?.map_or(Ok(()), |group| self.drop_deliveries(group.id))
    }
}
