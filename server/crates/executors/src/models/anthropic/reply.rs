//! Parses a Messages response, streamed or not.

use std::collections::BTreeMap;

use runlog_proto::{Json, model::DeltaKind};
use serde::Deserialize;
use serde_json::Value;

use crate::models::{
    deltas::OnDelta,
    fault::{Fault, FaultKind},
    fields::{
        Object, append_text, read_arguments, read_array, read_count, read_text, set_if_non_empty,
    },
    parsed_reply::{ParsedCall, ParsedReply, Segment},
    reply_parser::{ParseReply, build_parse_fault, parse_json_object},
    usage::read_anthropic_usage,
};

#[derive(Default)]
pub struct ReplyParser {
    blocks: BTreeMap<u64, Block>,
    call_count: u32,
    usage: Object,
    stop_reason: String,
    /// The provider's explanation of a refusal.
    explanation: String,
    model: String,
}

struct Block {
    fields: Value,
    /// A call's input as raw text, so that numbers keep their precision.
    input: String,
    /// In a stream, the index of this tool call within the reply.
    call_index: Option<u32>,
}

#[derive(Deserialize)]
struct RawMessage {
    content: Vec<RawBlock>,
}

#[derive(Deserialize)]
struct RawBlock {
    input: Option<Json>,
}

impl ParseReply for ReplyParser {
    fn parse_body(&mut self, body: &str) -> Result<(), Fault> {
        let message = parse_json_object(body)?;
        self.read_envelope(&message);
        let raw_message: RawMessage = serde_json::from_str(body).map_err(build_parse_fault)?;
        let blocks = read_array(&message["content"]).iter().zip(raw_message.content);
        let blocks = blocks.map(|(fields, RawBlock { input })| Block {
            fields: fields.clone(),
            input: input.map(|input| input.to_string()).unwrap_or_default(),
            call_index: None,
        });
        self.blocks = (0..).zip(blocks).collect();
        Ok(())
    }

    fn parse_event(&mut self, data: &str, on_delta: OnDelta) -> Result<bool, Fault> {
        let mut event = parse_json_object(data)?;
        let index = read_count(&event["index"]);
        match read_text(&event["type"]) {
            "message_start" => self.read_envelope(&event["message"]),
            "content_block_start" if event["content_block"].is_object() => {
                let fields = event["content_block"].take();
                on_delta(DeltaKind::Text, read_text(&fields["text"]));
                on_delta(DeltaKind::Reasoning, read_text(&fields["thinking"]));
                let call_index = (fields["type"] == "tool_use").then_some(self.call_count);
                self.call_count += u32::from(call_index.is_some());
                self.blocks.insert(index, Block { fields, input: String::new(), call_index });
            }
            "content_block_delta" => {
                let block = self.blocks.get_mut(&index);
                let block =
                    block.ok_or_else(|| build_parse_fault("a delta came before its block"))?;
                block.apply_delta(&event["delta"], on_delta);
            }
            "message_delta" => {
                self.read_envelope(&event);
                self.read_envelope(&event["delta"]);
            }
            "message_stop" => return Ok(true),
            _ => {}
        }
        Ok(false)
    }

    fn has_stopped(&self) -> bool {
        !self.stop_reason.is_empty()
    }

    fn into_parsed_reply(self) -> Result<ParsedReply, Fault> {
        let (usage, billing) = read_anthropic_usage(&self.usage.into());
        let segments = self.blocks.into_values().map(Block::into_segment).collect();
        let mut parsed_reply =
            ParsedReply { segments, usage, billing, model: self.model, ..ParsedReply::default() };
        match self.stop_reason.as_str() {
            "end_turn" | "stop_sequence" => {}
            reason @ "tool_use" => parsed_reply.require_call(reason),
            "max_tokens" | "model_context_window_exceeded" | "pause_turn" | "compaction" => {
                parsed_reply.is_truncated = true;
            }
            "" => {
                parsed_reply.fault =
                    Some(Fault::billed(FaultKind::Unusable, "the reply has no stop_reason"))
            }
            reason => {
                let kind = match reason {
                    "refusal" => FaultKind::ContentFiltered,
                    "schema_enforcement_failed" => FaultKind::Fatal,
                    "server_timeout" => FaultKind::Transient,
                    _ => FaultKind::Unusable,
                };
                let reason = format!("{reason}: {}", self.explanation);
                parsed_reply.fault =
                    Some(Fault::from_finish_reason(kind, reason.trim_end_matches(": ")));
            }
        }
        Ok(parsed_reply)
    }
}

impl ReplyParser {
    fn read_envelope(&mut self, envelope: &Value) {
        set_if_non_empty(&mut self.model, &envelope["model"]);
        set_if_non_empty(&mut self.stop_reason, &envelope["stop_reason"]);
        set_if_non_empty(&mut self.explanation, &envelope["stop_details"]["explanation"]);
        // Counts are running totals. Some gateways send 0 for one that is unchanged.
        let usage = &envelope["usage"];
        let is_final = !read_array(&usage["iterations"]).is_empty();
        let fields = usage.as_object().into_iter().flatten();
        let reported_fields =
            fields.filter(|(_, value)| !value.is_null() && (is_final || **value != 0));
        self.usage.extend(reported_fields.map(|(name, value)| (name.clone(), value.clone())));
    }
}

impl Block {
    fn apply_delta(&mut self, delta: &Value, on_delta: OnDelta) {
        on_delta(DeltaKind::Text, read_text(&delta["text"]));
        on_delta(DeltaKind::Reasoning, read_text(&delta["thinking"]));
        let input = read_text(&delta["partial_json"]);
        if let Some(index) = self.call_index {
            on_delta(DeltaKind::Arguments { index, name: read_text(&self.fields["name"]) }, input);
        }
        self.input.push_str(input);
        for name in ["text", "thinking", "signature", "content", "encrypted_content"] {
            if let Some(fragment) = delta[name].as_str() {
                append_text(&mut self.fields[name], fragment);
            }
        }
    }

    fn into_segment(self) -> Segment<String, ParsedCall> {
        let Self { mut fields, input, .. } = self;
        match read_text(&fields["type"]) {
            "text" => {
                Segment::Text { text: read_text(&fields["text"]).into(), extra: Object::new() }
            }
            "tool_use" => {
                let (id, name) =
                    (read_text(&fields["id"]).into(), read_text(&fields["name"]).into());
                let arguments =
                    if input.is_empty() { read_arguments(&fields["input"]) } else { input };
                Segment::Call { call: ParsedCall { id, name, arguments }, extra: Object::new() }
            }
            _ => {
                // The input of a provider-executed tool is also streamed.
                if let Some(fields) = fields.as_object_mut()
                    && let Ok(input) = serde_json::from_str(&input)
                {
                    fields.insert("input".into(), input);
                }
                Segment::Verbatim(fields)
            }
        }
    }
}
