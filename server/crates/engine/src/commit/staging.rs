//! Stages payloads that are too large for one transaction. They are written before the transition that
//! references them, and deleted if none does.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures::{Stream, TryStreamExt};
use runlog_common::{
    codec::split_by_bytes,
    error::{Error, ErrorReason, Result, try_collect_all},
    kv::Key,
    names,
};
use runlog_kernel::state::{
    TransactionBuffer,
    blob::{self, Blob, BlobState, CHUNK_BYTES},
    index::ScheduledJob,
    keys::{self, RunKey},
};
use runlog_proto::{limits::MAX_PAYLOAD_BYTES, v1};
use runlog_sdk::payload_memory::{Reservation, Stage};
use tokio::time::{Instant, timeout_at};

use crate::{Caller, Engine, db::run_cpu_bound};

const MAX_TRANSACTION_BYTES: usize = 10 * CHUNK_BYTES;
/// An upload holds memory, so after an initial `UPLOAD_TIMEOUT` it must arrive at least at this
/// rate.
const MIN_UPLOAD_BYTES_PER_MS: usize = 100;
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(30);
/// A payload reserves its size once for each copy of it that exists at the same time.
const UPLOAD_COPY_COUNT: usize = 2;
const COMMIT_COPY_COUNT: usize = 4;
const SWEEP_AFTER_MS: u64 = 3_600_000;

/// A part of a blob, and its offset.
struct BlobPart<'a> {
    key: &'a Key,
    blob_byte_count: usize,
    offset: usize,
    bytes: Bytes,
}

impl Engine {
    pub(crate) async fn stage_blobs(&self, blobs: &[(Key, Arc<str>)]) -> Result<()> {
        let due_at = self.now() + SWEEP_AFTER_MS;
        let mut blob_parts = Vec::new();
        for (key, text) in blobs {
            let blob_bytes = blob::share_bytes(text.clone());
            let chunks = blob_bytes.chunks(MAX_TRANSACTION_BYTES).enumerate();
            blob_parts.extend(chunks.map(|(index, chunk)| BlobPart {
                key,
                blob_byte_count: text.len(),
                offset: index * MAX_TRANSACTION_BYTES,
                bytes: blob_bytes.slice_ref(chunk),
            }));
        }
        let estimate_bytes = |part: &BlobPart| part.bytes.len() + 4 * part.key.len();
        for blob_parts in
            split_by_bytes(&blob_parts, MAX_TRANSACTION_BYTES, estimate_bytes).collect::<Vec<_>>()
        {
            let stage_parts = |buffer: &mut TransactionBuffer| {
                try_collect_all(blob_parts.iter().map(|part| self.stage_part(buffer, part, due_at)))
            };
            self.db.run_transaction::<()>(stage_parts).await?;
        }
        self.scheduler.schedule_poll(due_at);
        Ok(())
    }

    fn stage_part(
        &self,
        buffer: &mut TransactionBuffer,
        part: &BlobPart,
        due_at: u64,
    ) -> Result<()> {
        let stored_blob = buffer.read::<Blob>(part.key)?;
        // The step that references the blob will find the tombstone too.
        if part.key.starts_with(&keys::runs_prefix())
            && buffer.get(&RunKey::from_store_key(part.key)?.erasure_key()).is_some()
        {
            return Ok(());
        }
        let written_bytes = match stored_blob.map(|blob| blob.state) {
            Some(BlobState::Staged | BlobState::Referenced) => return Ok(()),
            Some(BlobState::Partial(written_bytes)) => written_bytes,
            None => 0,
        };
        if written_bytes < part.offset {
            return Err(Error::Unavailable(
                "a large payload was garbage-collected while it was being stored".into(),
            ));
        }
        if stored_blob.is_none() {
            self.schedule_job(buffer, due_at, &ScheduledJob::DeleteStagedBlob(part.key.clone()));
        }
        blob::write_chunks(buffer, part.key, part.offset, &part.bytes);
        let written_bytes = written_bytes.max(part.offset + part.bytes.len());
        let state = if written_bytes == part.blob_byte_count {
            BlobState::Staged
        } else {
            BlobState::Partial(written_bytes)
        };
        buffer.write(part.key.clone(), &Blob { byte_count: part.blob_byte_count, state });
        Ok(())
    }

    pub async fn write_payload(
        &self,
        caller: &Caller,
        mut chunks: impl Stream<Item = Result<v1::WritePayloadRequest>> + Unpin,
    ) -> Result<v1::WritePayloadResponse> {
        let mut bytes = Vec::new();
        let (mut size, mut reservation) = (0, Reservation::new(Stage::Upload));
        let started_at = Instant::now();
        loop {
            let extra_time = Duration::from_millis((size / MIN_UPLOAD_BYTES_PER_MS) as u64);
            let next_request =
                timeout_at(started_at + UPLOAD_TIMEOUT + extra_time, chunks.try_next()).await;
            let next_request =
                next_request.map_err(|_| Error::Unavailable("the upload is too slow".into()))?;
            let Some(v1::WritePayloadRequest { chunk }) = next_request? else { break };
            size += chunk.len();
            if size > MAX_PAYLOAD_BYTES {
                let message =
                    format!("{size} bytes or more is over the limit of {MAX_PAYLOAD_BYTES}");
                return Err(Error::invalid("payload", message));
            }
            // Waiting here would stall the other streams of the connection.
            if !reservation.try_grow(UPLOAD_COPY_COUNT * chunk.len()) {
                return Err(Error::Overloaded);
            }
            bytes.extend(chunk);
        }
        if size == 0 {
            return Err(Error::invalid("payload", "it is empty"));
        }
        let text = run_cpu_bound(size, || {
            String::from_utf8(bytes).map(|text| Arc::from(self.redact_upload(text)))
        });
        let text = text.map_err(|error| Error::invalid("payload", error))?;
        let payload_id = self.generate_id();
        self.stage_blobs(&[(keys::upload_key(&caller.tenant, &payload_id), text)]).await?;
        Ok(v1::WritePayloadResponse { payload_id })
    }

    /// Reserves memory for reading the uploads in `payload_ids`, waiting if necessary. Hold the
    /// reservation until the commit.
    pub(crate) async fn reserve_uploads(
        &self,
        tenant: &str,
        payload_ids: &[String],
    ) -> Result<Reservation> {
        let mut reservation = Reservation::new(Stage::Commit);
        let valid_ids = payload_ids
            .iter()
            .filter(|id| !id.is_empty() && names::check_name("payload_id", id).is_ok());
        let keys = Vec::from_iter(valid_ids.map(|id| keys::upload_key(tenant, id)));
        if !keys.is_empty() {
            let read_blobs = |buffer: &mut TransactionBuffer| {
                try_collect_all(keys.iter().map(|key| buffer.read::<Blob>(key)))
            };
            let blobs: Vec<_> = self.db.run_transaction(read_blobs).await?;
            let byte_count: usize = blobs.iter().flatten().map(|blob| blob.byte_count).sum();
            reservation.grow(COMMIT_COPY_COUNT * byte_count).await;
        }
        Ok(reservation)
    }

    /// Returns `inline_text`, or the upload with `payload_id` if that is set.
    pub(crate) async fn resolve_payload(
        &self,
        tenant: &str,
        inline_text: String,
        payload_id: &str,
    ) -> Result<String> {
        if payload_id.is_empty() {
            return Ok(inline_text);
        }
        names::check_name("payload_id", payload_id)?;
        if !inline_text.is_empty() {
            return Err(Error::invalid("payload_id", "give either it or the JSON itself"));
        }
        let key = keys::upload_key(tenant, payload_id);
        self.db.run_transaction(|buffer| blob::find(buffer, &key)).await?.ok_or_else(|| {
            Error::Rejected(
                ErrorReason::PayloadGone,
                format!("payload {payload_id} has been used or has expired"),
            )
        })
    }

    /// Deletes the uploads of a committed request. Before the commit, a retry would need them.
    pub(crate) async fn delete_uploads(&self, tenant: &str, payload_ids: &[String]) {
        for id in payload_ids.iter().filter(|id| !id.is_empty()) {
            let key = keys::upload_key(tenant, id);
            // If this fails, the scheduled sweep deletes the upload later.
            drop(self.db.run_transaction(|buffer| delete_unreferenced_blob(buffer, &key)).await);
        }
    }
}

/// Removes the blob at `key`, unless an event refers to it.
pub fn delete_unreferenced_blob(buffer: &mut TransactionBuffer, key: &Key) -> Result<()> {
    if buffer.read::<Blob>(key)?.is_some_and(|blob| blob.state != BlobState::Referenced) {
        blob::remove(buffer, key.clone());
    }
    Ok(())
}
