//! Fragments of a streaming reply.

use serde::{Deserialize, Serialize};

use crate::v1;

/// What a fragment of streamed text belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeltaKind<'a> {
    /// The reply's text.
    Text,
    Reasoning,
    /// The arguments of the reply's tool call at `index`, which calls the tool `name`.
    Arguments {
        index: u32,
        name: &'a str,
    },
}

/// A fragment of the JSON arguments of the reply's tool call at `index`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallDelta {
    pub index: u32,
    pub name: String,
    pub text: String,
}

impl CallDelta {
    /// An upper bound on the JSON size of a `CallDelta`, excluding `name` and `text`.
    pub const OVERHEAD_BYTES: usize = 48;
}

/// Consecutive fragments of a reply, joined by kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ReplyDelta {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<CallDelta>,
}

impl ReplyDelta {
    pub fn is_empty(&self) -> bool {
        self.text.is_empty() && self.reasoning.is_empty() && self.calls.is_empty()
    }

    pub fn count_bytes(&self) -> usize {
        let count_call_bytes =
            |call: &CallDelta| CallDelta::OVERHEAD_BYTES + call.name.len() + call.text.len();
        self.text.len()
            + self.reasoning.len()
            + self.calls.iter().map(count_call_bytes).sum::<usize>()
    }

    /// Appends `text`, and returns the increase in [`Self::count_bytes`].
    pub fn push(&mut self, kind: DeltaKind, text: &str) -> usize {
        match kind {
            DeltaKind::Text => self.text.push_str(text),
            DeltaKind::Reasoning => self.reasoning.push_str(text),
            DeltaKind::Arguments { index, name } => match self.calls.last_mut() {
                Some(last_call) if last_call.index == index && last_call.name == name => {
                    last_call.text.push_str(text)
                }
                _ => {
                    self.calls.push(CallDelta { index, name: name.into(), text: text.into() });
                    return CallDelta::OVERHEAD_BYTES + name.len() + text.len();
                }
            },
        }
        text.len()
    }

    pub fn append(&mut self, other: &Self) {
        self.text.push_str(&other.text);
        self.reasoning.push_str(&other.reasoning);
        for CallDelta { index, name, text } in &other.calls {
            self.push(DeltaKind::Arguments { index: *index, name }, text);
        }
    }

    pub fn into_wire(self, lease: String, number: u32) -> v1::Delta {
        let convert_call = |CallDelta { index, name, text }| v1::CallDelta { index, name, text };
        let calls = self.calls.into_iter().map(convert_call).collect();
        v1::Delta { lease, number, text: self.text, reasoning: self.reasoning, calls }
    }
}

impl From<v1::Delta> for ReplyDelta {
    fn from(delta: v1::Delta) -> Self {
        let convert_call = |v1::CallDelta { index, name, text }| CallDelta { index, name, text };
        let calls = delta.calls.into_iter().map(convert_call).collect();
        Self { text: delta.text, reasoning: delta.reasoning, calls }
    }
}
