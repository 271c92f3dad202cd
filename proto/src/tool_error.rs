//! The error of a failed call.

use serde::{Deserialize, Serialize};

use crate::{Json, payloads::payloads};

payloads! {
    pub struct ToolError {
        #[serde(rename = "type")]
        pub error_type: String,
        pub message: String,
        /// This and `details` are for people and programs. No model is shown them.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub traceback: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub details: Option<Json>,
    }
}
