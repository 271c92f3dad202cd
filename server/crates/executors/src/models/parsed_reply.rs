//! A reply as an ordered list of segments: built during parsing, and reconstructed for later
//! requests.

use std::borrow::Cow;

use runlog_config::Api;
use runlog_proto::{
    Json,
    model::{Billing, Message, ModelResponse, Opaque, ToolCall, Usage},
};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    context::estimate,
    fault::{Fault, FaultKind},
    fields::Object,
    prompt::Prompt,
    think_tags,
    tool_names::to_wire_name,
};

/// `extra` holds provider-specific fields, which are sent back with the segment.
#[derive(Debug)]
pub enum Segment<Text, Call> {
    Text {
        text: Text,
        extra: Object,
    },
    Call {
        call: Call,
        extra: Object,
    },
    /// Reasoning, or other provider-specific content.
    Verbatim(Value),
}

/// A segment of an earlier reply.
pub type RequestSegment<'a> = Segment<Cow<'a, str>, &'a ToolCall>;

#[derive(Debug, Default)]
pub struct ParsedCall {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

#[derive(Debug, Default)]
pub struct ParsedReply {
    pub segments: Vec<Segment<String, ParsedCall>>,
    pub usage: Usage,
    pub billing: Billing,
    pub model: String,
    pub is_truncated: bool,
    /// The provider does not report truncation, so a reply that reaches the output limit counts as
    /// truncated.
    pub should_infer_truncation: bool,
    pub state_id: Option<String>,
    /// Why the reply cannot be used. Its usage is still counted.
    pub fault: Option<Fault>,
}

/// The data of [`Opaque`]. Text and calls are in the message, so only their positions are stored
/// here.
#[derive(Serialize, Deserialize)]
struct Layout {
    api: Api,
    #[serde(rename = "places")]
    entries: Vec<LayoutEntry>,
    /// The requested model name. Absent in older logs.
    #[serde(default)]
    model: Option<String>,
    /// The text that preceded the answer, including its tags.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    inline_reasoning: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayoutEntry {
    Text(usize, Object),
    Call(Object),
    Verbatim(Value),
}

impl ParsedReply {
    pub fn into_response(mut self, prompt: &Prompt) -> Result<ModelResponse, Fault> {
        let limit = prompt.get_output_limit().filter(|_| self.should_infer_truncation);
        self.is_truncated |= limit.is_some_and(|limit| self.usage.completion_tokens >= limit);
        let generated_bytes = self.segments.iter().map(Segment::count_bytes).sum();
        let inline_reasoning = self.take_inline_reasoning();
        self.segments
            .retain(|segment| !matches!(segment, Segment::Text { text, .. } if text.is_empty()));
        // Trailing reasoning is incomplete, and providers reject it in later requests.
        while self.segments.pop_if(|segment| matches!(segment, Segment::Verbatim(_))).is_some() {}

        let (mut message, mut entries) = (Message::default(), Vec::new());
        let segment_count = self.segments.len();
        for (index, segment) in self.segments.into_iter().enumerate() {
            entries.push(match segment {
                Segment::Text { text, extra } => {
                    message.content.get_or_insert_default().push_str(&text);
                    LayoutEntry::Text(text.len(), extra)
                }
                Segment::Call { call, extra } => {
                    let is_truncated = self.is_truncated && index + 1 == segment_count;
                    message.tool_calls.push(call.into_tool_call(prompt, is_truncated));
                    LayoutEntry::Call(extra)
                }
                Segment::Verbatim(value) => LayoutEntry::Verbatim(value),
            });
        }
        if prompt.should_store
            || !inline_reasoning.is_empty()
            || entries.iter().any(LayoutEntry::is_opaque)
        {
            let model = Some(prompt.model.into());
            let data = Json::encode(&Layout { api: prompt.api, entries, model, inline_reasoning });
            let data = data.map_err(|error| Fault::billed(FaultKind::Fatal, error.to_string()))?;
            message.opaque = Some(Opaque { provider: prompt.provider.into(), data });
        } else {
            message.tool_calls.iter_mut().for_each(|call| call.provider_id = None);
        }

        let finish_reason = match (self.is_truncated, message.tool_calls.is_empty()) {
            (true, _) => "length",
            (false, true) => "stop",
            (false, false) => "tool_calls",
        };
        let response = ModelResponse {
            message,
            usage: fill_missing_usage(self.usage, prompt, generated_bytes),
            cost: None,
            model: if self.model.is_empty() { prompt.model.into() } else { self.model },
            finish_reason: Some(finish_reason.into()),
            state_id: self.state_id.filter(|_| prompt.should_store),
            billing: self.billing,
        };
        match self.fault {
            Some(fault) => Err(fault.with_response(response)),
            None => Ok(response),
        }
    }

    fn take_inline_reasoning(&mut self) -> String {
        let first_text = self.segments.iter_mut().find_map(|segment| match segment {
            Segment::Text { text, .. } => Some(text),
            _ => None,
        });
        let take_reasoning =
            |text: &mut String| text.drain(..think_tags::find_answer_start(text)).collect();
        first_text.map(take_reasoning).unwrap_or_default()
    }

    /// Rejects a reply that has no tool call although its finish reason, `reason`, indicates one.
    pub fn require_call(&mut self, reason: &str) {
        if !self.segments.iter().any(|segment| matches!(segment, Segment::Call { .. })) {
            let message = format!("the reply ended with `{reason}`, but has no tool call");
            self.fault.get_or_insert(Fault::billed(FaultKind::Unusable, message));
        }
    }
}

/// Estimates the counts that the provider did not report, so that every call has a cost.
fn fill_missing_usage(mut usage: Usage, prompt: &Prompt, generated_bytes: usize) -> Usage {
    if usage.prompt_tokens == 0 {
        usage.prompt_tokens = estimate::estimate_prompt_tokens(prompt.messages, prompt.tools);
        usage.estimated = true;
    }
    if usage.completion_tokens == 0 && generated_bytes > 0 {
        let limit = prompt.get_output_limit().unwrap_or(u64::MAX);
        usage.completion_tokens = estimate::estimate_text_tokens(generated_bytes).min(limit);
        usage.estimated = true;
    }
    usage.total_tokens = usage.prompt_tokens.saturating_add(usage.completion_tokens);
    usage
}

impl Segment<String, ParsedCall> {
    fn count_bytes(&self) -> usize {
        match self {
            Self::Text { text, .. } => text.len(),
            Self::Call { call, .. } => call.name.len() + call.arguments.len(),
            Self::Verbatim(value) => value.to_string().len(),
        }
    }
}

impl LayoutEntry {
    fn is_opaque(&self) -> bool {
        match self {
            Self::Text(_, extra) | Self::Call(extra) => !extra.is_empty(),
            Self::Verbatim(_) => true,
        }
    }
}

impl ParsedCall {
    /// A truncated call is never executed, even if its partial arguments parse.
    fn into_tool_call(self, prompt: &Prompt, is_truncated: bool) -> ToolCall {
        let tool = prompt.tools.iter().find(|tool| to_wire_name(&tool.name) == self.name);
        let arguments = Json::parse_object(self.arguments.trim()).ok().filter(|_| !is_truncated);
        // An escaped lone surrogate is valid JSON, but providers would reject it in later requests.
        let arguments = arguments.filter(|arguments| arguments.decode::<Value>().is_ok());
        ToolCall {
            id: String::new(),
            name: tool.map_or(self.name, |tool| tool.name.clone()),
            raw_arguments: arguments.is_none().then_some(self.arguments),
            arguments: arguments.unwrap_or_else(Json::empty_object),
            provider_id: Some(self.id).filter(|id| !id.is_empty()),
        }
    }
}

/// Returns the segments of an earlier reply, in the provider's original order.
pub fn restore_segments<'a>(message: &'a Message, prompt: &Prompt<'a>) -> Vec<RequestSegment<'a>> {
    let layout = prompt.get_opaque_data(message).and_then(|data| data.decode::<Layout>().ok());
    let layout = layout.filter(|layout| layout.api == prompt.api);
    let (entries, inline_reasoning) =
        layout.map(|layout| (layout.entries, layout.inline_reasoning)).unwrap_or_default();
    let last_text_index = entries.iter().rposition(|entry| matches!(entry, LayoutEntry::Text(..)));
    let (mut remaining_text, mut calls) = (message.text(), message.tool_calls.iter());
    let mut segments = Vec::<RequestSegment>::new();
    for (n, entry) in entries.into_iter().enumerate() {
        match entry {
            LayoutEntry::Text(length, extra) => {
                // The text may have been edited since, so the last segment takes the remainder.
                let end = if last_text_index == Some(n) { remaining_text.len() } else { length };
                let (text, remainder) =
                    remaining_text.split_at(remaining_text.floor_char_boundary(end));
                segments.push(Segment::Text { text: text.into(), extra });
                remaining_text = remainder;
            }
            LayoutEntry::Call(extra) => {
                segments.extend(calls.next().map(|call| Segment::Call { call, extra }))
            }
            LayoutEntry::Verbatim(value) => segments.push(Segment::Verbatim(value)),
        }
    }
    if !remaining_text.is_empty() {
        segments.push(Segment::Text { text: remaining_text.into(), extra: Object::new() });
    }
    segments.extend(calls.map(|call| Segment::Call { call, extra: Object::new() }));
    // Models that reason between tool calls expect their original text, including the reasoning.
    if !inline_reasoning.is_empty() {
        let index =
            segments.iter().take_while(|segment| matches!(segment, Segment::Verbatim(_))).count();
        match segments.get_mut(index) {
            Some(Segment::Text { text, .. }) => *text = format!("{inline_reasoning}{text}").into(),
            _ => segments.insert(
                index,
                Segment::Text { text: inline_reasoning.into(), extra: Object::new() },
            ),
        }
    }
    segments
}
