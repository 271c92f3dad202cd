//! Stores run trees that were restored from logs.
//!
//! Small trees share a transaction. A large tree first reserves its ids with invisible placeholder
//! records, then writes its logs, and then its real records, the root's last.

use std::sync::Arc;

use runlog_agent::{Definition, UNKNOWN_DEFINITION};
use runlog_common::{
    codec::split_by_bytes,
    error::{Error, ErrorReason, Result},
    kv::{MAX_KEY_BYTES, MAX_VALUE_BYTES, Row},
};
use runlog_kernel::{
    restore::{RestoredRun, SourceLog, fingerprint_event, restore_tree, retain_definitions},
    state::{
        TransactionBuffer,
        index::ScheduledJob,
        keys::{self, RunKey},
        log,
        run_record::RunRecord,
    },
};

use crate::{Engine, definitions::cache};

const MAX_TRANSACTION_BYTES: usize = 900 << 10;
const RUNS_PER_TRANSACTION: usize = 1_000;
const IMPORT_TIMEOUT_MS: u64 = 3_600_000;

pub struct RunTree {
    /// The root first, and every other run after its parent.
    pub runs: Vec<RestoredRun>,
    /// The hash and text of each definition that may be missing from the store.
    definitions: Vec<(String, Arc<str>)>,
    total_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LoadResult {
    Stored,
    AlreadyPresent,
}

/// Checked in the transaction that makes a tree visible.
pub type Precondition<'a> = &'a (dyn Fn(&mut TransactionBuffer) -> Result<()> + Sync);

fn estimate_row_bytes((key, value): &Row) -> usize {
    3 * key.len() + value.len()
}

/// The run record and index rows, which make a run visible.
fn build_index_rows(RestoredRun { key, record, .. }: &RestoredRun) -> impl Iterator<Item = Row> {
    let index_keys = record.list_index_keys(key, record.is_erased).into_iter();
    index_keys.map(|key| (key, Default::default())).chain([(key.record_key(), record.encode())])
}

impl RunTree {
    pub fn new(runs: Vec<RestoredRun>, definitions: Vec<(String, Arc<str>)>) -> Result<Self> {
        let mut total_bytes = definitions.iter().map(|(_, text)| text.len()).sum();
        for run in &runs {
            for row in build_index_rows(run).chain(run.rows.iter().cloned()) {
                if row.0.len() > MAX_KEY_BYTES || row.1.len() > MAX_VALUE_BYTES {
                    return Err(Error::Invalid(format!(
                        "{} has a name too long to store",
                        run.key
                    )));
                }
                total_bytes += estimate_row_bytes(&row);
            }
        }
        Ok(Self { runs, definitions, total_bytes })
    }

    pub fn root(&self) -> &RunKey {
        &self.runs[0].key
    }

    fn is_large(&self) -> bool {
        self.total_bytes > MAX_TRANSACTION_BYTES
    }

    /// The stored record with the key of `run`. Fails if it belongs to another tree.
    fn find_stored_record(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RestoredRun,
    ) -> Result<Option<RunRecord>> {
        match RunRecord::find(buffer, &run.key)? {
            Some(record) if *record.get_root_id(&run.key) != self.root().id => {
                Err(build_run_exists_error(&run.key))
            }
            stored_record => Ok(stored_record),
        }
    }

    /// Whether to write the tree: it is new, or the stored tree is paused and this one extends it.
    fn should_store(&self, buffer: &mut TransactionBuffer) -> Result<bool> {
        let root = &self.runs[0];
        let Some(record) =
            RunRecord::find(buffer, &root.key)?.filter(|record| record.import_token.is_none())
        else {
            let stored_records: Vec<_> =
                self.runs.iter().map(|run| self.find_stored_record(buffer, run)).collect();
            return stored_records
                .into_iter()
                .try_fold(true, |_, stored_records| stored_records.map(|_| true));
        };
        let is_erased = record.is_erased || root.record.is_erased;
        let last_common_seq =
            if is_erased { 0 } else { record.next_seq.min(root.record.next_seq) - 1 };
        let is_same_log =
            fingerprint_event(&log::read_event(buffer, &root.key, last_common_seq)?.envelope)
                == root.event_fingerprints[last_common_seq as usize];
        let is_stored_log_shorter = record.next_seq < root.record.next_seq;
        match (record.end.is_none(), record.is_restored && record.ancestors.is_empty()) {
            _ if !is_same_log => Err(build_run_exists_error(&root.key)),
            (true, true) => self.extends_stored_tree(buffer),
            (true, false) if is_stored_log_shorter => Err(build_run_exists_error(&root.key)),
            _ => Ok(false),
        }
    }

    /// Whether this tree strictly extends the stored one. Erased data must not be restored.
    fn extends_stored_tree(&self, buffer: &mut TransactionBuffer) -> Result<bool> {
        let stored_records: Vec<_> =
            self.runs.iter().map(|run| self.find_stored_record(buffer, run)).collect();
        let (mut has_more, mut has_less) = (false, false);
        for (RestoredRun { record: new_record, .. }, old_record) in
            self.runs.iter().zip(stored_records)
        {
            let old_record = old_record?.unwrap_or_default();
            let was_unknown = old_record.definition_hash == UNKNOWN_DEFINITION
                && new_record.definition_hash != old_record.definition_hash;
            has_more |= new_record.next_seq > old_record.next_seq || was_unknown;
            has_less |= new_record.next_seq < old_record.next_seq
                || old_record.is_erased && !new_record.is_erased
                || old_record.scrub_count > 0
                    && new_record.scrub_count < old_record.scrub_count
                    && !new_record.is_erased;
        }
        Ok(has_more && !has_less)
    }

    /// Deletes the data of an earlier import of `run`.
    fn clear_previous_import(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RestoredRun,
    ) -> Result<()> {
        if let Some(old_record) = self.find_stored_record(buffer, run)? {
            old_record
                .list_index_keys(&run.key, old_record.is_erased)
                .into_iter()
                .for_each(|key| buffer.clear(key));
            old_record.clear_unresolved_calls(buffer, &run.key);
            buffer.clear_range(run.key.key_range());
        }
        Ok(())
    }
}

fn build_run_exists_error(run: &RunKey) -> Error {
    Error::Rejected(ErrorReason::RunExists, format!("{run} exists already, with another log"))
}

fn write_rows(buffer: &mut TransactionBuffer, rows: impl IntoIterator<Item = Row>) {
    rows.into_iter().for_each(|(key, value)| buffer.set(key, value));
}

fn split_into_transactions<T>(items: &[T], get_size: impl Fn(&T) -> usize) -> Vec<&[T]> {
    split_by_bytes(items, MAX_TRANSACTION_BYTES, get_size).collect()
}

pub fn clean_up_import(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    import_token: u64,
) -> Result<()> {
    if RunRecord::find(buffer, run)?.is_some_and(|record| record.import_token == Some(import_token))
    {
        buffer.clear_range(run.key_range());
    }
    Ok(())
}

impl Engine {
    /// Stores `trees`, and returns a result for each. A rejected tree does not block the others.
    pub(crate) async fn store_trees(
        self: &Arc<Self>,
        trees: &[RunTree],
        precondition: Precondition<'_>,
    ) -> Result<Vec<Result<LoadResult>>> {
        let mut results = Vec::new();
        for tree_group in trees.chunk_by(|a, b| !a.is_large() && !b.is_large()) {
            if let [tree] = tree_group
                && tree.is_large()
            {
                match self.store_large_tree(tree, precondition).await {
                    Err(error @ Error::Unavailable(_)) => return Err(error),
                    result => results.push(result),
                }
                continue;
            }
            for trees in split_into_transactions(tree_group, |tree| tree.total_bytes) {
                let transaction = self.db.run_transaction(|buffer| {
                    Ok(Vec::from_iter(
                        trees.iter().map(|tree| self.store_small_tree(buffer, tree, precondition)),
                    ))
                });
                results.extend(transaction.await?);
            }
        }
        Ok(results)
    }

    fn store_small_tree(
        self: &Arc<Self>,
        buffer: &mut TransactionBuffer,
        tree: &RunTree,
        precondition: Precondition,
    ) -> Result<LoadResult> {
        if !tree.should_store(buffer)? {
            return Ok(LoadResult::AlreadyPresent);
        }
        precondition(buffer)?;
        for (hash, text) in &tree.definitions {
            cache::write_definition_text(buffer, &tree.root().tenant, hash, text);
        }
        self.claim_run_definitions(buffer, &tree.runs)?;
        if !buffer.has_missed() {
            for run in &tree.runs {
                tree.clear_previous_import(buffer, run)?;
                write_rows(buffer, run.rows.iter().cloned().chain(build_index_rows(run)));
            }
        }
        Ok(LoadResult::Stored)
    }

    /// Builds the rows of the paused runs that `logs` describe, and stores nothing.
    pub(super) fn restore_tree(
        &self,
        logs: Vec<(SourceLog, Arc<Definition>)>,
    ) -> Result<Vec<RestoredRun>> {
        restore_tree(&self.create_host(), &mut || self.generate_random_u64(), logs)
    }

    fn claim_run_definitions(
        &self,
        buffer: &mut TransactionBuffer,
        runs: &[RestoredRun],
    ) -> Result<()> {
        runs.iter().try_for_each(|run| retain_definitions(buffer, &self.create_host(), run))
    }

    async fn store_large_tree(
        self: &Arc<Self>,
        tree: &RunTree,
        precondition: Precondition<'_>,
    ) -> Result<LoadResult> {
        let (import_token, due_at) = (self.generate_random_u64(), self.now() + IMPORT_TIMEOUT_MS);
        let build_cleanup_job =
            |run: &RestoredRun| ScheduledJob::CleanUpImport { run: run.key.clone(), import_token };
        let reserve_id = |buffer: &mut TransactionBuffer, run: &RestoredRun| {
            tree.clear_previous_import(buffer, run)?;
            let ancestors = run.record.ancestors.clone();
            let placeholder =
                RunRecord { ancestors, import_token: Some(import_token), ..RunRecord::default() };
            buffer.set(run.key.record_key(), placeholder.encode());
            self.schedule_job(buffer, due_at, &build_cleanup_job(run));
            Ok::<_, Error>(())
        };
        let transaction = self.db.run_transaction(|buffer| {
            tree.should_store(buffer)?.then(|| reserve_id(buffer, &tree.runs[0])).transpose()
        });
        if transaction.await?.is_none() {
            return Ok(LoadResult::AlreadyPresent);
        }
        self.scheduler.schedule_poll(due_at);
        for runs in tree.runs[1..].chunks(RUNS_PER_TRANSACTION) {
            let reserve_ids = |buffer: &mut TransactionBuffer| {
                runs.iter().try_for_each(|run| reserve_id(buffer, run))
            };
            self.run_import_step(tree, import_token, reserve_ids).await?;
        }
        let rows: Vec<&Row> = tree.runs.iter().flat_map(|run| &run.rows).collect();
        for rows in split_into_transactions(&rows, |row| estimate_row_bytes(row)) {
            let write = |buffer: &mut TransactionBuffer| {
                write_rows(buffer, rows.iter().copied().cloned());
                Ok(())
            };
            self.run_import_step(tree, import_token, write).await?;
        }
        for (hash, text) in &tree.definitions {
            let write = |buffer: &mut TransactionBuffer| {
                cache::write_definition_text(buffer, &tree.root().tenant, hash, text);
                Ok(())
            };
            self.run_import_step(tree, import_token, write).await?;
        }
        let index_bytes =
            |run: &RestoredRun| build_index_rows(run).map(|row| estimate_row_bytes(&row)).sum();
        for runs in split_into_transactions(&tree.runs, index_bytes).into_iter().rev() {
            let publish_runs = |buffer: &mut TransactionBuffer| {
                precondition(buffer)?;
                self.claim_run_definitions(buffer, runs)?;
                for run in runs {
                    buffer.clear(keys::timer_index_key(due_at, &build_cleanup_job(run)));
                    write_rows(buffer, build_index_rows(run));
                }
                Ok(())
            };
            self.run_import_step(tree, import_token, publish_runs).await?;
        }
        Ok(LoadResult::Stored)
    }

    /// Runs `step` in a transaction, unless another import has replaced `import_token`.
    async fn run_import_step(
        &self,
        tree: &RunTree,
        import_token: u64,
        step: impl Fn(&mut TransactionBuffer) -> Result<()> + Sync,
    ) -> Result<()> {
        let transaction =
            self.db.run_transaction(|buffer| match RunRecord::find(buffer, tree.root())? {
                Some(record) if record.import_token == Some(import_token) => step(buffer),
                // The last step committed with an unknown result, or the other import has finished.
                Some(record)
                    if record.import_token.is_none()
                        && record.started_at == tree.runs[0].record.started_at =>
                {
                    Ok(())
                }
                _ => {
                    let message = format!("another client is importing {} as well", tree.root());
                    Err(Error::Rejected(ErrorReason::RunExists, message))
                }
            });
        transaction.await
    }
}
