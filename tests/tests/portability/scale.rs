//! Migrates many runs from the embedded store to FoundationDB.
//!
//! `RUNLOG_MOVED_RUNS` sets the number of runs. With `--nocapture`, the test prints the time and
//! memory of each step.

use std::{fs, io::Write, time::Instant};

use runlog_tests::{
    TestEnvironment,
    process::{Process, read_memory_kib},
};
use serde_json::json;

use crate::portability::{parse_json_lines, released::load_format_1};

const DEFAULT_RUN_COUNT: usize = 300;
/// The limit for any number of runs. The embedded store's caches and tables use about half of it.
const MAX_PEAK_MIB: u64 = 400;

/// Runs `runlog ARGS` with standard output in the file `output_name`. Returns its peak memory in
/// MiB on Linux, and otherwise 0.
async fn measure_command(environment: &TestEnvironment, args: &[&str], output_name: &str) -> u64 {
    let (start_time, mut peak_mib) = (Instant::now(), 0);
    let mut process = Process::spawn(
        environment
            .build_command(args)
            .stdout(fs::File::create(environment.resolve_path(output_name)).unwrap()),
    );
    let pid = process.0.id().unwrap();
    while process.0.try_wait().unwrap().is_none() {
        peak_mib = read_memory_kib(pid, "VmHWM").map_or(peak_mib, |kib| kib >> 10);
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    assert!(process.wait().await.success(), "runlog {args:?} failed");
    println!("{output_name}: {:.1?}, at most {peak_mib} MiB", start_time.elapsed());
    peak_mib
}

#[tokio::test]
async fn many_runs_migrate_in_bounded_memory_and_verify() {
    let run_count = std::env::var("RUNLOG_MOVED_RUNS")
        .map_or(DEFAULT_RUN_COUNT, |run_count| run_count.parse().unwrap());
    let Some(fdb_environment) = TestEnvironment::try_for_cluster("the move to FoundationDB") else {
        return;
    };
    let (sample, embedded_environment) = (
        load_format_1().get_stdout(&["export", "answered", "--whole"]).await,
        TestEnvironment::with_embedded_store(),
    );
    let mut writer = std::io::BufWriter::new(
        fs::File::create(embedded_environment.resolve_path("copies.jsonl")).unwrap(),
    );
    for n in 0..run_count {
        writer.write_all(sample.replace("answered", &format!("run-{n}")).as_bytes()).unwrap();
    }
    writer.flush().unwrap();
    let export = embedded_environment.resolve_path("export from embedded");
    let peaks = [
        measure_command(&embedded_environment, &["import", "copies.jsonl"], "import into embedded")
            .await,
        measure_command(&embedded_environment, &["export"], "export from embedded").await,
        measure_command(
            &fdb_environment,
            &["import", export.to_str().unwrap()],
            "import into FoundationDB",
        )
        .await,
        measure_command(&fdb_environment, &["verify", "--json"], "verify").await,
    ];
    println!("{run_count} runs, in a file of {} MiB", fs::metadata(export).unwrap().len() >> 20);
    let events = run_count * crate::portability::parse_run_events(&sample).len();
    let verify_report =
        parse_json_lines(&fs::read_to_string(fdb_environment.resolve_path("verify")).unwrap());
    assert_eq!(verify_report, [json!({"runs": run_count, "events": events, "problems": 0})]);
    assert!(peaks.iter().all(|peak| *peak < MAX_PEAK_MIB), "{peaks:?} MiB");
}
