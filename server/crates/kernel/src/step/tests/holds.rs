//! A call to an at-most-once tool that could repeat a side effect requires approval.

use runlog_common::error::ErrorReason;
use serde_json::json;

use super::harness::{Harness, LEASE_TTL};
use crate::Failure;

const HELD_CALL: &str = "llm.completed tool.requested/pay approval.requested";
const STARTED_CALL: &str = "llm.completed tool.requested/pay tool.started/pay";

fn start_with_unknown_outcome() -> Harness {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay"]).assert_ok();
    harness.advance_clock(LEASE_TTL).assert_events("tool.failed/OutcomeUnknown llm.requested");
    harness
}

fn start_with_reported_failure(failure: Failure) -> Harness {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay"]).assert_ok();
    harness.fail_task("pay", failure).assert_events("tool.failed/Declined llm.requested");
    harness
}

#[test]
fn unknown_outcome_holds_calls_with_any_arguments_until_one_is_approved() {
    let mut harness = start_with_unknown_outcome();
    harness.reply_with_arguments(&[("pay", json!({"sum": 2}))]).assert_events(HELD_CALL);
    harness.grant_approval(0).assert_events("approval.granted tool.started/pay");
    harness.complete_task("pay", json!("paid")).assert_ok();
    harness.reply_with_calls(&["pay"]).assert_events(STARTED_CALL);
}

#[test]
fn hold_remains_after_a_denial_and_after_another_tool_succeeds() {
    let mut harness = start_with_unknown_outcome();
    harness.reply_with_calls(&["pay"]).assert_events(HELD_CALL);
    harness.deny_approval(0).assert_ok();
    harness
        .reply_with_calls(&["read"])
        .assert_events("llm.completed tool.requested/read tool.started/read");
    harness.complete_task("read", json!("text")).assert_ok();
    harness.reply_with_calls(&["pay"]).assert_events(HELD_CALL);
}

#[test]
fn resolution_without_effect_releases_the_held_call() {
    let mut harness = start_with_unknown_outcome();
    harness.reply_with_calls(&["pay"]).assert_events(HELD_CALL);
    harness
        .resolve_call(0, None)
        .assert_events("tool.resolved tool.notice approval.granted tool.started/pay");
    harness.resolve_call(0, None).assert_events("");
    harness.resolve_call(0, Some(json!("paid"))).assert_rejected(ErrorReason::NotPending);
}

#[test]
fn resolution_with_a_result_denies_the_held_repeat() {
    let mut harness = start_with_unknown_outcome();
    harness.reply_with_calls(&["pay"]).assert_events(HELD_CALL);
    harness.resolve_call(0, Some(json!("paid"))).assert_events(
        "tool.resolved tool.notice approval.denied tool.failed/ApprovalDenied llm.requested",
    );
}

#[test]
fn reported_error_holds_only_a_repeat_with_equal_arguments() {
    for (arguments, expected_events) in [(json!({}), HELD_CALL), (json!({"sum": 2}), STARTED_CALL)]
    {
        let mut harness = start_with_reported_failure(Failure::new("Declined", "try again"));
        harness.reply_with_arguments(&[("pay", arguments)]).assert_events(expected_events);
    }
}

#[test]
fn reported_error_holds_nothing_after_another_call_succeeds() {
    let mut harness = start_with_reported_failure(Failure::new("Declined", "try again"));
    harness.reply_with_calls(&["read"]).assert_ok();
    harness.complete_task("read", json!("text")).assert_ok();
    harness.reply_with_calls(&["pay"]).assert_events(STARTED_CALL);
}

#[test]
fn failure_without_effect_holds_nothing() {
    let failure = Failure { no_effect: true, ..Failure::new("Declined", "try again") };
    start_with_reported_failure(failure).reply_with_calls(&["pay"]).assert_events(STARTED_CALL);
}

#[test]
fn unknown_outcome_in_a_child_holds_the_call_of_its_parent() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: workflow
        nodes:
          - {id: first, agent: {name: child, tools: [pay]}}
          - {id: second, after: [first], tool: pay}";
    harness.start_run(agent).assert_ok();
    harness.reply_with_calls(&["pay"]).assert_ok();
    harness
        .advance_clock(LEASE_TTL)
        .assert_events("[child] tool.failed/OutcomeUnknown llm.requested");
    harness.reply_with_text("Done.").assert_events(
        "child.completed/success tool.requested/pay approval.requested
         [child] llm.completed run.completed/success",
    );
}

#[test]
fn unknown_outcome_holds_a_later_turn_of_a_workflow_session() {
    const AGENT: &str =
        "{name: turn, algorithm: workflow, nodes: [{id: a, tool: pay, args: {text: '${task}'}}]}";
    let mut harness = Harness::new();
    harness.start_session_of(AGENT, Default::default()).assert_ok();
    harness.send_message(AGENT, "n1", "First.").assert_ok();
    harness.cancel_run("root:t0").assert_ok();
    harness.send_message(AGENT, "n2", "Second.").assert_ok();
    let turn = harness.get_run("root:t1");
    assert_eq!(turn.list_event_data("approval.requested").len(), 1);
    assert_eq!(turn.list_event_data("tool.started").len(), 0);
}
