//! How a model request refers to a session's history.

use serde::{Deserialize, Serialize};

/// A reference in a model request to a session's turns before `next_seq`. [`crate::history`] builds
/// their messages, which are inserted after the request's leading system messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub session_id: String,
    /// Distinguishes the session from a deleted one with the same id.
    pub incarnation: String,
    pub next_seq: u64,
    /// Twice the number of those turns that succeeded.
    pub messages: usize,
    /// The seq of the session's latest `aaa.session.summary`.
    pub summary_seq: Option<u64>,
    /// The message count of all those turns, including tool calls. 0 in a request of store formats
    /// 1 to 3, which has only the message and the reply of each successful turn.
    #[serde(default)]
    pub full_messages: usize,
}
