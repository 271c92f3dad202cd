//! `runlog run`, `runlog fork` and `runlog wait`.

use std::process::ExitCode;

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use runlog_proto::session::answer_text;
use runlog_sdk::{
    Client, Code, Run,
    catalog::{Budget, Outcome, OutcomeKind, RunStarted},
    v1,
};
use serde::Serialize;
use serde_json::json;

use super::{
    agent_file::read_definition,
    args::{ForkArgs, RunArgs, collect_labels},
    follow::{ChatSender, FOLLOW_RETRY_TIMEOUT, follow_run},
    output::{Output, format_count, print_diagnostic},
    spend::Spend,
};

pub async fn run_agent(
    client: &Client,
    output: &mut Output,
    mut args: RunArgs,
) -> Result<ExitCode> {
    let definition = read_definition(&args.agent)?;
    let existing_run = match &args.id {
        Some(id) => find_run_state(&client.run(id)).await?,
        None => None,
    };
    let has_settings = args.model.is_some()
        || args.user.is_some()
        || args.priority.is_some()
        || args.meta.is_some()
        || !args.labels.is_empty()
        || Budget::from(&args.budget) != Budget::default();
    // Repeat the start, so that the server compares the settings with those of the existing run.
    if let Some(run) = existing_run.as_ref().filter(|_| has_settings)
        && args.task.is_none()
        && args.input.is_none()
    {
        let event = client.run(&run.run_id).history(0).try_next().await?;
        let run_start: RunStarted = serde_json::from_str(&event.unwrap_or_default().data)
            .with_context(|| format!("the input of run {:?} cannot be read", run.run_id))?;
        args.input = Some(run_start.input);
        args.user.get_or_insert_with(|| run.user.clone());
    }
    let id = match &existing_run {
        Some(run) if args.task.is_none() && args.input.is_none() => run.run_id.clone(),
        _ => {
            let run_start = start_run(client, &args, definition).await;
            run_start.with_context(|| format!("cannot run {}", args.agent))?.id().to_owned()
        }
    };
    if args.detach {
        print_run_id(output, &id)
    } else {
        follow_and_print_outcome(client, output, &id, existing_run, None).await
    }
}

pub async fn fork_run(client: &Client, output: &mut Output, args: ForkArgs) -> Result<ExitCode> {
    let fork = client.run(&args.run).fork(args.at).budget((&args.budget).into());
    let fork = fork.id(unwrap_flag(&args.id)).model(unwrap_flag(&args.model));
    let fork = match read_definition(&unwrap_flag(&args.agent))? {
        Some(definition) => fork.definition(definition).await?,
        None => fork.agent(unwrap_flag(&args.agent)).await?,
    };
    if args.detach {
        print_run_id(output, fork.id())
    } else {
        wait_for_run(client, output, fork.id()).await
    }
}

fn unwrap_flag(flag: &Option<String>) -> String {
    flag.clone().unwrap_or_default()
}

pub fn print_run_id(output: &mut Output, id: &str) -> Result<ExitCode> {
    output.write_json_or_text(&json!({"run_id": id}), id)?;
    output.flush().map(|()| ExitCode::SUCCESS)
}

pub async fn wait_for_run(client: &Client, output: &mut Output, id: &str) -> Result<ExitCode> {
    let state = client.run(id).state().await?;
    follow_and_print_outcome(client, output, id, Some(state), None).await
}

async fn find_run_state(run: &Run) -> Result<Option<v1::Run>> {
    match run.state().await {
        Err(error) if error.code() == Code::NotFound => Ok(None),
        state => Ok(Some(state?)),
    }
}

async fn start_run(client: &Client, args: &RunArgs, definition: Option<String>) -> Result<Run> {
    let builder = client.start(&args.agent).budget((&args.budget).into());
    let builder = builder
        .id(unwrap_flag(&args.id))
        .model(unwrap_flag(&args.model))
        .user(unwrap_flag(&args.user));
    let builder = definition.into_iter().fold(builder, |builder, text| builder.definition(text));
    let labels = collect_labels(&args.labels)?.into_iter();
    let builder = labels.fold(builder, |builder, (key, value)| builder.label(key, value));
    let builder = args.priority.into_iter().fold(builder, |builder, value| builder.priority(value));
    let builder = args.task.iter().fold(builder, |builder, task| builder.task(task));
    let builder = args.input.iter().fold(builder, |builder, input| builder.input(input));
    Ok(args.meta.iter().fold(builder, |builder, meta| builder.meta(meta)).await?)
}

/// Follows the run and prints its outcome. `initial_state` is `None` if this command started the
/// run.
pub async fn follow_and_print_outcome(
    client: &Client,
    output: &mut Output,
    id: &str,
    initial_state: Option<v1::Run>,
    chat_sender: Option<ChatSender>,
) -> Result<ExitCode> {
    let run = match initial_state {
        Some(run) if run.outcome.is_some() => run,
        Some(run) if run.pause_reason == "import" => {
            bail!("run {id:?} is paused: import it again with --resume")
        }
        initial_state => {
            if let Some(run) = initial_state.as_ref().filter(|run| run.paused) {
                print_diagnostic(format_args!("run {id} is paused ({})", run.pause_reason));
            }
            follow_run(
                &client.with_patience(FOLLOW_RETRY_TIMEOUT),
                id,
                initial_state,
                !output.is_json,
                chat_sender,
            )
            .await?
        }
    };
    let outcome = Outcome::try_from(run.outcome.context("the run has no outcome")?)?;
    let is_success = outcome.kind == OutcomeKind::Success;
    if !is_success {
        let reason = outcome.reason.as_ref().map(|reason| format!(": {reason}"));
        print_diagnostic(format_args!(
            "run {id} ended {}{}",
            outcome.kind,
            reason.unwrap_or_default()
        ));
    }
    if run.failed_items > 0 {
        let items = format_count(run.failed_items, "item");
        print_diagnostic(format_args!("{items} failed: `runlog retry {id}` repeats them"));
    }
    if output.is_json || is_success {
        #[derive(Serialize)]
        struct OutcomeRow<'a> {
            run_id: &'a str,
            #[serde(flatten)]
            outcome: &'a Outcome,
            ledger: Spend,
            #[serde(skip_serializing_if = "Option::is_none")]
            failed_items: Option<u64>,
        }
        let (ledger, failed_items) =
            (run.ledger.into(), Some(run.failed_items).filter(|count| *count > 0));
        let outcome_row = OutcomeRow { run_id: id, outcome: &outcome, ledger, failed_items };
        output.write_result(&outcome_row, &answer_text(&outcome.value))?;
    }
    Ok(if is_success { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
