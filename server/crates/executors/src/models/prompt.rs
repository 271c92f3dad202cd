//! One model call, before conversion to a provider's format.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use runlog_config::Api;
use runlog_proto::{
    Json, ids,
    model::{Message, ModelRequest, PartKind, ToolSpec, count_leading_system},
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    adjustments::Adjustments,
    anthropic,
    body::CacheScope,
    fault::{Fault, FaultKind},
    fields::Object,
    tool_choice,
    tool_names::to_wire_name,
    tool_schema,
};

/// Other names of the output limit, which local servers give precedence over the standard names.
const LOCAL_LIMIT_PARAMS: [&str; 3] = ["n_predict", "num_predict", "max_new_tokens"];
/// The fields that `params` cannot set. Each would change what is sent, billed or stored without a
/// record in the log.
const RESERVED_PARAMS: &[&str] = &[
    "background",
    "best_of",
    "conversation",
    "functions",
    "input",
    "instructions",
    "messages",
    "model",
    "n",
    "n_cmpl",
    "previous_response_id",
    "prompt",
    "stream",
    "stream_options",
    "system",
    "tools",
];
/// The parameters that providers reject in a request without tools.
const TOOL_PARAMS: [&str; 2] = ["tool_choice", "parallel_tool_calls"];
/// Mistral accepts only call ids of nine letters and digits, and all other providers accept them
/// too.
const WIRE_ID_LENGTH: usize = 9;

#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    pub provider: &'a str,
    pub api: Api,
    pub model: &'a str,
    pub messages: &'a [Message],
    pub tools: &'a [ToolSpec],
    pub response_schema: Option<&'a Json>,
    pub params: &'a Params,
    pub is_streaming: bool,
    /// Whether the provider should store the conversation.
    pub should_store: bool,
    pub continuation: Option<Continuation<'a>>,
    /// Whether earlier replies are sent with their opaque data.
    pub includes_opaque: bool,
    /// The attachment kinds that the model accepts.
    pub modalities: &'a [PartKind],
    pub adjustments: Adjustments,
    /// The encoded tools of the run's tenant.
    pub tool_cache: CacheScope<'a>,
    /// The encoded messages of the run.
    pub message_cache: CacheScope<'a>,
}

/// The provider has stored the messages before `start_index`, under `state_id`.
#[derive(Clone, Copy)]
pub struct Continuation<'a> {
    pub state_id: &'a str,
    pub start_index: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Params {
    /// Passed to the provider unchanged.
    pub fields: Object,
    pub output_limit: Option<u64>,
}

impl Params {
    /// Later entries override earlier ones, and a null removes one. No entry can raise the output
    /// limit above `caps`.
    pub fn from_entries(
        entries: impl IntoIterator<Item = (String, Value)>,
        caps: [Option<u64>; 2],
    ) -> Result<Self, Fault> {
        let (mut fields, mut requested_limit) = (Object::new(), None);
        for (name, value) in entries {
            let mut limit_names =
                ModelRequest::OUTPUT_LIMIT_PARAMS.iter().chain(&LOCAL_LIMIT_PARAMS);
            if limit_names.any(|limit| *limit == name) {
                requested_limit = value.as_u64().filter(|limit| *limit > 0);
                if requested_limit.is_none() && !value.is_null() {
                    let message = format!("params.{name} is not a positive whole number");
                    return Err(Fault::unbilled(FaultKind::Config, message));
                }
            } else if value.is_null() {
                fields.shift_remove(&name);
            } else if !RESERVED_PARAMS.contains(&name.as_str()) {
                fields.insert(name, value);
            }
        }
        Ok(Self { fields, output_limit: caps.into_iter().chain([requested_limit]).flatten().min() })
    }
}

impl<'a> Prompt<'a> {
    /// Returns the output token limit to send.
    pub fn get_output_limit(&self) -> Option<u64> {
        let is_required = self.api == Api::Anthropic;
        let default_limit = || is_required.then(|| anthropic::get_max_output_tokens(self.model));
        let Adjustments { max_output_tokens, remaining_output_tokens, .. } = self.adjustments;
        let limit = self.params.output_limit.or_else(default_limit)?;
        Some(max_output_tokens.into_iter().chain(remaining_output_tokens).fold(limit, u64::min))
    }

    /// Builds the fields of the request body that all APIs share.
    pub fn build_common_fields(&self) -> Object {
        let mut fields = self.params.fields.clone();
        fields.insert("model".into(), self.model.into());
        if self.is_streaming {
            fields.insert("stream".into(), true.into());
        }
        if self.tools.is_empty() {
            fields.retain(|name, _| !TOOL_PARAMS.contains(&name.as_str()));
        } else {
            tool_choice::translate_tool_choice(&mut fields, self.api);
        }
        fields
    }

    /// `format_tool` receives a tool's name, description and schema.
    pub fn encode_tools(
        &self,
        format_tool: impl Fn(&str, &str, Value) -> Value,
    ) -> Result<Bytes, Fault> {
        let convert_tool = |spec: &ToolSpec| {
            let schema = tool_schema::flatten_root(decode_json(&spec.parameters)?);
            Ok(format_tool(&to_wire_name(&spec.name), &spec.description, schema))
        };
        let convert_tools = || self.tools.iter().map(convert_tool).collect::<Result<Vec<_>, _>>();
        self.tool_cache.get_or_encode(self.tools, convert_tools)
    }

    /// Encodes the values that `convert_message` returns for `message`, unless an earlier request
    /// has done so.
    pub fn encode_message<T: IntoIterator<Item = Value>>(
        &self,
        message: &Message,
        ids: &WireIds,
        convert_message: impl FnOnce() -> Result<T, Fault>,
    ) -> Result<Bytes, Fault> {
        let call_ids = message.tool_calls.iter().map(|call| &call.id).chain(&message.tool_call_id);
        let provider_ids = Vec::from_iter(call_ids.map(|id| ids.0.get(id.as_str())));
        let adjustments = self.adjustments.into_persistent();
        let context = (
            self.provider,
            self.model,
            self.includes_opaque,
            self.continuation.is_some(),
            adjustments,
        );
        self.message_cache
            .get_or_encode(("message", context, provider_ids, message), convert_message)
    }

    pub fn list_leading_system_messages(&self) -> &'a [Message] {
        &self.messages[..count_leading_system(self.messages)]
    }

    /// Encodes what `convert_text` returns for the joined text of the leading system messages.
    pub fn encode_system_text(
        &self,
        convert_text: impl FnOnce(&str) -> Option<Value>,
    ) -> Result<Bytes, Fault> {
        let texts = Vec::from_iter(self.list_leading_system_messages().iter().map(Message::text));
        let convert_texts = || Ok(convert_text(&texts.join("\n\n")));
        self.message_cache.get_or_encode(("system", &texts), convert_texts)
    }

    /// Returns the opaque data to send back with `message`. Data from another provider or model is
    /// omitted, since it may be rejected.
    pub fn get_opaque_data(&self, message: &'a Message) -> Option<&'a Json> {
        let opaque = message.opaque.as_ref().filter(|_| self.includes_opaque)?;
        let is_foreign = opaque.provider != self.provider
            || self.continuation.is_none() && is_from_other_model(&opaque.data, self.model);
        (!is_foreign).then_some(&opaque.data)
    }

    pub fn build_wire_ids(&self) -> WireIds<'a> {
        let start_index =
            self.continuation.map_or(0, |continuation| continuation.start_index.saturating_sub(1));
        let same_provider_messages = self.messages[start_index..]
            .iter()
            .filter(|message| self.get_opaque_data(message).is_some());
        let mut used_ids = HashSet::new();
        let provider_ids =
            same_provider_messages.flat_map(|message| &message.tool_calls).filter_map(|call| {
                let id = call.provider_id.as_deref().filter(|id| used_ids.insert(*id))?;
                Some((call.id.as_str(), id))
            });
        WireIds(provider_ids.collect())
    }
}

/// The provider's original call ids, where its stored state or its signatures depend on them.
pub struct WireIds<'a>(HashMap<&'a str, &'a str>);

impl WireIds<'_> {
    /// Returns the id under which a call and its result are sent. It is the same in every request.
    pub fn get_call_id(&self, id: &str) -> String {
        self.0.get(id).map_or_else(|| ids::stable_id("", &[id], WIRE_ID_LENGTH), |id| (*id).into())
    }

    pub fn get_result_id(&self, result: &Message) -> String {
        self.get_call_id(result.tool_call_id.as_deref().unwrap_or_default())
    }
}

pub fn decode_json(json: &Json) -> Result<Value, Fault> {
    json.decode()
        .map_err(|error| Fault::unbilled(FaultKind::Fatal, format!("unusable JSON: {error}")))
}

fn is_from_other_model(layout: &Json, model: &str) -> bool {
    #[derive(Deserialize)]
    struct Origin {
        model: String,
    }
    layout.decode().is_ok_and(|origin: Origin| origin.model != model)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn merge_params(entries: Value, cap: Option<u64>) -> Result<Params, Fault> {
        Params::from_entries(serde_json::from_value::<Object>(entries).unwrap(), [cap, None])
    }

    #[test]
    fn params_cannot_raise_or_multiply_the_output_limit() {
        let entries = json!({"n": 8, "model": "dearer", "n_predict": 900, "seed": 1});
        let params = merge_params(entries, Some(50)).unwrap();
        assert_eq!((json!(params.fields), params.output_limit), (json!({"seed": 1}), Some(50)));
        assert_eq!(merge_params(json!({"max_tokens": 9}), Some(50)).unwrap().output_limit, Some(9));
        assert_eq!(
            merge_params(json!({"max_tokens": -1}), Some(50)).unwrap_err().kind,
            FaultKind::Config
        );
    }

    #[test]
    fn invalid_tool_names_get_distinct_wire_names() {
        let long_name = "a".repeat(100);
        let names = ["a_b", "a.b", "", &long_name, &format!("{long_name}b")]
            .map(|name| to_wire_name(name).to_string());
        assert_eq!(names[0], "a_b");
        assert_eq!(HashSet::<&String>::from_iter(&names).len(), names.len());
        assert!(names.iter().all(|name| to_wire_name(name) == *name), "{names:?}");
    }
}
