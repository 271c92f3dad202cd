//! The read-only commands.

use std::process::ExitCode;

use anyhow::Result;
use futures::{FutureExt, StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use runlog_engine::cloud_event::CloudEvent;
use runlog_sdk::{Client, catalog::Labels, v1};
use serde::Serialize;
use serde_json::json;

use super::{
    args::RunsArgs,
    follow::FOLLOW_RETRY_TIMEOUT,
    output::{
        Output, Row, format_excerpt, ignore_closed_stdout, print_diagnostic, to_optional,
        to_single_line,
    },
    spend::Spend,
    timestamps::{decode_timestamp, format_timestamp},
};

/// The server's maximum page size for `ListRuns`.
const MAX_PAGE_SIZE: usize = 500;

#[derive(Serialize)]
pub struct RunRow {
    run_id: String,
    agent: String,
    status: String,
    started_at: Option<String>,
    ended_at: Option<String>,
    user: Option<String>,
    parent: Option<String>,
    labels: Labels,
    error_type: Option<String>,
    forked_from: Option<String>,
    retried_by: Option<String>,
    ledger: Spend,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    paused: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pause_reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retry_of: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    failed_items: Option<u64>,
}

impl From<v1::Run> for RunRow {
    fn from(run: v1::Run) -> Self {
        Self {
            run_id: run.run_id,
            agent: run.agent,
            status: run.status,
            started_at: format_timestamp(run.started_at),
            ended_at: format_timestamp(run.ended_at),
            user: to_optional(run.user),
            parent: to_optional(run.parent_run_id),
            labels: run.labels,
            error_type: to_optional(run.error_type),
            forked_from: to_optional(run.forked_from),
            retried_by: to_optional(run.retried_by),
            ledger: run.ledger.into(),
            paused: run.paused,
            pause_reason: to_optional(run.pause_reason),
            retry_of: to_optional(run.retry_of),
            failed_items: Some(run.failed_items).filter(|count| *count > 0),
        }
    }
}

impl Row for RunRow {
    const HEADER: &[&str] = &["RUN", "AGENT", "STATUS", "STARTED", "SPENT", "DETAILS"];

    fn format_cells(&self) -> Vec<String> {
        let (started_at, spend) =
            (self.started_at.clone().unwrap_or_default(), self.ledger.to_string());
        let status = if self.paused { "paused" } else { &self.status };
        vec![
            self.run_id.clone(),
            self.agent.clone(),
            status.into(),
            started_at,
            spend,
            self.format_details(),
        ]
    }
}

impl RunRow {
    fn format_details(&self) -> String {
        let fields = [
            ("error", &self.error_type),
            ("forked from", &self.forked_from),
            ("retried by", &self.retried_by),
        ];
        let fields = fields
            .into_iter()
            .filter_map(|(name, value)| Some(format!("{name} {}", value.as_ref()?)));
        let labels = self.labels.iter().map(|(key, value)| format!("{key}={value}"));
        format_excerpt(&Vec::from_iter(fields.chain(labels)).join(", "))
    }
}

pub async fn list_runs(client: &Client, output: &mut Output, args: RunsArgs) -> Result<()> {
    let limit = if args.limit == 0 { usize::MAX } else { args.limit };
    let v1::RunFilter { status, agent, user, since, until, labels, error_type, roots_only } =
        args.filter.to_filter()?;
    let mut runs = client.runs(v1::ListRunsRequest {
        status,
        agent,
        user,
        since,
        until,
        labels,
        error_type,
        roots_only,
        page_size: limit.saturating_add(1).min(MAX_PAGE_SIZE) as u32,
        page_token: String::new(),
    });
    output.write_rows(runs.by_ref().take(limit).map(|run| Ok(RunRow::from(run?)))).await?;
    output.flush()?;
    if args.limit > 0 && runs.try_next().await?.is_some() {
        print_diagnostic(format_args!("these are the newest {limit}: --limit 0 lists all"));
    }
    Ok(())
}

pub async fn print_events(
    client: &Client,
    output: &mut Output,
    id: &str,
    should_follow: bool,
    from_seq: u64,
) -> Result<()> {
    let mut events = if should_follow {
        client.run(id).state().await?;
        client.with_patience(FOLLOW_RETRY_TIMEOUT).run(id).events(from_seq)
    } else {
        client.run(id).history(from_seq)
    };
    loop {
        let next_event = match events.try_next().now_or_never() {
            Some(next_event) => next_event,
            None => {
                output.flush()?;
                events.try_next().await
            }
        };
        let Some(event) = next_event? else { return Ok(()) };
        if output.is_json {
            output.write_json_line(&CloudEvent::from_event(&event)?)?;
        } else {
            let time = decode_timestamp(event.time).unwrap_or(Timestamp::UNIX_EPOCH);
            let (seq, event_type, data) = (event.seq, event.r#type, to_single_line(&event.data));
            output.write_line(&format!("{seq:>4}  {time:.3}  {event_type:<24}  {data}"))?;
        }
    }
}

#[derive(Serialize)]
struct GroupRow {
    name: String,
    types: Vec<String>,
    backlog: u64,
    parked: u64,
}

impl Row for GroupRow {
    const HEADER: &[&str] = &["GROUP", "TYPES", "BACKLOG", "PARKED"];

    fn format_cells(&self) -> Vec<String> {
        let (backlog, parked) = (self.backlog.to_string(), self.parked.to_string());
        vec![self.name.clone(), self.types.join(","), backlog, parked]
    }
}

pub async fn list_groups(client: &Client, output: &mut Output) -> Result<()> {
    let build_row =
        |v1::Group { name, types, backlog, parked }| GroupRow { name, types, backlog, parked };
    output.write_rows(stream::iter(client.groups().await?).map(build_row).map(Ok)).await
}

#[derive(Serialize)]
struct ParkedRow {
    run_id: String,
    seq: u64,
    error: String,
}

impl Row for ParkedRow {
    const HEADER: &[&str] = &["RUN", "SEQ", "ERROR"];

    fn format_cells(&self) -> Vec<String> {
        vec![self.run_id.clone(), self.seq.to_string(), format_excerpt(&self.error)]
    }
}

pub async fn list_parked(client: &Client, output: &mut Output, group: String) -> Result<()> {
    let build_row = |v1::Parked { run_id, seq, error, .. }| ParkedRow { run_id, seq, error };
    output.write_rows(client.parked(group).map_ok(build_row).err_into()).await
}

pub async fn verify_store(client: &Client, output: &mut Output) -> Result<ExitCode> {
    let (mut run_count, mut event_count, mut problem_count) = (0, 0, 0u64);
    let mut reports = client.verify().await?;
    while let Some(report) = reports.try_next().await? {
        (run_count, event_count) = (report.runs, report.events);
        for v1::Problem { tenant, run_id, description } in report.problems {
            problem_count += 1;
            let text = to_single_line(&format!("{tenant}/{run_id}: {description}"));
            let problem = json!({"tenant": tenant, "run_id": run_id, "description": description});
            ignore_closed_stdout(output.write_json_or_text(&problem, &text))?;
        }
    }
    let text = format!("{run_count} runs, {event_count} events, {problem_count} problems");
    let totals = json!({"runs": run_count, "events": event_count, "problems": problem_count});
    output.write_result(&totals, &text)?;
    Ok(if problem_count == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
