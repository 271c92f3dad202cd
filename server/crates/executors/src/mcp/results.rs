//! Converts an MCP tool's result to the JSON that is logged, without loss or duplication.

use std::collections::HashSet;

use base64::{Engine, prelude::BASE64_STANDARD};
use indexmap::IndexMap;
use rmcp::model::CallToolResult;
use runlog_proto::{
    Json,
    tool_result::{ATTACHMENTS_FIELD, TEXT_FIELD},
};
use runlog_sdk::Failure;
use serde_json::{Map, Value, json};

/// The tool ran, and reported a failure.
const TOOL_ERROR: &str = "ToolError";
const UNKNOWN_MEDIA_TYPE: &str = "application/octet-stream";
/// An unlabelled string is tested for image data only from this length on.
const MIN_IMAGE_CHARS: usize = 1024;

pub fn convert_result(result: CallToolResult) -> Result<Json, Failure> {
    let mut attachments = Attachments::default();
    let mut texts = Vec::new();
    for block in &result.content {
        let mut block = json!(block);
        if let Some(text) = block["text"].as_str() {
            texts.push(text.to_owned());
        } else if let Some(text) = block["resource"]["text"].as_str() {
            if result.content.len() > 1 {
                texts.push(format!("[resource {}]", block["resource"]["uri"]));
            }
            texts.push(text.to_owned());
        } else if block["type"] == "resource_link" {
            texts.push(block.to_string());
        } else {
            attachments.extract_binary_data(&mut block);
        }
    }
    let mut structured_content = result.structured_content;
    let unique_texts = structured_content.as_ref().map(|value| remove_copies(&texts, value));
    structured_content.iter_mut().for_each(|value| attachments.extract_binary_data(value));

    if result.is_error == Some(true) {
        let is_copied = unique_texts
            .is_some_and(|remaining_texts| remaining_texts.is_empty() && !texts.is_empty());
        texts.extend(structured_content.filter(|_| !is_copied).map(|value| value.to_string()));
        texts.extend(
            attachments
                .0
                .values()
                .map(|attachment| format!("[not shown: {}]", attachment.media_type)),
        );
        return Err(Failure::new(TOOL_ERROR, texts.join("\n")));
    }
    let value =
        combine_content(unique_texts.unwrap_or(texts).join("\n"), structured_content, attachments);
    Json::parse(&value.to_string())
        .map_err(|error| Failure::abandoned(format!("the result cannot be stored: {error}")))
}

/// If there is only `text` or only `structured_content`, that is the result. Otherwise the result
/// is an object that keeps the fields of `structured_content`, so that expressions can still read
/// them.
fn combine_content(
    text: String,
    structured_content: Option<Value>,
    attachments: Attachments,
) -> Value {
    let has_attachments = !attachments.0.is_empty();
    let mut fields = match structured_content {
        None if !has_attachments => return text.into(),
        Some(value) if !has_attachments && text.is_empty() => return value,
        None => Map::new(),
        Some(Value::Object(fields)) => fields,
        Some(value) => Map::from_iter([("result".into(), value)]),
    };
    if !text.is_empty() {
        fields.insert(TEXT_FIELD.into(), text.into());
    }
    if has_attachments {
        fields.insert(ATTACHMENTS_FIELD.into(), attachments.into_parts());
    }
    fields.into()
}

/// The `texts` that do not repeat `structured_content`, one of its fields, or an item of one.
/// Those are the copies that servers add for clients without structured content.
fn remove_copies(texts: &[String], structured_content: &Value) -> Vec<String> {
    let fields = structured_content
        .as_object()
        .into_iter()
        .flat_map(Map::values)
        .chain([structured_content]);
    let items = fields.clone().filter_map(Value::as_array).flatten();
    let values: HashSet<&Value> = fields.chain(items).collect();
    let strings: HashSet<&str> = values.iter().filter_map(|value| value.as_str()).collect();
    let is_copy = |text: &str| {
        strings.contains(text)
            || serde_json::from_str(text).is_ok_and(|value: Value| values.contains(&value))
    };
    texts.iter().filter(|text| !is_copy(text)).cloned().collect()
}

struct Attachment {
    media_type: String,
    uri: Option<String>,
}

/// Keyed by base64 data, since a server usually repeats the content in the structured content.
#[derive(Default)]
struct Attachments(IndexMap<String, Attachment>);

impl Attachments {
    /// Moves the binary data out of `value`, and replaces each item with `[attachment N]`.
    fn extract_binary_data(&mut self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.extract_binary_data(item)),
            Value::Object(fields) => {
                let get_text = |key| fields.get(key).and_then(Value::as_str).map(String::from);
                let (media_type, uri) = (get_text("mimeType"), get_text("uri"));
                let data_key = match get_text("type").as_deref() {
                    Some("image" | "audio") if media_type.is_some() => Some("data"),
                    _ => uri.is_some().then_some("blob"),
                };
                if let Some(Value::String(data)) = data_key.and_then(|key| fields.get_mut(key)) {
                    *data = self.add_attachment(data, media_type, uri);
                }
                fields.values_mut().for_each(|field| self.extract_binary_data(field));
            }
            Value::String(text) if text.len() >= MIN_IMAGE_CHARS => {
                let data_url =
                    text.strip_prefix("data:").and_then(|url_body| url_body.split_once(";base64,"));
                let data = data_url.map_or(text.as_str(), |(_, data)| data);
                if self.0.contains_key(data) || detect_image_type(data).is_some() {
                    *text = self.add_attachment(data, None, None);
                }
            }
            _ => {}
        }
    }

    /// Returns the placeholder for `data`.
    fn add_attachment(
        &mut self,
        data: &str,
        declared_type: Option<String>,
        uri: Option<String>,
    ) -> String {
        let entry = self.0.entry(data.split_ascii_whitespace().collect());
        let (number, detected_type) = (entry.index() + 1, detect_image_type(entry.key()));
        // A provider rejects the whole request if an image is not of its stated type.
        let is_image_type = |declared_type: &String| {
            ["png", "jpeg", "gif", "webp"].iter().any(|suffix| declared_type.ends_with(suffix))
        };
        let media_type = detected_type
            .map(String::from)
            .or(declared_type.filter(|media_type| !is_image_type(media_type)));
        entry.or_insert(Attachment {
            media_type: media_type.unwrap_or_else(|| UNKNOWN_MEDIA_TYPE.into()),
            uri,
        });
        format!("[attachment {number}]")
    }

    fn into_parts(self) -> Value {
        let parts = self.0.into_iter().map(|(data, Attachment { media_type, uri })| {
            let kind = match media_type.split_once('/') {
                Some((top_level_type @ ("image" | "audio"), _)) => top_level_type,
                _ => "file",
            };
            let mut part = json!({"type": kind, "media_type": media_type});
            part["data"] = data.into();
            if let Some(uri) = uri {
                part["name"] = uri.into();
            }
            part
        });
        parts.collect()
    }
}

/// `None` unless `data` is valid base64 that begins with the signature of a common image format.
fn detect_image_type(data: &str) -> Option<&'static str> {
    let media_type = match BASE64_STANDARD.decode(data.get(..16)?).ok()?[..] {
        [0x89, b'P', b'N', b'G', b'\r', b'\n', 0x1a, b'\n', ..] => "image/png",
        [0xff, 0xd8, 0xff, ..] => "image/jpeg",
        [b'G', b'I', b'F', b'8', ..] => "image/gif",
        [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P'] => "image/webp",
        _ => return None,
    };
    BASE64_STANDARD.decode(data).is_ok().then_some(media_type)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert_json_result(result: Value) -> Result<Value, Failure> {
        convert_result(serde_json::from_value(result).unwrap()).map(|json| json.decode().unwrap())
    }

    fn build_texts(texts: &[&str]) -> Value {
        texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
    }

    fn encode_png() -> String {
        BASE64_STANDARD.encode([&b"\x89PNG\r\n\x1a\n"[..], &[7; 2_000]].concat())
    }

    #[test]
    fn text_is_preserved_unless_it_duplicates_structured_content() {
        for (texts, structured_content, expected) in [
            (&["{ \"b\": 2, \"a\": 1 }"][..], json!({"a": 1, "b": 2}), None),
            (&["hello"], json!({"content": "hello"}), None),
            (&["1", "{\"a\": 2}"], json!({"result": [1, {"a": 2}]}), None),
            (&[], json!(null), None),
            (&["A1, B2"], json!({"count": 2}), Some(json!({"count": 2, TEXT_FIELD: "A1, B2"}))),
            (&["two", "[1,2]"], json!([1, 2]), Some(json!({"result": [1, 2], TEXT_FIELD: "two"}))),
        ] {
            let result =
                json!({"content": build_texts(texts), "structuredContent": structured_content});
            assert_eq!(
                convert_json_result(result),
                Ok(expected.unwrap_or(structured_content)),
                "{texts:?}"
            );
        }
    }

    #[test]
    fn duplicate_image_is_extracted_once_from_any_field() {
        let png = encode_png();
        let block = json!({"type": "image", "mimeType": "image/jpeg", "data": png});
        let structured_content =
            json!({"blocks": [block], "bare": png, "url": format!("data:image/png;base64,{png}")});
        for content in [json!([block]), json!([]), build_texts(&[&structured_content.to_string()])]
        {
            let result = convert_json_result(
                json!({"content": content, "structuredContent": structured_content}),
            );
            let expected = json!({
                "blocks": [{"type": "image", "mimeType": "image/jpeg", "data": "[attachment 1]"}],
                "bare": "[attachment 1]", "url": "[attachment 1]",
                ATTACHMENTS_FIELD: [{"type": "image", "media_type": "image/png", "data": png}],
            });
            assert_eq!(result, Ok(expected));
        }
    }

    #[test]
    fn other_content_is_preserved_and_invalid_image_gets_generic_media_type() {
        let link = json!({"type": "resource_link", "uri": "file:///c", "name": "c"});
        let result = convert_json_result(json!({"content": [
            {"type": "image", "mimeType": "image/png", "data": "AAAA"},
            {"type": "audio", "mimeType": "audio/wav", "data": "BBBB"},
            {"type": "resource", "resource": {"uri": "file:///a", "blob": "CCCC"}},
            {"type": "resource", "resource": {"uri": "file:///b", "text": "B."}},
            link,
        ]}));
        let expected = json!({
            TEXT_FIELD: format!("[resource \"file:///b\"]\nB.\n{link}"),
            ATTACHMENTS_FIELD: [
                {"type": "file", "media_type": UNKNOWN_MEDIA_TYPE, "data": "AAAA"},
                {"type": "audio", "media_type": "audio/wav", "data": "BBBB"},
                {"type": "file", "media_type": UNKNOWN_MEDIA_TYPE, "data": "CCCC", "name": "file:///a"},
            ],
        });
        assert_eq!(result, Ok(expected));
    }

    #[test]
    fn error_includes_text_and_structured_content() {
        for (text, expected) in
            [("Declined.", "Declined.\n{\"code\":51}"), ("{\"code\":51}", "{\"code\":51}")]
        {
            let result = json!({"content": build_texts(&[text]), "isError": true, "structuredContent": {"code": 51}});
            assert_eq!(convert_json_result(result), Err(Failure::new(TOOL_ERROR, expected)));
        }
    }
}
