//! rmcp's HTTP client, except that a tool call's response is read only as payload memory becomes
//! available. rmcp has no hook between a response's bytes and its parser, so this sends those calls.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use http::{HeaderName, HeaderValue, header::ACCEPT};
use parking_lot::Mutex;
use rmcp::{
    model::{CallToolRequestParams, ClientJsonRpcMessage, ClientRequest, JsonRpcMessage},
    transport::{
        common::{client_side_sse::BoxedSseResponse, http_header::HEADER_SESSION_ID},
        streamable_http_client::{
            StreamableHttpClient, StreamableHttpPostResponse, StreamableHttpResponseLimits,
        },
    },
};
use runlog_proto::limits::MAX_PAYLOAD_BYTES;
use runlog_sdk::payload_memory::OutputMemory;

use super::http_response::{HttpError, read_response};

/// The `_meta` entry that carries a [`CallRegistration`] through rmcp. It is not sent.
const REGISTRATION_KEY: &str = "runlog/registration";

static NEXT_REGISTRATION_ID: AtomicU64 = AtomicU64::new(0);
static OUTPUT_MEMORIES: Mutex<BTreeMap<u64, OutputMemory>> = Mutex::new(BTreeMap::new());

type Headers = HashMap<HeaderName, HeaderValue>;

/// While this exists, the responses to a request count against the memory of the current task.
pub struct CallRegistration(u64);

impl CallRegistration {
    pub fn new(request: &mut CallToolRequestParams) -> Self {
        let id = NEXT_REGISTRATION_ID.fetch_add(1, Relaxed);
        OUTPUT_MEMORIES.lock().insert(id, OutputMemory::from_current_task());
        request.meta.get_or_insert_default().insert(REGISTRATION_KEY.into(), id.into());
        Self(id)
    }
}

impl Drop for CallRegistration {
    fn drop(&mut self) {
        OUTPUT_MEMORIES.lock().remove(&self.0);
    }
}

/// Removes the registration from `message`, and returns its memory if its task is still running.
fn take_output_memory(message: &mut ClientJsonRpcMessage) -> Option<OutputMemory> {
    let JsonRpcMessage::Request(request) = message else { return None };
    let ClientRequest::CallToolRequest(call) = &mut request.request else { return None };
    let id = call.params.meta.as_mut()?.remove(REGISTRATION_KEY)?.as_u64()?;
    OUTPUT_MEMORIES.lock().get(&id).cloned()
}

#[derive(Clone)]
pub struct HttpClient(pub reqwest::Client);

/// Ignores the limits that the transport passes: each message may have `MAX_PAYLOAD_BYTES`.
impl StreamableHttpClient for HttpClient {
    type Error = reqwest::Error;

    async fn post_message(
        &self,
        uri: Arc<str>,
        mut message: ClientJsonRpcMessage,
        session_id: Option<Arc<str>>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<StreamableHttpPostResponse, HttpError> {
        let Some(memory) = take_output_memory(&mut message) else {
            let mut limits = StreamableHttpResponseLimits::default();
            limits.max_sse_event_size = MAX_PAYLOAD_BYTES;
            limits.max_json_response_size = MAX_PAYLOAD_BYTES;
            let response = self.0.post_message_with_response_limits(
                uri, message, session_id, token, headers, limits,
            );
            return response.await;
        };
        let mut request = self
            .0
            .post(&*uri)
            .headers(headers.into_iter().collect())
            .header(ACCEPT, "text/event-stream, application/json");
        if let Some(token) = token {
            request = request.bearer_auth(token);
        }
        if let Some(session_id) = &session_id {
            request = request.header(HEADER_SESSION_ID, &**session_id);
        }
        let response = request.json(&message).send().await?;
        read_response(response, session_id.is_some(), memory).await
    }

    async fn delete_session(
        &self,
        uri: Arc<str>,
        session_id: Arc<str>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<(), HttpError> {
        self.0.delete_session(uri, session_id, token, headers).await
    }

    async fn get_stream(
        &self,
        uri: Arc<str>,
        session_id: Option<Arc<str>>,
        last_event_id: Option<String>,
        token: Option<String>,
        headers: Headers,
    ) -> Result<BoxedSseResponse, HttpError> {
        let stream = self.0.get_stream_with_max_sse_event_size(
            uri,
            session_id,
            last_event_id,
            token,
            headers,
            MAX_PAYLOAD_BYTES,
        );
        stream.await
    }
}
