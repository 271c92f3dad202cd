//! Exports a consistent snapshot of one run tree.
//!
//! Logs are append-only, and an ended child never changes. So it is enough to read the records of
//! all open runs in one transaction, and then each log up to the `next_seq` in its record.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    sync::Arc,
};

use quick_cache::sync::Cache;
use runlog_agent::is_stored;
use runlog_common::{
    codec::decode,
    error::{Error, Result},
    kv::entry_kind::EntryKind,
};
use runlog_kernel::{
    UNLIMITED_SCAN,
    restore::RunState,
    state::{
        TransactionBuffer, blob,
        call::{Call, Work},
        erasure::{ErasureProgress, ErasureStage},
        keys::{self, RunKey},
        log,
        restored::{PauseState, format_incarnation},
        run_record::RunRecord,
    },
};
use runlog_proto::{catalog::ChildStarted, v1};

use super::{
    DEFINITION_LINE_TYPE, DefinitionData, RUN_LINE_TYPE, TREE_LINE_TYPE, TreeData, write_line,
};
use crate::{Engine, db::run_cpu_bound, definitions::cache, maintenance::cloud_event::CloudEvent};

const MAX_PAGE_BATCHES: usize = 64;
const MAX_PAGE_BYTES: usize = 1 << 20;
const CHUNK_BYTES: usize = 256 << 10;

/// Run records and exported state, by run id.
pub type RunRecords = HashMap<Arc<str>, (RunRecord, RunState)>;

/// State shared by all the trees of one export.
pub struct ExportContext {
    pub engine: Arc<Engine>,
    pub logs_only: bool,
    /// Recently used definitions by hash: the text, and the hashes of the child definitions.
    pub definitions: Cache<String, (Arc<str>, Vec<String>)>,
}

#[derive(Default)]
pub struct ExportChunk {
    pub text: String,
    /// How many runs end in this chunk.
    pub run_count: u64,
}

pub struct TreeSnapshot {
    export: Arc<ExportContext>,
    root: RunKey,
    /// The runs that remain to be exported, each with its parent's id.
    pending_runs: VecDeque<(RunKey, Option<Arc<str>>)>,
    records: RunRecords,
    /// The run that is being written, and its next seq.
    current_run: Option<(RunKey, RunRecord, u64)>,
    written_definitions: BTreeSet<String>,
    run_count: usize,
}

fn read_run_state(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    record: &RunRecord,
) -> Result<RunState> {
    let pause =
        record.is_restored.then(|| buffer.read::<PauseState>(&run.pause_key())).transpose()?;
    let mut deliveries = pause.flatten().unwrap_or_default().deliveries;
    for (_, call) in
        record.entries.scan(buffer, run, &EntryKind::Delivery.to_key_range(), UNLIMITED_SCAN)
    {
        if let Call { work: Work::Delivery(work), seq, .. } = decode(&call)? {
            deliveries.insert(work.group, seq);
        }
    }
    let snapshot =
        record.snapshot_seq.map(|_| blob::find(buffer, &run.snapshot_key())).transpose()?;
    Ok(RunState {
        incarnation: format_incarnation(record.incarnation),
        agent: record.agent.clone(),
        next_seq: record.next_seq,
        spent: record.has_budget_limit().then_some(record.account.spent),
        next_unapplied_seq: record.next_unapplied_seq.filter(|_| record.end.is_none()),
        deliveries,
        snapshot: record.snapshot_seq.zip(snapshot.flatten()),
        fork: record.fork.as_deref().cloned(),
        turn: record.turn.clone().filter(|_| record.ancestors.is_empty()),
    })
}

/// Reads `subtree_root`, if its parent is `parent`, and all its open descendants. A run that is
/// being erased is omitted, as if the erasure had finished.
pub fn read_open_subtree(
    buffer: &mut TransactionBuffer,
    subtree_root: &RunKey,
    parent: Option<&str>,
) -> Result<RunRecords> {
    let (mut records, mut pending_runs) = (RunRecords::new(), vec![subtree_root.clone()]);
    while let Some(run) = pending_runs.pop() {
        let Some(record) = RunRecord::find(buffer, &run)? else { continue };
        let has_other_parent =
            run == *subtree_root && record.ancestors.last().map(|ancestor| &*ancestor.id) != parent;
        let erasure = record
            .is_erased
            .then(|| buffer.read::<ErasureProgress>(&run.erasure_key()))
            .transpose()?;
        let is_being_erased =
            erasure.flatten().is_some_and(|erasure| erasure.stage != ErasureStage::Done);
        if has_other_parent || is_being_erased || record.import_token.is_some() {
            continue;
        }
        for (key, _) in
            record.entries.scan(buffer, &run, &EntryKind::Child.to_key_range(), UNLIMITED_SCAN)
        {
            pending_runs.push(run.with_id(keys::unpack::<(u16, String)>(&key)?.1));
        }
        match read_run_state(buffer, &run, &record) {
            // Continue, so that the other runs' missing keys are fetched in the same round.
            Err(_) if buffer.has_missed() => {}
            state => _ = records.insert(run.id, (record, state?)),
        }
    }
    Ok(records)
}

impl Engine {
    /// Reads one or more events from `seq`, with their full data, up to `record.next_seq`.
    pub(crate) async fn read_full_events(
        &self,
        run: &RunKey,
        record: &RunRecord,
        seq: u64,
    ) -> Result<Vec<v1::Event>> {
        let transaction = self.db.run_transaction(|buffer| {
            let stored_events = log::read_events(buffer, run, seq, MAX_PAGE_BATCHES)?;
            record.check_unchanged(buffer, run)?;
            let definition = self.definitions.load(buffer, &run.tenant, &record.definition_hash)?;
            let (fragments, mut total_bytes, mut events) =
                (&definition.resolved.fragments, 0, Vec::new());
            for event in stored_events {
                if total_bytes > MAX_PAGE_BYTES || event.envelope.seq >= record.next_seq {
                    break;
                }
                total_bytes += event.count_data_bytes(fragments);
                let data = event.load_data(buffer, run, fragments);
                events.push(data.map(|data| event.envelope.into_event(run, record, Some(data))));
            }
            if events.is_empty() {
                return Err(Error::Corrupt(format!("{run} lacks event {seq}")));
            }
            // Errors are checked only here, so that all missing blobs are fetched in one round.
            events.into_iter().collect()
        });
        transaction.await
    }
}

impl TreeSnapshot {
    /// The snapshot is empty if `root` has a parent.
    pub fn new(export: Arc<ExportContext>, root: RunKey) -> Self {
        let (pending_runs, (records, current_run, written_definitions)) =
            ([(root.clone(), None)].into(), Default::default());
        Self { export, root, pending_runs, records, current_run, written_definitions, run_count: 0 }
    }

    /// Returns the next lines, or `None` at the end.
    pub async fn read_next_chunk(&mut self) -> Result<Option<ExportChunk>> {
        let mut chunk = ExportChunk::default();
        while chunk.text.len() < CHUNK_BYTES {
            if let Some((run, record, seq)) = self.current_run.take() {
                let seq = self.write_events(&mut chunk.text, &run, &record, seq).await?;
                self.current_run = (seq < record.next_seq).then_some((run, record, seq));
                chunk.run_count += u64::from(self.current_run.is_none());
            } else if let Some((run, parent)) = self.pending_runs.pop_front() {
                self.begin_run(&mut chunk.text, run, parent).await?;
            } else {
                let runs = std::mem::take(&mut self.run_count);
                if runs > 0 && !self.export.logs_only {
                    write_line(
                        &mut chunk.text,
                        &self.root.tenant,
                        TREE_LINE_TYPE,
                        &self.root.id,
                        &TreeData { runs },
                    )?;
                }
                break;
            }
        }
        Ok(Some(chunk).filter(|chunk| !chunk.text.is_empty()))
    }

    async fn begin_run(
        &mut self,
        text: &mut String,
        run: RunKey,
        parent: Option<Arc<str>>,
    ) -> Result<()> {
        if !self.records.contains_key(&run.id) {
            let transaction = self
                .export
                .engine
                .db
                .run_transaction(|buffer| read_open_subtree(buffer, &run, parent.as_deref()));
            self.records.extend(transaction.await?);
        }
        let Some((record, state)) = self.records.remove(&run.id) else { return Ok(()) };
        if !self.export.logs_only {
            self.write_definitions(text, &run, &record).await?;
            write_line(text, &run.tenant, RUN_LINE_TYPE, &run.id, &state)?;
        }
        (self.current_run, self.run_count) = (Some((run, record, 0)), self.run_count + 1);
        Ok(())
    }

    async fn write_definitions(
        &mut self,
        text: &mut String,
        run: &RunKey,
        record: &RunRecord,
    ) -> Result<()> {
        let ExportContext { engine, definitions: cache, .. } = &*self.export;
        let mut pending_hashes = vec![record.definition_hash.clone()];
        while let Some(hash) = pending_hashes.pop() {
            if !is_stored(&hash) || !self.written_definitions.insert(hash.clone()) {
                continue;
            }
            let transaction = engine.db.run_transaction(|buffer| {
                record.check_unchanged(buffer, run)?;
                let definition = engine.definitions.load(buffer, &run.tenant, &hash)?;
                let child_hashes = definition.resolved.agents.values().cloned().collect();
                Ok((cache::read_definition_text(buffer, &run.tenant, &hash)?.into(), child_hashes))
            });
            let (definition_text, child_hashes) =
                cache.get_or_insert_async(&hash, transaction).await?;
            let data = serde_json::to_string(&DefinitionData { text: definition_text })
                .expect("a string always serializes");
            let line =
                CloudEvent::new_without_run(&run.tenant, &hash, DEFINITION_LINE_TYPE, &data)?;
            line.with_scope(&self.root.id).write_line(text);
            pending_hashes.extend(child_hashes);
        }
        Ok(())
    }

    /// Returns the seq after the last event written.
    async fn write_events(
        &mut self,
        text: &mut String,
        run: &RunKey,
        record: &RunRecord,
        seq: u64,
    ) -> Result<u64> {
        let events = self.export.engine.read_full_events(run, record, seq).await?;
        for event in &events {
            if event.r#type == "aaa.child.started" {
                let child: ChildStarted = serde_json::from_str(&event.data).map_err(|error| {
                    Error::Corrupt(format!("event {} of {run}: {error}", event.seq))
                })?;
                self.pending_runs
                    .push_back((run.with_id(child.child_run_id), Some(run.id.clone())));
            }
            run_cpu_bound(event.data.len(), || {
                CloudEvent::from_event(event).map(|line| line.write_line(text))
            })?;
        }
        Ok(seq + events.len() as u64)
    }
}
