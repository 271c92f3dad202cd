//! Model streams through the built-in HTTP adapter, each with a watcher.
//!
//! Token `n` of a stream is the text of `n`, and is due at a time known to both the provider and
//! the watcher. Provider lag is therefore included in the reported delay.

mod provider;

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use futures::TryStreamExt;
use runlog_sdk::{Client, Previews};
use serde_json::{Value, json};
use tokio::{net::TcpSocket, sync::Barrier, task::JoinSet, time::sleep_until};

use crate::{
    BenchArgs,
    machine::{Stopwatch, add_percentiles, read_rss_mib, round_to_decimals},
    mocks::{expect_answer, put_agent},
    target::BenchTarget,
};

/// The idle time before the first token and after the last. All runs start and end simultaneously,
/// which must not delay any token.
const IDLE_MARGIN: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Options {
    /// The number of concurrent streams. Each lasts --seconds
    #[arg(long, default_value_t = 2_000, value_parser = value_parser!(u32).range(1..=20_000))]
    size: u32,
    /// Tokens per second in each stream
    #[arg(long, default_value_t = 50, value_parser = value_parser!(u32).range(1..=1_000))]
    rate: u32,
}

struct Schedule {
    stream_count: u32,
    token_count: u32,
    interval: Duration,
    /// Synchronizes the provider, every watcher and the stopwatches.
    start_barrier: Barrier,
    start_time: OnceLock<Instant>,
}

impl Schedule {
    /// The streams are offset evenly across one `interval`.
    fn compute_due_time(&self, stream: u32, token: u32) -> Instant {
        let start = *self.start_time.get_or_init(|| Instant::now() + IDLE_MARGIN);
        start + self.interval * token + self.interval * stream / self.stream_count
    }
}

impl Options {
    pub async fn run_scenario(&self, target: &mut BenchTarget, args: &BenchArgs) -> Result<Value> {
        let schedule = Arc::new(Schedule {
            stream_count: self.size,
            token_count: self.rate.saturating_mul(args.seconds),
            interval: Duration::from_secs(1) / self.rate,
            start_barrier: Barrier::new(self.size as usize + 2),
            start_time: OnceLock::new(),
        });
        let socket = TcpSocket::new_v4()?;
        socket.bind(([127, 0, 0, 1], 0).into())?;
        let provider = json!({
            "api": "openai-chat",
            "base_url": format!("http://{}", socket.local_addr()?),
            "concurrency": self.size,
            "max_attempts": 1,
        });
        let listener = socket.listen(self.size)?;
        let config = json!({"providers": {"loopback": provider}});
        let client = target.restart_with_empty_store(&config.to_string()).await?;
        put_agent(&client, "talker", "model: loopback/m, stream: true").await?;

        let watchers = (0..self.size).map(|n| watch_run(client.clone(), schedule.clone(), n));
        let mut watchers = JoinSet::from_iter(watchers);
        let watch_results = async {
            let (mut delays, mut delta_count) = (Vec::new(), 0);
            while let Some(watch_results) = watchers.join_next().await {
                let (stream_delays, stream_delta_count) = watch_results??;
                delays.extend(stream_delays);
                delta_count += stream_delta_count;
            }
            anyhow::Ok((delays, delta_count))
        };
        let sample_resources = async {
            schedule.start_barrier.wait().await;
            sleep_until(schedule.compute_due_time(0, 0).into()).await;
            let server_stopwatch = Stopwatch::start(target.list_server_pids());
            let bench_stopwatch = Stopwatch::start(vec![std::process::id()]);
            sleep_until(schedule.compute_due_time(0, schedule.token_count).into()).await;
            let token_count = f64::from(self.size) * f64::from(schedule.token_count);
            let cpu_seconds = server_stopwatch.elapsed_cpu_seconds();
            Ok(json!({
                "streams": self.size,
                "rate": self.rate,
                "seconds": args.seconds,
                "server_cpu_us_per_token": cpu_seconds.map(|cpu_seconds| round_to_decimals(cpu_seconds * 1e6 / token_count, 1)),
                "server_cpu_percent": server_stopwatch.compute_cpu_percent(),
                "bench_cpu_percent": bench_stopwatch.compute_cpu_percent(),
                "server_rss_mib": read_rss_mib(&target.list_server_pids()),
            }))
        };
        let provider = provider::serve_streams(listener, schedule.clone());
        let ((delays, delta_count), mut report, ()) =
            tokio::try_join!(watch_results, sample_resources, provider)?;
        report["tokens"] = delays.len().into();
        report["tokens_per_delta"] =
            round_to_decimals(delays.len() as f64 / delta_count as f64, 2).into();
        Ok(add_percentiles(report, delays))
    }
}

/// Starts a run and watches it. Returns each token's delay in seconds, and the number of
/// fragments in which the tokens arrived.
async fn watch_run(
    client: Client,
    schedule: Arc<Schedule>,
    stream: u32,
) -> Result<(Vec<f64>, u64)> {
    let run = client.start("talker").task(stream.to_string()).await?;
    let mut updates = run.watch(0);
    updates.try_next().await?;
    // A run that fails before its request would block the barrier forever.
    tokio::select! {
        _ = schedule.start_barrier.wait() => {}
        outcome = run.result() => anyhow::bail!("run {} ended with {:?}", run.id(), outcome?),
    }
    let (mut text, mut delays, mut delta_count) = (String::new(), Vec::new(), 0);
    let mut previews = Previews::default();
    while let Some(update) = updates.try_next().await? {
        let Some(change) = previews.apply_update(&update) else { continue };
        let now = Instant::now();
        for token in change.added.split_ascii_whitespace() {
            let expected_token = delays.len() as u32;
            ensure!(
                token.parse() == Ok(expected_token),
                "run {} returned token {token}, expected {expected_token}",
                run.id()
            );
            delays.push((now - schedule.compute_due_time(stream, expected_token)).as_secs_f64());
        }
        text += &change.added;
        delta_count += 1;
    }
    expect_answer(&run, text).await?;
    ensure!(delays.len() == schedule.token_count as usize, "run {} lost tokens", run.id());
    Ok((delays, delta_count))
}
