//! A transition creates dozens of small keys and records. Allocating them from one chunk saves two
//! allocations each.

use std::cell::Cell;

use bytes::{Bytes, BytesMut};

/// Small, because one retained key keeps its whole chunk allocated.
const CHUNK_BYTES: usize = 4 << 10;
const MAX_ALLOCATION_BYTES: usize = CHUNK_BYTES / 4;

thread_local! {
    static SCRATCH_BUFFER: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
    static CHUNK: Cell<BytesMut> = Cell::default();
}

/// Returns the bytes that `write` appends to an empty buffer.
pub fn build_bytes(write: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut buffer = SCRATCH_BUFFER.take();
    buffer.reserve(CHUNK_BYTES);
    write(&mut buffer);
    if buffer.len() > CHUNK_BYTES {
        return buffer.into();
    }
    let bytes = if buffer.len() > MAX_ALLOCATION_BYTES {
        Bytes::copy_from_slice(&buffer)
    } else {
        copy_to_chunk(&buffer)
    };
    buffer.clear();
    SCRATCH_BUFFER.set(buffer);
    bytes
}

fn copy_to_chunk(bytes: &[u8]) -> Bytes {
    let mut chunk = CHUNK.take();
    if chunk.capacity() < bytes.len() {
        chunk = BytesMut::with_capacity(CHUNK_BYTES);
    }
    chunk.extend_from_slice(bytes);
    let slice = chunk.split().freeze();
    CHUNK.set(chunk);
    slice
}
