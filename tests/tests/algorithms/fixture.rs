//! An in-process server, and a worker with a scripted model.

use std::{future::pending, sync::Arc};

use futures::TryStreamExt;
use parking_lot::Mutex;
use runlog::node::{ExecutionScope, Node};
use runlog_config::Config;
use runlog_sdk::{
    Client, Failure, Json, ModelCall, Provider, Tool, Validator, Worker, WorkerHandle,
    catalog::Verdict,
    model::{Message, ModelReply, ModelResponse, Role, ToolCall},
    v1,
};
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::algorithms::resolve_repository_path;

/// One entry of the model's script. The first matching rule determines the reply.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rule {
    /// Text that the last message must contain.
    #[serde(rename = "when")]
    last_message_text: String,
    /// Text that the first message must contain.
    #[serde(rename = "first")]
    first_message_text: String,
    /// Whether the rule is removed after its first use.
    #[serde(rename = "once")]
    is_single_use: bool,
    /// The reply text. A value other than a string is serialised as JSON.
    #[serde(rename = "say")]
    reply_content: Value,
    /// The tool calls: each tool's name and arguments.
    #[serde(rename = "call")]
    tool_calls: Vec<(String, Value)>,
    #[serde(rename = "cut_short")]
    is_truncated: bool,
    /// If set, the call fails with this error type.
    #[serde(rename = "fail")]
    error_type: Option<String>,
}

impl Rule {
    pub fn is_match(&self, messages: &[Message]) -> bool {
        let contains_text = |message: Option<&Message>, text| {
            message.is_some_and(|candidate| candidate.text().contains(text))
        };
        contains_text(messages.last(), &self.last_message_text)
            && contains_text(messages.first(), &self.first_message_text)
    }

    pub fn build_message(&self) -> Message {
        let text = if self.reply_content.is_null() {
            String::new()
        } else {
            Json::from(self.reply_content.clone()).to_text()
        };
        let tool_calls =
            self.tool_calls.iter().map(|(name, arguments)| ToolCall::new(name, arguments.clone()));
        Message { tool_calls: tool_calls.collect(), ..Message::new(Role::Assistant, text) }
    }
}

#[derive(Default)]
pub struct ScriptedModel {
    pub script: Vec<Rule>,
    /// Each request's model, parameters and messages, one per line.
    pub request_log: Vec<String>,
}

impl ScriptedModel {
    fn build_reply(&mut self, call: &ModelCall) -> Result<ModelReply, Failure> {
        let tools: Vec<_> = call.request.tools.iter().map(|tool| &tool.name).collect();
        self.request_log.push(format!("model {} {:?} {tools:?}", call.model, call.request.params));
        self.request_log.extend(
            call.messages
                .iter()
                .map(|input_message| format!("{:?}: {}", input_message.role, input_message.text())),
        );
        let rule_index = self.script.iter().position(|rule| rule.is_match(&call.messages));
        let rule_index = rule_index
            .ok_or_else(|| Failure::new("Unscripted", format!("{:?}", call.messages.last())))?;
        let rule = if self.script[rule_index].is_single_use {
            self.script.remove(rule_index)
        } else {
            self.script[rule_index].clone()
        };
        if let Some(error_type) = rule.error_type {
            return Err(Failure::new(error_type, "as scripted"));
        }
        let (message, finish_reason) =
            (rule.build_message(), Some(if rule.is_truncated { "length" } else { "stop" }.into()));
        call.deltas.push(message.text());
        let response = ModelResponse { message, finish_reason, ..Default::default() };
        Ok(ModelReply { response, ..Default::default() })
    }
}

/// Returns its argument `value`, or fails if that is `"bad"`.
pub fn echo_value(arguments: &Value) -> Result<Value, String> {
    if arguments["value"] == "bad" {
        Err("a bad value".into())
    } else {
        Ok(arguments["value"].clone())
    }
}

pub fn validate_is_42(candidate: &str) -> Verdict {
    if candidate == "42" {
        Verdict::accept()
    } else {
        Verdict::reject(format!("{candidate} is not 42"))
    }
}

pub struct Fixture {
    pub client: Client,
    pub model: Arc<Mutex<ScriptedModel>>,
    _worker: WorkerHandle,
    _node: Node,
    _directory: TempDir,
}

impl Fixture {
    /// The worker serves `sim/*`; the tools `echo`, `hang`, and `gated`, an `echo` that needs
    /// approval; and the validators `is_42`, `crash` and `vanish`.
    pub async fn new() -> Self {
        let directory = tempfile::tempdir().unwrap();
        let config =
            Config::load(Some(&resolve_repository_path("tests/tests/algorithms/runlog.yaml")))
                .unwrap();
        let store = runlog_store::open_embedded(directory.path()).unwrap();
        let node = Node::start(store, Arc::new(config), ExecutionScope::All).await.unwrap();
        let (client, model) = (node.client(), Arc::<Mutex<ScriptedModel>>::default());
        let build_declaration =
            |name: &str| v1::ToolDeclaration { name: name.into(), ..Default::default() };
        let build_echo_tool = |name| {
            Tool::raw(build_declaration(name), async |arguments: Json, _| {
                let to_failure = |message| Failure::new("Simulated", message).no_effect();
                echo_value(&arguments.decode()?).map(Json::from).map_err(to_failure)
            })
        };
        let provider_model = model.clone();
        let worker = Worker::new(client.clone())
            .provider(Provider::new("sim", move |call| {
                std::future::ready(provider_model.lock().build_reply(&call))
            }))
            .tool(build_echo_tool("echo"))
            .tool(build_echo_tool("gated").requires_approval())
            .tool(Tool::raw(build_declaration("hang"), |_, _| pending()).capacity(16))
            .validator(Validator::new("is_42", async |request, _| {
                Ok(validate_is_42(&request.candidate))
            }))
            .validator(Validator::new("crash", async |_, _| Err(Failure::new("Oops", "it broke"))))
            .validator(Validator::new("vanish", async |_, _| Err(Failure::abandoned("it left"))));
        Self {
            client,
            model,
            _worker: worker.start().await.unwrap(),
            _node: node,
            _directory: directory,
        }
    }

    pub async fn verify_store(&self) {
        let responses: Vec<_> = self.client.verify().await.unwrap().try_collect().await.unwrap();
        let problems: Vec<_> = responses.iter().flat_map(|response| &response.problems).collect();
        assert!(problems.is_empty(), "verify found {problems:#?}");
    }
}
