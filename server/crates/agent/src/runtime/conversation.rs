//! A conversation that alternates model replies and tool results until the model returns an answer.

use std::num::NonZeroU32;

use runlog_common::error::Result;
use runlog_proto::{
    Json,
    catalog::{LlmCompleted, Outcome, OutcomeKind, Payload},
    model::{Message, ModelRequest, Role, count_leading_system},
};
use serde::Serialize;

use super::{
    calls::encode_value,
    chat::{self, ChatInput, Params},
    output::OutputSettings,
    recall::Recall,
    replies,
};
use crate::{Context, runtime::tool_choice::relax_tool_choice};

const TAG: &str = "main";
const DEFAULT_MAX_TURNS: u32 = 10;
/// State key of the number of invalid answers.
const REPAIR_COUNT_KEY: u16 = 1;

/// The value of the run's outcome.
#[derive(Serialize)]
struct AnswerValue<'a> {
    text: &'a str,
    turns: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    output: Option<Json>,
}

/// What follows a model's reply.
pub enum NextStep {
    CallTools,
    /// The answer does not match `output_schema`, and this message asks for another.
    Repair(Message),
    Finish(Outcome),
}

pub struct Conversation<'a> {
    pub system: &'a str,
    pub params: &'a Params,
    pub stream: bool,
    pub max_turns: Option<NonZeroU32>,
    /// Whether tools are sent through the provider's native tool calling API.
    pub uses_native_tools: bool,
    pub recall: Option<&'a Recall>,
    pub output: Option<OutputSettings<'a>>,
}

impl Conversation<'_> {
    fn build_request(&self, cx: &Context) -> ModelRequest {
        let tools =
            if self.uses_native_tools { cx.definition.tool_specs().clone() } else { [].into() };
        // Structured output would prevent a tool call in plain text.
        let output = self.output.filter(|_| self.uses_native_tools);
        let response_schema = output.and_then(OutputSettings::get_response_schema);
        ModelRequest {
            tools,
            response_schema,
            stream: self.stream,
            ..chat::build_request(cx, self.params)
        }
    }

    /// Sends the first request. `event` is the run's start or, if `recall` is set, the recall's
    /// result.
    pub fn start_conversation(
        &self,
        cx: &mut Context,
        event: &Payload,
        instructions: &str,
    ) -> Result<()> {
        let input = cx.read_input()?;
        let Some(mut input) = ChatInput::parse_or_finish(cx, &input) else { return Ok(()) };
        if let (Payload::RunStarted(_), Some(recall)) = (event, self.recall) {
            return recall.request_recall(cx, input.into_task().text());
        }
        let resume = input.provider_state.take();
        let instructions = match self.output {
            Some(output) => &format!("{instructions}\n\n{}", output.format_instructions()),
            None => instructions,
        };
        let mut messages = input.into_messages(self.system, instructions.trim_start());
        let system_count = count_leading_system(&messages);
        messages.splice(
            system_count..system_count,
            self.recall.and_then(|recall| recall.build_message(event)),
        );
        chat::request_completion(
            cx,
            TAG,
            ModelRequest { messages, resume, ..self.build_request(cx) },
        );
        Ok(())
    }

    fn build_continuation(&self, cx: &Context) -> ModelRequest {
        // A forced `tool_choice` on every request would prevent a final answer.
        let mut params = self.params.clone();
        params.entry("tool_choice".into()).and_modify(relax_tool_choice);
        Conversation { params: &params, ..*self }.build_request(cx)
    }

    pub fn send_results(&self, cx: &mut Context, prev: String, results: Vec<Message>) {
        let request = self.build_continuation(cx);
        chat::continue_conversation(cx, TAG, request, prev, results);
    }

    pub fn send_repair(&self, cx: &mut Context, prev: String, prompt: Message) {
        let response_schema = self.output.and_then(OutputSettings::get_response_schema);
        let request = ModelRequest { response_schema, ..self.build_continuation(cx) };
        chat::continue_conversation(cx, TAG, request, prev, vec![prompt]);
    }

    /// Decides what follows reply number `turn_count`. `answer` is `None` if the reply calls tools.
    pub fn choose_next_step(
        &self,
        cx: &mut Context,
        reply: &LlmCompleted,
        turn_count: u32,
        answer: Option<&str>,
    ) -> Result<NextStep> {
        let has_turns_left = turn_count < self.max_turns.map_or(DEFAULT_MAX_TURNS, NonZeroU32::get);
        let mut output = None;
        let mut failure_reason = match answer {
            Some(_) => replies::get_complete_text(reply).err(),
            None if has_turns_left => return Ok(NextStep::CallTools),
            None => Some(format!("the model was still calling tools at max_turns ({turn_count})")),
        };
        let text = answer.unwrap_or(reply.response.message.text());
        if let Some(settings) = self.output.filter(|_| failure_reason.is_none()) {
            match settings.parse_answer(text) {
                Ok(value) => output = Some(value),
                Err(violation) => {
                    let repair_count: u32 = cx.get_state(REPAIR_COUNT_KEY)?.unwrap_or_default();
                    if has_turns_left && repair_count < settings.max_repairs {
                        cx.set_state(REPAIR_COUNT_KEY, &(repair_count + 1));
                        let prompt = settings.format_repair_prompt(&violation);
                        return Ok(NextStep::Repair(Message::new(Role::User, prompt)));
                    }
                    failure_reason =
                        Some(format!("the answer does not match output_schema: {violation}"));
                }
            }
        }
        let kind =
            if failure_reason.is_some() { OutcomeKind::NoSolution } else { OutcomeKind::Success };
        let value = encode_value(&AnswerValue { text, turns: turn_count, output })?;
        Ok(NextStep::Finish(Outcome { kind, value, reason: failure_reason }))
    }
}
