//! The payloads of pausing, of budget changes and of retries.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Json, outcome::Budget, payloads::payloads};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum PauseReason {
    Operator,
    /// Its budget is exhausted, and has `on_exhausted: pause`.
    Budget,
    /// It was imported, and has not been resumed. No event has this reason.
    Import,
}

impl fmt::Display for PauseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

payloads! {
    /// The run and its descendants start no call until `runlog.run.resumed`.
    pub struct RunPaused {
        pub reason: PauseReason,
        /// The exhausted limit, or the paused agent.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub message: Option<String>,
        /// The user who paused it, or else the name of the credential.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub by: Option<String>,
    }

    pub struct RunResumed {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub by: Option<String>,
    }

    pub struct BudgetChanged {
        /// The complete new budget.
        pub budget: Budget,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub by: Option<String>,
    }

    /// Appended to a run that has ended.
    pub struct RunRetried {
        /// The id of the retry.
        pub run_id: String,
    }

    pub struct RetryOrigin {
        /// The run that is retried.
        pub run_id: String,
        /// When the retry started. Its copied events have their original times.
        pub started_at_ms: u64,
    }

    /// Replaces an event that a fork or a retry did not copy, so that later events keep their seqs.
    pub struct EventOmitted {
        #[serde(rename = "type")]
        pub event_type: String,
    }

    /// The original of this retried call had started, so it needs approval if it is at most once.
    pub struct ToolRepeated {}

    /// Where a run finds the results that it reuses instead of making their calls.
    pub struct ReuseScope {
        /// The run whose log has them: this one, or an ancestor.
        pub run_id: String,
        /// The prefix of the keys of this run's results.
        pub prefix: String,
    }

    /// A call or child of the retried tree. The next request with the same `key` uses it.
    pub struct ResultKept {
        pub key: String,
        /// The event that is recorded for the request: its result, or `runlog.tool.repeated`.
        /// Empty if the request is only executed again.
        #[serde(rename = "type")]
        pub event_type: String,
        pub data: Json,
    }

    /// The request that caused this event has used the `runlog.result.kept` at `seq`.
    pub struct ResultReused {
        pub key: String,
        pub seq: u64,
    }
}
