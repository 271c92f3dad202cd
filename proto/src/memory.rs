//! The payloads of `aaa.memory.*`. They have no scope field: the scope is the run's tenant and
//! user.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Money, model::Usage, tool_error::ToolError};

pub const DEFAULT_RECALLED: usize = 5;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum MemoryOp {
    Recall,
    Remember,
    Forget,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryRequested {
    pub op: MemoryOp,
    #[serde(default = "default_tag")]
    pub tag: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub query: Option<String>,
    /// The maximum number of items to recall. The default is [`DEFAULT_RECALLED`].
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub k: Option<usize>,
    /// Values that an item's `kind`, or a field of its `meta`, must equal.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    pub filters: Map<String, Value>,
    /// Recalls only what was valid at this time, in ISO 8601.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub as_of: Option<String>,
    /// The entries to store, for `remember`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub entries: Vec<MemoryEntry>,
    /// The ids to delete, for `forget`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub ids: Vec<String>,
}

fn default_tag() -> String {
    "main".into()
}

impl MemoryRequested {
    fn new(op: MemoryOp) -> Self {
        let (query, k, filters, as_of, entries, ids) = Default::default();
        Self { op, tag: default_tag(), query, k, filters, as_of, entries, ids }
    }

    pub fn recall(query: impl Into<String>) -> Self {
        Self { query: Some(query.into()), ..Self::new(MemoryOp::Recall) }
    }

    pub fn remember(entries: Vec<MemoryEntry>) -> Self {
        Self { entries, ..Self::new(MemoryOp::Remember) }
    }

    pub fn forget(ids: Vec<String>) -> Self {
        Self { ids, ..Self::new(MemoryOp::Forget) }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MemoryKind {
    #[default]
    Fact,
    Episode,
    Profile,
    Procedure,
    Document,
}

/// A memory as it is written.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryEntry {
    pub text: String,
    /// The role of the text's author.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub role: Option<String>,
    #[serde(default)]
    pub kind: MemoryKind,
    /// Replaces the memory that has this id in the same scope.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// When it became true, in ISO 8601.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time: Option<String>,
    /// When it stopped being true.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub until: Option<String>,
    #[serde(default)]
    pub meta: Map<String, Value>,
}

impl MemoryEntry {
    pub fn fact(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }
}

/// A memory as it is recalled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MemoryItem {
    pub id: String,
    pub text: String,
    #[serde(default)]
    pub kind: MemoryKind,
    pub score: Option<f64>,
    pub created_at: Option<String>,
    pub valid_at: Option<String>,
    pub invalid_at: Option<String>,
    #[serde(default)]
    pub meta: Map<String, Value>,
}

/// The value of a memory task's result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "an object with `items`, `ids` or `deleted`")]
pub enum MemoryAnswer {
    Recalled {
        /// Best match first.
        items: Vec<MemoryItem>,
    },
    Remembered {
        ids: Vec<String>,
        /// Whether the entries are accepted but cannot be recalled yet.
        #[serde(default)]
        pending: bool,
        /// The usage that the store reported. No budget counts it.
        #[serde(default)]
        usage: Usage,
        #[serde(default)]
        cost: Money,
    },
    Forgotten {
        deleted: usize,
    },
}

impl MemoryAnswer {
    pub fn remembered(ids: Vec<String>) -> Self {
        Self::Remembered { ids, pending: false, usage: Usage::default(), cost: Money::default() }
    }

    /// The operation that this is the result of.
    pub fn op(&self) -> MemoryOp {
        match self {
            Self::Recalled { .. } => MemoryOp::Recall,
            Self::Remembered { .. } => MemoryOp::Remember,
            Self::Forgotten { .. } => MemoryOp::Forget,
        }
    }
}

/// Logged before an at-most-once write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryStarted {
    pub op: MemoryOp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryCompleted {
    pub op: MemoryOp,
    pub tag: String,
    #[serde(flatten)]
    pub answer: MemoryAnswer,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct MemoryFailed {
    pub op: MemoryOp,
    pub tag: String,
    pub error: ToolError,
}
