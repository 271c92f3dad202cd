//! A session runs one turn at a time, each as a child run.

use runlog_common::error::ErrorReason;
use runlog_proto::catalog::Budget;

use super::harness::{Harness, LEASE_TTL, ROOT_ID, build_run_key};
use crate::Command;

const AGENT: &str = "{name: turn, tools: [pay]}";
const TURN_START: &str = "session.message child.started [turn] run.started llm.requested";

fn start_first_turn(session_budget: Budget) -> Harness {
    let mut harness = Harness::new();
    harness.start_session(session_budget).assert_events("run.started");
    harness.send_message(AGENT, "n1", "Hello.").assert_events(TURN_START);
    harness
}

#[test]
fn next_turn_starts_only_after_the_reply() {
    let mut harness = start_first_turn(Budget::default());
    harness.send_message(AGENT, "n2", "More.").assert_rejected(ErrorReason::SessionBusy);
    harness.reply_with_text("Hi.").assert_events(
        "child.completed/success session.reply/success [turn] llm.completed run.completed/success",
    );
    assert_eq!(harness.get_last_event("session.reply")["text"], "Hi.");
    harness.send_message(AGENT, "n2", "More.").assert_events(TURN_START);
    assert_eq!(harness.get_last_event("session.message")["turn"], 1);
}

#[test]
fn message_is_deduplicated_by_nonce() {
    let mut harness = start_first_turn(Budget::default());
    harness.send_message(AGENT, "n1", "Hello.").assert_events("");
    harness.send_message(AGENT, "n1", "Other.").assert_rejected(ErrorReason::EventExists);
}

#[test]
fn session_continues_after_a_cancelled_turn() {
    let mut harness = start_first_turn(Budget::default());
    harness.cancel_run("root:t0").assert_events(
        "child.completed/cancelled session.reply/cancelled [turn] run.cancel run.completed/cancelled",
    );
    harness.send_message(AGENT, "n2", "More.").assert_events(TURN_START);
}

#[test]
fn closing_a_session_cancels_its_turn() {
    let mut harness = start_first_turn(Budget::default());
    let command = Command::CloseSession { run: build_run_key(ROOT_ID), reason: "done".into() };
    harness.apply(command).assert_events(
        "run.completed/success child.completed/cancelled session.reply/cancelled
         [turn] run.cancel run.completed/cancelled",
    );
    harness.send_message(AGENT, "n2", "More.").assert_rejected(ErrorReason::RunEnded);
}

#[test]
fn session_budget_covers_all_turns() {
    let mut harness = start_first_turn(Budget { max_steps: Some(1), ..Budget::default() });
    harness.reply_with_text("Hi.").assert_ok();
    harness.send_message(AGENT, "n2", "More.").assert_events(
        "session.message child.started budget.exceeded run.completed/budget_exceeded
         child.completed/cancelled session.reply/cancelled
         [turn] run.started llm.requested run.cancel run.completed/cancelled",
    );
}

#[test]
fn unknown_outcome_holds_the_tool_in_later_turns() {
    let mut harness = start_first_turn(Budget::default());
    harness.reply_with_calls(&["pay"]).assert_ok();
    harness.advance_clock(LEASE_TTL).assert_ok();
    harness.reply_with_text("It may have failed.").assert_ok();
    harness.send_message(AGENT, "n2", "Pay again.").assert_ok();
    harness
        .reply_with_calls(&["pay"])
        .assert_events("[turn] llm.completed tool.requested/pay approval.requested");
}
