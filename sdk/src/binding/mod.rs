//! What the native modules of the Python and TypeScript SDKs share. Values are JSON text, and no
//! thread of the SDK calls the other runtime's code. `docs/bindings.md` describes the protocol.

mod logging;
mod protobuf_json;
mod queue;
mod tasks;
mod worker;

use std::time::Duration;

use serde_json::json;

pub use self::{
    protobuf_json::{decode_message, encode_message, get_method},
    queue::Queue,
    worker::Worker,
};
use crate::{Client, Result};

/// `ca_pem` is the certificate authority to trust instead of the system's.
pub fn connect_client(
    urls: Vec<String>,
    ca_pem: Option<&[u8]>,
    retry_timeout_ms: u64,
) -> Result<Client> {
    let client = match ca_pem {
        Some(pem) => Client::connect_trusting(urls, pem)?,
        None => Client::connect_any(urls)?,
    };
    Ok(client.with_patience(Duration::from_millis(retry_timeout_ms)))
}

/// `trace` is a `traceparent` and a `tracestate`.
pub fn apply_identity(
    mut client: Client,
    token: Option<&str>,
    tenant: Option<&str>,
    user: Option<&str>,
    trace: Option<(String, String)>,
) -> Client {
    if let Some(token) = token {
        client = client.with_token(token);
    }
    if let Some(tenant) = tenant {
        client = client.for_tenant(tenant);
    }
    if let Some(user) = user {
        client = client.for_user(user);
    }
    if let Some((traceparent, tracestate)) = trace {
        client = client.with_trace(traceparent, tracestate);
    }
    client
}

/// Gives a future without a value the JSON value `null`.
pub async fn return_null(future: impl Future<Output = Result<()>>) -> Result<String> {
    future.await.map(|()| "null".into())
}

/// Returns the JSON `{"value": ...}` or `{"error": {code, reason, message}}`.
pub fn encode_result(result: Result<String>) -> String {
    match result {
        Ok(value) => format!(r#"{{"value":{value}}}"#),
        Err(error) => {
            let code = format!("{:?}", error.code());
            let error =
                json!({"code": code, "reason": error.reason(), "message": error.to_string()});
            json!({"error": error}).to_string()
        }
    }
}
