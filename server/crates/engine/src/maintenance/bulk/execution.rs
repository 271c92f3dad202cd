//! Executes a bulk operation, a page of runs at a time.
//!
//! Its executor keeps postponing the operation's scheduled job. If the job becomes due, any server
//! takes the operation over. Every action is idempotent, so a page may be executed twice.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use runlog_common::{
    Millis,
    error::{Error, ErrorReason, Result},
    kv::Key,
    names,
};
use runlog_kernel::{
    Command, ControlAction, Reply,
    state::{
        TransactionBuffer,
        keys::{self, RunKey},
        run_record::RunRecord,
        usage::DAY_MS,
    },
};
use runlog_proto::v1;
use tokio::time::sleep;

use super::record::{Action, Operation};
use crate::{Engine, run_until_cancelled, service::listing::RunFilter};

const PAGE_SIZE: u32 = 100;
/// A retry holds its tree's logs in memory, so fewer run at once.
const RETRY_CONCURRENCY: usize = 8;
const TAKEOVER_DELAY_MS: Millis = 5_000;
const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(1_500);
const TRANSIENT_ERROR_DELAY: Duration = Duration::from_secs(1);
const RETENTION_MS: Millis = DAY_MS;
const MAX_LISTED_RUNS: usize = 100;
const MAX_LISTED_FAILURES: usize = 20;
const MAX_FAILURE_BYTES: usize = 1 << 10;

fn is_transient(error: &Error) -> bool {
    matches!(error, Error::Unavailable(_) | Error::Overloaded | Error::LimitExceeded { .. })
}

impl Engine {
    /// Writes `operation`, and replaces its job at `old_due_at` with the next one.
    pub(super) fn store_operation(
        &self,
        buffer: &mut TransactionBuffer,
        mut operation: Operation,
        old_due_at: Option<Millis>,
    ) -> Operation {
        let job = operation.build_job();
        old_due_at.into_iter().for_each(|due_at| buffer.clear(keys::timer_index_key(due_at, &job)));
        let delay_ms = if operation.ended_at.is_some() { RETENTION_MS } else { TAKEOVER_DELAY_MS };
        operation.job_due_at = self.now() + delay_ms;
        self.schedule_job(buffer, operation.job_due_at, &job);
        buffer.write(Operation::build_key(&operation.tenant, &operation.id), &operation);
        operation
    }

    /// Executes the scheduled job at `job_key`.
    pub(crate) async fn check_bulk_operation(
        self: &Arc<Self>,
        tenant: &str,
        id: &str,
        job_key: &Key,
    ) -> Result<()> {
        let (key, executor_token) = (Operation::build_key(tenant, id), self.generate_random_u64());
        let transaction = self.db.run_transaction(|buffer| {
            let operation = buffer.read::<Operation>(&key)?;
            if buffer.get(job_key).is_none() {
                // This transaction may have committed already, with an unknown result.
                return Ok(operation.filter(|operation| operation.executor_token == executor_token));
            }
            buffer.clear(job_key.clone());
            let Some(operation) = operation.filter(|operation| operation.ended_at.is_none()) else {
                buffer.clear(key.clone());
                return Ok(None);
            };
            Ok(Some(self.store_operation(buffer, Operation { executor_token, ..operation }, None)))
        });
        transaction.await?.into_iter().for_each(|operation| self.spawn_operation(operation));
        Ok(())
    }

    pub(super) fn spawn_operation(self: &Arc<Self>, operation: Operation) {
        self.scheduler.schedule_poll(operation.job_due_at);
        let engine = self.clone();
        self.spawn(async move {
            let execution = async {
                tokio::select! {
                    biased;
                    () = engine.send_heartbeats(&operation) => {}
                    () = engine.execute_operation(operation.clone()) => {}
                }
            };
            run_until_cancelled(&engine.drain_token, execution).await;
        });
    }

    /// Stores `operation`, or only postpones its job. Returns false if another task has taken it over.
    async fn save_operation(&self, operation: &Operation, has_progress: bool) -> Result<bool> {
        let key = Operation::build_key(&operation.tenant, &operation.id);
        let transaction = self.db.run_transaction(|buffer| {
            let stored = buffer.read::<Operation>(&key)?;
            Ok(stored.filter(|stored| stored.executor_token == operation.executor_token).map(
                |stored| {
                    let old_due_at = Some(stored.job_due_at);
                    let operation = if has_progress { operation.clone() } else { stored };
                    self.store_operation(buffer, operation, old_due_at).job_due_at
                },
            ))
        });
        Ok(transaction.await?.inspect(|due_at| self.scheduler.schedule_poll(*due_at)).is_some())
    }

    async fn send_heartbeats(&self, operation: &Operation) {
        loop {
            sleep(HEARTBEAT_INTERVAL).await;
            if let Ok(false) = self.save_operation(operation, false).await {
                return;
            }
        }
    }

    /// If its progress cannot be stored, it stops, and the scheduled job continues the operation.
    async fn execute_operation(self: &Arc<Self>, mut operation: Operation) {
        while operation.ended_at.is_none() {
            let page_result = self.execute_page(&mut operation).await;
            if operation.remaining_statuses.is_empty() {
                operation.ended_at = Some(self.now());
            }
            if !matches!(self.save_operation(&operation, true).await, Ok(true)) {
                return;
            }
            if let Err(error) = page_result {
                tracing::warn!(operation = operation.id, %error, "a bulk operation is delayed");
                sleep(TRANSIENT_ERROR_DELAY).await;
            }
        }
    }

    /// After an error, the same page is next. The runs that have been changed no longer match.
    async fn execute_page(self: &Arc<Self>, operation: &mut Operation) -> Result<()> {
        let Some(status) = operation.remaining_statuses.last().cloned() else { return Ok(()) };
        let (results, next_page_token) = self.apply_to_page(operation, status).await?;
        let (mut failures, mut transient_error) = (Vec::new(), None);
        for (run, result) in results {
            match result {
                Ok(true) => {
                    operation.applied_count += 1;
                    let has_capacity = operation.run_ids.len() < MAX_LISTED_RUNS;
                    operation.run_ids.extend(has_capacity.then(|| run.id.to_string()));
                }
                Ok(false) | Err(Error::Rejected(ErrorReason::RunEnded, _)) => {}
                Err(error) if is_transient(&error) => transient_error = Some(error),
                Err(error) => failures.push((
                    run.id.to_string(),
                    names::truncate_text(&error.to_string(), MAX_FAILURE_BYTES),
                )),
            }
        }
        transient_error.map_or(Ok(()), Err)?;
        operation.failed_count += failures.len() as u64;
        operation.failures.extend(failures);
        operation.failures.truncate(MAX_LISTED_FAILURES);
        if next_page_token.is_empty() {
            operation.remaining_statuses.pop();
        }
        operation.page_token = next_page_token;
        Ok(())
    }

    /// Returns the result for each run of the operation's next page, and the token of the page after.
    async fn apply_to_page(
        self: &Arc<Self>,
        operation: &Operation,
        status: String,
    ) -> Result<(Vec<(RunKey, Result<bool>)>, String)> {
        let filter = RunFilter { status, ..operation.request.filter.clone() };
        let page = self.list_matching_runs(
            &operation.tenant,
            &filter,
            (PAGE_SIZE, &operation.page_token),
            |key, record| operation.applies_to(record).then(|| key.clone()),
        );
        let (runs, next_page_token) = page.await?;
        let is_retry = matches!(operation.request.action, Action::Retry { .. });
        let results = stream::iter(runs).map(|run| self.apply_and_identify(operation, run));
        let concurrency = if is_retry { RETRY_CONCURRENCY } else { PAGE_SIZE as usize };
        Ok((results.buffered(concurrency).collect().await, next_page_token))
    }

    async fn apply_and_identify(
        self: &Arc<Self>,
        operation: &Operation,
        run: RunKey,
    ) -> (RunKey, Result<bool>) {
        (run.clone(), self.apply_action(operation, run).await)
    }

    /// Returns whether the run has been changed.
    async fn apply_action(self: &Arc<Self>, operation: &Operation, run: RunKey) -> Result<bool> {
        let action = match &operation.request.action {
            _ if operation.request.is_dry_run => return Ok(true),
            Action::Pause => ControlAction::Pause,
            Action::Resume => ControlAction::Resume,
            Action::Cancel { reason } => {
                let command = Command::Cancel { run, reason: reason.clone() };
                return self.execute_command(command).await.map(|_| true);
            }
            Action::Retry { model, budget } => {
                let record =
                    self.db.run_transaction(|buffer| RunRecord::load(buffer, &run)).await?;
                let (model, budget) = (model.clone(), Some((*budget).into()));
                let settings = v1::ForkRunRequest { model, budget, ..Default::default() };
                return Ok(self.start_retry(&run, &record, &settings).await?.1);
            }
        };
        let command = Command::Control { run, action, by: operation.by.clone() };
        Ok(matches!(self.execute_command(command).await?, Reply::Updated))
    }
}
