//! An ordered, transactional key-value store with FoundationDB's semantics.
//! Nothing here knows what a run is.

pub mod entry_kind;
pub mod tuple;
mod writes;

use std::path::PathBuf;

use async_trait::async_trait;
use bytes::Bytes;
pub use writes::{
    MAX_KEY_BYTES, MAX_TRANSACTION_BYTES, MAX_VALUE_BYTES, VERSIONSTAMP_BYTES, Write, Writes,
    decode_counter,
};

pub type Key = Bytes;
pub type Row = (Key, Bytes);

/// From `begin`, up to but not including `end`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KeyRange {
    pub begin: Key,
    pub end: Key,
}

impl KeyRange {
    /// The keys that extend `prefix` by one or more tuple elements.
    pub fn from_prefix(prefix: &[u8]) -> Self {
        Self { begin: [prefix, &[0]].concat().into(), end: [prefix, &[0xff]].concat().into() }
    }

    pub fn from_key(key: &Key) -> Self {
        Self { begin: key.clone(), end: get_successor_key(key) }
    }

    /// The part of this range that starts at `key`.
    pub fn with_start(self, key: Key) -> Self {
        Self { begin: self.begin.max(key).min(self.end.clone()), end: self.end }
    }

    /// The part of this range that follows `key`.
    pub fn with_start_after(self, key: &[u8]) -> Self {
        self.with_start(get_successor_key(key))
    }

    /// The part of this range that was read by a scan that returned `rows` for `limit`.
    pub fn get_scanned_range(&self, rows: &[Row], limit: usize) -> Self {
        match rows.last() {
            Some((last_key, _)) if rows.len() >= limit => {
                Self { begin: self.begin.clone(), end: get_successor_key(last_key) }
            }
            _ => self.clone(),
        }
    }

    pub fn contains(&self, key: &[u8]) -> bool {
        *self.begin <= *key && *key < *self.end
    }

    pub fn to_bounds(&self) -> std::ops::Range<Key> {
        self.begin.clone()..self.end.clone()
    }
}

fn get_successor_key(key: &[u8]) -> Key {
    [key, &[0]].concat().into()
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StoreError {
    /// Nothing was written, and a retry in a new transaction may succeed.
    #[error("the transaction conflicted with another, or timed out")]
    Conflict,
    /// The commit may have been applied, or may still be. Only a conflicting write makes the
    /// outcome final.
    #[error("the store did not confirm a commit: {0}")]
    Unknown(String),
    /// Nothing was written.
    #[error("the store is unavailable: {0}")]
    Unavailable(String),
    #[error("a {kind} of {size} bytes is over the store's limit of {limit}")]
    TooLarge { kind: &'static str, size: usize, limit: usize },
    #[error("another process has the data directory open")]
    Locked,
    /// Nothing was written.
    #[error(
        "{}: {cause}. Restore the damaged data directory from a backup, or copy what is intact to a \
         new directory with `runlog repair --to DIR`",
        path.display()
    )]
    Corrupt { path: PathBuf, cause: String },
}

#[async_trait]
pub trait Store: Send + Sync {
    async fn begin_transaction(&self) -> Result<Box<dyn Transaction>, StoreError>;

    /// Returns when the value of `key` may differ from `last_value`. Spurious wakeups are possible.
    /// On a shared store, `key` must be from a bounded set, since the client may retain its watch
    /// indefinitely.
    async fn wait_for_change(&self, key: &Key, last_value: Option<&Bytes>);

    /// Returns when this process commits a write to `key`. It only lowers latency, and may never return.
    async fn wait_for_local_write(&self, _key: &Key) {
        std::future::pending().await
    }

    /// Whether other processes may be using the same data.
    fn is_shared(&self) -> bool;

    /// Compares all of the store's files with their checksums, if this process has any.
    async fn verify_files(&self) -> Result<(), StoreError> {
        Ok(())
    }
}

/// Reads use one snapshot of the store. The commit fails if any data that was read has since
/// changed.
#[async_trait]
pub trait Transaction: Send + Sync {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>, StoreError>;

    /// The first `limit` rows of `range`.
    async fn scan(&self, range: &KeyRange, limit: usize) -> Result<Vec<Row>, StoreError>;

    /// As [`Transaction::scan`], but a later change to `range` need not fail the commit.
    async fn scan_without_conflict(
        &self,
        range: &KeyRange,
        limit: usize,
    ) -> Result<Vec<Row>, StoreError> {
        self.scan(range, limit).await
    }

    /// Whether reads complete when they are first polled, because they need no round trip.
    fn has_immediate_reads(&self) -> bool {
        false
    }

    /// Adds `key` to the read conflict set without reading it.
    fn add_read_conflict(&self, key: &Key);

    /// Once this returns `Ok`, the writes are on disk.
    async fn commit(self: Box<Self>, writes: Writes) -> Result<(), StoreError>;

    /// As [`Transaction::commit`]. A store where beginning a transaction costs a round trip also
    /// returns a transaction at this commit's version. Its reads may be stale, which only its own
    /// commit detects.
    async fn commit_and_continue(
        self: Box<Self>,
        writes: Writes,
    ) -> Result<Option<Box<dyn Transaction>>, StoreError> {
        self.commit(writes).await.map(|()| None)
    }
}
