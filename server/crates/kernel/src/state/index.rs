//! The records through which servers find work without scanning runs.

use std::sync::Arc;

use bytes::Bytes;
use runlog_common::{
    Millis,
    kv::{Key, entry_kind::EntryKind},
};
use runlog_proto::catalog::Ledger;
use serde::{Deserialize, Serialize};

use super::{
    call::CallKey,
    keys::{GroupKey, RunKey, ScheduleKey},
    lane::Lane,
};

/// A job that any server can execute at its due time. It is encoded in its timer index key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ScheduledJob {
    /// Fire a run's due internal timers.
    #[serde(rename = "Run")]
    FireRunTimers(RunKey),
    /// Remove the blob at this key, unless an event references it.
    #[serde(rename = "Sweep")]
    DeleteStagedBlob(Bytes),
    /// Remove the remaining keys of a deleted group.
    DropGroup(GroupKey),
    /// Delete a subscription, unless its reader has renewed it.
    #[serde(rename = "Expire")]
    ExpireSubscription(GroupKey),
    /// Resume the unfinished erasures.
    #[serde(rename = "Erase")]
    ResumeErasures,
    /// Remove the rows that an import or a fork wrote for this run, if it is still incomplete.
    #[serde(rename = "Abandon")]
    CleanUpImport { run: RunKey, import_token: u64 },
    /// Start a turn for the first queued message of this session.
    StartQueuedTurn(RunKey),
    /// Start the runs that this schedule has due.
    FireSchedule(ScheduleKey),
    /// Continue a bulk operation whose server has stopped, or delete one that has ended.
    CheckBulkOperation { tenant: Arc<str>, id: String },
}

/// The value of a timer index key.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TimerIndexEntry {
    /// The server that wrote the entry has priority, which avoids conflicts between servers.
    pub server_id: u64,
    /// The id of the root run, if the job belongs to a run.
    pub root: Option<Arc<str>>,
}

/// The purpose of one of a run's internal timers.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum InternalTimer {
    Call(CallKey),
    /// The timer set at this seq.
    Timer(u64),
    Deadline,
    /// Work that did not fit in the transition that caused it.
    Continue,
}

impl InternalTimer {
    pub fn to_entry_key(self, due_at: Millis) -> Key {
        let timer_id = match self {
            Self::Call(call) => call.to_tuple(),
            Self::Timer(seq) => (100, seq),
            Self::Deadline => (101, 0),
            Self::Continue => (102, 0),
        };
        EntryKind::InternalTimer.build_key((due_at, timer_id))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Timer {
    /// The id and seq of `runlog.timer.set`.
    pub id: String,
    pub seq: u64,
    pub kind: String,
    pub due_at: Millis,
}

/// The value of a queue's key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QueuedCall {
    pub run: RunKey,
    pub root: Arc<str>,
    pub call: CallKey,
    pub attempt_kind: AttemptKind,
    #[serde(default)]
    pub lane: Lane,
    /// Present for a call to a model.
    #[serde(default)]
    pub demand: Option<ModelDemand>,
}

/// What a model call is expected to use. An amount is 0 if no limit needs it.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ModelDemand {
    pub user_hash: Option<u64>,
    pub input_tokens: u64,
    /// The prompt and a long reply.
    pub spend: Ledger,
}

/// Whether an attempt is the first, a retry or the last. A call's last attempt shares its worker
/// with no other retry, so that a call that crashes workers cannot exhaust other calls' attempts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum AttemptKind {
    #[serde(rename = "Unknown")]
    First,
    #[serde(rename = "Repeated")]
    Retry,
    Last,
}

impl AttemptKind {
    /// The kind of the next attempt of a call that has made `attempt_count` of `max_attempts`
    /// attempts.
    pub fn from_attempt_count(attempt_count: u32, max_attempts: u32) -> Self {
        match attempt_count {
            0 => Self::First,
            count if count + 1 < max_attempts => Self::Retry,
            _ => Self::Last,
        }
    }
}

/// The value of a worker's key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WorkerSessionRecord {
    pub session: u64,
    /// Whether the worker runs in a server's process, and so stops with it.
    pub is_built_in: bool,
}
