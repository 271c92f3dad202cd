//! One tenant's latency and the server's memory, while another tenant sends input at the limits.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum, value_parser};
use futures::future::try_join_all;
use runlog_sdk::{Client, Json, limits::MAX_PAYLOAD_BYTES};
use serde_json::{Value, json};
use tokio::time::Instant;

use crate::{
    BenchArgs,
    machine::{add_percentiles, read_peak_rss_mib},
    mocks,
    target::BenchTarget,
    workload::Workload,
};

const MAX_P99_MS: f64 = 100.0;
const MAX_RSS_MIB: u64 = 1_024;

#[derive(Args)]
pub struct Options {
    /// The kinds of input to send [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Load>,
    /// The size of each input, as a percentage of the largest
    #[arg(long, default_value_t = 100, value_parser = value_parser!(u32).range(1..=100))]
    percent: u32,
}

#[derive(Clone, Copy, ValueEnum)]
enum Load {
    /// No load, as a baseline
    Idle,
    /// Arguments nested 90 deep with one invalid leaf, under a recursive anyOf schema
    Schema,
    /// An expression that reaches the cost limit
    Expression,
    /// A map of 3,000 items whose template filters the list
    MapTemplate,
    /// A map of 100,000 items, 1,000 at a time
    MapWidth,
    /// A workflow of 500 nodes that all start at once
    WorkflowWidth,
    /// 1 MB of text that is not ASCII, under a denylist of 500 phrases
    Guard,
    /// 64 commands that print 50 MB each
    CommandOutput,
    /// Inputs of 64 MiB
    InputBytes,
    /// Inputs of two million values, which an expression reads
    InputValues,
}

/// The run that the load tenant starts repeatedly.
struct LoadPlan {
    config: Value,
    agent: Value,
    input: Value,
    concurrency: usize,
}

fn build_workflow(nodes: Value) -> Value {
    json!({"name": "load", "algorithm": "workflow", "nodes": nodes, "output": {"done": true}})
}

impl Load {
    fn build_plan(self, percent: usize) -> LoadPlan {
        let scale = |size: usize| (size * percent / 100).max(1);
        let build_call_node =
            |task: &str| json!({"id": "n", "tool": "next", "args": {"task": task}});
        let build_map_node = |over: &str, task: &str| json!({"id": "n", "over": over, "max_parallel": 1_000, "tool": "next", "args": {"task": task}});
        let (mut config, mut input) = (json!({}), json!({"task": "0"}));
        let (node, concurrency) = match self {
            Self::Idle => (build_call_node("0"), 0),
            Self::Schema => {
                let build_branch = |name| json!({"required": [name], "type": "object", "properties": {"child": {"$ref": "#"}}});
                let schema =
                    json!({"anyOf": [build_branch("a"), build_branch("b"), build_branch("c")]});
                config["tools"] = json!({"tree": {"command": ["cat"], "parameters": schema}});
                input["tree"] =
                    (0..90).fold(json!("wrong"), |child, _| json!({"c": 0, "child": child}));
                (json!({"id": "n", "tool": "tree", "args": "${input.tree}"}), 16)
            }
            Self::Expression => {
                let count = scale(100_000);
                (
                    build_call_node(&format!(
                        "${{range({count}).map(a, range(1000).sum()).size()}} "
                    )),
                    16,
                )
            }
            Self::MapTemplate => {
                input["items"] = (0..scale(3_000)).collect();
                (build_map_node("input.items", "${input.items.filter(n, n < item).size()} "), 4)
            }
            Self::MapWidth => {
                (build_map_node(&format!("range({})", scale(100_000)), "${item} "), 4)
            }
            Self::WorkflowWidth => {
                let build_node =
                    |n| json!({"id": format!("n{n}"), "tool": "next", "args": {"task": "0"}});
                let agent = build_workflow((0..scale(500)).map(build_node).collect());
                return LoadPlan { config, agent, input, concurrency: 16 };
            }
            Self::Guard => {
                let phrases = Value::from_iter((0..500).map(|n| format!("forbidden phrase {n}")));
                config["guards"] =
                    json!([{"name": "deny", "stages": ["input"], "denylist": phrases}]);
                input["task"] = "it’s text ".repeat(scale(80_000)).into();
                (json!({"id": "n", "model": "actor/echo", "prompt": "${task}"}), 16)
            }
            Self::CommandOutput => {
                let script = format!("yes | tr -d '\\n' | head -c {}", scale(50_000_000));
                config["tools"] = json!({"print": {"command": ["sh", "-c", script]}});
                (json!({"id": "n", "tool": "print"}), 64)
            }
            Self::InputBytes => {
                input["text"] = "x".repeat(scale(MAX_PAYLOAD_BYTES - 4_096)).into();
                (build_call_node("0"), 8)
            }
            Self::InputValues => {
                input["items"] = vec![0; scale(1_999_000)].into();
                (build_call_node("${input.items.size()} "), 8)
            }
        };
        LoadPlan { config, agent: build_workflow(json!([node])), input, concurrency }
    }
}

impl Options {
    pub async fn run_scenario(&self, target: &mut BenchTarget, args: &BenchArgs) -> Result<Value> {
        let loads = if self.only.is_empty() { Load::value_variants() } else { &self.only };
        let (mut report, mut failed_count) = (json!({}), 0);
        for load in loads {
            let value = load.to_possible_value().context("a load has no name")?;
            let (name, plan) = (value.get_name(), load.build_plan(self.percent as usize));
            let row = measure_load(target, args, plan).await.with_context(|| name.to_owned())?;
            target.log(format_args!("{name}: {row}"));
            let is_isolated = row["p99_ms"].as_f64().is_some_and(|ms| ms < MAX_P99_MS)
                && row["peak_rss_mib"].as_u64().is_none_or(|mib| mib < MAX_RSS_MIB);
            failed_count += u64::from(!is_isolated);
            report[name] = row;
        }
        report["failed"] = failed_count.into();
        Ok(report)
    }
}

async fn measure_load(target: &mut BenchTarget, args: &BenchArgs, plan: LoadPlan) -> Result<Value> {
    let client = target.restart_with_empty_store(&plan.config.to_string()).await?;
    let (workload, worker) = Workload::start(&client, 1, args.turns).await?;
    let load_client =
        Client::connect(target.get_url()?)?.for_tenant("load").with_patience(Duration::MAX);
    let load_worker = mocks::start_worker(&load_client).await?;
    load_client.put_agent(plan.agent.to_string()).await?;

    let (input, outcome_counts) = (Json::from(plan.input), RefCell::new(BTreeMap::new()));
    let send_load = async |_| -> Result<()> {
        loop {
            let (load_client, input) = (load_client.clone(), input.clone());
            let run =
                tokio::spawn(async move { load_client.start("load").input(input).result().await });
            let kind = format!("{:?}", run.await??.kind);
            *outcome_counts.borrow_mut().entry(kind).or_insert(0) += 1;
        }
    };
    let mut row = tokio::select! {
        turn_seconds = measure_turn_durations(&workload, args) => {
            let turn_seconds = turn_seconds?;
            add_percentiles(json!({"turns": turn_seconds.len()}), turn_seconds)
        }
        Err(error) = try_join_all((0..plan.concurrency).map(send_load)) => return Err(error),
    };
    row["peak_rss_mib"] =
        target.list_server_pids().first().copied().and_then(read_peak_rss_mib).into();
    row["load_outcomes"] = json!(outcome_counts.into_inner());
    tokio::join!(worker.drain(Duration::ZERO), load_worker.drain(Duration::ZERO));
    target.stop_servers(rustix::process::Signal::KILL).await;
    Ok(row)
}

/// Returns the seconds between consecutive model calls of each run. A turn is two steps, so its
/// duration is an upper bound for each.
async fn measure_turn_durations(workload: &Workload, args: &BenchArgs) -> Result<Vec<f64>> {
    let deadline = Instant::now() + Duration::from_secs(args.seconds.into());
    let mut turn_seconds = Vec::new();
    while Instant::now() < deadline {
        let started_at = std::time::Instant::now();
        workload.execute_run(args.turns, true).await?;
        let mut call_times = std::mem::take(&mut *workload.call_times.lock());
        call_times.insert(0, started_at);
        turn_seconds
            .extend(call_times.array_windows().map(|[start, end]| (*end - *start).as_secs_f64()));
    }
    Ok(turn_seconds)
}
