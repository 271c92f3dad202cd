//! The commands that a worker and the dispatcher send.

use runlog_common::codec::decode;
use runlog_proto::{
    Json,
    model::{Message, ModelReply, ModelResponse, Role, ToolCall, Usage},
    v1::{self, task::Kind},
};
use serde_json::{Value, json};

use super::{Harness, Output};
use crate::{
    Admission, Command, Failure, Reply, Report,
    state::{call::LeaseToken, keys},
};

#[derive(Clone)]
pub struct Task {
    pub token: LeaseToken,
    pub message: v1::Task,
}

impl Task {
    /// Returns the name of the task's tool or validator, or `model`.
    pub fn get_name(&self) -> &str {
        match &self.message.kind {
            Some(Kind::Tool(tool)) => &tool.name,
            Some(Kind::Validator(validator)) => &validator.name,
            Some(Kind::Model(_)) => "model",
            kind => panic!("the test worker does not serve {kind:?}"),
        }
    }

    /// Returns the JSON text of the task's request.
    pub fn get_request(&self) -> &str {
        &self.message.event.as_ref().expect("a task has its request").data
    }
}

impl Harness {
    /// Removes and returns the oldest task named `name`.
    #[track_caller]
    pub fn take_task(&mut self, name: &str) -> Task {
        let index = self.tasks.iter().position(|task| task.get_name() == name);
        self.tasks.remove(index.expect("the worker has the task"))
    }

    pub fn send_report(&mut self, task: &Task, report: Report) -> Output {
        self.apply(Command::Report { token: task.token.clone(), report })
    }

    #[track_caller]
    pub fn complete_task(&mut self, name: &str, result: Value) -> Output {
        let task = self.take_task(name);
        self.send_report(&task, Report::Value(result.into()))
    }

    #[track_caller]
    pub fn fail_task(&mut self, name: &str, failure: Failure) -> Output {
        let task = self.take_task(name);
        self.send_report(&task, Report::Failure(failure))
    }

    /// Completes the oldest model task with `text`.
    #[track_caller]
    pub fn reply_with_text(&mut self, text: &str) -> Output {
        let task = self.take_task("model");
        self.send_model_reply(&task, Message::new(Role::Assistant, text))
    }

    /// Completes the oldest model task with a call to each of `tools`, without arguments.
    #[track_caller]
    pub fn reply_with_calls(&mut self, tools: &[&str]) -> Output {
        self.reply_with_arguments(&Vec::from_iter(tools.iter().map(|name| (*name, json!({})))))
    }

    /// Completes the oldest model task with `calls`, each a tool's name and arguments.
    #[track_caller]
    pub fn reply_with_arguments(&mut self, calls: &[(&str, Value)]) -> Output {
        let task = self.take_task("model");
        let tool_calls =
            calls.iter().map(|(name, arguments)| ToolCall::new(*name, arguments.clone()));
        let message = Message { tool_calls: tool_calls.collect(), ..Message::default() };
        self.send_model_reply(&task, message)
    }

    /// Completes `task` with `message`, and a usage of 10 prompt tokens and 5 completion tokens.
    pub fn send_model_reply(&mut self, task: &Task, message: Message) -> Output {
        let usage = Usage { prompt_tokens: 10, completion_tokens: 5, ..Usage::default() };
        let response = ModelResponse { message, usage, ..ModelResponse::default() };
        let reply = Json::encode(&ModelReply { response, ..ModelReply::default() }).unwrap();
        self.send_report(task, Report::Value(reply))
    }

    /// Gives the worker free slots, and leases every queued call.
    pub fn dispatch_queued_calls(&mut self) -> Output {
        self.admit_queued_calls(&Admission::Granted { reserved_tokens: 0 })
    }

    /// Gives the worker free slots, and applies `admission` to every queued call.
    pub fn admit_queued_calls(&mut self, admission: &Admission) -> Output {
        self.host.has_free_slot = true;
        self.collect_events(|harness| {
            for (key, value) in harness.store.scan(&keys::queues_range(), usize::MAX) {
                let (queued_call, admission) = (decode(&value)?, admission.clone());
                harness.commit_command(&Command::GrantLease { queued_call, key, admission })?;
            }
            harness.fire_timers_until(harness.now);
            Ok(Reply::Done)
        })
    }
}
