//! Measures the server's cost for runs that wait for approval.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use futures::TryStreamExt;
use runlog_sdk::Client;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    BenchArgs,
    machine::{Stopwatch, read_rss_mib, round_to_decimals},
    mocks::{self, POPULATE_CONCURRENCY, expect_answer, put_agent, run_concurrently},
    phases::Phases,
    target::BenchTarget,
    workload::Workload,
};

pub const CONFIG: &str = "tools: {next: {requires_approval: true}}";
/// Requests approval in the commit that starts the run, so the store is populated quickly.
pub const AGENT: &str = "algorithm: workflow, output: a, \
    nodes: [{id: a, tool: next, args: {task: '${task}'}}]";
/// The number of runs approved at the end, to verify that they were waiting.
const APPROVAL_SAMPLE_SIZE: usize = 100;

#[derive(Args)]
pub struct Options {
    /// The number of waiting runs
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1..))]
    size: u32,
}

impl Options {
    pub async fn run_scenario(&self, target: &mut BenchTarget, args: &BenchArgs) -> Result<Value> {
        let size = self.size as usize;
        let client = target.restart_with_empty_store(CONFIG).await?;
        let baseline = measure_default_workload(target, &client, args).await?;

        let worker = mocks::start_worker(&client).await?;
        put_agent(&client, "gated", AGENT).await?;
        let started_at = Instant::now();
        let start_run = async |index| {
            Ok(client
                .start("gated")
                .id(build_run_id(index))
                .task(index.to_string())
                .await
                .map(drop)?)
        };
        run_concurrently(size, POPULATE_CONCURRENCY, start_run).await?;
        let populate_seconds = started_at.elapsed().as_secs_f64();
        let populated_rss = read_rss_mib(&target.list_server_pids());
        worker.drain(Duration::ZERO).await;

        target.stop_servers(Signal::KILL).await;
        let started_at = Instant::now();
        let client = &target.start_server().await?;
        client.run(build_run_id(0)).state().await?;
        let restart_seconds = started_at.elapsed().as_secs_f64();

        let worker = mocks::start_worker(client).await?;
        if let Some(cluster) = &target.fdb {
            cluster.wait_for_storage_servers().await?;
        }
        target.wait_until_idle().await;
        let idle_stopwatch = Stopwatch::start(target.list_server_pids());
        tokio::time::sleep(Duration::from_secs(args.seconds.into())).await;
        let (idle_cpu, idle_rss) =
            (idle_stopwatch.compute_cpu_percent(), read_rss_mib(&target.list_server_pids()));
        let loaded_result = measure_default_workload(target, client, args).await?;

        let sample_size = size.min(APPROVAL_SAMPLE_SIZE);
        run_concurrently(sample_size, sample_size, |index| {
            approve_run(client, index * (size / sample_size))
        })
        .await?;
        worker.drain(Duration::ZERO).await;
        let get_throughput = |live: &Value| live["steps_per_s"].as_f64().unwrap_or_default();
        Ok(json!({
            "runs": size,
            "fill_seconds": round_to_decimals(populate_seconds, 1),
            "filled_rss_mib": populated_rss,
            "restart_seconds": round_to_decimals(restart_seconds, 3),
            "idle_cpu_percent": idle_cpu,
            "idle_rss_mib": idle_rss,
            "live_without": baseline,
            "live_with": loaded_result,
            "live_speed_ratio": round_to_decimals(get_throughput(&loaded_result) / get_throughput(&baseline), 2),
            "approved": sample_size,
        }))
    }
}

/// Distributes ids over the key space like random ids, so that active runs are interleaved with
/// waiting ones.
fn build_run_id(index: usize) -> String {
    format!("{:016x}", (index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

async fn approve_run(client: &Client, index: usize) -> Result<()> {
    let run = client.run(build_run_id(index));
    let approval = run.approvals().try_next().await?;
    run.approve(
        approval.with_context(|| format!("run {} is not waiting for approval", run.id()))?.call_id,
    )
    .await?;
    expect_answer(&run, index + 1).await
}

/// Measures the throughput of the default workload.
async fn measure_default_workload(
    target: &BenchTarget,
    client: &Client,
    args: &BenchArgs,
) -> Result<Value> {
    let (workload, worker) = Workload::start(client, args.concurrency, args.turns).await?;
    let stopwatch = Stopwatch::start(target.list_server_pids());
    let (steps, seconds) =
        Phases { target, workload, args }.generate_load(args.concurrency).await?;
    let cpu_seconds = stopwatch.elapsed_cpu_seconds();
    worker.drain(Duration::ZERO).await;
    Ok(json!({
        "steps_per_s": round_to_decimals(steps / seconds, 1),
        "server_cpu_ms_per_step": cpu_seconds.map(|cpu_seconds| round_to_decimals(cpu_seconds * 1e3 / steps, 4)),
        "rss_mib": read_rss_mib(&target.list_server_pids()),
    }))
}
