//! The counters that servers watch instead of a run's or a subscription's own keys. Their number is
//! fixed, so watchers that share a counter get spurious notifications.

use runlog_common::kv::Key;

use super::{GroupKey, NOTIFICATION, RunKey, hash_record_key, pack};

/// The number of counters of each kind. Large enough that none is hot, and that few watchers share
/// one.
const BUCKET_COUNT: u64 = 16_384;

/// What a server waits for.
#[derive(Clone, Copy)]
pub enum RunChange {
    Transition,
    End,
}

impl RunKey {
    /// Incremented at each `change` of the run, if its record has the corresponding flag.
    pub fn notification_key(&self, change: RunChange) -> Key {
        let kind = match change {
            RunChange::Transition => 2,
            RunChange::End => 3,
        };
        pack((NOTIFICATION, kind, hash_record_key(&self.record_key()) % BUCKET_COUNT))
    }
}

impl GroupKey {
    /// Incremented for each entry that is added to the subscription's feed.
    pub fn feed_notification_key(&self) -> Key {
        pack((NOTIFICATION, 4, self.id % BUCKET_COUNT))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn notification_key_count_is_bounded() {
        let mut keys = HashSet::new();
        for id in 0..8 * BUCKET_COUNT {
            let run = RunKey::new(format!("tenant{}", id % 100), format!("run{id}"));
            keys.extend(
                [RunChange::Transition, RunChange::End].map(|change| run.notification_key(change)),
            );
            keys.insert(GroupKey { tenant: run.tenant, id }.feed_notification_key());
        }
        assert!((49_000..=49_152).contains(&keys.len()), "{} keys", keys.len());
    }
}
