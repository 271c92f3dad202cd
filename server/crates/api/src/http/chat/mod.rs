//! The chat routes: a session as the AI SDK's UI messages and UI message stream.
//!
//! A turn is one assistant message, whose id is the turn's run id. Everything is read and written
//! through RPCs, which perform the access checks.

mod history;
mod log_reader;
mod openapi;
mod parts;
mod request;
mod retry;
mod run_fold;
mod stream;
mod turn;

use axum::{
    Json, Router,
    extract::{FromRequestParts, Request},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use futures::{TryStreamExt, future};
use http::{StatusCode, Uri, request::Parts};
pub use openapi::describe_paths;
use runlog_common::error::Error;
use runlog_config::Scope;
use runlog_proto::{
    limits::MAX_INLINE_BYTES,
    session::turn_run_id,
    v1::{self, engine_client::EngineClient},
};
use serde::Deserialize;
use tonic::{Code, Status};

use self::{
    request::{ChatAction, ChatRequest, UserMessage},
    retry::{call_with_retry, wait_for_retry},
    turn::Turn,
};
use super::{
    ApiError, Client, HttpState, PathParameters, Rpc, parameters::parse_query, read_json_body,
};
use crate::grpc::RpcStream;

/// By default `useChat` sends the whole conversation, with its attachments as data URLs.
const MAX_BODY_BYTES: usize = 16 << 20;
const MAX_CANCEL_BODY_BYTES: usize = 4 << 10;
const CANCEL_REASON: &str = "cancelled in the chat";

pub fn build_routes() -> Router<HttpState> {
    Router::new()
        .route("/v1/agents/{name}/chat", post(handle_post))
        .route("/v1/agents/{name}/chat/{id}", get(handle_history))
        .route("/v1/agents/{name}/chat/{id}/stream", get(handle_resume))
        .route("/v1/agents/{name}/chat/{id}/cancel", post(handle_cancel))
}

/// For a caller with the scope `chat`, its RPCs have `run` and `read`. Their responses contain the
/// system prompt, so a route must never forward one.
struct ChatClient(Client);

impl FromRequestParts<HttpState> for ChatClient {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &HttpState) -> Result<Self, ApiError> {
        let mut client = Client::from_request_parts(parts, state).await?;
        client.caller().require_any_scope(&[Scope::Chat, Scope::Read])?;
        if client.caller().has_scope(Scope::Chat) {
            client.add_scopes(&[Scope::Run, Scope::Read]);
        }
        Ok(Self(client))
    }
}

async fn handle_post(
    ChatClient(client): ChatClient,
    PathParameters(agent): PathParameters<String>,
    request: Request,
) -> Result<Response, ApiError> {
    let body = read_json_body(request, MAX_BODY_BYTES).await?;
    let ChatRequest { chat_id, action } = request::parse_request(&body)?;
    drop(body);
    let session = find_session(&client, &agent, &chat_id).await?;
    match action {
        ChatAction::Send(message) => {
            if session.is_none() {
                let session_id = chat_id.clone();
                let request = v1::CreateSessionRequest { session_id, agent, ..Default::default() };
                call_with_retry(&client, Rpc::create_session, request).await?;
            }
            let responses = send_message(&client, chat_id, message).await?;
            Ok(stream::build_response(async move {
                let run_id = wait_for_turn(responses).await?;
                Turn::load(client, run_id).await
            }))
        }
        ChatAction::Continue { turn_index, responses } => {
            let run_id = get_turn_run_id(session, &chat_id, turn_index)?;
            let mut turn = Turn::load(client, run_id).await?;
            turn.submit_responses(responses).await?;
            Ok(stream::build_response(future::ok(turn)))
        }
    }
}

/// Also sends a turn that has ended, since it may have ended after the client last saw it.
async fn handle_resume(
    ChatClient(client): ChatClient,
    PathParameters((agent, chat_id)): PathParameters<(String, String)>,
) -> Result<Response, ApiError> {
    let session = find_session(&client, &agent, &chat_id).await?;
    if let Some(turn_index) = session.and_then(|session| session.turns.checked_sub(1))
        && let Some(turn) = Turn::find(client, turn_run_id(&chat_id, turn_index)).await?
    {
        return Ok(stream::build_response(future::ok(turn)));
    }
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn handle_cancel(
    ChatClient(client): ChatClient,
    PathParameters((agent, chat_id)): PathParameters<(String, String)>,
    request: Request,
) -> Result<StatusCode, ApiError> {
    client.caller().require_any_scope(&[Scope::Chat, Scope::Run])?;
    let body = read_json_body(request, MAX_CANCEL_BODY_BYTES).await?;
    let turn_index = request::parse_cancel_request(&chat_id, &body)?;
    let session = find_session(&client, &agent, &chat_id).await?;
    let run_id = get_turn_run_id(session, &chat_id, turn_index)?;
    let request = v1::CancelRunRequest { run_id, reason: CANCEL_REASON.into() };
    call_with_retry(&client, Rpc::cancel_run, request).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn get_turn_run_id(
    session: Option<v1::Session>,
    chat_id: &str,
    turn_index: u64,
) -> Result<String, Error> {
    if session.is_none_or(|session| turn_index >= session.turns) {
        return Err(Error::NotFound(format!("the chat {chat_id:?} has no turn {turn_index}")));
    }
    Ok(turn_run_id(chat_id, turn_index))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HistoryQuery {
    #[serde(default)]
    page_token: String,
}

async fn handle_history(
    ChatClient(client): ChatClient,
    PathParameters((agent, chat_id)): PathParameters<(String, String)>,
    uri: Uri,
) -> Result<Json<history::Page>, ApiError> {
    let query: HistoryQuery = parse_query(&uri)?;
    let before_seq = match query.page_token.as_str() {
        "" => None,
        token => Some(token.parse::<u64>().map_err(|error| Error::invalid("page_token", error))?),
    };
    let session = find_session(&client, &agent, &chat_id).await?;
    Ok(Json(match session.and_then(|session| session.run) {
        Some(run) => history::read_page(client, run, before_seq).await?,
        None => history::Page::default(),
    }))
}

/// Returns `None` if the session does not exist, or if the caller cannot access it.
async fn find_session(
    client: &Client,
    agent: &str,
    chat_id: &str,
) -> Result<Option<v1::Session>, ApiError> {
    let request = v1::GetSessionRequest { session_id: chat_id.into() };
    let session = match client.call_rpc(Rpc::get_session, request).await {
        Err(status) if status.code() == Code::NotFound => return Ok(None),
        response => response?.session,
    };
    match session.as_ref().and_then(|session| session.run.as_ref()) {
        Some(run) if run.agent != agent => {
            let message =
                format!("the chat {chat_id:?} is with the agent {:?}, not {agent:?}", run.agent);
            Err(Error::NotFound(message).into())
        }
        _ => Ok(session),
    }
}

/// Stores `message`. Its id is the nonce, so a repeated request finds the same turn.
async fn send_message(
    client: &Client,
    session_id: String,
    message: UserMessage,
) -> Result<RpcStream<v1::SendMessageResponse>, Status> {
    let UserMessage { id, text, mut attachments } = message;
    let mut payload_id = String::new();
    if attachments.len() > MAX_INLINE_BYTES {
        payload_id = upload_payload(client, std::mem::take(&mut attachments)).await?;
    }
    let request = v1::SendMessageRequest {
        session_id,
        text,
        attachments,
        payload_id,
        nonce: id,
        // The turn's events are read separately, with those of its descendants.
        from_seq: u64::MAX,
        ..Default::default()
    };
    call_with_retry(client, Rpc::send_message, request).await
}

/// Returns the payload's id. A client stream can only be called in its encoded form.
async fn upload_payload(client: &Client, json: String) -> Result<String, Status> {
    let mut retry_count = 0;
    loop {
        let mut requests = Vec::new();
        for chunk in json.as_bytes().chunks(MAX_INLINE_BYTES) {
            requests.push(v1::WritePayloadRequest { chunk: chunk.to_vec() });
        }
        let mut engine = EngineClient::new(client.clone());
        match engine.write_payload(futures::stream::iter(requests)).await {
            Ok(response) => return Ok(response.into_inner().payload_id),
            Err(status) => wait_for_retry(status, &mut retry_count).await?,
        }
    }
}

/// Returns the run id of the message's turn. A queued message has none yet.
async fn wait_for_turn(
    mut responses: RpcStream<v1::SendMessageResponse>,
) -> Result<String, Status> {
    while let Some(response) = responses.try_next().await? {
        if !response.run_id.is_empty() {
            return Ok(response.run_id);
        }
    }
    Err(Status::unavailable("SendMessage ended before the message had a turn"))
}
