//! Keys as FoundationDB tuples.

use foundationdb_tuple::{TuplePack, TupleUnpack};

use super::{Key, KeyRange};
use crate::{
    codec::arena,
    error::{Error, Result},
};

pub fn pack(tuple: impl TuplePack) -> Key {
    extend(&[], tuple)
}

pub fn unpack<'a, T: TupleUnpack<'a>>(key: &'a [u8]) -> Result<T> {
    foundationdb_tuple::unpack(key).map_err(|error| Error::Corrupt(format!("key: {error}")))
}

/// The range of keys that have `tuple` as a proper prefix.
pub fn prefix_range(tuple: impl TuplePack) -> KeyRange {
    KeyRange::from_prefix(&pack(tuple))
}

/// Unpacks the part of `key` after the prefix that `range` was built from.
pub fn unpack_suffix<'a, T: TupleUnpack<'a>>(range: &KeyRange, key: &'a [u8]) -> Result<T> {
    unpack(&key[range.end.len() - 1..])
}

/// `prefix`, followed by the elements of `tuple`.
pub fn extend(prefix: &[u8], tuple: impl TuplePack) -> Key {
    arena::build_bytes(|key| {
        key.extend_from_slice(prefix);
        tuple.pack_into_vec(key);
    })
}

/// The elements of `prefix`, followed by those of `suffix`.
pub fn join(prefix: impl TuplePack, suffix: impl TuplePack) -> Key {
    arena::build_bytes(|key| {
        prefix.pack_into_vec(key);
        suffix.pack_into_vec(key);
    })
}
