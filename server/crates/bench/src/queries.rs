//! Measures label searches, usage reports and bulk operations in a store with many runs.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use futures::TryStreamExt;
use runlog_sdk::{Client, v1};
use serde_json::{Value, json};

use crate::{
    machine::{add_percentiles, round_to_decimals},
    mocks::{self, POPULATE_CONCURRENCY, expect_answer, put_agent, run_concurrently},
    target::BenchTarget,
    waiting,
};

const USER_COUNT: usize = 10_000;
const SAMPLE_SIZE: usize = 20;
/// The `batch` label of each group of open runs, and the number of ended runs for each of its runs.
const BATCHES: [(&str, usize); 2] = [("small", 1_000), ("large", 100)];

#[derive(Args)]
pub struct Options {
    /// The number of ended runs
    #[arg(long, default_value_t = 1_000_000, value_parser = value_parser!(u32).range(1..))]
    size: u32,
}

impl Options {
    pub async fn run_scenario(&self, target: &mut BenchTarget) -> Result<Value> {
        let size = self.size as usize;
        let client = &target.restart_with_empty_store(waiting::CONFIG).await?;
        let worker = mocks::start_worker(client).await?;
        populate_store(client, size).await?;
        target.wait_until_idle().await;

        let mut report = json!({"runs": size});
        let search_label = async |sample: usize| {
            let labels = [("order".into(), (sample * size / SAMPLE_SIZE).to_string())].into();
            let runs = client.runs(v1::ListRunsRequest { labels, ..Default::default() });
            let run_count = runs.try_collect::<Vec<_>>().await?.len();
            ensure!(run_count == 1, "a unique label matched {run_count} runs");
            Ok(())
        };
        report["label_search"] = measure_query(search_label).await?;
        for by in [&["agent", "model", "day"][..], &["user"]] {
            let read_usage = async |_| {
                let by = by.iter().map(ToString::to_string).collect();
                let rows = client.usage(v1::ListUsageRequest { by, ..Default::default() });
                let rows: Vec<_> = rows.try_collect().await?;
                let step_count: u64 = rows.iter().map(|row| row.steps).sum();
                ensure!(step_count == size as u64, "usage has {step_count} steps of {size}");
                Ok(())
            };
            report[format!("usage_by_{}", by.join("_"))] = measure_query(read_usage).await?;
        }
        for (batch, ratio) in BATCHES {
            report[format!("cancel_{batch}")] =
                cancel_batch(client, batch, size.div_ceil(ratio)).await?;
        }
        worker.drain(Duration::ZERO).await;
        Ok(report)
    }
}

async fn populate_store(client: &Client, size: usize) -> Result<()> {
    put_agent(client, "ended", "model: actor/echo").await?;
    put_agent(client, "gated", waiting::AGENT).await?;
    let execute_run = async |index: usize| {
        for (batch, _) in BATCHES.iter().filter(|(_, ratio)| index.is_multiple_of(*ratio)) {
            client.start("gated").label("batch", *batch).task("0").await?;
        }
        let (order, user) = (index.to_string(), format!("user{}", index % USER_COUNT));
        let run = client.start("ended").user(user).label("order", &order).task(&order).await?;
        expect_answer(&run, order).await
    };
    run_concurrently(size, POPULATE_CONCURRENCY, execute_run).await
}

async fn measure_query(query: impl AsyncFn(usize) -> Result<()>) -> Result<Value> {
    let mut seconds = Vec::new();
    for sample in 0..SAMPLE_SIZE {
        let started_at = Instant::now();
        query(sample).await?;
        seconds.push(started_at.elapsed().as_secs_f64());
    }
    Ok(add_percentiles(json!({}), seconds))
}

async fn cancel_batch(client: &Client, batch: &str, expected_count: usize) -> Result<Value> {
    let labels = [("batch".into(), batch.into())].into();
    let request = v1::StartBulkOperationRequest {
        action: v1::BulkAction::Cancel.into(),
        filter: Some(v1::RunFilter { labels, ..Default::default() }),
        ..Default::default()
    };
    let state = client.start_bulk_operation(request).await?.wait().await?;
    let run_count = state.applied_runs;
    ensure!(run_count == expected_count as u64, "cancelled {run_count} of {expected_count} runs");
    // The server's times exclude the client's polling interval.
    let [start_seconds, end_seconds] = [state.started_at, state.ended_at]
        .map(|time| time.map_or(0.0, |time| time.seconds as f64 + f64::from(time.nanos) / 1e9));
    Ok(json!({"runs": run_count, "seconds": round_to_decimals(end_seconds - start_seconds, 3)}))
}
