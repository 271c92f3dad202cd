//! Measures several servers on one FoundationDB cluster, using the cluster's counters.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::{Args, value_parser};
use futures::future::try_join_all;
use serde_json::{Value, json};

use crate::{
    BenchArgs,
    cluster::Cluster,
    machine::{Stopwatch, round_to_decimals},
    phases::Phases,
    target::BenchTarget,
    workload::Workload,
};

/// The name of each per-step metric, and its path under `cluster.workload` in `status json`.
const COUNTERS: [(&str, &str); 8] = [
    ("conflicts", "/transactions/conflicted/counter"),
    ("transactions", "/transactions/started/counter"),
    ("commits", "/transactions/committed/counter"),
    ("reads", "/operations/reads/counter"),
    ("keys_read", "/keys/read/counter"),
    ("writes", "/operations/writes/counter"),
    ("bytes_read", "/bytes/read/counter"),
    ("bytes_written", "/bytes/written/counter"),
];
/// FoundationDB updates its counters every five seconds.
const COUNTER_LAG: Duration = Duration::from_secs(6);

#[derive(Args)]
pub struct Options {
    /// The maximum number of servers. They share --concurrency, and each has its own worker
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=64))]
    size: u32,
    /// Give only the first server a worker, so that runs started elsewhere must queue for it
    #[arg(long)]
    one_worker: bool,
}

impl Options {
    pub async fn run_scenario(&self, target: &mut BenchTarget, args: &BenchArgs) -> Result<Value> {
        let cluster = target.fdb.clone().context("this scenario needs --fdb")?;
        let (mut workloads, mut workers, mut rows) = (Vec::<Workload>::new(), vec![], vec![]);
        let mut previous_counters = read_counters(&cluster).await?;
        for server_count in 1..=self.size {
            let client = target.start_server().await?;
            if let Some(first_workload) = workloads.first().filter(|_| self.one_worker) {
                workloads.push(first_workload.with_client(&client));
            } else {
                let (workload, worker) =
                    Workload::start(&client, args.concurrency, args.turns).await?;
                workloads.push(workload);
                workers.push(worker);
            }
            let (target, concurrency) = (&*target, args.concurrency.div_ceil(server_count));
            let stopwatch = Stopwatch::start(target.list_server_pids());
            let loads = workloads.iter().cloned().map(|workload| async move {
                Phases { target, workload, args }.generate_load(concurrency).await
            });
            let steps: f64 = try_join_all(loads).await?.iter().map(|(steps, _)| steps).sum();
            let cpu_seconds = stopwatch.elapsed_cpu_seconds();
            let mut row = json!({
                "servers": server_count,
                "steps": steps as u64,
                "steps_per_s": round_to_decimals(steps / stopwatch.elapsed_seconds(), 1),
                "server_cpu_ms_per_step": cpu_seconds.map(|cpu_seconds| round_to_decimals(cpu_seconds * 1e3 / steps, 4)),
            });
            let current_counters = read_counters(&cluster).await?;
            for (index, (name, _)) in COUNTERS.iter().enumerate() {
                row["per_step"][name] = round_to_decimals(
                    (current_counters[index] - previous_counters[index]) / steps,
                    5,
                )
                .into();
            }
            rows.push(row);
            previous_counters = current_counters;
        }
        for worker in workers {
            worker.drain(Duration::ZERO).await;
        }
        Ok(rows.into())
    }
}

/// Returns the values of [`COUNTERS`], after waiting for them to include all completed work.
async fn read_counters(cluster: &Cluster) -> Result<Vec<f64>> {
    tokio::time::sleep(COUNTER_LAG).await;
    let status = cluster.fetch_status().await?;
    let read_counter = |(_, path): &(&str, &str)| {
        let value = status["workload"].pointer(path).and_then(Value::as_f64);
        value.with_context(|| format!("FoundationDB's status lacks {path}"))
    };
    COUNTERS.iter().map(read_counter).collect()
}
