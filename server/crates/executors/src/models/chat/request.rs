//! Converts a prompt to a chat completion request.

use runlog_config::OutputLimitParam;
use runlog_proto::model::{Message, Part, PartKind, Role};
use serde_json::{Value, json};

use crate::models::{
    attachments::{build_content, build_unsupported_part_error, build_url, get_file_name},
    body::{Body, build_array},
    fault::Fault,
    fields::{Object, merge_fields},
    parsed_reply::{Segment, restore_segments},
    prompt::{Prompt, WireIds, decode_json},
    schema,
    tool_names::to_wire_name,
    transcript,
};

/// The value that Gemini documents for a call that it did not make.
const FOREIGN_CALL_SIGNATURE: &str = "skip_thought_signature_validator";

pub fn build_body(prompt: &Prompt, limit_param: OutputLimitParam) -> Result<Body, Fault> {
    let tools = prompt.encode_tools(|name, description, parameters| {
        let function = json!({"name": name, "description": description, "parameters": parameters});
        json!({"type": "function", "function": function})
    })?;
    let ids = prompt.build_wire_ids();
    let messages = transcript::alternate_roles(transcript::normalize_messages(prompt, 0), prompt);
    let messages = messages.iter().map(|message| {
        prompt.encode_message(message, &ids, || Ok([convert_message(message, prompt, &ids)?]))
    });
    let mut body = Body::new(build_fields(prompt, limit_param)?);
    body.insert_array_unless_empty("tools", vec![tools]);
    body.insert_encoded("messages", build_array(messages.collect::<Result<Vec<_>, _>>()?));
    Ok(body)
}

fn build_fields(prompt: &Prompt, limit_param: OutputLimitParam) -> Result<Object, Fault> {
    let mut body = prompt.build_common_fields();
    if let Some(limit) = prompt.get_output_limit() {
        let name = match limit_param {
            OutputLimitParam::MaxTokens => "max_tokens",
            OutputLimitParam::MaxCompletionTokens => "max_completion_tokens",
        };
        body.insert(name.into(), limit.into());
    }
    if let Some(schema) = prompt.response_schema {
        let format = schema::build_openai_format(decode_json(schema)?);
        body.insert(
            "response_format".into(),
            json!({"type": "json_schema", "json_schema": format}),
        );
    }
    if prompt.is_streaming && !prompt.adjustments.omits_stream_options {
        body.insert("stream_options".into(), json!({"include_usage": true}));
    }
    Ok(body)
}

fn convert_message<'a>(
    message: &'a Message,
    prompt: &Prompt<'a>,
    ids: &WireIds,
) -> Result<Value, Fault> {
    Ok(match message.role {
        Role::Assistant => build_assistant_message(message, prompt, ids),
        Role::Tool => {
            let id = ids.get_result_id(message);
            json!({"role": "tool", "tool_call_id": id, "content": message.text()})
        }
        role => json!({"role": role, "content": build_content(message, "text", convert_part)?}),
    })
}

fn build_assistant_message<'a>(message: &'a Message, prompt: &Prompt<'a>, ids: &WireIds) -> Value {
    let (mut fields, mut content, mut calls) = (Object::new(), String::new(), Vec::new());
    fields.insert("role".into(), "assistant".into());
    for segment in restore_segments(message, prompt) {
        match segment {
            Segment::Verbatim(Value::Object(reasoning)) => fields.extend(reasoning),
            Segment::Call { call, extra } => {
                let function =
                    json!({"name": to_wire_name(&call.name), "arguments": call.arguments.as_str()});
                let call = json!({"id": ids.get_call_id(&call.id), "type": "function", "function": function});
                calls.push(merge_fields(call, extra));
            }
            Segment::Text { text, .. } => content.push_str(&text),
            Segment::Verbatim(_) => {}
        }
    }
    if let Some(Value::Array(parts)) = fields.get_mut("content") {
        // Mistral's reasoning is in parts, before the text.
        parts.extend((!content.is_empty()).then(|| json!({"type": "text", "text": content})));
    } else {
        fields.insert("content".into(), (!content.is_empty()).then_some(content).into());
    }
    if prompt.adjustments.adds_reasoning_content {
        fields.entry("reasoning_content").or_insert(" ".into());
    }
    if let Some(Value::Object(first_call)) = calls.first_mut()
        && prompt.adjustments.adds_thought_signatures
    {
        let signature = json!({"google": {"thought_signature": FOREIGN_CALL_SIGNATURE}});
        first_call.entry("extra_content").or_insert(signature);
    }
    if !calls.is_empty() {
        fields.insert("tool_calls".into(), calls.into());
    }
    fields.into()
}

fn convert_part(part: &Part) -> Result<Value, Fault> {
    let build_audio_part = |data, format| json!({"type": "input_audio", "input_audio": {"data": data, "format": format}});
    Ok(match (part.kind, &part.data, part.media_type.as_str()) {
        (PartKind::Image, ..) => {
            let detail = part.detail.as_deref().unwrap_or("auto");
            json!({"type": "image_url", "image_url": {"url": build_url(part), "detail": detail}})
        }
        (PartKind::Audio, Some(data), "audio/wav" | "audio/x-wav") => build_audio_part(data, "wav"),
        (PartKind::Audio, Some(data), "audio/mpeg" | "audio/mp3") => build_audio_part(data, "mp3"),
        (PartKind::File, Some(_), _) => {
            let file = json!({"filename": get_file_name(part), "file_data": build_url(part)});
            json!({"type": "file", "file": file})
        }
        _ => return Err(build_unsupported_part_error("openai-chat", part)),
    })
}
