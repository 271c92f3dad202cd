//! Runs seeds of the simulation.

use std::{collections::BTreeMap, ops::Range, process::ExitCode, time::Instant};

use clap::Parser;
use runlog_tests::sim::run_seed;

/// Simulates a cluster under injected faults, and checks its guarantees.
#[derive(Parser)]
struct Args {
    /// One seed, or A..B for those from A up to but not including B
    #[arg(long, value_parser = parse_seed_range)]
    seeds: Range<u64>,
    /// Print a trace of every simulated event
    #[arg(long)]
    trace: bool,
    /// Stop after this many seeds have failed
    #[arg(long, default_value_t = 1)]
    max_failures: usize,
}

fn parse_seed_range(text: &str) -> anyhow::Result<Range<u64>> {
    let seeds = match text.split_once("..") {
        Some((first, end)) => first.parse()?..end.parse()?,
        None => text.parse().map(|seed: u64| seed..seed.saturating_add(1))?,
    };
    anyhow::ensure!(!seeds.is_empty(), "the range has no seeds");
    Ok(seeds)
}

fn main() -> ExitCode {
    let (args, started_at) = (Args::parse(), Instant::now());
    let (mut passed_count, mut failed_count) = (0, 0);
    let mut event_counts: BTreeMap<String, u64> = BTreeMap::new();
    for seed in args.seeds {
        let report = run_seed(seed, args.trace);
        report.trace.iter().for_each(|line| println!("{line}"));
        let Ok(records) = report.result else {
            println!("{report}");
            failed_count += 1;
            if failed_count >= args.max_failures {
                break;
            }
            continue;
        };
        passed_count += 1;
        for event in records.into_values().flat_map(|record| record.log) {
            *event_counts.entry(event.r#type).or_default() += 1;
        }
    }
    event_counts.iter().for_each(|(event_type, count)| println!("{count:>9} {event_type}"));
    println!(
        "{passed_count} seeds passed and {failed_count} failed, in {:.1?}",
        started_at.elapsed()
    );
    if failed_count == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
