//! A cache of key ranges that are known to be empty.
//!
//! A queue in an LSM tree accumulates tombstones at its front, which every scan from the start
//! would otherwise iterate over again.

use std::collections::VecDeque;

use runlog_common::kv::{Key, KeyRange, Write, Writes};

/// Every commit checks every cached range.
const MAX_EMPTY_RANGES: usize = 32;

#[derive(Default)]
pub struct EmptyRangeCache(VecDeque<EmptyRange>);

struct EmptyRange {
    range: KeyRange,
    /// The range is empty at this and every later version.
    since_version: u64,
}

impl EmptyRangeCache {
    /// The key that a scan from `begin` at `version` can skip to.
    pub fn find_skip_key(&self, begin: &Key, version: u64) -> Option<Key> {
        let matching_ranges = self
            .0
            .iter()
            .filter(|entry| entry.since_version <= version && entry.range.contains(begin));
        matching_ranges.map(|entry| entry.range.end.clone()).max()
    }

    pub fn insert_range(&mut self, range: KeyRange, since_version: u64) {
        self.0.retain(|entry| entry.range.begin != range.begin);
        self.0.truncate(MAX_EMPTY_RANGES - 1);
        self.0.push_front(EmptyRange { range, since_version });
    }

    /// Truncates each range at the first key that `writes` inserts into it.
    pub fn apply_writes(&mut self, writes: &Writes) {
        for entry in &mut self.0 {
            let mut overlapping_writes = writes.keys.range(entry.range.to_bounds());
            if let Some((key, _)) =
                overlapping_writes.find(|(_, write)| !matches!(write, Write::Clear))
            {
                entry.range.end = key.clone();
            }
        }
    }
}
