//! Runs and retries transactions.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::future::{BoxFuture, try_join, try_join_all};
use runlog_common::{
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::{Key, KeyRange, Row, Store, StoreError, Transaction},
};
use runlog_kernel::state::{FORMAT_VERSION, TransactionBuffer, keys};
use tokio::{
    runtime::{Handle, RuntimeFlavor},
    sync::{Notify, SetOnce},
    time::{Instant, sleep},
};

use crate::maintenance::upgrade;

/// The total time for retries of a request, so that an outage returns an error instead of hanging.
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
const BLOCKING_THRESHOLD_BYTES: usize = 1 << 20;

type TransactionBody<'a> = dyn FnMut(&mut TransactionBuffer) -> Result<()> + Send + 'a;

pub struct Db {
    pub store: Arc<dyn Store>,
    is_reachable: AtomicBool,
    /// Whether `check_format` has succeeded.
    is_format_checked: AtomicBool,
    /// Notified when a store request fails, to wake the task that checks for recovery.
    pub store_failure: Notify,
    /// Set to the error message once another server has moved the store to a newer format.
    pub newer_format_error: SetOnce<String>,
}

/// The attempt count and the exponential backoff of a transaction.
pub(crate) struct RetryState {
    deadline: Instant,
    pub retry_count: u32,
}

impl RetryState {
    pub fn new() -> Self {
        Self { deadline: Instant::now() + RETRY_TIMEOUT, retry_count: 0 }
    }

    /// Waits for the backoff delay. Returns false if `deadline` has passed.
    pub async fn wait_before_retry(&mut self) -> bool {
        self.retry_count += 1;
        if self.retry_count > 1 {
            sleep(Duration::from_millis(1 << (self.retry_count - 2).min(7))).await;
        }
        Instant::now() < self.deadline
    }
}

/// Fetches the keys and ranges that `buffer` recorded as cache misses.
pub async fn fetch_misses(
    transaction: &dyn Transaction,
    buffer: &mut TransactionBuffer,
) -> Result<(), StoreError> {
    let misses = buffer.take_misses();
    if misses.keys.is_empty() && misses.scans.is_empty() {
        return Ok(());
    }
    let scans = misses.scans.iter().map(|(range, limit)| transaction.scan(range, *limit));
    let (values, scans) = try_join(transaction.get(&misses.keys), try_join_all(scans)).await?;
    buffer.fill_cache(misses, values, scans);
    Ok(())
}

/// Whether any runlog has used `store`.
pub async fn has_been_opened(store: Arc<dyn Store>) -> Result<bool> {
    Db::new(store)
        .run_with_retries(|buffer| Ok(buffer.get(&keys::format_version_key()).is_some()))
        .await
}

/// Runs `operation`, which processes `byte_count` bytes. Above `BLOCKING_THRESHOLD_BYTES`, other
/// tasks are first moved off this thread, so that a large payload does not delay heartbeats.
pub fn run_cpu_bound<T>(byte_count: usize, operation: impl FnOnce() -> T) -> T {
    let is_multi_threaded = || Handle::current().runtime_flavor() == RuntimeFlavor::MultiThread;
    if byte_count > BLOCKING_THRESHOLD_BYTES && is_multi_threaded() {
        tokio::task::block_in_place(operation)
    } else {
        operation()
    }
}

fn describe_newer_format(version: u32) -> String {
    format!(
        "the store has format {version}, and this runlog reads {FORMAT_VERSION}: upgrade runlog"
    )
}

impl Db {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self {
            store,
            is_reachable: AtomicBool::new(true),
            is_format_checked: AtomicBool::new(false),
            store_failure: Notify::new(),
            newer_format_error: SetOnce::new(),
        }
    }

    /// Fails if the store has a newer format, and otherwise writes `FORMAT_VERSION`. No other
    /// transaction runs until this has succeeded.
    pub async fn check_format(&self) -> Result<()> {
        let check_version = |buffer: &mut TransactionBuffer| match buffer
            .read::<u32>(&keys::format_version_key())?
        {
            None | Some(..FORMAT_VERSION) => {
                buffer.write(keys::format_version_key(), &FORMAT_VERSION);
                Ok(())
            }
            Some(FORMAT_VERSION) => Ok(()),
            Some(version) => {
                Err(Error::Rejected(ErrorReason::NewerFormat, describe_newer_format(version)))
            }
        };
        if !self.is_format_checked.load(Relaxed) {
            self.upgrade_data().await?;
            self.run_with_retries(check_version).await?;
            self.is_format_checked.store(true, Relaxed);
        }
        Ok(())
    }

    /// Runs before the format is raised, so that the next start repeats an interrupted upgrade.
    async fn upgrade_data(&self) -> Result<()> {
        let mut range = keys::approvals_range();
        while range.begin < range.end {
            let upgrade_page =
                |buffer: &mut TransactionBuffer| match buffer.read(&keys::format_version_key())? {
                    Some(..FORMAT_VERSION) => upgrade::index_approvals(buffer, &range),
                    _ => Ok(range.end.clone()),
                };
            range.begin = self.run_with_retries(upgrade_page).await?;
        }
        Ok(())
    }

    /// Fails if `stored_version`, the value of the format key, is above `FORMAT_VERSION`. A
    /// transaction that has read the key conflicts if another server changes it.
    pub fn ensure_format_is_current(
        &self,
        stored_version: Option<&Bytes>,
    ) -> Result<(), StoreError> {
        let version = stored_version.and_then(|bytes| decode::<u32>(bytes).ok());
        let Some(version) = version.filter(|version| *version > FORMAT_VERSION) else {
            return Ok(());
        };
        let message = describe_newer_format(version);
        drop(self.newer_format_error.set(message.clone()));
        Err(StoreError::Unavailable(message))
    }

    pub fn ensure_format_checked(&self) -> Result<(), StoreError> {
        let unavailable_error =
            || StoreError::Unavailable("it has not answered since the server started".into());
        self.is_format_checked.load(Relaxed).then_some(()).ok_or_else(unavailable_error)
    }

    pub fn is_reachable(&self) -> bool {
        self.is_reachable.load(Relaxed)
    }

    pub fn set_reachable(&self) {
        if !self.is_reachable.swap(true, Relaxed) {
            tracing::info!("the store is available again");
        }
    }

    /// Records that a store request failed with `error`, and converts it.
    pub fn record_failure(&self, error: StoreError) -> Error {
        if matches!(error, StoreError::Unavailable(_) | StoreError::Unknown(_)) {
            if self.is_reachable.swap(false, Relaxed) {
                tracing::warn!(%error);
            }
            self.store_failure.notify_one();
        }
        error.into()
    }

    /// Runs `operation` in a transaction and commits its writes. `operation` must be idempotent,
    /// because a commit with an unknown result is retried.
    pub async fn run_transaction<T: Send>(
        &self,
        operation: impl Fn(&mut TransactionBuffer) -> Result<T> + Sync,
    ) -> Result<T> {
        self.ensure_format_checked()?;
        self.run_with_retries(operation).await
    }

    /// Erases the type of `operation`, so that the retry loop is compiled only once.
    async fn run_with_retries<T: Send>(
        &self,
        operation: impl Fn(&mut TransactionBuffer) -> Result<T> + Sync,
    ) -> Result<T> {
        let mut output = None;
        self.run_body(&mut |buffer| operation(buffer).map(|value| output = Some(value))).await?;
        Ok(output.expect("the last attempt succeeded"))
    }

    fn run_body<'a>(&'a self, body: &'a mut TransactionBody) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.retry_body(body))
    }

    async fn retry_body(&self, body: &mut TransactionBody<'_>) -> Result<()> {
        let mut retry_state = RetryState::new();
        loop {
            // The embedded store never yields to the runtime.
            tokio::task::consume_budget().await;
            let error = match self.run_attempt(body).await {
                Ok(result) => return result,
                Err(error) => error,
            };
            if !matches!(error, StoreError::Conflict | StoreError::Unknown(_))
                || !retry_state.wait_before_retry().await
            {
                return Err(self.record_failure(error));
            }
        }
    }

    async fn run_attempt(&self, body: &mut TransactionBody<'_>) -> Result<Result<()>, StoreError> {
        let (transaction, mut buffer) =
            (self.store.begin_transaction().await?, TransactionBuffer::default());
        let result = loop {
            if let Some(result) =
                run_cpu_bound(buffer.fetched_bytes(), || buffer.try_run(&mut *body))
            {
                break result;
            }
            fetch_misses(&*transaction, &mut buffer).await?;
        };
        let writes = buffer.into_writes();
        if !writes.is_empty() {
            if self.store.is_shared() {
                let stored_version = transaction.get(&[keys::format_version_key()]).await?;
                self.ensure_format_is_current(stored_version[0].as_ref())?;
            }
            transaction.commit(writes).await?;
        }
        Ok(result)
    }

    pub async fn get(&self, key: &Key) -> Result<Option<Bytes>> {
        self.run_transaction(|buffer| Ok(buffer.get(key))).await
    }

    /// Reads up to `limit` rows of `range`, and advances `range` past them.
    pub async fn read_page(&self, range: &mut KeyRange, limit: usize) -> Result<Vec<Row>> {
        let rows = self.run_transaction(|buffer| Ok(buffer.scan(range, limit))).await?;
        range.begin = range.get_scanned_range(&rows, limit).end;
        Ok(rows)
    }
}
