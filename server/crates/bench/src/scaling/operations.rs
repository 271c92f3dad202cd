//! Scaling cases that use operations other than running an agent.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{TryStreamExt, future};
use runlog_sdk::{Client, Erase, Run, v1};
use rustix::process::Signal;
use serde_json::json;
use tokio::{process::Command, time::sleep};

use super::{Case, CaseKind::Custom, Trial, build_case};
use crate::mocks::{POPULATE_CONCURRENCY, expect_answer, put_agent, run_concurrently};

pub const PYTHON_CASE: &str = "python_worker";
const USER: &str = "bench";
const POLL_INTERVAL: Duration = Duration::from_millis(20);

pub const CASES: &[Case] = &[
    Case {
        max_size: 100_000,
        ..build_case("children", 1_000, "child", 1, Custom(|t| Box::pin(measure_children(t))))
    },
    build_case("session", 20, "turn", 16, Custom(|trial| Box::pin(measure_session(trial)))),
    build_case("memory", 500, "memory", 2_000, Custom(|trial| Box::pin(measure_memory(trial)))),
    build_case(
        "stored_runs",
        1_000,
        "run",
        1,
        Custom(|trial| Box::pin(measure_stored_runs(trial))),
    ),
    build_case("command", 1_000, "run", 10, Custom(|trial| Box::pin(measure_command(trial)))),
    build_case(PYTHON_CASE, 100, "run", 1, Custom(|trial| Box::pin(measure_python_worker(trial)))),
];

/// A map whose children are all open at once, and are then cancelled.
async fn measure_children(trial: &mut Trial<'_>) -> Result<()> {
    let Trial { size, repeats, .. } = *trial;
    let client = &trial.client.clone();
    let child = "{algorithm: fsm, initial: a, transitions: {a: {go: b}}, terminal: [b]}";
    let node = format!("{{id: all, over: 'range({size})', max_parallel: {size}, agent: {child}}}");
    put_agent(client, "fan", &format!("algorithm: workflow, nodes: [{node}]")).await?;
    let start = async |n: usize| {
        let run = client.start("fan").id(n.to_string()).task("").await?;
        wait_for_events(&run, "aaa.child.started", size).await
    };
    let cancel = async |n: usize| {
        let run = client.run(n.to_string());
        run.cancel("measured").await?;
        wait_for_events(&run, "aaa.child.completed", size).await
    };
    let units = (size * repeats, "child");
    trial.measure_cost("children_started", units, run_concurrently(repeats, 1, start)).await?;
    trial.measure_cost("children_cancelled", units, run_concurrently(repeats, 1, cancel)).await?;
    let list_request = v1::ListRunsRequest { status: "running".into(), ..Default::default() };
    ensure!(client.runs(list_request).try_next().await?.is_none(), "a child is still running");
    Ok(())
}

/// Waits until `run` has `count` events of `event_type`, reading each event once.
async fn wait_for_events(run: &Run, event_type: &str, count: usize) -> Result<()> {
    let (mut from_seq, mut event_count) = (0, 0);
    while event_count < count {
        sleep(POLL_INTERVAL).await;
        let mut events = run.read(from_seq, &[event_type]);
        while let Some(event) = events.try_next().await? {
            (from_seq, event_count) = (event.seq + 1, event_count + 1);
        }
    }
    Ok(())
}

async fn measure_session(trial: &mut Trial<'_>) -> Result<()> {
    let Trial { size, repeats, concurrency, .. } = *trial;
    let client = &trial.client.clone();
    put_agent(client, "turn", "model: actor/turn").await?;
    let run_session = async |_| {
        let settings = v1::CreateSessionRequest { agent: "turn".into(), ..Default::default() };
        let session = client.create_session(settings).await?;
        for turn in 1..=size {
            let text = session.send("Which turn is this?").await?.reply().await?.text;
            ensure!(text == turn.to_string(), "turn {turn} answered {text:?}");
        }
        Ok(())
    };
    trial
        .measure_cost(
            "session",
            (size * repeats, "turn"),
            run_concurrently(repeats, concurrency, run_session),
        )
        .await
}

/// Each memory has one unique word. Its other words are common to all memories.
async fn measure_memory(trial: &mut Trial<'_>) -> Result<()> {
    let Trial { size, fixed_repeats, concurrency, .. } = *trial;
    let client = &trial.client.clone();
    put_agent(client, "remember", "model: actor/remember, memory_tools: [remember]").await?;
    put_agent(client, "recall", "model: actor/recall, recall: {k: 1}").await?;
    let remember = async |n| {
        expect_answer(&client.start("remember").task(format!("item{n} is {n}")).await?, n).await
    };
    let recall = async |n: usize| {
        let task = format!("What is the code of item{}?", n % size);
        expect_answer(&client.start("recall").task(task).await?, n % size).await
    };
    trial
        .measure_cost("remember", (size, "memory"), run_concurrently(size, concurrency, remember))
        .await?;
    trial
        .measure_cost(
            "recall",
            (fixed_repeats, "recall"),
            run_concurrently(fixed_repeats, concurrency, recall),
        )
        .await
}

/// Stores `count` completed runs of three steps each.
async fn populate_store(client: &Client, count: usize) -> Result<()> {
    put_agent(client, "short", "model: actor/count, tools: [next]").await?;
    let run = async |_| expect_answer(&client.start("short").user(USER).task("1").await?, 1).await;
    run_concurrently(count, POPULATE_CONCURRENCY, run).await
}

/// Runs `command`, and fails unless exactly `expected` lines of its output contain `text`.
async fn expect_lines(mut command: Command, text: &str, expected: usize) -> Result<()> {
    let output = command.output().await?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let line_count =
        str::from_utf8(&output.stdout)?.lines().filter(|line| line.contains(text)).count();
    ensure!(line_count == expected, "{line_count} lines contain {text}, expected {expected}");
    Ok(())
}

async fn measure_stored_runs(trial: &mut Trial<'_>) -> Result<()> {
    /// A single listing is too fast to measure.
    const LISTING_COUNT: usize = 10;
    let Trial { size, repeats, .. } = *trial;
    let client = &trial.client.clone();
    populate_store(client, size).await?;
    let list_runs = async |expected: usize| {
        let request = v1::ListRunsRequest { page_size: u32::MAX, ..Default::default() };
        let run_count = client.runs(request).try_fold(0, |count, _| future::ok(count + 1)).await?;
        ensure!(run_count == expected, "{run_count} runs are listed, instead of {expected}");
        Ok(())
    };
    let listings = run_concurrently(repeats * LISTING_COUNT, 1, |_| list_runs(size));
    trial.measure_cost("listing", (size * repeats * LISTING_COUNT, "run"), listings).await?;

    let export = trial.target.build_command(&["export", "--server", trial.target.get_url()?])?;
    let export = expect_lines(export, r#""type":"aaa.run.completed""#, size);
    trial.measure_cost("export", (size, "run"), export).await?;

    let erase = async |delete| {
        let runs = client.erase_user(USER, Erase { delete, ..Erase::default() }).await?.runs;
        ensure!(runs == size as u64, "{runs} runs were erased, instead of {size}");
        Ok(())
    };
    trial.measure_cost("delete", (size, "run"), erase(true)).await?;
    list_runs(0).await?;
    populate_store(client, size).await?;
    trial.measure_cost("scrub", (size, "run"), erase(false)).await
}

/// Measures a whole CLI invocation, both through a server and opening the store directly.
async fn measure_command(trial: &mut Trial<'_>) -> Result<()> {
    let Trial { size, fixed_repeats, .. } = *trial;
    populate_store(&trial.client, size).await?;
    trial.worker.drain(Duration::ZERO).await;
    let url = trial.target.get_url()?.to_owned();
    for (name, server_args) in
        [("command_to_server", &["--server", &url][..]), ("command_alone", &[])]
    {
        let args = [&["runs", "--json", "--limit", "1"], server_args].concat();
        let commands = (0..fixed_repeats).map(|_| trial.target.build_command(&args));
        let commands = futures::stream::iter(Vec::from_iter(commands));
        let operation = commands.try_for_each(|command| expect_lines(command, r#""success""#, 1));
        trial.measure_cost(name, (fixed_repeats, "command"), operation).await?;
        trial.target.stop_servers(Signal::TERM).await;
    }
    Ok(())
}

/// All the runs are started at once, so most of them wait in the worker's queues.
async fn measure_python_worker(trial: &mut Trial<'_>) -> Result<()> {
    let Trial { size, repeats, .. } = *trial;
    let client = &trial.client.clone();
    let (program, args) =
        trial.python_worker.split_first().context("this case requires --python-worker")?;
    let mut worker = Command::new(program);
    worker.args(args).arg(trial.target.get_url()?.trim_start_matches("http://"));
    let worker = worker.stdout(Stdio::null()).kill_on_drop(true).spawn();
    let mut worker = worker.with_context(|| format!("cannot start {}", program.display()))?;
    trial.client_pids.extend(worker.id());
    put_agent(client, "counter", "algorithm: external, tools: [count_words]").await?;
    let run = async |n: usize| {
        let run = client.start("counter").input(json!({"text": "word ".repeat(n % 10)})).await?;
        expect_answer(&run, json!({"words": n % 10})).await
    };
    let measurement = async {
        // `StartRun` is rejected until the worker has declared its tool.
        while run(0).await.is_err_and(|error| error.is::<runlog_sdk::Error>()) {
            sleep(POLL_INTERVAL).await;
        }
        let operation = run_concurrently(repeats, 1, |_| run_concurrently(size, size, run));
        trial.measure_cost(PYTHON_CASE, (size * repeats, "run"), operation).await
    };
    tokio::select! {
        result = measurement => result,
        status = worker.wait() => anyhow::bail!("the worker ended with {}", status?),
    }
}
