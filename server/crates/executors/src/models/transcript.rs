//! Makes a transcript valid for a provider. A session's history can contain failed turns, and
//! messages from other models.

use std::{
    borrow::Cow,
    collections::{HashSet, VecDeque},
    mem,
};

use runlog_config::Api;
use runlog_proto::model::{Message, Role};

use super::{
    attachments::{get_kind_name, is_usable_image},
    prompt::Prompt,
};

const MISSING_RESULT_TEXT: &str = "No result was recorded for this call.";
const EMPTY_ERROR_TEXT: &str = "The call failed.";
/// Mistral rejects a user message that directly follows a tool result.
const ACKNOWLEDGEMENT: &str = "I have the tool results.";

/// Returns the messages from `start_index` on, without empty assistant messages. Each call has a
/// unique id and is followed by exactly one result.
pub fn normalize_messages<'a>(prompt: &Prompt<'a>, start_index: usize) -> Vec<Cow<'a, Message>> {
    let mut builder = TranscriptBuilder::default();
    // A provider that has stored the earlier messages expects the results of their last calls.
    if let Some(last_stored_message) =
        prompt.continuation.and(prompt.messages[..start_index].last())
    {
        builder.open_calls.extend(
            last_stored_message.tool_calls.iter().map(|call| (&*call.id, Cow::from(&call.id))),
        );
    }
    for message in &prompt.messages[start_index..] {
        match message.role {
            Role::Tool => builder.push_result(message, prompt),
            Role::Assistant if is_empty_reply(message) => {}
            _ => builder.push_message(message),
        }
    }
    builder.close_calls();
    builder.messages
}

pub fn is_empty_reply(message: &Message) -> bool {
    message.tool_calls.is_empty() && message.text().trim().is_empty()
}

#[derive(Default)]
struct TranscriptBuilder<'a> {
    messages: Vec<Cow<'a, Message>>,
    /// The calls without a result: each one's id in the transcript, and the id that is sent.
    open_calls: VecDeque<(&'a str, Cow<'a, str>)>,
    call_ids: HashSet<&'a str>,
    /// User messages that follow the results of the open calls.
    deferred_messages: Vec<Message>,
}

impl<'a> TranscriptBuilder<'a> {
    fn push_message(&mut self, original: &'a Message) {
        self.close_calls();
        let mut message = Cow::Borrowed(original);
        for (index, call) in original.tool_calls.iter().enumerate() {
            let mut sent_id = Cow::from(&call.id);
            if !self.call_ids.insert(&call.id) {
                sent_id = format!("{}#{}#{index}", call.id, self.messages.len()).into();
                message.to_mut().tool_calls[index].id = sent_id.to_string();
            }
            self.open_calls.push_back((&call.id, sent_id));
        }
        self.messages.push(message);
    }

    fn push_result(&mut self, original: &'a Message, prompt: &Prompt) {
        let mut result = omit_unusable_parts(original, prompt);
        let name = original.name.as_deref().unwrap_or("a tool");
        let id = original.tool_call_id.as_deref().unwrap_or_default();
        let index = self.open_calls.iter().position(|(open_id, _)| *open_id == id);
        let Some((_, sent_id)) = index.and_then(|index| self.open_calls.remove(index)) else {
            let text = format!("Result of an earlier call to {name}:\n{}", result.text());
            let parts = result.into_owned().parts;
            return self
                .deferred_messages
                .push(Message { parts, ..Message::new(Role::User, text) });
        };
        if sent_id != id {
            result.to_mut().tool_call_id = Some(sent_id.into());
        }
        if result.is_error && result.text().trim().is_empty() {
            result.to_mut().content = Some(EMPTY_ERROR_TEXT.into());
        }
        // Chat completions accept only text as a result, as does Anthropic for an error result.
        let is_text_only =
            prompt.api == Api::OpenaiChat || prompt.api == Api::Anthropic && result.is_error;
        if is_text_only && !result.parts.is_empty() {
            let (text, parts) =
                (format!("Images in the result of {name}:"), mem::take(&mut result.to_mut().parts));
            self.deferred_messages.push(Message { parts, ..Message::new(Role::User, text) });
        }
        self.messages.push(result);
    }

    fn close_calls(&mut self) {
        let missing_results = self.open_calls.drain(..).map(|(_, sent_id)| Message {
            tool_call_id: Some(sent_id.into()),
            is_error: true,
            ..Message::new(Role::Tool, MISSING_RESULT_TEXT)
        });
        self.messages
            .extend(missing_results.chain(self.deferred_messages.drain(..)).map(Cow::Owned));
    }
}

/// A tool's attachment never fails the request: one that cannot be sent is replaced with a
/// placeholder.
fn omit_unusable_parts<'a>(result: &'a Message, prompt: &Prompt) -> Cow<'a, Message> {
    let accepts_images = !prompt.adjustments.omits_result_images;
    let is_usable = |part: &_| accepts_images && is_usable_image(part, prompt.modalities);
    if result.parts.iter().all(is_usable) {
        return Cow::Borrowed(result);
    }
    let mut result = result.clone();
    for part in result.parts.extract_if(.., |part| !is_usable(part)) {
        let placeholder = format!(
            "\n[An attached {} was omitted: the model cannot take it.]",
            get_kind_name(&part)
        );
        result.content.get_or_insert_default().push_str(&placeholder);
    }
    Cow::Owned(result)
}

/// Makes user and assistant messages alternate, as the templates of many chat completions servers
/// require.
pub fn alternate_roles<'a>(
    messages: Vec<Cow<'a, Message>>,
    prompt: &Prompt,
) -> Vec<Cow<'a, Message>> {
    let has_one_system_message = prompt.adjustments.sends_one_system_message;
    let mut merged_messages = Vec::<Cow<Message>>::with_capacity(messages.len());
    for mut message in messages {
        let previous_role = merged_messages.last().map(|previous| previous.role);
        let is_leading = previous_role.is_none_or(|role| role == Role::System);
        if has_one_system_message && message.role == Role::System && !is_leading {
            message.to_mut().role = Role::User;
        }
        let can_merge =
            message.role == Role::User || message.role == Role::System && has_one_system_message;
        match merged_messages.last_mut() {
            Some(previous) if can_merge && previous.role == message.role => {
                let Message { content, parts, .. } = previous.to_mut();
                content.get_or_insert_default().extend(["\n\n", message.text()]);
                parts.extend(message.into_owned().parts);
            }
            Some(previous) if previous.role == Role::Tool && message.role == Role::User => {
                merged_messages
                    .extend([Cow::Owned(Message::new(Role::Assistant, ACKNOWLEDGEMENT)), message]);
            }
            _ => merged_messages.push(message),
        }
    }
    merged_messages
}
