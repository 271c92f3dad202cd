//! A shard's transaction before its commit, which reads from the store and from the run cache.

use futures::future::try_join;
use runlog_common::kv::{Key, StoreError, Transaction};
use runlog_kernel::state::TransactionBuffer;
use tokio::time::Instant;

use super::run_cache::RunCache;
use crate::db::fetch_misses;

pub struct OpenTransaction {
    pub transaction: Box<dyn Transaction>,
    pub buffer: TransactionBuffer,
    /// When the store was last asked for its latest version.
    pub started_at: Instant,
    /// The keys that validated the run cache for this transaction, once it has been validated.
    pub invalidation_keys: Option<Vec<Key>>,
    commit_id_key: Key,
    is_commit_id_checked: bool,
}

impl OpenTransaction {
    pub fn begin_chain(transaction: Box<dyn Transaction>, commit_id_key: Key) -> Self {
        let transaction = Self::continue_chain(transaction, commit_id_key, Instant::now());
        Self { is_commit_id_checked: false, ..transaction }
    }

    /// `transaction` reads at the version of the shard's last commit.
    pub fn continue_chain(
        transaction: Box<dyn Transaction>,
        commit_id_key: Key,
        started_at: Instant,
    ) -> Self {
        Self {
            transaction,
            buffer: TransactionBuffer::with_cache_owner(commit_id_key.clone()),
            started_at,
            invalidation_keys: None,
            commit_id_key,
            is_commit_id_checked: true,
        }
    }

    /// Fetches the buffer's misses and those of `keys` that are not in `cache`. Returns the others,
    /// and validates `cache` if there are any.
    pub async fn fetch_uncached_keys(
        &mut self,
        cache: &mut RunCache,
        keys: Vec<Key>,
    ) -> Result<Vec<Key>, StoreError> {
        let Self { transaction, buffer, invalidation_keys, commit_id_key, .. } = self;
        let mut cached_keys = Vec::new();
        for key in keys {
            if cache.contains(&key) { cached_keys.push(key) } else { buffer.prefetch(key) }
        }
        if !self.is_commit_id_checked {
            buffer.prefetch(commit_id_key.clone());
        }
        let validate_cache = async {
            if !cached_keys.is_empty() && invalidation_keys.is_none() {
                *invalidation_keys = Some(cache.validate(&**transaction, commit_id_key).await?);
            }
            Ok(())
        };
        try_join(fetch_misses(&**transaction, buffer), validate_cache).await?;
        if !std::mem::replace(&mut self.is_commit_id_checked, true) {
            cache.check_commit_id(buffer.get(commit_id_key));
        }
        Ok(cached_keys)
    }

    /// Loads `keys` into the buffer. A cached record that proves invalid remains a miss.
    pub async fn load_keys(
        &mut self,
        cache: &mut RunCache,
        keys: Vec<Key>,
    ) -> Result<(), StoreError> {
        for key in self.fetch_uncached_keys(cache, keys).await? {
            match cache.take(&key) {
                Some(record) if !self.buffer.has_fetched(&key) => {
                    self.transaction.add_read_conflict(&key);
                    self.buffer.insert_cached_record(key, record);
                }
                _ => self.buffer.prefetch(key),
            }
        }
        Ok(())
    }
}
