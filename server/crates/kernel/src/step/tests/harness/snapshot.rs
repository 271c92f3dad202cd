//! The decoded state of a run, and the notation in which tests write events.

use runlog_common::{codec::decode, error::Result, kv::entry_kind::EntryKind};
use runlog_proto::catalog::Payload;
use serde_json::Value;

use super::{host::TestHost, store::MemoryStore};
use crate::state::{
    TransactionBuffer,
    call::Call,
    keys::RunKey,
    log::{self, Envelope},
    run_record::RunRecord,
};

pub struct RunSnapshot {
    pub key: RunKey,
    pub record: RunRecord,
    pub calls: Vec<Call>,
    pub events: Vec<(Envelope, Payload)>,
}

pub fn read_calls(
    buffer: &mut TransactionBuffer,
    key: &RunKey,
    record: &RunRecord,
) -> Result<Vec<Call>> {
    let rows = record.entries.scan(buffer, key, &EntryKind::Request.to_key_range(), usize::MAX);
    rows.iter().map(|(_, value)| decode(value)).collect()
}

impl RunSnapshot {
    pub fn new(key: RunKey) -> Self {
        Self { key, record: RunRecord::default(), calls: Vec::new(), events: Vec::new() }
    }

    /// Reads the current record and calls, and appends the new events.
    pub fn refresh(&mut self, store: &MemoryStore, host: &TestHost) {
        self.record = store.read(|buffer| RunRecord::load(buffer, &self.key));
        self.calls = store.read(|buffer| read_calls(buffer, &self.key, &self.record));
        let definition = host.get_definition(&self.record.definition_hash);
        let first_seq = self.events.len() as u64;
        for event in store.read(|buffer| log::read_events(buffer, &self.key, first_seq, usize::MAX))
        {
            let fragments = &definition.resolved.fragments;
            let data = store.read(|buffer| event.load_data(buffer, &self.key, fragments));
            let payload = Payload::decode(&event.envelope.event_type, &data);
            self.events.push((event.envelope, payload.expect("the event's data is valid")));
        }
    }

    pub fn is_open(&self) -> bool {
        self.record.end.is_none()
    }

    pub fn is_descendant_of(&self, ancestor: &Self) -> bool {
        self.record.ancestors.iter().any(|run| run.id == ancestor.key.id)
    }

    /// Returns the children that the events from index `first_index` started.
    pub fn list_started_children(&self, first_index: usize) -> Vec<RunKey> {
        let mut children = Vec::new();
        for (_, payload) in &self.events[first_index..] {
            if let Payload::ChildStarted(child) = payload {
                children.push(self.key.with_id(&*child.child_run_id));
            }
        }
        children
    }

    /// Returns the data of the events of `event_type`, which is written without its namespace.
    pub fn list_event_data(&self, event_type: &str) -> Vec<Value> {
        let payloads = self.events.iter().map(|(_, payload)| payload);
        let payloads = payloads.filter(|payload| get_short_type(payload) == event_type);
        payloads.map(convert_to_value).collect()
    }

    /// Formats the events from index `first_index`. A child's events follow its `[agent name]`.
    pub fn format_events(&self, first_index: usize) -> Vec<String> {
        let events = self.events[first_index..].iter();
        let mut words: Vec<_> = events.map(|(_, payload)| format_event(payload)).collect();
        if !words.is_empty() && !self.record.ancestors.is_empty() {
            words.insert(0, format!("[{}]", self.record.agent));
        }
        words
    }
}

fn convert_to_value(payload: &Payload) -> Value {
    serde_json::to_value(payload).expect("a payload is serializable")
}

fn get_short_type(payload: &Payload) -> &str {
    payload.event_type().trim_start_matches("aaa.").trim_start_matches("runlog.")
}

/// Formats an event as `type`, or as `type/value` with the value of its most informative field.
fn format_event(payload: &Payload) -> String {
    let event_type = get_short_type(payload);
    // A result can have an unpaired surrogate, which a `Value` cannot hold.
    if let Payload::ToolCompleted(completion) = payload {
        return format!("{event_type}/{}", completion.name);
    }
    let pointer = match event_type {
        "run.completed" | "timer.fired" | "session.reply" => "/kind",
        "llm.requested" => "/tag",
        "tool.requested" | "tool.started" => "/name",
        "tool.failed" | "llm.failed" | "llm.attempt_failed" => "/error/type",
        "child.completed" => "/outcome/kind",
        "fsm.transitioned" => "/to",
        _ => return event_type.into(),
    };
    match convert_to_value(payload).pointer(pointer).and_then(Value::as_str) {
        Some("main") => event_type.into(),
        Some(value) => format!("{event_type}/{value}"),
        None => panic!("{event_type} has no string at {pointer}"),
    }
}
