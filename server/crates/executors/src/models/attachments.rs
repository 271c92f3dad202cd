//! Validates and converts a prompt's attachments. None is dropped silently.

use anyhow::{bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use runlog_proto::model::{Message, Part, PartKind, Role};
use serde_json::{Value, json};

use super::fault::{Fault, FaultKind};

const MAX_ATTACHMENT_BYTES: usize = 20 << 20;
/// The media type, offset and magic bytes of each image format.
const SIGNATURES: &[(&str, usize, &[u8])] = &[
    ("image/png", 0, b"\x89PNG\r\n\x1a\n"),
    ("image/jpeg", 0, b"\xff\xd8\xff"),
    ("image/gif", 0, b"GIF8"),
    ("image/webp", 8, b"WEBP"),
];

/// Validates all attachments except those of tool results, which are omitted if they are unusable.
pub fn check_attachments(messages: &[Message], modalities: &[PartKind]) -> Result<(), Fault> {
    for (index, message) in
        messages.iter().enumerate().filter(|(_, message)| message.role != Role::Tool)
    {
        for (part_index, part) in message.parts.iter().enumerate() {
            let build_error = |kind, reason: &str| {
                Fault::unbilled(kind, format!("messages[{index}].parts[{part_index}]: {reason}"))
            };
            if !modalities.contains(&part.kind) {
                let reason =
                    format!("the model's `modalities` do not have {}", get_kind_name(part));
                return Err(build_error(FaultKind::UnsupportedModality, &reason));
            }
            if message.role != Role::User {
                return Err(build_error(
                    FaultKind::Fatal,
                    "only a user or tool message can have attachments",
                ));
            }
            check_part(part)
                .map_err(|reason| build_error(FaultKind::Fatal, &reason.to_string()))?;
        }
    }
    Ok(())
}

/// Whether `part` is a valid image of a type that every provider accepts.
pub fn is_usable_image(part: &Part, modalities: &[PartKind]) -> bool {
    modalities.contains(&PartKind::Image)
        && part.kind == PartKind::Image
        && SIGNATURES.iter().any(|(media_type, ..)| *media_type == part.media_type)
        && check_part(part).is_ok()
}

fn check_part(part: &Part) -> anyhow::Result<()> {
    let (kind, media_type) = (get_kind_name(part), part.media_type.as_str());
    let is_token = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c))
    };
    let type_parts = media_type
        .split_once('/')
        .filter(|(top_level_type, subtype)| is_token(top_level_type) && is_token(subtype));
    ensure!(
        type_parts.is_some_and(
            |(top_level_type, _)| part.kind == PartKind::File || top_level_type == kind
        ),
        "{media_type:?} is not a media type for {kind}"
    );
    let detail = part.detail.as_deref();
    ensure!(
        matches!(detail, None | Some("auto" | "low" | "high")),
        "`detail` is auto, low or high"
    );
    let data = match (&part.data, &part.url) {
        (Some(data), None) => data,
        (None, Some(url)) if url.starts_with("https://") => return Ok(()),
        (None, Some(_)) => bail!("`url` must begin with https://"),
        _ => bail!("give either `data` or `url`"),
    };
    let size = data.trim_end_matches('=').len() * 3 / 4;
    ensure!(
        size <= MAX_ATTACHMENT_BYTES,
        "{size} bytes is over the limit of {MAX_ATTACHMENT_BYTES}"
    );
    let Ok(bytes) = BASE64_STANDARD.decode(data) else { bail!("`data` is not base64") };
    ensure!(!bytes.is_empty(), "`data` is empty");
    if let Some((_, offset, signature)) = SIGNATURES.iter().find(|(name, ..)| *name == media_type) {
        let has_signature = bytes.get(*offset..).is_some_and(|bytes| bytes.starts_with(signature));
        ensure!(has_signature, "`data` is not {media_type}");
    }
    Ok(())
}

pub fn get_kind_name(part: &Part) -> &'static str {
    match part.kind {
        PartKind::Image => "image",
        PartKind::Audio => "audio",
        PartKind::File => "file",
    }
}

/// Builds a message's content for either OpenAI API: a string, or a list that includes its parts.
pub fn build_content(
    message: &Message,
    text_type: &str,
    convert_part: fn(&Part) -> Result<Value, Fault>,
) -> Result<Value, Fault> {
    if message.parts.is_empty() {
        return Ok(message.text().into());
    }
    let text = Some(message.text()).filter(|text| !text.is_empty());
    let text = text.map(|text| Ok(json!({"type": text_type, "text": text})));
    text.into_iter().chain(message.parts.iter().map(convert_part)).collect()
}

/// Returns the part's URL, or its data as a `data:` URL.
pub fn build_url(part: &Part) -> String {
    let data = part.data.as_deref().unwrap_or_default();
    part.url.clone().unwrap_or_else(|| format!("data:{};base64,{data}", part.media_type))
}

/// Returns the part's name without its directory. OpenAI requires a name for every file.
pub fn get_file_name(part: &Part) -> String {
    let name = part.name.as_deref().and_then(|name| name.rsplit(['/', '\\']).next());
    let extension = part.media_type.rsplit('/').next().unwrap_or_default();
    name.filter(|name| !name.is_empty()).map_or(format!("attachment.{extension}"), Into::into)
}

/// Builds the error for a `part` whose form `api` does not support.
pub fn build_unsupported_part_error(api: &str, part: &Part) -> Fault {
    let source = if part.url.is_some() { "a url" } else { "data" };
    let message = format!("the {api} API cannot take {} as {source}", part.media_type);
    Fault::unbilled(FaultKind::Fatal, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_image(mut part: Value) -> Option<Fault> {
        part["type"] = "image".into();
        let message = serde_json::from_value(json!({"role": "user", "parts": [part]})).unwrap();
        check_attachments(&[message], &[PartKind::Image]).err()
    }

    #[test]
    fn invalid_attachment_error_includes_its_path() {
        let png = BASE64_STANDARD.encode(b"\x89PNG\r\n\x1a\nrest");
        assert_eq!(check_image(json!({"media_type": "image/png", "data": png})), None);
        for (part, expected) in [
            (json!({"media_type": "image/gif", "data": png}), "is not image/gif"),
            (json!({"media_type": "text/plain", "data": png}), "not a media type"),
            (json!({"media_type": "image/png;x,", "data": png}), "not a media type"),
            (json!({"media_type": "image/png", "data": "%%%%"}), "not base64"),
            (json!({"media_type": "image/png", "data": "A".repeat(28 << 20)}), "over the limit"),
            (json!({"media_type": "image/png", "url": "file:///a.png"}), "https://"),
            (json!({"media_type": "image/png"}), "either"),
        ] {
            let message = check_image(part).unwrap().message;
            assert!(
                message.starts_with("messages[0].parts[0]") && message.contains(expected),
                "{message}"
            );
        }
    }
}
