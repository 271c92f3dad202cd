//! The texts of a model request that guards check, and how a redaction is written back to each.

use runlog_agent::{is_recall_message, list_input_messages};
use runlog_common::error::Result;
use runlog_config::{
    attachment_text,
    guards::{Content, Subject},
};
use runlog_proto::{
    Json,
    catalog::{LlmRequested, Payload},
    guard::Stage,
    model::{Message, Role},
    session::parse_steered_name,
};
use serde_json::json;

use super::item::{EvaluationItem, MessageField, TextLocation};
use crate::{state::call::Call, step::run::Run};

/// Earlier messages of the conversation were checked with their own requests.
pub fn list_new_messages(llm_request: &mut LlmRequested) -> Vec<&mut Message> {
    let delta = llm_request.conv.iter_mut().flat_map(|conv| &mut conv.delta);
    llm_request.request.messages.iter_mut().chain(delta).collect()
}

/// Each text of `message` other than its content.
fn list_other_fields(message: &Message) -> Vec<(MessageField, Content)> {
    let name = message.name.clone().filter(|_| message.role != Role::Tool && !message.is_notice());
    let mut texts = vec![(MessageField::Name, name)];
    for (index, part) in message.parts.iter().enumerate() {
        let data = part.data.as_deref();
        let text = data.and_then(|data| attachment_text::decode_text(&part.media_type, data));
        texts.push((MessageField::AttachmentData(index), text));
        texts.push((MessageField::AttachmentName(index), part.name.clone()));
        texts.push((MessageField::AttachmentUrl(index), part.url.clone()));
    }
    let arguments = message.tool_calls.iter().enumerate().map(|(index, call)| {
        let raw_arguments = call.raw_arguments.clone().map(Content::Text);
        (
            MessageField::Arguments(index),
            raw_arguments.unwrap_or_else(|| Content::Json(call.arguments.clone())),
        )
    });
    let texts = texts.into_iter().filter_map(|(field, text)| Some((field, Content::Text(text?))));
    texts.chain(arguments).collect()
}

pub fn write_field(message: &mut Message, field: MessageField, text: String) {
    match field {
        MessageField::Content => message.content = Some(text),
        MessageField::Name => message.name = None,
        MessageField::AttachmentData(index) => {
            let part = &mut message.parts[index];
            part.data = Some(attachment_text::encode_text(&text));
            part.size = part.size.map(|_| text.len() as u64);
        }
        MessageField::AttachmentName(index) => message.parts[index].name = Some(text),
        MessageField::AttachmentUrl(index) => message.parts[index].url = Some(text),
        MessageField::Arguments(index) => {
            // The replacement of a number leaves text that is not JSON.
            let arguments =
                Json::parse_object(&text).unwrap_or_else(|_| json!({"text": text}).into());
            let call = &mut message.tool_calls[index];
            (call.arguments, call.raw_arguments) = (arguments, None);
        }
    }
    // The opaque reasoning data contains the original text.
    message.opaque = None;
}

fn build_item(message: &Message, location: TextLocation, content: Content) -> EvaluationItem {
    let has_media = location.1 == MessageField::Content && !message.parts.is_empty();
    let subject = Subject { stage: Stage::Input, content, tool: None, has_media };
    let is_steered = message.name.as_deref().and_then(parse_steered_name).is_some();
    EvaluationItem { location: Some(location), is_steered, ..EvaluationItem::new(subject) }
}

impl Run<'_, '_> {
    /// Lists the texts of a model call's new messages. If the run's task is unchecked, it is
    /// included as one more message after them.
    pub(super) fn list_request_items(&mut self, call: &Call) -> Result<Vec<EvaluationItem>> {
        let mut llm_request = self.load_sent_request(call)?;
        let is_continuation = llm_request.conv.is_some();
        let task = self.find_unchecked_task()?;
        let messages: Vec<&Message> =
            list_new_messages(&mut llm_request).into_iter().map(|message| &*message).collect();
        let task = task.as_ref().filter(|task| !messages.contains(task));
        let task_index = messages.len();
        // A suspended evaluation stores indexes into this list. User texts come first, as in format
        // 3. The task comes last, because another call may check it in the meantime.
        let (mut items, mut other_items) = (Vec::new(), Vec::new());
        let mut input_prompts = None;
        for (index, message) in messages.into_iter().enumerate() {
            let text = message.text();
            let mut item =
                build_item(message, (index, MessageField::Content), Content::Text(text.into()));
            match message.role {
                Role::User => items.push(item),
                _ if text.is_empty() => {}
                Role::Assistant => other_items.push(item),
                Role::Tool if self.is_checked_result(text) => {
                    other_items.push(EvaluationItem { has_passed: true, ..item })
                }
                Role::Tool if is_continuation => {
                    (item.subject.stage, item.subject.tool) =
                        (Stage::ToolResult, message.name.clone());
                    other_items.push(EvaluationItem { removal_label: Some("result"), ..item });
                }
                Role::Tool => other_items.push(item),
                Role::System => {
                    if input_prompts.is_none() {
                        input_prompts = Some(self.list_input_prompts()?);
                    }
                    let is_from_input = input_prompts
                        .iter()
                        .flatten()
                        .any(|prompt| text.trim_start().starts_with(prompt));
                    if is_from_input {
                        other_items.push(item);
                    } else if is_recall_message(message) {
                        other_items.push(EvaluationItem {
                            removal_label: Some("recalled memories"),
                            ignores_length: true,
                            ..item
                        });
                    } else if self.definition.is_external {
                        other_items.push(EvaluationItem { ignores_length: true, ..item });
                    }
                    // A built-in algorithm builds any other system message from its agent file
                    // alone.
                }
            }
            let fields = list_other_fields(message).into_iter();
            other_items.extend(
                fields.map(|(field, content)| build_item(message, (index, field), content)),
            );
        }
        items.append(&mut other_items);
        if let Some(task) = task {
            let content = (MessageField::Content, Content::Text(task.text().into()));
            let fields = [content].into_iter().chain(list_other_fields(task));
            items.extend(fields.map(|(field, text)| build_item(task, (task_index, field), text)));
        }
        Ok(items)
    }

    /// The system messages in the run's input. An algorithm may append its protocol to one.
    fn list_input_prompts(&mut self) -> Result<Vec<String>> {
        let Payload::RunStarted(run_started) = self.load_payload(0)? else { return Ok(Vec::new()) };
        let messages = list_input_messages(&run_started.input);
        let prompts = messages.iter().filter(|message| message.role == Role::System);
        let prompts = prompts.map(|prompt| prompt.text().trim().to_owned());
        Ok(prompts.filter(|prompt| !prompt.is_empty()).collect())
    }
}
