//! `tool_loop`: calls the model and executes its tool calls, until it returns a final answer.

use std::num::NonZeroU32;

use runlog_common::error::Result;
use runlog_proto::{
    catalog::{LlmCompleted, Payload, ToolRequested},
    memory::MemoryOp,
    model::{Message, Role, ToolCall},
    session::answer_text,
    tool_result::build_tool_message,
};
use serde::{Deserialize, Serialize};

use crate::{
    Algorithm, Context, EventRef, Requirements, parameters,
    runtime::{
        calls::{self, ReplySchema},
        chat::{self, Params},
        conversation::{Conversation, NextStep},
        output::OutputSettings,
        recall::Recall,
        replies,
    },
};

/// The key of the algorithm's only state entry.
const TURN_STATE_KEY: u16 = 0;

parameters! {
    /// Calls the model and executes its tool calls, until it returns a final answer.
    pub struct ToolLoop {
        #[serde(default)]
        system: String,
        #[serde(default)]
        tools: Vec<String>,
        /// Parameters that are passed to the provider.
        #[serde(default)]
        params: Params,
        #[serde(default)]
        stream: bool,
        /// The maximum number of model replies. The default is 10.
        max_turns: Option<NonZeroU32>,
        /// A JSON Schema for the final answer, which is then `output` in the outcome's value.
        output_schema: Option<ReplySchema>,
        /// How often an answer that does not match `output_schema` is requested again. The default
        /// is 2.
        max_repairs: Option<u32>,
        #[serde(default, deserialize_with = "runlog_config::yaml::checked::deserialize_present")]
        recall: Option<Recall>,
        /// The memory tools that are offered to the model.
        #[serde(default)]
        memory_tools: Vec<MemoryOp>,
    }
}

/// The latest reply, and the results of its tool calls so far.
#[derive(Default, Serialize, Deserialize)]
struct TurnState {
    turn_count: u32,
    request_id: String,
    /// The seq of each call's result, in the model's order.
    result_seqs: Vec<Option<u64>>,
}

impl Algorithm for ToolLoop {
    fn validate_and_init(&mut self) -> Result<()> {
        self.recall.iter().try_for_each(Recall::validate_fields)
    }

    fn get_requirements(&self) -> Requirements<'_> {
        let tools = self.tools.iter().map(String::as_str).collect();
        Requirements {
            uses_model: true,
            tools,
            uses_memory: self.recall.is_some(),
            memory_tools: &self.memory_tools,
            prompts: vec![&self.system],
            ..Requirements::default()
        }
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        let Self { system, params, stream, max_turns, .. } = self;
        let conversation = Conversation {
            system,
            params,
            stream: *stream,
            max_turns: *max_turns,
            uses_native_tools: true,
            recall: self.recall.as_ref(),
            output: OutputSettings::from_fields(&self.output_schema, self.max_repairs),
        };
        ToolLoopReducer { conversation, instructions: "", start_call: &request_tool }
            .reduce(cx, event)
    }
}

pub fn request_tool(cx: &mut Context, call: &ToolCall) {
    cx.emit_event(Payload::ToolRequested(ToolRequested {
        call_id: call.id.clone(),
        name: call.name.clone(),
        arguments: call.arguments.clone(),
        raw_arguments: call.raw_arguments.clone(),
        step: None,
    }));
}

pub struct ToolLoopReducer<'a> {
    pub conversation: Conversation<'a>,
    pub instructions: &'a str,
    /// Requests a tool, or starts a child, under the call's id.
    pub start_call: &'a dyn Fn(&mut Context, &ToolCall),
}

impl ToolLoopReducer<'_> {
    pub fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        match event.payload {
            Payload::RunStarted(_) | Payload::MemoryCompleted(_) | Payload::MemoryFailed(_) => {
                self.conversation.start_conversation(cx, event.payload, self.instructions)?
            }
            Payload::LlmCompleted(reply) => self.handle_reply(cx, event, reply)?,
            Payload::LlmFailed(failure) => cx.finish_run(chat::to_failure_outcome(failure)),
            payload => {
                if let Some(call_id) = calls::get_completed_call_name(payload) {
                    self.handle_result(cx, event.seq, call_id)?;
                }
            }
        }
        Ok(())
    }

    fn handle_reply(&self, cx: &mut Context, event: &EventRef, reply: &LlmCompleted) -> Result<()> {
        let turn_count =
            cx.get_state::<TurnState>(TURN_STATE_KEY)?.map_or(0, |state| state.turn_count) + 1;
        let message = &reply.response.message;
        let answer = message.tool_calls.is_empty().then(|| message.text());
        match self.conversation.choose_next_step(cx, reply, turn_count, answer)? {
            NextStep::CallTools => {}
            NextStep::Repair(prompt) => {
                self.conversation.send_repair(cx, chat::get_request_id(event), prompt)
            }
            NextStep::Finish(outcome) => {
                cx.finish_run(outcome);
                return Ok(());
            }
        }
        let result_seqs = vec![None; message.tool_calls.len()];
        cx.set_state(
            TURN_STATE_KEY,
            &TurnState { turn_count, request_id: chat::get_request_id(event), result_seqs },
        );
        message.tool_calls.iter().for_each(|call| (self.start_call)(cx, call));
        Ok(())
    }

    fn handle_result(&self, cx: &mut Context, seq: u64, call_id: &str) -> Result<()> {
        let mut state: TurnState = cx.get_state(TURN_STATE_KEY)?.unwrap_or_default();
        let call_index = call_id.rsplit('_').next().and_then(|index| index.parse::<usize>().ok());
        let Some(result_seq) = call_index.and_then(|index| state.result_seqs.get_mut(index)) else {
            return Ok(());
        };
        *result_seq = Some(seq);
        match state.result_seqs.iter().copied().collect::<Option<Vec<u64>>>() {
            Some(seqs) => {
                let messages =
                    cx.read_payloads(&seqs)?.into_iter().filter_map(build_result_message).collect();
                self.conversation.send_results(cx, state.request_id, messages);
            }
            None => cx.set_state(TURN_STATE_KEY, &state),
        }
        Ok(())
    }
}

/// The message for the result of a call to a tool, or to a child agent.
fn build_result_message(result: Payload) -> Option<Message> {
    let Payload::ChildCompleted(child) = result else { return build_tool_message(&result) };
    let value = replies::get_outcome_value(&child.outcome);
    let is_error = value.is_err();
    let text = value
        .map_or_else(|description| format!("ToolError: the worker {description}"), answer_text);
    Some(Message { tool_call_id: Some(child.tag?), is_error, ..Message::new(Role::Tool, text) })
}
