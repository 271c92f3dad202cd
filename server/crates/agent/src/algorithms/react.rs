//! `react`: a tool loop in plain text, for models that cannot call tools.

use std::num::NonZeroU32;

use runlog_common::{error::Result, names};
use runlog_config::json_schema::model_output::extract_object;
use runlog_proto::{
    Json,
    catalog::{LlmCompleted, Payload},
    memory::MemoryOp,
    model::{Message, Role, ToolCall, ToolSpec},
    tool_result::build_tool_message,
};
use serde_json::json;

use super::tool_loop::request_tool;
use crate::{
    Algorithm, Context, EventRef, Requirements, parameters,
    runtime::{
        calls::ReplySchema,
        chat::{self, Params},
        conversation::{Conversation, NextStep},
        output::OutputSettings,
        recall::Recall,
        replies,
    },
};

/// State key of the reply count and the id of the last request.
const TURN_KEY: u16 = 0;
const ACTION_MARKER: &str = "Action:";
const INPUT_MARKER: &str = "Action Input:";
const OBSERVATION_MARKER: &str = "\nObservation:";
const ARGUMENTS_MARKER: &str = " Arguments: ";
const ANSWER_MARKER: &str = "Final Answer:";
const FORMAT_INSTRUCTIONS: &str = "Work in steps. To use a tool, write these three lines and stop:

Thought: what you need next
Action: the tool's name
Action Input: its arguments, as a JSON object

Its result comes back on a line that begins with Observation:. Never write that line yourself. \
When you know the answer, write:

Thought: how you know it
Final Answer: the answer

The tools are:";

parameters! {
    /// A tool loop in plain text, for models that cannot call tools.
    pub struct React {
        #[serde(default)]
        tools: Vec<String>,
        /// The system prompt. Format instructions and the tool list are appended to it.
        #[serde(default)]
        system: String,
        /// The maximum number of model replies. The default is 10.
        max_turns: Option<NonZeroU32>,
        /// A JSON Schema for the final answer, which is then `output` in the outcome's value.
        output_schema: Option<ReplySchema>,
        /// How often an answer that does not match `output_schema` is requested again. The default
        /// is 2.
        max_repairs: Option<u32>,
        /// Parameters that are passed to the provider. `stop` defaults to the start of an
        /// observation.
        #[serde(default)]
        params: Params,
        #[serde(default)]
        stream: bool,
        #[serde(default, deserialize_with = "runlog_config::yaml::checked::deserialize_present")]
        recall: Option<Recall>,
        /// The memory tools that are offered to the model.
        #[serde(default)]
        memory_tools: Vec<MemoryOp>,
    }
}

impl Algorithm for React {
    fn validate_and_init(&mut self) -> Result<()> {
        self.params.entry("stop".into()).or_insert_with(|| json!([OBSERVATION_MARKER]));
        self.recall.iter().try_for_each(Recall::validate_fields)
    }

    fn get_requirements(&self) -> Requirements<'_> {
        Requirements {
            uses_model: true,
            tools: self.tools.iter().map(String::as_str).collect(),
            uses_memory: self.recall.is_some(),
            memory_tools: &self.memory_tools,
            ..Requirements::default()
        }
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        match event.payload {
            Payload::RunStarted(_) | Payload::MemoryCompleted(_) | Payload::MemoryFailed(_) => {
                let tool_lines = cx.definition.tool_specs().iter().map(format_tool_line);
                let instructions = FORMAT_INSTRUCTIONS.to_owned() + &tool_lines.collect::<String>();
                self.build_conversation().start_conversation(cx, event.payload, &instructions)?;
            }
            Payload::LlmCompleted(reply) => self.handle_reply(cx, event, reply)?,
            Payload::LlmFailed(failure) => cx.finish_run(chat::to_failure_outcome(failure)),
            result @ (Payload::ToolCompleted(_) | Payload::ToolFailed(_)) => {
                let (_, request_id): (u32, String) = cx.require_state(TURN_KEY)?;
                self.send_observation(
                    cx,
                    request_id,
                    build_tool_message(result).unwrap_or_default().text(),
                );
            }
            _ => {}
        }
        Ok(())
    }
}

fn format_tool_line(ToolSpec { name, description, parameters }: &ToolSpec) -> String {
    format!("\n- {name}: {description}{ARGUMENTS_MARKER}{parameters}")
}

/// Parses the spec of the tool `name` from a recorded `prompt`.
pub fn find_tool_in_prompt(prompt: &str, name: &str) -> Option<ToolSpec> {
    let (_, line) =
        prompt.rsplit_once(FORMAT_INSTRUCTIONS)?.1.split_once(&format!("\n- {name}: "))?;
    line.match_indices(ARGUMENTS_MARKER).find_map(|(offset, _)| {
        let parameters =
            Json::parse_object(line[offset + ARGUMENTS_MARKER.len()..].lines().next()?).ok()?;
        Some(ToolSpec { name: name.into(), description: line[..offset].into(), parameters })
    })
}

impl React {
    fn build_conversation(&self) -> Conversation<'_> {
        let (stream, max_turns) = (self.stream, self.max_turns);
        Conversation {
            system: &self.system,
            params: &self.params,
            stream,
            max_turns,
            uses_native_tools: false,
            recall: self.recall.as_ref(),
            output: OutputSettings::from_fields(&self.output_schema, self.max_repairs),
        }
    }

    fn send_observation(&self, cx: &mut Context, request_id: String, text: &str) {
        self.build_conversation().send_results(
            cx,
            request_id,
            vec![Message::new(Role::User, format!("Observation: {text}"))],
        );
    }

    fn handle_reply(&self, cx: &mut Context, event: &EventRef, reply: &LlmCompleted) -> Result<()> {
        let turn_count =
            cx.get_state::<(u32, String)>(TURN_KEY)?.map_or(0, |(turn_count, _)| turn_count) + 1;
        let text = reply.response.message.text();
        let (preamble, action) = text.split_once(ACTION_MARKER).unzip();
        let answer = match text.split_once(ANSWER_MARKER) {
            // A repaired answer is bare JSON, whose strings may contain a marker.
            _ if self.output_schema.is_some() && Json::parse(text).is_ok() => Some(text),
            Some((_, answer))
                if preamble.is_none_or(|preamble| preamble.contains(ANSWER_MARKER)) =>
            {
                Some(answer)
            }
            _ => action.is_none().then_some(text),
        };
        let conversation = self.build_conversation();
        let next_step =
            conversation.choose_next_step(cx, reply, turn_count, answer.map(str::trim))?;
        if let NextStep::Finish(outcome) = next_step {
            cx.finish_run(outcome);
            return Ok(());
        }
        let request_id = chat::get_request_id(event);
        cx.set_state(TURN_KEY, &(turn_count, &request_id));
        if let NextStep::Repair(prompt) = next_step {
            conversation.send_repair(cx, request_id, prompt);
            return Ok(());
        }
        match replies::get_complete_text(reply)
            .and_then(|_| parse_action(action.unwrap_or_default()))
        {
            Ok(call) => request_tool(cx, &ToolCall { id: format!("react-{}", event.id), ..call }),
            Err(error) => {
                self.send_observation(cx, request_id, &format!("no tool was run, because {error}"))
            }
        }
        Ok(())
    }
}

/// Parses the text after `Action:` into a tool call.
fn parse_action(text: &str) -> Result<ToolCall, String> {
    let text = text.split_once(OBSERVATION_MARKER).map_or(text, |(action_text, _)| action_text);
    let (action, input) = text.split_once(INPUT_MARKER).unwrap_or((text, ""));
    let name = action.lines().next().unwrap_or_default().trim().trim_matches('`');
    let arguments = match input.trim() {
        "" => Json::empty_object(),
        input => extract_object(input)
            .map_err(|error| format!("the Action Input must be a JSON object: {error}"))?,
    };
    Ok(ToolCall::new(names::truncate_text(name, names::MAX_NAME_BYTES + 1), arguments))
}
