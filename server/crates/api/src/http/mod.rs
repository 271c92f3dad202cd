//! The HTTP API, the chat routes, the MCP server and the console, on the port of gRPC.
//!
//! A route calls the listener's gRPC service in process, so it has the same authentication,
//! authorization and limits.

mod body;
mod chat;
mod client;
mod error;
mod events;
mod guard;
mod mcp;
mod openapi;
mod parameters;
mod port;
mod rpc;
mod sse;

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    middleware,
    response::{IntoResponse, Response},
    routing::{get, post},
};
use body::read_json_body;
use client::{Client, Rpc, RpcMethod};
use error::ApiError;
use http::{HeaderMap, Method, StatusCode, Uri};
use parameters::PathParameters;
pub use port::{ListenerService, build_listener_service};
use runlog_common::error::Error;
use runlog_engine::Engine;

use crate::{console, grpc};

#[derive(Clone)]
struct HttpState {
    service: grpc::Service,
    engine: Arc<Engine>,
}

fn build_router(state: HttpState) -> Router {
    Router::new()
        .route("/v1/{rpc}", post(rpc::handle_rpc))
        .route("/v1/openapi.json", get(openapi::serve_document))
        .route("/v1/runs/{id}/events", get(events::stream_events))
        .route("/mcp", post(mcp::handle_message))
        .merge(chat::build_routes())
        .method_not_allowed_fallback(reject_method)
        .fallback(handle_other_path)
        .layer(middleware::from_fn_with_state(state.clone(), guard::check_request))
        .with_state(state)
}

async fn reject_method(method: Method, uri: Uri) -> ApiError {
    let error = Error::Invalid(format!("{} does not accept the method {method}", uri.path()));
    ApiError::from(error).with_http_status(StatusCode::METHOD_NOT_ALLOWED)
}

async fn handle_other_path(
    State(state): State<HttpState>,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
) -> Response {
    if matches!(method, Method::GET | Method::HEAD)
        && !uri.path().starts_with("/v1/")
        && state.engine.config().http.is_console_enabled()
    {
        return console::serve_asset(uri, headers).await;
    }
    let message = format!("there is no route {method} {}: see /v1/openapi.json", uri.path());
    ApiError::from(Error::NotFound(message)).into_response()
}
