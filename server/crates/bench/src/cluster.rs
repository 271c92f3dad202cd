//! A temporary key prefix in FoundationDB, and the cluster's status.

use std::{
    path::{self, Path, PathBuf},
    slice,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use runlog_common::kv::{KeyRange, Store, Write, Writes};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::machine::add_percentiles;

const SCAN_ROWS: usize = 1000;
const COMMIT_SAMPLES: usize = 500;
const WORKER_LATENCY: Duration = Duration::from_micros(300);
/// Storage servers keep five seconds of writes in memory even without a backlog.
const NORMAL_LAG_SECONDS: f64 = 6.0;

#[derive(Clone)]
pub struct Cluster {
    pub file: PathBuf,
    pub prefix: String,
    store: Arc<dyn Store>,
}

impl Cluster {
    pub fn open(file: &Path) -> Result<Self> {
        let prefix = format!("bench-{:08x}", rand::random::<u32>());
        let store = runlog_store::open_fdb(file, &prefix)?;
        Ok(Self { file: path::absolute(file)?, prefix, store })
    }

    /// Returns the total size of the keys and values under the prefix.
    pub async fn measure_stored_bytes(&self) -> Result<u64> {
        let (mut remaining_range, mut byte_count) = (build_full_key_range(), 0);
        loop {
            let rows =
                self.store.begin_transaction().await?.scan(&remaining_range, SCAN_ROWS).await?;
            let Some((last_key, _)) = rows.last() else { return Ok(byte_count) };
            remaining_range = remaining_range.with_start_after(last_key);
            byte_count +=
                rows.iter().map(|(key, value)| (key.len() + value.len()) as u64).sum::<u64>();
        }
    }

    pub async fn clear(&self) -> Result<()> {
        let mut writes = Writes::default();
        writes.clear_range(build_full_key_range());
        Ok(self.store.begin_transaction().await?.commit(writes).await?)
    }

    /// Measures a transaction that reads one key and writes two, like a step: back to back, and
    /// with `WORKER_LATENCY` between transactions. Clears the prefix afterwards.
    pub async fn measure_commit_latency(&self) -> Result<Value> {
        let (record_key, mut report) = (Bytes::from_static(b"head"), json!({}));
        for (name, delay) in [("back_to_back", Duration::ZERO), ("after_a_pause", WORKER_LATENCY)] {
            let mut latencies = Vec::new();
            for n in 0..COMMIT_SAMPLES {
                let mut writes = Writes::default();
                writes.add_write(record_key.clone(), Write::Set(vec![0; 300].into()));
                writes.add_write(format!("log{n}").into(), Write::Set(vec![0; 800].into()));
                // The runtime's timers are too coarse.
                thread::sleep(delay);
                let started_at = Instant::now();
                let transaction = self.store.begin_transaction().await?;
                transaction.get(slice::from_ref(&record_key)).await?;
                transaction.commit(writes).await?;
                latencies.push(started_at.elapsed().as_secs_f64());
            }
            report[name] = add_percentiles(json!({"samples": COMMIT_SAMPLES}), latencies);
        }
        self.clear().await.map(|()| report)
    }

    /// Returns the `cluster` object of `status json`.
    pub async fn fetch_status(&self) -> Result<Value> {
        let mut command = Command::new("fdbcli");
        command.arg("-C").arg(&self.file).args(["--exec", "status json"]).kill_on_drop(true);
        let output = command.output().await.context("cannot run fdbcli")?;
        ensure!(output.status.success(), "fdbcli: {}", String::from_utf8_lossy(&output.stderr));
        let mut status: Value =
            serde_json::from_slice(&output.stdout).context("fdbcli's status")?;
        Ok(status["cluster"].take())
    }

    /// Waits for the storage servers to apply their backlog, which would slow the next measurement.
    pub async fn wait_for_storage_servers(&self) -> Result<()> {
        loop {
            let status = self.fetch_status().await?;
            let lag = status["qos"]["worst_durability_lag_storage_server"]["seconds"].as_f64();
            if lag.is_some_and(|lag| lag < NORMAL_LAG_SECONDS) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }
}

fn build_full_key_range() -> KeyRange {
    KeyRange { begin: Bytes::new(), end: Bytes::from_static(&[0xff]) }
}
