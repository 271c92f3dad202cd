//! Budget reservations and limits.

use runlog_proto::{catalog::Ledger, v1::task::Kind};
use serde_json::json;

use super::harness::{Harness, LEASE_TTL};
use crate::Failure;

const PRICES: &str = "providers: {test: {api: worker, models: {one: {price_in_per_mtok: 1, price_out_per_mtok: 2}}}}";

#[test]
fn max_steps_ends_the_run_before_the_next_call_starts() {
    let mut harness = Harness::new();
    harness.start_run("{tools: [read], budget: {max_steps: 2}}").assert_ok();
    harness.reply_with_calls(&["read"]).assert_ok();
    harness.complete_task("read", json!("text")).assert_events(
        "tool.completed/read llm.requested budget.exceeded run.completed/budget_exceeded",
    );
    assert!(harness.tasks.is_empty());
}

#[test]
fn run_can_spend_exactly_its_budget() {
    let mut harness = Harness::new();
    harness.start_run("budget: {max_steps: 1}").assert_ok();
    harness.reply_with_text("Done.").assert_events("llm.completed run.completed/success");
}

#[test]
fn prompt_that_exceeds_max_tokens_is_not_sent() {
    let mut harness = Harness::new();
    harness
        .start_run("budget: {max_tokens: 5}")
        .assert_events("run.started llm.requested budget.exceeded run.completed/budget_exceeded");
    assert!(harness.tasks.is_empty());
}

#[test]
fn max_tokens_lowers_the_output_limit() {
    let mut harness = Harness::new();
    harness.start_run("{params: {max_tokens: 5000}, budget: {max_tokens: 1000}}").assert_ok();
    let Some(Kind::Model(task)) = harness.take_task("model").message.kind else { unreachable!() };
    assert!((1..1_000).contains(&task.max_output_tokens), "{}", task.max_output_tokens);
    assert_eq!(harness.get_root().record.account.reserved.tokens, 1_000);
}

#[test]
fn reservation_is_replaced_by_the_actual_cost() {
    let mut harness = Harness::with_config(PRICES);
    harness.start_run("budget: {max_cost: 1}").assert_ok();
    let reserved_nanos = harness.get_root().record.account.reserved.cost.nanos;
    harness.reply_with_text("Done.").assert_ok();
    // 10 prompt tokens at $1 per million, and 5 completion tokens at $2 per million.
    assert_eq!(harness.get_root().record.account.spent.cost.nanos, 20_000);
    assert!(reserved_nanos > 20_000, "{reserved_nanos}");
}

#[test]
fn call_waits_until_another_releases_its_reservation() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: self_consistency
        n: 2
        params: {max_tokens: 6000}
        budget: {max_tokens: 10000}";
    harness.start_run(agent).assert_ok();
    assert_eq!(harness.tasks.len(), 1);
    harness.reply_with_text("Answer: 42").assert_events("llm.completed");
    harness.reply_with_text("Answer: 42").assert_events("llm.completed run.completed/success");
}

#[test]
fn lost_attempt_is_charged_its_reservation_and_an_unbilled_failure_is_not() {
    let mut harness = Harness::new();
    harness.start_run("{params: {max_tokens: 100}, budget: {max_tokens: 10000}}").assert_ok();
    let reserved_tokens = harness.get_root().record.account.reserved.tokens;
    let expected_spend = Ledger { tokens: reserved_tokens, ..Ledger::default() };
    harness.advance_clock(LEASE_TTL).assert_events("llm.attempt_failed/ExecutionAbandoned");
    assert_eq!(harness.get_root().record.account.spent, expected_spend);
    let failure = Failure { retryable: true, unbilled: true, ..Failure::new("RateLimited", "429") };
    harness.fail_task("model", failure).assert_events("llm.attempt_failed/RateLimited");
    assert_eq!(harness.get_root().record.account.spent, expected_spend);
}

#[test]
fn call_of_a_child_exhausts_the_budget_of_its_parent() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: workflow
        budget: {max_steps: 1}
        nodes: [{id: a, agent: {name: child, tools: [pay]}}]";
    harness.start_run(agent).assert_ok();
    harness.reply_with_calls(&["pay"]).assert_events(
        "budget.exceeded run.completed/budget_exceeded child.completed/cancelled
         [child] llm.completed tool.requested/pay run.cancel run.completed/cancelled",
    );
    assert!(harness.tasks.is_empty());
}
