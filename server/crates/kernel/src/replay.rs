//! Replays an algorithm over a log, in memory, and pairs what it decides on each event with what
//! the log has. A fork, an import and `runlog replay` differ only in which differences they accept.

use std::collections::HashMap;

use bytes::Bytes;
use runlog_agent::{Action, Definition, EventRef, StateStore};
use runlog_common::{
    error::{Error, Result},
    kv::Key,
};
use runlog_proto::{catalog::Payload, ids::ALGORITHM_PREFIX, session::ALGO_PREFIX};

use crate::{
    ALGORITHM_SOURCE,
    step::decision::{check_read_size, finish_if_invalid, make_decision},
};

/// An event of the log that is replayed.
pub struct LoggedEvent<'a> {
    pub seq: u64,
    pub id: &'a str,
    pub cause: &'a str,
    pub source: &'a str,
    pub payload: &'a Payload,
    pub data_bytes: usize,
}

pub struct Replayer<'a> {
    definition: &'a Definition,
    run_id: &'a str,
    is_turn: bool,
    state_store: InMemoryStateStore<'a>,
    /// The logged decisions that have not been taken, by the id of their cause.
    pending_decisions: HashMap<&'a str, Vec<&'a LoggedEvent<'a>>>,
}

impl<'a> Replayer<'a> {
    /// `events` is the run's log from seq 0.
    pub fn new(
        definition: &'a Definition,
        run_id: &'a str,
        is_turn: bool,
        events: &'a [LoggedEvent<'a>],
    ) -> Self {
        // A session starts its turns itself, and an external algorithm logs a request for a child.
        let starts_children = events.first().is_some_and(|event| {
            matches!(event.payload, Payload::RunStarted(start)
                if start.algo != "external" && !start.algo.starts_with(ALGO_PREFIX))
        });
        let mut pending_decisions = HashMap::<_, Vec<_>>::new();
        for event in events {
            let is_decision = match event.payload {
                Payload::ChildStarted(_) => starts_children && !event.cause.is_empty(),
                _ => event.source == ALGORITHM_SOURCE || event.source.starts_with(ALGORITHM_PREFIX),
            };
            if is_decision {
                pending_decisions.entry(event.cause).or_default().push(event);
            }
        }
        let state_store = InMemoryStateStore { events, values: HashMap::new() };
        Self { definition, run_id, is_turn, state_store, pending_decisions }
    }

    /// Returns the actions that the algorithm takes on `event` now. Events must be applied in order.
    pub fn apply_event(&mut self, event: &LoggedEvent) -> Result<Vec<Action>> {
        let event = EventRef { seq: event.seq, id: event.id, payload: event.payload };
        let (actions, _) = make_decision(
            self.definition,
            self.run_id,
            self.is_turn,
            &mut self.state_store,
            &event,
        );
        finish_if_invalid(actions)
    }

    /// Removes and returns the events that record the algorithm's original actions on `event`.
    pub fn take_logged_decisions(&mut self, event: &LoggedEvent) -> Vec<&'a LoggedEvent<'a>> {
        self.pending_decisions.remove(event.id).unwrap_or_default()
    }

    pub fn has_pending_decisions(&self) -> bool {
        !self.pending_decisions.is_empty()
    }

    /// Returns the logged decisions that have not been taken, in the order of the log.
    pub fn list_pending_decisions(&self) -> Vec<&'a LoggedEvent<'a>> {
        let mut decisions: Vec<_> = self.pending_decisions.values().flatten().copied().collect();
        decisions.sort_unstable_by_key(|decision| decision.seq);
        decisions
    }
}

/// A substitute for the algorithm state that a transition stores in a run's entries.
struct InMemoryStateStore<'a> {
    events: &'a [LoggedEvent<'a>],
    values: HashMap<Key, Bytes>,
}

impl StateStore for InMemoryStateStore<'_> {
    fn get(&mut self, key: &Key) -> Option<Bytes> {
        self.values.get(key).cloned()
    }

    fn put(&mut self, key: Key, value: Bytes) {
        self.values.insert(key, value);
    }

    fn remove(&mut self, key: &Key) {
        self.values.remove(key);
    }

    fn read_payloads(&mut self, seqs: &[u64]) -> Result<Vec<Payload>> {
        let events: Option<Vec<_>> =
            seqs.iter().map(|seq| self.events.get(*seq as usize)).collect();
        let events = events.ok_or_else(|| Error::Corrupt("an event is missing".into()))?;
        check_read_size(events.len(), events.iter().map(|event| event.data_bytes).sum())?;
        Ok(events.iter().map(|event| event.payload.clone()).collect())
    }
}
