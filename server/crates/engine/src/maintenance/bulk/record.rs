//! The stored state of a bulk operation.

use std::sync::Arc;

use runlog_common::{
    Millis,
    error::{Error, Result},
    kv::Key,
};
use runlog_kernel::state::{
    index::ScheduledJob,
    keys, log,
    run_record::{PAUSED, PAUSED_BY_BUDGET, RUNNING, RunRecord},
};
use runlog_proto::{
    catalog::{Budget, OutcomeKind, PauseReason},
    v1,
};
use serde::{Deserialize, Serialize};

use crate::{maintenance::retry::find_retry_obstacle, service::listing::RunFilter};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Action {
    Pause,
    Resume,
    Retry { model: String, budget: Budget },
    Cancel { reason: String },
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct OperationRequest {
    pub action: Action,
    pub filter: RunFilter,
    pub is_dry_run: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Operation {
    pub tenant: Arc<str>,
    pub id: String,
    pub request: OperationRequest,
    /// The actor to record in the runs' logs.
    pub by: Option<String>,
    pub started_at: Millis,
    pub ended_at: Option<Millis>,
    /// Identifies the task that executes it. No other may store progress.
    pub executor_token: u64,
    /// The due time of its scheduled job.
    pub job_due_at: Millis,
    /// The statuses whose listings remain. `page_token` belongs to the last.
    pub remaining_statuses: Vec<String>,
    pub page_token: String,
    pub applied_count: u64,
    pub failed_count: u64,
    pub run_ids: Vec<String>,
    /// Run ids and error messages.
    pub failures: Vec<(String, String)>,
}

impl OperationRequest {
    /// Returns the statuses to list, so that runs that the action cannot change are not read.
    pub fn list_statuses(&self) -> Result<Vec<String>> {
        let status = &*self.filter.status;
        let is_open_status = [RUNNING, PAUSED, PAUSED_BY_BUDGET].contains(&status);
        Ok(match (&self.action, status) {
            (Action::Retry { .. }, "") => {
                let kinds =
                    [OutcomeKind::BudgetExceeded, OutcomeKind::Timeout, OutcomeKind::Failed];
                kinds.map(|kind| kind.to_string()).into()
            }
            (Action::Retry { .. }, _) if !is_open_status => vec![status.into()],
            (Action::Resume, "" | RUNNING | PAUSED) => vec![PAUSED.into()],
            (Action::Resume, PAUSED_BY_BUDGET) => vec![status.into()],
            (Action::Pause | Action::Cancel { .. }, "") => vec![RUNNING.into()],
            (Action::Pause | Action::Cancel { .. }, _) if is_open_status => vec![status.into()],
            _ => {
                let cause = format_args!("this action does not apply to a run that is {status}");
                return Err(Error::invalid("status", cause));
            }
        })
    }

    /// The agent whose new runs the operation pauses or releases, if the filter has nothing else.
    pub fn get_whole_agent(&self) -> Option<&str> {
        let agent_filter = RunFilter { agent: self.filter.agent.clone(), ..RunFilter::default() };
        (self.filter == agent_filter && !self.is_dry_run).then_some(&*self.filter.agent)
    }
}

impl Operation {
    pub fn build_key(tenant: &str, id: &str) -> Key {
        keys::extend(&keys::bulk_operations_prefix(tenant), id)
    }

    pub fn build_job(&self) -> ScheduledJob {
        ScheduledJob::CheckBulkOperation { tenant: self.tenant.clone(), id: self.id.clone() }
    }

    /// Whether the action would change a run that matches the filter.
    pub fn applies_to(&self, record: &RunRecord) -> bool {
        // Children inherit what the other filters select, and their root's action covers them.
        let is_target = record.ancestors.is_empty() || !self.request.filter.agent.is_empty();
        match self.request.action {
            Action::Pause => {
                is_target && !record.is_restored && record.pause != Some(PauseReason::Operator)
            }
            Action::Resume => !record.is_restored,
            Action::Cancel { .. } => is_target,
            Action::Retry { .. } => {
                // A retry that this operation has started may have failed already.
                let is_own_retry =
                    record.retry_of.is_some() && record.started_at >= self.started_at;
                !is_own_retry
                    && record.retried_by.is_none()
                    && find_retry_obstacle(record).is_none()
            }
        }
    }
}

impl From<Operation> for v1::BulkOperation {
    fn from(operation: Operation) -> Self {
        let action = match operation.request.action {
            Action::Pause => v1::BulkAction::Pause,
            Action::Resume => v1::BulkAction::Resume,
            Action::Retry { .. } => v1::BulkAction::Retry,
            Action::Cancel { .. } => v1::BulkAction::Cancel,
        };
        let failures = operation.failures.into_iter();
        Self {
            operation_id: operation.id,
            action: action.into(),
            dry_run: operation.request.is_dry_run,
            started_at: Some(log::convert_to_timestamp(operation.started_at)),
            ended_at: operation.ended_at.map(log::convert_to_timestamp),
            applied_runs: operation.applied_count,
            failed_runs: operation.failed_count,
            run_ids: operation.run_ids,
            failures: failures
                .map(|(run_id, message)| v1::BulkFailure { run_id, message })
                .collect(),
        }
    }
}
