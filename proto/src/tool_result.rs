//! Converts the result of a tool call to the message that a model receives.

use std::collections::BTreeMap;

use crate::{
    Json,
    catalog::{Payload, ToolEffect},
    model::{Message, Part, PartKind, Role},
};

/// In a result that is an object: a string that the model receives before the other fields.
pub const TEXT_FIELD: &str = "runlog_text";
/// In a result that is an object: a list of [`Part`]s, each with `data`.
pub const ATTACHMENTS_FIELD: &str = "runlog_attachments";
/// The image formats that every provider accepts. Another one would make it reject the request.
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/// The message for an `aaa.tool.completed` or `aaa.tool.failed`. `None` for any other payload.
pub fn build_tool_message(payload: &Payload) -> Option<Message> {
    let (call_id, name, corrected_arguments, mut message) = match payload {
        Payload::ToolCompleted(completion) => {
            let message = expand_reserved_fields(&completion.result)
                .unwrap_or_else(|| Message::new(Role::Tool, completion.result.to_text()));
            (&completion.call_id, &completion.name, &completion.corrected_arguments, message)
        }
        Payload::ToolFailed(failure) => {
            let mut text = format!("{}: {}", failure.error.error_type, failure.error.message);
            if let Some(hold_notice) = failure.effect.and_then(ToolEffect::describe_hold) {
                text = format!("{text}\n{hold_notice}");
            }
            let message = Message { is_error: true, ..Message::new(Role::Tool, text) };
            (&failure.call_id, &failure.name, &failure.corrected_arguments, message)
        }
        _ => return None,
    };
    if let Some(arguments) = corrected_arguments {
        message.content = Some(format!("{}\n{}", describe_correction(arguments), message.text()));
    }
    Some(Message { tool_call_id: Some(call_id.clone()), name: Some(name.clone()), ..message })
}

/// The line that precedes the result of a call whose `arguments` an approver has corrected.
pub(crate) fn describe_correction(arguments: &Json) -> String {
    format!("[A person changed the arguments of this call to {arguments}]")
}

/// `None` if `result` has neither reserved field, or one of them has the wrong type.
fn expand_reserved_fields(result: &Json) -> Option<Message> {
    if !result.is_object() || !result.as_str().contains("\"runlog_") {
        return None;
    }
    let mut fields: BTreeMap<String, Json> = result.decode().ok()?;
    let (text, attachments) = (fields.remove(TEXT_FIELD), fields.remove(ATTACHMENTS_FIELD));
    text.as_ref().or(attachments.as_ref())?;
    let text: Option<String> = text.map(|text| text.decode()).transpose().ok()?;
    let attachments: Option<Vec<Part>> = attachments.map(|list| list.decode()).transpose().ok()?;

    let mut lines = Vec::from_iter(text);
    if !fields.is_empty() {
        lines.push(serde_json::to_string(&fields).ok()?);
    }
    let mut parts = Vec::new();
    for (number, part) in (1..).zip(attachments.unwrap_or_default()) {
        // A `url` would let the content of a result make the provider fetch any address.
        let is_sent = part.kind == PartKind::Image
            && IMAGE_TYPES.contains(&part.media_type.as_str())
            && part.data.is_some()
            && part.url.is_none();
        let name = part.name.as_ref().map(|name| format!(" {name}")).unwrap_or_default();
        let suffix = if is_sent { "" } else { ", not shown" };
        lines.push(format!("[attachment {number}: {}{name}{suffix}]", part.media_type));
        parts.extend(is_sent.then_some(part));
    }
    Some(Message { parts, ..Message::new(Role::Tool, lines.join("\n")) })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn convert_result(result: Value) -> Message {
        let data = json!({"call_id": "c1", "name": "look", "result": result}).to_string();
        build_tool_message(&Payload::decode("aaa.tool.completed", &data).unwrap()).unwrap()
    }

    #[test]
    fn only_a_failure_is_marked_as_an_error() {
        let data = r#"{"call_id":"c1","name":"look","error":{"type":"Timeout","message":"1s"}}"#;
        let message = build_tool_message(&Payload::decode("aaa.tool.failed", data).unwrap());
        let message = message.unwrap();
        assert_eq!((message.text(), message.is_error), ("Timeout: 1s", true));
        assert_eq!(message.tool_call_id.as_deref(), Some("c1"));
        assert!(!convert_result(json!("ok")).is_error);
    }

    #[test]
    fn supported_images_become_parts_and_other_attachments_are_only_listed() {
        let message =
            convert_result(json!({"width": 2, TEXT_FIELD: "A \"cat\".", ATTACHMENTS_FIELD: [
                {"type": "image", "media_type": "image/png", "data": "AAAA"},
                {"type": "image", "media_type": "image/tiff", "data": "BBBB", "name": "a.tiff"},
                {"type": "image", "media_type": "image/png", "url": "https://example.com/a.png"},
            ]}));
        let expected = "A \"cat\".\n{\"width\":2}\n[attachment 1: image/png]\n\
            [attachment 2: image/tiff a.tiff, not shown]\n[attachment 3: image/png, not shown]";
        assert_eq!(message.text(), expected);
        assert_eq!(
            Vec::from_iter(message.parts.iter().map(|part| part.data.as_deref())),
            [Some("AAAA")]
        );
    }

    #[test]
    fn any_other_result_is_sent_unchanged() {
        for result in [
            json!({"b": 1, "a": {TEXT_FIELD: "nested"}}),
            json!({TEXT_FIELD: 7}),
            json!({ATTACHMENTS_FIELD: [{"type": "video"}]}),
            json!([TEXT_FIELD]),
        ] {
            assert_eq!(convert_result(result.clone()).text(), result.to_string());
        }
    }
}
