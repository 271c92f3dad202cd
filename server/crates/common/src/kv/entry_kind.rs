//! The key prefixes of a run's entries.

use foundationdb_tuple::TuplePack;

use super::{Key, KeyRange, tuple};

/// The first element of an entry's key.
#[derive(Clone, Copy, Debug)]
pub enum EntryKind {
    /// By seq: an open call.
    Request = 0,
    /// By id: an open child.
    Child = 1,
    /// By seq: a timer that has not fired.
    Timer = 2,
    /// By name: a tool with a call whose outcome is unknown, as formats 1 to 3 stored that.
    UnknownOutcome = 3,
    Algorithm = 4,
    /// By group: the event that it is handling.
    Delivery = 5,
    /// By due time: an internal timer.
    InternalTimer = 6,
    /// By worker id: the number of its leases in this run.
    Worker = 7,
    /// By order group and seq: an open call that others must not overlap.
    OrderGroup = 8,
}

impl EntryKind {
    pub fn build_key(self, rest: impl TuplePack) -> Key {
        tuple::join(self as u16, rest)
    }

    pub fn to_prefix(self) -> Key {
        tuple::pack(self as u16)
    }

    pub fn to_key_range(self) -> KeyRange {
        tuple::prefix_range(self as u16)
    }
}
