//! The log prefix that a fork copies from its source run.

use std::collections::{BTreeSet, HashMap};

use runlog_agent::Definition;
use runlog_common::{
    Millis,
    error::{Error, ErrorReason, Result},
};
use runlog_kernel::{
    ENGINE_SOURCE,
    restore::{SourceLog, build_partial_decision_error},
    state::{group::ALGORITHM_PREFIX, keys::RunKey, log},
};
use runlog_proto::{
    Json,
    catalog::{EventOmitted, LlmRequested, Payload, RunStarted},
    ids,
    model::{Message, ModelRequest, count_leading_system},
    v1,
};

use super::{build_not_forkable_error, ids::IdRewriter};

/// After one of these events, the fork copies the call's result and does not execute the call
/// again.
const IRREVERSIBLE_EVENT_TYPES: [&str; 4] =
    ["aaa.tool.started", "aaa.memory.started", "aaa.approval.denied", "runlog.llm.withheld"];
const TERMINAL_EVENT_TYPES: [&str; 4] =
    ["aaa.run.completed", "runlog.run.interrupted", "aaa.run.cancel", "aaa.budget.exceeded"];

/// A copy starts unpaused, and with the budget in its own start event.
pub const CONTROL_EVENT_TYPES: [&str; 3] =
    ["runlog.run.paused", "runlog.run.resumed", "runlog.budget.changed"];

pub struct LogPrefix {
    fork: RunKey,
    at_seq: u64,
    now: Millis,
    deadline_id: String,
    id_rewriter: IdRewriter,
    events: Vec<v1::Event>,
    /// The source run's ids of the results that started calls still lack.
    pending_result_ids: BTreeSet<String>,
    open_children: BTreeSet<String>,
    /// The `source` and the unrewritten `causation_id` of the last event.
    last_source_and_cause: (String, String),
}

pub fn add_fork_hint(error: Error) -> Error {
    match error {
        Error::Rejected(ErrorReason::NotForkable, message) => {
            build_not_forkable_error(format!("{message}. Fork it there"))
        }
        other => other,
    }
}

pub fn decode_payload(event: &v1::Event) -> Result<Payload> {
    let corruption_error = |error| Error::Corrupt(format!("event {}: {error}", event.seq));
    Payload::decode(&event.r#type, &event.data).map_err(corruption_error)
}

/// Returns the event that takes the seq of `event` in the log of `run`, instead of a copy.
pub fn build_omission(run: &RunKey, event: &v1::Event) -> v1::Event {
    let payload = Payload::EventOmitted(EventOmitted { event_type: event.r#type.clone() });
    v1::Event {
        id: ids::derived(&format!("{}/omitted", run.id), event.seq as u32),
        run_id: run.id.to_string(),
        tenant: run.tenant.to_string(),
        seq: event.seq,
        time: event.time,
        r#type: payload.event_type().into(),
        source: ENGINE_SOURCE.into(),
        data: payload.encode(),
        ..Default::default()
    }
}

impl LogPrefix {
    pub fn new(source_run: &RunKey, fork: &RunKey, at_seq: u64, now: Millis) -> Self {
        let (events, pending_result_ids, open_children, last_source_and_cause) = Default::default();
        let (id_rewriter, deadline_id) =
            (IdRewriter::new(&source_run.id, &fork.id), format!("{}:deadline", source_run.id));
        Self {
            fork: fork.clone(),
            at_seq,
            now,
            deadline_id,
            id_rewriter,
            events,
            pending_result_ids,
            open_children,
            last_source_and_cause,
        }
    }

    /// A log that has been copied already.
    pub fn from_events(run: &RunKey, events: Vec<v1::Event>) -> Self {
        Self { events, ..Self::new(run, run, 0, 0) }
    }

    /// Whether the prefix needs the source run's event at `seq`, or a later one.
    pub fn needs_event(&self, seq: u64) -> bool {
        seq <= self.at_seq + 1 || !self.pending_result_ids.is_empty()
    }

    /// Must be called for the source run's events in order. A call that had started at `at_seq` is
    /// not repeated: its result is copied too.
    pub fn process_event(&mut self, event: v1::Event) -> Result<()> {
        let is_pending_result = self.pending_result_ids.remove(&event.id);
        if event.seq > self.at_seq {
            let (source, cause) = &self.last_source_and_cause;
            let is_continuation = event.source == *source || event.r#type == "aaa.run.completed";
            if event.seq == self.at_seq + 1
                && source.starts_with(ALGORITHM_PREFIX)
                && is_continuation
                && event.causation_id == *cause
            {
                let cause_seq =
                    self.build_log()?.find_seq(&self.events[self.events.len() - 1].causation_id);
                return Err(add_fork_hint(build_partial_decision_error(
                    cause_seq.unwrap_or_default(),
                )));
            }
            return if is_pending_result { self.copy_event(event) } else { Ok(()) };
        }
        match event.r#type.as_str() {
            event_type
                if TERMINAL_EVENT_TYPES.contains(&event_type) || event.id == self.deadline_id =>
            {
                return Err(build_not_forkable_error(format!(
                    "it ends at seq {}. Fork it before that",
                    event.seq
                )));
            }
            event_type if IRREVERSIBLE_EVENT_TYPES.contains(&event_type) => {
                self.pending_result_ids.insert(ids::result_of(&event.causation_id));
            }
            "aaa.child.started" | "aaa.child.completed" => match decode_payload(&event)? {
                Payload::ChildStarted(child) => _ = self.open_children.insert(child.child_run_id),
                Payload::ChildCompleted(child) => {
                    _ = self.open_children.remove(&child.child_run_id)
                }
                _ => {}
            },
            _ => {}
        }
        if let Some(child) = self.open_children.first().filter(|_| event.seq == self.at_seq) {
            return Err(build_not_forkable_error(format!(
                "its child {child:?} is open there. Fork the child, or at another seq"
            )));
        }
        self.last_source_and_cause = (event.source.clone(), event.causation_id.clone());
        self.copy_event(event)
    }

    fn copy_event(&mut self, mut event: v1::Event) -> Result<()> {
        match CONTROL_EVENT_TYPES.contains(&&*event.r#type) {
            true => event = build_omission(&self.fork, &event),
            false => self.id_rewriter.rewrite_event(&mut event),
        }
        // Provider state belongs to the source run, and is deleted when that run is erased.
        if event.r#type == "aaa.llm.completed"
            && let Payload::LlmCompleted(mut reply) = decode_payload(&event)?
            && reply.state_id.take().or(reply.response.state_id.take()).is_some()
        {
            event.data = Payload::LlmCompleted(reply).encode();
        }
        // Deadlines and timers are measured from the fork's start.
        (event.seq, event.time) =
            (self.events.len() as u64, Some(log::convert_to_timestamp(self.now)));
        self.events.push(event);
        Ok(())
    }

    pub fn data_bytes(&self) -> usize {
        self.events.iter().map(|event| event.data.len()).sum()
    }

    /// Replaces the start event with the result of `build_start`, called with the original input.
    pub fn replace_start_event(
        &mut self,
        definition: &Definition,
        build_start: impl Fn(Json) -> RunStarted,
    ) -> Result<()> {
        let Payload::RunStarted(source_start) = decode_payload(&self.events[0])? else {
            return Err(Error::Corrupt("the first event of the log is not aaa.run.started".into()));
        };
        let file = &definition.file;
        let is_different_algorithm = source_start.algo != file.algorithm_name
            || file.algorithm.get_requirements().is_external && source_start.agent != file.name;
        if is_different_algorithm && self.at_seq > 0 {
            return Err(build_not_forkable_error("only at seq 0 can another algorithm take over"));
        }
        self.events[0].data = Payload::RunStarted(build_start(source_start.input)).encode();
        Ok(())
    }

    /// Updates model requests to match the fork's definition. A request without a reply is replaced
    /// by its entry in `replayed_requests`. One with a reply changes only its system prompt, since
    /// later requests of its conversation are sent with that prompt.
    pub fn rewrite_model_requests(
        &mut self,
        replayed_requests: &HashMap<String, LlmRequested>,
    ) -> Result<()> {
        let request_ids = self.events.iter().filter_map(|event| ids::request_of(&event.id));
        let answered_ids: BTreeSet<String> = request_ids.map(String::from).collect();
        // By request id: its leading system messages, before guards redacted them.
        let mut unredacted_messages: HashMap<String, Vec<Message>> = HashMap::new();
        for event in &mut self.events {
            let is_redaction = event.r#type == "runlog.llm.redacted";
            let id = if is_redaction { &event.causation_id } else { &event.id };
            let Some(new_payload) = replayed_requests.get(id) else { continue };
            let (Payload::LlmRequested(mut stored_payload)
            | Payload::LlmRedacted(mut stored_payload)) = decode_payload(event)?
            else {
                continue;
            };
            let mut system_messages = new_payload.request.messages
                [..count_leading_system(&new_payload.request.messages)]
                .to_vec();
            if !is_redaction {
                unredacted_messages.insert(
                    id.clone(),
                    stored_payload.request.messages
                        [..count_leading_system(&stored_payload.request.messages)]
                        .to_vec(),
                );
            } else if let Some(original_messages) = unredacted_messages.get(id) {
                for message in &mut system_messages {
                    let index = original_messages.iter().position(|original| original == message);
                    if let Some(redacted_message) =
                        index.and_then(|index| stored_payload.request.messages.get(index))
                    {
                        *message = redacted_message.clone();
                    }
                }
            }
            stored_payload
                .request
                .messages
                .splice(..count_leading_system(&stored_payload.request.messages), system_messages);
            if !answered_ids.contains(id) {
                let messages = if is_redaction {
                    stored_payload.request.messages
                } else {
                    // The algorithm does not generate the messages that the server added.
                    let notices =
                        stored_payload.request.messages.into_iter().filter(Message::is_notice);
                    new_payload.request.messages.iter().cloned().chain(notices).collect()
                };
                stored_payload.request = ModelRequest {
                    messages,
                    history: stored_payload.request.history,
                    ..new_payload.request.clone()
                };
            }
            event.data = Payload::LlmRequested(stored_payload).encode();
        }
        Ok(())
    }

    pub fn build_log(&self) -> Result<SourceLog> {
        let mut log = SourceLog::from_first_event(self.events[0].clone())?;
        self.events[1..].iter().try_for_each(|event| log.push_event(event.clone()))?;
        Ok(log)
    }
}
