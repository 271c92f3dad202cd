//! The decoded records of a shard's busy runs, so that their transitions read no key.
//!
//! A cached record names its shard as `cache_owner`, and any other writer of the record also
//! writes an invalidation key for that shard. A transaction reads those keys before it uses the
//! cache, which covers the writes up to its read version, and adds a read conflict for each record
//! that it takes, which covers the later ones. No clock is involved.

use std::mem;

use bytes::Bytes;
use foldhash::HashMap;
use runlog_common::kv::{Key, KeyRange, StoreError, Transaction, tuple::unpack_suffix};
use runlog_kernel::state::{DecodedRecord, keys};

/// A record is evicted after between one and two times this many others have been stored.
const GENERATION_SIZE: usize = 512;
/// With this many invalidations pending, the whole cache is dropped.
const MAX_INVALIDATIONS: usize = 256;

#[derive(Default)]
pub struct RunCache {
    /// The id of the commit that the cache is up to date with.
    commit_id: Option<Bytes>,
    /// The current generation and the previous one, by the hash of the record's key.
    generations: [HashMap<u64, (Key, DecodedRecord)>; 2],
}

impl RunCache {
    pub fn contains(&self, key: &Key) -> bool {
        let hash = keys::hash_record_key(key);
        self.generations.iter().any(|generation| generation.contains_key(&hash))
    }

    pub fn take(&mut self, key: &Key) -> Option<DecodedRecord> {
        let (cached_key, record) = self.remove(keys::hash_record_key(key))?;
        (cached_key == key).then_some(record)
    }

    fn remove(&mut self, hash: u64) -> Option<(Key, DecodedRecord)> {
        self.generations.iter_mut().find_map(|generation| generation.remove(&hash))
    }

    fn clear(&mut self) {
        self.generations.iter_mut().for_each(HashMap::clear);
    }

    /// Drops everything unless the store has the shard's last known commit id. It does not after an
    /// unresolved commit, a restore from a backup, or the expiry of the id and its invalidations.
    pub fn check_commit_id(&mut self, stored_commit_id: Option<Bytes>) {
        if stored_commit_id != self.commit_id {
            self.clear();
        }
    }

    /// Drops the records that others have written. Returns the invalidation keys, which the
    /// transaction should clear.
    pub async fn validate(
        &mut self,
        transaction: &dyn Transaction,
        owner: &Key,
    ) -> Result<Vec<Key>, StoreError> {
        let range = KeyRange::from_prefix(owner);
        let rows = transaction.scan_without_conflict(&range, MAX_INVALIDATIONS).await?;
        for (key, _) in &rows {
            match unpack_suffix(&range, key) {
                Ok(hash) if rows.len() < MAX_INVALIDATIONS => drop(self.remove(hash)),
                _ => self.clear(),
            }
        }
        Ok(rows.into_iter().map(|(key, _)| key).collect())
    }

    /// Applies a commit. `records` are those that it wrote, with `None` for one not to cache.
    pub fn apply_commit(&mut self, commit_id: Bytes, records: Vec<(Key, Option<DecodedRecord>)>) {
        self.commit_id = Some(commit_id);
        for (key, record) in records {
            let hash = keys::hash_record_key(&key);
            self.remove(hash);
            let Some(record) = record else { continue };
            let [current, previous] = &mut self.generations;
            if current.len() >= GENERATION_SIZE {
                previous.clear();
                mem::swap(current, previous);
            }
            current.insert(hash, (key, record));
        }
    }
}
