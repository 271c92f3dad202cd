//! The body that `useChat` posts. Only one of its messages is read: history comes from the log.

use std::collections::HashMap;

use runlog_common::error::{Error, Result};
use runlog_proto::{
    Json,
    limits::MAX_INLINE_BYTES,
    model::{Part, PartKind},
};
use serde::Deserialize;
use serde_json::value::RawValue;

pub struct ChatRequest {
    pub chat_id: String,
    pub action: ChatAction,
}

pub enum ChatAction {
    Send(UserMessage),
    /// Streams a turn again, after submitting the user's responses to its pending calls.
    Continue {
        turn_index: u64,
        responses: UserResponses,
    },
}

pub struct UserMessage {
    pub id: String,
    pub text: String,
    /// A JSON list, or empty.
    pub attachments: String,
}

#[derive(Default)]
pub struct UserResponses {
    /// By approval id.
    pub decisions: HashMap<String, Decision>,
    /// The outputs of tool parts, by tool call id. Only those of pending questions are used.
    pub outputs: HashMap<String, Box<RawValue>>,
}

pub struct Decision {
    pub is_approved: bool,
    pub reason: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Body<'a> {
    id: String,
    #[serde(borrow)]
    messages: Vec<MessageHeader<'a>>,
    /// The message that the request concerns, if that may not be the last one.
    message_id: Option<String>,
}

#[derive(Deserialize)]
struct MessageHeader<'a> {
    id: String,
    role: String,
    #[serde(borrow)]
    parts: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum UserPart {
    Text { text: String },
    File { media_type: String, url: String, filename: Option<String> },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct AssistantPart {
    tool_call_id: Option<String>,
    output: Option<Box<RawValue>>,
    approval: Option<Approval>,
}

#[derive(Deserialize)]
struct Approval {
    id: String,
    approved: Option<bool>,
    reason: Option<String>,
}

pub fn parse_request(body: &[u8]) -> Result<ChatRequest> {
    let Body { id: chat_id, messages, message_id } =
        serde_json::from_slice(body).map_err(|error| Error::invalid("request", error))?;
    let named_message = messages.iter().rfind(|message| Some(&message.id) == message_id.as_ref());
    let message = named_message
        .or(messages.last())
        .ok_or_else(|| Error::invalid("messages", "it must have at least one message"))?;
    let action = match message.role.as_str() {
        "user" => ChatAction::Send(parse_user_message(message)?),
        "assistant" => ChatAction::Continue {
            turn_index: parse_turn_index(&chat_id, &message.id)?,
            responses: parse_responses(message.parts)?,
        },
        role => {
            let cause = format!("it must be \"user\" or \"assistant\", and is {role:?}");
            return Err(Error::invalid("the message's role", cause));
        }
    };
    Ok(ChatRequest { chat_id, action })
}

/// Returns the index of the turn to cancel.
pub fn parse_cancel_request(chat_id: &str, body: &[u8]) -> Result<u64> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase", deny_unknown_fields)]
    struct CancelBody {
        message_id: String,
    }

    let CancelBody { message_id } =
        serde_json::from_slice(body).map_err(|error| Error::invalid("request", error))?;
    parse_turn_index(chat_id, &message_id)
}

fn parse_parts<'a, T: Deserialize<'a>>(parts: &'a RawValue) -> Result<Vec<T>> {
    serde_json::from_str(parts.get()).map_err(|error| Error::invalid("the message's parts", error))
}

fn parse_user_message(message: &MessageHeader) -> Result<UserMessage> {
    if message.id.is_empty() {
        return Err(Error::invalid("the message's id", "it must not be empty"));
    }
    let (mut texts, mut files) = (Vec::new(), Vec::new());
    for part in parse_parts(message.parts)? {
        match part {
            UserPart::Text { text } => texts.push(text),
            UserPart::File { media_type, url, filename } => {
                files.push(build_attachment(media_type, url, filename)?)
            }
        }
    }
    let text = texts.join("\n\n");
    if text.trim().is_empty() && files.is_empty() {
        return Err(Error::invalid("the message's parts", "they have no text and no file"));
    }
    if text.len() > MAX_INLINE_BYTES {
        let cause = format!("it has {} bytes, and the limit is {MAX_INLINE_BYTES}", text.len());
        return Err(Error::invalid("the message's text", cause));
    }
    let attachments = match files.is_empty() {
        true => String::new(),
        false => Json::encode(&files).map_err(|error| Error::invalid("files", error))?.to_string(),
    };
    Ok(UserMessage { id: message.id.clone(), text, attachments })
}

fn build_attachment(media_type: String, url: String, name: Option<String>) -> Result<Part> {
    let kind = match media_type.split('/').next() {
        Some("image") => PartKind::Image,
        Some("audio") => PartKind::Audio,
        _ => PartKind::File,
    };
    let (data, url) = match url.strip_prefix("data:").map(|rest| rest.split_once(";base64,")) {
        Some(Some((_, data))) => (Some(data.to_owned()), None),
        Some(None) => return Err(Error::invalid("a file's url", "a data URL must use base64")),
        None => (None, Some(url)),
    };
    Ok(Part { kind, media_type, data, url, name, size: None, detail: None })
}

fn parse_turn_index(chat_id: &str, message_id: &str) -> Result<u64> {
    let index = message_id.strip_prefix(chat_id).and_then(|suffix| suffix.strip_prefix(":t"));
    index.and_then(|index| index.parse().ok()).ok_or_else(|| {
        let cause = format!("{message_id:?} is not an assistant message of the chat {chat_id:?}");
        Error::invalid("the message's id", cause)
    })
}

fn parse_responses(parts: &RawValue) -> Result<UserResponses> {
    let mut responses = UserResponses::default();
    for AssistantPart { tool_call_id, output, approval } in parse_parts(parts)? {
        responses.outputs.extend(tool_call_id.zip(output));
        if let Some(Approval { id, approved: Some(is_approved), reason }) = approval {
            let decision = Decision { is_approved, reason: reason.unwrap_or_default() };
            responses.decisions.insert(id, decision);
        }
    }
    Ok(responses)
}
