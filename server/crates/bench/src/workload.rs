//! The zero-latency model and tool. Each call's argument, and the final answer, is a prefix of the
//! previous result. So the answer is correct only if every turn ran in order on the correct data.

use std::{
    fmt::Write,
    future,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::Instant,
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use runlog_sdk::{
    Client, Failure, Json, ModelCall, Provider, Tool, Worker, WorkerHandle,
    catalog::OutcomeKind,
    model::{Message, ModelReply, Role, ToolCall},
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::step_timer::StepTimer;

const NAME: &str = "bench";
const KEY_CHARS: usize = 16;
const RESULT_BYTES: usize = 400;
/// The task suffix of a run whose turns are timed.
const TIMED_SUFFIX: &str = " timed";

pub fn count_steps(turns: u32) -> u64 {
    2 * u64::from(turns) + 1
}

#[derive(Serialize, Deserialize, schemars::JsonSchema)]
struct Arguments {
    key: String,
}

#[derive(Clone)]
pub struct Workload {
    client: Client,
    /// The start time of each model call of the timed run.
    pub call_times: Arc<Mutex<Vec<Instant>>>,
    pub step_timer: Arc<StepTimer>,
}

impl Workload {
    pub async fn start(
        client: &Client,
        concurrency: u32,
        max_turns: u32,
    ) -> Result<(Self, WorkerHandle)> {
        let workload =
            Self { client: client.clone(), call_times: Arc::default(), step_timer: Arc::default() };
        let Self { call_times, step_timer, .. } = workload.clone();
        let provider = Provider::new(NAME, move |call| {
            future::ready(generate_reply(&call, &call_times, &step_timer))
        });
        let step_timer = workload.step_timer.clone();
        let tool = move |Arguments { key }, _| {
            let result = run_tool(&key);
            step_timer.record_step(&key, result.get(..KEY_CHARS));
            future::ready(Ok(result))
        };
        let tool = Tool::new(NAME, "Gives the next link of a hash chain.", tool);
        let worker = Worker::new(client.clone()).name(NAME).capacity(2 * concurrency);
        let worker = worker.provider(provider).tool(tool).start().await?;
        let agent = json!({
            "name": NAME,
            "algorithm": "tool_loop",
            "model": format!("{NAME}/instant"),
            "tools": [NAME],
            "max_turns": max_turns.saturating_add(1),
        });
        client.put_agent(agent.to_string()).await?;
        Ok((workload, worker))
    }

    /// Returns the same workload, with its runs started through `client`.
    pub fn with_client(&self, client: &Client) -> Self {
        Self { client: client.clone(), ..self.clone() }
    }

    /// Executes one run and checks its answer. Returns the seconds from submission to result.
    pub async fn execute_run(&self, turns: u32, is_timed: bool) -> Result<f64> {
        #[derive(Deserialize)]
        struct Answer<'a> {
            text: &'a str,
        }
        let id = format!("{:016x}", rand::random::<u64>());
        let task = format!("{id} {turns}{}", if is_timed { TIMED_SUFFIX } else { "" });
        let started_at = Instant::now();
        let outcome = self.client.start(NAME).id(&id).task(task).result().await?;
        let elapsed = started_at.elapsed();
        ensure!(outcome.kind == OutcomeKind::Success, "run {id} ended with {outcome:?}");
        let expected = (0..turns).fold(id.clone(), |key, _| format!("{:016x}", hash_key(&key, 0)));
        let Answer { text } = outcome.value.decode()?;
        ensure!(text == expected, "run {id} answered {text:?} instead of {expected:?}");
        Ok(elapsed.as_secs_f64())
    }
}

fn hash_key(key: &str, part: usize) -> u64 {
    let mut hasher = DefaultHasher::new();
    (key, part).hash(&mut hasher);
    hasher.finish()
}

fn run_tool(key: &str) -> String {
    let mut result = String::with_capacity(RESULT_BYTES);
    for part in 0..RESULT_BYTES / KEY_CHARS {
        _ = write!(result, "{:016x}", hash_key(key, part));
    }
    result
}

/// The transcript is the task, `<run id> <turns>`, and then a call and a result for each turn.
fn generate_reply(
    call: &ModelCall,
    call_times: &Mutex<Vec<Instant>>,
    step_timer: &StepTimer,
) -> Result<ModelReply, Failure> {
    let build_transcript_error =
        || Failure::new("WrongTranscript", "this model serves only `runlog bench`");
    let task = call.messages.first().ok_or_else(build_transcript_error)?.text();
    if task.ends_with(TIMED_SUFFIX) {
        call_times.lock().push(Instant::now());
    }
    let turns: usize = task.split(' ').nth(1).ok_or_else(build_transcript_error)?.parse()?;
    let key = call
        .messages
        .last()
        .and_then(|last_message| last_message.text().get(..KEY_CHARS))
        .ok_or_else(build_transcript_error)?;
    let mut reply = ModelReply::default();
    let response = &mut reply.response;
    let has_next_step = call.messages.len() / 2 < turns;
    step_timer.record_step(key, has_next_step.then_some(key));
    if has_next_step {
        let arguments = Json::encode(&Arguments { key: key.into() })?;
        response.message.tool_calls.push(ToolCall::new(NAME, arguments));
        response.finish_reason = Some("tool_calls".into());
    } else {
        response.message = Message::new(Role::Assistant, key);
        response.finish_reason = Some("stop".into());
    }
    Ok(reply)
}
