//! Wakes the tasks of this process that wait for a key to change.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;
use runlog_common::kv::{Key, Writes};
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct Watchers(Mutex<BTreeMap<Key, Arc<CancellationToken>>>);

/// A watch on one key. It fires for any write after its creation.
pub struct Watch<'a> {
    watchers: &'a Watchers,
    key: &'a Key,
    token: Option<Arc<CancellationToken>>,
}

impl Watchers {
    pub fn watch_key<'a>(&'a self, key: &'a Key) -> Watch<'a> {
        let token = self.0.lock().entry(key.clone()).or_default().clone();
        Watch { watchers: self, key, token: Some(token) }
    }

    /// Call after `writes` has committed.
    pub fn notify_watchers(&self, writes: &Writes) {
        let mut tokens_by_key = self.0.lock();
        for key in writes.keys.keys() {
            tokens_by_key.remove(key).inspect(|token| token.cancel());
        }
        for range in &writes.cleared_ranges {
            tokens_by_key
                .extract_if(range.to_bounds(), |_, _| true)
                .for_each(|(_, token)| token.cancel());
        }
    }
}

impl Watch<'_> {
    pub async fn wait_until_fired(&self) {
        if let Some(token) = &self.token {
            token.cancelled().await;
        }
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let mut tokens_by_key = self.watchers.0.lock();
        self.token = None;
        if tokens_by_key.get(self.key).is_some_and(|token| Arc::strong_count(token) == 1) {
            tokens_by_key.remove(self.key);
        }
    }
}
