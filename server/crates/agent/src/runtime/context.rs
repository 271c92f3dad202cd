//! An algorithm's interface to its run: state, log and actions.

use std::sync::Arc;

use bytes::Bytes;
use foundationdb_tuple::TuplePack;
use runlog_common::{
    codec::{decode, encode},
    error::{Error, Result},
    kv::{Key, entry_kind::EntryKind},
};
use runlog_proto::{
    Json,
    catalog::{Outcome, Payload},
    ids,
    model::ToolSpec,
};
use serde::{Serialize, de::DeserializeOwned};

use crate::Agent;

/// The key of the entry that [`Context::set_layout_version`] writes.
pub fn build_layout_key() -> Key {
    EntryKind::Algorithm.build_key("layout")
}

/// A reference to an event of the run.
pub struct EventRef<'a> {
    pub seq: u64,
    pub id: &'a str,
    pub payload: &'a Payload,
}

pub enum Action {
    /// Records an event. A request starts its call, and `runlog.timer.set` its timer.
    Emit {
        id: String,
        payload: Box<Payload>,
    },
    StartChild(NewChild),
    /// No effect if the child has already ended.
    CancelChild {
        run_id: String,
        reason: String,
    },
    Finish(Outcome),
}

pub struct NewChild {
    pub run_id: String,
    /// The child agent's key in the definition's `agents`.
    pub agent: String,
    pub input: Json,
    pub tag: Option<String>,
    /// Applies unless the child agent's own deadline is shorter.
    pub deadline_s: Option<f64>,
}

/// Access to the run's state entries and its log.
pub trait StateStore {
    fn get(&mut self, key: &Key) -> Option<Bytes>;
    fn put(&mut self, key: Key, value: Bytes);
    fn remove(&mut self, key: &Key);
    /// The payloads at `seqs`. Too much at once is [`runlog_common::error::Error::Invalid`].
    fn read_payloads(&mut self, seqs: &[u64]) -> Result<Vec<Payload>>;
}

/// The model and tools that the agent file's names resolved to when the run started.
pub trait DefinitionLookup {
    fn model(&self) -> Option<&str>;
    fn tool_specs(&self) -> &Arc<[ToolSpec]>;
    /// Whether `tool` exists and `arguments` match its schema.
    fn is_valid_call(&self, tool: &str, arguments: &Json) -> bool;
}

pub struct Context<'a> {
    pub definition: &'a dyn DefinitionLookup,
    pub run_id: &'a str,
    /// Whether the run is a session turn. The log does not record this, so stored state must not
    /// depend on it.
    pub is_turn: bool,
    state_store: &'a mut dyn StateStore,
    cause_id: &'a str,
    actions: Vec<Action>,
}

impl<'a> Context<'a> {
    pub fn new(
        definition: &'a dyn DefinitionLookup,
        run_id: &'a str,
        state_store: &'a mut dyn StateStore,
        cause_id: &'a str,
    ) -> Self {
        Self { definition, run_id, is_turn: false, state_store, cause_id, actions: Vec::new() }
    }

    pub fn into_actions(self) -> Vec<Action> {
        self.actions
    }

    /// Reads the state stored under `key`. Keep values small, and refer to log events by seq.
    pub fn get_state<T: DeserializeOwned>(&mut self, key: impl TuplePack) -> Result<Option<T>> {
        self.state_store
            .get(&EntryKind::Algorithm.build_key(key))
            .map(|bytes| decode(&bytes))
            .transpose()
    }

    /// As [`Context::get_state`], but a missing entry is a corruption error.
    pub fn require_state<T: DeserializeOwned>(&mut self, key: impl TuplePack) -> Result<T> {
        self.get_state(key)?
            .ok_or_else(|| self.build_corruption_error("an algorithm state entry is missing"))
    }

    pub fn build_corruption_error(&self, description: &str) -> Error {
        Error::Corrupt(format!("run {:?}: {description}", self.run_id))
    }

    pub fn set_state<T: Serialize>(&mut self, key: impl TuplePack, value: &T) {
        self.state_store.put(EntryKind::Algorithm.build_key(key), encode(value));
    }

    /// Called at run start by an algorithm that has changed its state layout and still reads older
    /// layouts. `verify` then does not check older runs against the new layout.
    pub fn set_layout_version(&mut self, layout: u8) {
        self.state_store.put(build_layout_key(), encode(&layout));
    }

    pub fn remove_state(&mut self, key: impl TuplePack) {
        self.state_store.remove(&EntryKind::Algorithm.build_key(key));
    }

    pub fn read_payload(&mut self, seq: u64) -> Result<Payload> {
        self.read_payloads(&[seq])?
            .pop()
            .ok_or_else(|| self.build_corruption_error("an event is missing from its log"))
    }

    pub fn read_input(&mut self) -> Result<Json> {
        match self.read_payload(0)? {
            Payload::RunStarted(start_event) => Ok(start_event.input),
            _ => Err(self.build_corruption_error("its log does not begin with a start event")),
        }
    }

    pub fn read_payloads(&mut self, seqs: &[u64]) -> Result<Vec<Payload>> {
        self.state_store.read_payloads(seqs)
    }

    /// The id of the next emitted event.
    pub fn peek_event_id(&self) -> String {
        ids::derived(self.cause_id, self.actions.len() as u32)
    }

    pub fn emit_event(&mut self, mut payload: Payload) {
        if let Payload::ToolRequested(request) = &mut payload {
            request.arguments = request.arguments.without_duplicate_keys();
        }
        let id = self.peek_event_id();
        self.actions.push(Action::Emit { id, payload: Box::new(payload) });
    }

    /// Derives the run id of the child with `tag`.
    pub fn derive_child_id(&self, tag: &str) -> String {
        ids::stable_id("", &[self.run_id, tag], 26)
    }

    /// `tag` must be unique among the run's children.
    pub fn start_child(&mut self, agent: &Agent, tag: &str, input: Json, deadline_s: Option<f64>) {
        let (run_id, agent, tag) =
            (self.derive_child_id(tag), agent.key().into(), Some(tag.into()));
        self.push_action(Action::StartChild(NewChild { run_id, agent, input, tag, deadline_s }));
    }

    pub fn push_action(&mut self, action: Action) {
        self.actions.push(action);
    }

    pub fn finish_run(&mut self, outcome: Outcome) {
        self.actions.push(Action::Finish(outcome));
    }
}
