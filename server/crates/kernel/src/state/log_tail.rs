//! The latest batches of a busy run's log, which are stored in its record. The record is written
//! by every transition anyway, so most transitions write no other key.

use bytes::Bytes;
use runlog_common::{
    codec::{decode, encode},
    error::Result,
};
use serde::{Deserialize, Serialize};

use super::{TransactionBuffer, keys::RunKey};

/// A tail is moved to the log once its batches exceed this size, before compression. A longer one
/// would save few keys, and each transition would rewrite more bytes.
const MAX_TAIL_BYTES: usize = 6 << 10;
/// Starts a log value that has several batches. A single batch starts with its size instead.
const CHECKPOINT_PREFIX: &[u8] = &[0xff; 4];

/// Consecutive events, encoded and compressed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CompressedBatch {
    pub last_seq: u64,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct LogTail {
    first_seq: u64,
    uncompressed_bytes: usize,
    batches: Vec<CompressedBatch>,
}

impl LogTail {
    /// Whether `seq` and all later events of the run are in the tail.
    pub fn covers(&self, seq: u64) -> bool {
        !self.batches.is_empty() && self.first_seq <= seq
    }

    pub fn into_batches(self, seq: u64) -> impl Iterator<Item = Bytes> {
        select_batches(self.batches, seq)
    }

    pub fn push(&mut self, first_seq: u64, uncompressed_bytes: usize, batch: CompressedBatch) {
        if self.batches.is_empty() {
            self.first_seq = first_seq;
        }
        self.uncompressed_bytes += uncompressed_bytes;
        self.batches.push(batch);
    }

    pub fn is_full(&self) -> bool {
        self.uncompressed_bytes > MAX_TAIL_BYTES
    }

    /// Moves the batches to one value of the log. The caller must then store the run's record.
    pub fn checkpoint(&mut self, buffer: &mut TransactionBuffer, run: &RunKey) {
        let (last_seq, value) = match &self.batches[..] {
            [] => return,
            [batch] => (batch.last_seq, batch.bytes.clone()),
            [.., last_batch] => {
                (last_batch.last_seq, [CHECKPOINT_PREFIX, &encode(&self.batches)].concat().into())
            }
        };
        buffer.set(run.log_batch_key(last_seq), value);
        self.batches.clear();
        (self.first_seq, self.uncompressed_bytes) = (0, 0);
    }
}

/// Returns the batches of a log value that have `seq` or later events.
pub fn split_log_value(value: Bytes, seq: u64) -> Result<impl Iterator<Item = Bytes>> {
    let batches = match value.strip_prefix(CHECKPOINT_PREFIX) {
        Some(encoded_batches) => decode(encoded_batches)?,
        None => vec![CompressedBatch { last_seq: u64::MAX, bytes: value }],
    };
    Ok(select_batches(batches, seq))
}

fn select_batches(batches: Vec<CompressedBatch>, seq: u64) -> impl Iterator<Item = Bytes> {
    batches.into_iter().filter(move |batch| batch.last_seq >= seq).map(|batch| batch.bytes)
}
