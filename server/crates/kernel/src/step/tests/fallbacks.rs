//! Fallback models.

use runlog_proto::v1::task::Kind;
use serde_json::json;

use super::harness::{Harness, SECOND};
use crate::{Admission, Failure};

const AGENT: &str = "{fallback_models: [test/two, test/three], tools: [read]}";

fn get_task_model(harness: &Harness) -> &str {
    let Some(Kind::Model(task)) = &harness.tasks[0].message.kind else { panic!("no model task") };
    &task.model
}

fn fail_attempt(harness: &mut Harness, error_type: &str, retryable: bool) {
    let failure = Failure { retryable, unbilled: true, ..Failure::new(error_type, "no") };
    harness.fail_task("model", failure).assert_ok();
}

#[test]
fn fallback_takes_over_in_a_tool_loop_and_keeps_it_for_five_minutes() {
    let mut harness = Harness::with_config("tools: {read: {lease_ttl_s: 900}}");
    harness.start_run(AGENT).assert_ok();
    harness.reply_with_calls(&["read"]).assert_ok();
    harness.complete_task("read", json!("text")).assert_ok();
    for _ in 0..3 {
        harness.advance_clock(SECOND).assert_ok();
        assert_eq!(get_task_model(&harness), "one");
        fail_attempt(&mut harness, "TransientError", true);
    }
    assert_eq!(harness.get_last_event("llm.attempt_failed")["fallback_model"], "test/two");
    for (tool_duration_ms, expected_model) in [(SECOND, "two"), (300 * SECOND, "one")] {
        assert_eq!(get_task_model(&harness), "two");
        harness.reply_with_calls(&["read"]).assert_ok();
        harness.advance_clock(tool_duration_ms).assert_ok();
        harness.complete_task("read", json!("text")).assert_ok();
        assert_eq!(get_task_model(&harness), expected_model);
    }
}

#[test]
fn call_tries_each_model_once_starting_from_the_current_fallback() {
    let mut harness = Harness::new();
    harness.start_run(AGENT).assert_ok();
    fail_attempt(&mut harness, "AuthError", false);
    harness.reply_with_calls(&["read"]).assert_ok();
    harness.complete_task("read", json!("text")).assert_ok();
    for expected_model in ["two", "three", "one"] {
        assert_eq!(get_task_model(&harness), expected_model);
        fail_attempt(&mut harness, "AuthError", false);
    }
    assert_eq!(harness.get_root().record.get_status(), "failed");
}

#[test]
fn refusal_is_not_passed_to_a_fallback() {
    let mut harness = Harness::new();
    harness.start_run(AGENT).assert_ok();
    fail_attempt(&mut harness, "ContentFiltered", false);
    assert_eq!(harness.get_root().record.get_status(), "failed");
}

#[test]
fn long_retry_delay_and_known_outage_switch_at_once() {
    let mut harness = Harness::new();
    harness.start_run(AGENT).assert_ok();
    harness.host.has_free_slot = false;
    let failure =
        Failure { retryable: true, retry_after_ms: 30_000, ..Failure::new("RateLimited", "") };
    harness.fail_task("model", failure).assert_events("llm.attempt_failed/RateLimited");
    harness
        .admit_queued_calls(&Admission::Unavailable)
        .assert_events("llm.attempt_failed/RateLimited");
    assert_eq!(get_task_model(&harness), "three");
}

#[test]
fn fallback_reserves_the_same_budget_at_its_own_prices() {
    let config = "providers: {test: {api: worker, models: {
        one: {price_in_per_mtok: 1, price_out_per_mtok: 1},
        two: {price_in_per_mtok: 10, price_out_per_mtok: 10},
        three: {price_in_per_mtok: 1000000, price_out_per_mtok: 1000000}}}}";
    let mut harness = Harness::with_config(config);
    let agent = "{fallback_models: [test/two, test/three], params: {max_tokens: 99}, budget: {max_cost: 1}}";
    harness.start_run(agent).assert_ok();
    let reserved_nanos = harness.get_root().record.account.reserved.cost.nanos;
    fail_attempt(&mut harness, "AuthError", false);
    assert_eq!(harness.get_root().record.account.reserved.cost.nanos, 10 * reserved_nanos);
    fail_attempt(&mut harness, "AuthError", false);
    assert_eq!(harness.get_root().record.get_status(), "budget_exceeded");
}
