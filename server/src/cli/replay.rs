//! `runlog replay`.

use std::{
    fs::File,
    io::{self, BufReader},
    path::Path,
    process::ExitCode,
};

use anyhow::{Context, Result};
use runlog_sdk::Client;

use super::{
    agent_file::read_agent_file,
    args::{GlobalArgs, ReplayArgs},
    output::{Output, print_diagnostic},
};
use crate::replay::{Agents, Recording};

fn read_recording(path: &Path) -> Result<Recording> {
    match path == "-" {
        true => Recording::read(io::stdin().lock()),
        false => Recording::read(BufReader::new(File::open(path)?)),
    }
}

pub async fn replay_recording(
    client: &Client,
    output: &mut Output,
    globals: &GlobalArgs,
    args: ReplayArgs,
) -> Result<ExitCode> {
    let path_context = || args.file.display().to_string();
    let recording = read_recording(&args.file).with_context(path_context)?;
    // Querying a data directory that does not exist would create it.
    let has_store = !globals.server.is_empty()
        || globals.fdb.is_some()
        || globals.get_data_directory().exists();
    let mut agents = Agents::new(has_store.then(|| client.clone()), Vec::new());
    let configured_paths =
        if has_store { Vec::new() } else { globals.load_config()?.agents.clone() };
    for path in configured_paths.iter().chain(&args.agents) {
        agents.add(&read_agent_file(path)?).with_context(|| path.display().to_string())?;
    }
    let mut exit_code = ExitCode::SUCCESS;
    for tree in recording.trees().with_context(path_context)? {
        match tree.replay(&mut agents, args.model.as_deref()).await {
            Ok(report) => {
                exit_code = if report.difference.is_some() { ExitCode::FAILURE } else { exit_code };
                output.write_result(&report, &report.to_string())?;
            }
            Err(error) => {
                print_diagnostic(format_args!("error: {error:#}"));
                exit_code = ExitCode::FAILURE;
            }
        }
    }
    Ok(exit_code)
}
