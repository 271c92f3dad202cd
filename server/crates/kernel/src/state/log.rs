//! Event storage. The events of one transition are one compressed batch, and repeated or large data
//! is stored by reference.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc, time::Duration};

use bytes::Bytes;
use runlog_common::{
    Millis,
    codec::{decode, encode, split_by_bytes},
    error::{Error, Result, try_collect_all},
};
use runlog_proto::{Json, catalog::ToolCompleted, ids, v1};
use serde::{Deserialize, Serialize};

use super::{
    TransactionBuffer, blob,
    compression::{compress, decompress},
    erasure,
    keys::RunKey,
    log_tail::{CompressedBatch, split_log_value},
    references::{
        LargeResult, Reference, References, RenderedData, Renderer, count_referenced_bytes,
    },
    run_record::RunRecord,
};

/// A batch is closed once it reaches this size, so that reading one event is cheap.
const BATCH_BYTES: usize = 32 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Envelope {
    pub seq: u64,
    pub id: String,
    pub event_type: Cow<'static, str>,
    pub source: Cow<'static, str>,
    pub time: Millis,
    /// The id of the event that caused this one, or empty.
    pub cause: String,
    /// The seq of the cause, if that is a request or a timer that this event concerns.
    pub cause_seq: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredEvent {
    pub envelope: Envelope,
    pub data: StoredData,
    /// Written by formats 1 to 3: the offset and index of each definition fragment that was removed
    /// from the data, in order of removal.
    removed_fragments: Vec<(usize, usize)>,
    #[serde(default)]
    references: References,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StoredData {
    Inline(Arc<str>),
    Blob { hash: String, byte_count: usize },
}

impl StoredEvent {
    pub fn new(envelope: Envelope, data: StoredData, references: References) -> Self {
        Self { envelope, data, removed_fragments: Vec::new(), references }
    }

    /// Whether a part of the data is stored elsewhere.
    pub fn has_references(&self) -> bool {
        !self.removed_fragments.is_empty() || !self.references.is_empty()
    }

    fn count_stored_bytes(&self) -> usize {
        match &self.data {
            StoredData::Inline(text) => text.len(),
            StoredData::Blob { byte_count, .. } => *byte_count,
        }
    }

    pub fn is_scrubbed(&self) -> bool {
        // An external event's data could start with the same prefix as scrubbed data.
        let is_engine_event = ids::is_engine_type(&self.envelope.event_type);
        matches!(&self.data, StoredData::Inline(text) if erasure::is_scrubbed(text, is_engine_event))
    }

    /// The size of the data, including what it references.
    pub fn count_data_bytes(&self, fragments: &[String]) -> usize {
        let fragment_lengths = self
            .removed_fragments
            .iter()
            .filter_map(|(_, fragment_index)| fragments.get(*fragment_index))
            .map(String::len);
        self.count_stored_bytes()
            + fragment_lengths.sum::<usize>()
            + count_referenced_bytes(&self.references, fragments)
    }

    /// Loads the data, with its references resolved.
    pub fn load_data(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        fragments: &[String],
    ) -> Result<String> {
        Ok(self.render_data(buffer, run, fragments, None)?.text)
    }

    /// As [`Self::load_data`], but without the fragment at `omitted_fragment`.
    pub fn render_data(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        fragments: &[String],
        omitted_fragment: Option<usize>,
    ) -> Result<RenderedData> {
        let corruption_error = || Error::Corrupt(format!("event {} of {run}", self.envelope.seq));
        let mut text = self.load_stored_text(buffer, run)?;
        for &(offset, fragment_index) in self.removed_fragments.iter().rev() {
            let fragment = fragments.get(fragment_index).filter(|_| text.is_char_boundary(offset));
            text.insert_str(offset, fragment.ok_or_else(corruption_error)?);
        }
        if self.references.is_empty() {
            return Ok(RenderedData { text, omitted_offset: None });
        }
        let results = self.references.iter().filter_map(|(_, reference)| match *reference {
            Reference::ToolResult { seq, .. } => Some(load_result(buffer, run, seq)),
            Reference::Fragment(_) => None,
        });
        let results: Vec<_> = try_collect_all(results)?;
        let renderer = Renderer { fragments, results: &results, omitted_fragment };
        renderer.render(&text, &self.references).ok_or_else(corruption_error)
    }

    fn load_stored_text(&self, buffer: &mut TransactionBuffer, run: &RunKey) -> Result<String> {
        match &self.data {
            StoredData::Inline(text) => Ok(text.to_string()),
            StoredData::Blob { hash, byte_count } => {
                blob::read(buffer, &run.blob_key(hash), *byte_count)
            }
        }
    }
}

/// Loads the result of the `aaa.tool.completed` at `seq`.
fn load_result(buffer: &mut TransactionBuffer, run: &RunKey, seq: u64) -> Result<LargeResult> {
    let event = read_event(buffer, run, seq)?;
    // An erasure in progress has reached the result, and not yet the request that references it.
    if event.is_scrubbed() {
        return Ok(LargeResult { seq, call_id: String::new(), value: Json::null() });
    }
    let ToolCompleted { call_id, result, .. } =
        serde_json::from_str(&event.load_stored_text(buffer, run)?)
            .map_err(|error| Error::Corrupt(format!("event {seq} of {run}: {error}")))?;
    Ok(LargeResult { seq, call_id, value: result })
}

fn split_into_batches(events: &[StoredEvent]) -> impl Iterator<Item = &[StoredEvent]> {
    split_by_bytes(events, BATCH_BYTES, |event| {
        let inline_bytes = if let StoredData::Inline(text) = &event.data { text.len() } else { 0 };
        inline_bytes + event.envelope.id.len() + event.envelope.cause.len() + 128
    })
}

/// Writes `events` directly under the log's keys.
pub fn append_events(buffer: &mut TransactionBuffer, run: &RunKey, events: &[StoredEvent]) {
    for batch in split_into_batches(events) {
        let last_seq = batch[batch.len() - 1].envelope.seq;
        buffer.set(run.log_batch_key(last_seq), compress(&encode(batch)));
    }
}

/// Adds `events` to the tail in `record`, which the caller must then store.
pub fn append_to_tail(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    record: &mut RunRecord,
    events: &[StoredEvent],
) {
    for batch in split_into_batches(events) {
        let (encoded_batch, last_seq) = (encode(batch), batch[batch.len() - 1].envelope.seq);
        let compressed_batch = CompressedBatch { last_seq, bytes: compress(&encoded_batch) };
        record.log_tail.push(batch[0].envelope.seq, encoded_batch.len(), compressed_batch);
        if record.log_tail.is_full() {
            record.log_tail.checkpoint(buffer, run);
        }
    }
}

/// Reads the compressed batches from `seq` onward, in at most `max_values` stored values.
fn read_batches(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    seq: u64,
    max_values: usize,
) -> Result<Vec<Bytes>> {
    let tail = RunRecord::inspect(buffer, run, |record| record.log_tail.clone())?;
    let (tail, mut batches) = (tail.unwrap_or_default(), Vec::new());
    if !tail.covers(seq) {
        let rows = buffer.scan(&run.log_range_from(seq), max_values);
        let has_reached_limit = rows.len() >= max_values;
        for (_, value) in rows {
            batches.extend(split_log_value(value, seq)?);
        }
        if has_reached_limit || buffer.has_missed() {
            return Ok(batches);
        }
    }
    batches.extend(tail.into_batches(seq));
    Ok(batches)
}

/// Reads the events from `seq` onward, in at most `max_values` stored values.
pub fn read_events(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    seq: u64,
    max_values: usize,
) -> Result<Vec<StoredEvent>> {
    let mut events = Vec::new();
    for batch in read_batches(buffer, run, seq, max_values)? {
        events.extend(
            decode_batch(run, &batch)?.into_iter().filter(|event| event.envelope.seq >= seq),
        );
    }
    Ok(events)
}

fn decode_batch(run: &RunKey, value: &[u8]) -> Result<Vec<StoredEvent>> {
    let batch = decompress(value);
    decode(&batch.map_err(|error| Error::Corrupt(format!("the log of {run}: {error}")))?)
}

/// Replaces the data of some of the events that [`read_events`] returns. Only an erasure does this.
/// The run must have no tail.
pub fn rewrite_events(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    seq: u64,
    max_values: usize,
    data: &BTreeMap<u64, Arc<str>>,
) -> Result<()> {
    for (_, value) in buffer.scan(&run.log_range_from(seq), max_values) {
        let (mut events, mut is_changed) = (Vec::new(), false);
        for batch in split_log_value(value, 0)? {
            events.extend(decode_batch(run, &batch)?);
        }
        for event in &mut events {
            if let Some(data) = data.get(&event.envelope.seq) {
                let data = StoredData::Inline(data.clone());
                *event = StoredEvent::new(event.envelope.clone(), data, References::new());
                is_changed = true;
            }
        }
        if is_changed {
            append_events(buffer, run, &events);
        }
    }
    Ok(())
}

/// Like [`read_event`], but needs no scan if the event is the last of a stored value.
pub fn read_last_event(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    seq: u64,
) -> Result<StoredEvent> {
    match buffer.get(&run.log_batch_key(seq)) {
        Some(value) => find_event(run, split_log_value(value, seq)?.next(), seq),
        None if buffer.has_missed() => Err(RunRecord::build_not_found_error(run)),
        None => read_event(buffer, run, seq),
    }
}

pub fn read_event(buffer: &mut TransactionBuffer, run: &RunKey, seq: u64) -> Result<StoredEvent> {
    find_event(run, read_batches(buffer, run, seq, 1)?.into_iter().next(), seq)
}

fn find_event(run: &RunKey, batch: Option<Bytes>, seq: u64) -> Result<StoredEvent> {
    let events = batch.map(|batch| decode_batch(run, &batch)).transpose()?;
    let event = events.into_iter().flatten().find(|event| event.envelope.seq == seq);
    event.ok_or_else(|| Error::Corrupt(format!("{run} lacks event {seq}")))
}

pub fn convert_to_timestamp(time: Millis) -> prost_types::Timestamp {
    (std::time::UNIX_EPOCH + Duration::from_millis(time)).into()
}

impl Envelope {
    /// The event as clients see it. Without `data`, it is a claim check.
    pub fn into_event(self, run: &RunKey, record: &RunRecord, data: Option<String>) -> v1::Event {
        v1::Event {
            id: self.id,
            r#type: self.event_type.into(),
            source: self.source.into(),
            run_id: run.id.to_string(),
            seq: self.seq,
            time: Some(convert_to_timestamp(self.time)),
            tenant: run.tenant.to_string(),
            claimed: data.is_none(),
            data: data.unwrap_or_else(|| r#"{"$claim":true}"#.into()),
            causation_id: self.cause,
            correlation_id: record.get_root_id(run).to_string(),
            meta: record.meta.clone(),
        }
    }
}
