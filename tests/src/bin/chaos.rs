//! The chaos run. docs/testing.md describes it.

use anyhow::{Result, bail};
use clap::Parser;
use runlog_tests::{
    chaos::{self, Options},
    process::build_programs,
};

const PROGRAMS: [&str; 2] = ["runlog_under_test", "test_worker"];

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    build_programs(&PROGRAMS)?;
    if options.partitions {
        chaos::enter_private_network(&PROGRAMS)?;
    }
    let shutdown = runlog_sdk::shutdown_signal()?;
    tokio::select! {
        report = chaos::run_chaos_test(&options) => println!("{}", report?),
        () = shutdown => bail!("interrupted"),
    }
    Ok(())
}
