//! The history that clients and workers observed, which is checked against the logs at the end.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use runlog_proto::{model::Usage, v1};
use runlog_sdk::RunUpdate;

use super::{environment::Millis, erasure::Erasure, observer::RunKey};

#[derive(Default)]
pub struct History {
    /// Every event that was acknowledged or streamed.
    pub events: Vec<v1::Event>,
    /// The events and previews of each finished watch.
    pub watches: Vec<(RunKey, Vec<RunUpdate>)>,
    /// The ids of events that were rejected.
    pub rejected_events: Vec<(RunKey, String)>,
    /// The ended runs, as a server returned them.
    pub ended_runs: Vec<v1::Run>,
    /// By tenant: the events that its subscription delivered.
    pub subscription_events: BTreeMap<String, Vec<v1::Event>>,
    /// Acknowledged approval decisions: the call's id, and whether it was granted.
    pub approval_decisions: Vec<(RunKey, String, bool)>,
    /// By session and nonce: the last response to each concurrent message, which has its reply.
    pub message_responses: BTreeMap<(RunKey, String), v1::SendMessageResponse>,
    pub attempts: Vec<Attempt>,
    pub forks: Vec<Fork>,
    pub imports: Vec<Import>,
    /// The erasure that was acknowledged.
    pub erasure: Option<Erasure>,
    /// The length of each log at the moment of the policy change.
    pub log_lengths_at_change: Option<BTreeMap<RunKey, u64>>,
    /// The tenants that have the changed agent, and the turns that were sent after that.
    pub redefined_tenants: BTreeSet<&'static str>,
    pub turns_after_change: BTreeSet<RunKey>,
    /// By worker: the intervals in which it received every message from a server that could reach
    /// the store.
    pub connected_intervals: BTreeMap<String, Vec<Range<Millis>>>,
}

impl History {
    pub fn count_previews(&self) -> usize {
        let updates = self.watches.iter().flat_map(|(_, updates)| updates);
        updates.filter(|update| matches!(update, RunUpdate::Preview(_))).count()
    }
}

pub struct Fork {
    pub key: RunKey,
    /// The length of its source's log before the request.
    pub source_length: u64,
}

pub struct Import {
    pub key: RunKey,
    /// The length of its source's log before the export.
    pub source_length: u64,
    pub source_stopped: bool,
}

/// A task that a worker began. Its effect, or its cost, counts from that moment.
pub struct Attempt {
    pub worker: String,
    pub started_at: Millis,
    pub task: v1::Task,
    /// The task's event.
    pub event: v1::Event,
    pub billed_usage: Usage,
    /// The text that the worker streamed.
    pub deltas: Vec<String>,
    /// What the worker reported.
    pub outcome: Option<v1::task_result::Outcome>,
    pub receipt: Option<v1::ReceiptStatus>,
}
