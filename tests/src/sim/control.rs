//! An operator who pauses runs, raises their budgets and retries them.

use anyhow::{Context, Result, ensure};
use runlog_common::error::ErrorReason;
use runlog_proto::v1;

use super::{
    Simulation,
    clients::{ignore_rejection, rpc},
    environment::Millis,
    observer::create_caller,
    scenario::{ClientAction, Job},
};

/// Makes some of the jobs pause. The choice uses their start times, which are random already.
pub fn add_pauses(jobs: &mut [Job]) {
    for job in jobs.iter_mut().filter(|job| job.concurrent_messages.is_empty()) {
        if job.after_ms.is_multiple_of(3) {
            let pause = ClientAction::Pause { duration_ms: job.after_ms % 5_000 };
            job.actions.push((job.after_ms % 2_000, pause));
        }
        let has_limit = |budget: &&mut v1::Budget| {
            budget.max_steps.is_some() || budget.max_tokens.is_some() || budget.max_cost.is_some()
        };
        if let Some(budget) = job.start_request.budget.as_mut().filter(has_limit)
            && job.after_ms.is_multiple_of(2)
            && job.messages.is_empty()
        {
            budget.set_on_exhausted(v1::OnExhausted::Pause);
            job.actions.push((0, ClientAction::RaiseBudget));
        }
    }
}

impl Simulation {
    pub(super) async fn get_run_state(&self, tenant: &str, run_id: &str) -> Result<v1::Run> {
        let response = rpc!(self, tenant, get_run, v1::GetRunRequest { run_id: run_id.into() })?;
        response.run.context("the response has no run")
    }

    pub(super) async fn pause_and_resume(
        &self,
        tenant: &str,
        run_id: String,
        duration_ms: Millis,
    ) -> Result<()> {
        let request = v1::PauseRunRequest { run_id: run_id.clone() };
        ignore_rejection(ErrorReason::RunEnded, rpc!(self, tenant, pause_run, request))?;
        self.environment.sleep_random(duration_ms..duration_ms + 1).await;
        // A pause request that timed out may arrive after a resume.
        loop {
            let run = self.get_run_state(tenant, &run_id).await?;
            if run.outcome.is_some() {
                return Ok(());
            }
            if run.pause_reason == "operator" {
                rpc!(self, tenant, resume_run, v1::ResumeRunRequest { run_id: run_id.clone() })?;
            }
            self.environment.sleep_random(1_000..2_000).await;
        }
    }

    pub(super) async fn raise_budget(&self, tenant: &str, run_id: String) -> Result<()> {
        loop {
            let run = self.get_run_state(tenant, &run_id).await?;
            if run.outcome.is_some() {
                return Ok(());
            }
            if let Some(budget) = run.budget.filter(|_| run.pause_reason == "budget") {
                let budget = Some(v1::Budget {
                    max_steps: budget.max_steps.map(|limit| 2 * limit),
                    max_tokens: budget.max_tokens.map(|limit| 2 * limit),
                    max_cost: budget.max_cost.map(|limit| 2.0 * limit),
                    ..Default::default()
                });
                let request = v1::UpdateBudgetRequest { run_id: run_id.clone(), budget };
                ignore_rejection(
                    ErrorReason::RunEnded,
                    rpc!(self, tenant, update_budget, request),
                )?;
            }
            self.environment.sleep_random(500..2_000).await;
        }
    }

    pub(super) async fn retry_until_done(
        &self,
        tenant: &str,
        mut run_id: String,
        is_bulk: bool,
    ) -> Result<()> {
        loop {
            let request = v1::WaitRunRequest { run_id: run_id.clone(), wait_ms: 1_000 };
            let run =
                rpc!(self, tenant, wait_run, request)?.run.context("the response has no run")?;
            match &*run.status {
                "running" => {}
                "success" if run.failed_items == 0 => return Ok(()),
                _ if !run.retried_by.is_empty() => run_id = run.retried_by,
                _ if is_bulk => self.retry_matching_runs(tenant, run).await?,
                _ => {
                    let request =
                        v1::RetryRunRequest { run_id: run_id.clone(), ..Default::default() };
                    rpc!(self, tenant, retry_run, request)?;
                }
            }
        }
    }

    /// Retries every run that has the agent and the status of `run`.
    async fn retry_matching_runs(&self, tenant: &str, run: v1::Run) -> Result<()> {
        // Under clock skew, an operation may take a run for one of its own retries.
        let operation_id = format!("{}-{}", run.run_id, self.environment.now());
        let request = v1::StartBulkOperationRequest {
            operation_id: operation_id.clone(),
            action: v1::BulkAction::Retry.into(),
            filter: Some(v1::RunFilter {
                agent: run.agent,
                status: run.status,
                ..Default::default()
            }),
            ..Default::default()
        };
        let mut operation = rpc!(self, tenant, start_bulk_operation, request)?.operation;
        while operation.as_ref().is_some_and(|operation| operation.ended_at.is_none()) {
            self.environment.sleep_random(200..1_000).await;
            let request = v1::GetBulkOperationRequest { operation_id: operation_id.clone() };
            operation = rpc!(self, tenant, get_bulk_operation, request)?.operation;
        }
        let failures = operation.unwrap_or_default().failures;
        ensure!(failures.is_empty(), "a bulk retry failed for {failures:?}");
        Ok(())
    }
}
