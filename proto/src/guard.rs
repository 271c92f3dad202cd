//! Guard requests and results, and the events that record them.

use std::collections::{BTreeMap, BTreeSet};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use crate::{
    Money, Rates,
    model::{Part, Usage},
    payloads::payloads,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// A message that is about to be sent to a model, or the text of its attachment.
    Input,
    /// The text of a model's reply.
    Output,
    /// A tool's arguments.
    ToolCall,
    /// What a tool returned, or its error.
    ToolResult,
}

impl Stage {
    pub fn name(self) -> &'static str {
        match self {
            Self::Input => "input",
            Self::Output => "output",
            Self::ToolCall => "tool_call",
            Self::ToolResult => "tool_result",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mode {
    #[default]
    Enforce,
    /// Verdicts are recorded, and not acted on.
    Observe,
}

/// Ordered from least to most restrictive.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    #[default]
    Allow,
    /// Only recorded.
    Flag,
    /// Blocks a tool call.
    Redact,
    /// Blocks anything but a tool call.
    Approve,
    Block,
}

/// The result of a guard check.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    pub action: Action,
    #[serde(default)]
    pub categories: BTreeSet<String>,
    /// By category.
    #[serde(default)]
    pub scores: BTreeMap<String, f64>,
    /// With `redact`: the replacement text.
    #[serde(default)]
    pub text: Option<String>,
}

impl Finding {
    pub fn allow() -> Self {
        Self::default()
    }

    pub fn new(action: Action, category: impl Into<String>) -> Self {
        Self { action, categories: [category.into()].into(), ..Self::default() }
    }

    pub fn redact(category: impl Into<String>, text: impl Into<String>) -> Self {
        Self { text: Some(text.into()), ..Self::new(Action::Redact, category) }
    }
}

payloads! {
    /// The data of a guard's task. It is never logged.
    pub struct GuardCheck {
        pub stage: Stage,
        /// Arguments, and a result that is not a string, are JSON with sorted keys.
        pub text: String,
        /// The tool's name, at the `tool_call` and `tool_result` stages.
        pub tool: Option<String>,
        /// Whether the message has attachments. Each text attachment is checked separately.
        pub has_media: bool,
    }

    pub struct GuardVerdict {
        pub guard: String,
        pub version: String,
        pub stage: Stage,
        pub mode: Mode,
        pub action: Action,
        pub categories: BTreeSet<String>,
        pub scores: BTreeMap<String, f64>,
        /// The hash of the checked content, salted per run.
        pub hash: String,
        pub error: Option<String>,
        /// The token usage of a judge.
        #[serde(serialize_with = "serialize_usage")]
        pub usage: Usage,
        pub cost: Money,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub rates: Vec<Rates>,
        pub tool: Option<String>,
    }

    /// The cost of a reply that was not logged, because a guard blocked it or the run ended first.
    pub struct LlmWithheld {
        pub tag: String,
        pub request: String,
        pub usage: Usage,
        pub cost: Option<Money>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub rates: Vec<Rates>,
    }

    /// A response that a provider stores and no logged reply references. Logged so that erasure can
    /// find it.
    pub struct StateUnused {
        pub state_id: String,
    }

    /// Replaces the text of the task or the session message at `seq` wherever that text is reused.
    pub struct TaskRedacted {
        pub seq: u64,
        pub text: String,
        /// Replaces the message's attachments. Absent in a log that predates this field.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub attachments: Option<Vec<Part>>,
    }
}

/// Returns the id of the `runlog.llm.redacted` event that replaces `request`, if one exists.
pub fn redacted_id(request: &str) -> String {
    [request, ":guard:redacted"].concat()
}

fn serialize_usage<S: Serializer>(usage: &Usage, serializer: S) -> Result<S::Ok, S::Error> {
    match *usage == Usage::default() {
        true => serde_json::Map::new().serialize(serializer),
        false => usage.serialize(serializer),
    }
}

/// The id of the `runlog.task.redacted` for the start or the session message at `seq`.
pub fn task_redacted_id(run_id: &str, seq: u64) -> String {
    format!("{run_id}:guard:task:{seq}")
}
