//! The single-machine store: fjall, synced at every commit.

pub mod compaction;
pub mod database;
pub mod directory;
mod empty_ranges;
mod inline_commits;
pub mod integrity;
mod zero_fill;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use database::EmbeddedDatabase;
use empty_ranges::EmptyRangeCache;
use fjall::{Readable, Snapshot};
use inline_commits::InlineCommitPolicy;
use parking_lot::{Mutex, MutexGuard};
use runlog_common::kv::{Key, KeyRange, Row, Store, StoreError, Transaction, Writes};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    task::block_in_place,
};

use crate::{
    conflicts::{CommitHistory, ReadConflictSet},
    watchers::Watchers,
};

/// A scan that takes this long to find its first row has skipped many tombstones.
const SLOW_SEEK_THRESHOLD: Duration = Duration::from_micros(200);
const MAX_INLINE_SCAN_BYTES: usize = 1 << 20;

pub struct EmbeddedStore(Arc<SharedState>);

struct SharedState {
    directory: PathBuf,
    /// Held for the duration of a commit.
    commit_lock: Mutex<InlineCommitPolicy>,
    state: Mutex<VersionState>,
    watchers: Watchers,
    /// Held even while the database is closed, and dropped last.
    _lock: directory::DirectoryLock,
}

struct VersionState {
    /// `None` after a failed write, such as to a full disk, until fjall is reopened.
    latest_snapshot: Option<EmbeddedSnapshot>,
    history: CommitHistory,
    empty_ranges: EmptyRangeCache,
}

/// A read snapshot as of one commit.
#[derive(Clone)]
struct EmbeddedSnapshot {
    inner: Snapshot,
    database: Arc<EmbeddedDatabase>,
}

struct EmbeddedTransaction {
    /// Dropped before `shared`, which closes the database if no snapshot remains.
    snapshot: EmbeddedSnapshot,
    shared: Arc<SharedState>,
    version: u64,
    reads: Mutex<ReadConflictSet>,
}

impl EmbeddedSnapshot {
    fn from_database(database: Arc<EmbeddedDatabase>) -> Self {
        Self { inner: database.inner.snapshot(), database }
    }

    fn open(directory: &Path) -> Result<Self, StoreError> {
        Ok(Self::from_database(directory::open_store(directory)?.into()))
    }

    fn get(&self, key: &Key) -> Result<Option<Bytes>, StoreError> {
        let value = self.inner.get(&self.database.keyspace, key);
        let value = value
            .map_err(|error| self.database.diagnose_read_error(error, &KeyRange::from_key(key)))?;
        Ok(value.map(|value| Bytes::copy_from_slice(&value)))
    }
}

impl EmbeddedStore {
    pub fn open(directory: &Path) -> Result<Self, StoreError> {
        let lock = directory::lock_directory(directory)?;
        let latest_snapshot = Some(EmbeddedSnapshot::open(directory)?);
        Ok(Self(Arc::new(SharedState {
            directory: directory.into(),
            _lock: lock,
            commit_lock: Mutex::default(),
            state: Mutex::new(VersionState {
                latest_snapshot,
                history: CommitHistory::default(),
                empty_ranges: EmptyRangeCache::default(),
            }),
            watchers: Watchers::default(),
        })))
    }

    fn try_begin(&self) -> Option<Box<dyn Transaction>> {
        let mut state = self.0.state.lock();
        let snapshot = state.latest_snapshot.clone()?;
        Some(Box::new(EmbeddedTransaction {
            shared: self.0.clone(),
            snapshot,
            version: state.history.open_transaction(),
            reads: Mutex::default(),
        }))
    }
}

impl SharedState {
    /// Returns the open database, after reopening it if a write has failed.
    fn ensure_open(&self) -> Result<Arc<EmbeddedDatabase>, StoreError> {
        let _commit_guard = self.commit_lock.lock();
        if let Some(latest_snapshot) = &self.state.lock().latest_snapshot {
            return Ok(latest_snapshot.database.clone());
        }
        // The earlier instance is open until its last transaction ends.
        let latest_snapshot = match EmbeddedSnapshot::open(&self.directory) {
            Err(StoreError::Locked) => {
                return Err(StoreError::Unavailable("it is closing after a failed write".into()));
            }
            result => result?,
        };
        Ok(self.state.lock().latest_snapshot.insert(latest_snapshot).database.clone())
    }
}

impl Drop for SharedState {
    fn drop(&mut self) {
        let database =
            self.state.get_mut().latest_snapshot.take().map(|snapshot| snapshot.database);
        if let Some(Err(error)) = database.and_then(Arc::into_inner).map(EmbeddedDatabase::close) {
            tracing::warn!(%error, "cannot empty the journal, so the next start will replay it");
        }
    }
}

async fn run_blocking(
    operation: impl FnOnce() -> Result<(), StoreError> + Send + 'static,
) -> Result<(), StoreError> {
    let join_result = tokio::task::spawn_blocking(operation).await;
    join_result.unwrap_or_else(|error| Err(StoreError::Unknown(error.to_string())))
}

#[async_trait]
impl Store for EmbeddedStore {
    async fn begin_transaction(&self) -> Result<Box<dyn Transaction>, StoreError> {
        loop {
            if let Some(transaction) = self.try_begin() {
                return Ok(transaction);
            }
            let shared = self.0.clone();
            run_blocking(move || shared.ensure_open().map(drop)).await?;
        }
    }

    async fn wait_for_change(&self, key: &Key, last_value: Option<&Bytes>) {
        let watch = self.0.watchers.watch_key(key);
        let latest_snapshot = self.0.state.lock().latest_snapshot.clone();
        let stored_value =
            latest_snapshot.and_then(|latest_snapshot| latest_snapshot.get(key).ok());
        if stored_value.is_some_and(|stored_value| stored_value.as_ref() == last_value) {
            watch.wait_until_fired().await;
        }
    }

    fn is_shared(&self) -> bool {
        false
    }

    async fn verify_files(&self) -> Result<(), StoreError> {
        let shared = self.0.clone();
        run_blocking(move || shared.ensure_open()?.verify_checksums()).await
    }
}

impl EmbeddedTransaction {
    fn cache_empty_range(&self, range: KeyRange) {
        let mut state = self.shared.state.lock();
        let reads = ReadConflictSet { keys: Vec::new(), ranges: vec![range.clone()] };
        if !state.history.has_conflict(self.version, &reads) {
            let since_version = state.history.version();
            state.empty_ranges.insert_range(range, since_version);
        }
    }

    fn scan_rows(
        &self,
        range: &KeyRange,
        limit: usize,
        is_polled: bool,
    ) -> Result<Vec<Row>, StoreError> {
        let skip_to_key =
            self.shared.state.lock().empty_ranges.find_skip_key(&range.begin, self.version);
        if skip_to_key.as_ref().is_some_and(|key| *key >= range.end) {
            return Ok(Vec::new());
        }
        let remaining_range = range.clone().with_start(skip_to_key.clone().unwrap_or_default());
        let started_at = Instant::now();
        let EmbeddedSnapshot { inner: snapshot, database } = &self.snapshot;
        let mut row_iterator =
            snapshot.range(&database.keyspace, remaining_range.to_bounds()).take(limit).peekable();
        row_iterator.peek();
        let is_slow = started_at.elapsed() > SLOW_SEEK_THRESHOLD;
        let copy_row = |(key, value): fjall::KvPair| {
            (Bytes::copy_from_slice(&key), Bytes::copy_from_slice(&value))
        };
        let rows = row_iterator.map(|row| row.into_inner().map(copy_row));
        let rows = collect_rows(rows)
            .map_err(|error| database.diagnose_read_error(error, &remaining_range))?;
        if limit > 0 && (is_polled || is_slow || skip_to_key.is_some()) {
            let end = rows.first().map_or(&range.end, |(key, _)| key).clone();
            self.cache_empty_range(KeyRange { begin: range.begin.clone(), end });
        }
        Ok(rows)
    }

    fn commit_writes(
        &self,
        mut writes: Writes,
        mut commit_guard: MutexGuard<InlineCommitPolicy>,
    ) -> Result<(), StoreError> {
        let shared = &self.shared;
        if shared.state.lock().history.has_conflict(self.version, &self.reads.lock()) {
            return Err(StoreError::Conflict);
        }
        let started_at = Instant::now();
        let result = self.snapshot.database.commit_writes(&mut writes);
        commit_guard.record_commit(started_at, started_at.elapsed());
        let mut state = shared.state.lock();
        if let Err(StoreError::Unknown(_)) = result {
            state.history.invalidate_transactions();
            (state.latest_snapshot, state.empty_ranges) = (None, EmptyRangeCache::default());
            drop(state);
            // The writes may still become visible when the journal is replayed.
            shared.watchers.notify_watchers(&writes);
            return result;
        }
        result?;
        let writes = Arc::new(writes);
        state.latest_snapshot =
            Some(EmbeddedSnapshot::from_database(self.snapshot.database.clone()));
        state.empty_ranges.apply_writes(&writes);
        state.history.record_commit(writes.clone());
        drop(state);
        shared.watchers.notify_watchers(&writes);
        Ok(())
    }
}

#[async_trait]
impl Transaction for EmbeddedTransaction {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>, StoreError> {
        self.reads.lock().keys.extend_from_slice(keys);
        let recent_writes = self.shared.state.lock().history.list_recent_writes(self.version);
        let find_written_value =
            |key| recent_writes.iter().find_map(|writes| writes.get_written_value(key));
        keys.iter()
            .map(|key| find_written_value(key).map_or_else(|| self.snapshot.get(key), Ok))
            .collect()
    }

    async fn scan(&self, range: &KeyRange, limit: usize) -> Result<Vec<Row>, StoreError> {
        let rows = self.scan_rows(range, limit, false)?;
        self.reads.lock().ranges.push(range.get_scanned_range(&rows, limit));
        Ok(rows)
    }

    async fn scan_without_conflict(
        &self,
        range: &KeyRange,
        limit: usize,
    ) -> Result<Vec<Row>, StoreError> {
        // A commit shard polls for invalidations in every transaction, and rarely finds one.
        self.scan_rows(range, limit, true)
    }

    fn has_immediate_reads(&self) -> bool {
        true
    }

    fn add_read_conflict(&self, key: &Key) {
        self.reads.lock().keys.push(key.clone());
    }

    async fn commit(self: Box<Self>, writes: Writes) -> Result<(), StoreError> {
        let byte_count = writes.check_size()?;
        // Clearing a range takes time for each of its rows.
        if writes.cleared_ranges.is_empty()
            && let Some(commit_guard) = self.shared.commit_lock.try_lock()
            && commit_guard.allows_commit(byte_count, Instant::now())
        {
            return catch_unwind(AssertUnwindSafe(|| self.commit_writes(writes, commit_guard)))
                .unwrap_or_else(|_| Err(StoreError::Unknown("the commit panicked".into())));
        }
        run_blocking(move || self.commit_writes(writes, self.shared.commit_lock.lock())).await
    }
}

/// Past `MAX_INLINE_SCAN_BYTES`, moves this thread's other tasks to another thread first.
fn collect_rows(mut rows: impl Iterator<Item = fjall::Result<Row>>) -> fjall::Result<Vec<Row>> {
    let mut collected_rows = Vec::new();
    let mut byte_count = 0;
    while let Some(row) = rows.next().transpose()? {
        byte_count += row.1.len();
        collected_rows.push(row);
        if byte_count > MAX_INLINE_SCAN_BYTES
            && Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread
        {
            collected_rows.extend(block_in_place(|| rows.collect::<fjall::Result<Vec<_>>>())?);
            break;
        }
    }
    Ok(collected_rows)
}

impl Drop for EmbeddedTransaction {
    fn drop(&mut self) {
        self.shared.state.lock().history.close_transaction(self.version);
    }
}
