//! An in-memory store.

use std::{collections::BTreeMap, convert::Infallible};

use bytes::Bytes;
use runlog_common::{
    error::Result,
    kv::{Key, KeyRange, Row, Write, Writes},
};

use crate::state::TransactionBuffer;

#[derive(Clone, Default)]
pub struct MemoryStore {
    rows: BTreeMap<Key, Bytes>,
    version: u64,
    /// The most times that one transaction had to fetch keys.
    pub max_round_count: usize,
}

impl MemoryStore {
    pub fn scan(&self, range: &KeyRange, limit: usize) -> Vec<Row> {
        let rows = self.rows.range(range.to_bounds()).take(limit);
        rows.map(|(key, value)| (key.clone(), value.clone())).collect()
    }

    pub fn clear_range(&mut self, range: &KeyRange) {
        self.rows.retain(|key, _| !range.contains(key));
    }

    /// Runs `operation` until it has no cache miss, as the engine does, and discards its writes.
    pub fn read<T>(&self, operation: impl FnMut(&mut TransactionBuffer) -> Result<T>) -> T {
        self.execute(operation).expect("the read succeeds").0
    }

    /// Like [`MemoryStore::read`], but commits the writes of an `operation` that succeeds.
    pub fn transact<T>(
        &mut self,
        mut operation: impl FnMut(&mut TransactionBuffer) -> Result<T>,
    ) -> Result<T> {
        let mut execution_count = 0;
        let (value, mut writes) = self.execute(|buffer| {
            execution_count += 1;
            operation(buffer)
        })?;
        self.max_round_count = self.max_round_count.max(execution_count - 1);
        self.version += 1;
        let read_value = |key: &Key| Ok::<_, Infallible>(self.rows.get(key).cloned());
        let Ok(()) = writes.resolve_atomic_ops(self.version, read_value);
        for range in &writes.cleared_ranges {
            self.clear_range(range);
        }
        for (key, write) in writes.keys {
            match write {
                Write::Set(value) => self.rows.insert(key, value),
                Write::Clear => self.rows.remove(&key),
                Write::Add(_) => unreachable!("resolve_atomic_ops converts every addition"),
            };
        }
        Ok(value)
    }

    fn execute<T>(
        &self,
        mut operation: impl FnMut(&mut TransactionBuffer) -> Result<T>,
    ) -> Result<(T, Writes)> {
        let mut buffer = TransactionBuffer::default();
        loop {
            if let Some(result) = buffer.try_run(&mut operation) {
                return Ok((result?, buffer.into_writes()));
            }
            let misses = buffer.take_misses();
            let values = misses.keys.iter().map(|key| self.rows.get(key).cloned()).collect();
            let scans = misses.scans.iter().map(|(range, limit)| self.scan(range, *limit));
            let scans = scans.collect();
            buffer.fill_cache(misses, values, scans);
        }
    }
}
