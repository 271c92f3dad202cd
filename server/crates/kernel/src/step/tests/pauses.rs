//! Pausing and resuming, and budgets that pause their run.

use runlog_common::error::ErrorReason;
use runlog_proto::{
    catalog::{Budget, Ledger, PauseReason},
    v1::task::Kind,
};
use serde_json::json;

use super::harness::{Harness, Output, ROOT_ID, SECOND, build_run_key};
use crate::{Command, ControlAction, Transition, state::paused_agents};

const PARENT_AGENT: &str =
    "{algorithm: workflow, nodes: [{id: a, agent: {name: child, tools: [pay]}}]}";

impl Harness {
    fn control_run(&mut self, run_id: &str, action: ControlAction) -> Output {
        self.apply(Command::Control { run: build_run_key(run_id), action, by: None })
    }

    fn pause_root(&mut self) -> Output {
        self.control_run(ROOT_ID, ControlAction::Pause)
    }

    fn resume_root(&mut self) -> Output {
        self.control_run(ROOT_ID, ControlAction::Resume)
    }

    fn update_budget(&mut self, changes: serde_json::Value) -> Output {
        let changes: Budget = serde_json::from_value(changes).unwrap();
        self.control_run(ROOT_ID, ControlAction::UpdateBudget(changes))
    }
}

#[test]
fn pause_lets_an_attempt_finish_and_starts_no_other() {
    let mut harness = Harness::new();
    harness.start_run("tools: [pay]").assert_ok();
    harness.pause_root().assert_events("run.paused");
    harness.pause_root().assert_events("");
    harness.reply_with_calls(&["pay"]).assert_events("llm.completed tool.requested/pay");
    harness.send_signal("acme.note").assert_events("acme.note");
    harness.set_timer("later", SECOND).assert_ok();
    harness.advance_clock(3_600 * SECOND).assert_events("timer.fired/later");
    assert!(harness.tasks.is_empty());
    harness.resume_root().assert_events("run.resumed tool.started/pay");
    harness.resume_root().assert_events("");
}

#[test]
fn queued_call_is_not_leased_while_its_run_is_paused() {
    let mut harness = Harness::new();
    harness.host.has_free_slot = false;
    harness.start_run("{}").assert_ok();
    harness.pause_root().assert_ok();
    harness.dispatch_queued_calls().assert_events("");
    assert!(harness.tasks.is_empty());
    harness.resume_root().assert_ok();
    harness.reply_with_text("Done.").assert_events("llm.completed run.completed/success");
}

#[test]
fn child_continues_only_when_it_and_its_ancestors_are_resumed() {
    let mut harness = Harness::new();
    harness.start_run(PARENT_AGENT).assert_ok();
    let child_id = harness.runs[1].key.id.clone();
    harness.pause_root().assert_ok();
    harness.reply_with_calls(&["pay"]).assert_events("[child] llm.completed tool.requested/pay");
    harness.control_run(&child_id, ControlAction::Resume).assert_rejected(ErrorReason::RunPaused);
    harness.control_run(&child_id, ControlAction::Pause).assert_ok();
    harness.resume_root().assert_events("run.resumed");
    harness
        .control_run(&child_id, ControlAction::Resume)
        .assert_events("[child] run.resumed tool.started/pay");
}

#[test]
fn resume_releases_more_calls_than_fit_in_one_transition() {
    let call_count = crate::MAX_WORK_UNITS / 4 + 3;
    let mut harness = Harness::new();
    harness.start_run("tools: [read]").assert_ok();
    harness.pause_root().assert_ok();
    harness.reply_with_calls(&vec!["read"; call_count]).assert_ok();
    harness.resume_root().assert_ok();
    assert_eq!(harness.tasks.len(), call_count);
    assert!(!harness.get_root().record.is_resuming);
}

#[test]
fn paused_tree_can_be_cancelled_and_then_not_paused() {
    let mut harness = Harness::new();
    harness.start_run(PARENT_AGENT).assert_ok();
    harness.pause_root().assert_ok();
    harness.reply_with_calls(&["pay"]).assert_ok();
    harness.cancel_run(ROOT_ID).assert_ok();
    assert_eq!(harness.get_root().record.pause, None);
    harness.pause_root().assert_rejected(ErrorReason::RunEnded);
}

#[test]
fn new_child_of_a_paused_agent_starts_paused() {
    let mut harness = Harness::new();
    let pause_agent = |buffer: &mut _| paused_agents::set_paused(buffer, "test", "child", true);
    harness.store.transact(pause_agent).unwrap();
    harness
        .start_run(PARENT_AGENT)
        .assert_events("run.started child.started [child] run.started run.paused llm.requested");
    assert!(harness.tasks.is_empty());
}

#[test]
fn exhausted_budget_pauses_the_tree_until_it_is_raised() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: workflow
        budget: {max_steps: 1, on_exhausted: pause}
        nodes: [{id: a, agent: {name: child, tools: [pay]}}]";
    harness.start_run(agent).assert_ok();
    harness
        .reply_with_calls(&["pay"])
        .assert_events("run.paused [child] llm.completed tool.requested/pay");
    assert_eq!(harness.get_root().record.pause, Some(PauseReason::Budget));
    harness.resume_root().assert_events("run.resumed run.paused");
    harness
        .update_budget(json!({"max_steps": 2}))
        .assert_events("budget.changed run.resumed [child] tool.started/pay");
    harness
        .complete_task("pay", json!(1))
        .assert_events("run.paused [child] tool.completed/pay llm.requested");
    harness.update_budget(json!({"max_steps": 3})).assert_ok();
    harness.reply_with_text("Done.").assert_ok();
    assert_eq!(harness.get_last_event("run.completed")["kind"], "success");
}

#[test]
fn denial_of_a_call_without_a_reservation_waits_for_the_budget() {
    let mut harness = Harness::new();
    harness.start_run("{tools: [gated], budget: {max_steps: 2, on_exhausted: pause}}").assert_ok();
    harness.reply_with_calls(&["gated"]).assert_ok();
    // Format 3 stored a call in this state when it resumed a restored run.
    let call = harness.get_root().calls[0].clone();
    let result = harness.store.transact(|buffer| {
        let mut transition = Transition::new(buffer, &mut harness.host, harness.now);
        transition.with_run(&build_run_key(ROOT_ID), |run| {
            let mut call = call.clone();
            run.settle_reservation(&mut call, Ledger::default())?;
            run.put_call(call);
            Ok(())
        })
    });
    result.unwrap();
    harness.update_budget(json!({"max_steps": 1})).assert_ok();
    harness.deny_approval(0).assert_events("approval.denied run.paused");
    harness
        .update_budget(json!({"max_steps": 3}))
        .assert_events("budget.changed run.resumed tool.failed/ApprovalDenied llm.requested");
}

#[test]
fn raised_budget_admits_many_waiting_calls_in_few_round_trips() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: workflow
        budget: {max_steps: 1, on_exhausted: pause}
        nodes: [{id: a, over: range(90), max_parallel: 90, agent: {name: child}, input: go}]";
    harness.start_run(agent).assert_ok();
    harness.advance_clock(SECOND).assert_ok();
    harness.reply_with_text("Done.").assert_ok();
    assert_eq!(harness.get_root().record.account.waiter_count, 89);
    harness.update_budget(json!({"max_steps": 90})).assert_ok();
    assert_eq!(harness.get_root().record.account.reserved.steps, 89);
    assert!(harness.store.max_round_count < 32, "{} round trips", harness.store.max_round_count);
}

#[test]
fn raising_the_budget_does_not_end_an_operators_pause() {
    let mut harness = Harness::new();
    harness.start_run("{tools: [pay], budget: {max_steps: 1, on_exhausted: pause}}").assert_ok();
    harness.reply_with_calls(&["pay"]).assert_ok();
    harness.pause_root().assert_events("run.paused");
    harness.update_budget(json!({"max_steps": 5})).assert_events("budget.changed");
    harness.resume_root().assert_events("run.resumed tool.started/pay");
}

#[test]
fn budget_that_pauses_does_not_lower_the_output_limit() {
    let mut harness = Harness::new();
    harness
        .start_run("{params: {max_tokens: 5000}, budget: {max_tokens: 1000, on_exhausted: pause}}")
        .assert_events("run.started llm.requested run.paused");
    harness.update_budget(json!({"max_tokens": 9000})).assert_ok();
    let Some(Kind::Model(task)) = harness.take_task("model").message.kind else { unreachable!() };
    assert_eq!(task.max_output_tokens, 5_000);
}

#[test]
fn budget_change_respects_the_tenants_limit_and_the_spend_so_far() {
    let mut harness = Harness::with_config("limits: {default: {budget: {max_steps: 10}}}");
    harness.start_run("{tools: [pay], budget: {max_steps: 4}}").assert_ok();
    harness.reply_with_calls(&["pay"]).assert_ok();
    harness.update_budget(json!({"max_steps": 1})).assert_error("steps to 2, over max_steps of 1");
    harness.update_budget(json!({"max_cost": 1})).assert_error("without this limit");
    harness.update_budget(json!({"max_steps": 99})).assert_events("budget.changed");
    assert_eq!(harness.get_root().record.budget.max_steps, Some(10));
}

#[test]
fn deadline_can_be_moved_and_passes_while_the_run_is_paused() {
    let mut harness = Harness::new();
    harness.start_run("{tools: [pay], budget: {deadline_s: 5}}").assert_ok();
    harness.pause_root().assert_ok();
    harness.reply_with_calls(&["pay"]).assert_ok();
    harness.update_budget(json!({"deadline_s": 60})).assert_ok();
    harness.advance_clock(59 * SECOND).assert_events("");
    harness.advance_clock(SECOND).assert_events("timer.fired/deadline run.completed/timeout");
}
