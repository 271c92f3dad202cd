//! The records of runs that were restored from a log: imports and forks.

use std::collections::BTreeMap;

use runlog_common::kv::Key;
use serde::{Deserialize, Serialize};

use super::keys::{self, RunKey};

/// An erasure recurses through forks of forks, so this bounds its stack depth.
pub const MAX_GENERATIONS: u32 = 64;

/// Formats `incarnation` as hexadecimal text, because JSON parsers round large numbers.
pub fn format_incarnation(incarnation: u64) -> String {
    format!("{incarnation:016x}")
}

/// The origin of a fork.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ForkOrigin {
    pub original: String,
    /// The original run's incarnation.
    pub incarnation: String,
    pub seq: u64,
    /// The original run's generation plus 1. A run that is not a fork has generation 0.
    pub generation: u32,
}

impl ForkOrigin {
    /// The index key through which the original run's erasure finds `fork`.
    pub fn build_index_key(&self, fork: &RunKey) -> Key {
        keys::extend(&fork.with_id(&*self.original).forks_prefix(&self.incarnation), &*fork.id)
    }
}

/// The work that was in progress at the end of a paused run's log.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PauseState {
    /// The sorted seqs of the requests whose last attempt started and did not end.
    pub interrupted_seqs: Vec<u64>,
    /// Whether an interrupted tool call used an idempotency key that differs from this run's.
    pub has_foreign_idempotency_keys: bool,
    /// By group: the seq of the first event that it has not handled.
    pub deliveries: BTreeMap<String, u64>,
}
