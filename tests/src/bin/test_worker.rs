//! A worker that tests kill and freeze: `test_worker URLS NAME LEASE_TTL_MS`.
//!
//! It serves the mock model, and tools that append `<label> <attempt> <idempotency key> <name>` to
//! the file `effects`. `once` is at most once and `again` at least once. `poison` is at least once,
//! and aborts the process.
//!
//! With a fourth argument, it also serves the chaos test's durable function under that name.

use std::{env, fs::OpenOptions, io::Write, path::PathBuf, time::Duration};

use runlog_sdk::{
    Client, Failure, Group, TaskContext, Tool, Worker,
    algorithm::{Context, Step},
};
use runlog_tests::mock_model;

/// Small enough to fill early in a soak, so that only a leak makes the memory grow afterwards.
const TRANSCRIPT_CACHE_BYTES: usize = 1 << 20;

#[derive(serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
struct EffectArguments {
    label: String,
    /// After the effect, wait until this file exists.
    until: Option<PathBuf>,
    /// After that, sleep for this many milliseconds.
    #[serde(default)]
    sleep_ms: u64,
}

async fn record_effect(arguments: EffectArguments, call: TaskContext) -> Result<String, Failure> {
    let name = env::args().nth(2).unwrap_or_default();
    let line = format!("{} {} {} {name}\n", arguments.label, call.attempt, call.idempotency_key);
    OpenOptions::new().create(true).append(true).open("effects")?.write_all(line.as_bytes())?;
    while arguments.until.as_ref().is_some_and(|path| !path.exists()) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    tokio::time::sleep(Duration::from_millis(arguments.sleep_ms)).await;
    Ok(format!("did {}", arguments.label))
}

async fn record_effect_and_abort(
    arguments: EffectArguments,
    call: TaskContext,
) -> Result<String, Failure> {
    record_effect(arguments, call).await?;
    std::process::abort()
}

#[derive(serde::Deserialize)]
struct StepsInput {
    /// The name and the arguments of each step.
    calls: Vec<(String, EffectArguments)>,
}

async fn run_steps(cx: Context, input: StepsInput) -> Result<(), Failure> {
    for (name, arguments) in input.calls {
        let step = Step::new(format!("{name}_step"));
        let step = if name == "again" { step.at_least_once() } else { step };
        // The audit counts the failures.
        drop(cx.step_with(step, arguments, record_effect).await);
    }
    Ok(())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let [_, urls, name, ttl_ms, function_names @ ..] = &env::args().collect::<Vec<_>>()[..] else {
        anyhow::bail!("usage: test_worker URLS NAME LEASE_TTL_MS [FUNCTION]");
    };
    let ttl = Duration::from_millis(ttl_ms.parse()?);
    let mut client = Client::connect_any(urls.split(','))?;
    if let Ok(token) = env::var("RUNLOG_TOKEN") {
        client = client.with_token(token);
    }
    let mut worker = Worker::new(client)
        .name(name)
        .transcript_cache_bytes(TRANSCRIPT_CACHE_BYTES)
        .provider(mock_model::create_provider())
        .tool(Tool::new("once", "", record_effect).lease_ttl(ttl))
        .tool(Tool::new("again", "", record_effect).lease_ttl(ttl).at_least_once())
        .tool(Tool::new("poison", "", record_effect_and_abort).lease_ttl(ttl).at_least_once());
    for function_name in function_names {
        worker = worker.group(Group::durable(function_name, run_steps).lease_ttl(ttl));
    }
    let shutdown = runlog_sdk::shutdown_signal()?;
    let worker = worker.start().await?;
    println!("ready");
    shutdown.await;
    worker.drain(Duration::from_secs(600)).await;
    Ok(())
}
