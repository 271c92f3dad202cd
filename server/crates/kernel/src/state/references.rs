//! Event data with references in place of the text that is stored elsewhere, and its rendering.

use runlog_proto::Json;
use serde::{Deserialize, Serialize};

/// References by ascending offset in the text that they are missing from.
pub type References = Vec<(usize, Reference)>;

/// A JSON value of a model request.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reference {
    /// The fragment of the run's definition with this index.
    Fragment(usize),
    /// The result in the `aaa.tool.completed` at `seq`, as a string of `byte_count` bytes of JSON.
    /// It is that string itself if `is_string`, and otherwise the string's content.
    ToolResult { seq: u64, byte_count: usize, is_string: bool },
}

/// A tool's result that is large enough to be referenced.
pub struct LargeResult {
    pub seq: u64,
    pub call_id: String,
    pub value: Json,
}

/// What references are resolved in.
#[derive(Clone, Copy)]
pub struct Renderer<'a> {
    pub fragments: &'a [String],
    pub results: &'a [LargeResult],
    /// The index of a fragment, a list, that is rendered as [`EMPTY_LIST`].
    pub omitted_fragment: Option<usize>,
}

pub const EMPTY_LIST: &str = "[]";

pub struct RenderedData {
    pub text: String,
    /// The offset of the omitted fragment in `text`, if it was referenced.
    pub omitted_offset: Option<usize>,
}

/// The number of bytes that `references` add to their text.
pub fn count_referenced_bytes(references: &References, fragments: &[String]) -> usize {
    let byte_counts = references.iter().map(|(_, reference)| match *reference {
        Reference::Fragment(index) => fragments.get(index).map_or(0, String::len),
        Reference::ToolResult { byte_count, .. } => byte_count,
    });
    byte_counts.sum()
}

impl Renderer<'_> {
    /// Returns `None` if a reference cannot be resolved.
    pub fn render(&self, text: &str, references: &References) -> Option<RenderedData> {
        let capacity = text.len() + count_referenced_bytes(references, self.fragments);
        let (mut output, mut omitted_offset) = (String::with_capacity(capacity), None);
        let mut copied_bytes = 0;
        for &(offset, reference) in references {
            output.push_str(text.get(copied_bytes..offset)?);
            copied_bytes = offset;
            match reference {
                Reference::Fragment(index) if Some(index) == self.omitted_fragment => {
                    omitted_offset = Some(output.len());
                    output.push_str(EMPTY_LIST);
                }
                Reference::Fragment(index) => output.push_str(self.fragments.get(index)?),
                Reference::ToolResult { seq, is_string, .. } => {
                    let value = &self.results.iter().rfind(|result| result.seq == seq)?.value;
                    match is_string {
                        true => output.push_str(value.as_str()),
                        false => output.push_str(&serde_json::to_string(value.as_str()).ok()?),
                    }
                }
            }
        }
        output.push_str(&text[copied_bytes..]);
        Some(RenderedData { text: output, omitted_offset })
    }
}
