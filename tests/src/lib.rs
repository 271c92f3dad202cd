//! Test support: real servers on real stores, and the models, tools and workers to drive them.

pub mod chaos;
pub mod crashing_steps;
pub mod environment;
pub mod fdb;
pub mod foreign;
pub mod mock_model;
pub mod mocks;
pub mod process;
pub mod sim;

use std::{io::Write, time::Duration};

pub use environment::{Server, TestEnvironment};
use futures::{StreamExt, TryStreamExt};
use runlog_sdk::{Run, v1};

/// The timeout of every wait in a test. It allows for a loaded machine, so reaching it means that
/// the test hangs.
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Awaits `future`, and panics with `description` after `TIMEOUT`.
pub async fn with_timeout<T>(description: &str, future: impl IntoFuture<Output = T>) -> T {
    let result = tokio::time::timeout(TIMEOUT, future).await;
    result.unwrap_or_else(|_| panic!("timed out waiting for {description}"))
}

/// Polls `check` until it returns `Some`. Panics with `description` after `TIMEOUT`.
pub async fn wait_until<T>(description: &str, mut check: impl AsyncFnMut() -> Option<T>) -> T {
    let poll = async {
        loop {
            if let Some(value) = check().await {
                return value;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    with_timeout(description, poll).await
}

/// Reports a skipped test, or fails it if `RUNLOG_TEST_FORBID_SKIPS` is set, as it is in CI.
pub fn report_skip(description: &str, reason: &str) {
    let is_forbidden = std::env::var_os("RUNLOG_TEST_FORBID_SKIPS").is_some();
    assert!(!is_forbidden, "{description} cannot be skipped in CI: {reason}");
    print_skip(description, reason);
}

/// Writes to standard error directly, bypassing the test runner's output capture.
pub fn print_skip(description: &str, reason: &str) {
    drop(writeln!(std::io::stderr(), "\n*** SKIPPED: {description}, because {reason} ***\n"));
}

/// Reads the run's current log.
pub async fn read_log(run: &Run) -> Vec<v1::Event> {
    run.history(0).try_collect().await.expect("the log can be read")
}

/// Reads the data of the run's events of type `event_type`.
pub async fn read_event_data(run: &Run, event_type: &str) -> Vec<serde_json::Value> {
    read_log(run).await.iter().filter(|event| event.r#type == event_type).map(parse_data).collect()
}

/// Reads the types of the run's events, without the `aaa.` prefix.
pub async fn read_event_types(run: &Run) -> Vec<String> {
    read_log(run).await.iter().map(|event| event.r#type.trim_start_matches("aaa.").into()).collect()
}

pub fn parse_data(event: &v1::Event) -> serde_json::Value {
    serde_json::from_str(&event.data).expect("an event's data is JSON")
}

/// Waits until the run has `count` events of type `event_type`, and returns their data.
pub async fn wait_for_events(run: &Run, event_type: &str, count: usize) -> Vec<serde_json::Value> {
    wait_until(event_type, async || {
        let payloads = run.read(0, &[event_type]).take(count).map_ok(|event| parse_data(&event));
        payloads.try_collect::<Vec<_>>().await.ok().filter(|payloads| payloads.len() == count)
    })
    .await
}
