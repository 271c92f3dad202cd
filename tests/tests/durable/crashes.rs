//! Inline steps in worker processes that abort at each point in turn.

use std::process::Stdio;

use futures::future::join_all;
use runlog_tests::{process::Process, with_timeout};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use super::fixture::{Fixture, wait_for_value};

const STEP_COUNT: usize = 3;

async fn start_process(fixture: &Fixture, runtime: &str) -> Process {
    let mut command = fixture.environment.build_program_command("durable_worker");
    command.args([&fixture.server.url, runtime]).stdout(Stdio::piped());
    let mut worker = Process::spawn(&mut command);
    let stdout = worker.0.stdout.as_mut().unwrap();
    with_timeout("the worker to start", stdout.read_u8()).await.unwrap();
    worker
}

/// The worker aborts once, at the point that the run's input names.
async fn check_crash(runtime: &str, at_least_once: bool, point: &str, crashed_index: usize) {
    let fixture = Fixture::start().await;
    let mut worker = start_process(&fixture, runtime).await;
    let input = json!({
        "step_count": STEP_COUNT,
        "at_least_once": at_least_once,
        "abort_at": format!("{point}{crashed_index}"),
    });
    let run = fixture.client.start("steps").input(&input).await.unwrap();
    assert!(!worker.wait().await.success());
    let _worker = start_process(&fixture, runtime).await;

    let is_lost = |index| index == crashed_index && point != "before";
    let expected_results = (0..STEP_COUNT).map(|index| match is_lost(index) && !at_least_once {
        true => "OutcomeUnknown",
        false => "done",
    });
    assert_eq!(wait_for_value(&run).await, Value::from_iter(expected_results), "{runtime} {input}");
    let expected_effects = (0..STEP_COUNT).flat_map(|index| {
        vec![vec![format!("step{index}")]; 1 + usize::from(is_lost(index) && at_least_once)]
    });
    assert_eq!(
        fixture.environment.read_effects(),
        Vec::from_iter(expected_effects),
        "{runtime} {input}"
    );
    fixture.verify_store().await;
}

async fn check_every_crash(runtime: &str) {
    check_crash(runtime, false, "before", 0).await;
    for (at_least_once, point) in [(false, "inside"), (false, "after"), (true, "inside")] {
        let checks = (0..STEP_COUNT).map(|index| check_crash(runtime, at_least_once, point, index));
        join_all(checks).await;
    }
}

#[tokio::test]
async fn a_crash_at_any_step_of_a_rust_function_repeats_only_what_may_be_repeated() {
    check_every_crash("native-steps").await;
}

#[tokio::test]
async fn a_crash_at_any_step_of_a_foreign_function_repeats_only_what_may_be_repeated() {
    check_every_crash("foreign-steps").await;
}
