//! Transparent upload and download of JSON that is too large for a message.

use std::mem;

use futures::stream;
use runlog_proto::{
    Json, JsonError,
    limits::{MAX_INLINE_BYTES, MAX_PAYLOAD_BYTES},
};
use serde::Deserialize;
use tonic::{Response, Status, codegen::Bytes};

use crate::{
    Client, Engine, Error, Result, payload_memory::reserve_input, streams::with_idle_timeout, v1,
};

const CHUNK_BYTES: usize = 512 << 10;
/// A request whose response was lost consumes its upload. That rarely happens twice in a row.
const MAX_UPLOAD_ATTEMPTS: usize = 3;

/// A message with JSON fields, each of which can be replaced by a payload id.
pub(crate) trait HasJsonFields {
    /// Each field's JSON and its payload id.
    fn json_fields_mut(&mut self) -> Vec<(&mut String, &mut String)>;
}

impl HasJsonFields for v1::StartRunRequest {
    fn json_fields_mut(&mut self) -> Vec<(&mut String, &mut String)> {
        vec![(&mut self.input, &mut self.payload_id)]
    }
}

impl HasJsonFields for v1::SignalRequest {
    fn json_fields_mut(&mut self) -> Vec<(&mut String, &mut String)> {
        vec![(&mut self.data, &mut self.payload_id)]
    }
}

impl HasJsonFields for v1::SendMessageRequest {
    fn json_fields_mut(&mut self) -> Vec<(&mut String, &mut String)> {
        vec![(&mut self.attachments, &mut self.payload_id)]
    }
}

impl HasJsonFields for Vec<v1::NewEvent> {
    fn json_fields_mut(&mut self) -> Vec<(&mut String, &mut String)> {
        self.iter_mut().map(|event| (&mut event.data, &mut event.payload_id)).collect()
    }
}

impl HasJsonFields for v1::AppendRequest {
    fn json_fields_mut(&mut self) -> Vec<(&mut String, &mut String)> {
        self.events.json_fields_mut()
    }
}

impl Client {
    /// As [`Client::call`], but first uploads any JSON that does not fit in the message.
    pub(crate) async fn call_with_payloads<R, T, F>(
        &self,
        request: R,
        rpc: impl Fn(Engine, R) -> F,
    ) -> Result<T>
    where
        R: HasJsonFields + Clone,
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let is_payload_expired = |error: &Error| error.reason().as_deref() == Some("PAYLOAD_GONE");
        let mut upload_count = 0;
        loop {
            let mut request = request.clone();
            self.upload_oversized_fields(&mut request).await?;
            upload_count += 1;
            match self.call(request, &rpc).await {
                Err(error) if upload_count < MAX_UPLOAD_ATTEMPTS && is_payload_expired(&error) => {}
                result => return result,
            }
        }
    }

    /// Uploads JSON fields, and replaces them with payload ids, so that the inline JSON fits
    /// `MAX_INLINE_BYTES`.
    pub(crate) async fn upload_oversized_fields(
        &self,
        message: &mut impl HasJsonFields,
    ) -> Result<()> {
        let mut remaining_bytes = MAX_INLINE_BYTES;
        for (json, payload_id) in message.json_fields_mut() {
            match remaining_bytes.checked_sub(json.len()) {
                Some(remainder) => remaining_bytes = remainder,
                None => *payload_id = Box::pin(self.upload_payload(mem::take(json))).await?,
            }
        }
        Ok(())
    }

    pub(crate) async fn upload_payload(&self, json: String) -> Result<String> {
        if json.len() > MAX_PAYLOAD_BYTES {
            return Err(Error::invalid_argument(JsonError::TooLarge(json.len())));
        }
        let write_chunks = |mut engine: Engine, json: Bytes| async move {
            let chunks = (0..json.len()).step_by(CHUNK_BYTES).map(move |offset| {
                let chunk = json[offset..json.len().min(offset + CHUNK_BYTES)].to_vec();
                v1::WritePayloadRequest { chunk }
            });
            engine.write_payload(stream::iter(chunks)).await
        };
        Ok(self.call(Bytes::from(json), write_chunks).await?.payload_id)
    }

    pub(crate) async fn download_payload(&self, run_id: &str, seq: u64) -> Result<String> {
        let read_chunks = |mut engine: Engine, request| async move {
            let mut chunks = with_idle_timeout(engine.read_payload(request)).await?.into_inner();
            let mut json = Vec::new();
            while let Some(response) = with_idle_timeout(chunks.message()).await? {
                json.extend(response.chunk);
            }
            Ok(Response::new(json))
        };
        let json =
            self.call(v1::ReadPayloadRequest { run_id: run_id.into(), seq }, read_chunks).await?;
        String::from_utf8(json).map_err(Error::malformed_response)
    }

    /// Downloads a listed call's `arguments` if they are empty, because its event is claimed.
    pub(crate) async fn load_arguments(
        &self,
        run_id: &str,
        seq: u64,
        arguments: &mut String,
    ) -> Result<()> {
        #[derive(Deserialize)]
        struct Call {
            #[serde(default = "Json::empty_object")]
            arguments: Json,
        }

        if arguments.is_empty() {
            let data = self.download_payload(run_id, seq).await?;
            let call: Call = serde_json::from_str(&data).map_err(Error::malformed_response)?;
            *arguments = call.arguments.to_string();
        }
        Ok(())
    }

    /// Returns `event` with its claim check, if any, replaced by the downloaded data.
    pub(crate) async fn resolve_claim(&self, mut event: v1::Event) -> Result<v1::Event> {
        if event.claimed {
            // Boxed, to keep the callers' futures small.
            event.data =
                Box::pin(reserve_input(self.download_payload(&event.run_id, event.seq))).await?;
            event.claimed = false;
        }
        Ok(event)
    }
}
