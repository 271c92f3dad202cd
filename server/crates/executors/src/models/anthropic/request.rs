//! Converts a prompt to a Messages request.

use std::{borrow::Cow, iter};

use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use runlog_proto::model::{Message, Part, PartKind, Role};
use serde_json::{Value, json};

use crate::models::{
    attachments::{build_unsupported_part_error, get_file_name},
    body::{Body, build_array, encode_values},
    fault::Fault,
    fields::{Object, set_nested_field},
    parsed_reply::{Segment, restore_segments},
    prompt::{Prompt, WireIds, decode_json},
    schema,
    tool_names::to_wire_name,
    transcript,
};

/// The API requires a limit. The default is the model's maximum, so that no reply is truncated
/// unnecessarily.
const MAX_OUTPUT_TOKENS: u64 = 128_000;
const CLAUDE_4_5_MAX_OUTPUT_TOKENS: u64 = 64_000;
/// A longer reply can take over ten minutes, for which an unstreamed request would be silent.
const MAX_UNSTREAMED_TOKENS: u64 = 21_333;
const MIN_THINKING_TOKENS: u64 = 1024;

/// A model with a lower maximum reports it in the error that rejects this value.
pub fn get_max_output_tokens(model: &str) -> u64 {
    if model.contains("-4-5") { CLAUDE_4_5_MAX_OUTPUT_TOKENS } else { MAX_OUTPUT_TOKENS }
}

pub fn must_stream(prompt: &Prompt) -> bool {
    prompt.is_streaming || prompt.get_output_limit() > Some(MAX_UNSTREAMED_TOKENS)
}

pub fn build_body(prompt: &Prompt, is_caching_enabled: bool) -> Result<Body, Fault> {
    let mut body = Body::new(prompt.build_common_fields());
    set_output_limit(&mut body.fields, prompt.get_output_limit().unwrap_or(MAX_OUTPUT_TOKENS));
    let mut tools = prompt.encode_tools(|name, description, schema| {
        json!({"name": name, "description": description, "input_schema": schema})
    })?;

    let mut system = vec![prompt.encode_system_text(build_text_block)?];
    // Recent models reject a forced tool call, which was the older way to get JSON.
    if let Some(schema) = prompt.response_schema {
        if let Some(schema) = schema::to_enforceable_schema(&decode_json(schema)?) {
            let format = json!({"type": "json_schema", "schema": schema});
            set_nested_field(&mut body.fields, "output_config", "format", format);
        } else {
            let instruction =
                format!("Answer with JSON alone, unfenced, that fits this schema: {schema}");
            system.push(encode_values(build_text_block(&instruction)));
        }
    }

    let start_index = prompt.list_leading_system_messages().len();
    let mut turns = build_turns(&transcript::normalize_messages(prompt, start_index), prompt)?;
    if is_caching_enabled {
        // One cache breakpoint for the prefix that the agent's runs share, and one for the
        // conversation so far.
        add_cache_breakpoint(iter::once(&mut tools).chain(&mut system));
        let last_user_turn = turns.iter_mut().rfind(|(role, _)| *role == Role::User);
        add_cache_breakpoint(last_user_turn.into_iter().flat_map(|(_, parts)| parts));
    }
    body.insert_array_unless_empty("tools", vec![tools]);
    body.insert_array_unless_empty("system", system);
    body.insert_encoded("messages", build_array(turns.into_iter().map(encode_turn)));
    Ok(body)
}

/// Adds `cache_control` to the last of the objects in `parts`.
fn add_cache_breakpoint<'a>(mut parts: impl DoubleEndedIterator<Item = &'a mut Bytes>) {
    if let Some(part) = parts.rfind(|part| !part.is_empty()) {
        let open_object = &part[..part.len() - 1];
        *part = [open_object, br#","cache_control":{"type":"ephemeral"}}"#].concat().into();
    }
}

fn encode_turn((role, parts): (Role, Vec<Bytes>)) -> Bytes {
    let prefix = match role {
        Role::Assistant => r#"{"role":"assistant","content":"#,
        _ => r#"{"role":"user","content":"#,
    };
    let mut chunks = vec![Bytes::from(prefix)];
    chunks.extend(build_array(parts));
    chunks.push(Bytes::from("}"));
    chunks.concat().into()
}

/// Thinking counts as output, and its budget must be below the limit.
fn set_output_limit(body: &mut Object, limit: u64) {
    let thinking = body.get("thinking").and_then(|thinking| thinking["budget_tokens"].as_u64());
    body.insert("max_tokens".into(), limit.into());
    match thinking {
        Some(_) if limit <= MIN_THINKING_TOKENS => drop(body.shift_remove("thinking")),
        Some(budget) if budget >= limit => {
            let budget = (limit / 2).max(MIN_THINKING_TOKENS);
            set_nested_field(body, "thinking", "budget_tokens", budget.into());
        }
        _ => {}
    }
}

/// Builds non-empty turns with alternating roles. Tool results and later system messages get the
/// user role.
fn build_turns<'a>(
    messages: &'a [Cow<Message>],
    prompt: &Prompt<'a>,
) -> Result<Vec<(Role, Vec<Bytes>)>, Fault> {
    let (ids, mut turns) = (prompt.build_wire_ids(), Vec::<(Role, Vec<Bytes>)>::new());
    for message in messages {
        let blocks = prompt.encode_message(message, &ids, || match message.role {
            Role::Assistant => build_assistant_blocks(message, prompt, &ids),
            Role::Tool => Ok(vec![build_result_block(message, &ids)?]),
            Role::User | Role::System => build_content_blocks(message),
        })?;
        let role = if message.role == Role::Assistant { Role::Assistant } else { Role::User };
        match turns.last_mut() {
            _ if blocks.is_empty() => {}
            Some((last_role, last_blocks)) if *last_role == role => last_blocks.push(blocks),
            _ => turns.push((role, vec![blocks])),
        }
    }
    Ok(turns)
}

fn build_content_blocks(message: &Message) -> Result<Vec<Value>, Fault> {
    build_text_block(message.text())
        .map(Ok)
        .into_iter()
        .chain(message.parts.iter().map(convert_part))
        .collect()
}

fn build_result_block(result: &Message, ids: &WireIds) -> Result<Value, Fault> {
    let content: Value = match result.parts.is_empty() {
        true => result.text().into(),
        false => build_content_blocks(result)?.into(),
    };
    let mut block = json!({"type": "tool_result", "tool_use_id": ids.get_result_id(result), "content": content});
    if result.is_error {
        block["is_error"] = true.into();
    }
    Ok(block)
}

fn build_assistant_blocks<'a>(
    message: &'a Message,
    prompt: &Prompt<'a>,
    ids: &WireIds,
) -> Result<Vec<Value>, Fault> {
    let mut blocks = Vec::new();
    for segment in restore_segments(message, prompt) {
        match segment {
            Segment::Text { text, .. } => blocks.extend(build_text_block(&text)),
            Segment::Call { call, .. } => {
                let block = json!({"type": "tool_use", "id": ids.get_call_id(&call.id),
                    "name": to_wire_name(&call.name), "input": decode_json(&call.arguments)?});
                blocks.push(block);
            }
            Segment::Verbatim(block) => blocks.push(block),
        }
    }
    Ok(blocks)
}

/// The API rejects a block that contains only whitespace.
fn build_text_block(text: &str) -> Option<Value> {
    (!text.trim().is_empty()).then(|| json!({"type": "text", "text": text}))
}

fn convert_part(part: &Part) -> Result<Value, Fault> {
    let unsupported_error = || build_unsupported_part_error("anthropic", part);
    let source = match (&part.data, part.media_type.as_str()) {
        (None, _) => json!({"type": "url", "url": part.url}),
        (Some(data), media_type) if media_type.starts_with("text/") => {
            let text =
                BASE64_STANDARD.decode(data).ok().and_then(|bytes| String::from_utf8(bytes).ok());
            json!({"type": "text", "media_type": "text/plain", "data": text.ok_or_else(unsupported_error)?})
        }
        (Some(data), media_type) => {
            json!({"type": "base64", "media_type": media_type, "data": data})
        }
    };
    match part.kind {
        PartKind::Image => Ok(json!({"type": "image", "source": source})),
        PartKind::File if part.media_type == "application/pdf" || source["type"] == "text" => {
            Ok(json!({"type": "document", "source": source, "title": get_file_name(part)}))
        }
        _ => Err(unsupported_error()),
    }
}
