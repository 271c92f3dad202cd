//! External algorithms: action ids, and the reactions to inline steps.

use runlog_common::{error::Error, kv::KeyRange};
use runlog_proto::{
    catalog::{Budget, Payload},
    limits::MAX_SNAPSHOT_BYTES,
    session::OnBusy,
};
use serde_json::json;

use super::harness::{Harness, LEASE_TTL, Output};
use crate::{
    EventDraft, HandlerResult, Reaction, Reply, Report, ReportStatus,
    state::{group::Group, keys},
};

/// Creates a store in which the algorithm of `agent` also subscribes to `extra_pattern`.
fn create_harness(extra_pattern: Option<&str>) -> Harness {
    let patterns = ["aaa.run.started", "aaa.tool.completed"].into_iter().chain(extra_pattern);
    let groups = vec![Group {
        id: 1,
        name: "aaa.algo.agent".into(),
        patterns: patterns.map(Into::into).collect(),
        max_attempts: 8,
        lease_ttl_ms: LEASE_TTL,
        user: None,
        receives_signals: false,
        timeout_ms: 0,
    }];
    let mut harness = Harness::new();
    let result = harness.store.transact(|buffer| {
        buffer.write(keys::groups_key("test"), &groups);
        Ok(())
    });
    result.expect("the write succeeds");
    harness
}

/// Starts a run whose algorithm also subscribes to `extra_pattern`. Its first task is leased.
fn start_external_run(extra_pattern: Option<&str>) -> Harness {
    let mut harness = create_harness(extra_pattern);
    harness.start_run("algorithm: external").assert_events("run.started");
    harness
}

/// Requests one step, with the event id `id`.
fn build_step_request(id: &str) -> HandlerResult {
    let data = json!({"call_id": id, "name": "work", "arguments": {}, "step": {}});
    let payload = Payload::decode("aaa.tool.requested", &data.to_string()).unwrap();
    let drafts = vec![EventDraft { id: id.into(), cause: String::new(), payload }];
    HandlerResult { drafts, state_token: 1, snapshot: String::new() }
}

/// Answers the task at `index`, a delivery, with a step's request.
fn answer_delivery(harness: &mut Harness, index: usize, id: &str) -> Output {
    let task = harness.tasks.remove(index);
    harness.send_report(&task, Report::Handled(build_step_request(id)))
}

/// Completes the only task, a step, with a reaction that requests another.
fn complete_step(harness: &mut Harness, id: &str) -> Output {
    let (task, handler_result) = (harness.tasks.remove(0), build_step_request(id));
    let reaction = Reaction { previous_state_token: 1, time_ms: harness.now, handler_result };
    harness.send_report(&task, Report::StepValue(json!(1).into(), reaction))
}

#[track_caller]
fn assert_id_is_rejected(output: Output) {
    let Ok(Reply::Status(ReportStatus::Rejected(reason))) = &output.reply else {
        panic!("the report was not rejected");
    };
    assert!(reason.contains("do-SEQ-INDEX"), "{reason}");
    output.assert_events("");
}

#[test]
fn a_step_and_its_reaction_write_only_the_record_and_the_log() {
    let mut harness = start_external_run(None);
    answer_delivery(&mut harness, 0, "do-0-0").assert_ok();
    let list_rows = |harness: &Harness| harness.store.scan(&KeyRange::from_prefix(&[]), usize::MAX);
    let previous_rows = list_rows(&harness);
    complete_step(&mut harness, "do-1-0")
        .assert_events("tool.completed/work tool.requested/work tool.started/work");
    let run = &harness.get_root().key;
    for row in list_rows(&harness).iter().filter(|row| !previous_rows.contains(row)) {
        assert!(row.0 == run.record_key() || run.log_range_from(0).contains(&row.0), "{row:?}");
    }
    assert_eq!(harness.tasks.len(), 1, "the result is not delivered");
}

#[test]
fn an_action_id_is_rejected_at_any_other_position() {
    for id in ["do-0-1", "do-1-0"] {
        assert_id_is_rejected(answer_delivery(&mut start_external_run(None), 0, id));
    }
    let output = start_external_run(None).append_event("do-0-0", "acme.note", json!({}));
    assert!(matches!(output.reply, Err(Error::Invalid(_))));
}

#[test]
fn a_reaction_with_a_used_action_id_is_dropped_and_its_result_is_delivered() {
    let mut harness = start_external_run(None);
    answer_delivery(&mut harness, 0, "do-0-0").assert_ok();
    complete_step(&mut harness, "do-0-0").assert_events("tool.completed/work");
    answer_delivery(&mut harness, 0, "do-3-0")
        .assert_events("tool.requested/work tool.started/work");
}

#[test]
fn the_delivery_of_a_step_request_cannot_use_the_ids_of_its_reaction() {
    let mut harness = start_external_run(Some("aaa.tool.requested"));
    answer_delivery(&mut harness, 0, "do-0-0").assert_ok();
    let is_delivery = |kind| matches!(kind, &Some(runlog_proto::v1::task::Kind::Group(_)));
    let index = harness.tasks.iter().position(|task| is_delivery(&task.message.kind)).unwrap();
    assert_id_is_rejected(answer_delivery(&mut harness, index, "do-1-0"));
}

#[test]
fn an_interrupted_run_rejects_an_oversized_snapshot() {
    const AGENT: &str = "{algorithm: external, tools: [pay]}";
    for byte_count in [MAX_SNAPSHOT_BYTES, MAX_SNAPSHOT_BYTES + 1] {
        let mut harness = create_harness(Some("aaa.tool.requested"));
        harness.start_session(Budget::default()).assert_ok();
        harness.send_message(AGENT, "first", "Hello.").assert_ok();
        // The call of `pay` keeps the turn open, and its request is delivered to the algorithm.
        let mut handler_result = build_step_request("do-0-0");
        let data = json!({"call_id": "do-0-0", "name": "pay", "arguments": {}}).to_string();
        handler_result.drafts[0].payload = Payload::decode("aaa.tool.requested", &data).unwrap();
        let task = harness.tasks.remove(0);
        harness.send_report(&task, Report::Handled(handler_result)).assert_ok();
        harness
            .send_message_with(AGENT, "second", "Stop.", Some(OnBusy::Interrupt))
            .assert_events("session.queued [agent] run.interrupted");

        let is_delivery = |kind| matches!(kind, &Some(runlog_proto::v1::task::Kind::Group(_)));
        let index = harness.tasks.iter().position(|task| is_delivery(&task.message.kind)).unwrap();
        let (task, snapshot) = (harness.tasks.remove(index), "x".repeat(byte_count));
        let handler_result = HandlerResult { drafts: Vec::new(), state_token: 2, snapshot };
        let output = harness.send_report(&task, Report::Handled(handler_result));
        let is_rejected = matches!(
            &output.reply,
            Ok(Reply::Status(ReportStatus::Rejected(reason))) if reason.contains("snapshot")
        );
        assert_eq!(is_rejected, byte_count > MAX_SNAPSHOT_BYTES);
    }
}
