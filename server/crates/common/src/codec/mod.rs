//! Encodes records as MessagePack arrays.

pub(crate) mod arena;
mod tolerant;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use crate::error::{Error, Result};

pub fn encode<T: Serialize + ?Sized>(record: &T) -> Bytes {
    arena::build_bytes(|bytes| {
        rmp_serde::encode::write(bytes, record).expect("records are plain data")
    })
}

/// Splits `items` into slices that each end with the item that makes their size reach `limit`.
pub fn split_by_bytes<T>(
    items: &[T],
    limit: usize,
    count_bytes: impl Fn(&T) -> usize,
) -> impl Iterator<Item = &[T]> {
    let mut total_bytes = 0;
    items.split_inclusive(move |item| {
        total_bytes += count_bytes(item);
        let is_full = total_bytes >= limit;
        total_bytes *= usize::from(!is_full);
        is_full
    })
}

/// Ignores fields that a later version has appended.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    decode_exact(bytes)
        .or_else(|error| tolerant::decode_ignoring_extra_fields(bytes).or(Err(error)))
}

/// As [`decode`], for a record that is part of a key, and so must encode to the same bytes again.
pub fn decode_exact<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    rmp_serde::from_slice(bytes)
        .map_err(|error| Error::Corrupt(format!("{}: {error}", std::any::type_name::<T>())))
}

/// Returns the bytes after the first value of `bytes`, which [`decode`] ignores.
pub fn skip_value(mut bytes: &[u8]) -> Result<&[u8]> {
    rmp_serde::from_read::<_, serde::de::IgnoredAny>(&mut bytes)
        .map_err(|error| Error::Corrupt(format!("a stored value: {error}")))?;
    Ok(bytes)
}
