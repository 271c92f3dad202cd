//! A gRPC status as an HTTP response.

use std::time::Duration;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::{HeaderValue, StatusCode, header};
use runlog_common::error::Error;
use serde_json::{Value, json};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use crate::grpc::convert_error;

#[derive(Debug)]
pub struct ApiError {
    status: Status,
    http_status: StatusCode,
}

/// Returns the name of `code` in the gRPC specification, and its HTTP status.
fn describe_code(code: Code) -> (&'static str, StatusCode) {
    match code {
        Code::InvalidArgument => ("INVALID_ARGUMENT", StatusCode::BAD_REQUEST),
        Code::OutOfRange => ("OUT_OF_RANGE", StatusCode::BAD_REQUEST),
        Code::Unauthenticated => ("UNAUTHENTICATED", StatusCode::UNAUTHORIZED),
        Code::PermissionDenied => ("PERMISSION_DENIED", StatusCode::FORBIDDEN),
        Code::NotFound => ("NOT_FOUND", StatusCode::NOT_FOUND),
        Code::AlreadyExists => ("ALREADY_EXISTS", StatusCode::CONFLICT),
        Code::Aborted => ("ABORTED", StatusCode::CONFLICT),
        Code::FailedPrecondition => ("FAILED_PRECONDITION", StatusCode::CONFLICT),
        Code::ResourceExhausted => ("RESOURCE_EXHAUSTED", StatusCode::TOO_MANY_REQUESTS),
        Code::Unimplemented => ("UNIMPLEMENTED", StatusCode::NOT_IMPLEMENTED),
        Code::Unavailable => ("UNAVAILABLE", StatusCode::SERVICE_UNAVAILABLE),
        Code::DeadlineExceeded => ("DEADLINE_EXCEEDED", StatusCode::GATEWAY_TIMEOUT),
        Code::DataLoss => ("DATA_LOSS", StatusCode::INTERNAL_SERVER_ERROR),
        Code::Ok | Code::Cancelled | Code::Unknown | Code::Internal => {
            ("INTERNAL", StatusCode::INTERNAL_SERVER_ERROR)
        }
    }
}

impl From<Status> for ApiError {
    fn from(status: Status) -> Self {
        Self { http_status: describe_code(status.code()).1, status }
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        convert_error(error).into()
    }
}

impl ApiError {
    /// For a fault for which HTTP has a more specific status than gRPC.
    pub fn with_http_status(self, http_status: StatusCode) -> Self {
        Self { http_status, ..self }
    }

    pub fn status(&self) -> &Status {
        &self.status
    }

    fn get_retry_delay(&self) -> Option<Duration> {
        self.status.get_details_retry_info()?.retry_delay
    }

    pub fn to_json(&self) -> Value {
        let info = self.status.get_details_error_info();
        let (reason, metadata) = info.map(|info| (info.reason, info.metadata)).unwrap_or_default();
        let mut error = json!({
            "status": self.http_status.as_u16(),
            "code": describe_code(self.status.code()).0,
            "reason": reason,
            "message": self.status.message(),
            "metadata": metadata,
        });
        if let Some(delay) = self.get_retry_delay() {
            error["retry_after_ms"] = (delay.as_micros().div_ceil(1_000) as u64).into();
        }
        json!({"error": error})
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.http_status, Json(self.to_json())).into_response();
        let headers = response.headers_mut();
        if let Some(delay) = self.get_retry_delay() {
            headers.insert(header::RETRY_AFTER, (delay.as_secs_f64().ceil() as u64).into());
        }
        if self.http_status == StatusCode::UNAUTHORIZED {
            headers.insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

/// For a response to a call that another caller may have answered since it was listed.
pub fn ignore_not_pending<T>(result: Result<T, Status>) -> Result<(), Status> {
    let Err(status) = result else { return Ok(()) };
    match status.get_details_error_info() {
        Some(info) if info.reason == "NOT_PENDING" => Ok(()),
        _ => Err(status),
    }
}
