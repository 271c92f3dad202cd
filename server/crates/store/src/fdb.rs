//! The store for a cluster: FoundationDB, under a key prefix.

use std::{path::Path, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use foundationdb::{
    Database, FdbError, FdbResult, RangeOption, TransactionCommitted,
    api::NetworkAutoStop,
    options::{ConflictRangeType, MutationType, StreamingMode, TransactionOption},
};
use futures::{TryStreamExt, future::try_join_all};
use parking_lot::Mutex;
use runlog_common::kv::{Key, KeyRange, Row, Store, StoreError, Transaction, Write, Writes};
use tokio::{sync::Semaphore, time::sleep};

use crate::watchers::Watchers;

/// FoundationDB's own transaction time limit. Without a timeout, the client waits indefinitely.
const TIMEOUT_MS: i32 = 5_000;
/// Below the client's limit of 10,000 watches. Further keys are polled.
const MAX_WATCHES: usize = 8_000;
/// Most changes are made by this process, and soon. This delay avoids creating a watch for them.
const WATCH_DELAY: Duration = Duration::from_millis(20);
/// Watches have no latency guarantee, so a wait ends after this timeout.
const WATCH_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// FoundationDB's error codes `database_locked` and `transaction_rejected_range_locked`.
const DATABASE_LOCKED: i32 = 1038;
const RANGE_LOCKED: i32 = 1242;

static NETWORK: Mutex<Option<NetworkAutoStop>> = Mutex::new(None);

pub fn stop_network() {
    NETWORK.lock().take();
}

pub struct FdbStore(Arc<SharedState>);

struct SharedState {
    database: Database,
    prefix: Vec<u8>,
    watchers: Watchers,
    watch_permits: Semaphore,
}

struct FdbTransaction {
    shared: Arc<SharedState>,
    inner: foundationdb::Transaction,
}

/// Converts an error after which nothing was written.
fn convert_read_error(error: FdbError) -> StoreError {
    match error.code() {
        // The client reports these as retryable, but a lock persists until it is removed.
        DATABASE_LOCKED => StoreError::Unavailable(
            "FoundationDB: the database is locked (database_locked), by a restore, a DR switch or \
             `lock` in fdbcli"
                .into(),
        ),
        code if code != RANGE_LOCKED && error.is_retryable() => StoreError::Conflict,
        _ => StoreError::Unavailable(format!("FoundationDB: {}", error.message())),
    }
}

impl FdbStore {
    pub fn open(cluster_file: &Path, prefix: &str) -> Result<Self, StoreError> {
        // SAFETY: `stop_network` drops the guard before the process exits.
        #[allow(unsafe_code)]
        NETWORK.lock().get_or_insert_with(|| unsafe { foundationdb::boot() });
        let path = cluster_file.to_string_lossy();
        let database = Database::from_path(&path)
            .map_err(|error| StoreError::Unavailable(format!("{path}: {}", error.message())))?;
        Ok(Self(Arc::new(SharedState {
            database,
            prefix: foundationdb_tuple::pack(&prefix),
            watchers: Watchers::default(),
            watch_permits: Semaphore::new(MAX_WATCHES),
        })))
    }
}

impl SharedState {
    fn prefix_key(&self, key: &[u8]) -> Vec<u8> {
        [&self.prefix, key].concat()
    }

    async fn wait_for_remote_change(&self, key: &Key, last_value: Option<&Bytes>) -> FdbResult<()> {
        sleep(WATCH_DELAY).await;
        let (key, transaction) = (self.prefix_key(key), self.database.create_trx()?);
        if transaction.get(&key, true).await?.as_deref() != last_value.map(|value| &**value) {
            return Ok(());
        }
        let Ok(_permit) = self.watch_permits.try_acquire() else {
            sleep(POLL_INTERVAL).await;
            return Ok(());
        };
        let watch = transaction.watch(&key);
        let _committed = transaction.commit().await?;
        watch.await
    }
}

#[async_trait]
impl Store for FdbStore {
    async fn begin_transaction(&self) -> Result<Box<dyn Transaction>, StoreError> {
        Ok(Box::new(FdbTransaction::new(self.0.clone()).map_err(convert_read_error)?))
    }

    async fn wait_for_change(&self, key: &Key, last_value: Option<&Bytes>) {
        let local_watch = self.0.watchers.watch_key(key);
        tokio::select! {
            () = local_watch.wait_until_fired() => {}
            // After an error the caller reads again, and gets the error itself if it persists.
            _ = self.0.wait_for_remote_change(key, last_value) => {}
            () = sleep(WATCH_TIMEOUT) => {}
        }
    }

    async fn wait_for_local_write(&self, key: &Key) {
        self.0.watchers.watch_key(key).wait_until_fired().await;
    }

    fn is_shared(&self) -> bool {
        true
    }
}

#[async_trait]
impl Transaction for FdbTransaction {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>, StoreError> {
        let reads: Vec<_> =
            keys.iter().map(|key| self.inner.get(&self.shared.prefix_key(key), false)).collect();
        let values = try_join_all(reads).await.map_err(convert_read_error)?;
        Ok(values.iter().map(|value| value.as_deref().map(Bytes::copy_from_slice)).collect())
    }

    async fn scan(&self, range: &KeyRange, limit: usize) -> Result<Vec<Row>, StoreError> {
        self.read_range(range, limit, false).await
    }

    async fn scan_without_conflict(
        &self,
        range: &KeyRange,
        limit: usize,
    ) -> Result<Vec<Row>, StoreError> {
        self.read_range(range, limit, true).await
    }

    fn add_read_conflict(&self, key: &Key) {
        let KeyRange { begin, end } = KeyRange::from_key(&self.shared.prefix_key(key).into());
        // This fails only if the transaction has already failed, in which case the commit fails
        // too.
        let _ = self.inner.add_conflict_range(&begin, &end, ConflictRangeType::Read);
    }

    async fn commit(self: Box<Self>, writes: Writes) -> Result<(), StoreError> {
        self.commit_writes(writes).await.map(drop)
    }

    async fn commit_and_continue(
        self: Box<Self>,
        writes: Writes,
    ) -> Result<Option<Box<dyn Transaction>>, StoreError> {
        let shared = self.shared.clone();
        let committed_transaction = self.commit_writes(writes).await?;
        let next_transaction = committed_transaction.committed_version().and_then(|version| {
            Self::new(shared)
                .inspect(|next_transaction| next_transaction.inner.set_read_version(version))
        });
        Ok(next_transaction.ok().map(|next_transaction| Box::new(next_transaction) as _))
    }
}

impl FdbTransaction {
    fn new(shared: Arc<SharedState>) -> FdbResult<Self> {
        let inner = shared.database.create_trx()?;
        // Writes are buffered outside the client until the commit, so it need not track them.
        inner.set_option(TransactionOption::ReadYourWritesDisable)?;
        inner.set_option(TransactionOption::Timeout(TIMEOUT_MS))?;
        Ok(Self { shared, inner })
    }

    async fn read_range(
        &self,
        range: &KeyRange,
        limit: usize,
        is_snapshot: bool,
    ) -> Result<Vec<Row>, StoreError> {
        let bounds = (self.shared.prefix_key(&range.begin), self.shared.prefix_key(&range.end));
        let option =
            RangeOption { limit: Some(limit), mode: StreamingMode::WantAll, ..bounds.into() };
        let rows = self.inner.get_ranges_keyvalues(option, is_snapshot).map_ok(|row| {
            let key = &row.key()[self.shared.prefix.len()..];
            (Bytes::copy_from_slice(key), Bytes::copy_from_slice(row.value()))
        });
        rows.try_collect().await.map_err(convert_read_error)
    }

    async fn commit_writes(self, writes: Writes) -> Result<TransactionCommitted, StoreError> {
        writes.check_size()?;
        let Self { shared, inner } = self;
        for range in &writes.cleared_ranges {
            inner.clear_range(&shared.prefix_key(&range.begin), &shared.prefix_key(&range.end));
        }
        for (key, write) in &writes.keys {
            let key = shared.prefix_key(key);
            match write {
                Write::Set(value) => inner.set(&key, value),
                Write::Clear => inner.clear(&key),
                Write::Add(n) => inner.atomic_op(&key, &n.to_le_bytes(), MutationType::Add),
            }
        }
        for (n, (prefix, value)) in (0u32..).zip(&writes.versionstamped) {
            let prefix = shared.prefix_key(prefix);
            // The last four bytes are the offset of the 10-byte versionstamp.
            let offset = (prefix.len() as u32).to_le_bytes();
            let key = [&prefix[..], &[0; 10], &n.to_be_bytes(), &offset].concat();
            inner.atomic_op(&key, value, MutationType::SetVersionstampedKey);
        }
        match inner.commit().await {
            Ok(committed_transaction) => {
                shared.watchers.notify_watchers(&writes);
                Ok(committed_transaction)
            }
            Err(error) if error.is_retryable_not_committed() => Err(convert_read_error(*error)),
            Err(error) => Err(StoreError::Unknown(format!("FoundationDB: {}", error.message()))),
        }
    }
}
