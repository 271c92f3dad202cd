//! Text too large for one value: a record at a key, and chunks under it.

use std::sync::Arc;

use bytes::Bytes;
use runlog_common::{
    error::{Error, Result},
    kv::{Key, KeyRange},
};
use serde::{Deserialize, Serialize};

use super::{TransactionBuffer, keys};

pub const CHUNK_BYTES: usize = 90_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blob {
    pub byte_count: usize,
    pub state: BlobState,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BlobState {
    /// It is being written over several transactions, and has this many bytes so far.
    Partial(usize),
    /// Complete, but deleted by a scheduled job unless it becomes referenced.
    Staged,
    Referenced,
}

/// Writes `chunks`, which begin `offset` bytes into the blob.
pub fn write_chunks(buffer: &mut TransactionBuffer, key: &Key, offset: usize, chunks: &Bytes) {
    for (chunk_index, chunk) in (offset / CHUNK_BYTES..).zip(chunks.chunks(CHUNK_BYTES)) {
        buffer.set(keys::extend(key, chunk_index), chunks.slice_ref(chunk));
    }
}

/// Returns `text` as bytes, without a copy.
pub fn share_bytes(text: Arc<str>) -> Bytes {
    Bytes::from_owner(Arc::<[u8]>::from(text))
}

/// Writes a blob that fits in this transaction.
pub fn write(buffer: &mut TransactionBuffer, key: Key, text: &str) {
    write_shared(buffer, key, text.into());
}

/// As [`write`], without a copy of `text`.
pub fn write_shared(buffer: &mut TransactionBuffer, key: Key, text: Arc<str>) {
    let byte_count = text.len();
    write_chunks(buffer, &key, 0, &share_bytes(text));
    buffer.write(key, &Blob { byte_count, state: BlobState::Referenced });
}

pub fn read(buffer: &mut TransactionBuffer, key: &Key, byte_count: usize) -> Result<String> {
    let chunks = buffer.scan(&KeyRange::from_prefix(key), byte_count.div_ceil(CHUNK_BYTES));
    let content = chunks.iter().map(|(_, chunk)| &**chunk).collect::<Vec<_>>().concat();
    if content.len() != byte_count {
        return Err(Error::Corrupt(format!(
            "a blob has {} of its {byte_count} bytes",
            content.len()
        )));
    }
    String::from_utf8(content).map_err(|error| Error::Corrupt(format!("a blob: {error}")))
}

/// Reads a whole blob whose size is not known, if there is one.
pub fn find(buffer: &mut TransactionBuffer, key: &Key) -> Result<Option<String>> {
    let blob =
        buffer.read::<Blob>(key)?.filter(|blob| !matches!(blob.state, BlobState::Partial(_)));
    blob.map(|blob| read(buffer, key, blob.byte_count)).transpose()
}

pub fn remove(buffer: &mut TransactionBuffer, key: Key) {
    buffer.clear_range(KeyRange::from_prefix(&key));
    buffer.clear(key);
}
