//! Converts a prompt to a Responses request.

use runlog_proto::model::{Message, Part, PartKind, Role};
use serde_json::{Value, json};

use crate::models::{
    attachments::{build_content, build_unsupported_part_error, build_url, get_file_name},
    body::{Body, build_array},
    fault::Fault,
    fields::{Object, merge_fields, set_nested_field},
    parsed_reply::{RequestSegment, Segment, restore_segments},
    prompt::{Prompt, WireIds, decode_json},
    schema,
    tool_names::to_wire_name,
    transcript,
};

const MIN_OUTPUT_TOKENS: u64 = 16;

/// Whether the output limit is at least the API's minimum.
pub fn is_output_limit_valid(prompt: &Prompt) -> bool {
    prompt.get_output_limit().is_none_or(|limit| limit >= MIN_OUTPUT_TOKENS)
}

pub fn build_body(prompt: &Prompt) -> Result<Body, Fault> {
    // By default, this API rewrites a tool's schema so that every property is required.
    let tools = prompt.encode_tools(|name, description, parameters| {
        json!({"type": "function", "name": name, "description": description,
               "parameters": parameters, "strict": false})
    })?;
    let instructions = prompt.encode_system_text(|text| (!text.is_empty()).then(|| text.into()))?;
    let start_index = match prompt.continuation {
        Some(continuation) => continuation.start_index,
        None => prompt.list_leading_system_messages().len(),
    };
    let ids = prompt.build_wire_ids();
    let messages = transcript::normalize_messages(prompt, start_index);
    let input = messages
        .iter()
        .map(|message| prompt.encode_message(message, &ids, || build_items(message, prompt, &ids)));
    let mut body = Body::new(build_fields(prompt)?);
    body.insert_array_unless_empty("tools", vec![tools]);
    if !instructions.is_empty() {
        body.insert_encoded("instructions", vec![instructions]);
    }
    body.insert_encoded("input", build_array(input.collect::<Result<Vec<_>, _>>()?));
    Ok(body)
}

fn build_fields(prompt: &Prompt) -> Result<Object, Fault> {
    let mut body = prompt.build_common_fields();
    translate_chat_params(&mut body);
    if let Some(continuation) = prompt.continuation {
        body.insert("previous_response_id".into(), continuation.state_id.into());
    }
    body.insert("store".into(), prompt.should_store.into());
    // GPT-4 models do not support reasoning, and have rejected requests for it.
    if !prompt.model.starts_with("gpt-4") {
        body.entry("include").or_insert(json!(["reasoning.encrypted_content"]));
    }
    if let Some(limit) = prompt.get_output_limit() {
        body.insert("max_output_tokens".into(), limit.into());
    }
    if let Some(schema) = prompt.response_schema {
        let mut format = schema::build_openai_format(decode_json(schema)?);
        format["type"] = "json_schema".into();
        set_nested_field(&mut body, "text", "format", format);
    }
    Ok(body)
}

/// Translates the chat completions parameters that this API names differently.
fn translate_chat_params(body: &mut Object) {
    for (name, parent, field) in [
        ("reasoning_effort", "reasoning", "effort"),
        ("verbosity", "text", "verbosity"),
        ("response_format", "text", "format"),
    ] {
        let Some(mut value) = body.shift_remove(name) else { continue };
        // This API has the fields of `json_schema` beside `type`.
        let schema_fields =
            value.as_object_mut().and_then(|format| format.shift_remove("json_schema"));
        let schema_fields =
            schema_fields.and_then(|schema_fields| serde_json::from_value(schema_fields).ok());
        set_nested_field(
            body,
            parent,
            field,
            merge_fields(value, schema_fields.unwrap_or_default()),
        );
    }
}

fn build_items<'a>(
    message: &'a Message,
    prompt: &Prompt<'a>,
    ids: &WireIds,
) -> Result<Vec<Value>, Fault> {
    if message.role == Role::Assistant {
        return Ok(build_output_items(message, prompt, ids));
    }
    let content = build_content(message, "input_text", convert_part)?;
    Ok(vec![match message.role {
        Role::Tool => json!({"type": "function_call_output",
                             "call_id": ids.get_result_id(message), "output": content}),
        role => json!({"role": role, "content": content}),
    }])
}

fn build_output_items<'a>(message: &'a Message, prompt: &Prompt<'a>, ids: &WireIds) -> Vec<Value> {
    let item = |segment: RequestSegment| match segment {
        Segment::Text { text, extra } => {
            let content = [json!({"type": "output_text", "text": text, "annotations": []})];
            let item = json!({"type": "message", "role": "assistant", "status": "completed",
                              "content": content});
            merge_fields(item, extra)
        }
        Segment::Call { call, extra } => {
            let item = json!({"type": "function_call", "call_id": ids.get_call_id(&call.id),
                              "name": to_wire_name(&call.name), "arguments": call.arguments.as_str()});
            merge_fields(item, extra)
        }
        Segment::Verbatim(item) => item,
    };
    restore_segments(message, prompt).into_iter().map(item).collect()
}

fn convert_part(part: &Part) -> Result<Value, Fault> {
    Ok(match (part.kind, &part.url) {
        (PartKind::Image, _) => {
            let detail = part.detail.as_deref().unwrap_or("auto");
            json!({"type": "input_image", "image_url": build_url(part), "detail": detail})
        }
        (PartKind::File, Some(url)) => json!({"type": "input_file", "file_url": url}),
        (PartKind::File, None) => {
            json!({"type": "input_file", "filename": get_file_name(part), "file_data": build_url(part)})
        }
        (PartKind::Audio, _) => return Err(build_unsupported_part_error("openai-responses", part)),
    })
}
