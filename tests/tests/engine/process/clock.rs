//! A jump of one server's wall clock fails no healthy attempt.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use runlog::node::{ExecutionScope, Node};
use runlog_engine::Environment;
use runlog_sdk::Worker;
use runlog_tests::{mock_model, wait_for_events};
use serde_json::json;

use super::Fixture;
use crate::engine::sleep_ms;

const CONFIG: &str = "
tools:
  slow:
    command: [sh, -c, 'until [ -e go ]; do sleep 0.1; done; echo finished']
    lease_ttl_s: 8
    timeout_s: 45
";

/// Advances a server's clock by a minute during five calls, which another server executes if
/// `has_other_server`.
async fn assert_calls_survive_clock_step(has_other_server: bool) {
    let (fixture, offset_ms) = (Fixture::new(CONFIG), Arc::new(AtomicU64::new(0)));
    let (Environment { clock, rng, thread_count }, shared_offset_ms) =
        (Environment::default(), offset_ms.clone());
    let environment = Environment {
        clock: Box::new(move || clock() + shared_offset_ms.load(SeqCst)),
        rng,
        thread_count,
    };
    let (store, config) = (fixture.store.clone(), fixture.config.clone());
    let mut nodes = vec![
        Node::start_with_environment(environment, store, config, ExecutionScope::All)
            .await
            .unwrap(),
    ];
    if has_other_server {
        nodes.insert(0, fixture.start_node().await);
    }
    let client = nodes[0].client();
    let _worker =
        Worker::new(client.clone()).provider(mock_model::create_provider()).start().await.unwrap();
    let run =
        mock_model::start_run(&client, &["slow"], json!([vec![json!(["slow", {}]); 5]])).await;
    wait_for_events(&run, "aaa.tool.started", 5).await;
    // This timer is due after the leases, so once it fires, the server with the advanced clock has
    // checked them.
    run.set_timer("marker", Duration::from_secs(50)).await.unwrap();
    offset_ms.store(60_000, SeqCst);
    wait_for_events(&run, "aaa.timer.fired", 1).await;
    // Longer than the half lease period for which a server waits for another server's renewal.
    sleep_ms(5_000).await;
    fixture.environment.write_file("go", "");
    assert_eq!(mock_model::get_tool_results(&run).await, ["finished"; 5]);
}

#[tokio::test(flavor = "multi_thread")]
async fn s11_a_step_of_the_servers_own_clock_ends_no_call() {
    assert_calls_survive_clock_step(false).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn s11_a_step_of_another_servers_clock_ends_no_call() {
    assert_calls_survive_clock_step(true).await;
}
