//! Inline steps: tool calls that the run's external algorithm serves itself.

use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_proto::{
    Json,
    catalog::{
        AlgorithmWoken, EarlyResult, Ledger, Payload, StepAttemptFailed, ToolCompleted, ToolError,
    },
    guard::Stage,
    ids::ALGORITHM_PREFIX,
    limits::MAX_REASON_BYTES,
    v1,
};

use super::{model_calls::MAX_RETRY_AFTER_MS, tool_calls::get_tool_work};
use crate::{
    Failure, Reaction,
    state::call::{Call, CallKey, Lease, Phase, ToolWork, Work},
    step::run::{EventOrigin, Run},
};

impl Run<'_, '_> {
    /// Whether the log may get a result in another form than the worker has reported.
    fn is_result_provisional(&self) -> bool {
        self.is_guarded(Stage::ToolResult)
            || self.transition.host.as_read_only().is_redaction_enabled()
    }

    pub fn build_step_task(&self, call: &Call, lease: &Lease) -> v1::StepTask {
        v1::StepTask {
            group: Some(self.build_group_task(&[ALGORITHM_PREFIX, &self.record.agent].concat())),
            idempotency_key: self.build_idempotency_key(call),
            started_at_ms: lease.granted_at,
            provisional: self.is_result_provisional(),
        }
    }

    /// The delivery that the algorithm has not acknowledged, if there is one.
    fn find_algorithm_delivery(&mut self) -> Result<Option<Call>> {
        match self.find_algorithm_group()? {
            Some(group) => self.get_call(CallKey::Delivery(group.id)),
            None => Ok(None),
        }
    }

    /// Records `value`, and also `reaction` if the algorithm has seen every earlier event. Otherwise
    /// the result is delivered as usual.
    pub fn complete_step(
        &mut self,
        mut call: Call,
        value: &Json,
        reaction: &Reaction,
    ) -> Result<()> {
        let is_current = reaction.previous_state_token == self.record.state_token
            && !self.is_result_provisional()
            && self.record.interruption.is_none()
            && get_tool_work(&call)?.correction_seq.is_none()
            && self.find_algorithm_delivery()?.is_none();
        let Some(group) = self.find_algorithm_group()?.filter(|_| is_current) else {
            return self.complete_tool_call(call, value);
        };
        let handler_result = &reaction.handler_result;
        let stored_seqs = match self.check_handler_result(&group, handler_result, Some(call.seq)) {
            // The result's delivery reports the reason.
            Err(Error::Invalid(_) | Error::Rejected(..)) => {
                return self.complete_tool_call(call, value);
            }
            stored_seqs => stored_seqs?,
        };
        self.prefer_lease_holder(&call);
        self.exit_phase(&mut call)?;
        let ToolWork { call_id, name, .. } = get_tool_work(&call)?;
        let completion = Payload::ToolCompleted(ToolCompleted {
            call_id: call_id.clone(),
            name: name.clone(),
            result: value.clone(),
            early: Some(EarlyResult { request_seq: call.seq, time_ms: reaction.time_ms }),
            corrected_arguments: None,
        });
        let result = self.record_event(EventOrigin::from_call(&call, "result"), completion)?;
        self.settle_reservation(&mut call, Ledger::STEP)?;
        if !self.is_active() {
            return self.route_to_group(&group, &result.envelope);
        }
        self.save_algorithm_state(result.envelope.seq, handler_result);
        self.record_handler_events(&group, &result.envelope.id, &handler_result.drafts, stored_seqs)
    }

    /// Whether `failure` ends only the attempt of the step `call`.
    pub fn can_repeat_step(&self, call: &Call, failure: &Failure) -> bool {
        failure.park || failure.retryable && self.can_retry_tool_call(call)
    }

    /// Schedules the next attempt. If the worker could not find the closure, the step waits until
    /// the algorithm next acknowledges an event, which code that does not match the log cannot do.
    pub fn repeat_step(&mut self, mut call: Call, failure: &Failure) -> Result<()> {
        self.exit_phase(&mut call)?;
        self.observe_failure(&call, &failure.error_type);
        self.put_call(call.clone());
        let retry_in_ms = (!failure.park).then(|| {
            let backoff_ms = self.calculate_backoff_ms(call.attempt_count);
            backoff_ms.max(failure.retry_after_ms.min(MAX_RETRY_AFTER_MS))
        });
        // Guards check only a call's last failure, so they must not be bypassed by an earlier one.
        let message = match self.is_guarded(Stage::ToolResult) {
            true => String::new(),
            false => names::truncate_text(&failure.message, MAX_REASON_BYTES),
        };
        let ToolWork { call_id, name, .. } = get_tool_work(&call)?.clone();
        let (attempt, error) = (call.attempt_count, ToolError::new(&failure.error_type, message));
        let failed = StepAttemptFailed { call_id, name, attempt, error, retry_in_ms };
        let origin = EventOrigin::from_call(&call, &format!("attempt:{attempt}:failed"));
        self.record_event(origin, Payload::StepAttemptFailed(failed))?;
        let call = self.load_call(call.key)?;
        match retry_in_ms {
            Some(wait_ms) => {
                self.schedule_retry(call, wait_ms);
                Ok(())
            }
            None => self.park_step(call),
        }
    }

    fn park_step(&mut self, call: Call) -> Result<()> {
        let origin =
            EventOrigin::from_cause(&call.id, &format!("attempt:{}:woken", call.attempt_count));
        self.record_event(origin, Payload::AlgorithmWoken(AlgorithmWoken {}))?;
        if let Some(mut delivery) = self.find_algorithm_delivery()?
            && let Work::Delivery(work) = &mut delivery.work
        {
            work.parked_steps.push(call.seq);
            self.put_call(delivery);
            self.put_call(Call { phase: Phase::Parked, ..call });
        } else {
            // The algorithm does not subscribe to the event, so no acknowledgement would follow.
            let wait_ms = self.calculate_backoff_ms(call.attempt_count);
            self.schedule_retry(call, wait_ms);
        }
        Ok(())
    }

    pub fn resume_parked_steps(&mut self, request_seqs: Vec<u64>) -> Result<()> {
        for seq in request_seqs {
            if let Some(step) = self.get_call(CallKey::Request(seq))? {
                self.mark_ready(step);
            }
        }
        Ok(())
    }
}
