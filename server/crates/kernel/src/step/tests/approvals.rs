//! Approval decisions and their expiry.

use runlog_common::error::ErrorReason;
use serde_json::json;

use super::harness::{Harness, ROOT_ID, SECOND};
use crate::{Command, Reply, StartCommand};

#[test]
fn approval_waits_indefinitely_and_starts_the_call_once() {
    let mut harness = Harness::new();
    harness
        .start_tool_calls(&["gated"])
        .assert_events("llm.completed tool.requested/gated approval.requested");
    harness.advance_clock(365 * 86_400 * SECOND).assert_events("");
    harness.grant_approval(0).assert_events("approval.granted tool.started/gated");
    harness.grant_approval(0).assert_events("");
    harness.deny_approval(0).assert_rejected(ErrorReason::NotPending);
    assert_eq!(harness.tasks.len(), 1);
}

#[test]
fn each_call_is_decided_separately() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["gated", "gated"]).assert_ok();
    harness.deny_approval(1).assert_events("approval.denied tool.failed/ApprovalDenied");
    harness.grant_approval(1).assert_rejected(ErrorReason::NotPending);
    harness.grant_approval(0).assert_events("approval.granted tool.started/gated");
}

#[test]
fn configured_policy_overrides_the_declaration_and_an_approval_can_expire() {
    let config = "tools: {pay: {requires_approval: true, approval_expiry_s: 3600}}";
    let mut harness = Harness::with_config(config);
    harness
        .start_tool_calls(&["pay"])
        .assert_events("llm.completed tool.requested/pay approval.requested");
    harness.advance_clock(3_600 * SECOND - 1).assert_events("");
    harness
        .advance_clock(1)
        .assert_events("approval.denied tool.failed/ApprovalDenied llm.requested");
    let request = harness.take_task("model");
    assert!(request.get_request().contains("ApprovalDenied: nobody answered in time"));
    harness.grant_approval(0).assert_rejected(ErrorReason::NotPending);
    assert!(harness.tasks.is_empty());
}

#[test]
fn granted_approval_does_not_expire() {
    let mut harness = Harness::with_config("tools: {gated: {approval_expiry_s: 1}}");
    harness.start_tool_calls(&["gated"]).assert_ok();
    harness.grant_approval(0).assert_ok();
    harness.advance_clock(2 * SECOND).assert_events("");
}

#[test]
fn stricter_policy_applies_to_a_queued_call() {
    let mut harness = Harness::new();
    harness.start_run("tools: [pay]").assert_ok();
    harness.host.has_free_slot = false;
    harness.reply_with_calls(&["pay"]).assert_ok();
    harness.host.set_config("tools: {pay: {requires_approval: true}}");
    harness.dispatch_queued_calls().assert_events("approval.requested");
}

#[test]
fn cancel_removes_more_approvals_than_one_transition_processes() {
    let call_count = crate::MAX_WORK_UNITS + 10;
    let mut harness = Harness::new();
    harness.start_tool_calls(&vec!["gated"; call_count]).assert_ok();
    harness.cancel_run(ROOT_ID).assert_events("run.cancel run.completed/cancelled");
    harness.grant_approval(call_count - 1).assert_rejected(ErrorReason::NotPending);
}

const LARGE_PAYMENT_RULE: &str = "tools: {pay: {requires_approval: arguments.amount > 100,
    parameters: {type: object, properties: {amount: {type: number}}}, approval_expiry_s: 3600}}";

fn request_payment(amount: u32) -> Harness {
    let mut harness = Harness::with_config(LARGE_PAYMENT_RULE);
    harness.start_run("tools: [pay]").assert_ok();
    harness.reply_with_arguments(&[("pay", json!({"amount": amount}))]).assert_ok();
    harness
}

#[test]
fn configured_expression_selects_the_calls_and_fails_closed() {
    let rule = "arguments.amount > 100 || user == 'guest' || meta.plan == 'trial'";
    for (arguments, user, plan, expected) in [
        (json!({"amount": 100}), "ann", "pro", "tool.started/pay"),
        (json!({"amount": 100.5}), "ann", "pro", "approval.requested"),
        (json!({"amount": 1}), "guest", "pro", "approval.requested"),
        (json!({"amount": 1}), "ann", "trial", "approval.requested"),
        (json!({"amount": "many"}), "ann", "pro", "approval.requested"),
        (json!({}), "ann", "pro", "approval.requested"),
    ] {
        let config = json!({"tools": {"pay": {"requires_approval": rule}}});
        let mut harness = Harness::with_config(&config.to_string());
        let (user, meta) = (user.into(), json!({"plan": plan}).to_string());
        let start = StartCommand { user, meta, ..harness.build_start("tools: [pay]") };
        harness.apply(Command::Start(start.into())).assert_ok();
        let output = harness.reply_with_arguments(&[("pay", arguments)]);
        output.assert_events(&format!("llm.completed tool.requested/pay {expected}"));
    }
}

#[test]
fn both_the_original_and_the_current_expression_apply() {
    for (amount, expected) in
        [(500, "approval.requested"), (5, "approval.requested"), (50, "tool.started/pay")]
    {
        let mut harness = Harness::with_config(LARGE_PAYMENT_RULE);
        harness.start_run("tools: [pay]").assert_ok();
        harness.host.set_config("tools: {pay: {requires_approval: arguments.amount < 10}}");
        let output = harness.reply_with_arguments(&[("pay", json!({"amount": amount}))]);
        output.assert_events(&format!("llm.completed tool.requested/pay {expected}"));
    }
}

#[test]
fn corrected_arguments_are_validated_executed_and_reported_to_the_model() {
    let mut harness = request_payment(500);
    harness
        .decide_approval(0, true, json!({"arguments": {"amount": "80"}}))
        .assert_error("arguments/amount");
    harness
        .decide_approval(0, true, json!({"arguments": {"amount": 180}, "by": "bob"}))
        .assert_events("approval.granted tool.started/pay");
    assert!(harness.tasks[0].get_request().contains(r#""arguments":{"amount":180}"#));
    harness.complete_task("pay", json!("paid")).assert_ok();
    assert_eq!(harness.get_last_event("tool.requested")["arguments"], json!({"amount": 500}));
    let grant = harness.get_last_event("approval.granted");
    assert_eq!((&grant["arguments"], &grant["by"]), (&json!({"amount": 180}), &json!("bob")));
    assert_eq!(
        harness.get_last_event("llm.requested")["conv"]["delta"][0]["content"],
        "[A person changed the arguments of this call to {\"amount\":180}]\npaid"
    );
}

#[test]
fn equal_arguments_are_not_a_correction() {
    let mut harness = request_payment(500);
    for expected in ["approval.granted tool.started/pay", ""] {
        harness
            .decide_approval(0, true, json!({"arguments": {"amount": 500.0}}))
            .assert_events(expected);
    }
    assert_eq!(harness.get_last_event("approval.granted").get("arguments"), None);
}

#[test]
fn hold_compares_the_arguments_that_ran() {
    let mut harness = request_payment(500);
    harness.decide_approval(0, true, json!({"arguments": {"amount": 80}})).assert_ok();
    harness.fail_task("pay", crate::Failure::new("Declined", "no")).assert_ok();
    harness
        .reply_with_arguments(&[("pay", json!({"amount": 80}))])
        .assert_events("llm.completed tool.requested/pay approval.requested");
}

#[test]
fn losing_decision_is_told_what_happened() {
    let mut harness = request_payment(500);
    let correction = json!({"arguments": {"amount": 80}, "by": "bob"});
    harness.decide_approval(0, true, correction.clone()).assert_ok();
    let expected = r#"was approved already by "bob", with the arguments {"amount":80}"#;
    harness.deny_approval(0).assert_error(expected);
    harness.grant_approval(0).assert_error(expected);
    harness.decide_approval(0, true, json!({"arguments": {"amount": 81}})).assert_error(expected);
    let reply = harness.decide_approval(0, true, correction).reply;
    assert!(matches!(reply, Ok(Reply::AlreadyDecided { by: Some(name) }) if name == "bob"));

    let mut harness = request_payment(500);
    harness.decide_approval(0, false, json!({"by": "eve", "reason": "too much"})).assert_ok();
    harness.grant_approval(0).assert_error(r#"was denied already by "eve": too much"#);

    let mut harness = request_payment(500);
    harness.advance_clock(3_600 * SECOND).assert_ok();
    harness.grant_approval(0).assert_error("expired");
    harness.deny_approval(0).assert_error("expired");

    let mut harness = request_payment(500);
    harness.cancel_run(ROOT_ID).assert_ok();
    harness.grant_approval(0).assert_error("were cancelled");
}
