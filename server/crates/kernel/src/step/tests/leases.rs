//! Lease renewal, expiry and fencing.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::json;

use super::harness::{
    Harness, LEASE_TTL, ROOT_ID, SECOND, WORKER_ID, WORKER_SESSION, build_run_key,
};
use crate::{
    Command, Report,
    ReportStatus::{Accepted, Stale},
    state::keys,
};

#[test]
fn lease_expires_one_ttl_after_its_last_renewal() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay"]).assert_ok();
    let task = harness.take_task("pay");
    for _ in 0..3 {
        harness.advance_clock(LEASE_TTL - 1).assert_events("");
        harness.send_report(&task, Report::Renew).assert_status(Accepted).assert_events("");
    }
    harness.advance_clock(LEASE_TTL - 1).assert_events("");
    harness.advance_clock(1).assert_events("tool.failed/OutcomeUnknown llm.requested");
}

#[test]
fn r4_result_under_an_expired_lease_is_logged_once_as_stale() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["read"]).assert_ok();
    let expired_task = harness.take_task("read");
    harness.advance_clock(LEASE_TTL).assert_events("tool.started/read");
    let retried_task = harness.take_task("read");
    assert_eq!((expired_task.message.attempt, retried_task.message.attempt), (1, 2));
    // The kind includes the idempotency key.
    assert_eq!(expired_task.message.kind, retried_task.message.kind);
    harness.send_report(&expired_task, Report::Renew).assert_status(Stale).assert_events("");
    for expected_events in ["tool.stale_result", ""] {
        harness
            .send_report(&expired_task, Report::Value(json!("late").into()))
            .assert_status(Stale)
            .assert_events(expected_events);
    }
    let stale_result = harness.get_last_event("tool.stale_result");
    assert_eq!(stale_result["superseded_by"], 2);
    assert_eq!(stale_result["data"], "late");
    assert_eq!(stale_result["worker"], WORKER_ID);
    harness
        .send_report(&retried_task, Report::Value(json!("in time").into()))
        .assert_status(Accepted)
        .assert_events("tool.completed/read llm.requested");
    let request = harness.take_task("model");
    assert!(request.get_request().contains("in time") && !request.get_request().contains("late"));
}

#[test]
fn duplicate_result_is_accepted_and_logged_once() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay"]).assert_ok();
    let task = harness.take_task("pay");
    for expected_events in ["tool.completed/pay llm.requested", ""] {
        harness
            .send_report(&task, Report::Value(json!(1).into()))
            .assert_status(Accepted)
            .assert_events(expected_events);
    }
}

#[test]
fn token_of_another_incarnation_is_stale() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay"]).assert_ok();
    let mut task = harness.take_task("pay");
    task.token.incarnation ^= 1;
    harness
        .send_report(&task, Report::Value(json!(1).into()))
        .assert_status(Stale)
        .assert_events("");
}

#[test]
fn timeout_revokes_a_renewed_lease_and_holds_the_tool() {
    let mut harness = Harness::with_config("tools: {pay: {timeout_s: 20}}");
    harness.start_tool_calls(&["pay"]).assert_ok();
    let task = harness.tasks[0].clone();
    harness.advance_clock(10 * SECOND).assert_events("");
    harness.send_report(&task, Report::Renew).assert_status(Accepted).assert_events("");
    harness.advance_clock(10 * SECOND - 1).assert_events("");
    harness.advance_clock(1).assert_events("tool.failed/Timeout llm.requested");
    assert!(harness.tasks.iter().all(|task| task.get_name() == "model"));
    harness
        .send_report(&task, Report::Abandoned("revoked".into()))
        .assert_status(Stale)
        .assert_events("tool.fenced");
    harness
        .reply_with_calls(&["pay"])
        .assert_events("llm.completed tool.requested/pay approval.requested");
    harness
        .deny_approval(0)
        .assert_events("approval.denied tool.failed/ApprovalDenied llm.requested");
    assert!(harness.take_task("model").get_request().contains("ApprovalDenied"));
}

#[test]
fn queued_call_has_no_lease_to_expire() {
    let mut harness = Harness::new();
    harness.start_run("tools: [pay]").assert_ok();
    harness.host.has_free_slot = false;
    harness.reply_with_calls(&["pay"]).assert_events("llm.completed tool.requested/pay");
    harness.advance_clock(86_400 * SECOND).assert_events("");
    harness.dispatch_queued_calls().assert_events("tool.started/pay");
}

#[test]
fn reconnected_worker_is_resent_only_the_tasks_that_it_lacks() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay", "read"]).assert_ok();
    let lost_task = harness.take_task("pay");
    let held_task = harness.take_task("read");
    let command = Command::ResendTasks {
        run: build_run_key(ROOT_ID),
        worker_id: WORKER_ID.into(),
        session: WORKER_SESSION,
        held_secrets: Arc::new(BTreeSet::from([held_task.token.secret])),
    };
    harness.apply(command).assert_events("");
    assert_eq!(Vec::from_iter(harness.tasks.iter().map(|task| &task.token)), [&lost_task.token]);
}

#[test]
fn leases_of_a_dead_worker_expire_immediately() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay", "read"]).assert_ok();
    let run = build_run_key(ROOT_ID);
    harness
        .apply(Command::ExpireWorkerLeases { run, worker_id: WORKER_ID.into() })
        .assert_events("tool.failed/OutcomeUnknown tool.started/read");
}

#[test]
fn outage_extends_a_lease_by_one_ttl() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay"]).assert_ok();
    harness.now += 10 * LEASE_TTL;
    let result = harness.store.transact(|buffer| {
        buffer.write(keys::outage_end_key(), &harness.now);
        Ok(())
    });
    result.unwrap();
    harness.advance_clock(LEASE_TTL - 1).assert_events("");
    harness.advance_clock(1).assert_events("tool.failed/OutcomeUnknown llm.requested");
}

#[test]
fn clock_step_does_not_shorten_a_lease() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay"]).assert_ok();
    harness.now += 60 * SECOND;
    harness.host.clock.offset_ms += 60_000;
    harness.advance_clock(LEASE_TTL - 1).assert_events("");
    harness.advance_clock(1).assert_events("tool.failed/OutcomeUnknown llm.requested");
}

#[test]
fn another_server_waits_half_a_ttl_before_it_expires_a_lease() {
    let mut harness = Harness::new();
    harness.start_tool_calls(&["pay"]).assert_ok();
    harness.host.clock.server_id += 1;
    harness.advance_clock(LEASE_TTL + LEASE_TTL / 2 - 1).assert_events("");
    harness.advance_clock(1).assert_events("tool.failed/OutcomeUnknown llm.requested");
}
