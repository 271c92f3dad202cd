//! The keys of one schedule.

use std::sync::Arc;

use runlog_common::kv::Key;
use serde::{Deserialize, Serialize};

use super::{SCHEDULE, SCHEDULE_CLAIM, SCHEDULE_COUNT, SCHEDULE_INPUT, pack};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScheduleKey {
    pub tenant: Arc<str>,
    pub name: String,
}

impl ScheduleKey {
    /// Prefix, followed by name: the records of the tenant's schedules.
    pub fn records_prefix(tenant: &str) -> Key {
        pack((SCHEDULE, tenant))
    }

    pub fn record_key(&self) -> Key {
        pack((SCHEDULE, &*self.tenant, &self.name))
    }

    /// The blob of the input of its runs.
    pub fn input_key(&self) -> Key {
        pack((SCHEDULE_INPUT, &*self.tenant, &self.name))
    }

    /// Exists while the schedule may start the run `run_id`.
    pub fn claim_key(&self, run_id: &str) -> Key {
        pack((SCHEDULE_CLAIM, &*self.tenant, &self.name, run_id))
    }

    /// The number of the tenant's schedules.
    pub fn count_key(&self) -> Key {
        pack((SCHEDULE_COUNT, &*self.tenant))
    }
}
