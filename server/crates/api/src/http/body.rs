//! Reads a request's body.

use axum::{
    body::{Bytes, HttpBody},
    extract::Request,
};
use futures::TryStreamExt;
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use runlog_common::error::Error;

use super::ApiError;

pub const JSON_MEDIA_TYPE: &str = "application/json";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

pub fn has_media_type(headers: &HeaderMap, expected: &str) -> bool {
    let content_type = headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let media_type = content_type.and_then(|content_type| content_type.split(';').next());
    media_type.is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case(expected))
}

/// A page cannot send the types that the API accepts to another origin without a CORS preflight.
pub fn check_media_type(headers: &HeaderMap, expected_types: &[&str]) -> Result<(), ApiError> {
    if expected_types.iter().any(|expected| has_media_type(headers, expected)) {
        return Ok(());
    }
    let error = Error::invalid("content-type", format!("expected {}", expected_types.join(" or ")));
    Err(ApiError::from(error).with_http_status(StatusCode::UNSUPPORTED_MEDIA_TYPE))
}

pub fn build_read_error(error: axum::Error) -> Error {
    Error::invalid("the request's body", error)
}

pub fn strip_byte_order_mark(body: Bytes) -> Bytes {
    if body.starts_with(BYTE_ORDER_MARK) { body.slice(BYTE_ORDER_MARK.len()..) } else { body }
}

/// Checks the content type and the size, but does not parse the JSON.
pub async fn read_json_body(request: Request, max_bytes: usize) -> Result<Bytes, ApiError> {
    check_media_type(request.headers(), &[JSON_MEDIA_TYPE])?;
    let build_size_error = || {
        let message = format!("the request's body is over the limit of {max_bytes} bytes");
        ApiError::from(Error::Invalid(message)).with_http_status(StatusCode::PAYLOAD_TOO_LARGE)
    };
    if request.body().size_hint().lower() > max_bytes as u64 {
        return Err(build_size_error());
    }
    let (mut chunks, mut body) = (request.into_body().into_data_stream(), Vec::new());
    while let Some(chunk) = chunks.try_next().await.map_err(build_read_error)? {
        if body.len() + chunk.len() > max_bytes {
            return Err(build_size_error());
        }
        body.extend_from_slice(&chunk);
    }
    Ok(strip_byte_order_mark(body.into()))
}
