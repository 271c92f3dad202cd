//! A server stops when one of its critical tasks panics.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use runlog_tests::with_timeout;

use super::{Fixture, IDLE_AGENT};

#[tokio::test(flavor = "multi_thread")]
async fn s4_panic_in_a_commit_shard_stops_the_server() {
    let fixture = Fixture::new("");
    let node = fixture.start_node().await;
    fixture.instrumentation.should_panic_in_shard.store(true, SeqCst);
    let client = node.client().with_patience(Duration::ZERO);
    assert!(client.start("").definition(IDLE_AGENT).await.is_err_and(|error| error.is_transient()));
    let cause = with_timeout("the server to stop", node.wait_for_failure()).await;
    assert_eq!(cause.as_deref(), Some("a commit shard panicked: injected fault"));
}

#[tokio::test(flavor = "multi_thread")]
async fn s4_a_panic_in_the_scheduler_stops_the_server() {
    let fixture = Fixture::new("");
    let node = fixture.start_node().await;
    fixture.instrumentation.should_panic_in_scheduler.store(true, SeqCst);
    let cause = with_timeout("the server to stop", node.wait_for_failure()).await;
    assert_eq!(cause.as_deref(), Some("the scheduler panicked: injected fault"));
}

#[tokio::test(flavor = "multi_thread")]
async fn drain_is_not_reported_as_a_failure() {
    let fixture = Fixture::new("");
    let node = fixture.start_node().await;
    let failure = node.wait_for_failure();
    node.drain(Duration::ZERO).await;
    assert_eq!(with_timeout("the server to stop", failure).await, None);
}
