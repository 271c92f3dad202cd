//! A mock provider that implements all three APIs, and rejects the requests that the real ones
//! reject.

mod replies;
mod rules;

use std::{collections::HashSet, io, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::{DefaultBodyLimit, Path},
    http::{HeaderMap, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
    routing::post,
};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
pub use replies::Reply;
pub use runlog_config::Api;
use serde_json::{Value, json};

use super::HttpServer;

/// The only API key that the mock accepts.
pub const API_KEY: &str = "sk-mock-0123456789";

#[derive(Clone)]
pub struct Request {
    pub api: Api,
    /// The zero-based index among the accepted requests.
    pub index: usize,
    pub headers: HeaderMap,
    pub body: Value,
}

#[derive(Default)]
struct State {
    requests: Vec<Request>,
    rejections: Vec<String>,
    /// The ids of the responses that the client asked to store.
    stored_response_ids: HashSet<String>,
    remaining_deletions: Option<usize>,
}

pub struct MockModel {
    server: HttpServer,
    state: Arc<Mutex<State>>,
}

impl MockModel {
    /// `handler` is called with each request that passes its API's validation.
    pub async fn start(handler: impl Fn(&Request) -> Response + Send + Sync + 'static) -> Self {
        let (state, handler) = (Arc::<Mutex<State>>::default(), Arc::new(handler));
        let build_route = |api| {
            let (state, handler) = (state.clone(), handler.clone());
            post(async move |headers: HeaderMap, Json(body): Json<Value>| {
                let result = state.lock().accept_request(Request { api, index: 0, headers, body });
                result.map_or_else(
                    |(status, reason)| build_error_response(status, &reason),
                    |request| handler(&request),
                )
            })
        };
        let delete_state = state.clone();
        let delete_response = async move |headers: HeaderMap, Path(id): Path<String>| {
            let mut state = delete_state.lock();
            let request =
                Request { api: Api::OpenaiResponses, index: 0, headers, body: Value::Null };
            if state.remaining_deletions == Some(0) || !rules::has_api_key(&request) {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            state.remaining_deletions =
                state.remaining_deletions.map(|remaining_count| remaining_count - 1);
            if state.stored_response_ids.remove(&id) {
                StatusCode::OK
            } else {
                StatusCode::NOT_FOUND
            }
        };
        let router = Router::new()
            .route("/v1/responses/{id}", axum::routing::delete(delete_response))
            .route("/v1/chat/completions", build_route(Api::OpenaiChat))
            .route("/v1/responses", build_route(Api::OpenaiResponses))
            .route("/v1/messages", build_route(Api::Anthropic))
            .layer(DefaultBodyLimit::max(32 << 20));
        Self { server: HttpServer::start(router).await, state }
    }

    pub fn base_url(&self) -> String {
        format!("{}/v1", self.server.url)
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().requests.clone()
    }

    /// The error message of each rejected request.
    pub fn rejections(&self) -> Vec<String> {
        self.state.lock().rejections.clone()
    }

    pub fn count_stored_responses(&self) -> usize {
        self.state.lock().stored_response_ids.len()
    }

    /// Allows `count` more requests to delete a response, and fails later ones. `None` allows all.
    pub fn allow_deletions(&self, count: Option<usize>) {
        self.state.lock().remaining_deletions = count;
    }

    /// Removes all stored responses, as if they had expired.
    pub fn expire_responses(&self) {
        self.state.lock().stored_response_ids.clear();
    }
}

impl State {
    fn accept_request(&mut self, mut request: Request) -> Result<Request, (u16, String)> {
        let previous_response_id = request.body["previous_response_id"].as_str();
        let validation_result = match previous_response_id
            .filter(|id| !self.stored_response_ids.contains(*id))
        {
            _ if !rules::has_api_key(&request) => Err((401, "Incorrect API key provided.".into())),
            Some(id) => Err((400, format!("Previous response with id '{id}' not found."))),
            None => rules::validate_request(&request).map_err(|reason| (400, reason.to_string())),
        };
        validation_result.inspect_err(|(_, reason)| self.rejections.push(reason.clone()))?;
        request.index = self.requests.len();
        if request.body["store"] != false {
            self.stored_response_ids.insert(request.response_id());
        }
        self.requests.push(request.clone());
        Ok(request)
    }
}

impl Request {
    pub fn response_id(&self) -> String {
        format!("resp_{}", self.index)
    }

    pub fn is_streamed(&self) -> bool {
        self.body["stream"] == true
    }

    /// Builds the HTTP response for `reply`: streamed or not, as the request specifies.
    pub fn build_response(&self, reply: &Reply) -> Response {
        if self.is_streamed() {
            build_stream_response(reply.build_events(self))
        } else {
            Json(reply.build_body(self)).into_response()
        }
    }
}

pub fn build_error_response(status: u16, message: &str) -> Response {
    let body = json!({"type": "error", "error": {"message": message}});
    (StatusCode::from_u16(status).unwrap(), Json(body)).into_response()
}

/// What a stream does after its last event.
pub enum StreamEnd {
    Close,
    /// The connection is reset.
    Reset,
    /// The connection stays open and sends nothing.
    Hang,
}

pub fn build_stream_response(events: Vec<Value>) -> Response {
    build_stream_response_with_end(events, StreamEnd::Close)
}

/// A string event is sent verbatim, for `[DONE]`.
pub fn build_stream_response_with_end(events: Vec<Value>, stream_end: StreamEnd) -> Response {
    let frames = events.into_iter().map(|event| match (&event, event["type"].as_str()) {
        (Value::String(text), _) => format!("data: {text}\n\n"),
        (_, Some(name)) => format!("event: {name}\ndata: {event}\n\n"),
        (_, None) => format!("data: {event}\n\n"),
    });
    let stream_end = async move {
        match stream_end {
            StreamEnd::Close => Ok(String::new()),
            StreamEnd::Hang => std::future::pending().await,
            StreamEnd::Reset => {
                // Yields, so that the events are sent before the connection is reset.
                tokio::time::sleep(Duration::from_millis(100)).await;
                Err(io::Error::other("the provider died"))
            }
        }
    };
    let body = Body::from_stream(stream::iter(frames).map(Ok).chain(stream::once(stream_end)));
    ([(CONTENT_TYPE, "text/event-stream")], body).into_response()
}
