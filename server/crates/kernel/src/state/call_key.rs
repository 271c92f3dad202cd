//! The identity of a call, which both its record and the index keys contain.

use runlog_common::kv::{Key, entry_kind::EntryKind, tuple::pack};
use serde::{Deserialize, Serialize};

/// Identifies a call within its run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CallKey {
    /// The request at this seq.
    Request(u64),
    /// The next event for the group with this id. One at a time keeps them in order.
    Delivery(u64),
}

impl CallKey {
    pub fn to_tuple(self) -> (u16, u64) {
        match self {
            Self::Request(seq) => (EntryKind::Request as u16, seq),
            Self::Delivery(group) => (EntryKind::Delivery as u16, group),
        }
    }

    pub fn to_entry_key(self) -> Key {
        pack(self.to_tuple())
    }
}
