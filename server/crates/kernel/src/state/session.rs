//! The conversation state in the records of a session and its turns. It is a reference and a few
//! counts, so its size does not grow with the number of turns.

use runlog_proto::{
    catalog::Budget,
    model::Resume,
    session::{History, HistorySize, OnBusy, turn_run_id},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Session {
    pub title: String,
    pub turn_budget: Budget,
    pub turn_count: u64,
    /// The token bound of the last turn's message, while that turn has no reply.
    pub pending_message_tokens: Option<u64>,
    /// The message count and token bound of the successful turns.
    pub message_count: usize,
    pub token_bound: u64,
    pub summary_seq: Option<u64>,
    /// The provider's state id for those turns.
    pub state_id: Option<String>,
    /// The seq of the latest message, and the size of all the turns before it.
    #[serde(default)]
    pub history: Option<(u64, HistorySize)>,
    /// The model that the session was created with, in place of its agent's.
    #[serde(default)]
    pub model: Option<String>,
    /// The seq of the latest `runlog.session.redefined`.
    #[serde(default)]
    pub agent_seq: Option<u64>,
    /// The messages that wait to start a turn or to join one, oldest first.
    #[serde(default)]
    pub queue: Vec<QueueEntry>,
    /// The `queued_seq` of each message that has joined the latest turn.
    #[serde(default)]
    pub steered_seqs: Vec<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct QueueEntry {
    /// The seq of its `runlog.session.queued`.
    pub seq: u64,
    pub on_busy: OnBusy,
}

impl Session {
    /// The run id of the turn that has no reply yet.
    pub fn get_active_run_id(&self, session_id: &str) -> Option<String> {
        self.pending_message_tokens.map(|_| turn_run_id(session_id, self.turn_count - 1))
    }

    /// Whether any message has no reply yet.
    pub fn is_busy(&self) -> bool {
        self.pending_message_tokens.is_some() || !self.queue.is_empty()
    }

    /// The queued message that starts the next turn, unless a turn is running.
    pub fn find_startable_message(&self) -> Option<QueueEntry> {
        self.queue.first().copied().filter(|_| self.pending_message_tokens.is_none())
    }

    pub fn has_queued(&self, on_busy: OnBusy) -> bool {
        self.queue.iter().any(|entry| entry.on_busy == on_busy)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Turn {
    pub history: History,
    pub token_bound: u64,
    pub resume: Option<Resume>,
    /// The provider's state id for the turn's latest main reply.
    pub state_id: Option<String>,
    /// The session may have messages to add to the next model request. If false, it is not read.
    #[serde(default)]
    pub may_be_steered: bool,
}

impl Turn {
    pub fn count_history_messages(&self) -> usize {
        self.history.full_messages.max(self.history.messages)
    }
}

/// The value of a nonce's key.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SentMessage {
    /// 0 for a message that is queued.
    pub turn: u64,
    /// The seq of the event that recorded `status`.
    pub seq: u64,
    #[serde(default)]
    pub status: MessageStatus,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum MessageStatus {
    #[default]
    Started,
    Queued,
    Steered,
    Answered,
}
