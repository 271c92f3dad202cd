//! Memory operations: calls with no cost, whose failure never ends a run.

use runlog_agent::{MemorySettings, get_task_text, memory_input::MAX_TEXT_BYTES, memory_tools};
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_proto::{
    Json,
    catalog::{Outcome, OutcomeKind, Payload, ToolError, error_type},
    limits::MAX_REASON_BYTES,
    memory::{
        MemoryAnswer, MemoryCompleted, MemoryEntry, MemoryFailed, MemoryKind, MemoryOp,
        MemoryRequested, MemoryStarted,
    },
    session::answer_text,
    v1,
};

use super::kind::{CallKind, LeaseOptions, Rejection, replace_payload};
use crate::{
    Failure,
    state::{
        call::{Call, CallKey, GuardResult, Lease, MemoryWork, ToolWork, Work},
        index::AttemptKind,
    },
    step::run::{ENGINE_SOURCE, EventOrigin, Run},
};

fn get_memory_work(call: &Call) -> Result<&MemoryWork> {
    match &call.work {
        Work::Memory(work) => Ok(work),
        _ => Err(Error::Corrupt(format!("call {} is not a memory operation", call.id))),
    }
}

/// Parses a store's response to `op`, or returns the reason why it is rejected.
fn parse_store_response(op: MemoryOp, value: &Json) -> Result<MemoryAnswer, String> {
    let response: MemoryAnswer =
        value.decode().map_err(|error| format!("not a store's answer: {error}"))?;
    if response.op() == op { Ok(response) } else { Err("it answers another operation".into()) }
}

pub struct MemoryCall;

impl CallKind for MemoryCall {
    fn admit_call(&self, run: &mut Run, call: Call) -> Result<()> {
        if run.definition.resolved.memory.is_none() {
            let failure = Failure::new("NoMemory", "this agent's file lacks `memory: true`");
            return run.fail_memory_call(&call, &failure);
        }
        run.mark_ready(call);
        Ok(())
    }

    fn prepare_attempt(&self, run: &mut Run, call: &mut Call) -> Result<Option<LeaseOptions>> {
        run.get_memory_lease_options(call).map(Some)
    }

    fn record_attempt_start(&self, run: &mut Run, call: &Call, _: &Lease) -> Result<()> {
        let op = get_memory_work(call)?.op;
        if !run.get_memory_settings()?.is_retryable(op) {
            run.record_event(
                EventOrigin::from_call(call, "attempt"),
                Payload::MemoryStarted(MemoryStarted { op }),
            )?;
        }
        Ok(())
    }

    fn build_task_kind(
        &self,
        run: &mut Run,
        call: &Call,
        _: &Lease,
        event: &mut v1::Event,
    ) -> Result<v1::task::Kind> {
        if let Some(request) = run.build_redacted_recall(call)? {
            replace_payload(event, &request);
        }
        Ok(run.build_memory_task(call))
    }

    fn apply_value(&self, run: &mut Run, call: Call, value: &Json) -> Result<Rejection> {
        run.complete_memory_call(call, value)
    }

    fn handle_failed_attempt(&self, run: &mut Run, call: Call, failure: &Failure) -> Result<()> {
        run.fail_memory_attempt(call, failure)
    }
}

impl Run<'_, '_> {
    fn get_memory_settings(&self) -> Result<&MemorySettings> {
        let settings = self.definition.resolved.memory.as_ref();
        settings.ok_or_else(|| Error::Corrupt(format!("{} has no memory store", self.key)))
    }

    fn get_memory_lease_options(&self, call: &Call) -> Result<LeaseOptions> {
        let store = self.get_memory_settings()?;
        Ok(LeaseOptions {
            queue: store.queue.clone(),
            ttl_ms: store.lease_ttl_ms,
            timeout_ms: Some(store.timeout_ms),
            attempt_kind: AttemptKind::from_attempt_count(call.attempt_count, store.max_attempts),
        })
    }

    pub fn build_memory_task(&self, call: &Call) -> v1::task::Kind {
        v1::task::Kind::Memory(v1::MemoryTask { idempotency_key: self.build_idempotency_key(call) })
    }

    fn read_memory_request(&mut self, call: &Call) -> Result<MemoryRequested> {
        match self.load_payload(call.seq)? {
            Payload::MemoryRequested(request) => Ok(request),
            _ => Err(Error::Corrupt(format!("event {} is not a memory request", call.seq))),
        }
    }

    pub fn read_memory_query(&mut self, call: &Call) -> Result<String> {
        Ok(self.read_memory_request(call)?.query.unwrap_or_default())
    }

    /// The request that the store is sent instead of the logged one, if guards redacted its query.
    fn build_redacted_recall(&mut self, call: &Call) -> Result<Option<Payload>> {
        let Some(GuardResult::RedactedQuery(query)) = &call.guard_result else { return Ok(None) };
        let request =
            MemoryRequested { query: Some(query.clone()), ..self.read_memory_request(call)? };
        Ok(Some(Payload::MemoryRequested(request)))
    }

    /// Applies a store's response, or returns the reason why it is rejected.
    fn complete_memory_call(&mut self, mut call: Call, value: &Json) -> Result<Rejection> {
        let MemoryWork { op, tag, .. } = get_memory_work(&call)?.clone();
        let response = match parse_store_response(op, value) {
            Ok(response) => response,
            Err(rejection_reason) => return Ok(Some(rejection_reason)),
        };
        self.exit_phase(&mut call)?;
        let payload = Payload::MemoryCompleted(MemoryCompleted { op, tag, answer: response });
        self.record_event(EventOrigin::from_call(&call, "result"), payload).map(|_| None)
    }

    /// `call` must have exited its phase.
    fn fail_memory_attempt(&mut self, call: Call, failure: &Failure) -> Result<()> {
        let store = self.get_memory_settings()?;
        let is_repeatable = store.is_retryable(get_memory_work(&call)?.op);
        let is_transient = failure.retryable || failure.error_type == error_type::TIMEOUT;
        if is_transient && is_repeatable && call.attempt_count < store.max_attempts {
            let wait_ms = self.calculate_backoff_ms(call.attempt_count);
            self.schedule_retry(call, wait_ms);
            return Ok(());
        }
        if failure.error_type == error_type::EXECUTION_ABANDONED && !is_repeatable {
            let message = format!("{}; the write may or may not have been made", failure.message);
            return self
                .fail_memory_call(&call, &Failure::new(error_type::OUTCOME_UNKNOWN, message));
        }
        self.fail_memory_call(&call, failure)
    }

    pub fn fail_memory_call(&mut self, call: &Call, failure: &Failure) -> Result<()> {
        let MemoryWork { op, tag, .. } = get_memory_work(call)?.clone();
        let message = names::truncate_text(&failure.message, MAX_REASON_BYTES);
        let error = ToolError::new(&failure.error_type, message);
        let payload = Payload::MemoryFailed(MemoryFailed { op, tag, error });
        self.record_event(EventOrigin::from_call(call, "result"), payload).map(drop)
    }

    /// Returns the operation of `tool` if the memory store implements it.
    pub fn get_memory_tool_op(&self, tool: &ToolWork) -> Option<MemoryOp> {
        let store = self.definition.resolved.memory.as_ref().filter(|_| tool.step.is_none())?;
        let settings = &self.definition.get_tool(&tool.name)?.settings;
        memory_tools::find_operation(&tool.name).filter(|_| settings.queue == store.queue)
    }

    /// Builds the store request for a call to a memory tool.
    pub fn build_memory_tool_request(&mut self, call: &Call, op: MemoryOp) -> Result<Payload> {
        let request = self.load_tool_request(call)?;
        Ok(Payload::MemoryRequested(memory_tools::build_request(op, &request.arguments)))
    }

    /// As [`Run::complete_memory_call`], for a memory tool.
    pub fn complete_memory_tool(
        &mut self,
        call: Call,
        op: MemoryOp,
        value: &Json,
    ) -> Result<Rejection> {
        match parse_store_response(op, value) {
            Ok(response) => self
                .complete_tool_call(call, &memory_tools::build_tool_result(response))
                .map(|()| None),
            Err(rejection_reason) => Ok(Some(rejection_reason)),
        }
    }

    /// Stores the task and the answer of a run that has just ended in memory, if its agent sets
    /// `write_back`.
    pub fn write_back_memory(&mut self, outcome: &Outcome) -> Result<()> {
        let is_enabled = self.definition.file.write_back && self.record.session.is_none();
        if !is_enabled || outcome.kind != OutcomeKind::Success {
            return Ok(());
        }
        let answer = (outcome.value != Json::null()).then(|| answer_text(&outcome.value));
        let build_episode = |(role, text): (&str, Option<String>)| {
            let text = names::truncate_text(text?.trim(), MAX_TEXT_BYTES);
            let (role, kind) = (Some(role.into()), MemoryKind::Episode);
            (!text.is_empty()).then(|| MemoryEntry { role, kind, ..MemoryEntry::fact(text) })
        };
        let messages = [("user", self.get_reusable_task()?), ("assistant", answer)];
        let entries: Vec<_> = messages.into_iter().filter_map(build_episode).collect();
        if entries.is_empty() {
            return Ok(());
        }
        let request =
            MemoryRequested { tag: "writeback".into(), ..MemoryRequested::remember(entries) };
        let cause = self.build_singleton_origin("completed", ENGINE_SOURCE).id;
        let event = self.record_event(
            EventOrigin::from_cause(&cause, "writeback"),
            Payload::MemoryRequested(request),
        )?;
        let call = self.load_call(CallKey::Request(event.envelope.seq))?;
        self.admit_call(call)
    }

    /// Returns the task in the run's input, or the input's last user message.
    pub fn read_task(&mut self) -> Result<String> {
        match self.load_payload(0)? {
            Payload::RunStarted(run_started) => Ok(get_task_text(&run_started.input)),
            _ => Err(Error::Corrupt(format!("{} does not begin with its start", self.key))),
        }
    }
}
