//! A run that a transition has opened: access to its entries, and recording and reading of its
//! events.

use std::{borrow::Cow, rc::Rc, sync::Arc};

use bytes::Bytes;
use runlog_agent::{Definition, StateStore};
use runlog_common::{
    codec::{decode, encode},
    cost,
    error::{Error, Result, try_collect_all},
    kv::{Key, Row, entry_kind::EntryKind},
};
use runlog_proto::{catalog::Payload, limits::MAX_INLINE_BYTES};
use serde::{Serialize, de::DeserializeOwned};

use super::decision::check_read_size;
use crate::{
    Followup, Transition,
    state::{
        call::{Call, CallKey},
        group::Group,
        keys::RunKey,
        log::{self, Envelope, StoredEvent},
        references::{LargeResult, References},
        run_record::RunRecord,
    },
};

/// The sources of events.
pub const ENGINE_SOURCE: &str = "engine";
pub const ALGORITHM_SOURCE: &str = "algorithm";
pub const CLIENT_SOURCE: &str = "client";

pub struct Run<'s, 'a> {
    pub transition: &'s mut Transition<'a>,
    pub key: RunKey,
    pub record: RunRecord,
    pub definition: Arc<Definition>,
    /// The events of this transition, and how many of them have been processed.
    pub new_events: Vec<Rc<RecordedEvent>>,
    pub processed_count: usize,
    /// Calls to lease or queue after all events are processed, if the run has not ended by then.
    pub ready_calls: Vec<CallKey>,
    pub followups: Vec<Followup>,
    /// An ancestor's budget is exhausted, so this run is about to be cancelled.
    pub is_halted: bool,
    /// The run's timer index entry must be recomputed.
    pub is_timer_index_stale: bool,
    pub groups: Option<Arc<[Group]>>,
    /// The seqs and payloads that the algorithm last read from the store. A map rereads its items'
    /// shared input, and a page of long items, for each item that it starts.
    payload_cache: (Vec<u64>, Vec<Payload>),
    /// The most recently stored call, not yet written to the entries. A new call is modified
    /// several times before it is leased, and this avoids encoding it each time.
    latest_call: Option<Call>,
    /// The results that this transition has recorded or read, for model requests to reference.
    pub large_results: Vec<LargeResult>,
}

#[derive(Clone)]
pub struct RecordedEvent {
    pub envelope: Envelope,
    pub payload: Payload,
    /// The JSON of `payload`, without the values in `references`.
    pub data: Arc<str>,
    pub references: References,
}

/// The id, cause and source of a new event.
pub struct EventOrigin<'a> {
    pub id: String,
    pub cause: &'a str,
    pub cause_seq: Option<u64>,
    pub source: Cow<'static, str>,
}

impl<'a> EventOrigin<'a> {
    pub fn new(id: String, cause: &'a str, source: impl Into<Cow<'static, str>>) -> Self {
        Self { id, cause, cause_seq: None, source: source.into() }
    }

    /// The engine's event `<cause>:<suffix>`.
    pub fn from_cause(cause: &'a str, suffix: &str) -> Self {
        Self::new([cause, ":", suffix].concat(), cause, ENGINE_SOURCE)
    }

    /// The engine's event `<request>:<suffix>`, about an open call.
    pub fn from_call(call: &'a Call, suffix: &str) -> Self {
        Self { cause_seq: Some(call.seq), ..Self::from_cause(&call.id, suffix) }
    }
}

impl<'a> Transition<'a> {
    /// Opens a run, applies `update` to it, processes the new events, and saves it.
    pub(crate) fn with_run<T>(
        &mut self,
        key: &RunKey,
        update: impl FnOnce(&mut Run) -> Result<T>,
    ) -> Result<T> {
        let record = RunRecord::load(self.buffer, key)?;
        let mut run = self.open_run(key.clone(), record)?;
        let value = update(&mut run)?;
        run.save()?;
        Ok(value)
    }

    pub(crate) fn open_run(&mut self, key: RunKey, record: RunRecord) -> Result<Run<'_, 'a>> {
        let definition = self.host.as_read_only().load_definition(
            self.buffer,
            &key.tenant,
            &record.definition_hash,
        )?;
        Ok(self.open_run_with_definition(key, record, definition))
    }

    pub(crate) fn open_run_with_definition(
        &mut self,
        key: RunKey,
        record: RunRecord,
        definition: Arc<Definition>,
    ) -> Run<'_, 'a> {
        Run {
            definition,
            transition: self,
            key,
            record,
            new_events: Vec::new(),
            processed_count: 0,
            ready_calls: Vec::new(),
            followups: Vec::new(),
            is_halted: false,
            is_timer_index_stale: false,
            groups: None,
            payload_cache: Default::default(),
            latest_call: None,
            large_results: Vec::new(),
        }
    }
}

impl Run<'_, '_> {
    pub fn is_open(&self) -> bool {
        self.record.end.is_none()
    }

    /// The origin of the event `<run>:<suffix>`, of which a run has at most one.
    pub fn build_singleton_origin(
        &self,
        suffix: &str,
        source: &'static str,
    ) -> EventOrigin<'static> {
        EventOrigin::new([&self.key.id, ":", suffix].concat(), "", source)
    }

    /// Appends an event and folds it into the run. It is processed later, in log order.
    pub fn record_event(
        &mut self,
        origin: EventOrigin,
        mut payload: Payload,
    ) -> Result<Rc<RecordedEvent>> {
        // The request of an interrupted run is never sent, so it must not consume any message.
        if let Payload::LlmRequested(llm_request) = &mut payload
            && self.record.interruption.is_none()
        {
            self.add_history(llm_request);
            self.add_notices(llm_request)?;
            self.add_steered_messages(llm_request)?;
        }
        let known_type = Payload::TYPES.iter().find(|name| **name == payload.event_type());
        let envelope = Envelope {
            seq: self.record.next_seq,
            id: origin.id,
            event_type: known_type.map_or_else(
                || payload.event_type().to_owned().into(),
                |&type_name| type_name.into(),
            ),
            source: origin.source,
            time: self.transition.now,
            cause: origin.cause.into(),
            cause_seq: origin.cause_seq,
        };
        self.update_holds(&envelope, &payload)?;
        self.fold_event(&envelope, &payload)?;
        self.count_usage(&payload);
        self.route_event(&envelope, &payload)?;
        let event = Rc::new(self.encode_event(envelope, payload));
        self.new_events.push(event.clone());
        Ok(event)
    }

    pub fn find_new_event(&self, seq: u64) -> Option<&Rc<RecordedEvent>> {
        let index = seq.checked_sub(self.new_events.first()?.envelope.seq)?;
        self.new_events.get(usize::try_from(index).ok()?)
    }

    /// The event at `seq`, with its data unless that is longer than `limit`.
    pub fn load_event(&mut self, seq: u64, limit: usize) -> Result<(Envelope, Option<String>)> {
        let (envelope, data) = self.render_event(seq, limit, None)?;
        Ok((envelope, data.map(|data| data.text)))
    }

    pub fn load_payload(&mut self, seq: u64) -> Result<Payload> {
        if let Some(event) = self.find_new_event(seq) {
            return Ok(event.payload.clone());
        }
        let event = log::read_event(self.transition.buffer, &self.key, seq)?;
        self.decode_stored_payload(&event)
    }

    pub fn decode_stored_payload(&mut self, event: &StoredEvent) -> Result<Payload> {
        let fragments = &self.definition.resolved.fragments;
        cost::charge_cost(event.count_data_bytes(fragments) as u64 * cost::BYTE_NANOS)?;
        let data = event.load_data(self.transition.buffer, &self.key, fragments)?;
        let Envelope { event_type, seq, .. } = &event.envelope;
        let payload = Payload::decode(event_type, &data)
            .map_err(|error| Error::Corrupt(format!("event {seq} of {}: {error}", self.key)))?;
        self.index_large_result(*seq, &payload);
        Ok(payload)
    }

    pub fn get_entry<T: DeserializeOwned>(&mut self, key: &Key) -> Result<Option<T>> {
        self.get(key).map(|bytes| decode(&bytes)).transpose()
    }

    pub fn put_entry<T: Serialize>(&mut self, key: Key, value: &T) {
        self.put(key, encode(value));
    }

    pub fn get_call(&mut self, key: CallKey) -> Result<Option<Call>> {
        if self.is_latest_call(key) {
            return Ok(self.latest_call.clone());
        }
        let Some(value) = self.get(&key.to_entry_key()) else { return Ok(None) };
        match self.record.decoded_call.take_if(|decoded| decoded.0 == value) {
            Some(decoded) => Ok(Some(decoded.1)),
            None => decode(&value).map(Some),
        }
    }

    pub fn put_call(&mut self, call: Call) {
        if let Some(previous_call) = self
            .latest_call
            .replace(call)
            .filter(|replaced_call| !self.is_latest_call(replaced_call.key))
        {
            self.put_entry(previous_call.key.to_entry_key(), &previous_call);
        }
    }

    fn is_latest_call(&self, key: CallKey) -> bool {
        self.latest_call.as_ref().is_some_and(|call| call.key == key)
    }

    pub fn remove_call(&mut self, key: CallKey) {
        self.latest_call.take_if(|call| call.key == key);
        self.remove_entry(&key.to_entry_key());
    }

    /// Writes `latest_call` to the entries, and returns the up-to-date record.
    pub fn flush_record(&mut self) -> &mut RunRecord {
        if let Some(call) = self.latest_call.take() {
            let value = encode(&call);
            self.put(call.key.to_entry_key(), value.clone());
            self.record.decoded_call = Some(Box::new((value, call)));
        }
        &mut self.record
    }

    pub fn remove_entry(&mut self, key: &Key) -> Option<Bytes> {
        debug_assert!(self.latest_call.as_ref().is_none_or(|call| call.key.to_entry_key() != *key));
        self.record.entries.remove(self.transition.buffer, &self.key, key)
    }

    /// The first `limit` entries of a kind.
    pub fn list_entries(&mut self, kind: EntryKind, limit: usize) -> Vec<Row> {
        self.flush_record();
        self.record.entries.scan(self.transition.buffer, &self.key, &kind.to_key_range(), limit)
    }
}

impl StateStore for Run<'_, '_> {
    fn get(&mut self, key: &Key) -> Option<Bytes> {
        self.record.entries.get(self.transition.buffer, &self.key, key)
    }

    fn put(&mut self, key: Key, value: Bytes) {
        self.record.entries.put(self.transition.buffer, &self.key, key, value);
    }

    fn remove(&mut self, key: &Key) {
        self.remove_entry(key);
    }

    fn read_payloads(&mut self, seqs: &[u64]) -> Result<Vec<Payload>> {
        if self.payload_cache.0 == seqs {
            return Ok(self.payload_cache.1.clone());
        }
        let mut find_event = |seq| match self.find_new_event(seq) {
            Some(event) => Ok((event.data.len(), None)),
            None => log::read_event(self.transition.buffer, &self.key, seq)
                .map(|event| (event.count_data_bytes(&[]), Some(event))),
        };
        let events: Vec<_> = try_collect_all(seqs.iter().map(|&seq| find_event(seq)))?;
        let total_bytes: usize = events.iter().map(|(byte_count, _)| byte_count).sum();
        check_read_size(seqs.len(), total_bytes)?;
        let should_cache = total_bytes <= MAX_INLINE_BYTES
            && events.iter().all(|(_, stored_event)| stored_event.is_some());
        let payloads =
            seqs.iter().zip(events).map(|(&seq, (_, stored_event))| match stored_event {
                Some(event) => self.decode_stored_payload(&event),
                None => self.load_payload(seq),
            });
        let payloads: Vec<_> = try_collect_all(payloads)?;
        if should_cache {
            self.payload_cache = (seqs.to_vec(), payloads.clone());
        }
        Ok(payloads)
    }
}
