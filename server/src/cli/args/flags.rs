//! The flags of each command that has several. The doc comments are the help text.

use std::{path::PathBuf, time::Duration};

use clap::Args;
use runlog_config::Scope;
use runlog_sdk::{
    Json, Money,
    catalog::{Budget, OnExhausted},
};

use super::values::{create_priority_parser, create_scope_parser, parse_dollars, parse_duration};
use crate::cli::logs::LogFormat;

#[derive(Args)]
pub struct ServeArgs {
    /// The address to listen on. It must be a loopback address unless the configuration file has
    /// `auth`. Port 0 selects a free port
    #[arg(long, env = "RUNLOG_LISTEN", value_name = "ADDR", default_value = "127.0.0.1:7470")]
    pub listen: String,
    /// Also serve gRPC health and /metrics on this address, without TLS or authentication
    #[arg(long, env = "RUNLOG_MONITOR_LISTEN", value_name = "ADDR")]
    pub monitor_listen: Option<String>,
    /// The format of the log lines on standard error
    #[arg(
        long,
        env = "RUNLOG_LOG_FORMAT",
        value_name = "FORMAT",
        default_value = "text",
        ignore_case = true
    )]
    pub log_format: LogFormat,
    /// How long calls in flight may take to finish after SIGTERM
    #[arg(long, env = "RUNLOG_GRACE", default_value = "25s", value_parser = parse_duration)]
    pub grace: Duration,
}

#[derive(Args)]
pub struct EraseArgs {
    pub run: Option<String>,
    /// Erase this user's runs, sessions and memory
    #[arg(long, conflicts_with = "run")]
    pub user: Option<String>,
    /// Delete the runs entirely, instead of keeping their event envelopes and spend
    #[arg(long)]
    pub delete: bool,
    /// Cancel open runs first
    #[arg(long)]
    pub force: bool,
    /// The reason to record in the log
    #[arg(long)]
    pub reason: Option<String>,
}

#[derive(Args)]
pub struct ReplayArgs {
    /// The output of `runlog export --whole RUN`. `-` is standard input
    pub file: PathBuf,
    /// Use this agent file instead of the stored agent with the same name. May be repeated
    #[arg(long = "agent", value_name = "FILE")]
    pub agents: Vec<PathBuf>,
    /// Use this model instead of the agent's, or of one that the run was started with
    #[arg(long, value_name = "PROVIDER/MODEL")]
    pub model: Option<String>,
}

#[derive(Args)]
pub struct KeyArgs {
    /// The key's name in the configuration file and in the log
    pub name: String,
    /// The key's permissions
    #[arg(long, value_delimiter = ',', default_value = "run,read", value_parser = create_scope_parser())]
    pub scopes: Vec<Scope>,
    /// Restrict the key to this user's runs
    #[arg(long)]
    pub user: Option<String>,
}

#[derive(Args)]
pub struct RunArgs {
    /// The name of a stored agent, or the path of an agent file
    pub agent: String,
    /// Short for --input '{"task": TASK}'
    pub task: Option<String>,
    /// The run's input, an object
    #[arg(long, value_name = "JSON", conflicts_with = "task", value_parser = Json::parse_object)]
    pub input: Option<Json>,
    /// The run's id. If that run exists, it is continued
    #[arg(long, value_name = "RUN")]
    pub id: Option<String>,
    /// Use this model instead of the agent's
    #[arg(long, value_name = "PROVIDER/MODEL")]
    pub model: Option<String>,
    #[command(flatten)]
    pub budget: BudgetArgs,
    /// The user that the run acts for
    #[arg(long)]
    pub user: Option<String>,
    /// Metadata for the run's events and tasks: an object of strings, numbers and booleans
    #[arg(long, value_name = "JSON", value_parser = Json::parse_object)]
    pub meta: Option<Json>,
    /// A label by which `runlog runs` finds the run. May be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = super::parse_label)]
    pub labels: Vec<(String, String)>,
    /// Print the run's id and exit. A server executes the run
    #[arg(long)]
    pub detach: bool,
    /// The order in which waiting calls are served [default: normal]
    #[arg(long, value_parser = create_priority_parser())]
    pub priority: Option<runlog_sdk::catalog::Priority>,
}

#[derive(Args)]
pub struct BudgetArgs {
    /// The maximum number of model replies and tool results
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    /// The maximum number of input and output tokens
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
    /// The maximum cost
    #[arg(long, value_name = "DOLLARS", value_parser = parse_dollars)]
    max_cost: Option<Money>,
    /// End the run after this duration, such as 90s or 2h
    #[arg(long, value_parser = parse_duration)]
    deadline: Option<Duration>,
    /// What the run does when its steps, tokens or cost are exhausted
    #[arg(long, value_name = "ACTION")]
    on_exhausted: Option<ExhaustionMode>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ExhaustionMode {
    /// End the run as `budget_exceeded`
    End,
    /// Pause the run until `runlog budget` raises the limit
    Pause,
}

impl From<&BudgetArgs> for Budget {
    fn from(args: &BudgetArgs) -> Self {
        let &BudgetArgs { max_steps, max_tokens, max_cost, deadline, on_exhausted } = args;
        let on_exhausted = on_exhausted.map(|mode| match mode {
            ExhaustionMode::End => OnExhausted::End,
            ExhaustionMode::Pause => OnExhausted::Pause,
        });
        let deadline_s = deadline.map(|deadline| deadline.as_secs_f64());
        Self { max_steps, max_tokens, max_cost, deadline_s, on_exhausted }
    }
}

#[derive(Args)]
pub struct ForkArgs {
    pub run: String,
    /// The sequence number of the last event to copy, as shown by `runlog events`
    #[arg(long, value_name = "SEQ")]
    pub at: u64,
    /// The fork's id. If that fork exists, it is continued
    #[arg(long, value_name = "RUN")]
    pub id: Option<String>,
    /// Continue with this stored agent or agent file
    #[arg(long)]
    pub agent: Option<String>,
    /// Continue with this model
    #[arg(long, value_name = "PROVIDER/MODEL")]
    pub model: Option<String>,
    #[command(flatten)]
    pub budget: BudgetArgs,
    /// Print the fork's id and exit. A server executes the fork
    #[arg(long)]
    pub detach: bool,
}

#[derive(Args)]
pub struct ChatArgs {
    /// The name of a stored agent, or the path of an agent file
    pub agent: String,
    pub text: Option<String>,
    /// The session's id. An existing session is continued with its stored settings
    #[arg(long, value_name = "ID")]
    pub session: Option<String>,
    /// Use this model instead of the agent's
    #[arg(long, value_name = "PROVIDER/MODEL")]
    pub model: Option<String>,
    /// The maximum total cost of all turns
    #[arg(long, value_name = "DOLLARS", value_parser = parse_dollars)]
    pub max_cost: Option<Money>,
    /// The user that the session acts for
    #[arg(long)]
    pub user: Option<String>,
    /// A label by which `runlog runs` finds the session and its turns. May be repeated
    #[arg(long = "label", value_name = "KEY=VALUE", value_parser = super::parse_label)]
    pub labels: Vec<(String, String)>,
    /// What a message does during an earlier turn [default: the agent's `on_busy`]
    #[arg(long, value_name = "MODE")]
    pub on_busy: Option<BusyMode>,
    /// The order in which waiting calls are served [default: normal]
    #[arg(long, value_parser = create_priority_parser())]
    pub priority: Option<runlog_sdk::catalog::Priority>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum BusyMode {
    /// Refuse the message
    Reject,
    /// Start a turn after the earlier ones
    Enqueue,
    /// Cancel the running turn, and start a turn
    Interrupt,
    /// Join the running turn at its next model call
    Steer,
}

#[derive(Args)]
pub struct RunsArgs {
    #[command(flatten)]
    pub filter: super::RunFilterArgs,
    /// The maximum number of runs to list. 0 lists all
    #[arg(long, value_name = "N", default_value_t = 100)]
    pub limit: usize,
}

#[derive(Args)]
pub struct UsageArgs {
    /// Group by these keys. `tenant` includes every tenant, unless --tenant is given
    #[arg(long, value_name = "KEYS", value_delimiter = ',', value_parser = ["tenant", "user", "day", "agent", "model"])]
    pub by: Vec<String>,
    /// Start with the UTC day of this date or time (2027-01-31), or of this long ago (7d)
    #[arg(long, value_name = "WHEN", value_parser = super::values::parse_utc_timestamp)]
    pub since: Option<jiff::Timestamp>,
    /// End before this date, or with the UTC day of this time
    #[arg(long, value_name = "WHEN", value_parser = super::values::parse_utc_timestamp)]
    pub until: Option<jiff::Timestamp>,
    /// Only the spend of this user
    #[arg(long)]
    pub user: Option<String>,
}

#[derive(Args)]
pub struct OutcomesArgs {
    /// Group by these keys
    #[arg(long, value_name = "KEYS", value_delimiter = ',', value_parser = ["day", "agent"])]
    pub by: Vec<String>,
    /// Start with the UTC day of this date or time (2027-01-31), or of this long ago (7d)
    #[arg(long, value_name = "WHEN", value_parser = super::values::parse_utc_timestamp)]
    pub since: Option<jiff::Timestamp>,
    /// End before this date, or with the UTC day of this time
    #[arg(long, value_name = "WHEN", value_parser = super::values::parse_utc_timestamp)]
    pub until: Option<jiff::Timestamp>,
}
