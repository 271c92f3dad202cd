//! One instance's requests: which are unsent, which the log has, and what resolves each.

use std::collections::VecDeque;

use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{
    commands::{Command, Resolution},
    conversations::{Conversations, Fingerprint},
    requests::Request,
    signals::{Signal, Signals},
};
use crate::{
    Code, Error, Failure, Json, Result,
    algorithm::{
        Actions, Event, Mismatch,
        actions::{CHANGED_EVENT_TYPE, RECORDED_EVENT_TYPE},
    },
    catalog::{Outcome, Payload, ToolError},
    run::to_millis,
};

pub(super) const CANCELLED_EVENT_TYPE: &str = "durable.cancelled";

/// An action of the function that no event of the log stands for yet.
struct Unsent {
    /// Without a key, its `call_id` or `tag` is set once its id is known.
    payload: Payload,
    purpose: Purpose,
    has_key: bool,
    ignores_changes: bool,
}

enum Purpose {
    /// Its result resolves this handle.
    Request(u64, RequestState),
    /// It cancels this handle, whose label is its data.
    Cancel(u64),
    Note,
}

/// What is kept of the function's own request, which may differ from the logged one.
enum RequestState {
    Conversation(Fingerprint),
    Arguments(Json),
    None,
}

struct OpenRequest {
    handle: u64,
    id: String,
    state: RequestState,
}

#[derive(Serialize, Deserialize)]
struct Recorded {
    key: String,
    value: Json,
}

/// What later parts of the log say, for calls that cannot wait for the replay to get there.
#[derive(Default)]
struct Lookahead {
    recorded: HashMap<String, Json>,
    changed: HashSet<String>,
    cancelled: HashSet<String>,
}

#[derive(Default)]
pub(super) struct Journal {
    instance: u64,
    /// Commands that have not entered the bridge's queue.
    pub outbox: Vec<Command>,
    /// Of the last `start` or `resolve`.
    number: u64,
    is_idle: bool,
    is_finished: bool,
    /// Why the function has ended without an outcome.
    pub failure: Option<Failure>,
    pub is_replaying: bool,
    /// A task holds the run, and will send what is unsent.
    pub is_collecting: bool,
    pub expects_delivery: bool,
    time_ms: u64,
    unsent: VecDeque<Unsent>,
    /// By what [`Event::answers`] returns for the result.
    open: HashMap<String, OpenRequest>,
    /// The handles that are neither resolved nor cancelled.
    awaited: HashSet<u64>,
    /// The handles that were resolved since the function was last idle. They can still be cancelled.
    resolved: HashSet<u64>,
    /// What names each handle in the log: its request's id, or a signal's type and count.
    labels: HashMap<u64, String>,
    /// How often each key has been used, by its namespace.
    key_counts: HashMap<(&'static str, String), u32>,
    changes: HashMap<String, bool>,
    lookahead: Lookahead,
    signals: Signals,
    conversations: Conversations,
}

/// The field of a request that holds its key.
fn get_key_mut(payload: &mut Payload) -> Option<(&'static str, &mut String)> {
    match payload {
        Payload::ToolRequested(request) => Some(("call", &mut request.call_id)),
        Payload::LlmRequested(request) => Some(("model", &mut request.tag)),
        Payload::ChildRequested(request) => Some(("child", request.tag.get_or_insert_default())),
        _ => None,
    }
}

/// A request's type, name and key.
pub(super) fn get_request_identity(payload: &Payload) -> [&str; 3] {
    let [name, key] = match payload {
        Payload::ToolRequested(request) => [&*request.name, &request.call_id],
        Payload::LlmRequested(request) => ["", &request.tag],
        Payload::ChildRequested(request) => {
            [&*request.agent, request.tag.as_deref().unwrap_or_default()]
        }
        _ => ["", ""],
    };
    [payload.event_type(), name, key]
}

impl Unsent {
    fn new_note(payload: Payload) -> Self {
        Self { payload, purpose: Purpose::Note, has_key: false, ignores_changes: false }
    }

    /// Fills in what depends on ids. `id` is the one that it would be logged with.
    fn prepare(&mut self, id: &str, labels: &HashMap<u64, String>) {
        if let Some((_, key)) = get_key_mut(&mut self.payload).filter(|_| !self.has_key) {
            id.clone_into(key);
        }
        if let (Purpose::Cancel(handle), Payload::Other { data, .. }) =
            (&self.purpose, &mut self.payload)
        {
            *data = json!({"request": labels.get(handle)}).into();
        }
    }

    /// For one that is not equal to `logged`.
    fn matches(&self, logged: &Payload) -> bool {
        let [own, logged] = [&self.payload, logged].map(std::slice::from_ref);
        get_request_identity(&own[0]) == get_request_identity(&logged[0])
            && (self.ignores_changes || Mismatch::between(own, logged).is_none())
    }
}

/// The side of the foreign runtime.
impl Journal {
    pub fn new(instance: u64) -> Self {
        Self { instance, is_idle: true, ..Self::default() }
    }

    fn set_busy(&mut self) -> Result<()> {
        if self.is_finished {
            let message = format!("instance {} has finished", self.instance);
            return Err(Error::new(Code::NotFound, message));
        }
        self.is_idle = false;
        Ok(())
    }

    /// `key`, with a suffix from its second use on.
    fn make_unique(&mut self, namespace: &'static str, key: &str) -> String {
        let count = self.key_counts.entry((namespace, key.into())).or_default();
        *count += 1;
        if *count == 1 { key.into() } else { format!("{key}#{count}") }
    }

    fn add_note(&mut self, event_type: &str, data: Json) {
        let payload = Payload::Other { event_type: event_type.into(), data };
        self.unsent.push_back(Unsent::new_note(payload));
    }

    pub fn add_request(&mut self, handle: u64, request: Request) -> Result<()> {
        self.set_busy()?;
        let (mut payload, key, ignores_changes) = match request {
            Request::Action { payload, key, ignores_changes } => (*payload, key, ignores_changes),
            Request::Signal(event_type) => {
                self.wait_for_signal(handle, &event_type);
                return Ok(());
            }
        };
        if let Some((key, (namespace, field))) = key.as_ref().zip(get_key_mut(&mut payload)) {
            *field = self.make_unique(namespace, key);
        }
        let purpose = match &mut payload {
            Payload::Other { .. } => Purpose::Note,
            Payload::LlmRequested(requested) => {
                let fingerprint = self.conversations.compact(requested);
                Purpose::Request(handle, RequestState::Conversation(fingerprint))
            }
            Payload::ToolRequested(requested) if requested.step.is_some() => {
                Purpose::Request(handle, RequestState::Arguments(requested.arguments.clone()))
            }
            _ => Purpose::Request(handle, RequestState::None),
        };
        if matches!(purpose, Purpose::Request(..)) {
            self.awaited.insert(handle);
        }
        self.unsent.push_back(Unsent { payload, purpose, has_key: key.is_some(), ignores_changes });
        Ok(())
    }

    fn wait_for_signal(&mut self, handle: u64, event_type: &str) {
        let label = format!("signal:{}", self.make_unique("signal", event_type));
        self.awaited.insert(handle);
        if !self.lookahead.cancelled.contains(&label) {
            self.signals.add_wait(event_type, handle);
        }
        self.labels.insert(handle, label);
        self.resolve_signal(event_type);
    }

    pub fn cancel_request(&mut self, handle: u64) {
        let is_pending = self.awaited.remove(&handle) || self.resolved.remove(&handle);
        if !is_pending || self.set_busy().is_err() {
            return;
        }
        let payload =
            Payload::Other { event_type: CANCELLED_EVENT_TYPE.into(), data: Json::null() };
        self.unsent
            .push_back(Unsent { purpose: Purpose::Cancel(handle), ..Unsent::new_note(payload) });
        if let Some(event_type) = self.signals.cancel_wait(handle) {
            self.resolve_signal(&event_type);
        }
    }

    pub fn record(&mut self, name: &str, value: Json) -> Result<Json> {
        self.set_busy()?;
        let key = self.make_unique("record", name);
        let value = self.lookahead.recorded.remove(&key).unwrap_or(value);
        let data = Json::encode(&Recorded { key, value: value.clone() })
            .map_err(Error::invalid_argument)?;
        self.add_note(RECORDED_EVENT_TYPE, data);
        Ok(value)
    }

    pub fn check_change(&mut self, label: &str) -> Result<bool> {
        self.set_busy()?;
        if let Some(is_new) = self.changes.get(label) {
            return Ok(*is_new);
        }
        let is_new = !self.is_replaying || self.lookahead.changed.contains(label);
        if is_new {
            self.add_note(CHANGED_EVENT_TYPE, json!({"label": label}).into());
        }
        self.changes.insert(label.into(), is_new);
        Ok(is_new)
    }

    pub fn set_idle(&mut self, number: u64) {
        if number != self.number {
            return;
        }
        self.is_idle = true;
        for handle in self.resolved.drain() {
            self.labels.remove(&handle);
            self.signals.remove_wait(handle);
        }
    }

    pub fn finish(&mut self, outcome: Result<Outcome, Failure>) -> Result<()> {
        self.set_busy()?;
        self.is_finished = true;
        match outcome {
            Ok(outcome) => self.unsent.push_back(Unsent::new_note(Payload::RunCompleted(outcome))),
            Err(failure) => self.failure = Some(failure),
        }
        Ok(())
    }

    pub fn abandon(&mut self) {
        if self.finish(Err(Failure::abandoned("the function's runtime has shut down"))).is_ok() {
            self.unsent.clear();
            self.open.clear();
            // There is nothing to send, so it must not ask for a delivery.
            self.expects_delivery = true;
        }
    }
}

/// The side of the log.
impl Journal {
    pub fn is_idle(&self) -> bool {
        self.is_idle || self.is_finished
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// Whether the function is idle, and has ended or waits for an event. Otherwise no delivery
    /// might ever follow an acknowledgement.
    pub fn is_suspended(&self) -> bool {
        self.is_finished || self.is_idle && !self.awaited.is_empty()
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty() || self.failure.is_some()
    }

    /// The handle of an open step, and the arguments that the function has requested.
    pub fn get_step(&self, request_id: &str) -> Option<(u64, Json)> {
        match self.open.get(request_id)? {
            OpenRequest { handle, state: RequestState::Arguments(arguments), .. } => {
                Some((*handle, arguments.clone()))
            }
            _ => None,
        }
    }

    pub fn read_ahead(&mut self, action: &Payload) {
        let Payload::Other { event_type, data } = action else { return };
        let read_text = |field: &str| data.decode::<HashMap<String, String>>().ok()?.remove(field);
        match &**event_type {
            RECORDED_EVENT_TYPE => {
                let recorded = data.decode().map(|Recorded { key, value }| (key, value));
                self.lookahead.recorded.extend(recorded);
            }
            CHANGED_EVENT_TYPE => self.lookahead.changed.extend(read_text("label")),
            CANCELLED_EVENT_TYPE => self.lookahead.cancelled.extend(read_text("request")),
            _ => {}
        }
    }

    pub fn apply_event(&mut self, event: &Event, agent: &str, tenant: &str) -> Result<(), Failure> {
        let time_ms = to_millis(event.time.duration_since(std::time::UNIX_EPOCH)?);
        let result = match &event.payload {
            Payload::RunStarted(started) => {
                self.advance(time_ms);
                let start = Command::Start {
                    instance: self.instance,
                    number: self.number,
                    agent: agent.into(),
                    run_id: event.run_id.clone(),
                    tenant: tenant.into(),
                    meta: event.meta.clone(),
                    input: started.input.clone(),
                    time_ms,
                    replaying: self.is_replaying,
                };
                self.outbox.push(start);
                return Ok(());
            }
            Payload::Other { event_type, data } => {
                let signal = Signal { seq: event.seq, time_ms, data: data.clone() };
                self.signals.add_signal(event_type, signal);
                self.resolve_signal(event_type);
                return Ok(());
            }
            Payload::LlmCompleted(reply) => Ok(Json::encode(&reply.response)?),
            Payload::LlmFailed(failed) => {
                Err(ToolError::new(&failed.error.error_type, &failed.error.message))
            }
            Payload::ToolCompleted(completed) => Ok(completed.result.clone()),
            Payload::ToolFailed(failed) => Err(failed.error.clone()),
            Payload::ChildCompleted(child) if !child.adopted => Ok(Json::encode(&child.outcome)?),
            Payload::TimerFired(_) => Ok(Json::null()),
            _ => return Ok(()),
        };
        let Some(request) = event.answers().and_then(|key| self.open.remove(key)) else {
            return Ok(());
        };
        let is_withheld = self.lookahead.cancelled.contains(&request.id);
        if is_withheld || !self.awaited.contains(&request.handle) {
            return Ok(());
        }
        if let (Payload::LlmCompleted(reply), RequestState::Conversation(fingerprint)) =
            (&event.payload, request.state)
        {
            self.conversations.add_reply(request.id, fingerprint, &reply.response.message);
        }
        self.resolve(request.handle, time_ms, result);
        Ok(())
    }

    fn advance(&mut self, time_ms: u64) {
        self.number += 1;
        self.is_idle = false;
        self.time_ms = self.time_ms.max(time_ms);
    }

    fn resolve(&mut self, handle: u64, time_ms: u64, result: Result<Json, ToolError>) {
        self.awaited.remove(&handle);
        self.resolved.insert(handle);
        self.advance(time_ms);
        let resolve = Command::Resolve {
            instance: self.instance,
            number: self.number,
            handle,
            time_ms: self.time_ms,
            replaying: self.is_replaying,
            result: result.map_or_else(|error| Resolution::Error(error.into()), Resolution::Value),
        };
        self.outbox.push(resolve);
    }

    fn resolve_signal(&mut self, event_type: &str) {
        if let Some((handle, signal)) = self.signals.take_pair(event_type) {
            self.resolve(handle, signal.time_ms, Ok(signal.data));
        }
    }

    /// Moves up to `limit` unsent actions to `actions`, in the order in which they were taken.
    pub fn send_unsent(&mut self, actions: &mut Actions, limit: usize) {
        for _ in 0..limit {
            let Some(mut unsent) = self.unsent.pop_front() else { return };
            unsent.prepare(&actions.next_action_id(), &self.labels);
            self.take_action(unsent, actions);
        }
    }

    /// Finds the unsent action that `logged` stands for, and returns whether there is one.
    pub fn match_logged(&mut self, logged: &Payload, actions: &mut Actions) -> bool {
        let id = actions.next_action_id();
        let equal = self.unsent.iter_mut().position(|unsent| {
            unsent.prepare(&id, &self.labels);
            unsent.payload == *logged
        });
        let index = equal.or_else(|| self.unsent.iter().position(|unsent| unsent.matches(logged)));
        let Some(unsent) = index.and_then(|index| self.unsent.remove(index)) else { return false };
        self.take_action(Unsent { payload: logged.clone(), ..unsent }, actions);
        true
    }

    /// The unsent action that is most similar to `logged`, for an error message.
    pub fn find_nearest(&self, logged: &Payload) -> Option<Payload> {
        let expected = get_request_identity(logged);
        let nearest = self.unsent.iter().rev().max_by_key(|unsent| {
            get_request_identity(&unsent.payload)
                .iter()
                .zip(expected)
                .take_while(|(a, b)| *a == b)
                .count()
        });
        nearest.map(|unsent| unsent.payload.clone())
    }

    fn take_action(&mut self, Unsent { payload, purpose, .. }: Unsent, actions: &mut Actions) {
        let child_tag = match &payload {
            Payload::ChildRequested(child) => child.tag.clone(),
            _ => None,
        };
        let id = actions.push_action(payload);
        match purpose {
            Purpose::Request(handle, state) => {
                self.labels.insert(handle, id.clone());
                let key = child_tag.unwrap_or_else(|| id.clone());
                self.open.insert(key, OpenRequest { handle, id, state });
            }
            Purpose::Cancel(handle) => drop(self.labels.remove(&handle)),
            Purpose::Note => {}
        }
    }
}
