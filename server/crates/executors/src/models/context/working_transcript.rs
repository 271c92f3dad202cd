//! A working copy of a transcript, and the shortening strategies that need no model call.

use std::{borrow::Cow, ops::Range};

use runlog_proto::model::{ContextSummary, Message, Role, ToolSpec, count_leading_system};

use super::estimate::{self, BYTES_PER_TOKEN};
use crate::models::attachments::get_kind_name;

/// The number of latest results, and of latest messages with attachments, that are never cleared.
const RETAINED_RESULT_COUNT: usize = 4;
const RETAINED_MEDIA_COUNT: usize = 1;
const CLEARED_RESULT_TEXT: &str = "[This result was removed to save room.]";
/// The fraction of a truncated text that is taken from its start.
const PREFIX_FRACTION: f64 = 0.7;
const MIN_RESULT_BYTES: usize = 200;

pub struct WorkingTranscript<'a> {
    /// The leading system messages and the task, which are always sent.
    prefix: &'a [Message],
    /// System messages that replace the omitted messages.
    placeholders: Vec<Message>,
    /// The transcript from `start_index` on.
    body: Vec<Cow<'a, Message>>,
    pub start_index: usize,
    /// The index in `body` of the first recent group. Recent groups are not shortened.
    recent_index: usize,
    tools: &'a [ToolSpec],
}

impl<'a> WorkingTranscript<'a> {
    pub fn new(
        transcript: &'a [Message],
        tools: &'a [ToolSpec],
        summary: Option<&ContextSummary>,
        keep_recent: usize,
    ) -> Self {
        let system_count = count_leading_system(transcript);
        let has_task =
            transcript.get(system_count).is_some_and(|message| message.role == Role::User);
        let prefix = &transcript[..system_count + usize::from(has_task)];
        let start_index =
            summary.map_or(0, |summary| summary.upto).clamp(prefix.len(), transcript.len());
        let placeholders = summary.map(|summary| {
            let text = format!("A summary of the conversation up to here:\n{}", summary.text);
            Message::new(Role::System, text)
        });
        let body = transcript[start_index..].iter().map(Cow::Borrowed).collect();
        let mut working_transcript = Self {
            prefix,
            placeholders: Vec::from_iter(placeholders),
            body,
            start_index,
            recent_index: 0,
            tools,
        };
        // The last group is always retained, since the model must respond to it.
        let recent_groups =
            working_transcript.list_groups().into_iter().rev().take(keep_recent.max(1));
        working_transcript.recent_index = recent_groups.map(|group| group.start).min().unwrap_or(0);
        working_transcript
    }

    /// Returns the index range in `body` of each group: a message that is not a tool result, and
    /// the results that follow it.
    fn list_groups(&self) -> Vec<Range<usize>> {
        let mut end = 0;
        let groups = self.body.chunk_by(|_, next| next.role == Role::Tool);
        groups
            .map(|group| {
                end..{
                    end += group.len();
                    end
                }
            })
            .collect()
    }

    fn estimate_range_tokens(&self, range: Range<usize>) -> u64 {
        self.body[range].iter().map(|message| estimate::estimate_message_tokens(message)).sum()
    }

    pub fn estimate_tokens(&self) -> u64 {
        estimate::estimate_prompt_tokens(self.prefix, self.tools)
            + estimate::estimate_transcript_tokens(&self.placeholders)
            + self.estimate_range_tokens(0..self.body.len())
    }

    /// Returns the groups that are neither recent nor among the newest that fit in
    /// `retained_tokens`.
    pub fn list_old_groups(&self, retained_tokens: u64) -> Vec<Range<usize>> {
        let (mut groups, mut tokens) = (self.list_groups(), 0);
        let mut is_retained = |group: &mut Range<usize>| {
            tokens += self.estimate_range_tokens(group.clone());
            group.start >= self.recent_index || tokens <= retained_tokens
        };
        while groups.pop_if(&mut is_retained).is_some() {}
        groups
    }

    pub fn truncate_old_results(&mut self, max_bytes: usize) -> bool {
        truncate_results(&mut self.body[..self.recent_index], max_bytes)
    }

    /// Divides the tokens that remain of `target` equally among the results.
    pub fn truncate_recent_results(&mut self, target: u64) -> bool {
        let results = self.body.iter().filter(|message| message.role == Role::Tool);
        let (result_count, tokens) = results.fold((0, 0), |sum, message| {
            (sum.0 + 1, sum.1 + estimate::estimate_message_tokens(message))
        });
        let tokens_per_result =
            target.saturating_sub(self.estimate_tokens() - tokens) / result_count.max(1);
        let max_bytes = (tokens_per_result as f64 * BYTES_PER_TOKEN) as usize;
        truncate_results(&mut self.body, max_bytes.max(MIN_RESULT_BYTES))
    }

    pub fn clear_media(&mut self) -> bool {
        self.transform_old_messages(
            RETAINED_MEDIA_COUNT,
            |message| !message.parts.is_empty(),
            |message| {
                let mut text = message.text().to_owned();
                for part in &message.parts {
                    text += &format!(
                        "\n[An attached {} was removed to save room.]",
                        get_kind_name(part)
                    );
                }
                Some(copy_with_text(message, text))
            },
        )
    }

    pub fn clear_results(&mut self) -> bool {
        self.transform_old_messages(
            RETAINED_RESULT_COUNT,
            |message| message.role == Role::Tool,
            |message| {
                (message.text().len() > CLEARED_RESULT_TEXT.len())
                    .then(|| copy_with_text(message, CLEARED_RESULT_TEXT.into()))
            },
        )
    }

    /// Applies `transform` to the messages that match `filter`, except recent ones and the last
    /// `retained_count`.
    fn transform_old_messages(
        &mut self,
        retained_count: usize,
        filter: impl Fn(&Message) -> bool,
        transform: impl Fn(&Message) -> Option<Message>,
    ) -> bool {
        let reversed_messages = self.body.iter_mut().enumerate().rev();
        let mut has_changed = false;
        for (index, message) in
            reversed_messages.filter(|(_, message)| filter(message)).skip(retained_count)
        {
            if let Some(new_message) = transform(message).filter(|_| index < self.recent_index) {
                (*message, has_changed) = (Cow::Owned(new_message), true);
            }
        }
        has_changed
    }

    /// Drops whole groups until the rest fits in `target`. Returns the number of dropped messages.
    pub fn drop_oldest(&mut self, target: u64) -> usize {
        let placeholder =
            Message::new(Role::System, "[Earlier messages were removed to save room.]");
        let fixed_tokens = self.estimate_tokens() - self.estimate_range_tokens(0..self.body.len())
            + estimate::estimate_message_tokens(&placeholder);
        let dropped_count = self
            .list_old_groups(target.saturating_sub(fixed_tokens))
            .last()
            .map_or(0, |group| group.end);
        if dropped_count > 0 {
            self.body.drain(..dropped_count);
            self.placeholders.push(placeholder);
            (self.start_index, self.recent_index) =
                (self.start_index + dropped_count, self.recent_index - dropped_count);
        }
        dropped_count
    }

    pub fn into_messages(self) -> Vec<Message> {
        let body = self.body.into_iter().map(Cow::into_owned);
        self.prefix.iter().cloned().chain(self.placeholders).chain(body).collect()
    }
}

fn truncate_results(messages: &mut [Cow<Message>], max_bytes: usize) -> bool {
    let mut has_changed = false;
    for message in messages.iter_mut().filter(|message| message.role == Role::Tool) {
        if let Cow::Owned(text) = truncate_middle(message.text(), max_bytes) {
            let truncated_message =
                Message { parts: message.parts.clone(), ..copy_with_text(message, text) };
            (*message, has_changed) = (Cow::Owned(truncated_message), true);
        }
    }
    has_changed
}

/// Copies `message` with `text` and no attachments, without cloning its old text or attachments.
fn copy_with_text(message: &Message, text: String) -> Message {
    Message {
        tool_calls: message.tool_calls.clone(),
        tool_call_id: message.tool_call_id.clone(),
        name: message.name.clone(),
        is_error: message.is_error,
        ..Message::new(message.role, text)
    }
}

/// Keeps the start and end of a `text` over `max_bytes`, and replaces the middle with the removed
/// byte count.
pub fn truncate_middle(text: &str, max_bytes: usize) -> Cow<'_, str> {
    if text.len() <= max_bytes {
        return text.into();
    }
    let prefix_bytes = (max_bytes as f64 * PREFIX_FRACTION) as usize;
    let end = text.floor_char_boundary(prefix_bytes);
    let start = text.ceil_char_boundary(text.len() - (max_bytes - prefix_bytes));
    let truncated_text =
        format!("{}\n[{} bytes removed]\n{}", &text[..end], start - end, &text[start..]);
    if truncated_text.len() < text.len() { truncated_text.into() } else { text.into() }
}
