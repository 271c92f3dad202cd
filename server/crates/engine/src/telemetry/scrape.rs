//! Reads the gauges for a metrics scrape from counters and the queue index, without reading runs.

use std::time::Duration;

use runlog_common::{
    error::Result,
    kv::{KeyRange, decode_counter},
};
use runlog_kernel::state::keys;
use tokio::time::timeout;

use crate::{
    Engine,
    telemetry::{Gauges, StoreGauges},
};

/// A scrape must respond during a store outage too.
const READ_TIMEOUT: Duration = Duration::from_secs(3);
const MAX_DEPTH: usize = 10_000;

impl Engine {
    pub async fn read_gauges(&self) -> Gauges {
        let (open_runs, backlogs) = tokio::join!(
            timeout(READ_TIMEOUT, self.count_open_runs()),
            timeout(READ_TIMEOUT, self.measure_backlogs(keys::queues_range(), None, MAX_DEPTH))
        );
        // A timeout while counting backlogs does not mean that the store is down.
        let backlogs = backlogs.ok().and_then(Result::ok).unwrap_or_default();
        let store_gauges = open_runs
            .ok()
            .and_then(Result::ok)
            .map(|open_runs| StoreGauges { open_run_count: open_runs, backlogs });
        Gauges { worker_count: self.workers.count_workers(), store_gauges }
    }

    async fn count_open_runs(&self) -> Result<u64> {
        let mut shards = KeyRange::from_prefix(&keys::open_runs_prefix());
        let shards = self.db.read_page(&mut shards, keys::OPEN_RUNS_SHARD_COUNT as usize).await?;
        Ok(shards.iter().map(|(_, value)| decode_counter(Some(value))).sum::<i64>().max(0) as u64)
    }
}
