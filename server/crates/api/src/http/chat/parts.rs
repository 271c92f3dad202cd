//! The parts of a UI message, and the chunks that bring a client's copy up to date.
//!
//! A message is sent as a single step. `reset-step` therefore clears all of it, which both retracts
//! text and lets a response begin without knowing what the client has already.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use runlog_proto::{
    Json,
    catalog::{Outcome, OutcomeKind},
};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TextKind {
    Text,
    Reasoning,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum TextState {
    Streaming,
    Done,
}

#[derive(Serialize)]
pub struct TextPart {
    #[serde(rename = "type")]
    pub kind: TextKind,
    pub text: String,
    pub state: TextState,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ToolState {
    InputAvailable,
    ApprovalRequested,
    ApprovalResponded,
    OutputAvailable,
    OutputError,
    OutputDenied,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolPart {
    /// [`TOOL_TYPE_PREFIX`], and then the tool's name.
    #[serde(rename = "type")]
    pub part_type: String,
    pub tool_call_id: String,
    pub tool_metadata: ToolMetadata,
    pub state: ToolState,
    pub input: Json,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_text: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval: Option<Approval>,
    /// False only for a pending question, whose output the client supplies.
    pub provider_executed: bool,
}

pub const TOOL_TYPE_PREFIX: &str = "tool-";

/// Identifies the call in RPCs.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ToolMetadata {
    pub run_id: String,
    pub call_id: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Approval {
    pub id: String,
    pub request_reason: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approved: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "file", rename_all = "camelCase")]
pub struct FilePart {
    pub media_type: String,
    pub url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub filename: Option<String>,
}

#[derive(Serialize)]
#[serde(untagged)]
pub enum Part {
    Text(TextPart),
    Tool(Box<ToolPart>),
    File(FilePart),
}

impl Part {
    pub fn from_text(text: String) -> Self {
        Self::Text(TextPart { kind: TextKind::Text, text, state: TextState::Done })
    }
}

/// The metadata of a turn that has ended. It omits the reason, which can quote a provider's
/// response.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MessageMetadata {
    pub outcome: OutcomeKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error_type: Option<String>,
}

impl From<&Outcome> for MessageMetadata {
    fn from(outcome: &Outcome) -> Self {
        Self { outcome: outcome.kind, error_type: outcome.find_error_type().map(String::from) }
    }
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "kebab-case", rename_all_fields = "camelCase")]
pub enum Chunk<'a> {
    Start {
        message_id: &'a str,
    },
    ResetStep,
    TextStart {
        id: &'a str,
    },
    TextDelta {
        id: &'a str,
        delta: &'a str,
    },
    TextEnd {
        id: &'a str,
    },
    ReasoningStart {
        id: &'a str,
    },
    ReasoningDelta {
        id: &'a str,
        delta: &'a str,
    },
    ReasoningEnd {
        id: &'a str,
    },
    ToolInputAvailable {
        tool_call_id: &'a str,
        tool_name: &'a str,
        tool_metadata: &'a ToolMetadata,
        input: &'a Json,
        provider_executed: bool,
    },
    ToolApprovalRequest {
        tool_call_id: &'a str,
        approval_id: &'a str,
        reason: &'a str,
    },
    ToolApprovalResponse {
        approval_id: &'a str,
        approved: bool,
        #[serde(skip_serializing_if = "Option::is_none")]
        reason: Option<&'a str>,
    },
    ToolOutputAvailable {
        tool_call_id: &'a str,
        output: &'a Json,
    },
    ToolOutputError {
        tool_call_id: &'a str,
        error_text: &'a str,
    },
    ToolOutputDenied {
        tool_call_id: &'a str,
    },
    MessageMetadata {
        message_metadata: &'a MessageMetadata,
    },
    Finish {
        finish_reason: &'a str,
    },
    Error {
        error_text: &'a str,
    },
}

impl Chunk<'_> {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("chunk serialization is infallible")
    }
}

/// A part's position among all the parts that the message has had.
pub type PartIndex = usize;

/// The parts of an assistant message, and their changes since they were last sent.
#[derive(Default)]
pub struct Parts {
    by_index: BTreeMap<PartIndex, Part>,
    next_index: PartIndex,
    changed_indexes: BTreeSet<PartIndex>,
    /// How many bytes of each text part the client has.
    sent_lengths: HashMap<PartIndex, usize>,
    /// Whether chunks can update the client's copy without clearing it first.
    is_client_copy_valid: bool,
}

impl Parts {
    pub fn push(&mut self, part: Part) -> PartIndex {
        let index = self.next_index;
        self.next_index += 1;
        self.by_index.insert(index, part);
        self.changed_indexes.insert(index);
        index
    }

    pub fn remove(&mut self, index: PartIndex) {
        self.by_index.remove(&index);
        self.invalidate_client_copy();
    }

    /// For a change that no chunk expresses.
    pub fn invalidate_client_copy(&mut self) {
        self.is_client_copy_valid = false;
    }

    fn get_mut(&mut self, index: PartIndex) -> Option<&mut Part> {
        self.changed_indexes.insert(index);
        self.by_index.get_mut(&index)
    }

    pub fn update_tool(&mut self, index: PartIndex, update: impl FnOnce(&mut ToolPart)) {
        if let Some(Part::Tool(part)) = self.get_mut(index) {
            update(part);
        }
    }

    /// Writes `fragment` at the byte offset `start` of a text part. Previews and delta events
    /// overlap, so some or all of it may be there already.
    pub fn merge_text(&mut self, index: PartIndex, start: usize, fragment: &str) {
        let Some(Part::Text(TextPart { text, .. })) = self.get_mut(index) else { return };
        let Some(known_text) = text.get(start..) else { return };
        if let Some(new_text) = fragment.strip_prefix(known_text) {
            text.push_str(new_text);
        } else if !known_text.starts_with(fragment) {
            text.replace_range(start.., fragment);
            self.invalidate_client_copy();
        }
    }

    /// Ends a text part. `final_text` replaces its text.
    pub fn finish_text(&mut self, index: PartIndex, final_text: Option<&str>) {
        let Some(Part::Text(part)) = self.get_mut(index) else { return };
        part.state = TextState::Done;
        if let Some(final_text) = final_text {
            let is_extension = final_text.starts_with(&part.text);
            final_text.clone_into(&mut part.text);
            self.is_client_copy_valid &= is_extension;
        }
    }

    pub fn find_last_text(&self) -> Option<&str> {
        self.by_index.values().rev().find_map(|part| match part {
            Part::Text(TextPart { kind: TextKind::Text, text, .. }) => Some(text.as_str()),
            _ => None,
        })
    }

    pub fn into_list(self) -> Vec<Part> {
        self.by_index.into_values().collect()
    }

    /// Returns the chunks for the changes since the last call, as JSON.
    pub fn take_chunks(&mut self) -> Vec<String> {
        let mut chunks = Vec::new();
        if !std::mem::replace(&mut self.is_client_copy_valid, true) {
            chunks.push(Chunk::ResetStep.to_json());
            self.sent_lengths.clear();
            self.changed_indexes = self.by_index.keys().copied().collect();
        }
        for index in std::mem::take(&mut self.changed_indexes) {
            let id = index.to_string();
            let part_chunks = match self.by_index.get(&index) {
                Some(Part::Text(part)) => {
                    list_text_chunks(&id, part, self.sent_lengths.insert(index, part.text.len()))
                }
                Some(Part::Tool(part)) => list_tool_chunks(part),
                _ => Vec::new(),
            };
            chunks.extend(part_chunks.iter().map(Chunk::to_json));
        }
        chunks
    }
}

fn list_text_chunks<'a>(
    id: &'a str,
    part: &'a TextPart,
    sent_length: Option<usize>,
) -> Vec<Chunk<'a>> {
    let delta = &part.text[sent_length.unwrap_or(0)..];
    let [start_chunk, delta_chunk, end_chunk] = match part.kind {
        TextKind::Text => {
            [Chunk::TextStart { id }, Chunk::TextDelta { id, delta }, Chunk::TextEnd { id }]
        }
        TextKind::Reasoning => [
            Chunk::ReasoningStart { id },
            Chunk::ReasoningDelta { id, delta },
            Chunk::ReasoningEnd { id },
        ],
    };
    let chunks = [
        sent_length.is_none().then_some(start_chunk),
        (!delta.is_empty()).then_some(delta_chunk),
        (part.state == TextState::Done).then_some(end_chunk),
    ];
    chunks.into_iter().flatten().collect()
}

/// The client updates a tool part in place, so these chunks apply whatever its previous state.
fn list_tool_chunks(part: &ToolPart) -> Vec<Chunk<'_>> {
    let tool_call_id = part.tool_call_id.as_str();
    let input_chunk = || Chunk::ToolInputAvailable {
        tool_call_id,
        tool_name: &part.part_type[TOOL_TYPE_PREFIX.len()..],
        tool_metadata: &part.tool_metadata,
        input: &part.input,
        provider_executed: part.provider_executed,
    };
    let mut chunks = vec![input_chunk()];
    if let Some(Approval { id: approval_id, request_reason, approved, reason }) = &part.approval {
        let reason = reason.as_deref();
        chunks.push(Chunk::ToolApprovalRequest {
            tool_call_id,
            approval_id,
            reason: request_reason,
        });
        chunks.extend(approved.map(|approved| Chunk::ToolApprovalResponse {
            approval_id,
            approved,
            reason,
        }));
        // An approved question waits for its answer next.
        chunks.extend((part.state == ToolState::InputAvailable).then(input_chunk));
    }
    chunks.extend(match (&part.output, &part.error_text) {
        (Some(output), _) => Some(Chunk::ToolOutputAvailable { tool_call_id, output }),
        (_, Some(error_text)) => Some(Chunk::ToolOutputError { tool_call_id, error_text }),
        _ => (part.state == ToolState::OutputDenied)
            .then_some(Chunk::ToolOutputDenied { tool_call_id }),
    });
    chunks
}
