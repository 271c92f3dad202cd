//! A provider that reads its replies from a file. The transcript alone selects a reply, so crashes
//! and other runs have no effect on it.

use std::{fs, path::Path, time::Duration};

use anyhow::Context;
use runlog_config::yaml;
use runlog_proto::model::{DeltaKind, Message, ModelResponse, Role, Usage};
use serde::Deserialize;
use serde_json::Value;
use tokio::time::sleep;

use super::{
    context::estimate,
    deltas::OnDelta,
    fault::{Fault, FaultKind},
    fields,
    fields::Object,
    parsed_reply::{ParsedCall, ParsedReply, Segment},
    prompt::Prompt,
};

/// In a reply's text, a placeholder for the text of the transcript's last message.
const LAST_MESSAGE_PLACEHOLDER: &str = "{{last}}";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Script {
    replies: Vec<ScriptedReply>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ScriptedReply {
    model: Option<String>,
    /// The 1-based turn: the number of assistant messages so far, plus one.
    turn: Option<usize>,
    until_turn: Option<usize>,
    until_attempt: Option<u32>,
    /// The role of the last message.
    after: Option<Role>,
    /// Text that the last message must contain.
    contains: Option<String>,

    text: String,
    tool_calls: Vec<ScriptedCall>,
    usage: ScriptedUsage,
    error: Option<ScriptedError>,
    delay_ms: u64,
    word_delay_ms: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScriptedCall {
    name: String,
    /// An object, or a string that is used as the model's raw text.
    #[serde(default)]
    arguments: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct ScriptedUsage {
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    cached_tokens: u64,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScriptedError {
    #[serde(rename = "type")]
    kind: FaultKind,
    #[serde(default)]
    message: String,
    retry_after_ms: Option<u64>,
}

impl Script {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let read_script = || yaml::parse(&fs::read_to_string(path)?).map_err(anyhow::Error::msg);
        read_script().with_context(|| path.display().to_string())
    }

    pub async fn generate_response(
        &self,
        prompt: &Prompt<'_>,
        attempt: u32,
        on_delta: OnDelta<'_>,
    ) -> Result<ModelResponse, Fault> {
        let turn =
            1 + prompt.messages.iter().filter(|message| message.role == Role::Assistant).count();
        let last_message = prompt.messages.last();
        let reply = self
            .replies
            .iter()
            .find(|candidate| candidate.is_applicable(prompt.model, turn, attempt, last_message));
        let reply = reply.ok_or_else(|| {
            let message = format!("the script has no reply for turn {turn} of `{}`", prompt.model);
            Fault::unbilled(FaultKind::Fatal, message)
        })?;
        sleep_ms(reply.delay_ms).await;
        let parsed_reply = reply.build_parsed_reply(prompt, last_message.map_or("", Message::text));
        if let Some(Segment::Text { text, .. }) =
            parsed_reply.segments.first().filter(|_| prompt.is_streaming)
        {
            for word in text.split_inclusive(' ') {
                on_delta(DeltaKind::Text, word);
                sleep_ms(reply.word_delay_ms).await;
            }
        }
        if let Some(ScriptedError { kind, message, retry_after_ms }) = &reply.error {
            let (kind, message) = (*kind, message.clone());
            let retry_after = retry_after_ms.map(Duration::from_millis);
            return Err(Fault {
                kind,
                message,
                retry_after,
                may_be_billed: !reply.text.is_empty(),
                billed_response: None,
            });
        }
        let usage = parsed_reply.usage;
        Ok(ModelResponse { usage, ..parsed_reply.into_response(prompt)? })
    }
}

impl ScriptedReply {
    fn is_applicable(
        &self,
        model: &str,
        turn: usize,
        attempt: u32,
        last_message: Option<&Message>,
    ) -> bool {
        self.model.as_ref().is_none_or(|name| name == model)
            && self.turn.is_none_or(|expected_turn| turn == expected_turn)
            && self.until_turn.is_none_or(|maximum| turn <= maximum)
            && self.until_attempt.is_none_or(|maximum| attempt <= maximum)
            && self.after.is_none_or(|role| {
                last_message.is_some_and(|last_message| last_message.role == role)
            })
            && self.contains.as_ref().is_none_or(|text| {
                last_message.is_some_and(|message| message.text().contains(text))
            })
    }

    fn build_parsed_reply(&self, prompt: &Prompt, last_text: &str) -> ParsedReply {
        let mut text = self.text.replace(LAST_MESSAGE_PLACEHOLDER, last_text);
        let call = |ScriptedCall { name, arguments }: &ScriptedCall| ParsedCall {
            id: String::new(),
            name: name.clone(),
            arguments: fields::read_arguments(arguments),
        };
        let mut calls = Vec::from_iter(self.tool_calls.iter().map(call));
        let byte_count = text.len()
            + calls.iter().map(|call| call.name.len() + call.arguments.len()).sum::<usize>();
        let full_tokens = self
            .usage
            .completion_tokens
            .unwrap_or_else(|| estimate::estimate_text_tokens(byte_count));
        let completion_tokens = full_tokens.min(prompt.params.output_limit.unwrap_or(u64::MAX));
        let is_truncated = completion_tokens < full_tokens;
        if is_truncated {
            let retained_bytes = text.len() as f64 * completion_tokens as f64 / full_tokens as f64;
            text.truncate(text.floor_char_boundary(retained_bytes as usize));
            calls.clear();
        }
        let estimate_prompt = || estimate::estimate_prompt_tokens(prompt.messages, prompt.tools);
        let prompt_tokens = self.usage.prompt_tokens.unwrap_or_else(estimate_prompt);
        let usage = Usage {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens.saturating_add(completion_tokens),
            cached_tokens: self.usage.cached_tokens.min(prompt_tokens),
            ..Usage::default()
        };
        let calls = calls.into_iter().map(|call| Segment::Call { call, extra: Object::new() });
        let segments =
            [Segment::Text { text, extra: Object::new() }].into_iter().chain(calls).collect();
        ParsedReply { segments, usage, is_truncated, ..ParsedReply::default() }
    }
}

/// Skips the timer for 0, since even a zero-length sleep takes a millisecond.
async fn sleep_ms(milliseconds: u64) {
    if milliseconds > 0 {
        sleep(Duration::from_millis(milliseconds)).await;
    }
}
