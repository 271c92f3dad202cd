//! The subcommands of `runlog schedules`. The doc comments are the help text.

use std::time::Duration;

use clap::{ArgGroup, Args, Subcommand};
use runlog_sdk::{Json, catalog::Priority};

use super::{
    flags::BudgetArgs,
    parse_label,
    values::{create_priority_parser, parse_duration},
};

#[derive(Subcommand)]
pub enum SchedulesCommand {
    /// List the schedules with their last and next firing (the default)
    List,
    /// Create a schedule, or replace its settings
    Put(Box<PutScheduleArgs>),
    /// Stop a schedule's ticks. Its runs continue
    Pause { name: String },
    /// Continue a schedule at its next tick
    Resume { name: String },
    /// Start a schedule's run now, and print its id
    Trigger { name: String },
    /// Delete a schedule. Its runs continue
    Delete { name: String },
}

#[derive(Args)]
#[command(group = ArgGroup::new("recurrence").required(true))]
pub struct PutScheduleArgs {
    pub name: String,
    /// The name of a stored agent
    pub agent: String,
    /// Short for --input '{"task": TASK}'
    pub task: Option<String>,
    /// Each run's input, an object
    #[arg(long, value_name = "JSON", conflicts_with = "task", value_parser = Json::parse_object)]
    pub input: Option<Json>,
    /// A cron expression, such as '0 2 * * *'
    #[arg(long, value_name = "EXPRESSION", group = "recurrence")]
    pub cron: Option<String>,
    /// The IANA time zone of --cron [default: UTC]
    #[arg(long, value_name = "ZONE", conflicts_with = "every")]
    pub timezone: Option<String>,
    /// An interval, such as 30s or 2h
    #[arg(long, value_name = "DURATION", group = "recurrence", value_parser = parse_duration)]
    pub every: Option<Duration>,
    /// What a tick does while the previous run is open
    #[arg(long, default_value = "skip", value_parser = ["skip", "queue", "allow"])]
    pub overlap: String,
    /// Use this model instead of the agent's
    #[arg(long, value_name = "PROVIDER/MODEL")]
    pub model: Option<String>,
    #[command(flatten)]
    pub budget: BudgetArgs,
    /// The priority of the runs
    #[arg(long, value_parser = create_priority_parser())]
    pub priority: Option<Priority>,
    /// The user that the runs act for
    #[arg(long)]
    pub user: Option<String>,
    /// A label of each run. May be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = parse_label)]
    pub labels: Vec<(String, String)>,
}
