//! The command line. Each `ClientCommand` is an SDK client, even when the server is in the same
//! process.

mod agent_file;
mod args;
mod bench;
mod bulk;
mod chat;
mod completions;
mod control;
mod embed;
mod erase;
mod file_limit;
mod follow;
mod inspect;
mod key;
mod local_server;
mod logs;
mod outcomes;
mod output;
mod pending_input;
mod rate_limits;
mod repair;
mod replay;
mod run;
mod run_control;
mod schedules;
mod schema;
mod serve;
mod spend;
mod stdin;
mod supervised;
mod target;
mod timestamps;
mod tools;
mod transfer;
mod unresolved;
mod usage;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
/// The global allocator of a program that calls [`main`].
pub use mimalloc::MiMalloc as Allocator;
use runlog_engine::telemetry::traces;
use runlog_sdk::{Client, shutdown_signal};

use self::{
    args::{Cli, ClientCommand, Command, GlobalArgs, GroupsCommand},
    output::{Output, StdoutClosed, print_diagnostic},
    target::Target,
};

/// The conventional exit code of a process terminated by SIGINT.
const INTERRUPTED_EXIT_CODE: u8 = 130;
/// The grace period for calls in flight when a command is interrupted.
const INTERRUPT_GRACE: Duration = Duration::from_secs(25);
/// The grace period at normal exit. This process may be executing calls for another command, which
/// must not lose them.
const EXIT_GRACE: Duration = Duration::from_secs(600);

pub fn main() -> ExitCode {
    let cli = Cli::parse_strictly();
    logs::init_logging(match &cli.command {
        Command::Serve(args) => args.log_format,
        _ => logs::LogFormat::Text,
    });

    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if matches!(cli.command, Command::Embed) {
        builder.worker_threads(embed::count_threads());
    }
    let result = builder.enable_all().build().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(supervised::run_until_failure(execute_command(cli)));
        traces::shut_down();
        // Dropping the tasks kills their child processes.
        runtime.shutdown_timeout(Duration::from_secs(2));
        result
    });
    runlog_store::shut_down();
    match result {
        Ok(code) => code,
        Err(error) if error.is::<StdoutClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            print_diagnostic(format_args!("error: {error:#}"));
            ExitCode::FAILURE
        }
    }
}

async fn execute_command(Cli { globals, command }: Cli) -> Result<ExitCode> {
    traces::enable_export();
    let command = match command {
        Command::Serve(args) => return serve::run_server(&globals, args).await,
        Command::Embed => return embed::run_embedded(&globals).await,
        Command::Bench(args) => return bench::run_command(&globals, args).await,
        Command::Key(args) => return key::generate_key(&globals, args),
        Command::Schema { file } => return schema::print_schema(file),
        Command::Completions { shell } => return completions::print_completions(shell),
        Command::Compact => return erase::compact_store(&globals),
        Command::Repair { to } => return repair::repair_store(&globals, &to),
        Command::Client(command) => command,
    };
    let target = Target::open(&globals, &command).await?;
    let client = target.build_client(&globals)?;
    let shutdown = shutdown_signal()?;
    let (result, grace) = tokio::select! {
        result = dispatch_command(command, &client, &globals) => (result, EXIT_GRACE),
        () = shutdown => (Ok(INTERRUPTED_EXIT_CODE.into()), INTERRUPT_GRACE),
    };
    target.close(grace).await?;
    result.map_err(|error| match error.downcast_ref::<runlog_sdk::Error>() {
        Some(cause) if cause.is_transient() && !globals.server.is_empty() => {
            error.context(globals.server.join(", "))
        }
        _ => error,
    })
}

async fn dispatch_command(
    command: ClientCommand,
    client: &Client,
    globals: &GlobalArgs,
) -> Result<ExitCode> {
    use ClientCommand as C;
    let output = &mut Output::new(globals.json);
    match command {
        C::Run(args) => return run::run_agent(client, output, *args).await,
        C::Wait { run } => return run::wait_for_run(client, output, &run).await,
        C::Fork(args) => return run::fork_run(client, output, *args).await,
        C::Import { file, resume, source_stopped } => {
            return transfer::import_runs(client, output, globals, &file, resume, source_stopped)
                .await;
        }
        C::Chat(args) => return chat::run_chat(client, output, args).await,
        C::Erase(args) => return erase::erase_data(client, output, globals, args).await,
        C::Replay(args) => return replay::replay_recording(client, output, globals, args).await,
        C::Verify => return inspect::verify_store(client, output).await,
        C::Apply { files } => control::apply_agents(client, output, &files).await?,
        C::Schedules { command } => schedules::run_command(client, output, command).await?,
        C::Usage(args) => usage::print_usage(client, output, globals, args).await?,
        C::Outcomes(args) => outcomes::print_outcomes(client, output, args).await?,
        C::RateLimits => rate_limits::list_rate_limits(client, output).await?,
        C::Tools => tools::list_tools(client, output).await?,
        C::Runs(filter) => inspect::list_runs(client, output, filter).await?,
        C::Events { run, follow, from } => {
            inspect::print_events(client, output, &run, follow, from).await?
        }
        C::Approvals { run } => pending_input::list_approvals(client, output, run).await?,
        C::Questions { run } => pending_input::list_questions(client, output, run).await?,
        C::Answer { run, call_id, text } => client.run(run).answer(call_id, text).await?,
        C::Unresolved { run } => unresolved::list_unresolved_calls(client, output, run).await?,
        C::Resolve { run, call_id, result, .. } => {
            unresolved::resolve_call(client, run, call_id, result).await?;
        }
        C::Approve { run, call_id, arguments } => {
            pending_input::approve_call(&client.run(run), call_id, arguments).await?;
        }
        C::Deny { run, call_id, reason } => {
            pending_input::deny_call(&client.run(run), call_id, reason.unwrap_or_default()).await?;
        }
        C::Signal { run, event_type, payload } => {
            control::send_signal(client, output, &run, event_type, payload).await?;
        }
        C::Status { run } => run_control::print_status(output, client.run(run).state().await?)?,
        C::Pause(target) => return run_control::pause_runs(client, output, *target).await,
        C::Resume(target) => return run_control::resume_runs(client, output, *target).await,
        C::Retry(args) => return run_control::retry_runs(client, output, *args).await,
        C::Cancel(args) => return run_control::cancel_runs(client, output, *args).await,
        C::Budget(args) => run_control::update_budget(client, output, *args).await?,
        C::Operations => bulk::list_operations(client, output).await?,
        C::Export { runs, whole } if whole || runs.is_empty() => {
            transfer::export_runs(client, output, globals, runs).await?;
        }
        C::Export { runs, .. } => transfer::export_logs(client, output, runs).await?,
        C::Groups { command: None | Some(GroupsCommand::List) } => {
            inspect::list_groups(client, output).await?;
        }
        C::Groups { command: Some(GroupsCommand::Delete { group }) } => {
            client.delete_group(group).await?;
        }
        C::Groups { command: Some(GroupsCommand::Parked { group }) } => {
            inspect::list_parked(client, output, group).await?;
        }
        C::Groups { command: Some(GroupsCommand::Retry { group, run }) } => {
            control::retry_parked(client, output, group, run).await?;
        }
    }
    output.flush()?;
    Ok(ExitCode::SUCCESS)
}
