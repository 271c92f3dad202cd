//! The decisions of each built-in algorithm.

use serde_json::{Value, json};

use super::harness::{Harness, SECOND};

fn get_outcome_value(harness: &Harness) -> Value {
    harness.get_last_event("run.completed")["value"].take()
}

#[test]
fn tool_loop_waits_for_all_parallel_calls_and_stops_at_max_turns() {
    let mut harness = Harness::new();
    harness.start_run("{tools: [pay, read], max_turns: 2}").assert_ok();
    harness.reply_with_calls(&["pay", "read"]).assert_events(
        "llm.completed tool.requested/pay tool.requested/read tool.started/pay tool.started/read",
    );
    harness.complete_task("read", json!(1)).assert_events("tool.completed/read");
    harness.complete_task("pay", json!(2)).assert_events("tool.completed/pay llm.requested");
    harness.reply_with_calls(&["pay"]).assert_events("llm.completed run.completed/no_solution");
}

#[test]
fn react_parses_an_action_and_a_final_answer() {
    let mut harness = Harness::new();
    harness
        .start_run("{algorithm: react, tools: [read]}")
        .assert_events("run.started llm.requested");
    harness
        .reply_with_text("Thought: look\nAction: read\nAction Input: {\"page\": 7}")
        .assert_events("llm.completed tool.requested/read tool.started/read");
    assert_eq!(harness.get_last_event("tool.requested")["arguments"], json!({"page": 7}));
    harness
        .complete_task("read", json!("seven"))
        .assert_events("tool.completed/read llm.requested");
    assert!(harness.tasks[0].get_request().contains("Observation: seven"));
    harness.reply_with_text("Final Answer: 7").assert_events("llm.completed run.completed/success");
    assert_eq!(get_outcome_value(&harness), json!({"text": "7", "turns": 2}));
}

#[test]
fn generator_critic_revises_with_the_feedback() {
    let mut harness = Harness::new();
    harness.start_run("algorithm: generator_critic").assert_events("run.started llm.requested/gen");
    harness.reply_with_text("draft").assert_events("llm.completed llm.requested/critic");
    harness
        .reply_with_text(r#"{"ok": false, "feedback": "more detail"}"#)
        .assert_events("llm.completed llm.requested/gen");
    assert!(harness.tasks[0].get_request().contains("more detail"));
    harness.reply_with_text("revision").assert_events("llm.completed llm.requested/critic");
    harness
        .reply_with_text(r#"{"ok": true, "feedback": ""}"#)
        .assert_events("llm.completed run.completed/success");
    assert_eq!(get_outcome_value(&harness), json!({"candidate": "revision", "iterations": 2}));
}

#[test]
fn generate_test_repair_repairs_a_rejected_candidate() {
    let mut harness = Harness::new();
    harness.start_run("{algorithm: generate_test_repair, validator: check}").assert_ok();
    harness.reply_with_text("41").assert_events("llm.completed validate.requested");
    harness
        .complete_task("check", json!({"ok": false, "feedback": "too low"}))
        .assert_events("validate.completed llm.requested/gen");
    assert!(harness.tasks[0].get_request().contains("too low"));
    harness.reply_with_text("42").assert_events("llm.completed validate.requested");
    harness
        .complete_task("check", json!({"ok": true}))
        .assert_events("validate.completed run.completed/success");
    assert_eq!(get_outcome_value(&harness), json!({"candidate": "42", "iterations": 2}));
}

#[test]
fn generate_test_repair_rejects_a_candidate_whose_validator_times_out() {
    let mut harness = Harness::with_config("validators: {check: {timeout_s: 10}}");
    let agent = "{algorithm: generate_test_repair, validator: check, max_iterations: 1}";
    harness.start_run(agent).assert_ok();
    harness.reply_with_text("41").assert_ok();
    harness
        .advance_clock(10 * SECOND)
        .assert_events("validate.completed run.completed/no_solution");
    let reason = harness.get_last_event("run.completed")["reason"].to_string();
    assert!(reason.contains("Timeout"), "{reason}");
}

#[test]
fn self_consistency_returns_the_majority_answer() {
    let mut harness = Harness::new();
    harness
        .start_run("{algorithm: self_consistency, n: 3}")
        .assert_events("run.started llm.requested/s0 llm.requested/s1 llm.requested/s2");
    harness.reply_with_text("Answer: 41").assert_events("llm.completed");
    harness.reply_with_text("Answer: 42").assert_events("llm.completed");
    harness.reply_with_text("Answer: 42").assert_events("llm.completed run.completed/success");
    let expected_value = json!({"answer": "42", "votes": 2, "samples": 3, "agreement": 0.667});
    assert_eq!(get_outcome_value(&harness), expected_value);
}

#[test]
fn router_returns_the_outcome_of_the_selected_route() {
    let mut harness = Harness::new();
    let agent = "{algorithm: router, routes: {orders: {name: orders}, other: {name: other}}}";
    harness.start_run(agent).assert_events("run.started llm.requested/route");
    harness.reply_with_text(r#"{"route": "other"}"#).assert_events(
        "llm.completed child.started route.selected [other] run.started llm.requested",
    );
    harness.reply_with_text("Done.").assert_events(
        "child.completed/success run.completed/success [other] llm.completed run.completed/success",
    );
    assert_eq!(get_outcome_value(&harness)["text"], "Done.");
}

#[test]
fn supervisor_returns_the_result_of_a_delegation_to_its_model() {
    let mut harness = Harness::new();
    harness.start_run("{algorithm: supervisor, workers: {writer: {name: writer}}}").assert_ok();
    harness
        .reply_with_arguments(&[("delegate_writer", json!({"task": "a poem"}))])
        .assert_events("llm.completed child.started [writer] run.started llm.requested");
    harness.reply_with_text("Roses.").assert_events(
        "child.completed/success llm.requested [writer] llm.completed run.completed/success",
    );
    assert!(harness.tasks[0].get_request().contains("Roses."));
}

#[test]
fn supervisor_timeout_overrides_a_later_deadline_of_its_worker() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: supervisor
        timeout_s: 10
        workers: {slow: {name: slow, budget: {deadline_s: 1000}}}";
    harness.start_run(agent).assert_ok();
    harness.reply_with_arguments(&[("delegate_slow", json!({"task": "x"}))]).assert_ok();
    harness.advance_clock(10 * SECOND).assert_events(
        "child.completed/timeout llm.requested [slow] timer.fired/deadline run.completed/timeout",
    );
    assert!(harness.tasks[0].get_request().contains("ended timeout"));
    harness.reply_with_text("Too slow.").assert_events("llm.completed run.completed/success");
}

#[test]
fn plan_and_execute_runs_steps_in_dependency_order() {
    let mut harness = Harness::new();
    harness
        .start_run("{algorithm: plan_and_execute, executor: {name: step}}")
        .assert_events("run.started llm.requested/plan");
    let plan = json!({"steps": [
        {"id": "b", "description": "second", "depends_on": ["a"]},
        {"id": "a", "description": "first", "depends_on": []},
    ]});
    harness.reply_with_text(&plan.to_string()).assert_events(
        "llm.completed plan.created task.started child.started [step] run.started llm.requested",
    );
    harness.reply_with_text("one").assert_events(
        "child.completed/success task.started child.started
         [step] llm.completed run.completed/success [step] run.started llm.requested",
    );
    harness.reply_with_text("two").assert_events(
        "child.completed/success llm.requested/synth [step] llm.completed run.completed/success",
    );
    harness.reply_with_text("Done.").assert_events("llm.completed run.completed/success");
    let expected_results =
        json!({"a": {"text": "one", "turns": 1}, "b": {"text": "two", "turns": 1}});
    assert_eq!(get_outcome_value(&harness), json!({"text": "Done.", "results": expected_results}));
}

#[test]
fn workflow_passes_results_and_skips_a_node_whose_condition_is_false() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: workflow
        nodes:
          - {id: order, tool: read}
          - {id: review, tool: gated, after: [order], when: results.order > 100}
          - {id: refund, tool: pay, after: [order], args: {sum: '${results.order}'}}";
    harness.start_run(agent).assert_events("run.started tool.requested/read tool.started/read");
    harness
        .complete_task("read", json!(42))
        .assert_events("tool.completed/read node.skipped tool.requested/pay tool.started/pay");
    assert_eq!(harness.get_last_event("tool.requested")["arguments"], json!({"sum": 42}));
    harness
        .complete_task("pay", json!("paid"))
        .assert_events("tool.completed/pay run.completed/success");
    assert_eq!(get_outcome_value(&harness), json!({"order": 42, "review": null, "refund": "paid"}));
}

#[test]
fn workflow_map_respects_max_parallel() {
    let mut harness = Harness::new();
    let agent = "{algorithm: workflow, nodes: [{id: each, over: '[1, 2]', max_parallel: 1, tool: read, args: {}}]}";
    harness
        .start_run(agent)
        .assert_events("run.started map.started map.items tool.requested/read tool.started/read");
    harness
        .complete_task("read", json!("a"))
        .assert_events("tool.completed/read tool.requested/read tool.started/read");
    harness
        .complete_task("read", json!("b"))
        .assert_events("tool.completed/read map.results run.completed/success");
    assert_eq!(get_outcome_value(&harness), json!({"each": ["a", "b"]}));
}

#[test]
fn fsm_ignores_a_signal_without_a_transition_and_times_out() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: fsm
        initial: new
        transitions: {new: {shop.paid: paid}, paid: {shop.shipped: done}}
        timeouts: {paid: {after_s: 86400, to: late}}
        terminal: [done, late]";
    harness.start_run(agent).assert_events("run.started");
    harness.send_signal("shop.shipped").assert_events("shop.shipped fsm.ignored");
    harness.send_signal("shop.paid").assert_events("shop.paid fsm.transitioned/paid timer.set");
    harness
        .advance_clock(86_400 * SECOND)
        .assert_events("timer.fired/fsm.timeout fsm.transitioned/late run.completed/success");
}

#[test]
fn fsm_ignores_the_timer_of_a_previous_state() {
    let mut harness = Harness::new();
    let agent = "
        algorithm: fsm
        initial: a
        on_enter: {a: {emit: note.sent, data: {about: '${task}'}}}
        transitions: {a: {note.sent: b}, b: {go: done}}
        timeouts: {a: {after_s: 10, to: late}, b: {after_s: 1000, to: late}}
        terminal: [done, late]";
    harness
        .start_run(agent)
        .assert_events("run.started timer.set note.sent fsm.transitioned/b timer.set");
    assert_eq!(harness.get_last_event("note.sent"), json!({"about": "the task"}));
    harness.advance_clock(10 * SECOND).assert_events("timer.fired/fsm.timeout");
    harness.send_signal("go").assert_events("go fsm.transitioned/done run.completed/success");
    let expected_value = json!({"state": "done", "path": ["a", "b", "done"], "text": "done"});
    assert_eq!(get_outcome_value(&harness), expected_value);
}
