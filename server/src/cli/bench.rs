//! `runlog bench`.

use std::{env, process::ExitCode};

use anyhow::Result;
use runlog_bench::{BenchArgs, TargetOptions, run_benchmark};

use super::{
    INTERRUPTED_EXIT_CODE,
    args::GlobalArgs,
    file_limit::raise_open_file_limit,
    output::{Output, ignore_closed_stdout, print_diagnostic},
    serve,
};

pub async fn run_command(globals: &GlobalArgs, args: BenchArgs) -> Result<ExitCode> {
    raise_open_file_limit();
    let mut remote = None;
    if !globals.server.is_empty() {
        remote = Some(globals.configure_client(globals.connect(&globals.server)?));
    }
    let options = TargetOptions {
        remote,
        cluster_file: globals.fdb.clone(),
        executable: env::current_exe()?,
        ready_prefix: serve::READY_PREFIX,
        log: |line| print_diagnostic(line),
    };
    let Some(report) = run_benchmark(options, args).await? else {
        return Ok(INTERRUPTED_EXIT_CODE.into());
    };
    let mut out = Output::new(true);
    ignore_closed_stdout(out.write_json_line(&report).and_then(|()| out.flush()))?;
    Ok(if report["ok"] == true { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
