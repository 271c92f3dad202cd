//! Optimistic concurrency control for a single-process store.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::Arc,
};

use runlog_common::kv::{Key, KeyRange, Writes};

/// A transaction that outlives this many commits conflicts, which bounds the history. A transition
/// in the slow shard can take seconds, while the other shards commit.
const MAX_HISTORY: usize = 16_384;
/// Under load, a run record was usually written within this many commits, and is faster to read
/// from the history.
const MIN_HISTORY: usize = 4;

/// The keys and ranges that a transaction's commit depends on.
#[derive(Default)]
pub struct ReadConflictSet {
    pub keys: Vec<Key>,
    pub ranges: Vec<KeyRange>,
}

/// The commits that are newer than the oldest open transaction, and a few earlier ones.
#[derive(Default)]
pub struct CommitHistory {
    version: u64,
    /// The writes of the latest versions, oldest first.
    recent_writes: VecDeque<Arc<Writes>>,
    /// The number of open transactions at each version.
    open_counts: BTreeMap<u64, usize>,
}

impl CommitHistory {
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Registers a transaction and returns its version, which must later be passed to
    /// [`CommitHistory::close_transaction`].
    pub fn open_transaction(&mut self) -> u64 {
        *self.open_counts.entry(self.version).or_default() += 1;
        self.version
    }

    pub fn close_transaction(&mut self, version: u64) {
        self.open_counts.entry(version).and_modify(|count| *count -= 1);
        self.open_counts.retain(|_, count| *count > 0);
        let oldest_version =
            self.open_counts.keys().next().map_or(self.version, |version| *version);
        let retained_count = usize::try_from(self.version - oldest_version).unwrap_or(usize::MAX);
        let retained_count = retained_count.clamp(MIN_HISTORY, MAX_HISTORY);
        self.recent_writes.drain(..self.recent_writes.len().saturating_sub(retained_count));
    }

    /// Whether anything in `reads` may have changed since `version`.
    pub fn has_conflict(&self, version: u64, reads: &ReadConflictSet) -> bool {
        let Some(first_index) =
            self.recent_writes.len().checked_sub((self.version - version) as usize)
        else {
            return true;
        };
        self.recent_writes.range(first_index..).any(|writes| {
            reads.keys.iter().any(|key| writes.keys.contains_key(key) || writes.is_cleared(key))
                || reads.ranges.iter().any(|range| writes.overlaps_range(range))
        })
    }

    /// The last few commits up to `version`, newest first.
    pub fn list_recent_writes(&self, version: u64) -> Vec<Arc<Writes>> {
        let newer_count = (self.version - version) as usize;
        self.recent_writes.iter().rev().skip(newer_count).take(MIN_HISTORY).cloned().collect()
    }

    pub fn record_commit(&mut self, writes: Arc<Writes>) {
        self.version += 1;
        self.recent_writes.push_back(writes);
    }

    /// Makes every open transaction conflict.
    pub fn invalidate_transactions(&mut self) {
        self.version += 1;
        self.recent_writes.clear();
    }
}
