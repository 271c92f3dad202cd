//! The commands and the global flags. The doc comments are the help text.

mod control;
mod flags;
mod run_filter;
mod schedules;
mod unused;
mod values;

use std::path::PathBuf;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind};
pub use control::{CancelArgs, RetryArgs, TargetArgs, UpdateBudgetArgs};
pub use flags::{
    BusyMode, ChatArgs, EraseArgs, ForkArgs, KeyArgs, OutcomesArgs, ReplayArgs, RunArgs, RunsArgs,
    ServeArgs, UsageArgs,
};
pub use run_filter::{RunFilterArgs, collect_labels, parse_label};
use runlog_bench::BenchArgs;
use runlog_sdk::Json;
pub use schedules::{PutScheduleArgs, SchedulesCommand};

use self::values::parse_arguments;

pub const DEFAULT_PREFIX: &str = "runlog";

/// A durable runtime for LLM agents.
#[derive(Parser)]
#[command(name = "runlog", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    #[command(flatten)]
    pub globals: GlobalArgs,
}

impl Cli {
    /// Like [`Parser::parse`], but also exits if a flag would have no effect.
    pub fn parse_strictly() -> Self {
        let matches = Self::command().get_matches();
        let cli = Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
        if let Some(message) = unused::find_unused_flag(&matches, &cli.globals) {
            Self::command().error(ErrorKind::ArgumentConflict, message).exit();
        }
        cli
    }
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalArgs {
    /// The configuration file [default: ./runlog.yaml, if it exists]
    #[arg(long, global = true, env = "RUNLOG_CONFIG", value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// The directory of the embedded store [default: ./.runlog]
    #[arg(long, global = true, env = "RUNLOG_DATA", value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// Use this FoundationDB cluster instead of a data directory
    #[arg(long, global = true, env = "RUNLOG_FDB", value_name = "CLUSTER_FILE")]
    pub fdb: Option<PathBuf>,
    /// The prefix of the keys in FoundationDB
    #[arg(long, global = true, env = "RUNLOG_FDB_PREFIX", value_name = "NAME")]
    #[arg(default_value = DEFAULT_PREFIX)]
    pub fdb_prefix: String,
    /// Connect to this server, or to any in a comma-separated list, instead of opening a store
    #[arg(long, global = true, env = "RUNLOG_SERVER", value_name = "URL", value_delimiter = ',')]
    pub server: Vec<String>,
    /// A bearer token for the server
    #[arg(long, global = true, env = "RUNLOG_TOKEN", hide_env_values = true)]
    pub token: Option<String>,
    /// Trust this certificate authority, in PEM form, instead of the system's
    #[arg(long, global = true, env = "RUNLOG_CA_CERT", value_name = "FILE")]
    pub ca_cert: Option<PathBuf>,
    /// The tenant to use [default: the token's tenant, or `default`]
    #[arg(long, global = true, env = "RUNLOG_TENANT")]
    pub tenant: Option<String>,
    /// Print one JSON object per line
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the server
    Serve(ServeArgs),
    /// Serve the data directory to the parent process, for an SDK
    #[command(hide = true)]
    Embed,
    #[command(flatten)]
    Client(ClientCommand),
    /// Benchmark a server. Without --server, starts one on an empty store
    Bench(BenchArgs),
    /// Generate an API key for --tenant, and print the entry for runlog.yaml
    Key(KeyArgs),
    /// Rewrite the data directory to remove erased data from its files
    Compact,
    /// Copy the intact data of a damaged data directory to a new one, and report what is missing
    Repair {
        /// The new data directory, which must not exist
        #[arg(long, value_name = "DIR")]
        to: PathBuf,
    },
    /// Print the JSON Schema of a file, for an editor
    Schema { file: SchemaKind },
    /// Print a shell completion script
    Completions { shell: clap_complete::Shell },
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum SchemaKind {
    /// An agent file
    Agent,
    /// runlog.yaml
    Config,
}

#[derive(Subcommand)]
pub enum ClientCommand {
    /// Store agent definitions
    Apply {
        #[arg(required = true, value_name = "FILE")]
        files: Vec<PathBuf>,
    },
    /// Start a run and follow it to its outcome
    Run(Box<RunArgs>),
    /// Follow a run to its outcome
    Wait { run: String },
    /// Start a run from a copy of another run's events, and follow it to its outcome
    Fork(Box<ForkArgs>),
    /// Take one turn in a session, or without TEXT, one for each line of standard input
    Chat(ChatArgs),
    /// List runs, newest first
    Runs(RunsArgs),
    /// Print spend by user, agent, model, tenant or day
    Usage(UsageArgs),
    /// Count the root runs and turns that have ended, by outcome, and print their latency
    Outcomes(OutcomesArgs),
    /// List the rate limits, with their use in the last minute
    RateLimits,
    /// Print a run's log
    Events {
        run: String,
        /// Keep printing until the run ends
        #[arg(long, short)]
        follow: bool,
        /// Start at this sequence number
        #[arg(long, value_name = "SEQ", default_value_t = 0)]
        from: u64,
    },
    /// List the tool calls that wait for approval, oldest first
    Approvals {
        /// Only the calls of this run or session and its descendants
        run: Option<String>,
    },
    /// List the questions that wait for an answer, oldest first
    Questions {
        /// Only the questions of this run or session and its descendants
        run: Option<String>,
    },
    /// Answer a waiting question
    Answer {
        run: String,
        call_id: String,
        #[arg(allow_negative_numbers = true)]
        text: String,
    },
    /// List the tool calls whose outcome is unknown
    Unresolved {
        /// Only the calls of this run and its descendants
        run: Option<String>,
    },
    /// Record the result of a call whose outcome is unknown, and release the calls that it blocks
    #[command(group = clap::ArgGroup::new("finding").required(true))]
    Resolve {
        run: String,
        call_id: String,
        /// The call took effect, with this result
        #[arg(long, value_name = "JSON", value_parser = Json::parse, group = "finding", allow_negative_numbers = true)]
        result: Option<Json>,
        /// The call had no effect
        #[arg(long, group = "finding")]
        no_effect: bool,
    },
    /// Approve a waiting tool call
    Approve {
        run: String,
        call_id: String,
        /// Make the call with these arguments instead of its own
        #[arg(long, value_name = "JSON", value_parser = parse_arguments)]
        arguments: Option<Json>,
    },
    /// Deny a waiting tool call
    Deny {
        run: String,
        call_id: String,
        /// The reason to return to the model
        #[arg(long)]
        reason: Option<String>,
    },
    /// Send a custom event to a run
    Signal {
        run: String,
        #[arg(value_name = "TYPE")]
        event_type: String,
        /// The event's data, an object
        #[arg(value_name = "JSON", value_parser = Json::parse_object)]
        payload: Option<Json>,
    },
    /// Show a run's status, and what it is waiting for
    Status { run: String },
    /// Stop a run and its descendants from starting calls, or every run that matches the filters.
    /// --agent alone also pauses that agent's new runs
    Pause(Box<TargetArgs>),
    /// Continue a paused run, or every one that matches the filters
    Resume(Box<TargetArgs>),
    /// Change the budget of an open run or session, and continue it if it was exhausted
    Budget(Box<UpdateBudgetArgs>),
    /// Repeat what failed or was cut off in a run, as a new run, and follow it to its outcome. With
    /// filters, retry every run that matches
    Retry(Box<RetryArgs>),
    /// Cancel a run and its descendants, or every run that matches the filters
    Cancel(Box<CancelArgs>),
    /// List the bulk operations of the last day, and the paused agents
    Operations,
    /// Erase a run and its descendants, or all data of --user or --tenant
    Erase(EraseArgs),
    /// Print logs as CloudEvents, one per line
    Export {
        /// The runs to export. If omitted, writes a backup of every tenant, or of --tenant
        #[arg(value_name = "RUN")]
        runs: Vec<String>,
        /// Include each RUN's whole tree and the data needed to resume it in another store
        #[arg(long)]
        whole: bool,
    },
    /// Store the runs, agents and memories of an export
    Import {
        /// `-` is standard input
        file: PathBuf,
        /// Resume the file's open runs. Stop the source server first
        #[arg(long)]
        resume: bool,
        /// The source executed nothing after the export, so the import adds no approval
        /// requirements
        #[arg(long, requires = "resume")]
        source_stopped: bool,
    },
    /// Check that the current agents make the same decisions as an exported run. No model or tool
    /// is called
    Replay(ReplayArgs),
    /// Check the store against the logs, and exit 1 on any inconsistency
    Verify,
    /// List tools with their source, policy and availability
    Tools,
    /// List and manage schedules
    Schedules {
        #[command(subcommand)]
        command: Option<SchedulesCommand>,
    },
    /// List and manage consumer groups
    Groups {
        #[command(subcommand)]
        command: Option<GroupsCommand>,
    },
}

impl ClientCommand {
    pub fn starts_runs(&self) -> bool {
        matches!(self, Self::Run(_) | Self::Fork(_) | Self::Retry(_) | Self::Chat(_))
    }

    pub fn is_detached(&self) -> bool {
        matches!(self, Self::Run(args) if args.detach)
            || matches!(self, Self::Fork(args) if args.detach)
            || matches!(self, Self::Retry(args) if args.detach)
    }
}

#[derive(Subcommand)]
pub enum GroupsCommand {
    /// List the groups with their backlogs (the default)
    List,
    /// Delete a group and its backlog
    Delete { group: String },
    /// List the events that a group has stopped retrying
    Parked { group: String },
    /// Deliver parked events again
    Retry {
        group: String,
        /// Only events of this run
        run: Option<String>,
    },
}
