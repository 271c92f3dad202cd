//! Tool calls: validation, attempts, and the rule that a side effect is never repeated without
//! approval.

use std::borrow::Cow;

use runlog_agent::{ToolRules, ToolSettings};
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_proto::{
    Json,
    catalog::{
        ASK_USER_TOOL, Ledger, Payload, ToolCompleted, ToolEffect, ToolError, ToolFailed,
        ToolInterrupted, ToolRequested, ToolStarted, error_type,
    },
    guard::Stage,
    ids,
    limits::MAX_REASON_BYTES,
    v1,
};

use super::kind::{CallKind, LeaseOptions, NOT_A_STEP_MESSAGE, Rejection, replace_payload};
use crate::{
    Failure, Reaction, Transition,
    guards::GuardSubject,
    run::holds::classify_failure,
    state::{
        call::{Call, GuardResult, Lease, Phase, ToolWork, Work},
        index::AttemptKind,
    },
    step::run::{EventOrigin, Run},
};

pub fn get_tool_work(call: &Call) -> Result<&ToolWork> {
    match &call.work {
        Work::Tool(tool) => Ok(tool),
        _ => Err(Error::Corrupt(format!("call {} is not a tool call", call.id))),
    }
}

pub fn build_unknown_outcome_failure(reason: &str) -> Failure {
    let message = format!("{reason}; the call may or may not have taken effect");
    Failure::new(error_type::OUTCOME_UNKNOWN, message)
}

/// Includes inline steps, and the tools that a memory store serves.
pub struct ToolCall;

impl CallKind for ToolCall {
    fn admit_call(&self, run: &mut Run, call: Call) -> Result<()> {
        run.admit_tool_call(call)
    }

    fn prepare_attempt(&self, run: &mut Run, call: &mut Call) -> Result<Option<LeaseOptions>> {
        run.prepare_tool_attempt(call)
    }

    fn get_denial_error_type(&self) -> &'static str {
        error_type::UNKNOWN_TOOL
    }

    fn record_attempt_start(&self, run: &mut Run, call: &Call, lease: &Lease) -> Result<()> {
        run.record_tool_start(call, get_tool_work(call)?, lease)
    }

    fn build_task_kind(
        &self,
        run: &mut Run,
        call: &Call,
        lease: &Lease,
        event: &mut v1::Event,
    ) -> Result<v1::task::Kind> {
        let tool = get_tool_work(call)?;
        if tool.correction_seq.is_some() {
            replace_payload(event, &Payload::ToolRequested(run.load_tool_request(call)?));
        }
        if call.is_step() {
            return Ok(v1::task::Kind::Step(run.build_step_task(call, lease)));
        }
        if let Some(op) = run.get_memory_tool_op(tool) {
            replace_payload(event, &run.build_memory_tool_request(call, op)?);
            return Ok(run.build_memory_task(call));
        }
        Ok(v1::task::Kind::Tool(v1::ToolTask {
            name: tool.name.clone(),
            idempotency_key: run.build_idempotency_key(call),
        }))
    }

    fn apply_value(&self, run: &mut Run, call: Call, value: &Json) -> Result<Rejection> {
        match run.get_memory_tool_op(get_tool_work(&call)?) {
            Some(op) => run.complete_memory_tool(call, op, value),
            None => run.complete_tool_call(call, value).map(|()| None),
        }
    }

    fn apply_step_value(
        &self,
        run: &mut Run,
        call: Call,
        value: &Json,
        reaction: &Reaction,
    ) -> Result<Rejection> {
        if !call.is_step() {
            return Ok(Some(NOT_A_STEP_MESSAGE.into()));
        }
        run.complete_step(call, value, reaction).map(|()| None)
    }

    fn apply_failure(&self, run: &mut Run, call: Call, failure: &Failure) -> Result<()> {
        if call.is_step() && run.can_repeat_step(&call, failure) {
            run.repeat_step(call, failure)
        } else if run.is_guarded(Stage::ToolResult) {
            run.evaluate_failure_guards(call, failure)
        } else {
            run.fail_attempt(call, failure)
        }
    }

    fn handle_failed_attempt(&self, run: &mut Run, call: Call, failure: &Failure) -> Result<()> {
        run.fail_tool_call(call, failure)
    }

    fn is_loss_superseded(&self, run: &Run, call: &Call) -> bool {
        run.can_retry_tool_call(call)
    }

    fn handle_lost_attempt(&self, run: &mut Run, call: Call, reason: &str) -> Result<()> {
        run.handle_lost_tool_attempt(call, reason)
    }

    fn get_late_report_id(&self, call: &Call) -> Option<String> {
        Some(get_tool_work(call).ok()?.call_id.clone())
    }

    fn resume_after_backoff(&self, run: &mut Run, call: Call) -> Result<()> {
        // A step keeps its reservation between attempts.
        if call.is_step() && call.attempt_count > 0 {
            run.mark_ready(call);
            return Ok(());
        }
        run.admit_call(call)
    }
}

impl Run<'_, '_> {
    pub fn get_tool_settings(&self, call: &Call) -> Option<Cow<'_, ToolSettings>> {
        let work = get_tool_work(call).ok()?;
        Some(match work.step {
            Some(options) => {
                Cow::Owned(ToolSettings::from_step(&self.record.agent, &work.name, options))
            }
            None => Cow::Borrowed(&self.definition.get_tool(&work.name)?.settings),
        })
    }

    /// Returns the request of `call`, with an approver's corrected arguments if it has any.
    pub fn load_tool_request(&mut self, call: &Call) -> Result<ToolRequested> {
        let Payload::ToolRequested(mut request) = self.load_payload(call.seq)? else {
            return Err(Error::Corrupt(format!("event {} is not a tool request", call.seq)));
        };
        if let Some(arguments) = self.load_corrected_arguments(call)? {
            request.arguments = arguments;
        }
        Ok(request)
    }

    fn admit_tool_call(&mut self, call: Call) -> Result<()> {
        let request = self.load_tool_request(&call)?;
        let invalid_arguments = |message| Failure::new(error_type::INVALID_ARGUMENTS, message);
        let failure = match self.definition.get_tool(&request.name) {
            _ if let Some(GuardResult::Blocked(reason)) = &call.guard_result => {
                Some(Failure::new(error_type::BLOCKED, reason))
            }
            _ if call.is_step() => None,
            None if request.name == ASK_USER_TOOL => Some(Failure::new(
                error_type::UNKNOWN_TOOL,
                "there is no tool \"ask_user\", because the agent does not set `ask_user`",
            )),
            None => {
                let tool_names: Vec<_> = self.definition.tool_specs.iter().map(|spec| &*spec.name).collect();
                let message = format!("there is no tool {:?}; the tools are {tool_names:?}", request.name);
                Some(Failure::new(error_type::UNKNOWN_TOOL, message))
            }
            Some(_) if request.raw_arguments.is_some() => Some(invalid_arguments(
                "the arguments are not a whole JSON object, perhaps because the reply was cut short; \
                 the call was not made"
                    .into(),
            )),
            Some(tool) => tool.find_argument_error(&request.arguments).map(invalid_arguments),
        };
        // An invalid call fails without waiting, so that a chain of failures cannot exceed a
        // transition's limits.
        if failure.is_none() && self.has_predecessor(&call)? {
            self.put_call(Call { phase: Phase::AwaitingOrder, ..call });
            return Ok(());
        }
        let Some(call) = self.reserve_step(call)? else { return Ok(()) };
        match failure {
            Some(failure) => self.fail_tool_call(call, &failure),
            None => {
                self.mark_ready(call);
                Ok(())
            }
        }
    }

    /// The stricter of the rules in the run's definition and the current rules.
    pub fn get_tool_rules(&self, call: &Call) -> ToolRules {
        let Some(settings) = self.get_tool_settings(call) else { return ToolRules::default() };
        self.transition
            .host
            .as_read_only()
            .get_tool_rules(&self.key.tenant, &settings)
            .merge_stricter(&settings)
    }

    pub fn is_at_most_once(&self, call: &Call) -> bool {
        self.get_tool_rules(call).at_most_once
    }

    /// Why `call` needs approval, if it does.
    pub fn find_approval_reason(&mut self, call: &Call) -> Result<Option<String>> {
        let rules = self.get_tool_rules(call);
        if rules.at_most_once
            && let Some(hold) = self.find_hold(call)?
        {
            return Ok(Some(hold.reason));
        }
        if rules.at_most_once && call.is_repeat {
            let reason =
                "this call had started in the run that is retried, and may have had an effect";
            return Ok(Some(reason.into()));
        }
        if let Some(GuardResult::Escalated(reason)) = &call.guard_result {
            return Ok(Some(reason.clone()));
        }
        if rules.requires_approval {
            return Ok(Some("this tool requires approval".into()));
        }
        let definition = self.definition.clone();
        let tool = definition.get_tool(&get_tool_work(call)?.name).filter(|_| !call.is_step());
        let conditions = [
            tool.and_then(|tool| tool.approval_condition.as_ref()),
            rules.approval_condition.as_deref(),
        ];
        if conditions.iter().all(Option::is_none) {
            return Ok(None);
        }
        let arguments = self.load_tool_request(call)?.arguments;
        Ok(conditions.into_iter().flatten().find_map(|condition| {
            condition.find_approval_reason(arguments.as_str(), &self.record.user, &self.record.meta)
        }))
    }

    /// Returns the lease options of the next attempt, or `None` if `call` fails or must wait.
    /// A hold can be added while a call is queued, so this is checked at dispatch.
    fn prepare_tool_attempt(&mut self, call: &mut Call) -> Result<Option<LeaseOptions>> {
        let work = get_tool_work(call)?;
        let Transition { host, buffer, .. } = &mut *self.transition;
        if let Some(denial_reason) =
            host.as_read_only().find_tool_denial_reason(buffer, &self.key.tenant, &work.name)
        {
            return self.reject_call(call.clone(), &denial_reason).map(|()| None);
        }
        if call.count_started_attempts() > 0 && self.is_at_most_once(call) {
            self.exit_phase(call)?;
            let failure = build_unknown_outcome_failure(
                "an attempt was lost, and the tool is now at most once",
            );
            return self.fail_tool_call(call.clone(), &failure).map(|()| None);
        }
        if !work.is_approved
            && let Some(reason) = self.find_approval_reason(call)?
        {
            self.request_approval(call, &reason)?;
            return Ok(None);
        }
        if self.is_question(call) {
            return self.ask_question(call).map(|()| None);
        }
        let group = if call.is_step() { self.find_algorithm_group()? } else { None };
        let Some(settings) = self.get_tool_settings(call) else {
            return Err(Error::Corrupt(format!(
                "call {} of an unknown tool was admitted",
                call.id
            )));
        };
        let attempt_kind =
            AttemptKind::from_attempt_count(call.count_started_attempts(), settings.max_attempts);
        let ttl_ms = group.map_or(settings.lease_ttl_ms, |group| group.lease_ttl_ms);
        let timeout_ms = Some(settings.timeout_ms);
        Ok(Some(LeaseOptions { queue: settings.queue.clone(), ttl_ms, timeout_ms, attempt_kind }))
    }

    pub fn build_idempotency_key(&self, call: &Call) -> String {
        let incarnation = self.record.incarnation.to_string();
        ids::stable_id("", &[&self.key.tenant, &self.key.id, &incarnation, &call.id], 26)
    }

    fn record_tool_start(&mut self, call: &Call, tool: &ToolWork, lease: &Lease) -> Result<()> {
        let tool_started = ToolStarted {
            call_id: tool.call_id.clone(),
            name: tool.name.clone(),
            attempt: call.attempt_count,
            worker: lease.worker_name.to_string(),
            idempotency_key: self.build_idempotency_key(call),
        };
        let origin = EventOrigin::from_call(call, &format!("attempt:{}", call.attempt_count));
        self.record_event(origin, Payload::ToolStarted(tool_started)).map(drop)
    }

    pub fn complete_tool_call(&mut self, mut call: Call, result: &Json) -> Result<()> {
        self.exit_phase(&mut call)?;
        match self.is_guarded(Stage::ToolResult) {
            true => {
                self.evaluate_guards(call, GuardSubject::ToolResult(result.clone()), Ledger::STEP)
            }
            false => self.record_tool_success(call, result.clone(), Ledger::STEP),
        }
    }

    /// Logs `result` for `call`, which must have exited its phase, and settles its reservation with
    /// `spend`.
    pub fn record_tool_success(&mut self, call: Call, result: Json, spend: Ledger) -> Result<()> {
        let ToolWork { call_id, name, .. } = get_tool_work(&call)?.clone();
        let corrected_arguments = self.load_corrected_arguments(&call)?;
        let completion = ToolCompleted { call_id, name, result, early: None, corrected_arguments };
        self.record_tool_result(call, Payload::ToolCompleted(completion), spend)
    }

    /// Records `failure` as the result of `call`, which must have exited its phase.
    pub fn fail_tool_call(&mut self, call: Call, failure: &Failure) -> Result<()> {
        self.record_tool_failure(call, failure, Ledger::STEP)
    }

    /// Like [`Run::fail_tool_call`], but settles the call's reservation with `spend`.
    pub fn record_tool_failure(
        &mut self,
        call: Call,
        failure: &Failure,
        spend: Ledger,
    ) -> Result<()> {
        let ToolWork { call_id, name, .. } = get_tool_work(&call)?.clone();
        let may_have_effect = call.count_started_attempts() > 0 && self.is_at_most_once(&call);
        let effect = may_have_effect.then(|| classify_failure(failure));
        let mut failure = failure.clone();
        if effect == Some(ToolEffect::Unknown) && failure.error_type == error_type::INVALID_RESULT {
            failure = build_unknown_outcome_failure(&format!(
                "the result cannot be used: {}",
                failure.message
            ));
        }
        let message = names::truncate_text(&failure.message, MAX_REASON_BYTES);
        let error = ToolError {
            error_type: failure.error_type,
            message,
            traceback: failure.traceback,
            details: failure.details,
        };
        let corrected_arguments = self.load_corrected_arguments(&call)?;
        let tool_failed = ToolFailed { call_id, name, error, effect, corrected_arguments };
        self.record_tool_result(call, Payload::ToolFailed(tool_failed), spend)
    }

    /// Records that the run ended while an at-most-once call had no result.
    pub fn record_interruption(&mut self, call: &Call) -> Result<()> {
        if call.count_started_attempts() == 0 || !self.is_at_most_once(call) {
            return Ok(());
        }
        let ToolWork { call_id, name, .. } = get_tool_work(call)?.clone();
        let origin =
            EventOrigin::from_call(call, &format!("attempt:{}:interrupted", call.attempt_count));
        self.record_event(origin, Payload::ToolInterrupted(ToolInterrupted { call_id, name }))
            .map(drop)
    }

    pub fn record_tool_result(
        &mut self,
        mut call: Call,
        result: Payload,
        spend: Ledger,
    ) -> Result<()> {
        self.record_event(EventOrigin::from_call(&call, "result"), result)?;
        self.settle_reservation(&mut call, spend)
    }

    pub fn can_retry_tool_call(&self, call: &Call) -> bool {
        !self.is_at_most_once(call)
            && self
                .get_tool_settings(call)
                .is_some_and(|settings| call.count_started_attempts() < settings.max_attempts)
    }

    pub fn handle_lost_tool_attempt(&mut self, call: Call, reason: &str) -> Result<()> {
        if self.can_retry_tool_call(&call) {
            self.mark_ready(call);
            return Ok(());
        }
        let failure = match self.is_at_most_once(&call) {
            true => build_unknown_outcome_failure(reason),
            false => Failure::new(
                error_type::EXECUTION_ABANDONED,
                format!("all {} attempts were lost; the last because {reason}", call.attempt_count),
            ),
        };
        self.fail_tool_call(call, &failure)
    }
}
