//! Inline steps: tool calls whose code is a closure of the durable function that requests them.

use serde::{Deserialize, Serialize};

use crate::{payloads::payloads, tool_error::ToolError};

/// The settings that a tool would have in its declaration. Zero selects the default.
///
/// It is also stored positionally, so no field may be skipped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct StepOptions {
    pub at_least_once: bool,
    pub requires_approval: bool,
    pub timeout_ms: u64,
    pub max_attempts: u32,
}

/// Marks a step's result that the function received before its commit, and so without its envelope.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EarlyResult {
    /// Used instead of the result's seq in the ids of the events that it causes.
    pub request_seq: u64,
    /// Used instead of the result's time.
    pub time_ms: u64,
}

payloads! {
    /// An attempt at a step has ended without a result, and another will follow.
    pub struct StepAttemptFailed {
        pub call_id: String,
        pub name: String,
        pub attempt: u32,
        pub error: ToolError,
        /// Absent if the closure was not called. The step then waits for code that matches the log.
        pub retry_in_ms: Option<u64>,
    }

    /// Gives an external algorithm a delivery, whose acknowledgement can carry its requests.
    pub struct AlgorithmWoken {}
}
