//! The payloads of validation, and of the events in which built-in algorithms record decisions.

use serde::{Deserialize, Serialize};

use crate::{Json, payloads::payloads, tool_error::ToolError};

fn default_validator() -> String {
    "default".into()
}

payloads! {
    pub struct ValidateRequested {
        pub candidate: String,
        #[serde(default = "default_validator")]
        pub validator: String,
        #[serde(default = "Json::empty_object")]
        pub context: Json,
    }

    pub struct ValidateCompleted {
        pub verdict: Verdict,
    }

    #[serde(deny_unknown_fields)]
    pub struct Verdict {
        pub ok: bool,
        /// For the model that wrote the candidate.
        #[serde(default)]
        pub feedback: String,
        #[serde(default)]
        pub score: Option<f64>,
    }

    #[serde(deny_unknown_fields)]
    pub struct Plan {
        pub steps: Vec<PlanStep>,
    }

    #[serde(deny_unknown_fields)]
    pub struct PlanStep {
        pub id: String,
        pub description: String,
        pub depends_on: Vec<String>,
    }

    pub struct PlanKept {
        /// Why the review could not be used.
        pub reason: String,
    }

    pub struct TaskStarted {
        pub step_id: String,
        pub child_run_id: String,
    }

    pub struct RouteSelected {
        pub route: String,
    }

    pub struct NodeSkipped {
        pub node_id: String,
    }

    /// An expression failed, so the node, or one of its items, made no call.
    pub struct NodeFailed {
        pub node_id: String,
        pub index: Option<u32>,
        pub error: ToolError,
    }

    pub struct MapStarted {
        pub node_id: String,
        /// The parts of the input and of earlier results that every item's call refers to.
        pub shared: Json,
    }

    /// A page of the list that a node maps over.
    pub struct MapItems {
        pub node_id: String,
        pub offset: u32,
        pub total: u32,
        pub items: Vec<Json>,
    }

    /// The results of the items from `offset` on. A page is logged when its last item has ended.
    pub struct MapResults {
        pub node_id: String,
        pub offset: u32,
        /// The event that ended each item.
        pub seqs: Vec<u64>,
        /// Null for an item that failed. Left out if together they are over 1 MiB.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub results: Option<Vec<Json>>,
        /// The indexes, in the whole list, of the items that failed.
        pub failed: Vec<u32>,
    }

    pub struct FsmTransitioned {
        pub from: String,
        pub to: String,
        pub on: String,
    }

    pub struct FsmIgnored {
        pub state: String,
        pub event: String,
    }
}

impl Verdict {
    pub fn accept() -> Self {
        Self { ok: true, feedback: String::new(), score: None }
    }

    pub fn reject(feedback: impl Into<String>) -> Self {
        Self { ok: false, feedback: feedback.into(), score: None }
    }

    /// Parses a validator's response: a verdict, or a bare boolean.
    pub fn read(response: &Json) -> Result<Self, serde_json::Error> {
        response.decode::<bool>().map(Self::from).or_else(|_| response.decode())
    }
}

impl From<bool> for Verdict {
    fn from(ok: bool) -> Self {
        if ok { Self::accept() } else { Self::reject("the validator rejected the candidate") }
    }
}
