//! Follows and lists bulk operations.

use std::{
    cmp::Reverse,
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{TryStreamExt, stream};
use runlog_sdk::{
    Client,
    v1::{self, BulkAction},
};
use serde::Serialize;

use super::{
    follow::FOLLOW_RETRY_TIMEOUT,
    output::{Output, Row, format_count, print_diagnostic, to_single_line},
    timestamps::format_timestamp,
};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Serialize)]
struct OperationRow {
    operation_id: String,
    action: &'static str,
    dry_run: bool,
    started_at: Option<String>,
    ended_at: Option<String>,
    applied_runs: u64,
    failed_runs: u64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    run_ids: Vec<String>,
}

/// Returns the verb of `action`, and its past participle.
fn get_verb_forms(action: BulkAction) -> (&'static str, &'static str) {
    match action {
        BulkAction::Pause => ("pause", "paused"),
        BulkAction::Resume => ("resume", "resumed"),
        BulkAction::Retry => ("retry", "retried"),
        BulkAction::Cancel => ("cancel", "cancelled"),
        BulkAction::Unspecified => ("unknown", "changed"),
    }
}

impl From<v1::BulkOperation> for OperationRow {
    fn from(operation: v1::BulkOperation) -> Self {
        Self {
            action: get_verb_forms(operation.action()).0,
            operation_id: operation.operation_id,
            dry_run: operation.dry_run,
            started_at: format_timestamp(operation.started_at),
            ended_at: format_timestamp(operation.ended_at),
            applied_runs: operation.applied_runs,
            failed_runs: operation.failed_runs,
            run_ids: operation.run_ids,
        }
    }
}

impl Row for OperationRow {
    const HEADER: &[&str] = &["OPERATION", "ACTION", "STARTED", "ENDED", "APPLIED", "FAILED"];

    fn format_cells(&self) -> Vec<String> {
        vec![
            self.operation_id.clone(),
            [self.action, if self.dry_run { " (dry run)" } else { "" }].concat(),
            self.started_at.clone().unwrap_or_default(),
            self.ended_at.clone().unwrap_or_default(),
            self.applied_runs.to_string(),
            self.failed_runs.to_string(),
        ]
    }
}

fn format_progress(operation: &v1::BulkOperation) -> String {
    let runs = format_count(operation.applied_runs, "run");
    let participle = get_verb_forms(operation.action()).1;
    match operation.failed_runs {
        _ if operation.dry_run => format!("{runs} would be {participle}"),
        0 => format!("{runs} {participle}"),
        failed_count => format!("{runs} {participle}, {failed_count} failed"),
    }
}

/// Starts an operation and follows it to its end. It continues if this process exits.
pub async fn run_operation(
    client: &Client,
    output: &mut Output,
    request: v1::StartBulkOperationRequest,
) -> Result<ExitCode> {
    let id = client.start_bulk_operation(request).await?.id().to_owned();
    let mut states = client.with_patience(FOLLOW_RETRY_TIMEOUT).bulk_operation(&id).watch();
    let (mut operation, mut printed_at) = (v1::BulkOperation::default(), Instant::now());
    while let Some(state) = states.try_next().await? {
        operation = state;
        if operation.ended_at.is_none() && printed_at.elapsed() >= PROGRESS_INTERVAL {
            printed_at = Instant::now();
            print_diagnostic(format_args!(
                "operation {id}: {} so far",
                format_progress(&operation)
            ));
        }
    }
    for v1::BulkFailure { run_id, message } in &operation.failures {
        print_diagnostic(to_single_line(&format!("{run_id}: {message}")));
    }
    let listed_ids = operation.run_ids.iter().filter(|_| operation.dry_run).cloned();
    let text = Vec::from_iter(listed_ids.chain([format_progress(&operation)])).join("\n");
    let exit_code = if operation.failed_runs == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    output.write_result(&OperationRow::from(operation), &text).map(|()| exit_code)
}

pub async fn list_operations(client: &Client, output: &mut Output) -> Result<()> {
    for agent in client.paused_agents().await? {
        print_diagnostic(format_args!("the agent {agent:?} is paused: its new runs start paused"));
    }
    // The server lists them by id.
    let mut operations: Vec<_> = client.bulk_operations().try_collect().await?;
    operations.sort_by_key(|operation| {
        Reverse(operation.started_at.map(|time| (time.seconds, time.nanos)))
    });
    let rows = operations.into_iter().map(|operation| Ok(OperationRow::from(operation)));
    output.write_rows(stream::iter(rows)).await
}
