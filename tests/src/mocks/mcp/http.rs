//! The mock server over streamable HTTP, with an OAuth authorization server at the same address.

use std::{collections::HashMap, sync::Arc};

use axum::{
    Form, Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::Protocol;
use crate::mocks::{
    HttpServer,
    model::{self, StreamEnd},
};

/// The only client secret for which a token is issued.
pub const CLIENT_SECRET: &str = "mock-client-secret";

#[derive(Default)]
struct Records {
    session_id: u32,
    messages: Vec<Value>,
    token_requests: Vec<HashMap<String, String>>,
    valid_token: Option<String>,
    token_lifetime_s: u64,
}

struct SharedState {
    protocol: Protocol,
    records: Mutex<Records>,
}

/// Accepts [`model::API_KEY`] or the latest OAuth token, and responds to calls with event streams.
pub struct HttpMcpServer {
    server: HttpServer,
    shared: Arc<SharedState>,
}

impl HttpMcpServer {
    pub async fn start(revision: &str) -> Self {
        let protocol =
            Protocol { revision: revision.into(), extra_tools: Mutex::default(), label: "".into() };
        let records = Mutex::new(Records { token_lifetime_s: 3600, ..Records::default() });
        let shared = Arc::new(SharedState { protocol, records });
        let router = Router::new()
            .route("/mcp", post(receive_message).get(reject_stream))
            .route("/.well-known/oauth-protected-resource/mcp", get(describe_resource))
            .route("/.well-known/oauth-authorization-server", get(describe_issuer))
            .route("/token", post(issue_token));
        Self { server: HttpServer::start(router.with_state(shared.clone())).await, shared }
    }

    pub fn url(&self) -> String {
        format!("{}/mcp", self.server.url)
    }

    pub fn issuer(&self) -> &str {
        &self.server.url
    }

    pub fn messages(&self) -> Vec<Value> {
        self.shared.records.lock().messages.clone()
    }

    pub fn token_requests(&self) -> Vec<HashMap<String, String>> {
        self.shared.records.lock().token_requests.clone()
    }

    /// Invalidates the current session, as a server restart does.
    pub fn invalidate_session(&self) {
        self.shared.records.lock().session_id += 1;
    }

    /// Invalidates the current token. The next ones expire after `lifetime_s`.
    pub fn revoke_token(&self, lifetime_s: u64) {
        let mut records = self.shared.records.lock();
        (records.valid_token, records.token_lifetime_s) = (None, lifetime_s);
    }
}

fn get_origin(headers: &HeaderMap) -> String {
    format!("http://{}", headers[header::HOST].to_str().unwrap())
}

async fn describe_resource(headers: HeaderMap) -> Json<Value> {
    let origin = get_origin(&headers);
    Json(json!({"resource": format!("{origin}/mcp"), "authorization_servers": [origin]}))
}

async fn describe_issuer(headers: HeaderMap) -> Json<Value> {
    let origin = get_origin(&headers);
    Json(json!({
        "issuer": origin, "token_endpoint": format!("{origin}/token"),
        "authorization_endpoint": format!("{origin}/authorize"),
        "response_types_supported": ["code"], "grant_types_supported": ["client_credentials"],
    }))
}

async fn issue_token(
    State(shared): State<Arc<SharedState>>,
    Form(form): Form<HashMap<String, String>>,
) -> Response {
    let mut records = shared.records.lock();
    records.token_requests.push(form.clone());
    if form["client_secret"] != CLIENT_SECRET {
        let error = json!({"error": "invalid_client", "error_description": form["client_secret"]});
        return (StatusCode::UNAUTHORIZED, Json(error)).into_response();
    }
    let token = format!("mock-token-{}", records.token_requests.len());
    records.valid_token = Some(token.clone());
    let lifetime_s = records.token_lifetime_s;
    Json(json!({"access_token": token, "token_type": "Bearer", "expires_in": lifetime_s}))
        .into_response()
}

fn has_session(headers: &HeaderMap, records: &Records) -> bool {
    headers
        .get("mcp-session-id")
        .is_some_and(|session_id| *session_id == records.session_id.to_string())
}

/// Rejects GET requests: the server has no standalone stream, and cannot resume a stream of an
/// earlier session.
async fn reject_stream(State(shared): State<Arc<SharedState>>, headers: HeaderMap) -> StatusCode {
    match headers.contains_key("mcp-session-id") && !has_session(&headers, &shared.records.lock()) {
        true => StatusCode::NOT_FOUND,
        false => StatusCode::METHOD_NOT_ALLOWED,
    }
}

async fn receive_message(
    State(shared): State<Arc<SharedState>>,
    headers: HeaderMap,
    Json(message): Json<Value>,
) -> Response {
    let mut records = shared.records.lock();
    let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let token = authorization.and_then(|value| value.strip_prefix("Bearer "));
    if token.is_none_or(|token| {
        token != model::API_KEY && Some(token) != records.valid_token.as_deref()
    }) {
        return model::build_error_response(401, &format!("{authorization:?} is not a token"));
    }
    let (method, params) = (&message["method"], &message["params"]);
    let is_handshake = method == "initialize" || method == "server/discover";
    if !(is_handshake || shared.protocol.is_current_revision() || has_session(&headers, &records)) {
        return StatusCode::NOT_FOUND.into_response();
    }
    records.messages.push(message.clone());
    if let Some(status) = params["arguments"]["http_status"].as_u64() {
        return StatusCode::from_u16(status as u16).unwrap().into_response();
    }
    if params["arguments"]["restart"] == true {
        // The event id makes the client resume the stream, in a session that no longer exists.
        records.session_id += 1;
        let priming_event = "id: 1\nretry: 10\ndata:\n\n";
        return ([(header::CONTENT_TYPE, "text/event-stream")], priming_event).into_response();
    }
    match shared.protocol.handle_message(&message) {
        _ if params["name"] == "crash" => {
            model::build_stream_response_with_end(vec![], StreamEnd::Reset)
        }
        Some(response) if method == "initialize" => {
            ([("mcp-session-id", records.session_id.to_string())], Json(response)).into_response()
        }
        Some(response) if is_handshake => Json(response).into_response(),
        Some(response) if method == "subscriptions/listen" => {
            model::build_stream_response_with_end(vec![response], StreamEnd::Hang)
        }
        Some(response) => model::build_stream_response(vec![response]),
        None if message["id"].is_null() => StatusCode::ACCEPTED.into_response(),
        None => model::build_stream_response_with_end(vec![], StreamEnd::Hang),
    }
}
