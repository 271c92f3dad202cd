//! A run's entries: open calls, children, internal timers and algorithm state.
//!
//! The first few are inline in the run record, so that a typical transition accesses one key. The
//! rest have their own keys, so that a transition costs the same with 10,000 children as with ten.

use std::collections::BTreeMap;

use bytes::Bytes;
use runlog_common::kv::{Key, KeyRange, Row, entry_kind::EntryKind};
use serde::{Deserialize, Serialize};

use super::{TransactionBuffer, keys::RunKey};

const MAX_INLINE_ENTRIES: usize = 12;
const MAX_INLINE_VALUE_BYTES: usize = 512;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Entries {
    inline: BTreeMap<Key, Bytes>,
    /// The number of entries with their own keys. If it is 0, the store is not read.
    spilled_count: u64,
}

fn build_spilled_key(run: &RunKey, key: &[u8]) -> Key {
    [&run.entries_prefix()[..], key].concat().into()
}

impl Entries {
    pub fn get(&self, buffer: &mut TransactionBuffer, run: &RunKey, key: &Key) -> Option<Bytes> {
        self.inline.get(key).cloned().or_else(|| self.get_spilled(buffer, run, key))
    }

    pub fn has_inline(&self, kind: EntryKind) -> bool {
        let prefix = kind.to_prefix();
        self.inline.keys().any(|key| key.starts_with(&prefix))
    }

    fn get_spilled(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        key: &Key,
    ) -> Option<Bytes> {
        (self.spilled_count > 0).then(|| buffer.get(&build_spilled_key(run, key))).flatten()
    }

    pub fn put(&mut self, buffer: &mut TransactionBuffer, run: &RunKey, key: Key, value: Bytes) {
        let is_small = value.len() <= MAX_INLINE_VALUE_BYTES;
        if is_small && let Some(existing_value) = self.inline.get_mut(&key) {
            *existing_value = value;
            return;
        }
        self.remove(buffer, run, &key);
        if is_small && self.inline.len() < MAX_INLINE_ENTRIES {
            self.inline.insert(key, value);
        } else {
            self.spilled_count += 1;
            buffer.set(build_spilled_key(run, &key), value);
        }
    }

    pub fn remove(
        &mut self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        key: &Key,
    ) -> Option<Bytes> {
        self.inline.remove(key).or_else(|| {
            let value = self.get_spilled(buffer, run, key)?;
            self.spilled_count -= 1;
            buffer.clear(build_spilled_key(run, key));
            Some(value)
        })
    }

    /// The first `limit` entries of `range`.
    pub fn scan(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        range: &KeyRange,
        limit: usize,
    ) -> Vec<Row> {
        let inline_entries = self.inline.range(range.to_bounds());
        let mut rows: Vec<Row> =
            inline_entries.map(|(key, value)| (key.clone(), value.clone())).collect();
        if self.spilled_count > 0 {
            let (begin, end) =
                (build_spilled_key(run, &range.begin), build_spilled_key(run, &range.end));
            let prefix_length = run.entries_prefix().len();
            let spilled_rows = buffer.scan(&KeyRange { begin, end }, limit);
            rows.extend(
                spilled_rows.into_iter().map(|(key, value)| (key.slice(prefix_length..), value)),
            );
            rows.sort_unstable();
        }
        rows.truncate(limit);
        rows
    }
}
