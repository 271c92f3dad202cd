//! The count of a tenant's open runs, and the records from which `ListUsage` and `ListOutcomes`
//! are answered.

use std::sync::Arc;

use runlog_common::kv::{Key, KeyRange, decode_counter};
use runlog_proto::catalog::{Ledger, OutcomeKind};
use serde::{Deserialize, Serialize};

use super::{TransactionBuffer, keys};

pub const DAY_MS: u64 = 86_400_000;

/// A sum that transitions only add to. It has several keys, so that none is hot.
pub struct ShardedCounter {
    pub prefix: Key,
    pub shard_count: u32,
}

impl ShardedCounter {
    pub const MAX_SHARD_COUNT: u32 = 64;

    pub fn from_open_runs(tenant: &str) -> Self {
        let prefix = keys::extend(&keys::usage_prefix(tenant), (u64::MAX, 0));
        Self { prefix, shard_count: Self::MAX_SHARD_COUNT }
    }

    pub fn add_amount(&self, buffer: &mut TransactionBuffer, run_hash: u32, amount: i64) {
        if amount != 0 {
            buffer.add(keys::extend(&self.prefix, run_hash % self.shard_count), amount);
        }
    }

    pub fn read_total(&self, buffer: &mut TransactionBuffer) -> u64 {
        let shards = buffer.scan(&KeyRange::from_prefix(&self.prefix), self.shard_count as usize);
        let shard_values = shards.iter().map(|(_, value)| decode_counter(Some(value)));
        shard_values.fold(0, i64::saturating_add).max(0) as u64
    }
}

/// A run's spend on one model in one day.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UsageItem {
    /// Days count from the Unix epoch.
    pub day: u64,
    /// `provider/model`, or empty for tool results.
    pub model: String,
    pub spend: Ledger,
}

/// How a root run or a turn ended.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OutcomeItem {
    pub day: u64,
    pub kind: OutcomeKind,
    pub duration_ms: u64,
}

/// A value of the usage journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UsageEntry {
    pub tenant: Arc<str>,
    pub user: String,
    pub agent: String,
    pub items: Vec<UsageItem>,
    #[serde(default)]
    pub outcome: Option<OutcomeItem>,
}
