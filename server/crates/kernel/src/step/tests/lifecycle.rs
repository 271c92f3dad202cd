//! A run starts once and ends once.

use runlog_common::error::ErrorReason;
use runlog_proto::catalog::{Ledger, Outcome};
use serde_json::json;

use super::harness::{Harness, ROOT_ID, build_run_key};
use crate::{Command, StartCommand};

#[test]
fn tool_loop_logs_and_counts_each_step() {
    let mut harness = Harness::new();
    harness.start_run("tools: [pay]").assert_events("run.started llm.requested");
    harness
        .reply_with_calls(&["pay"])
        .assert_events("llm.completed tool.requested/pay tool.started/pay");
    harness.complete_task("pay", json!("paid")).assert_events("tool.completed/pay llm.requested");
    harness.reply_with_text("Done.").assert_events("llm.completed run.completed/success");
    assert_eq!(harness.get_last_event("run.completed")["value"]["text"], "Done.");
    let expected_ledger = Ledger { steps: 3, tokens: 30, ..Ledger::default() };
    assert_eq!(harness.get_root().record.ledger, expected_ledger);
}

#[test]
fn identical_start_is_idempotent_and_different_start_is_rejected() {
    let mut harness = Harness::new();
    harness.start_run("{}").assert_events("run.started llm.requested");
    harness.start_run("{}").assert_events("");
    assert_eq!(harness.tasks.len(), 1);
    harness.start_run("name: other").assert_rejected(ErrorReason::RunExists);
    let start =
        StartCommand { input: json!({"task": "other"}).into(), ..harness.build_start("{}") };
    harness.apply(Command::Start(start.into())).assert_rejected(ErrorReason::RunExists);
}

#[test]
fn cancel_revokes_leases_and_is_idempotent() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay", "read"]).assert_ok();
    harness
        .cancel_run(ROOT_ID)
        .assert_events("run.cancel run.completed/cancelled tool.interrupted");
    assert_eq!(harness.get_last_event("tool.interrupted")["name"], "pay");
    assert!(harness.tasks.is_empty());
    harness.cancel_run(ROOT_ID).assert_events("");
}

#[test]
fn cancel_removes_queued_calls() {
    let mut harness = Harness::new();
    harness.host.has_free_slot = false;
    harness.start_run("{}").assert_events("run.started llm.requested");
    harness.cancel_run(ROOT_ID).assert_events("run.cancel run.completed/cancelled");
    harness.dispatch_queued_calls().assert_events("");
    assert!(harness.tasks.is_empty());
}

#[test]
fn client_completes_a_run_once() {
    let build_command = |value: u32| Command::Complete {
        run: build_run_key(ROOT_ID),
        outcome: Outcome::success(json!(value)),
    };
    let mut harness = Harness::new();
    harness.start_run("{}").assert_ok();
    harness.apply(build_command(1)).assert_events("run.completed/success");
    harness.apply(build_command(1)).assert_events("");
    harness.apply(build_command(2)).assert_rejected(ErrorReason::RunEnded);
    harness.cancel_run(ROOT_ID).assert_events("");
}

#[test]
fn append_is_deduplicated_by_id_and_rejected_after_the_end() {
    let mut harness = Harness::new();
    harness.start_run("{}").assert_ok();
    harness.append_event("a", "shop.paid", json!({"sum": 1})).assert_events("shop.paid");
    harness
        .append_event("a", "shop.paid", json!({"sum": 2}))
        .assert_rejected(ErrorReason::EventExists);
    harness.cancel_run(ROOT_ID).assert_ok();
    harness.append_event("a", "shop.paid", json!({"sum": 1})).assert_events("");
    harness.send_signal("shop.paid").assert_rejected(ErrorReason::RunEnded);
}

#[test]
fn unknown_tool_fails_without_starting() {
    let mut harness = Harness::new();
    harness.start_run("tools: [read]").assert_ok();
    harness
        .reply_with_calls(&["pay"])
        .assert_events("llm.completed tool.requested/pay tool.failed/UnknownTool llm.requested");
}
