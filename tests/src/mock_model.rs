//! A mock model that the run's task scripts.
//!
//! The task, which is the last user message, is a JSON list of turns, each a list of `[tool,
//! arguments]` calls. After the last turn the model replies with a JSON list of that turn's tool
//! results.

use runlog_sdk::{
    Client, Failure, ModelCall, Provider, Run,
    model::{Message, ModelReply, ModelResponse, Role, ToolCall, Usage},
};
use serde_json::{Value, json};

pub const MODEL: &str = "pseudo/one";

/// Builds the reply to the transcript `messages`.
pub fn build_reply(messages: &[Message]) -> Result<ModelReply, Failure> {
    let messages = Vec::from_iter(messages.iter().filter(|message| !message.is_notice()));
    let task_index = messages.iter().rposition(|message| message.role == Role::User);
    let messages = &messages[task_index.unwrap_or_default()..];
    let turns: Vec<Vec<(String, Value)>> = serde_json::from_str(messages[0].text())?;
    let turn_index = messages.iter().filter(|message| message.role == Role::Assistant).count();
    let message = match turns.into_iter().nth(turn_index) {
        Some(calls) => {
            let tool_calls =
                calls.into_iter().map(|(name, arguments)| ToolCall::new(name, arguments));
            Message { tool_calls: tool_calls.collect(), ..Message::default() }
        }
        None => {
            let last_results =
                messages.rsplit(|message| message.role != Role::Tool).next().unwrap_or_default();
            let result_texts: Vec<String> = last_results
                .iter()
                .map(|result| result.text().chars().take(200).collect())
                .collect();
            Message::new(Role::Assistant, json!(result_texts).to_string())
        }
    };
    let usage = Usage { prompt_tokens: 10, completion_tokens: 5, ..Usage::default() };
    Ok(ModelReply {
        response: ModelResponse { message, usage, ..Default::default() },
        ..Default::default()
    })
}

pub fn create_provider() -> Provider {
    Provider::new("pseudo", |call: ModelCall| async move { build_reply(&call.messages) })
}

/// Builds the definition of an agent that uses the mock model and `tools`.
pub fn build_agent_definition(tools: &[&str]) -> String {
    json!({"name": "pseudo", "model": MODEL, "tools": tools, "max_turns": 100_000}).to_string()
}

/// Starts a run in which the mock model plays the script `turns`.
pub async fn start_run(client: &Client, tools: &[&str], turns: Value) -> Run {
    client
        .start("")
        .definition(build_agent_definition(tools))
        .task(turns.to_string())
        .await
        .expect("the run starts")
}

/// Waits for the run to succeed, and returns the tool results that the model received in its last
/// turn.
pub async fn get_tool_results(run: &Run) -> Vec<String> {
    let outcome =
        crate::with_timeout("the run to end", run.result()).await.expect("the run has an outcome");
    let value: Value = outcome.value.decode().expect("an outcome's value is JSON");
    serde_json::from_str(value["text"].as_str().unwrap_or_default())
        .unwrap_or_else(|_| panic!("the run ended as {outcome:?}"))
}
