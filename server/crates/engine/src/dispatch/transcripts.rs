//! Streams the complete request of a model task to a worker.

use futures::{StreamExt, stream};
use runlog_common::error::{Error, Result};
use runlog_kernel::find_leased_task;
use runlog_proto::{history::LogReader, limits::MAX_INLINE_BYTES, v1};
use runlog_sdk::{Failure, assemble_request};

use super::lease::parse_lease;
use crate::{Caller, Engine, ResponseStream, service::turns::StoreReader};

impl Engine {
    pub async fn read_transcript(
        &self,
        caller: &Caller,
        request: v1::ReadTranscriptRequest,
    ) -> Result<ResponseStream<v1::ReadTranscriptResponse>> {
        let token = parse_lease(caller, &request.lease)?;
        let lease_ended_error = || Error::NotFound("the lease has ended".into());
        let transaction =
            self.db.run_transaction(|buffer| find_leased_task(buffer, &self.create_host(), &token));
        let task = transaction.await?.ok_or_else(lease_ended_error)?;
        let (Some(v1::task::Kind::Model(_)), Some(mut event)) = (task.kind, task.event) else {
            return Err(Error::invalid("lease", "its task is not a model call"));
        };
        let reader = StoreReader { engine: self, tenant: &token.run.tenant };
        if event.claimed {
            let mut events =
                reader.read_events(&event.run_id, event.seq..event.seq + 1, &["*"]).await?;
            event.data = events.pop().ok_or_else(lease_ended_error)?.data;
        }
        let request = assemble_request(&reader, &event).await.map_err(convert_failure)?;
        let json = serde_json::to_vec(&request).expect("a request always serializes");
        let chunks = (0..json.len()).step_by(MAX_INLINE_BYTES).map(move |offset| {
            let chunk = json[offset..json.len().min(offset + MAX_INLINE_BYTES)].to_vec();
            Ok(v1::ReadTranscriptResponse { chunk })
        });
        Ok(stream::iter(chunks).boxed())
    }
}

fn convert_failure(failure: Failure) -> Error {
    match failure.retryable {
        true => Error::Unavailable(failure.message),
        false => Error::Corrupt(failure.message),
    }
}
