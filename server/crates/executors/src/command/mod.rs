//! Tools that are commands: arguments as JSON on stdin, the result on stdout.

#[cfg(test)]
mod tests;

use std::{
    io, ops::RangeInclusive, path::Path, pin::pin, process::ExitStatus, sync::Arc, time::Duration,
};

use futures::FutureExt;
use runlog_config::ToolConfig;
use runlog_proto::{Json, catalog::error_type, limits::MAX_PAYLOAD_BYTES, v1};
use runlog_sdk::{Failure, TaskContext, Tool, payload_memory::reserve_output};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    process::ChildStdout,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use crate::{
    TOOL_CONCURRENCY, build_command_variables,
    process::{Process, Program, StderrTail},
};

const COMMAND_FAILED: &str = "CommandFailed";
/// `EX_TEMPFAIL`, by which a command reports that it changed nothing.
const NO_EFFECT_STATUS: i32 = 75;
/// The exit code of `timeout` after it has killed its program.
const TIMED_OUT_STATUS: i32 = 124;
/// The exit codes of a shell whose program was killed: 128 plus the signal number.
const KILLED_STATUSES: RangeInclusive<i32> = 129..=192;
/// How long to keep reading after the command has exited, since a background process may still hold
/// its pipes.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// Output over the limit is counted up to this size, so that the failure can report it.
const MAX_COUNTED_BYTES: u64 = 4 * MAX_PAYLOAD_BYTES as u64;

/// Returns `None` for an entry that has only policy and no `command`.
pub fn build_tool(name: &str, config: &ToolConfig, directory: &Path) -> Option<Tool> {
    let program = Program::new(config.command.as_ref()?, &config.env, &config.pass_env, directory)?;
    let program = Arc::new(program);
    // The engine applies the entry's other fields as overrides, as for any declaration.
    let declaration = v1::ToolDeclaration {
        name: name.into(),
        capacity: config.concurrency.unwrap_or(TOOL_CONCURRENCY),
        ..Default::default()
    };
    Some(Tool::raw(declaration, move |arguments: Json, call: TaskContext| {
        let program = program.clone();
        async move { run_command(&program, &arguments, &build_command_variables(&call)).await }
    }))
}

async fn run_command(
    program: &Program,
    arguments: &Json,
    variables: &[(&str, String)],
) -> Result<Json, Failure> {
    let stderr_tail = StderrTail::default();
    match execute_program(program, format!("{arguments}\n"), variables, &stderr_tail).await? {
        (0, output) => parse_output(output),
        (code, _) => {
            let message =
                stderr_tail.format_message(&format!("the command exited with status {code}"));
            Err(match code {
                NO_EFFECT_STATUS => Failure::new(COMMAND_FAILED, message).no_effect(),
                TIMED_OUT_STATUS => Failure::abandoned(message),
                _ if KILLED_STATUSES.contains(&code) => Failure::abandoned(message),
                _ => Failure::new(COMMAND_FAILED, message),
            })
        }
    }
}

/// Runs `program` until it exits, and returns its exit code and standard output.
pub(super) async fn execute_program(
    program: &Program,
    input: String,
    variables: &[(&str, String)],
    stderr_tail: &StderrTail,
) -> Result<(i32, Vec<u8>), Failure> {
    let process = program.spawn(variables);
    let process =
        process.map_err(|error| Failure::new(COMMAND_FAILED, format!("{error:#}")).no_effect())?;
    let mut output = Vec::new();
    let status = communicate_with_process(process, input, &mut output, stderr_tail).await?;
    let signal_failure =
        || Failure::abandoned(stderr_tail.format_message(&format!("the command died of {status}")));
    Ok((status.code().ok_or_else(signal_failure)?, output))
}

/// Writes `input` to the process and collects its output, until it exits.
async fn communicate_with_process(
    process: Process,
    input: String,
    output: &mut Vec<u8>,
    stderr_tail: &StderrTail,
) -> Result<ExitStatus, Failure> {
    let Process { mut child, mut stdin, stdout, stderr, group: _group } = process;
    // A command need not read its input, so a broken pipe is not an error.
    let mut write_future = pin!(async move { stdin.write_all(input.as_bytes()).await }.fuse());
    let exit_token = CancellationToken::new();
    let mut read_future = pin!(
        async {
            tokio::try_join!(
                read_output(stdout, output, &exit_token),
                stderr_tail.capture_stderr(stderr).map(Ok)
            )
        }
        .fuse()
    );
    let mut has_read_all = false;
    let status = loop {
        tokio::select! {
            _ = &mut write_future => {}
            read_result = &mut read_future => has_read_all = read_result.map(|_| true)?,
            status = child.wait() => break status.map_err(build_io_failure)?,
        }
    };
    exit_token.cancel();
    if !has_read_all && let Ok(read_result) = timeout(OUTPUT_DRAIN_TIMEOUT, read_future).await {
        read_result?;
    }
    Ok(status)
}

async fn read_output(
    mut stdout: ChildStdout,
    output: &mut Vec<u8>,
    exit_token: &CancellationToken,
) -> Result<(), Failure> {
    while output.len() <= MAX_PAYLOAD_BYTES {
        let length = stdout.read_buf(output).await.map_err(build_io_failure)?;
        if length == 0 {
            return Ok(());
        }
        // A full pipe blocks the command. After it exits, the remainder must be read within
        // `OUTPUT_DRAIN_TIMEOUT`.
        exit_token.run_until_cancelled(reserve_output(length)).await;
    }
    let buffered_bytes = std::mem::take(output).len() as u64;
    let mut remaining_output = stdout.take(MAX_COUNTED_BYTES - buffered_bytes);
    let size = buffered_bytes
        + tokio::io::copy(&mut remaining_output, &mut tokio::io::sink())
            .await
            .map_err(build_io_failure)?;
    Err(build_size_failure(size))
}

fn parse_output(output: Vec<u8>) -> Result<Json, Failure> {
    let output = output.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&output);
    if let Ok(Ok(value)) = str::from_utf8(output).map(Json::parse) {
        return Ok(value);
    }
    let text = String::from_utf8_lossy(output);
    let value = Json::from(serde_json::Value::from(text.trim_end_matches(['\r', '\n'])));
    match value.as_str().len() {
        size if size > MAX_PAYLOAD_BYTES => Err(build_size_failure(size as u64)),
        _ => Ok(value),
    }
}

fn build_size_failure(size: u64) -> Failure {
    let qualifier = if size == MAX_COUNTED_BYTES { "at least " } else { "" };
    let message =
        format!("the output is {qualifier}{size} bytes, over the limit of {MAX_PAYLOAD_BYTES}");
    Failure::new(error_type::INVALID_RESULT, message)
}

fn build_io_failure(error: io::Error) -> Failure {
    Failure::abandoned(format!("lost track of the command: {error}"))
}
