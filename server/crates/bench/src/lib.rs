//! `runlog bench`: measures real server processes with a zero-latency model and tool, or with a
//! scenario.

mod cluster;
mod isolation;
mod machine;
mod mocks;
mod model_calls;
mod phases;
mod queries;
mod scaling;
mod servers;
mod step_timer;
mod streams;
mod target;
mod waiting;
mod workload;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand, value_parser};
use futures::future::LocalBoxFuture;
use runlog_sdk::{Client, shutdown_signal};
use serde_json::{Value, json};

use self::{phases::Phases, target::BenchTarget, workload::Workload};

#[derive(Args)]
pub struct BenchArgs {
    #[command(subcommand)]
    scenario: Option<Scenario>,
    /// The maximum number of runs in the throughput phase
    #[arg(long, global = true, default_value_t = 20_000, value_parser = value_parser!(u32).range(1..))]
    runs: u32,
    /// Concurrent runs in the throughput phase
    #[arg(long, global = true, default_value_t = 64, value_parser = value_parser!(u32).range(1..=100_000))]
    concurrency: u32,
    /// Turns per run; a run has 2 * turns + 1 steps
    #[arg(long, global = true, default_value_t = 10, value_parser = value_parser!(u32).range(1..))]
    turns: u32,
    /// The maximum number of runs in the latency phase; 0 skips it
    #[arg(long, default_value_t = 500)]
    latency_runs: u32,
    /// Turns of the long run; 0 skips it
    #[arg(long, default_value_t = 400)]
    long_turns: u32,
    /// A phase starts no new run after this many seconds
    #[arg(long, global = true, default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    seconds: u32,
    /// Abort after this many seconds
    #[arg(long, global = true, default_value_t = 600, value_parser = value_parser!(u32).range(1..))]
    timeout: u32,
    /// A directory on the disk to test [default: the temporary directory]
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// The runlog executable to start as the server [default: this one]
    #[arg(long, global = true, value_name = "FILE")]
    executable: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Scenario {
    /// Measure a restart, an idle server and live runs, with many runs waiting for approval
    Waiting(waiting::Options),
    /// Measure label searches, usage reports and bulk operations in a store with many runs
    Queries(queries::Options),
    /// Measure the latency from provider to watcher, with many concurrent model streams
    Streams(streams::Options),
    /// Measure the server's CPU time for a model call with 40 tools and a request of 70 KB
    ModelCalls(model_calls::Options),
    /// Compare the cost of each workload at its base size and at ten times that size
    Scaling(scaling::Options),
    /// Count conflicts and store operations per step, with an increasing number of servers on --fdb
    Servers(servers::Options),
    /// Measure one tenant's latency and the server's memory, while another sends input at the limits
    Isolation(isolation::Options),
}

/// What the command line selects for measurement.
pub struct TargetOptions {
    /// A running server. Without one, the benchmark starts its own.
    pub remote: Option<Client>,
    /// A FoundationDB cluster file. Without one, those servers use the embedded store.
    pub cluster_file: Option<PathBuf>,
    /// The `runlog` executable.
    pub executable: PathBuf,
    /// The text that precedes the URL in the line that `runlog serve` prints when it is ready.
    pub ready_prefix: &'static str,
    /// Prints a progress or error line.
    pub log: fn(&str),
}

/// Returns the report, or `None` if a signal interrupted the benchmark. The future is boxed, so that
/// it is compiled in this crate, which is optimized for size.
pub fn run_benchmark(
    options: TargetOptions,
    args: BenchArgs,
) -> LocalBoxFuture<'static, Result<Option<Value>>> {
    Box::pin(measure_target(options, args))
}

async fn measure_target(mut options: TargetOptions, args: BenchArgs) -> Result<Option<Value>> {
    ensure!(!(1..10).contains(&args.long_turns), "--long-turns must be 0, or 10 or more");
    ensure!(
        args.scenario.is_none() || options.remote.is_none(),
        "a scenario starts its own servers: drop --server"
    );
    if let Some(executable) = &args.executable {
        ensure!(options.remote.is_none(), "--executable starts a server: drop --server");
        // The server runs in another directory.
        options.executable = std::fs::canonicalize(executable)
            .with_context(|| format!("--executable {}", executable.display()))?;
    }
    let shutdown = shutdown_signal()?;
    let parent_directory = args.data_dir.clone().unwrap_or_else(std::env::temp_dir);
    let directory = tempfile::Builder::new().prefix("runlog-bench-").tempdir_in(&parent_directory);
    let directory =
        directory.with_context(|| format!("--data-dir {}", parent_directory.display()))?;
    let mut target = BenchTarget::new(options, directory.path())?;
    let timeout = Duration::from_secs(args.timeout.into());
    let result = tokio::select! {
        result = tokio::time::timeout(timeout, build_report(&mut target, &args)) => Some(result),
        () = shutdown => None,
    };
    target.stop_and_clear().await?;
    let Some(result) = result else { return Ok(None) };
    let result = result.with_context(|| format!("not finished after {} s", args.timeout));
    let report = result.flatten().unwrap_or_else(|error| {
        target.log(format_args!("error: {error:#}"));
        json!({"peer": "runlog", "ok": false})
    });
    Ok(Some(report))
}

async fn build_report(target: &mut BenchTarget, args: &BenchArgs) -> Result<Value> {
    let machine = machine::describe_machine();
    let mut report = json!({"peer": "runlog", "ok": true});
    report["settings"] = json!({"store": target.get_store_name()});
    let sections = match &args.scenario {
        None => run_default_phases(target, args).await?,
        Some(Scenario::Waiting(options)) => {
            vec![("waiting", options.run_scenario(target, args).await?)]
        }
        Some(Scenario::Queries(options)) => vec![("queries", options.run_scenario(target).await?)],
        Some(Scenario::Streams(options)) => {
            vec![("streams", options.run_scenario(target, args).await?)]
        }
        Some(Scenario::ModelCalls(options)) => {
            vec![("model_calls", options.run_scenario(target, args).await?)]
        }
        Some(Scenario::Scaling(options)) => vec![("scaling", options.run_scenario(target).await?)],
        Some(Scenario::Isolation(options)) => {
            vec![("isolation", options.run_scenario(target, args).await?)]
        }
        Some(Scenario::Servers(options)) => {
            vec![("servers", options.run_scenario(target, args).await?)]
        }
    };
    report["ok"] =
        sections.iter().all(|(_, section)| section["failed"].as_u64().unwrap_or(0) == 0).into();
    let versions = json!({"runlog": env!("CARGO_PKG_VERSION")});
    for (name, section) in
        sections.into_iter().chain([("machine", machine), ("versions", versions)])
    {
        report[name] = section;
    }
    Ok(report)
}

async fn run_default_phases(
    target: &mut BenchTarget,
    args: &BenchArgs,
) -> Result<Vec<(&'static str, Value)>> {
    let mut results = vec![("steps_per_run", workload::count_steps(args.turns).into())];
    if let Some(cluster) = target.fdb.as_ref().filter(|_| args.latency_runs > 0) {
        results.push(("bare_commit", cluster.measure_commit_latency().await?));
    }
    let client = target.start_server().await?;
    let fdatasync = machine::measure_fdatasync_latency(&target.directory)?;
    let max_turns = args.turns.max(args.long_turns);
    let (workload, worker) = Workload::start(&client, args.concurrency, max_turns).await?;
    let phases = Phases { target, workload, args };

    results.push(("warmup", phases.run_warmup().await));
    if args.latency_runs > 0 {
        results.push(("latency", phases.measure_latency().await));
    }
    results.push(("throughput", phases.measure_throughput().await?));
    if args.long_turns > 0 {
        results.push(("long_run", phases.measure_long_run().await));
    }
    worker.drain(Duration::ZERO).await;
    results.push(("fdatasync", fdatasync));
    Ok(results)
}
