//! A synchronous read cache and write buffer for one transaction.
//!
//! A read of a key that has not been fetched records a cache miss and returns nothing. The caller
//! then discards the operation's result and writes, fetches all misses at once, and runs it again.
//! Logic above the store is therefore pure, synchronous code that loads only what it reads.

use std::{
    collections::BTreeMap,
    mem,
    pin::pin,
    slice,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use bytes::Bytes;
use foldhash::HashMap;
use runlog_common::{
    codec::{decode, encode},
    error::Result,
    kv::{Key, KeyRange, Row, StoreError, Transaction, Write, Writes},
};
use serde::{Serialize, de::DeserializeOwned};

use super::run_record::RunRecord;

#[derive(Default)]
pub struct TransactionBuffer {
    /// The stored value of the groups that were last decoded, and those groups.
    pub(super) decoded_groups: Option<(Bytes, Arc<[super::group::Group]>)>,
    values: HashMap<Key, Option<Bytes>>,
    /// All the stored rows of `scanned_ranges`.
    rows: BTreeMap<Key, Bytes>,
    scanned_ranges: Vec<KeyRange>,
    /// The writes of earlier commands in the transaction.
    accepted_writes: Writes,
    accepted_bytes: usize,
    fetched_bytes: usize,
    /// The writes of the current operation.
    tentative_writes: Writes,
    misses: CacheMisses,
    has_missed: bool,
    hot_keys: Vec<Key>,
    /// Serves misses at once, during [`TransactionBuffer::read_through`].
    source: Option<Box<dyn Transaction>>,
    /// The commit shard of the transaction, if it caches the run records that it writes.
    cache_owner: Option<Key>,
    /// Whether every transition checkpoints the tail of its log.
    pub always_checkpoints: bool,
    /// The run records that were last stored or supplied. `None` once an operation has taken one.
    records: HashMap<Key, Option<DecodedRecord>>,
}

/// A run record, and the stored value that it is the decoded form of.
pub struct DecodedRecord {
    pub(super) value: Bytes,
    pub(super) record: Box<RunRecord>,
}

impl DecodedRecord {
    /// Compares addresses. `self` keeps its value allocated, so no other value has the same one.
    fn is_decoded_from(&self, value: &Bytes) -> bool {
        std::ptr::eq(&*self.value, &**value)
    }
}

#[derive(Default)]
pub struct CacheMisses {
    pub keys: Vec<Key>,
    pub scans: Vec<(KeyRange, usize)>,
}

/// Keys, and the values that an earlier transaction read for them.
#[derive(Clone, Default)]
pub struct ReadSet(Arc<[(Key, Option<Bytes>)]>);

/// Returns the result of `read` if it succeeds at once. Otherwise the read becomes a cache miss,
/// whose fetch reports any error.
fn poll_read<T>(read: impl Future<Output = Result<T, StoreError>>) -> Option<T> {
    match pin!(read).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result.ok(),
        Poll::Pending => None,
    }
}

impl ReadSet {
    pub fn keys(&self) -> impl Iterator<Item = &Key> {
        self.0.iter().map(|(key, _)| key)
    }

    pub fn is_current(&self, buffer: &mut TransactionBuffer) -> bool {
        self.0.iter().all(|(key, value)| buffer.get(key) == *value)
    }

    pub fn count_bytes(&self) -> usize {
        self.0.iter().map(|(key, value)| key.len() + value.as_ref().map_or(0, Bytes::len)).sum()
    }
}

impl TransactionBuffer {
    pub fn with_cache_owner(cache_owner: Key) -> Self {
        Self { cache_owner: Some(cache_owner), ..Self::default() }
    }

    pub fn get_cache_owner(&self) -> Option<&Key> {
        self.cache_owner.as_ref()
    }

    /// Creates a buffer without a transaction, whose cache contains `read_set`.
    pub fn from_read_set(read_set: &ReadSet) -> Self {
        Self { values: read_set.0.iter().cloned().collect(), ..Self::default() }
    }

    /// Returns the keys that were fetched individually, with their values.
    pub fn to_read_set(&self) -> ReadSet {
        let copy_entry =
            |(key, value): (&Key, &Option<Bytes>)| (Key::copy_from_slice(key), value.clone());
        ReadSet(self.values.iter().map(copy_entry).collect())
    }

    /// Runs `operation` as if the store were empty, and returns its result and the rows that it
    /// set.
    pub fn run_on_empty_store<T>(
        operation: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Result<(T, Vec<Row>)> {
        let mut buffer =
            Self { scanned_ranges: vec![KeyRange::from_prefix(&[])], ..Self::default() };
        let value = operation(&mut buffer)?;
        let written_rows =
            buffer.tentative_writes.keys.into_iter().filter_map(|(key, write)| match write {
                Write::Set(value) => Some((key, value)),
                Write::Clear | Write::Add(_) => None,
            });
        Ok((value, written_rows.collect()))
    }

    pub fn get(&mut self, key: &Key) -> Option<Bytes> {
        // Code that adds to a counter does not read it.
        if let Some(value) = self
            .tentative_writes
            .get_written_value(key)
            .or_else(|| self.accepted_writes.get_written_value(key))
        {
            return value;
        }
        if let Some(value) = self.values.get(key) {
            return value.clone();
        }
        let fetched_values =
            self.source.as_ref().and_then(|source| poll_read(source.get(slice::from_ref(key))));
        let Some(value) = fetched_values.and_then(|mut values| values.pop()) else {
            self.misses.keys.push(key.clone());
            self.has_missed = true;
            return None;
        };
        self.values.insert(key.clone(), value.clone());
        value
    }

    /// Runs `operation`, and returns `transaction` again. If that has immediate reads, they serve
    /// the operation's misses, so that it need not run again.
    pub fn read_through<T>(
        &mut self,
        transaction: Box<dyn Transaction>,
        operation: impl FnOnce(&mut Self) -> T,
    ) -> (T, Box<dyn Transaction>) {
        if !transaction.has_immediate_reads() {
            return (operation(self), transaction);
        }
        self.source = Some(transaction);
        (operation(self), self.source.take().expect("only this function removes the source"))
    }

    /// Like [`TransactionBuffer::get`], for a key that the next transaction will probably read too.
    pub fn get_hot_key(&mut self, key: &Key) -> Option<Bytes> {
        if !self.hot_keys.contains(key) {
            self.hot_keys.push(key.clone());
        }
        self.get(key)
    }

    pub fn read<T: DeserializeOwned>(&mut self, key: &Key) -> Result<Option<T>> {
        self.get(key).map(|bytes| decode(&bytes)).transpose()
    }

    /// Reads the run record at `key`, without decoding it if its decoded form is available.
    pub(super) fn read_record(&mut self, key: &Key) -> Result<Option<RunRecord>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match self.records.get_mut(key).and_then(Option::take) {
            Some(decoded) if decoded.is_decoded_from(&value) => Ok(Some(*decoded.record)),
            _ => RunRecord::decode(&value).map(Some),
        }
    }

    /// Like [`TransactionBuffer::read_record`], but leaves the decoded form for a later read.
    pub(super) fn inspect_record<T>(
        &mut self,
        key: &Key,
        inspect: impl FnOnce(&RunRecord) -> T,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match self.records.get(key).and_then(Option::as_ref) {
            Some(decoded) if decoded.is_decoded_from(&value) => Ok(Some(inspect(&decoded.record))),
            _ => RunRecord::decode(&value).map(|record| Some(inspect(&record))),
        }
    }

    pub(super) fn write_record(&mut self, key: Key, record: RunRecord) {
        let value = record.encode();
        self.set(key.clone(), value.clone());
        self.records.insert(key, Some(DecodedRecord { value, record: Box::new(record) }));
    }

    /// Supplies the stored value of a run record that has not been fetched.
    pub fn insert_cached_record(&mut self, key: Key, decoded: DecodedRecord) {
        self.values.insert(key.clone(), Some(decoded.value.clone()));
        self.records.entry(key).or_insert(Some(decoded));
    }

    /// Takes the keys of the run records that the transaction may have written, each with its
    /// final value if the transaction's shard can cache it.
    pub fn take_written_records(&mut self) -> Vec<(Key, Option<DecodedRecord>)> {
        let select_cacheable = |(key, decoded): (Key, Option<DecodedRecord>)| {
            let written_value = self.accepted_writes.get_written_value(&key).flatten();
            let decoded = decoded.filter(|decoded| {
                decoded.record.cache_owner.is_some()
                    && written_value.is_some_and(|value| decoded.is_decoded_from(&value))
            });
            (key, decoded)
        };
        let mut records: Vec<_> = self.records.drain().map(select_cacheable).collect();
        // The order decides what a cache evicts, which a simulation must be able to repeat.
        records.sort_unstable_by(|a, b| a.0.cmp(&b.0));
        records
    }

    /// The first `limit` rows of `range`.
    pub fn scan(&mut self, range: &KeyRange, limit: usize) -> Vec<Row> {
        let mut cached_range = KeyRange { begin: range.begin.clone(), end: range.begin.clone() };
        while let Some(next_range) = self
            .scanned_ranges
            .iter()
            .find(|scanned_range| scanned_range.contains(&cached_range.end))
        {
            cached_range.end = next_range.end.clone();
        }
        cached_range.end = cached_range.end.min(range.end.clone());
        let layers = [&self.accepted_writes, &self.tentative_writes];
        let is_overwritten = |key: &Key, later_writes: &[&Writes]| {
            later_writes
                .iter()
                .any(|writes| writes.keys.contains_key(key) || writes.is_cleared(key))
        };
        let stored_rows = self
            .rows
            .range(cached_range.to_bounds())
            .filter(|(key, _)| !is_overwritten(key, &layers));
        let mut rows: Vec<_> = stored_rows.take(limit).collect();
        for (depth, writes) in layers.iter().enumerate() {
            let written_rows = writes.keys.range(cached_range.to_bounds()).filter_map(
                |(key, write)| match write {
                    Write::Set(value) if !is_overwritten(key, &layers[depth + 1..]) => {
                        Some((key, value))
                    }
                    _ => None,
                },
            );
            rows.extend(written_rows.take(limit));
        }
        rows.sort_unstable();
        if rows.len() < limit && cached_range.end < range.end {
            let missing_range = range.clone().with_start(cached_range.end);
            let source = self.source.as_ref();
            if let Some(rows) =
                source.and_then(|source| poll_read(source.scan(&missing_range, limit)))
            {
                self.insert_rows(&missing_range, limit, rows);
                return self.scan(range, limit);
            }
            self.misses.scans.push((missing_range, limit));
            self.has_missed = true;
        }
        rows.into_iter().take(limit).map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    pub fn set(&mut self, key: Key, value: Bytes) {
        self.tentative_writes.add_write(key, Write::Set(value));
    }

    pub fn write<T: Serialize + ?Sized>(&mut self, key: Key, record: &T) {
        self.set(key, encode(record));
    }

    pub fn clear(&mut self, key: Key) {
        self.tentative_writes.add_write(key, Write::Clear);
    }

    pub fn clear_range(&mut self, range: KeyRange) {
        self.tentative_writes.clear_range(range);
    }

    pub fn add(&mut self, key: Key, amount: i64) {
        self.tentative_writes.add_write(key, Write::Add(amount));
    }

    /// Writes `record` at a versionstamped key under `prefix`. Reads through this buffer do not
    /// return it.
    pub fn append_versionstamped<T: Serialize>(&mut self, prefix: Key, record: &T) {
        self.tentative_writes.versionstamped.push((prefix, encode(record)));
    }

    /// Discards the writes of the current operation.
    pub fn discard_writes(&mut self) {
        self.tentative_writes = Writes::default();
    }

    /// Whether the current operation has had a cache miss, so that its result will be discarded.
    pub fn has_missed(&self) -> bool {
        self.has_missed
    }

    /// Runs `operation`. Its writes are accepted only if it had no cache miss and returned `Ok`.
    pub fn try_run<T>(
        &mut self,
        operation: impl FnOnce(&mut Self) -> Result<T>,
    ) -> Option<Result<T>> {
        let result = operation(self);
        let writes = mem::take(&mut self.tentative_writes);
        (!mem::take(&mut self.has_missed)).then(|| {
            let value = result?;
            self.accept_writes(writes)?;
            Ok(value)
        })
    }

    fn accept_writes(&mut self, writes: Writes) -> Result<(), StoreError> {
        self.accepted_bytes += writes.check_size()?;
        self.accepted_writes.merge_from(writes);
        Ok(())
    }

    pub fn accepted_bytes(&self) -> usize {
        self.accepted_bytes
    }

    /// The total size of the values that scans have fetched.
    pub fn fetched_bytes(&self) -> usize {
        self.fetched_bytes
    }

    pub fn has_fetched(&self, key: &Key) -> bool {
        self.values.contains_key(key)
    }

    /// Adds `key` to the next fetch, before an operation reads it.
    pub fn prefetch(&mut self, key: Key) {
        if !self.has_fetched(&key) {
            self.misses.keys.push(key);
        }
    }

    pub fn take_misses(&mut self) -> CacheMisses {
        let mut misses = mem::take(&mut self.misses);
        misses.keys.sort_unstable();
        misses.keys.dedup();
        misses.scans.sort_unstable();
        misses.scans.dedup();
        misses
    }

    pub fn fill_cache(
        &mut self,
        misses: CacheMisses,
        values: Vec<Option<Bytes>>,
        scans: Vec<Vec<Row>>,
    ) {
        self.values.extend(misses.keys.into_iter().zip(values));
        for ((range, limit), rows) in misses.scans.into_iter().zip(scans) {
            self.insert_rows(&range, limit, rows);
        }
    }

    fn insert_rows(&mut self, range: &KeyRange, limit: usize, rows: Vec<Row>) {
        self.scanned_ranges.push(range.get_scanned_range(&rows, limit));
        self.fetched_bytes += rows.iter().map(|(_, value)| value.len()).sum::<usize>();
        self.rows.extend(rows);
    }

    /// Takes the keys that were read with [`TransactionBuffer::get_hot_key`].
    pub fn take_hot_keys(&mut self) -> Vec<Key> {
        mem::take(&mut self.hot_keys)
    }

    pub fn into_writes(self) -> Writes {
        self.accepted_writes
    }
}
