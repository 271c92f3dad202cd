//! Retries of failed model calls and lost tool attempts.

use super::harness::{Harness, LEASE_TTL, SECOND};
use crate::Failure;

fn build_transient_failure(retry_after_ms: u64) -> Failure {
    Failure { retryable: true, retry_after_ms, ..Failure::new("TransientError", "503") }
}

/// Fails the model task, asserts that it is retried exactly after the logged delay, and returns
/// that delay.
fn measure_retry_delay(harness: &mut Harness, retry_after_ms: u64) -> u64 {
    harness
        .fail_task("model", build_transient_failure(retry_after_ms))
        .assert_events("llm.attempt_failed/TransientError");
    let delay_ms = harness.get_last_event("llm.attempt_failed")["retry_in_ms"].as_u64().unwrap();
    harness.advance_clock(delay_ms - 1).assert_events("");
    assert!(harness.tasks.is_empty());
    harness.advance_clock(1).assert_events("");
    assert_eq!(harness.tasks.len(), 1);
    delay_ms
}

#[test]
fn backoff_doubles_up_to_one_minute() {
    let mut harness = Harness::new();
    harness.start_run("{}").assert_ok();
    for max_delay_ms in [500, 1_000, 2_000, 4_000, 8_000, 16_000, 32_000, 60_000, 60_000] {
        let delay_ms = measure_retry_delay(&mut harness, 0);
        assert!((max_delay_ms / 2..=max_delay_ms).contains(&delay_ms), "{delay_ms} ms");
    }
    assert_eq!(harness.tasks[0].message.attempt, 10);
    harness.reply_with_text("Done.").assert_events("llm.completed run.completed/success");
}

#[test]
fn retry_after_is_respected_up_to_ten_minutes() {
    let mut harness = Harness::new();
    harness.start_run("{}").assert_ok();
    assert_eq!(measure_retry_delay(&mut harness, 2 * SECOND), 2 * SECOND);
    assert_eq!(measure_retry_delay(&mut harness, u64::MAX), 600 * SECOND);
}

#[test]
fn p8_deadline_ends_a_run_during_its_backoff() {
    let mut harness = Harness::new();
    harness.start_run("budget: {deadline_s: 1}").assert_ok();
    harness.fail_task("model", build_transient_failure(u64::MAX)).assert_ok();
    harness.advance_clock(SECOND).assert_events("timer.fired/deadline run.completed/timeout");
}

#[test]
fn permanent_error_is_not_retried() {
    let mut harness = Harness::new();
    harness.start_run("{}").assert_ok();
    harness
        .fail_task("model", Failure { unbilled: true, ..Failure::new("AuthError", "401") })
        .assert_events("llm.failed/AuthError run.completed/failed");
    assert_eq!(harness.get_last_event("run.completed")["reason"], "AuthError: 401");
}

#[test]
fn model_call_fails_after_max_attempts() {
    let mut harness = Harness::with_config("providers: {test: {api: worker, max_attempts: 2}}");
    harness.start_run("{}").assert_ok();
    measure_retry_delay(&mut harness, 0);
    harness
        .fail_task("model", build_transient_failure(0))
        .assert_events("llm.failed/TransientError run.completed/failed");
    assert_eq!(harness.get_last_event("run.completed")["reason"], "TransientError: 503");
}

#[test]
fn first_lost_model_attempt_is_retried_without_backoff() {
    let mut harness = Harness::new();
    harness.start_run("{}").assert_ok();
    harness.advance_clock(LEASE_TTL).assert_events("llm.attempt_failed/ExecutionAbandoned");
    assert_eq!(harness.take_task("model").message.attempt, 2);
}

#[test]
fn at_least_once_call_is_abandoned_after_three_lost_attempts() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["read"]).assert_ok();
    harness.advance_clock(2 * LEASE_TTL).assert_events("tool.started/read tool.started/read");
    harness.advance_clock(LEASE_TTL).assert_events("tool.failed/ExecutionAbandoned llm.requested");
}

#[test]
fn lost_attempt_is_not_retried_after_its_tool_becomes_at_most_once() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["read"]).assert_ok();
    harness.host.set_config("tools: {read: {delivery: at_most_once}}");
    harness.advance_clock(LEASE_TTL).assert_events("tool.failed/OutcomeUnknown llm.requested");
}
