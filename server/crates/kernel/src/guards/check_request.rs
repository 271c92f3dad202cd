//! A check that a guard evaluation waits for. It is stored as JSON, with the evaluation.

use runlog_agent::ModelSettings;
use runlog_config::guards::GuardConfig;
use runlog_proto::guard::GuardCheck;
use serde::{Deserialize, Serialize};

/// A check that a judge or a worker must perform.
#[derive(Serialize, Deserialize)]
pub struct CheckRequest {
    /// The guard's index in the run's definition, unless `added_guard` is set.
    #[serde(rename = "guard")]
    pub guard_index: usize,
    pub check: GuardCheck,
    #[serde(default)]
    #[serde(rename = "added")]
    pub added_guard: Option<Box<AddedGuard>>,
}

/// A guard that is not in the run's definition. A pending check stores it, because the server that
/// applies the result may have a different configuration.
#[derive(Serialize, Deserialize)]
pub struct AddedGuard {
    pub config: GuardConfig,
    pub judge_model: Option<ModelSettings>,
}
