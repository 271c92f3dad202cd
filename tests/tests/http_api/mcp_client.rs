//! Builds the requests of MCP clients.

use reqwest::RequestBuilder;
use runlog_tests::Server;
use serde_json::{Value, json};

use super::{SseReader, build_post, send_request};

const CURRENT_REVISION: &str = "2026-07-28";
pub const SESSION_REVISION: &str = "2025-11-25";

pub fn build_message(server: &Server, revision: &str, message: &Value) -> RequestBuilder {
    build_post(server, "mcp")
        .header("accept", "application/json, text/event-stream")
        .header("mcp-protocol-version", revision)
        .json(message)
}

/// Builds a request of the current revision, from a client with `capabilities`.
pub fn build_mcp_request(
    server: &Server,
    capabilities: Value,
    method: &str,
    mut params: Value,
) -> RequestBuilder {
    params["_meta"]["io.modelcontextprotocol/protocolVersion"] = CURRENT_REVISION.into();
    params["_meta"]["io.modelcontextprotocol/clientCapabilities"] = capabilities;
    let message = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
    let request = build_message(server, CURRENT_REVISION, &message).header("mcp-method", method);
    match params["name"].as_str().or(params["taskId"].as_str()) {
        Some(name) => request.header("mcp-name", name),
        None => request,
    }
}

/// Builds a request from a client that supports tasks and elicitation.
pub fn build_task_request(server: &Server, method: &str, params: Value) -> RequestBuilder {
    let capabilities =
        json!({"elicitation": {}, "extensions": {"io.modelcontextprotocol/tasks": {}}});
    build_mcp_request(server, capabilities, method, params)
}

/// Builds a `tools/call` in a session. It runs the agent `pseudo` with `task`.
pub fn build_session_call(server: &Server, session_id: &str, task: &str) -> RequestBuilder {
    let params = json!({"name": "pseudo", "arguments": {"task": task}});
    let message = json!({"jsonrpc": "2.0", "id": 7, "method": "tools/call", "params": params});
    build_message(server, SESSION_REVISION, &message).header("mcp-session-id", session_id)
}

/// Builds the notification that cancels the request of [`build_session_call`].
pub fn build_session_cancel(server: &Server, session_id: &str) -> RequestBuilder {
    let message =
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}});
    build_message(server, SESSION_REVISION, &message).header("mcp-session-id", session_id)
}

/// Returns the JSON-RPC response, which is the body or the last event of a stream.
pub async fn fetch_response(request: RequestBuilder) -> Value {
    let response = send_request(request).await;
    if response.headers()["content-type"] == "application/json" {
        return response.json().await.unwrap();
    }
    SseReader::new(response).read_to_end().await.pop().unwrap().data.unwrap()
}

pub async fn fetch_result(request: RequestBuilder) -> Value {
    let response = fetch_response(request).await;
    response.get("result").unwrap_or_else(|| panic!("{response}")).clone()
}
