//! The phases of the benchmark. Each returns its section of the report.

use std::{
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use serde_json::{Value, json};

use crate::{
    BenchArgs,
    machine::{MemoryUsage, Stopwatch, add_percentiles, round_to_decimals},
    target::BenchTarget,
    workload::{Workload, count_steps},
};

const MAX_LOGGED_FAILURES: u64 = 3;
const MEMORY_SAMPLE_INTERVAL: Duration = Duration::from_secs(2);

pub struct Phases<'a> {
    pub target: &'a BenchTarget,
    pub workload: Workload,
    pub args: &'a BenchArgs,
}

#[derive(Default)]
struct BatchResult {
    /// The duration of each successful run, in seconds.
    durations: Vec<f64>,
    failed_count: u64,
    elapsed_seconds: f64,
}

impl BatchResult {
    fn record_run(&mut self, target: &BenchTarget, result: Result<f64>) {
        match result {
            Ok(duration) => self.durations.push(duration),
            Err(error) => {
                self.failed_count += 1;
                if self.failed_count <= MAX_LOGGED_FAILURES {
                    target.log(format_args!("a run failed: {error:#}"));
                }
            }
        }
    }
}

impl Phases<'_> {
    pub async fn run_warmup(&self) -> Value {
        let BenchArgs { runs, concurrency, seconds, .. } = *self.args;
        let batch = self.run_batch(runs.div_ceil(10), concurrency, f64::from(seconds) / 3.0).await;
        json!({"runs": batch.durations.len(), "failed": batch.failed_count})
    }

    pub async fn measure_latency(&self) -> Value {
        self.target.wait_until_idle().await;
        self.workload.step_timer.start_recording();
        let batch = self.run_batch(self.args.latency_runs, 1, self.args.seconds.into()).await;
        let step_count = batch.durations.len() as f64 * count_steps(self.args.turns) as f64;
        let ms_per_step = batch.durations.iter().sum::<f64>() * 1e3 / step_count;
        let report = json!({
            "runs": batch.durations.len(),
            "failed": batch.failed_count,
            "ms_per_step": round_to_decimals(ms_per_step, 4),
        });
        add_percentiles(report, self.workload.step_timer.finish_recording())
    }

    pub async fn measure_throughput(&self) -> Result<Value> {
        let BenchArgs { runs, concurrency, seconds, turns, .. } = *self.args;
        let initial_bytes = self.target.measure_stored_bytes().await?;
        self.target.wait_until_idle().await;
        let pids = &self.target.list_pids();
        self.workload.step_timer.start_recording();
        let stopwatch = Stopwatch::start(pids.clone());
        let mut batch_future = pin!(self.run_batch(runs, concurrency, seconds.into()));
        let mut peak_memory: Option<MemoryUsage> = None;
        let batch = loop {
            let result = tokio::time::timeout(MEMORY_SAMPLE_INTERVAL, &mut batch_future).await;
            peak_memory = MemoryUsage::from_pids(pids)
                .map(|current| current.max(peak_memory.unwrap_or_default()));
            if let Ok(batch) = result {
                break batch;
            }
        };
        let cpu_seconds = stopwatch.elapsed_cpu_seconds();
        self.target.wait_until_idle().await;
        let sizes = self.target.measure_stored_bytes().await?.zip(initial_bytes);
        let added_bytes = sizes.map(|(current, previous)| current as i64 - previous as i64);
        let runs = batch.durations.len();
        let steps = runs as f64 * count_steps(turns) as f64;
        let report = json!({
            "runs": runs,
            "failed": batch.failed_count,
            "concurrency": concurrency,
            "seconds": round_to_decimals(batch.elapsed_seconds, 2),
            "steps_per_s": round_to_decimals(steps / batch.elapsed_seconds, 1),
            "cpu_ms_per_step": cpu_seconds.map(|cpu_seconds| round_to_decimals(cpu_seconds * 1e3 / steps, 4)),
            "peak_rss_mib": peak_memory.map(|peak_memory| peak_memory.rss_kib / 1024),
            "peak_pss_mib": peak_memory.map(|peak_memory| peak_memory.pss_kib / 1024),
            "disk_bytes_per_run": added_bytes.and_then(|bytes| bytes.checked_div(runs as i64)),
        });
        Ok(add_percentiles(report, self.workload.step_timer.finish_recording()))
    }

    pub async fn measure_long_run(&self) -> Value {
        self.target.wait_until_idle().await;
        let mut batch = BatchResult::default();
        batch.record_run(self.target, self.workload.execute_run(self.args.long_turns, true).await);
        let turns = self.args.long_turns as usize;
        let mut report = json!({"turns": turns, "failed": batch.failed_count});
        let (call_times, window_turns) = (self.workload.call_times.lock(), turns / 10);
        // Another worker of the same server may have taken some of the calls.
        if let Some(&duration) = batch.durations.first().filter(|_| call_times.len() == turns + 1) {
            let ms_per_step = |start_index: usize| {
                let elapsed = call_times[start_index + window_turns] - call_times[start_index];
                round_to_decimals(elapsed.as_secs_f64() * 1e3 / (2 * window_turns) as f64, 4)
            };
            report["seconds"] = round_to_decimals(duration, 2).into();
            report["first_tenth_ms_per_step"] = ms_per_step(0).into();
            report["last_tenth_ms_per_step"] = ms_per_step(turns - window_turns).into();
        }
        report
    }

    /// Keeps `concurrency` runs in flight for the duration of a throughput phase. Returns the step
    /// count and the elapsed seconds, or an error if any run failed.
    pub async fn generate_load(&self, concurrency: u32) -> Result<(f64, f64)> {
        let batch = self.run_batch(self.args.runs, concurrency, self.args.seconds.into()).await;
        ensure!(batch.failed_count == 0, "{} runs failed", batch.failed_count);
        Ok((
            batch.durations.len() as f64 * count_steps(self.args.turns) as f64,
            batch.elapsed_seconds,
        ))
    }

    /// Keeps `concurrency` runs in flight until `runs` have started or `seconds` have elapsed, then
    /// waits for them to finish.
    async fn run_batch(&self, runs: u32, concurrency: u32, seconds: f64) -> BatchResult {
        let (started_at, turns) = (Instant::now(), self.args.turns);
        let run_indices = (0..runs).take_while(|_| started_at.elapsed().as_secs_f64() < seconds);
        let tasks = stream::iter(run_indices).map(|_| {
            let workload = self.workload.clone();
            tokio::spawn(async move { workload.execute_run(turns, false).await })
        });
        let mut results = tasks.buffer_unordered(concurrency as usize);
        let mut batch = BatchResult::default();
        while let Some(result) = results.next().await {
            batch.record_run(self.target, result.map_err(Into::into).flatten());
        }
        BatchResult { elapsed_seconds: started_at.elapsed().as_secs_f64(), ..batch }
    }
}
