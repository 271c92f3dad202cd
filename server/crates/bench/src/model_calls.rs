//! Model calls of a realistic size through the built-in HTTP adapter: 40 tools, a system prompt of
//! 20 KB, and a tool result of 3.3 KB in each turn.

use std::{
    future,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    routing::post,
    serve::ListenerExt,
};
use bytes::Bytes;
use clap::{Args, value_parser};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use runlog_sdk::{Client, Tool, Worker, WorkerHandle};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    BenchArgs,
    machine::{Stopwatch, read_rss_mib, round_to_decimals},
    mocks::{expect_answer, run_concurrently},
    target::BenchTarget,
};

const TOOL_COUNT: usize = 40;
const PROMPT_BYTES: usize = 20_000;
const DESCRIPTION_BYTES: usize = 140;
const RESULT_BYTES: usize = 3_300;
const AGENT_NAME: &str = "assistant";

#[derive(Args)]
pub struct Options {
    /// The number of runs. Each makes --turns tool calls, and one more model call
    #[arg(long, default_value_t = 1_000, value_parser = value_parser!(u32).range(1..))]
    size: u32,
}

/// The arguments of every tool. Only the schema uses the optional ones.
#[derive(Deserialize, schemars::JsonSchema)]
#[expect(dead_code, reason = "the fields give the schema a realistic size")]
struct Arguments {
    /// The number of calls that came before this one.
    count: u32,
    /// The text to search for in the records.
    query: Option<String>,
    /// The fields to return for each record.
    fields: Option<Vec<String>>,
    /// Whether archived records are included.
    includes_archived: Option<bool>,
}

#[derive(Deserialize)]
struct ChatRequest {
    tools: Vec<IgnoredAny>,
    messages: Vec<ChatMessage>,
}

#[derive(Deserialize)]
struct ChatMessage {
    role: String,
    content: Option<String>,
}

struct MockProvider {
    prompt: String,
    turn_count: usize,
    request_count: AtomicUsize,
    request_bytes: AtomicUsize,
}

impl Options {
    pub async fn run_scenario(&self, target: &mut BenchTarget, args: &BenchArgs) -> Result<Value> {
        let provider = Arc::new(MockProvider {
            prompt: generate_text(0, PROMPT_BYTES),
            turn_count: args.turns as usize,
            request_count: AtomicUsize::new(0),
            request_bytes: AtomicUsize::new(0),
        });
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let base_url = format!("http://{}", listener.local_addr()?);
        let routes = Router::new().route("/chat/completions", post(serve_completion));
        let routes = routes.layer(DefaultBodyLimit::disable()).with_state(provider.clone());
        let serve = axum::serve(listener.tap_io(|io| drop(io.set_nodelay(true))), routes);
        let _provider = AbortOnDropHandle::new(tokio::spawn(serve.into_future()));
        let settings = json!({"api": "openai-chat", "base_url": base_url, "max_attempts": 1});
        let config = json!({"providers": {"loopback": settings}});
        let client = &target.restart_with_empty_store(&config.to_string()).await?;
        let worker = start_worker(client).await?;
        let agent = json!({
            "name": AGENT_NAME,
            "model": "loopback/m",
            "system": provider.prompt,
            "tools": Vec::from_iter((0..TOOL_COUNT).map(build_tool_name)),
            "max_turns": args.turns + 1,
        });
        client.put_agent(agent.to_string()).await?;

        let complete_run = async |_| {
            expect_answer(&client.start(AGENT_NAME).task("Count.").await?, args.turns).await
        };
        let concurrency = args.concurrency as usize;
        // The first runs open the connections.
        run_concurrently(concurrency.min(self.size as usize), concurrency, complete_run).await?;
        provider.request_count.store(0, Relaxed);
        provider.request_bytes.store(0, Relaxed);
        let stopwatch = Stopwatch::start(target.list_server_pids());
        run_concurrently(self.size as usize, concurrency, complete_run).await?;
        let call_count = provider.request_count.load(Relaxed);
        let to_ms_per_call = |seconds| round_to_decimals(seconds * 1e3 / call_count as f64, 4);
        let report = json!({
            "calls": call_count,
            "tools": TOOL_COUNT,
            "request_bytes": provider.request_bytes.load(Relaxed) / call_count,
            "calls_per_s": round_to_decimals(call_count as f64 / stopwatch.elapsed_seconds(), 1),
            "server_cpu_ms_per_call": stopwatch.elapsed_cpu_seconds().map(to_ms_per_call),
            "server_rss_mib": read_rss_mib(&target.list_server_pids()),
        });
        worker.drain(Duration::ZERO).await;
        Ok(report)
    }
}

fn build_tool_name(index: usize) -> String {
    format!("search_records_{index}")
}

/// Returns `byte_count` bytes of random words, in lines.
fn generate_text(seed: u64, byte_count: usize) -> String {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut generate_character = || match rng.random_range(0..80) {
        0 => '\n',
        1..14 => ' ',
        _ => rng.random_range('a'..='z'),
    };
    (0..byte_count).map(|_| generate_character()).collect()
}

/// Serves tools that each return a text that ends with their `count` plus one.
async fn start_worker(client: &Client) -> Result<WorkerHandle> {
    let mut worker = Worker::new(client.clone());
    for index in 0..TOOL_COUNT {
        let text = generate_text(index as u64 + 1, RESULT_BYTES);
        let handler = move |arguments: Arguments, _| {
            future::ready(Ok(format!("{text} {}", arguments.count + 1)))
        };
        let description = generate_text(index as u64, DESCRIPTION_BYTES);
        worker = worker.tool(Tool::new(build_tool_name(index), description, handler));
    }
    Ok(worker.start().await?)
}

async fn serve_completion(
    State(provider): State<Arc<MockProvider>>,
    body: Bytes,
) -> Result<Json<Value>, (StatusCode, String)> {
    provider.request_count.fetch_add(1, Relaxed);
    provider.request_bytes.fetch_add(body.len(), Relaxed);
    let reply = provider.build_reply(&body).map(Json);
    reply.map_err(|error| (StatusCode::BAD_REQUEST, format!("{error:#}")))
}

impl MockProvider {
    /// Fails unless `body` has the prompt, every tool, and every result in order.
    fn build_reply(&self, body: &[u8]) -> Result<Value> {
        let ChatRequest { tools, messages } = serde_json::from_slice(body)?;
        ensure!(tools.len() == TOOL_COUNT, "the request has {} tools", tools.len());
        let prompt = messages.first().and_then(|message| message.content.as_ref());
        ensure!(prompt == Some(&self.prompt), "the request lacks the prompt");
        let mut count = 0;
        for result in messages.iter().filter(|message| message.role == "tool") {
            count += 1;
            let text = result.content.as_deref().context("a result has no content")?;
            ensure!(text.ends_with(&format!(" {count}")), "result {count} is not in order");
        }
        let choice = if count == self.turn_count {
            let message = json!({"role": "assistant", "content": count.to_string()});
            json!({"message": message, "finish_reason": "stop"})
        } else {
            let (name, arguments) = (build_tool_name(count % TOOL_COUNT), json!({"count": count}));
            let function = json!({"name": name, "arguments": arguments.to_string()});
            let call = json!({"id": format!("c{count}"), "type": "function", "function": function});
            let message = json!({"role": "assistant", "tool_calls": [call]});
            json!({"message": message, "finish_reason": "tool_calls"})
        };
        let usage = json!({"prompt_tokens": body.len() / 4, "completion_tokens": 20});
        Ok(json!({"model": "m", "choices": [choice], "usage": usage}))
    }
}
