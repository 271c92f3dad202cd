//! Model requests and replies, in a provider-independent format.

mod delta;

use std::{collections::BTreeMap, sync::Arc};

pub use delta::{CallDelta, DeltaKind, ReplyDelta};
use serde::{Deserialize, Serialize};

use crate::{Json, Money, history_reference::History, ids};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelRequest {
    /// `provider/model`.
    pub model: Option<String>,
    /// Empty in an event that has a [`Conv`].
    pub messages: Vec<Message>,
    pub tools: Arc<[ToolSpec]>,
    pub response_schema: Option<Json>,
    /// Passed on to the provider.
    pub params: BTreeMap<String, Json>,
    pub stream: bool,
    pub resume: Option<Resume>,
    /// Set by the server in a session's turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub history: Option<History>,
}

impl ModelRequest {
    /// The parameter names that providers use for the output token limit.
    pub const OUTPUT_LIMIT_PARAMS: [&str; 3] =
        ["max_tokens", "max_completion_tokens", "max_output_tokens"];

    /// Returns the lowest output token limit in `params`.
    pub fn output_limit(&self) -> Option<u64> {
        Self::OUTPUT_LIMIT_PARAMS
            .iter()
            .filter_map(|name| self.params.get(*name)?.decode().ok())
            .min()
    }
}

/// Continues the conversation of the request `prev`, after its reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Conv {
    pub prev: String,
    pub delta: Vec<Message>,
    /// The request has the `tools` and the `response_schema` of `prev`, instead of its own.
    #[serde(default, skip_serializing_if = "is_default")]
    pub same_schemas: bool,
    /// The leading system messages of `delta` replace those of the conversation.
    #[serde(default, skip_serializing_if = "is_default")]
    pub replaces_system: bool,
}

impl Conv {
    pub fn new(prev: impl Into<String>, delta: Vec<Message>) -> Self {
        Self { prev: prev.into(), delta, same_schemas: false, replaces_system: false }
    }
}

/// The number of system messages at the start of `messages`.
pub fn count_leading_system(messages: &[Message]) -> usize {
    messages.iter().take_while(|message| message.role == Role::System).count()
}

/// A provider's state id for the first `covered` non-system messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Resume {
    pub state_id: String,
    pub covered: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    #[default]
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Default, PartialEq, Hash, Serialize, Deserialize)]
pub struct Message {
    pub role: Role,
    #[serde(default)]
    pub content: Option<String>,
    #[serde(default, deserialize_with = "deserialize_nullable_vec")]
    pub tool_calls: Vec<ToolCall>,
    #[serde(default)]
    pub tool_call_id: Option<String>,
    #[serde(default)]
    pub name: Option<String>,
    #[serde(
        default,
        deserialize_with = "deserialize_nullable_vec",
        skip_serializing_if = "Vec::is_empty"
    )]
    pub parts: Vec<Part>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub opaque: Option<Opaque>,
    /// For the role `tool`: the call failed, and `content` describes the failure.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_error: bool,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: Some(content.into()), ..Self::default() }
    }

    pub fn text(&self) -> &str {
        self.content.as_deref().unwrap_or_default()
    }
}

fn deserialize_nullable_vec<'de, D, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    D: serde::Deserializer<'de>,
    T: Deserialize<'de>,
{
    Ok(Option::deserialize(deserializer)?.unwrap_or_default())
}

/// Data that must be returned to `provider` unchanged, such as signed reasoning. It is not sent to
/// other providers.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct Opaque {
    pub provider: String,
    pub data: Json,
}

/// An attachment, with either `data` or `url`.
#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Part {
    #[serde(rename = "type")]
    pub kind: PartKind,
    pub media_type: String,
    /// Base64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<String>,
    /// An https address, which the provider fetches.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub size: Option<u64>,
    /// For an image: `auto`, `low` or `high`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub detail: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum PartKind {
    Image,
    Audio,
    File,
}

#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct ToolSpec {
    pub name: String,
    #[serde(default)]
    pub description: String,
    #[serde(default = "ToolSpec::any_object")]
    pub parameters: Json,
}

impl ToolSpec {
    /// In an external algorithm's request, refers to the agent's tool `name`.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), description: String::new(), parameters: Self::any_object() }
    }

    pub fn is_name_alone(&self) -> bool {
        self.description.is_empty() && self.parameters == Self::any_object()
    }

    /// The schema of a tool that declares none.
    pub fn any_object() -> Json {
        serde_json::json!({"type": "object", "properties": {}}).into()
    }
}

#[derive(Clone, Debug, PartialEq, Hash, Serialize, Deserialize)]
pub struct ToolCall {
    #[serde(default)]
    pub id: String,
    pub name: String,
    #[serde(default = "Json::empty_object")]
    pub arguments: Json,
    /// The model's raw text, if it was not a JSON object. Such a call is never executed.
    #[serde(default)]
    pub raw_arguments: Option<String>,
    /// The provider's own id, where it must be sent back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub provider_id: Option<String>,
}

impl ToolCall {
    pub fn new(name: impl Into<String>, arguments: impl Into<Json>) -> Self {
        let (name, arguments) = (name.into(), arguments.into());
        Self { id: String::new(), name, arguments, raw_arguments: None, provider_id: None }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelResponse {
    pub message: Message,
    #[serde(default)]
    pub usage: Usage,
    /// Set by the server, from the model's prices.
    #[serde(default)]
    pub cost: Option<Money>,
    #[serde(default)]
    pub model: String,
    /// `stop`, `tool_calls`, or `length` for a reply that any limit truncated.
    #[serde(default)]
    pub finish_reason: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_id: Option<String>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub billing: Billing,
}

/// What the provider reported that affects the price of a reply, other than its token counts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Billing {
    /// The provider's tier name, such as `default`, `standard`, `flex` or `priority`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service_tier: Option<String>,
    /// `standard` or `fast`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speed: Option<String>,
    /// The region in which the model ran.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inference_geo: Option<String>,
    /// The charge that the provider reported.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reported_cost: Option<Money>,
    /// Present if the provider sampled more than once. Their sum is the reply's `usage`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub iterations: Vec<Iteration>,
}

/// One of several separately priced samplings of a reply, such as a compaction.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Iteration {
    /// Absent if the provider reports none, which means the requested model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub model: Option<String>,
    pub usage: Usage,
}

impl ModelResponse {
    /// Converts the message to the form in which it is logged as the reply to `request_id`.
    pub fn normalize_message(&mut self, request_id: &str) {
        const MAX_TOOL_NAME_BYTES: usize = 256;
        self.message.role = Role::Assistant;
        for (index, call) in self.message.tool_calls.iter_mut().enumerate() {
            call.id = ids::call_id(request_id, index);
            call.name.truncate(call.name.floor_char_boundary(MAX_TOOL_NAME_BYTES));
        }
    }

    pub fn is_cut_short(&self) -> bool {
        self.finish_reason.as_deref() == Some("length")
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
    pub total_tokens: u64,
    /// The part of the prompt that was read from the provider's cache.
    pub cached_tokens: u64,
    /// The part of the prompt that was written to the provider's cache.
    #[serde(skip_serializing_if = "is_default")]
    pub cache_write_tokens: u64,
    /// The provider reported nothing, so these are estimates.
    #[serde(skip_serializing_if = "is_default")]
    pub estimated: bool,
    /// The part of `cache_write_tokens` with extended retention: Anthropic's 1 hour, or OpenAI's
    /// 12 hours.
    #[serde(skip_serializing_if = "is_default")]
    pub cache_write_long_tokens: u64,
    /// The part of the completion that was reasoning.
    #[serde(skip_serializing_if = "is_default")]
    pub reasoning_tokens: u64,
    /// The part of the prompt that was audio.
    #[serde(skip_serializing_if = "is_default")]
    pub prompt_audio_tokens: u64,
    /// The part of the completion that was audio.
    #[serde(skip_serializing_if = "is_default")]
    pub completion_audio_tokens: u64,
    /// Searches that the provider ran, which it bills by the request.
    #[serde(skip_serializing_if = "is_default")]
    pub web_search_requests: u64,
}

impl Usage {
    /// Returns a copy whose `total_tokens` is at least `prompt_tokens` plus `completion_tokens`.
    pub fn totalled(self) -> Self {
        let token_sum = self.prompt_tokens.saturating_add(self.completion_tokens);
        Self { total_tokens: self.total_tokens.max(token_sum), ..self }
    }

    pub fn saturating_add(self, other: Self) -> Self {
        let sum_field =
            |get_field: fn(&Self) -> u64| get_field(&self).saturating_add(get_field(&other));
        Self {
            prompt_tokens: sum_field(|usage| usage.prompt_tokens),
            completion_tokens: sum_field(|usage| usage.completion_tokens),
            total_tokens: sum_field(|usage| usage.total_tokens),
            cached_tokens: sum_field(|usage| usage.cached_tokens),
            cache_write_tokens: sum_field(|usage| usage.cache_write_tokens),
            estimated: self.estimated || other.estimated,
            cache_write_long_tokens: sum_field(|usage| usage.cache_write_long_tokens),
            reasoning_tokens: sum_field(|usage| usage.reasoning_tokens),
            prompt_audio_tokens: sum_field(|usage| usage.prompt_audio_tokens),
            completion_audio_tokens: sum_field(|usage| usage.completion_audio_tokens),
            web_search_requests: sum_field(|usage| usage.web_search_requests),
        }
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// The value of a model task's result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ModelReply {
    pub response: ModelResponse,
    /// The changes that the context policy made to the messages that were sent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub context: Option<Json>,
    /// `fresh`, `continued` or `fallback`, with a provider that holds state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// Set if the attempt summarised old messages instead of replying. `response` then has only the
    /// summary's usage. The server logs the summary and grants the same request again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub summary: Option<ContextSummary>,
    /// Nothing was sent, because the prompt can have this many tokens, which is more than the task's
    /// `max_input_tokens`. The server reserves them and grants the same request again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub required_input_tokens: Option<u64>,
}

impl ModelReply {
    /// Whether the server may accept it, and still grant the same request again.
    pub fn may_be_retried(&self) -> bool {
        self.summary.is_some()
            || self.required_input_tokens.is_some()
            || self.response.is_cut_short()
    }
}

/// Replaces a transcript's messages from the end of its preserved prefix up to, but not including,
/// `upto`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ContextSummary {
    pub upto: usize,
    /// The hash of the first `upto` messages. Any transcript of the run with that prefix can use
    /// the summary.
    pub prefix_hash: String,
    pub text: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalized_message_has_the_role_ids_and_names_of_the_log() {
        let mut message = Message::new(Role::User, "Hi");
        message.tool_calls.push(ToolCall::new("€".repeat(100), serde_json::json!({})));
        let mut response = ModelResponse { message, ..ModelResponse::default() };
        response.normalize_message("q");
        let Message { role, tool_calls, .. } = response.message;
        assert_eq!(role, Role::Assistant);
        assert_eq!(tool_calls[0].id, ids::call_id("q", 0));
        assert_eq!(tool_calls[0].name, "€".repeat(85));
    }
}
