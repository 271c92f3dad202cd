//! Zero-latency mock models and tools that increment a counter. A run's task is a number, and its
//! answer equals that number only if every step ran in order on the previous step's result.

use std::{future, sync::LazyLock};

use anyhow::{Context as _, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use rand::distr::{Alphanumeric, SampleString};
use runlog_proto::session::answer_text;
use runlog_sdk::{
    Client, Failure, Group, Json, ModelCall, Provider, Run, Tool, Worker, WorkerHandle,
    algorithm::Context,
    catalog::OutcomeKind,
    model::{Message, ModelReply, Role, ToolCall},
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// Enough concurrent runs to fill each commit batch while populating the store.
pub const POPULATE_CONCURRENCY: usize = 512;
const LARGE_RESULT_BYTES: usize = 1_000_000;

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
struct Arguments {
    task: String,
}

/// Serves the models `actor/*`, the tools `next` and `next_large`, and the algorithms `durable`
/// and `steps`.
pub async fn start_worker(client: &Client) -> Result<WorkerHandle> {
    static PADDING: LazyLock<String> =
        LazyLock::new(|| Alphanumeric.sample_string(&mut rand::rng(), LARGE_RESULT_BYTES));
    let small_tool = |Arguments { task }, _| future::ready(Ok(increment_last_number(&task)));
    let large_tool = |Arguments { task }, _| {
        future::ready(Ok(format!("{} {}", *PADDING, increment_last_number(&task))))
    };
    let durable_algorithm = |cx: Context, Arguments { task }| async move {
        let mut count = "0".to_owned();
        while count != task {
            count = cx.call("next", Arguments { task: count }).await?;
        }
        Ok(count)
    };
    let steps_algorithm = move |cx: Context, Arguments { task }| async move {
        let mut count = "0".to_owned();
        while count != task {
            count = cx.step_with("next", Arguments { task: count }, small_tool).await?;
        }
        Ok(count)
    };
    let worker = Worker::new(client.clone())
        .provider(Provider::new("actor", |call| future::ready(generate_reply(&call))))
        .tool(Tool::new("next", "Adds one.", small_tool))
        .tool(Tool::new("next_large", "Adds one, at length.", large_tool))
        .group(Group::durable("durable", durable_algorithm))
        .group(Group::durable("steps", steps_algorithm));
    Ok(worker.start().await?)
}

fn find_first_number<'a>(mut words: impl Iterator<Item = &'a str>) -> usize {
    words.find_map(|word| word.parse().ok()).unwrap_or(0)
}

fn find_last_number(text: &str) -> usize {
    find_first_number(text.split_whitespace().rev())
}

fn increment_last_number(text: &str) -> String {
    (find_last_number(text) + 1).to_string()
}

fn generate_reply(call: &ModelCall) -> Result<ModelReply, Failure> {
    let ModelCall { messages, request, .. } = call;
    let task_index = messages.iter().position(|message| message.role == Role::User).unwrap_or(0);
    let task = messages.get(task_index).map_or("", Message::text);
    let target = find_first_number(task.split_whitespace());
    let last_text = messages.last().map_or("", Message::text);
    let is_first_turn = task_index + 1 == messages.len();
    let count = if is_first_turn { 0 } else { find_last_number(last_text) };
    let text_message = |text: String| Message::new(Role::Assistant, text);
    let tool_call_message = |arguments: Value| Message {
        tool_calls: Vec::from_iter(
            request.tools.first().map(|tool| ToolCall::new(&tool.name, Json::from(arguments))),
        ),
        ..Message::default()
    };
    let mut reply = ModelReply::default();
    reply.response.message = match call.model.as_str() {
        "count" | "guarded" if count < target => {
            tool_call_message(json!({"task": count.to_string()}))
        }
        "react" if count < target => {
            text_message(format!("Action: next\nAction Input: {{\"task\": \"{count}\"}}"))
        }
        "count" | "react" => text_message(count.to_string()),
        "guarded" => text_message(format!("unguarded {count}")),
        "next" => text_message(increment_last_number(last_text)),
        "echo" => text_message(target.to_string()),
        "turn" => text_message(messages.len().div_ceil(2).to_string()),
        "critic" => text_message(
            json!({"ok": find_last_number(last_text) == target, "feedback": "More."}).to_string(),
        ),
        "router" => text_message(json!({"route": format!("r{target}")}).to_string()),
        "planner" => {
            let build_step = |n: usize| {
                let dependencies =
                    Vec::from_iter(n.checked_sub(1).map(|previous| format!("s{previous}")));
                json!({"id": format!("s{n}"), "description": n.to_string(), "depends_on": dependencies})
            };
            text_message(json!({"steps": Vec::from_iter((0..target).map(build_step))}).to_string())
        }
        "remember" if is_first_turn => {
            tool_call_message(json!({"text": format!("The code of {task}")}))
        }
        "remember" => text_message(target.to_string()),
        "recall" => text_message(
            find_last_number(messages[..task_index].last().map_or("", Message::text)).to_string(),
        ),
        _ => return Err(Failure::new("WrongModel", "this provider serves only `runlog bench`")),
    };
    Ok(reply)
}

/// Waits for `run`, and fails unless it succeeds with the answer `expected`.
pub async fn expect_answer(run: &Run, expected: impl ToString) -> Result<()> {
    let (id, expected, outcome) = (run.id(), expected.to_string(), run.result().await?);
    ensure!(outcome.kind == OutcomeKind::Success, "run {id} ended with {outcome:?}");
    let answer = answer_text(&outcome.value);
    ensure!(answer == expected, "run {id} answered {answer:?} instead of {expected:?}");
    Ok(())
}

/// Runs `operation` for each index below `count`, `concurrency` at a time. Stops at the first
/// error.
pub async fn run_concurrently<F>(
    count: usize,
    concurrency: usize,
    operation: impl Fn(usize) -> F,
) -> Result<()>
where
    F: Future<Output = Result<()>>,
{
    let results = stream::iter(0..count).map(operation).buffer_unordered(concurrency);
    results.try_collect().await
}

/// Stores the agent `name`. `fields` holds its other fields in YAML flow style.
pub async fn put_agent(client: &Client, name: &str, fields: &str) -> Result<()> {
    let result = client.put_agent(format!("{{name: {name}, {fields}}}")).await;
    result.map(drop).with_context(|| format!("the agent {name}"))
}
