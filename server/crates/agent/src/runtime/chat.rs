//! Input parsing and model requests, shared by the algorithms that call a model.

use std::collections::BTreeMap;

use runlog_common::error::{Error, Result};
use runlog_proto::{
    Json,
    catalog::{LlmFailed, LlmRequested, Outcome, OutcomeKind, Payload, error_type},
    ids,
    model::{Conv, Message, ModelRequest, Part, Resume, Role},
};
use serde::Deserialize;
use serde_json::Value;

use crate::{Context, EventRef};

/// Provider parameters, such as `temperature`.
pub type Params = BTreeMap<String, Value>;

/// `{task, attachments?}`, or `{messages}`.
#[derive(Default, Deserialize)]
pub struct ChatInput {
    #[serde(default)]
    task: String,
    #[serde(default)]
    attachments: Vec<Part>,
    messages: Option<Vec<Message>>,
    pub provider_state: Option<Resume>,
}

impl ChatInput {
    /// Parses `input`. If it matches neither form, finishes the run and returns `None`.
    pub fn parse_or_finish(cx: &mut Context, input: &Json) -> Option<Self> {
        let reject_input = |error: &serde_json::Error| {
            cx.finish_run(Outcome::because(OutcomeKind::InvalidInput, format!("input: {error}")));
        };
        input.decode().inspect_err(reject_input).ok()
    }

    /// Loads the input of a run that has already validated it.
    pub fn from_context(cx: &mut Context) -> Result<Self> {
        cx.read_input()?.decode().map_err(|error| Error::invalid("input", error))
    }

    /// The task, or the last user message.
    pub fn into_task(self) -> Message {
        let Some(messages) = self.messages else {
            return Message { parts: self.attachments, ..Message::new(Role::User, self.task) };
        };
        let last_user_message = messages.into_iter().rfind(|message| message.role == Role::User);
        last_user_message.unwrap_or_else(|| Message::new(Role::User, ""))
    }

    /// `system` is ignored if the input has `messages`. The algorithm's `instructions` are always
    /// appended to the system message.
    pub fn into_messages(mut self, system: &str, instructions: &str) -> Vec<Message> {
        let mut messages = self.messages.take().unwrap_or_else(|| {
            let system = (!system.is_empty()).then(|| Message::new(Role::System, system));
            system.into_iter().chain([self.into_task()]).collect()
        });
        if !instructions.is_empty() {
            if messages.first().is_none_or(|first_message| first_message.role != Role::System) {
                messages.insert(0, Message::new(Role::System, ""));
            }
            // Some models accept only one system message.
            let first_message = &mut messages[0];
            first_message.content =
                Some(format!("{}\n\n{instructions}", first_message.text()).trim_start().into());
        }
        messages
    }
}

/// Rejects an input that has both forms, since only `messages` would be used.
pub fn check_single_form(input: &Json) -> Result<()> {
    if !input.as_str().contains("\"messages\"") {
        return Ok(());
    }
    let ChatInput { task, attachments, messages, .. } = input.decode().unwrap_or_default();
    if messages.is_some() && !(task.is_empty() && attachments.is_empty()) {
        return Err(Error::invalid("input", "give either `messages`, or `task` and `attachments`"));
    }
    Ok(())
}

/// The text of the task in a run's input. Empty if it has none.
pub fn get_task_text(input: &Json) -> String {
    get_task_message(input).content.unwrap_or_default()
}

/// The task in a run's input, with its attachments.
pub fn get_task_message(input: &Json) -> Message {
    input.decode::<ChatInput>().unwrap_or_default().into_task()
}

/// The `messages` of a run's input. Empty if it has a task instead.
pub fn list_input_messages(input: &Json) -> Vec<Message> {
    input.decode::<ChatInput>().unwrap_or_default().messages.unwrap_or_default()
}

/// Whether the run's value is a reply in a conversation: a session turn, or an input with
/// `messages`.
pub fn is_conversation(cx: &mut Context) -> Result<bool> {
    let input = cx.read_input()?.decode::<ChatInput>();
    Ok(cx.is_turn || input.is_ok_and(|input| input.messages.is_some()))
}

/// Builds a request to the agent's model, without messages.
pub fn build_request(cx: &Context, params: &Params) -> ModelRequest {
    let params = params.iter().map(|(name, value)| (name.clone(), value.clone().into()));
    let model = cx.definition.model().map(String::from);
    ModelRequest { model, params: params.collect(), ..ModelRequest::default() }
}

/// Builds a single-turn request whose reply must match `schema`, if one is given.
pub fn build_single_turn_request(
    cx: &Context,
    system: &str,
    user_message: Message,
    schema: Option<Value>,
) -> ModelRequest {
    ModelRequest {
        messages: vec![Message::new(Role::System, system), user_message],
        response_schema: schema.map(Json::from),
        ..build_request(cx, &Params::new())
    }
}

pub fn request_completion(cx: &mut Context, tag: &str, request: ModelRequest) {
    cx.emit_event(Payload::LlmRequested(LlmRequested { request, tag: tag.into(), conv: None }));
}

/// Continues the conversation of the request `prev` by appending `delta` after its reply.
pub fn continue_conversation(
    cx: &mut Context,
    tag: &str,
    request: ModelRequest,
    prev: String,
    delta: Vec<Message>,
) {
    let conv = Some(Conv::new(prev, delta));
    cx.emit_event(Payload::LlmRequested(LlmRequested { request, tag: tag.into(), conv }));
}

/// The id of the request that `reply` responds to.
pub fn get_request_id(reply: &EventRef) -> String {
    ids::request_of(reply.id).unwrap_or(reply.id).into()
}

/// The run outcome for a model call that has failed permanently.
pub fn to_failure_outcome(LlmFailed { error, .. }: &LlmFailed) -> Outcome {
    let kind = match error.error_type.as_str() {
        error_type::GUARDRAIL_BLOCKED => OutcomeKind::Blocked,
        _ => OutcomeKind::Failed,
    };
    Outcome::because(kind, format!("{}: {}", error.error_type, error.message))
}
