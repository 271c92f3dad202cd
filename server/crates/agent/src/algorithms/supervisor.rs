//! `supervisor`: a tool loop in which some tools delegate a task to another agent.

use std::num::NonZeroU32;

use runlog_common::{
    bounds::check_seconds,
    error::{Error, Result},
    names,
};
use runlog_proto::{model::ToolCall, v1};
use serde_json::json;

use super::tool_loop::{ToolLoopReducer, request_tool};
use crate::{
    Algorithm, Context, EventRef, Requirements, parameters,
    runtime::{
        calls::ReplySchema, chat::Params, conversation::Conversation, nested::Members,
        output::OutputSettings,
    },
};

const DELEGATE_PREFIX: &str = "delegate_";
const DEFAULT_TIMEOUT_S: f64 = 600.0;
const DELEGATION_INSTRUCTIONS: &str = "You lead a team. Hand each part of the task to the worker best suited to \
    it, through that worker's tool. A worker sees only the task that you write for it. Answer \
    once you have what you need. The workers are:";

parameters! {
    /// A tool loop in which each worker is a tool, `delegate_<name>`.
    pub struct Supervisor {
        workers: Members,
        #[serde(default)]
        extra_tools: Vec<String>,
        /// The timeout of a worker, in seconds. The default is 600.
        timeout_s: Option<f64>,
        #[serde(default)]
        system: String,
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
        #[serde(skip)]
        instructions: String,
    }
}

impl Algorithm for Supervisor {
    fn validate_and_init(&mut self) -> Result<()> {
        self.workers.validate_names("workers")?;
        for tool in self.workers.0.keys().map(|name| [DELEGATE_PREFIX, name].concat()) {
            names::check_name("workers", &tool)?;
            if self.extra_tools.contains(&tool) {
                return Err(Error::invalid(
                    "extra_tools",
                    format_args!("{tool:?} is a worker's tool"),
                ));
            }
        }
        self.instructions = [DELEGATION_INSTRUCTIONS, &self.workers.format_list()].concat();
        check_seconds("timeout_s", *self.timeout_s.get_or_insert(DEFAULT_TIMEOUT_S))
    }

    fn get_requirements(&self) -> Requirements<'_> {
        let parameters = json!({
            "type": "object",
            "properties": {"task": {"type": "string", "description": "All that the worker needs to know."}},
            "required": ["task"],
            "additionalProperties": false,
        });
        let delegate_tools = self.workers.0.iter().map(|(name, worker)| v1::ToolDeclaration {
            name: [DELEGATE_PREFIX, name].concat(),
            description: format!("Hands a task to {name}. {}", worker.description).trim().into(),
            parameters: parameters.to_string(),
            ..Default::default()
        });
        Requirements {
            uses_model: true,
            tools: self.extra_tools.iter().map(String::as_str).collect(),
            internal_tools: delegate_tools.collect(),
            agents: self.workers.list_children("workers"),
            ..Requirements::default()
        }
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        let Self { system, params, instructions, .. } = self;
        let (stream, max_turns) = (self.stream, self.max_turns);
        let conversation = Conversation {
            system,
            params,
            stream,
            max_turns,
            uses_native_tools: true,
            recall: None,
            output: OutputSettings::from_fields(&self.output_schema, self.max_repairs),
        };
        ToolLoopReducer {
            conversation,
            instructions,
            start_call: &|cx, call| self.start_call(cx, call),
        }
        .reduce(cx, event)
    }
}

impl Supervisor {
    fn start_call(&self, cx: &mut Context, call: &ToolCall) {
        let worker =
            call.name.strip_prefix(DELEGATE_PREFIX).and_then(|name| self.workers.0.get(name));
        let is_valid = || {
            call.raw_arguments.is_none() && cx.definition.is_valid_call(&call.name, &call.arguments)
        };
        match worker.filter(|_| is_valid()) {
            Some(worker) => {
                cx.start_child(&worker.agent, &call.id, call.arguments.clone(), self.timeout_s)
            }
            // The kernel rejects a delegation with invalid arguments like any other tool call.
            None => request_tool(cx, call),
        }
    }
}
