//! Parses a chat completion, streamed or not. An unstreamed message is handled as one large delta.

use runlog_proto::{
    Json,
    model::{Billing, DeltaKind, Usage},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::finish_reason::{self, FinishReason};
use crate::models::{
    deltas::OnDelta,
    fault::{Fault, FaultKind},
    fields::{
        Object, append_text, read_arguments, read_array, read_text, select_fields, set_if_non_empty,
    },
    parsed_reply::{ParsedCall, ParsedReply, Segment},
    reply_parser::{ParseReply, build_parse_fault, parse_json_object},
    usage::{read_openai_billing, read_openai_usage},
};

/// The field of a message or a call in which Gemini puts a thought signature.
const EXTRA_CONTENT_FIELD: &str = "extra_content";

/// A reply or a chunk. There is one chunk per token, so its outer objects are structs and not maps,
/// for speed.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Envelope {
    choices: Option<Vec<Option<Choice>>>,
    model: Value,
    usage: Value,
    service_tier: Value,
    x_groq: Value,
    error: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Choice {
    message: Option<Box<Message>>,
    delta: Option<Box<Message>>,
    finish_reason: Value,
    /// OpenRouter forwards the upstream provider's finish reason.
    native_finish_reason: Value,
    usage: Value,
    error: Value,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Message {
    content: Value,
    refusal: Value,
    tool_calls: Value,
    /// The fields in which DeepSeek, vLLM, llama.cpp, OpenRouter and Copilot return reasoning,
    /// which must be sent back in later requests.
    reasoning_content: Value,
    reasoning: Value,
    reasoning_details: Value,
    reasoning_text: Value,
    reasoning_opaque: Value,
    extra_content: Value,
}

#[derive(Default)]
pub struct ReplyParser {
    text: String,
    refusal: String,
    reasoning: Object,
    /// The text of Mistral's `thinking` parts.
    thinking: String,
    thinking_signature: String,
    calls: Vec<PartialCall>,
    finish_reason: String,
    usage: Usage,
    billing: Billing,
    service_tier: String,
    model: String,
}

#[derive(Default)]
struct PartialCall {
    index: Option<u64>,
    call: ParsedCall,
    extra: Object,
}

impl ParseReply for ReplyParser {
    const ENDS_WITH_DONE: bool = true;

    fn parse_body(&mut self, body: &str) -> Result<(), Fault> {
        let message = self.read_envelope(body)?.message;
        let message = message.ok_or_else(|| build_parse_fault("it has no message"))?;
        self.read_message(&message, &|_, _| {});
        for call in read_array(&message.tool_calls) {
            self.calls.push(PartialCall::default());
            self.extend_call(self.calls.len() - 1, call, &|_, _| {});
        }
        Ok(())
    }

    fn parse_event(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Fault> {
        let Some(delta) = self.read_envelope(data)?.delta else { return Ok(false) };
        self.read_message(&delta, on_delta);
        for fragment in read_array(&delta.tool_calls) {
            let call_index = self.find_continued_call(fragment).unwrap_or_else(|| {
                self.calls.push(PartialCall {
                    index: fragment["index"].as_u64(),
                    ..PartialCall::default()
                });
                self.calls.len() - 1
            });
            self.extend_call(call_index, fragment, on_delta);
        }
        Ok(false)
    }

    fn has_stopped(&self) -> bool {
        !self.finish_reason.is_empty()
    }

    fn into_parsed_reply(mut self) -> Result<ParsedReply, Fault> {
        if !self.thinking.is_empty() {
            let thinking = json!([{"type": "text", "text": self.thinking}]);
            let mut part = json!({"type": "thinking", "thinking": thinking});
            if !self.thinking_signature.is_empty() {
                part["signature"] = self.thinking_signature.into();
            }
            self.reasoning.insert("content".into(), json!([part]));
        }
        let reasoning =
            (!self.reasoning.is_empty()).then(|| Segment::Verbatim(self.reasoning.into()));
        let text = [Segment::Text { text: self.text, extra: Object::new() }];
        let calls = self
            .calls
            .into_iter()
            .map(|PartialCall { call, extra, .. }| Segment::Call { call, extra });
        let segments = reasoning.into_iter().chain(text).chain(calls).collect();
        let (usage, mut billing, model) = (self.usage, self.billing, self.model);
        billing.service_tier =
            Some(self.service_tier).filter(|tier| !tier.is_empty()).or(billing.service_tier);
        let fault = (!self.refusal.is_empty()).then(|| Fault::from_model_refusal(&self.refusal));
        let mut parsed_reply =
            ParsedReply { segments, usage, billing, model, fault, ..ParsedReply::default() };
        let reason = &self.finish_reason;
        match finish_reason::classify_finish_reason(reason)
            .unwrap_or(FinishReason::Failed(FaultKind::Unusable))
        {
            FinishReason::Normal => {}
            FinishReason::ToolCalls => parsed_reply.require_call(reason),
            FinishReason::Length => parsed_reply.is_truncated = true,
            FinishReason::Failed(kind) => {
                _ = parsed_reply.fault.get_or_insert(Fault::from_finish_reason(kind, reason))
            }
        }
        Ok(parsed_reply)
    }
}

impl ReplyParser {
    /// Reads the fields around a message or a delta, and returns the choice that contains it.
    fn read_envelope(&mut self, json: &str) -> Result<Choice, Fault> {
        // Fall back to parsing as a map, which tolerates duplicate keys and detects an error
        // regardless of the other fields.
        let parse_leniently =
            |_| serde_json::from_value(parse_json_object(json)?).map_err(build_parse_fault);
        let envelope: Envelope = serde_json::from_str(json).or_else(parse_leniently)?;
        let choice = envelope.choices.into_iter().flatten().next().flatten().unwrap_or_default();
        let errors = [&envelope.error, &choice.error, &envelope.x_groq["error"]];
        if let Some(error) = errors.into_iter().find(|error| !error.is_null()) {
            return Err(Fault::from_body(error));
        }
        set_if_non_empty(&mut self.model, &envelope.model);
        set_if_non_empty(&mut self.service_tier, &envelope.service_tier);
        self.read_finish_reason(&choice);
        // Counts are running totals in every location, so the last one wins.
        let usages = [&choice.usage, &envelope.x_groq["usage"], &envelope.usage];
        for reported_usage in usages.into_iter().filter(|usage| usage.is_object()) {
            let usage = read_openai_usage(reported_usage, "prompt_tokens", "completion_tokens");
            if usage != Usage::default() {
                (self.usage, self.billing) =
                    (usage, read_openai_billing(reported_usage, &Value::Null));
            }
        }
        Ok(choice)
    }

    /// An abnormal reason is kept, even if a later chunk or a gateway reports `stop`.
    fn read_finish_reason(&mut self, choice: &Choice) {
        let classify = finish_reason::classify_finish_reason;
        let native_reason = &choice.native_finish_reason;
        let is_native_failure =
            matches!(classify(read_text(native_reason)), Some(FinishReason::Failed(_)));
        if matches!(
            classify(&self.finish_reason),
            Some(FinishReason::Normal | FinishReason::ToolCalls)
        ) {
            set_if_non_empty(
                &mut self.finish_reason,
                if is_native_failure { native_reason } else { &choice.finish_reason },
            );
        }
    }

    fn read_message(&mut self, message: &Message, on_delta: OnDelta) {
        let reasoning_fields = [
            ("reasoning_content", read_text(&message.reasoning_content)),
            ("reasoning", read_text(&message.reasoning)),
            ("reasoning_text", read_text(&message.reasoning_text)),
        ];
        // Some servers send the same reasoning under several names.
        let details = read_array(&message.reasoning_details).iter();
        let join_details = || {
            details
                .flat_map(|detail| [read_text(&detail["text"]), read_text(&detail["summary"])])
                .collect::<String>()
        };
        match reasoning_fields.iter().find(|(_, reasoning_text)| !reasoning_text.is_empty()) {
            Some((_, reasoning_text)) => on_delta(DeltaKind::Reasoning, reasoning_text),
            None => on_delta(DeltaKind::Reasoning, &join_details()),
        }
        let opaque_fields = [("reasoning_opaque", read_text(&message.reasoning_opaque))];
        for (name, reasoning_text) in reasoning_fields
            .into_iter()
            .chain(opaque_fields)
            .filter(|(_, field_text)| !field_text.is_empty())
        {
            append_text(self.reasoning.entry(name).or_insert(Value::Null), reasoning_text);
        }
        for chunk in
            read_array(&message.content).iter().flat_map(|part| read_array(&part["thinking"]))
        {
            on_delta(DeltaKind::Reasoning, read_text(&chunk["text"]));
            self.thinking.push_str(read_text(&chunk["text"]));
        }
        for part in read_array(&message.content) {
            set_if_non_empty(&mut self.thinking_signature, &part["signature"]);
        }
        let parts = read_array(&message.content).iter().map(|part| &part["text"]);
        for fragment in
            parts.chain([&message.content]).map(read_text).filter(|text| !text.is_empty())
        {
            on_delta(DeltaKind::Text, fragment);
            self.text.push_str(fragment);
        }
        self.refusal.push_str(read_text(&message.refusal));
        for detail in read_array(&message.reasoning_details) {
            let details =
                self.reasoning.entry("reasoning_details").or_insert(Value::Array(Vec::new()));
            if let Some(details) = details.as_array_mut() {
                merge_reasoning_detail(details, detail);
            }
        }
        if !message.extra_content.is_null() {
            self.reasoning.insert(EXTRA_CONTENT_FIELD.into(), message.extra_content.clone());
        }
    }

    /// Returns the index of the call that `fragment` continues, or `None` if it starts a new call.
    /// Servers omit or repeat both indexes and ids, so neither is sufficient alone.
    fn find_continued_call(&self, fragment: &Value) -> Option<usize> {
        let (index, id) = (fragment["index"].as_u64(), read_text(&fragment["id"]));
        let matches_index = |call: &PartialCall| index.is_none() || call.index == index;
        let matches_id =
            |call: &PartialCall| matches_index(call) && !id.is_empty() && call.call.id == id;
        let call_index = self.calls.iter().rposition(matches_id);
        let call_index = call_index.or_else(|| self.calls.iter().rposition(matches_index))?;

        let (open_call, name) =
            (&self.calls[call_index].call, read_text(&fragment["function"]["name"]));
        if name.is_empty() || open_call.name.is_empty() {
            return Some(call_index);
        }
        let has_other_id = !id.is_empty() && id != open_call.id;
        let starts_new_object =
            read_arguments(&fragment["function"]["arguments"]).trim_start().starts_with('{');
        let is_complete = open_call.arguments.trim_end().ends_with('}');
        let is_complete = || is_complete && Json::parse(&open_call.arguments).is_ok();
        let is_anonymous = id.is_empty() && index.is_none();
        let is_new_call = has_other_id
            || name != open_call.name
            || (starts_new_object || is_anonymous) && is_complete();
        (!is_new_call).then_some(call_index)
    }

    fn extend_call(&mut self, call_index: usize, fragment: &Value, on_delta: OnDelta) {
        let PartialCall { call, extra, .. } = &mut self.calls[call_index];
        if call.id.is_empty() {
            set_if_non_empty(&mut call.id, &fragment["id"]);
        }
        set_if_non_empty(&mut call.name, &fragment["function"]["name"]);
        let argument_fragment = read_arguments(&fragment["function"]["arguments"]);
        on_delta(
            DeltaKind::Arguments { index: call_index as u32, name: &call.name },
            &argument_fragment,
        );
        call.arguments.push_str(&argument_fragment);
        extra.extend(select_fields(fragment, &[EXTRA_CONTENT_FIELD]));
    }
}

/// Merges the fragments of a reasoning block. The signature arrives with the last fragment.
fn merge_reasoning_detail(details: &mut Vec<Value>, detail: &Value) {
    let Some(fields) = detail.as_object() else { return };
    let open_detail = details.last_mut().filter(|last_detail| {
        let is_closed =
            !read_text(&last_detail["signature"]).is_empty() || last_detail.get("data").is_some();
        !is_closed
            && last_detail["type"] == detail["type"]
            && last_detail["index"] == detail["index"]
    });
    let Some(last_detail) = open_detail else { return details.push(detail.clone()) };
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
        match name.as_str() {
            "text" | "summary" => append_text(&mut last_detail[name], read_text(value)),
            _ => last_detail[name] = value.clone(),
        }
    }
}
