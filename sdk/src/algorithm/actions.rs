//! The actions that an algorithm takes in response to one event.

use std::time::Duration;

use runlog_proto::JsonError;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;

use super::{Prompt, Step};
use crate::{
    Failure, Json,
    catalog::{
        AlgorithmWoken, ChildRequested, Outcome, Payload, TimerSet, ToolRequested,
        ValidateRequested,
    },
    ids,
    model::ToolCall,
    run::to_millis,
    v1,
};

pub(super) const CHANGED_EVENT_TYPE: &str = "durable.changed";
pub(super) const RECORDED_EVENT_TYPE: &str = "durable.recorded";

/// The events that commit atomically with the acknowledgement of the event being handled.
///
/// Each request method returns an id, which [`Event::answers`](super::Event::answers) returns for
/// the request's result.
#[derive(Debug, Default)]
pub struct Actions {
    /// From [`Event::get_cause_seq`](super::Event::get_cause_seq), for the ids.
    seq: u64,
    payloads: Vec<Payload>,
    /// In a replay, the logged actions for this event.
    logged_actions: Option<Vec<Payload>>,
    failure: Option<Failure>,
    needs_wake: bool,
}

/// Returns the seq of the event that caused the action `id`.
pub(super) fn parse_cause_seq(id: &str) -> Option<u64> {
    Some(ids::parse_action_id(id)?.0)
}

impl Actions {
    pub(super) fn new(seq: u64, logged_actions: Option<Vec<Payload>>) -> Self {
        Self { seq, logged_actions, ..Self::default() }
    }

    pub(super) fn get_seq(&self) -> u64 {
        self.seq
    }

    pub(super) fn take_logged(&mut self) -> Option<Vec<Payload>> {
        self.logged_actions.take()
    }

    pub(super) fn take_failure(&mut self) -> Result<(), Failure> {
        self.failure.take().map_or(Ok(()), Err)
    }

    /// Makes the acknowledgement cause another delivery. A replay does not compare this.
    pub(super) fn request_wake(&mut self) {
        self.needs_wake = true;
    }

    /// The number of model calls, tool calls and steps.
    pub(super) fn count_calls(&self) -> usize {
        let is_call = |action: &&Payload| {
            matches!(action, Payload::LlmRequested(_) | Payload::ToolRequested(_))
        };
        self.payloads.iter().filter(is_call).count()
    }

    pub(super) fn build_new_events(&self) -> Vec<v1::NewEvent> {
        let build_event = |(index, action): (usize, &Payload)| v1::NewEvent {
            id: ids::format_action_id(self.seq, index),
            r#type: action.event_type().into(),
            data: action.encode(),
            ..Default::default()
        };
        let wake = self.needs_wake.then_some(Payload::AlgorithmWoken(AlgorithmWoken {}));
        self.payloads.iter().chain(&wake).enumerate().map(build_event).collect()
    }

    pub(super) fn into_payloads(self) -> Vec<Payload> {
        self.payloads
    }

    pub(super) fn request_step(&mut self, step: Step, arguments: impl Serialize) -> String {
        let request = ToolRequested {
            call_id: step.call_id.unwrap_or_else(|| self.next_action_id()),
            arguments: self.encode_object(&step.name, arguments),
            name: step.name,
            raw_arguments: None,
            step: Some(step.options),
        };
        self.push_action(Payload::ToolRequested(request))
    }

    /// Calls a model. The result is an `aaa.llm.completed` or `aaa.llm.failed` event.
    pub fn ask(&mut self, prompt: impl Into<Prompt>) -> String {
        let Prompt(mut request) = prompt.into();
        request.tag = self.next_action_id();
        self.push_action(Payload::LlmRequested(request))
    }

    /// Calls one of the agent's `tools`. The result is an `aaa.tool.completed` or `aaa.tool.failed`
    /// event.
    pub fn call(&mut self, tool: &str, arguments: impl Serialize) -> String {
        let arguments = self.encode_object(tool, arguments);
        self.call_for_model(&ToolCall {
            id: self.next_action_id(),
            ..ToolCall::new(tool, arguments)
        })
    }

    /// As [`call`](Self::call), for a call in a model's reply.
    pub fn call_for_model(&mut self, call: &ToolCall) -> String {
        let ToolCall { id: call_id, name, arguments, raw_arguments, .. } = call.clone();
        self.push_action(Payload::ToolRequested(ToolRequested {
            call_id,
            name,
            arguments,
            raw_arguments,
            step: None,
        }))
    }

    /// Starts one of the agent's `agents` as a child. The result is an `aaa.child.completed` event.
    pub fn child(&mut self, agent: &str, input: impl Serialize) -> String {
        let (input, tag) = (self.encode_object(agent, input), Some(self.next_action_id()));
        self.push_action(Payload::ChildRequested(ChildRequested {
            agent: agent.into(),
            input,
            tag,
        }))
    }

    /// Checks `candidate` with one of the agent's `validators`. The result is an
    /// `aaa.validate.completed` event.
    pub fn validate(
        &mut self,
        validator: &str,
        candidate: &str,
        context: impl Serialize,
    ) -> String {
        let context = self.encode_object(validator, context);
        let (validator, candidate) = (validator.into(), candidate.into());
        self.push_action(Payload::ValidateRequested(ValidateRequested {
            candidate,
            validator,
            context,
        }))
    }

    /// Sets a timer that logs `aaa.timer.fired` after `delay`.
    pub fn sleep(&mut self, delay: Duration) -> String {
        self.push_action(Payload::TimerSet(TimerSet {
            kind: "sleep".into(),
            delay_ms: to_millis(delay),
        }))
    }

    /// Logs an event of a user-defined type.
    pub fn emit(&mut self, event_type: &str, data: impl Serialize) {
        if ids::is_engine_type(event_type) {
            self.record_failure(format!("{event_type} is reserved: use a prefix of your own"));
        }
        let data = self.encode_object(event_type, data);
        self.push_action(Payload::Other { event_type: event_type.into(), data });
    }

    /// Ends the run. Later actions are dropped.
    pub fn finish(&mut self, outcome: Outcome) {
        self.push_action(Payload::RunCompleted(outcome));
    }

    /// Versions a code change for open runs. Returns false when replaying an event that older code
    /// handled. Otherwise returns true, and logs `durable.changed` with `label`.
    pub fn changed(&mut self, label: &str) -> bool {
        let data = Json::from(json!({"label": label}));
        let is_new = self.logged_actions.is_none()
            || self.peek_logged_data(CHANGED_EVENT_TYPE) == Some(&data);
        if is_new {
            self.emit(CHANGED_EVENT_TYPE, data);
        }
        is_new
    }

    /// Logs the result of `create_value` as `durable.recorded`, and in a replay returns the logged
    /// value. Use it for random numbers, ids and settings. `create_value` may be called again after
    /// a crash, so side effects belong in tools.
    pub fn record<T: Serialize + DeserializeOwned>(
        &mut self,
        create_value: impl FnOnce() -> T,
    ) -> T {
        #[derive(Serialize, Deserialize)]
        struct RecordedValue<T> {
            value: T,
        }
        let logged_record =
            self.peek_logged_data(RECORDED_EVENT_TYPE).and_then(|data| data.decode().ok());
        let record = logged_record.unwrap_or_else(|| RecordedValue { value: create_value() });
        self.emit(RECORDED_EVENT_TYPE, &record);
        record.value
    }

    /// Returns the data of the next logged action, if its type is `expected_type`.
    fn peek_logged_data(&self, expected_type: &str) -> Option<&Json> {
        match self.logged_actions.as_ref()?.get(self.payloads.len())? {
            Payload::Other { event_type, data } if event_type == expected_type => Some(data),
            _ => None,
        }
    }

    pub(super) fn next_action_id(&self) -> String {
        ids::format_action_id(self.seq, self.payloads.len())
    }

    pub(super) fn push_action(&mut self, action: Payload) -> String {
        let id = self.next_action_id();
        if !is_final(&self.payloads) {
            self.payloads.push(action);
        }
        id
    }

    pub(super) fn has_finished(&self) -> bool {
        is_final(&self.payloads)
    }

    fn encode_object(&mut self, target: &str, value: impl Serialize) -> Json {
        let object = Json::encode(&value)
            .and_then(|json| if json.is_object() { Ok(json) } else { Err(JsonError::NotAnObject) });
        object.unwrap_or_else(|error| {
            self.record_failure(format!("the data for {target}: {error}"));
            Json::empty_object()
        })
    }

    fn record_failure(&mut self, message: String) {
        self.failure.get_or_insert(Failure::new("InvalidAction", message));
    }
}

/// Whether these actions end the run.
pub(super) fn is_final(actions: &[Payload]) -> bool {
    matches!(actions.last(), Some(Payload::RunCompleted(_)))
}
