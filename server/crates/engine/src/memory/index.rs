//! The keys of one user's memories: the records, a count for each word, and an inverted index.

use runlog_common::{
    error::Result,
    kv::{Key, KeyRange},
};
use runlog_kernel::state::{TransactionBuffer, keys};

use super::record::MemoryRecord;

const COUNT_TAG: u16 = 0;
const RECORD_TAG: u16 = 1;
const WORD_COUNT_TAG: u16 = 2;
const POSTING_TAG: u16 = 3;

/// The key range of all memories of `tenant`, or of its `user`. Clearing it deletes them.
pub fn build_key_range(tenant: &str, user: Option<&str>) -> KeyRange {
    let prefix =
        user.map_or_else(|| keys::memory_prefix(tenant), |user| Scope::new(tenant, user).0);
    KeyRange::from_prefix(&prefix)
}

/// The key prefix of a user's memories. A tenant's runs without a user share a separate prefix.
pub struct Scope(Key);

/// An inverted index entry: the memory `id` contains a word.
pub struct Posting {
    pub id: String,
    pub weight: f32,
}

impl Scope {
    pub fn new(tenant: &str, user: &str) -> Self {
        Self(keys::extend(&keys::memory_prefix(tenant), user))
    }

    pub fn read_record(
        &self,
        buffer: &mut TransactionBuffer,
        id: &str,
    ) -> Result<Option<MemoryRecord>> {
        buffer.read(&keys::extend(&self.0, (RECORD_TAG, id)))
    }

    pub fn build_record_range(&self) -> KeyRange {
        KeyRange::from_prefix(&keys::extend(&self.0, RECORD_TAG))
    }

    fn build_count_key(&self, word: Option<&str>) -> Key {
        match word {
            Some(word) => keys::extend(&self.0, (WORD_COUNT_TAG, word)),
            None => keys::extend(&self.0, COUNT_TAG),
        }
    }

    /// The number of memories that contain `word`, or of all memories if it is `None`.
    pub fn read_count(&self, buffer: &mut TransactionBuffer, word: Option<&str>) -> Result<u64> {
        Ok(buffer.read(&self.build_count_key(word))?.unwrap_or_default())
    }

    /// The key range of the postings for `word`, by descending weight and then newest first.
    pub fn build_posting_range(&self, word: &str) -> KeyRange {
        KeyRange::from_prefix(&keys::extend(&self.0, (POSTING_TAG, word)))
    }

    fn build_posting_key(&self, word: &str, weight: f32, record: &MemoryRecord) -> Key {
        keys::extend(&self.0, (POSTING_TAG, word, -weight, -record.created_at, &record.id))
    }

    /// Parses a `key` in the range `postings`.
    pub fn parse_posting(postings: &KeyRange, key: &Key) -> Result<Posting> {
        let (weight, _, id): (f32, i64, String) = keys::unpack_suffix(postings, key)?;
        Ok(Posting { id, weight: -weight })
    }

    /// Replaces the memory `id` with `new_record`, or deletes it if that is `None`. Returns the
    /// previous record.
    pub fn replace_record(
        &self,
        buffer: &mut TransactionBuffer,
        id: &str,
        new_record: Option<&MemoryRecord>,
    ) -> Result<Option<MemoryRecord>> {
        let (old_record, key) =
            (self.read_record(buffer, id)?, keys::extend(&self.0, (RECORD_TAG, id)));
        if let Some(old_record) = &old_record {
            buffer.clear(key.clone());
            self.update_count(buffer, None, -1)?;
            for (word, weight) in old_record.compute_weights() {
                buffer.clear(self.build_posting_key(&word, weight, old_record));
                self.update_count(buffer, Some(&word), -1)?;
            }
        }
        if let Some(new_record) = new_record {
            buffer.write(key, new_record);
            self.update_count(buffer, None, 1)?;
            for (word, weight) in new_record.compute_weights() {
                buffer.set(self.build_posting_key(&word, weight, new_record), Default::default());
                self.update_count(buffer, Some(&word), 1)?;
            }
        }
        Ok(old_record)
    }

    /// Not an atomic add, which would leave a deleted memory's words in keys with a count of zero.
    fn update_count(
        &self,
        buffer: &mut TransactionBuffer,
        word: Option<&str>,
        delta: i64,
    ) -> Result<()> {
        match self.read_count(buffer, word)?.saturating_add_signed(delta) {
            0 => buffer.clear(self.build_count_key(word)),
            count => buffer.write(self.build_count_key(word), &count),
        }
        Ok(())
    }
}
