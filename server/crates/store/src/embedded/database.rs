//! The embedded store's fjall database.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use fjall::{
    Database, Keyspace, KeyspaceCreateOptions, OwnedWriteBatch, PersistMode, compaction::Leveled,
};
use parking_lot::Mutex;
use runlog_common::kv::{Key, KeyRange, StoreError, Write, Writes, decode_counter};

use super::{
    integrity::{
        self, COMMIT_KEY, CommitRecord, KEYSPACE_NAME, acknowledged::AcknowledgedFile, journal,
        tables::check_tables,
    },
    zero_fill::ZeroFill,
};

const FIRST_VERSION_KEY: &str = "first_version";
const CACHE_BYTES: u64 = 16 << 20;
/// Also bounds the journal that must be replayed at startup.
const MEMTABLE_BYTES: u64 = 16 << 20;
/// Shorter journals are cheaper to replay than to turn into a table at every close.
const MAX_RETAINED_JOURNAL_BYTES: u64 = 1 << 20;
/// Small tables keep compactions short. During a long one, the memtable cannot be flushed and
/// grows.
const TABLE_BYTES: u64 = 8 << 20;
/// Run ids are random, so each compaction rewrites the whole next level. A higher value would slow
/// scans.
const FLUSHES_PER_COMPACTION: u8 = 8;

pub struct EmbeddedDatabase {
    /// Locked for the duration of a commit.
    acknowledged_file: Mutex<AcknowledgedFile>,
    zero_fill: Mutex<ZeroFill>,
    pub keyspace: Keyspace,
    pub inner: Database,
    path: PathBuf,
    /// The version offset, so that versionstamps keep increasing after a compaction creates a new
    /// database.
    first_version: u64,
    /// The first corruption that a read found. Cached, since locating it reads whole tables.
    corruption: OnceLock<StoreError>,
}

fn describe_error(error: fjall::Error) -> String {
    match error {
        fjall::Error::Io(error) => error.to_string(),
        error => error.to_string(),
    }
}

pub fn to_unavailable_error(error: fjall::Error) -> StoreError {
    StoreError::Unavailable(describe_error(error))
}

/// With exactly two threads, one would spin while the other compacts.
fn get_background_thread_count() -> usize {
    match std::thread::available_parallelism().map_or(1, usize::from) {
        ..4 => 1,
        _ => 4,
    }
}

/// Opens fjall's directory without any check, and creates it if it does not exist.
pub fn open_database(path: &Path) -> Result<(Database, Keyspace), StoreError> {
    let build_options = || {
        let strategy = Leveled::default().with_l0_threshold(FLUSHES_PER_COMPACTION);
        KeyspaceCreateOptions::default()
            .max_memtable_size(MEMTABLE_BYTES)
            .compaction_strategy(Arc::new(strategy.with_table_target_size(TABLE_BYTES)))
    };
    let builder = Database::builder(path).cache_size(CACHE_BYTES);
    let database = builder
        .worker_threads(get_background_thread_count())
        .open()
        .map_err(to_unavailable_error)?;
    let keyspace = database.keyspace(KEYSPACE_NAME, build_options).map_err(to_unavailable_error)?;
    Ok((database, keyspace))
}

/// Writes every memtable to a table, so that no row depends on the journal.
pub fn flush_keyspaces(database: &Database) -> fjall::Result<()> {
    let flush = |name: &str| database.keyspace(name, KeyspaceCreateOptions::default)?.flush(true);
    database.list_keyspace_names().iter().try_for_each(|name| flush(name))
}

fn estimate_journal_bytes(writes: &Writes) -> usize {
    const ITEM_HEADER_BYTES: usize = 21;
    const BATCH_OVERHEAD_BYTES: usize = 73;
    let item_sizes = writes.keys.iter().map(|(key, write)| {
        ITEM_HEADER_BYTES + key.len() + if let Write::Set(value) = write { value.len() } else { 0 }
    });
    BATCH_OVERHEAD_BYTES + item_sizes.sum::<usize>()
}

fn build_full_range() -> KeyRange {
    KeyRange { begin: Key::new(), end: KeyRange::from_key(&COMMIT_KEY.into()).end }
}

impl EmbeddedDatabase {
    pub fn new(
        path: PathBuf,
        (database, keyspace): (Database, Keyspace),
        acknowledged_file: AcknowledgedFile,
    ) -> Result<Self, StoreError> {
        let mut first_version = 0;
        if database.keyspace_exists(FIRST_VERSION_KEY) {
            let version_keyspace =
                database.keyspace(FIRST_VERSION_KEY, KeyspaceCreateOptions::default);
            let stored_version = version_keyspace
                .and_then(|version_keyspace| version_keyspace.get(FIRST_VERSION_KEY));
            first_version =
                decode_counter(stored_version.map_err(to_unavailable_error)?.as_deref()) as u64;
        }
        let (acknowledged_file, corruption) = (Mutex::new(acknowledged_file), OnceLock::new());
        Ok(Self {
            acknowledged_file,
            zero_fill: Mutex::default(),
            keyspace,
            inner: database,
            path,
            first_version,
            corruption,
        })
    }

    fn get_version(&self) -> u64 {
        self.first_version + self.inner.seqno()
    }

    /// Makes the versionstamps of `target` continue from this database's version.
    pub fn copy_version_to(&self, target: &Database) -> fjall::Result<()> {
        let version_keyspace =
            target.keyspace(FIRST_VERSION_KEY, KeyspaceCreateOptions::default)?;
        // Ingested into a table, since a row that is only in a journal prevents fjall from deleting
        // any journal.
        let mut ingestion = version_keyspace.start_ingestion()?;
        ingestion.write(FIRST_VERSION_KEY, self.get_version().to_le_bytes())?;
        ingestion.finish()
    }

    /// Reads every table and journal, and compares them with their checksums.
    pub fn verify_checksums(&self) -> Result<(), StoreError> {
        check_tables(&self.keyspace, &build_full_range())?;
        let acknowledged_file = self.acknowledged_file.lock();
        integrity::check_open_journals(&self.path, &self.keyspace, acknowledged_file.last_commit())
    }

    /// Closes the database. If its journals are long, moves their commits to tables and empties
    /// them, because every open reads them twice.
    pub fn close(self) -> Result<(), StoreError> {
        let journals = journal::open_journals(&self.path)?;
        let mut journal_bytes = 0;
        for journal in &journals {
            journal_bytes += journal.count_written_bytes()?;
        }
        if journal_bytes <= MAX_RETAINED_JOURNAL_BYTES {
            return Ok(());
        }
        flush_keyspaces(&self.inner).map_err(to_unavailable_error)?;
        let is_flushed = integrity::find_flushed_commit(&self.keyspace)?
            == self.acknowledged_file.lock().last_commit();
        let path = self.path.clone();
        drop(self);
        if is_flushed { journal::empty_journals(&path) } else { Ok(()) }
    }

    /// Finds the corrupt table, if any, that made a read of `range` fail. fjall's error names no
    /// file.
    pub fn diagnose_read_error(&self, error: fjall::Error, range: &KeyRange) -> StoreError {
        if self.corruption.get().is_none()
            && let Err(corruption @ StoreError::Corrupt { .. }) =
                check_tables(&self.keyspace, range)
        {
            tracing::error!("{corruption}");
            self.corruption.get_or_init(|| corruption);
        }
        self.corruption.get().cloned().unwrap_or_else(|| to_unavailable_error(error))
    }

    pub fn diagnose_any_key(&self, error: fjall::Error) -> StoreError {
        self.diagnose_read_error(error, &build_full_range())
    }

    /// Returns once `writes` are on disk. After `Unknown`, the database must be reopened.
    pub fn commit_writes(&self, writes: &mut Writes) -> Result<(), StoreError> {
        let mut batch = self.build_batch(writes)?;
        let mut acknowledged_file = self.acknowledged_file.lock();
        let zero_fill_result =
            self.zero_fill.lock().prepare_commit(&self.path, estimate_journal_bytes(writes));
        // The commit does not need it, and reports a full or failing disk itself.
        if let Err(error) = zero_fill_result {
            tracing::debug!(%error, "cannot write zeros ahead of the journal");
        }
        let commit_number = acknowledged_file.last_commit() + 1;
        let record = CommitRecord { number: commit_number, min_seqno: self.inner.seqno() };
        batch.insert(&self.keyspace, COMMIT_KEY, record.encode());
        match batch.commit() {
            Ok(()) => acknowledged_file
                .record_commit(commit_number)
                .map_err(|error| StoreError::Unknown(error.to_string())),
            // A background compaction has failed. If a table is corrupt, it would fail again.
            Err(error @ fjall::Error::Poisoned) => Err(match self.diagnose_any_key(error) {
                StoreError::Unavailable(cause) => StoreError::Unknown(cause),
                corruption => StoreError::Unavailable(corruption.to_string()),
            }),
            Err(error) => Err(StoreError::Unknown(describe_error(error))),
        }
    }

    fn build_batch(&self, writes: &mut Writes) -> Result<OwnedWriteBatch, StoreError> {
        writes.resolve_atomic_ops(self.get_version(), |key| {
            self.keyspace
                .get(key)
                .map_err(|error| self.diagnose_read_error(error, &KeyRange::from_key(key)))
        })?;
        let mut batch = self.inner.batch().durability(Some(PersistMode::SyncData));
        for range in &writes.cleared_ranges {
            for row in self.keyspace.range(range.to_bounds()) {
                let key = row.key().map_err(|error| self.diagnose_read_error(error, range))?;
                if !writes.keys.contains_key(&*key) {
                    batch.remove(&self.keyspace, key);
                }
            }
        }
        for (key, write) in &writes.keys {
            match write {
                Write::Set(value) => batch.insert(&self.keyspace, &**key, &**value),
                Write::Clear => batch.remove(&self.keyspace, &**key),
                Write::Add(_) => unreachable!("counters were resolved above"),
            }
        }
        Ok(batch)
    }
}
