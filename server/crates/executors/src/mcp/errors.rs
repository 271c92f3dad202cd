//! Decides from an error whether the MCP server may have executed a request.

use anyhow::anyhow;
use rmcp::{
    ServiceError,
    model::{ErrorCode, ErrorData},
    transport::{DynamicTransportError, streamable_http_client::StreamableHttpError},
};

/// The codes with which a server rejects a request before executing it.
const REJECTION_CODES: [ErrorCode; 6] = [
    ErrorCode::PARSE_ERROR,
    ErrorCode::INVALID_REQUEST,
    ErrorCode::METHOD_NOT_FOUND,
    ErrorCode::INVALID_PARAMS,
    ErrorCode::HEADER_MISMATCH,
    ErrorCode::MISSING_REQUIRED_CLIENT_CAPABILITY,
];
/// The official TypeScript SDK also uses `INVALID_PARAMS` for an invalid result, after the tool ran.
const RESULT_ERROR_PHRASES: [&str; 4] =
    ["tools/call result", "task creation result", "output validation", "structured content"];
/// The official SDKs and their examples answer an unknown session with one of these codes and
/// phrases. The HTTP status is not available with a JSON-RPC error.
const SESSION_ERROR_CODES: [i32; 3] = [-32000, -32001, -32600];
const SESSION_ERROR_PHRASES: [&str; 4] =
    ["no valid session id", "missing session id", "session not found", "server not initialized"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Disposition {
    /// The request was not executed, and a new connection may succeed.
    Undelivered,
    /// The server refused to execute the request.
    Rejected,
    /// The request may have been executed.
    Unknown,
}

pub fn classify_error(error: &ServiceError) -> Disposition {
    match error {
        ServiceError::McpError(error) => classify_rpc_error(error),
        ServiceError::TransportSend(transport_error) => {
            transport_error.error.downcast_ref().map_or(Disposition::Unknown, classify_http_error)
        }
        _ => Disposition::Unknown,
    }
}

/// rmcp itself creates `INTERNAL_ERROR` for a response stream that breaks.
fn classify_rpc_error(error: &ErrorData) -> Disposition {
    let message = error.message.to_lowercase();
    let contains_any = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    if error.code == ErrorCode::UNSUPPORTED_PROTOCOL_VERSION
        || SESSION_ERROR_CODES.contains(&error.code.0) && contains_any(&SESSION_ERROR_PHRASES)
    {
        Disposition::Undelivered
    } else if REJECTION_CODES.contains(&error.code) && !contains_any(&RESULT_ERROR_PHRASES) {
        Disposition::Rejected
    } else {
        Disposition::Unknown
    }
}

fn classify_http_error(error: &StreamableHttpError<reqwest::Error>) -> Disposition {
    match error {
        StreamableHttpError::Client(error) if error.is_connect() => Disposition::Undelivered,
        StreamableHttpError::Auth(_)
        | StreamableHttpError::AuthRequired(_)
        | StreamableHttpError::SessionExpired
        | StreamableHttpError::ReinitializationFailed(_) => Disposition::Undelivered,
        StreamableHttpError::InsufficientScope(_) => Disposition::Rejected,
        StreamableHttpError::HttpStatus(error) => classify_http_status(error.status),
        // rmcp reports most 4xx statuses only in this text.
        StreamableHttpError::UnexpectedServerResponse(text) => {
            let status = text.strip_prefix("HTTP ").and_then(|rest| rest.get(..3)?.parse().ok());
            status.map_or(Disposition::Unknown, classify_http_status)
        }
        _ => Disposition::Unknown,
    }
}

fn classify_http_status(status: u16) -> Disposition {
    match status {
        400 | 401 | 404 => Disposition::Undelivered,
        // Proxies send these for a request that they have forwarded.
        408 | 424 | 499 => Disposition::Unknown,
        402..500 => Disposition::Rejected,
        _ => Disposition::Unknown,
    }
}

/// Whether the next request needs a new connection.
pub fn should_reconnect(error: &ServiceError) -> bool {
    match classify_error(error) {
        Disposition::Undelivered => true,
        Disposition::Rejected => false,
        Disposition::Unknown => {
            matches!(
                error,
                ServiceError::TransportSend(_)
                    | ServiceError::TransportClosed
                    | ServiceError::ResponseTooLarge { .. }
            )
        }
    }
}

pub fn get_cause(error: ServiceError) -> anyhow::Error {
    match error {
        ServiceError::TransportSend(error) => get_transport_cause(error),
        ServiceError::ResponseTooLarge { max_line_length } => {
            anyhow!("the response is over the limit of {max_line_length} bytes")
        }
        error => error.into(),
    }
}

/// rmcp's own text consists mostly of type names, and omits the sources of an HTTP client's error.
pub fn get_transport_cause(error: DynamicTransportError) -> anyhow::Error {
    match error.error.downcast::<StreamableHttpError<reqwest::Error>>().map(|boxed| *boxed) {
        // A URL's query may hold a key.
        Ok(StreamableHttpError::Client(error)) => error.without_url().into(),
        Ok(error) => error.into(),
        Err(error) => anyhow!(error),
    }
}
