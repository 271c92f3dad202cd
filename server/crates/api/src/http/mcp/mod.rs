//! `/mcp`: the agents under `http.mcp_agents`, as the tools of an MCP server.
//!
//! It keeps no state, so any server can handle any message. A call is a run, and a task's id is its
//! run's id.

mod calls;
mod handler;
mod tasks;
mod tools;

use std::sync::Arc;

use axum::{
    body::{Body, Bytes},
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures::{FutureExt, StreamExt, future::BoxFuture, stream};
use handler::Handler;
use http::HeaderValue;
use rmcp::{
    ErrorData,
    model::RequestId,
    transport::streamable_http_server::{
        StreamableHttpServerConfig, StreamableHttpService, session::never::NeverSessionManager,
    },
};
use runlog_common::error::Error;
use runlog_config::Scope;
use runlog_proto::limits::MAX_MESSAGE_BYTES;
use serde::Deserialize;
use tokio::time::timeout;
use tonic::Code;

use super::{
    ApiError, Client, HttpState,
    body::has_media_type,
    read_json_body,
    sse::{KEEP_ALIVE_INTERVAL, NO_BUFFERING_HEADER},
};

const SESSION_HEADER: &str = "mcp-session-id";
const SSE_MEDIA_TYPE: &str = "text/event-stream";
/// rmcp parses a message into a tree, in which a small value takes many times its size.
const MAX_JSON_VALUES: usize = 100_000;

/// The parts of a JSON-RPC message for which rmcp would need a stateful session.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Envelope {
    method: String,
    params: CancelParameters,
}

#[derive(Default, Deserialize)]
struct CancelParameters {
    #[serde(rename = "requestId")]
    request_id: Option<RequestId>,
}

pub async fn handle_message(
    State(state): State<HttpState>,
    client: Client,
    request: Request,
) -> Result<Response, ApiError> {
    // A caller without both could start a run and never get its outcome.
    for scope in [Scope::Run, Scope::Read] {
        client.caller().require_any_scope(&[scope])?;
    }
    if state.engine.config().http.mcp_agents.is_empty() {
        return Err(
            Error::NotFound("`http.mcp_agents` in runlog.yaml lists no agent".into()).into()
        );
    }
    let (parts, body) = request.into_parts();
    let body = read_json_body(Request::from_parts(parts.clone(), body), MAX_MESSAGE_BYTES).await?;
    // rmcp reports a malformed message.
    let Envelope { method, params } = serde_json::from_slice(&body).unwrap_or_default();
    let session_id = parts.headers.get(SESSION_HEADER).and_then(|id| id.to_str().ok());
    let handler = Handler {
        engine: state.engine,
        client,
        session_id: session_id.map(String::from),
        close_token: Default::default(),
    };
    if let ("notifications/cancelled", Some(request_id)) = (method.as_str(), params.request_id) {
        handler.cancel_request(&request_id).await?;
    }
    let service = build_service(handler);
    let request = Request::from_parts(parts, Body::from(body));
    let pending_response = async move { service.handle(request).await.map(Body::new) };
    let mut response = add_keep_alives(pending_response.boxed()).await;
    if method == "initialize" {
        // The id is stored nowhere. It only distinguishes the request ids of different clients.
        let session_id = format!("{:032x}", rand::random::<u128>());
        let session_id = HeaderValue::try_from(session_id).expect("the id is hexadecimal");
        response.headers_mut().insert(SESSION_HEADER, session_id);
    }
    Ok(response)
}

fn build_service(handler: Handler) -> StreamableHttpService<Handler, NeverSessionManager> {
    // The router's guard has checked `Host` and `Origin`.
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_cancellation_token(handler.close_token.clone())
        .with_legacy_session_mode(false)
        .with_sse_keep_alive(Some(KEEP_ALIVE_INTERVAL))
        .with_max_request_body_values(MAX_JSON_VALUES);
    StreamableHttpService::new(move || Ok(handler.clone()), Arc::default(), config)
}

/// rmcp sends nothing before a call's first message, so a proxy would close a long call as idle.
/// If the response is late, this starts a stream of comments, and continues it with the response.
async fn add_keep_alives(mut pending_response: BoxFuture<'static, Response>) -> Response {
    if let Ok(response) = timeout(KEEP_ALIVE_INTERVAL, &mut pending_response).await {
        return response;
    }
    let bodies = stream::unfold(Some(pending_response), |pending_response| async move {
        let mut pending_response = pending_response?;
        Some(match timeout(KEEP_ALIVE_INTERVAL, &mut pending_response).await {
            Ok(response) if has_media_type(response.headers(), SSE_MEDIA_TYPE) => {
                (vec![response.into_body()], None)
            }
            Ok(response) => (vec!["data: ".into(), response.into_body(), "\n\n".into()], None),
            Err(_) => (vec![Body::from(":\n\n")], Some(pending_response)),
        })
    });
    let chunks = bodies.flat_map(stream::iter).flat_map(Body::into_data_stream);
    let first_comment = stream::iter([Ok(Bytes::from_static(b":\n\n"))]);
    let body = Body::from_stream(first_comment.chain(chunks));
    ([("content-type", SSE_MEDIA_TYPE), NO_BUFFERING_HEADER], body).into_response()
}

/// The `data` of the JSON-RPC error is the HTTP API's error, with the gRPC code and reason.
impl From<ApiError> for ErrorData {
    fn from(error: ApiError) -> Self {
        let (message, data) =
            (error.status().message().to_owned(), error.to_json()["error"].take());
        match error.status().code() {
            Code::InvalidArgument | Code::NotFound => Self::invalid_params(message, Some(data)),
            _ => Self::internal_error(message, Some(data)),
        }
    }
}
