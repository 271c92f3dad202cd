//! The commands that pause, resume, retry and cancel runs, and that show a run's status.

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use runlog_sdk::{
    Client,
    catalog::Budget,
    v1::{self, BulkAction, StartBulkOperationRequest},
};
use serde::Serialize;

use super::{
    args::{CancelArgs, RetryArgs, RunFilterArgs, TargetArgs, UpdateBudgetArgs},
    bulk::run_operation,
    inspect::RunRow,
    output::{Output, format_count, print_diagnostic, to_single_line},
    run::{print_run_id, wait_for_run},
};

enum Target {
    Run(String),
    Filter(Box<StartBulkOperationRequest>),
}

fn parse_target(args: TargetArgs, action: BulkAction) -> Result<Target> {
    // An unset shell variable gives an empty value, which the server would read as no filter.
    let RunFilterArgs { status, agent, user, .. } = &args.filter;
    for (flag, value) in [("status", status), ("agent", agent), ("user", user)] {
        ensure!(value.as_deref() != Some(""), "--{flag} must not be empty");
    }
    match (args.run, args.filter.is_empty()) {
        (Some(id), true) => Ok(Target::Run(id)),
        (None, false) => Ok(Target::Filter(Box::new(StartBulkOperationRequest {
            action: action.into(),
            filter: Some(args.filter.to_filter()?),
            dry_run: args.dry_run,
            ..Default::default()
        }))),
        _ => bail!("give either RUN, or filters such as --agent or --status"),
    }
}

pub fn print_status(output: &mut Output, mut run: v1::Run) -> Result<()> {
    #[derive(Serialize)]
    struct WaitRow {
        kind: String,
        name: String,
        count: u32,
    }
    #[derive(Serialize)]
    struct StatusRow {
        #[serde(flatten)]
        run: RunRow,
        budget: Budget,
        waiting_for: Vec<WaitRow>,
    }
    let waits = std::mem::take(&mut run.waiting_for).into_iter();
    let waiting_for =
        Vec::from_iter(waits.map(|v1::Wait { kind, name, count }| WaitRow { kind, name, count }));
    let mut lines = vec![match run.paused {
        true => format!("{}: paused ({})", run.run_id, run.pause_reason),
        false => format!("{}: {}", run.run_id, run.status),
    }];
    for WaitRow { kind, name, count } in &waiting_for {
        let count = if *count > 1 { format!("({count})") } else { String::new() };
        let parts = ["waiting for", kind, &to_single_line(name), &count];
        lines.push(Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(" "));
    }
    if run.failed_items > 0 {
        lines.push(format_count(run.failed_items, "item") + " failed");
    }
    for (label, id) in [("retry of", &run.retry_of), ("retried by", &run.retried_by)] {
        lines.extend((!id.is_empty()).then(|| format!("{label} {id}")));
    }
    let budget = run.budget.unwrap_or_default().try_into()?;
    let row = StatusRow { run: run.into(), budget, waiting_for };
    output.write_json_or_text(&row, &lines.join("\n  "))?;
    output.flush()
}

pub async fn pause_runs(
    client: &Client,
    output: &mut Output,
    args: TargetArgs,
) -> Result<ExitCode> {
    match parse_target(args, BulkAction::Pause)? {
        Target::Run(id) => print_status(output, client.run(id).pause().await?)?,
        Target::Filter(request) => return run_operation(client, output, *request).await,
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn resume_runs(
    client: &Client,
    output: &mut Output,
    args: TargetArgs,
) -> Result<ExitCode> {
    match parse_target(args, BulkAction::Resume)? {
        Target::Run(id) => print_status(output, client.run(id).resume().await?)?,
        Target::Filter(request) => return run_operation(client, output, *request).await,
    }
    Ok(ExitCode::SUCCESS)
}

pub async fn cancel_runs(
    client: &Client,
    output: &mut Output,
    args: CancelArgs,
) -> Result<ExitCode> {
    match parse_target(args.target, BulkAction::Cancel)? {
        Target::Run(id) => cancel_run(client, output, &id, args.reason).await?,
        Target::Filter(mut request) => {
            request.reason = args.reason.unwrap_or_default();
            return run_operation(client, output, *request).await;
        }
    }
    output.flush().map(|()| ExitCode::SUCCESS)
}

async fn cancel_run(
    client: &Client,
    output: &mut Output,
    run: &str,
    reason: Option<String>,
) -> Result<()> {
    let run = client.run(run).cancel(reason.unwrap_or_default()).await?;
    if run.status != "cancelled" {
        print_diagnostic(format_args!("run {} had already ended: {}", run.run_id, run.status));
    }
    if output.is_json { output.write_json_line(&RunRow::from(run)) } else { Ok(()) }
}

pub async fn retry_runs(client: &Client, output: &mut Output, args: RetryArgs) -> Result<ExitCode> {
    let (model, budget) = (args.model.unwrap_or_default(), Budget::from(&args.budget));
    match parse_target(args.target, BulkAction::Retry)? {
        Target::Run(id) => {
            let retry = client.run(id).retry().model(model).budget(budget).await?;
            match args.detach {
                true => print_run_id(output, retry.id()),
                false => wait_for_run(client, output, retry.id()).await,
            }
        }
        Target::Filter(mut request) => {
            (request.model, request.budget) = (model, Some(budget.into()));
            run_operation(client, output, *request).await
        }
    }
}

pub async fn update_budget(
    client: &Client,
    output: &mut Output,
    args: UpdateBudgetArgs,
) -> Result<()> {
    let changes = Budget::from(&args.budget);
    let run = client.run(args.run).update_budget(changes).await?;
    let budget: Budget = run.budget.unwrap_or_default().try_into()?;
    if changes.or(budget) != budget {
        let budget = serde_json::to_string(&budget)?;
        print_diagnostic(format_args!("the tenant's limit applies, so the budget is {budget}"));
    }
    print_status(output, run)
}
