//! The payloads of a session's events.

use serde::{Deserialize, Serialize};

pub use crate::history_reference::History;
use crate::{
    Json,
    model::{Message, Part, Role},
    outcome::{Budget, OutcomeKind},
    v1,
};

/// The prefix of a session's `algo`. Its agent's algorithm follows it.
pub const ALGO_PREFIX: &str = "aaa.session:";

/// The maximum number of messages that wait for a turn of one session.
pub const MAX_QUEUED_MESSAGES: usize = 64;
/// The prefix of the `name` of a steered message in a model request. The seq of its
/// `runlog.session.queued` follows it.
const STEERED_NAME_PREFIX: &str = "runlog-steer-";

/// Returns the run id of the session's turn at index `turn`.
pub fn turn_run_id(session_id: &str, turn: u64) -> String {
    format!("{session_id}:t{turn}")
}

/// The input of a session's own run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionInput {
    pub inner: String,
    pub title: String,
    pub turn_budget: Budget,
    /// Overrides the agent's model in every turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
}

/// The session was created again with another agent file, which its later turns use.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionRedefined {
    /// `None` means the stored agent with the session's agent name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<Json>,
}

/// The size of all the turns before a message.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HistorySize {
    pub messages: usize,
    /// An upper bound.
    pub tokens: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionMessage {
    pub turn: u64,
    pub text: String,
    pub nonce: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Part>,
    /// Set by the server.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub history: Option<HistorySize>,
    /// The seq of its `runlog.session.queued`, if it waited for its turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub queued_seq: Option<u64>,
}

/// What happens to a session's message that arrives before the earlier ones have their replies.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum OnBusy {
    /// The message is refused.
    #[default]
    Reject,
    /// It starts a turn after the earlier messages.
    Enqueue,
    /// It cancels the earlier turns, and starts a turn.
    Interrupt,
    /// It joins the running turn at its next model call, or else starts a turn.
    Steer,
}

impl OnBusy {
    /// Returns `None` if `value` is unspecified.
    pub fn from_wire(value: v1::OnBusy) -> Option<Self> {
        match value {
            v1::OnBusy::Unspecified => None,
            v1::OnBusy::Reject => Some(Self::Reject),
            v1::OnBusy::Enqueue => Some(Self::Enqueue),
            v1::OnBusy::Interrupt => Some(Self::Interrupt),
            v1::OnBusy::Steer => Some(Self::Steer),
        }
    }
}

/// A message that is stored, and waits to start a turn or to join one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionQueued {
    pub text: String,
    pub nonce: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Part>,
    pub on_busy: OnBusy,
}

/// The message at `queued_seq` was added to the model request at `request_seq` of `run_id`, which is
/// the turn or one of its descendants.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionSteered {
    pub turn: u64,
    pub text: String,
    pub nonce: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub attachments: Vec<Part>,
    pub queued_seq: u64,
    pub run_id: String,
    pub request_seq: u64,
}

impl SessionSteered {
    pub fn to_message(&self) -> Message {
        Message {
            name: Some(format!("{STEERED_NAME_PREFIX}{}", self.queued_seq)),
            parts: self.attachments.clone(),
            ..Message::new(Role::User, &self.text)
        }
    }
}

/// Returns the `queued_seq` of the steered message that has this `name`.
pub fn parse_steered_name(name: &str) -> Option<u64> {
    name.strip_prefix(STEERED_NAME_PREFIX)?.parse().ok()
}

/// A message answered the question `call_id` of `run_id`, which is the turn or one of its
/// descendants.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionAnswered {
    pub turn: u64,
    pub text: String,
    pub nonce: String,
    pub run_id: String,
    pub call_id: String,
}

impl From<SessionMessage> for Message {
    fn from(message: SessionMessage) -> Self {
        Self { parts: message.attachments, ..Self::new(Role::User, message.text) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SessionReply {
    pub turn: u64,
    pub text: String,
    pub kind: OutcomeKind,
    pub reason: Option<String>,
    pub run_id: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_id: Option<String>,
}

/// Returns the display text of an outcome's `value`: its `text`, `answer` or `candidate` field, or
/// else the whole value.
pub fn answer_text(value: &Json) -> String {
    #[derive(Deserialize)]
    struct TextFields {
        text: Option<Json>,
        answer: Option<Json>,
        candidate: Option<Json>,
    }
    let fields = value.decode::<TextFields>().ok().filter(|_| value.is_object());
    let text_field = fields.and_then(|fields| fields.text.or(fields.answer).or(fields.candidate));
    text_field.as_ref().unwrap_or(value).to_text()
}
