//! Checks a run's log and blobs, and that folding the log reproduces the stored state.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use bytes::Bytes;
use futures::future::try_join;
use runlog_agent::{Definition, build_layout_key};
use runlog_common::{
    codec::decode,
    error::{Error, Result},
    hash::hash_text,
    kv::{Key, KeyRange, Row, entry_kind::EntryKind},
};
use runlog_kernel::{
    restore::rebuild_record,
    state::{
        CacheMisses, TransactionBuffer,
        blob::{self, Blob, BlobState},
        call::{Call, Phase, Work},
        erasure,
        keys::RunKey,
        log::{self, StoredData},
        run_record::RunRecord,
    },
};
use runlog_proto::ids;

use super::references::{RunSnapshot, read_all_entries};
use crate::{Engine, db::run_cpu_bound};

const PAGE_SIZE: usize = 64;

impl Engine {
    /// Loads a run's immutable data into a buffer: the log, the event id index and the blobs.
    async fn load_immutable_data(
        &self,
        run: &RunKey,
        record: &RunRecord,
    ) -> Result<TransactionBuffer> {
        let (log_range, blob_range) = (
            KeyRange { begin: run.log_batch_key(0), end: run.entries_prefix() },
            KeyRange::from_prefix(&run.blobs_prefix()),
        );
        let read_range = |mut range: KeyRange| async move {
            let mut rows: Vec<Row> = Vec::new();
            while range.begin < range.end {
                rows.extend(self.db.read_page(&mut range, PAGE_SIZE).await?);
            }
            Ok::<_, Error>(rows)
        };
        let (mut rows, blob_rows) =
            try_join(read_range(log_range.clone()), read_range(blob_range.clone())).await?;
        rows.extend(blob_rows);
        // The record has the end of the log.
        let record_row = (run.record_key(), record.encode());
        let (keys, values) =
            rows.iter().cloned().chain([record_row]).map(|(key, value)| (key, Some(value))).unzip();
        let mut buffer = TransactionBuffer::default();
        // The stored entries are omitted, so that the fold starts with none.
        let scans = vec![(KeyRange { begin: log_range.begin, end: blob_range.end }, usize::MAX)];
        buffer.fill_cache(CacheMisses { keys, scans }, values, vec![rows]);
        Ok(buffer)
    }

    pub(super) async fn verify_by_replay(
        &self,
        run: &RunKey,
        snapshot: &RunSnapshot,
    ) -> Result<Vec<String>> {
        let record = &snapshot.record;
        let definition = self.load_run_definition((run, record), &record.definition_hash).await?;
        let mut buffer = self.load_immutable_data(run, record).await?;
        run_cpu_bound(buffer.fetched_bytes(), || {
            self.compare_with_log(&mut buffer, run, snapshot, definition)
        })
    }

    fn compare_with_log(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        snapshot: &RunSnapshot,
        definition: Arc<Definition>,
    ) -> Result<Vec<String>> {
        let record = &snapshot.record;
        let (mut problems, mut events, mut seen_ids) = (Vec::new(), Vec::new(), BTreeSet::new());
        // The log may have grown since the run record was read.
        for (seq, event) in (0..record.next_seq).zip(log::read_events(buffer, run, 0, usize::MAX)?)
        {
            let id = &event.envelope.id;
            if event.envelope.seq != seq || !seen_ids.insert(id.clone()) {
                return Err(Error::Corrupt(format!(
                    "the log has a gap or a repeated id at seq {seq}"
                )));
            }
            if ids::is_indexed(id) && buffer.read(&run.event_id_key(id))? != Some(seq) {
                problems.push(format!("the id of event {seq} is not in the index"));
            }
            if let StoredData::Blob { hash, byte_count: bytes } = &event.data {
                let is_referenced = buffer.read(&run.blob_key(hash))?
                    == Some(Blob { byte_count: *bytes, state: BlobState::Referenced });
                if !is_referenced
                    || hash_text(&blob::read(buffer, &run.blob_key(hash), *bytes)?) != *hash
                {
                    problems.push(format!(
                        "the blob of event {seq} is altered, or may be garbage-collected"
                    ));
                }
            }
            let data = event.load_data(buffer, run, &definition.resolved.fragments)?;
            let payload = erasure::decode_payload(&event.envelope.event_type, &data);
            events.push((
                event.envelope,
                payload.map_err(|error| Error::Corrupt(format!("event {seq}: {error}")))?,
            ));
        }
        let initial_record = RunRecord {
            definition_hash: record.definition_hash.clone(),
            next_unapplied_seq: record.next_unapplied_seq,
            ..RunRecord::default()
        };
        let rebuilt_record =
            rebuild_record(buffer, &self.create_host(), definition, run, initial_record, &events)?;
        let entries = read_all_entries(buffer, run, &rebuilt_record);
        let is_equal = |kind: EntryKind| {
            entries
                .range(kind.to_key_range().to_bounds())
                .eq(snapshot.entries.range(kind.to_key_range().to_bounds()))
        };
        // Ending a run clears these entries, which the log does not record.
        let is_ending = record.end.is_some() || snapshot.is_orphaned;
        let has_older_layout =
            entries.get(&build_layout_key()) != snapshot.entries.get(&build_layout_key());
        let comparisons = [
            ("length", rebuilt_record.next_seq == record.next_seq),
            ("labels", rebuilt_record.labels == record.labels),
            ("ledger", rebuilt_record.ledger == record.ledger),
            ("session", record.scrub_count > 0 || rebuilt_record.session == record.session),
            ("outcome", rebuilt_record.end == record.end),
            (
                "open children",
                rebuilt_record.open_child_count == record.open_child_count
                    && is_equal(EntryKind::Child),
            ),
            (
                "open calls",
                is_ending
                    || rebuilt_record.open_call_count == record.open_call_count
                        && describe_open_requests(&entries)?
                            == describe_open_requests(&snapshot.entries)?,
            ),
            ("timers", is_ending || is_equal(EntryKind::Timer)),
            ("order of calls", is_ending || is_equal(EntryKind::OrderGroup)),
            (
                "interruption",
                rebuilt_record.interruption.as_ref().map(|progress| progress.message_check_seq)
                    == record.interruption.as_ref().map(|progress| progress.message_check_seq),
            ),
            ("pause", rebuilt_record.pause == record.pause),
            ("retry", rebuilt_record.retried_by == record.retried_by),
            ("notices", rebuilt_record.notices == record.notices),
            (
                "algorithm's memory",
                is_ending
                    || record.scrub_count > 0
                    || record.interruption.is_some()
                    || has_older_layout
                    || is_equal(EntryKind::Algorithm),
            ),
        ];
        let mismatches = comparisons.into_iter().filter(|(_, is_equal)| !is_equal);
        problems.extend(
            mismatches.map(|(field, _)| format!("its record and its log disagree on its {field}")),
        );
        Ok(problems)
    }
}

/// Describes each open request by the fields that the log determines.
fn describe_open_requests(entries: &BTreeMap<Key, Bytes>) -> Result<Vec<String>> {
    let describe_call = |call: Call| match &call.work {
        Work::Tool(tool) => format!(
            "{} {tool:?} {} {}",
            call.id,
            call.attempt_count,
            matches!(call.phase, Phase::AwaitingApproval)
        ),
        Work::Model(model) => format!("{} {} {}", call.id, model.model, model.failure_count),
        Work::Validation(_) | Work::Memory(_) | Work::Check(_) | Work::Delivery(_) => call.id,
    };
    entries
        .range(EntryKind::Request.to_key_range().to_bounds())
        .map(|(_, value)| decode(value).map(Call::without_check).map(describe_call))
        .collect()
}
