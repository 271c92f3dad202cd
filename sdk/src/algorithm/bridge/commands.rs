//! What the SDK tells a foreign runtime.

use serde::Serialize;

use crate::{Json, catalog::ToolError};

/// A command of a [`Bridge`](super::Bridge). A binding can convert its fields, or serialize it to
/// the JSON that `docs/bindings.md` describes.
#[derive(Debug, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Command {
    Start {
        instance: u64,
        number: u64,
        agent: String,
        run_id: String,
        tenant: String,
        meta: Json,
        input: Json,
        time_ms: u64,
        replaying: bool,
    },
    Resolve {
        instance: u64,
        number: u64,
        handle: u64,
        time_ms: u64,
        replaying: bool,
        #[serde(flatten)]
        result: Resolution,
    },
    RunStep {
        instance: u64,
        handle: u64,
        task: u64,
        arguments: Json,
        /// Whether `arguments` is another text than the function has requested.
        changed: bool,
        attempt: u32,
        idempotency_key: String,
        user: String,
        #[serde(skip_serializing_if = "String::is_empty")]
        traceparent: String,
        #[serde(skip_serializing_if = "String::is_empty")]
        tracestate: String,
    },
    CancelStep {
        task: u64,
    },
    Stop {
        instance: u64,
    },
}

/// The result of a request.
#[derive(Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Resolution {
    Value(Json),
    Error(Box<ToolError>),
}
