//! Calls to `ask_user`, their answers and their expiry.

use serde_json::json;

use super::harness::{Harness, ROOT_ID, SECOND};

fn ask_question(agent_yaml: &str) -> Harness {
    let mut harness = Harness::new();
    harness.start_run(agent_yaml).assert_ok();
    harness
        .reply_with_arguments(&[("ask_user", json!({"question": "Which?", "choices": ["a", "b"]}))])
        .assert_events("llm.completed tool.requested/ask_user question.asked");
    harness
}

#[test]
fn question_waits_with_no_task_or_timer_and_its_answer_is_the_result() {
    let mut harness = ask_question("ask_user: true");
    assert_eq!(harness.get_last_event("question.asked")["choices"], json!(["a", "b"]));
    harness.advance_clock(365 * 86_400 * SECOND).assert_events("");
    assert!(harness.tasks.is_empty());
    assert_eq!(harness.get_root().record.timer_due_at, None);
    harness
        .answer_question(0, "neither")
        .assert_events("question.answered tool.completed/ask_user llm.requested");
    assert_eq!(harness.get_last_event("llm.requested")["conv"]["delta"][0]["content"], "neither");
    harness.answer_question(0, "neither").assert_events("");
    harness.answer_question(0, "b").assert_error(r#"was answered already by "ann""#);
}

#[test]
fn question_can_expire_or_be_cancelled() {
    let mut harness = ask_question("ask_user: {expiry_s: 60}");
    harness.advance_clock(60 * SECOND - 1).assert_events("");
    harness
        .advance_clock(1)
        .assert_events("question.expired tool.failed/QuestionExpired llm.requested");
    harness.answer_question(0, "a").assert_error("expired");

    let mut harness = ask_question("ask_user: true");
    harness.cancel_run(ROOT_ID).assert_ok();
    harness.answer_question(0, "a").assert_error("were cancelled");
}

#[test]
fn invalid_or_unoffered_question_fails_without_waiting() {
    for (agent, arguments, error_type) in [
        ("ask_user: true", json!({"question": ""}), "InvalidArguments"),
        ("ask_user: true", json!({"question": "Which?", "expiry_s": 1}), "InvalidArguments"),
        ("ask_user: false", json!({"question": "Which?"}), "UnknownTool"),
    ] {
        let mut harness = Harness::new();
        harness.start_run(agent).assert_ok();
        harness.reply_with_arguments(&[("ask_user", arguments)]).assert_events(&format!(
            "llm.completed tool.requested/ask_user tool.failed/{error_type} llm.requested"
        ));
    }
}

#[test]
fn workflow_node_asks_with_its_own_expiry() {
    let mut harness = Harness::new();
    let agent = "{algorithm: workflow, ask_user: {expiry_s: 60},
                  nodes: [{id: a, tool: ask_user, args: {question: Which, expiry_s: 5}}]}";
    harness.start_run(agent).assert_events("run.started tool.requested/ask_user question.asked");
    assert_eq!(harness.get_last_event("question.asked")["expiry_ms"], 5_000);
    harness
        .answer_question(0, "a")
        .assert_events("question.answered tool.completed/ask_user run.completed/success");
}
