//! `runlog schedules`.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use runlog_sdk::{
    Client,
    catalog::{Budget, Labels},
    v1,
};
use serde::Serialize;
use serde_json::json;

use super::{
    args::{PutScheduleArgs, SchedulesCommand, collect_labels},
    output::{Output, Row, format_excerpt, to_optional},
    run::print_run_id,
    timestamps::decode_timestamp,
};

const OVERLAP_PREFIX: &str = "OVERLAP_";

#[derive(Serialize)]
struct ScheduleRow {
    name: String,
    agent: String,
    cron: Option<String>,
    timezone: Option<String>,
    every: Option<String>,
    overlap: String,
    labels: Labels,
    configured: bool,
    paused: bool,
    last_fired_at: Option<String>,
    last_run_id: Option<String>,
    next_fire_at: Option<String>,
    queued_ticks: u64,
    skipped_ticks: u64,
    error: Option<String>,
}

impl From<v1::Schedule> for ScheduleRow {
    fn from(schedule: v1::Schedule) -> Self {
        let format_time = |time| decode_timestamp(time).map(|time| format!("{time:.0}"));
        let settings = schedule.settings.unwrap_or_default();
        let interval = humantime::format_duration(Duration::from_millis(settings.every_ms));
        Self {
            name: schedule.name,
            overlap: settings.overlap().as_str_name().replace(OVERLAP_PREFIX, "").to_lowercase(),
            agent: settings.agent,
            cron: to_optional(settings.cron),
            timezone: to_optional(settings.timezone),
            every: (settings.every_ms > 0).then(|| interval.to_string()),
            labels: settings.labels,
            configured: schedule.configured,
            paused: schedule.paused,
            last_fired_at: format_time(schedule.last_fired_at),
            last_run_id: to_optional(schedule.last_run_id),
            next_fire_at: format_time(schedule.next_fire_at),
            queued_ticks: schedule.queued_ticks,
            skipped_ticks: schedule.skipped_ticks,
            error: to_optional(schedule.error),
        }
    }
}

impl Row for ScheduleRow {
    const HEADER: &[&str] = &["SCHEDULE", "AGENT", "WHEN", "LAST", "NEXT", "DETAILS"];

    fn format_cells(&self) -> Vec<String> {
        let recurrence = match &self.cron {
            Some(cron) => format!("{cron} {}", self.timezone.as_deref().unwrap_or("UTC")),
            None => format!("every {}", self.every.as_deref().unwrap_or_default()),
        };
        let next_firing =
            if self.paused { Some("paused".into()) } else { self.next_fire_at.clone() };
        let counts = [(self.queued_ticks, "queued"), (self.skipped_ticks, "skipped")].into_iter();
        let counts =
            counts.filter(|(count, _)| *count > 0).map(|(count, name)| format!("{count} {name}"));
        let details = Vec::from_iter(counts.chain(self.error.as_deref().map(format_excerpt)));
        vec![
            self.name.clone(),
            self.agent.clone(),
            recurrence,
            self.last_fired_at.clone().unwrap_or_default(),
            next_firing.unwrap_or_default(),
            details.join(", "),
        ]
    }
}

fn build_settings(args: &PutScheduleArgs) -> Result<v1::ScheduleSettings> {
    let overlap =
        v1::Overlap::from_str_name(&[OVERLAP_PREFIX, &args.overlap.to_uppercase()].concat());
    let task_input = args.task.as_ref().map(|task| json!({"task": task}).to_string());
    // 0 would mean that there is no interval.
    let every_ms = args.every.map_or(0, |interval| interval.as_millis().max(1));
    Ok(v1::ScheduleSettings {
        cron: args.cron.clone().unwrap_or_default(),
        timezone: args.timezone.clone().unwrap_or_default(),
        every_ms: every_ms.try_into().context("--every")?,
        overlap: overlap.context("--overlap")?.into(),
        agent: args.agent.clone(),
        input: task_input.or(args.input.as_ref().map(ToString::to_string)).unwrap_or_default(),
        model: args.model.clone().unwrap_or_default(),
        budget: Some(Budget::from(&args.budget).into()),
        user: args.user.clone().unwrap_or_default(),
        labels: collect_labels(&args.labels)?,
        priority: args.priority.map(v1::Priority::from).unwrap_or_default().into(),
    })
}

pub async fn run_command(
    client: &Client,
    output: &mut Output,
    command: Option<SchedulesCommand>,
) -> Result<()> {
    let schedule = match command.unwrap_or(SchedulesCommand::List) {
        SchedulesCommand::List => {
            let rows = client.schedules().map(|schedule| Ok(ScheduleRow::from(schedule?)));
            return output.write_rows(rows).await;
        }
        SchedulesCommand::Trigger { name } => {
            let run = client.schedule(name).trigger().await?;
            return print_run_id(output, run.id()).map(drop);
        }
        SchedulesCommand::Delete { name } => return Ok(client.schedule(name).delete().await?),
        SchedulesCommand::Put(args) => {
            client.schedule(&args.name).put(build_settings(&args)?).await?
        }
        SchedulesCommand::Pause { name } => client.schedule(name).pause().await?,
        SchedulesCommand::Resume { name } => client.schedule(name).resume().await?,
    };
    output.write_rows(stream::iter([Ok(ScheduleRow::from(schedule))])).await
}
