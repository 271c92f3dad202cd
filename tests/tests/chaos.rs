//! A small chaos run. The `chaos` program runs a large one on FoundationDB.

use clap::Parser;
use runlog_tests::chaos::{self, Options};

#[tokio::test]
async fn killed_and_suspended_processes_lose_no_data_on_the_embedded_store() {
    let arguments =
        "chaos --embedded --runs 80 --rate 15 --timed-kills 1 --lease 1s --time-limit 5m";
    let report = chaos::run_chaos_test(&Options::parse_from(arguments.split(' '))).await.unwrap();
    assert!(report.counts["runs, all ended"] >= 80, "{report}");
    assert!(report.counts["at-most-once effects, none twice"] > 0, "{report}");
    assert!(report.counts["servers killed"] > 0, "{report}");
    assert!(report.counts["inline steps started"] > 0, "{report}");
    let worker_faults = ["workers killed", "workers frozen"];
    assert!(worker_faults.iter().any(|label| report.counts.contains_key(*label)), "{report}");
}
