//! A gRPC client whose calls go through the HTTP API, so that one table tests both.

use std::convert::Infallible;

use axum::{
    body::{Body, to_bytes},
    http::{Method, Request, Response},
};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use prost::Message;
use runlog_proto::transcode::{find_method, format_message, parse_message};
use runlog_sdk::Client;
use serde_json::Value;
use tonic::{Code, Status};

use crate::http_api::{SseReader, build_request, send_request};

/// A gRPC frame starts with a compression flag and a length.
const FRAME_HEADER_BYTES: usize = 5;

/// The client sends one request in each call, and receives only the first response.
pub fn create_gateway_client(server_url: &str) -> Client {
    let server_url = server_url.to_owned();
    Client::from_service(tower::service_fn(move |request: Request<tonic::body::Body>| {
        let response = forward_request(server_url.clone(), request.map(Body::new));
        async { Ok::<_, Infallible>(response.await.unwrap_or_else(|status| status.into_http())) }
    }))
}

async fn forward_request(
    server_url: String,
    request: Request<Body>,
) -> Result<Response<Body>, Status> {
    let (mut parts, body) = request.into_parts();
    let method = find_method(parts.uri.path().rsplit('/').next().unwrap()).unwrap();
    let frame = to_bytes(body, usize::MAX).await.unwrap();
    let mut json = format_message(&method.input(), &frame[FRAME_HEADER_BYTES..]).unwrap();
    if method.is_client_streaming() {
        let message: Value = serde_json::from_str(&json).unwrap();
        json =
            String::from_utf8(BASE64_STANDARD.decode(message["chunk"].as_str().unwrap()).unwrap())
                .unwrap();
    }
    parts.headers.insert("content-type", "application/json".parse().unwrap());
    let request = build_request(Method::POST, &server_url, &format!("v1/{}", method.name()));
    let response = send_request(request.headers(parts.headers).body(json)).await;
    let http_status = response.status().as_u16();
    let message: Value = match http_status == 200 && method.is_server_streaming() {
        true => read_first_event(SseReader::new(response)).await,
        false => response.json().await.unwrap(),
    };
    if message["error"].is_object() {
        assert!(
            message["error"]["status"] == http_status
                || http_status == 200 && method.is_server_streaming()
        );
        return Err(convert_error(&message["error"]));
    }
    let message = parse_message(&method.output(), &message.to_string()).unwrap().encode_to_vec();
    let frame = [vec![0], (message.len() as u32).to_be_bytes().to_vec(), message].concat();
    Ok(Response::builder().header("grpc-status", "0").body(frame.into()).unwrap())
}

async fn read_first_event(mut reader: SseReader) -> Value {
    loop {
        if let Some(data) = reader.read_event().await.unwrap().data {
            return data;
        }
    }
}

fn convert_error(error: &Value) -> Status {
    let code = match (error["code"].as_str().unwrap(), error["status"].as_u64().unwrap()) {
        ("INVALID_ARGUMENT", 400) => Code::InvalidArgument,
        ("OUT_OF_RANGE", 400) => Code::OutOfRange,
        ("UNAUTHENTICATED", 401) => Code::Unauthenticated,
        ("PERMISSION_DENIED", 403) => Code::PermissionDenied,
        ("NOT_FOUND", 404) => Code::NotFound,
        ("ALREADY_EXISTS", 409) => Code::AlreadyExists,
        ("FAILED_PRECONDITION", 409) => Code::FailedPrecondition,
        _ => panic!("unexpected error {error}"),
    };
    Status::new(code, error["message"].as_str().unwrap())
}
