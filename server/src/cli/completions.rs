//! `runlog completions`.

use std::process::ExitCode;

use anyhow::Result;
use clap::CommandFactory;
use clap_complete::Shell;

use super::{args::Cli, output::Output};

pub fn print_completions(shell: Shell) -> Result<ExitCode> {
    // The generator panics on a write error, such as a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "runlog", &mut script);
    let mut output = Output::new(false);
    output.write_line(String::from_utf8(script)?.trim_end())?;
    output.flush().map(|()| ExitCode::SUCCESS)
}
