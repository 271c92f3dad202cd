//! A transaction's write set.

use std::collections::{BTreeMap, btree_map::Entry};

use bytes::Bytes;

use super::{Key, KeyRange, StoreError};

/// FoundationDB's limits, minus capacity for a prefix. Every store enforces them, so that all
/// behave the same.
pub const MAX_KEY_BYTES: usize = 9_000;
pub const MAX_VALUE_BYTES: usize = 100_000;
pub const MAX_TRANSACTION_BYTES: usize = 9_000_000;
/// A versionstamp: ten bytes that increase with each commit, and four that order the writes within
/// it.
pub const VERSIONSTAMP_BYTES: usize = 14;

#[derive(Clone, Debug)]
pub enum Write {
    Set(Bytes),
    Clear,
    /// Adds to a little-endian 64-bit counter. It reads nothing, so it never conflicts.
    Add(i64),
}

/// The cleared ranges apply first, then the rest.
#[derive(Clone, Debug, Default)]
pub struct Writes {
    pub cleared_ranges: Vec<KeyRange>,
    pub keys: BTreeMap<Key, Write>,
    /// Each value is stored under its prefix followed by a versionstamp, which sorts in commit
    /// order.
    pub versionstamped: Vec<(Key, Bytes)>,
}

/// Decodes a counter that [`Write::Add`] maintains.
pub fn decode_counter(value: Option<&[u8]>) -> i64 {
    value.and_then(|bytes| bytes.try_into().ok()).map_or(0, i64::from_le_bytes)
}

fn add_to_counter(value: Option<&[u8]>, amount: i64) -> Bytes {
    Bytes::copy_from_slice(&decode_counter(value).wrapping_add(amount).to_le_bytes())
}

impl Writes {
    pub fn add_write(&mut self, key: Key, write: Write) {
        match self.keys.entry(key) {
            Entry::Vacant(vacant_entry) => drop(vacant_entry.insert(write)),
            Entry::Occupied(mut existing_entry) => {
                *existing_entry.get_mut() = match (existing_entry.get(), write) {
                    (Write::Add(previous_amount), Write::Add(amount)) => {
                        Write::Add(previous_amount.wrapping_add(amount))
                    }
                    (Write::Set(value), Write::Add(amount)) => {
                        Write::Set(add_to_counter(Some(value), amount))
                    }
                    (Write::Clear, Write::Add(amount)) => Write::Set(add_to_counter(None, amount)),
                    (_, write) => write,
                }
            }
        }
    }

    pub fn clear_range(&mut self, range: KeyRange) {
        self.keys.extract_if(range.to_bounds(), |_, _| true).for_each(drop);
        self.versionstamped.retain(|(prefix, _)| !range.contains(prefix));
        self.cleared_ranges.push(range);
    }

    /// Applies `later_writes` on top of these writes.
    pub fn merge_from(&mut self, later_writes: Self) {
        later_writes.cleared_ranges.into_iter().for_each(|range| self.clear_range(range));
        later_writes.keys.into_iter().for_each(|(key, write)| self.add_write(key, write));
        self.versionstamped.extend(later_writes.versionstamped);
    }

    pub fn is_empty(&self) -> bool {
        self.cleared_ranges.is_empty() && self.keys.is_empty() && self.versionstamped.is_empty()
    }

    pub fn is_cleared(&self, key: &[u8]) -> bool {
        self.cleared_ranges.iter().any(|range| range.contains(key))
    }

    /// The value of `key` after these writes, if they determine it. An addition alone does not.
    pub fn get_written_value(&self, key: &Key) -> Option<Option<Bytes>> {
        match self.keys.get(key) {
            Some(Write::Set(value)) => Some(Some(value.clone())),
            Some(Write::Clear) => Some(None),
            Some(Write::Add(_)) | None => self.is_cleared(key).then_some(None),
        }
    }

    /// Whether these writes may change any key in `range`.
    pub fn overlaps_range(&self, range: &KeyRange) -> bool {
        let overlaps = |other: &KeyRange| other.begin < range.end && range.begin < other.end;
        self.keys.range(range.to_bounds()).next().is_some()
            || self.cleared_ranges.iter().any(overlaps)
            || self
                .versionstamped
                .iter()
                .any(|(prefix, _)| overlaps(&KeyRange::from_prefix(prefix)))
    }

    /// The size as FoundationDB counts it, where a key is also both ends of a conflict range.
    pub fn check_size(&self) -> Result<usize, StoreError> {
        let check_limit = |kind, size, limit| match size > limit {
            true => Err(StoreError::TooLarge { kind, size, limit }),
            false => Ok(size),
        };
        let key_sizes = self.keys.iter().map(|(key, write)| match write {
            Write::Set(value) => (key.len(), value.len()),
            Write::Clear | Write::Add(_) => (key.len(), 8),
        });
        let versionstamped_sizes = self
            .versionstamped
            .iter()
            .map(|(key, value)| (key.len() + VERSIONSTAMP_BYTES, value.len()));
        let range_sizes =
            self.cleared_ranges.iter().map(|range| (range.begin.len(), range.end.len()));
        let mut total_bytes = 0;
        for (key, value) in key_sizes.chain(versionstamped_sizes).chain(range_sizes) {
            total_bytes += 3 * check_limit("key", key, MAX_KEY_BYTES)?
                + check_limit("value", value, MAX_VALUE_BYTES)?;
        }
        check_limit("transaction", total_bytes, MAX_TRANSACTION_BYTES)
    }

    /// Converts counter additions and versionstamps to plain values, for a store that supports
    /// neither.
    pub fn resolve_atomic_ops<V: std::ops::Deref<Target = [u8]>, E>(
        &mut self,
        version: u64,
        mut read_value: impl FnMut(&Key) -> Result<Option<V>, E>,
    ) -> Result<(), E> {
        for (key, write) in &mut self.keys {
            if let Write::Add(amount) = *write {
                let is_cleared = self.cleared_ranges.iter().any(|range| range.contains(key));
                let previous_value = if is_cleared { None } else { read_value(key)? };
                *write = Write::Set(add_to_counter(previous_value.as_deref(), amount));
            }
        }
        for (index, (prefix, value)) in (0u32..).zip(self.versionstamped.drain(..)) {
            let key = [&prefix[..], &version.to_be_bytes(), &[0, 0], &index.to_be_bytes()].concat();
            self.keys.insert(key.into(), Write::Set(value));
        }
        Ok(())
    }
}
