//! The keys of one group.

use std::sync::Arc;

use runlog_common::kv::{Key, KeyRange};
use serde::{Deserialize, Serialize};

use super::{GROUP, pack, prefix_range};

/// Identifies a group or a subscription. A new group that reuses a name has a new id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GroupKey {
    pub tenant: Arc<str>,
    pub id: u64,
}

impl GroupKey {
    fn build_key(&self, subspace: u16) -> Key {
        pack((GROUP, &*self.tenant, self.id, subspace))
    }

    pub fn key_range(&self) -> KeyRange {
        prefix_range((GROUP, &*self.tenant, self.id))
    }

    /// Prefix, followed by run id: the runs that have events for the group.
    pub fn runs_prefix(&self) -> Key {
        self.build_key(0)
    }

    /// Prefix, followed by run id: the parked deliveries.
    pub fn parked_prefix(&self) -> Key {
        self.build_key(1)
    }

    pub fn backlog_count_key(&self) -> Key {
        self.build_key(2)
    }

    pub fn parked_count_key(&self) -> Key {
        self.build_key(3)
    }

    /// Prefix of a subscription's events, in commit order.
    pub fn feed_prefix(&self) -> Key {
        self.build_key(4)
    }

    /// Sorts after every entry of the feed.
    pub fn feed_end_key(&self) -> Key {
        self.build_key(5)
    }

    pub fn subscription_key(&self) -> Key {
        self.build_key(6)
    }
}
