//! The commands that modify an agent, a run or a consumer group.

use std::{collections::VecDeque, path::PathBuf};

use anyhow::{Context, Result};
use runlog_engine::cloud_event::CloudEvent;
use runlog_sdk::{Client, Code, Json};
use serde_json::json;

use super::{
    agent_file::read_agent_file,
    output::{Output, ignore_closed_stdout},
};

pub async fn apply_agents(client: &Client, output: &mut Output, files: &[PathBuf]) -> Result<()> {
    let definitions = files.iter().map(|path| read_agent_file(path)).collect::<Result<Vec<_>>>()?;
    let (mut pending_files, mut deferred_count) =
        (VecDeque::from_iter(files.iter().zip(definitions)), 0);
    while let Some((path, definition)) = pending_files.pop_front() {
        match client.put_agent(&definition).await {
            // The definition may reference an agent that a later file defines.
            Err(error)
                if error.code() == Code::FailedPrecondition
                    && deferred_count < pending_files.len() =>
            {
                pending_files.push_back((path, definition));
                deferred_count += 1;
            }
            agent => {
                let name = agent.with_context(|| path.display().to_string())?.name;
                ignore_closed_stdout(output.write_json_or_text(&json!({"name": name}), &name))?;
                deferred_count = 0;
            }
        }
    }
    Ok(())
}

pub async fn send_signal(
    client: &Client,
    output: &mut Output,
    run: &str,
    event_type: String,
    data: Option<Json>,
) -> Result<()> {
    match client.run(run).signal(event_type, data.unwrap_or_else(Json::empty_object)).await? {
        Some(event) if output.is_json => output.write_json_line(&CloudEvent::from_event(&event)?),
        _ => Ok(()),
    }
}

pub async fn retry_parked(
    client: &Client,
    output: &mut Output,
    group: String,
    run: Option<String>,
) -> Result<()> {
    let retried_count = client.retry_parked(group, run.as_deref()).await?;
    output
        .write_json_or_text(&json!({"retried": retried_count}), &format!("{retried_count} retried"))
}
