//! Messages that arrive during a turn: `on_busy`, and answers to questions.

use runlog_common::error::ErrorReason;
use runlog_proto::{
    catalog::Budget,
    session::{MAX_QUEUED_MESSAGES, OnBusy},
};
use serde_json::{Value, json};

use super::harness::{Harness, LEASE_TTL, Output};

const AGENT: &str = "{name: turn, tools: [pay, read, gated], ask_user: true, on_busy: enqueue}";
const TURN_START: &str = "session.message child.started [turn] run.started llm.requested";
const TURN_CANCELLED: &str = "child.completed/cancelled session.reply/cancelled";

fn start_turn(agent_yaml: &str) -> Harness {
    let mut harness = Harness::new();
    harness.start_session(Budget::default()).assert_ok();
    harness.send_message(agent_yaml, "first", "Hello.").assert_ok();
    harness
}

impl Harness {
    /// Sends `text`, which is also the nonce.
    fn send_text(&mut self, text: &str, on_busy: impl Into<Option<OnBusy>>) -> Output {
        self.send_message_with(AGENT, text, text, on_busy.into())
    }

    /// The text of each message that the oldest model task adds to its conversation.
    fn list_new_texts(&self) -> Vec<String> {
        let task = self.tasks.iter().find(|task| task.get_name() == "model").unwrap();
        let data: Value = serde_json::from_str(task.get_request()).unwrap();
        let messages = data["conv"]["delta"].as_array().or(data["request"]["messages"].as_array());
        Vec::from_iter(
            messages.unwrap().iter().map(|message| message["content"].as_str().unwrap().into()),
        )
    }
}

#[test]
fn enqueued_messages_start_turns_in_order() {
    let mut harness = start_turn(AGENT);
    for text in ["a", "b"] {
        harness.send_text(text, None).assert_events("session.queued");
    }
    harness.send_text("a", None).assert_events("");
    harness.send_text("c", OnBusy::Reject).assert_rejected(ErrorReason::SessionBusy);
    harness.reply_with_text("Hi.").assert_ok();
    // No turn is running, but it must not overtake the queue.
    harness.send_text("c", None).assert_events("session.queued");
    for text in ["a", "b", "c"] {
        harness.start_queued_turn(AGENT).assert_events(TURN_START);
        assert_eq!(harness.list_new_texts(), [text]);
        harness.send_text(text, None).assert_events("");
        harness.reply_with_text("Hi.").assert_ok();
    }
    assert_eq!(harness.find_queued_turn_job(), None);
}

#[test]
fn queue_has_a_limit() {
    let mut harness = start_turn(AGENT);
    for index in 0..MAX_QUEUED_MESSAGES {
        harness.send_text(&index.to_string(), None).assert_ok();
    }
    harness.send_text("more", None).assert_rejected(ErrorReason::SessionBusy);
}

#[test]
fn steering_message_joins_the_next_model_request_once() {
    let mut harness = start_turn(AGENT);
    harness.send_text("later", OnBusy::Enqueue).assert_ok();
    harness.send_text("a", OnBusy::Steer).assert_events("session.queued");
    harness.reply_with_calls(&["read"]).assert_ok();
    harness.send_text("b", OnBusy::Steer).assert_ok();
    harness
        .complete_task("read", json!("data"))
        .assert_events("session.steered session.steered [turn] tool.completed/read llm.requested");
    assert_eq!(harness.list_new_texts(), ["data", "a", "b"]);
    harness.send_text("a", OnBusy::Steer).assert_events("");
    harness.reply_with_calls(&["read"]).assert_ok();
    harness.complete_task("read", json!("data")).assert_ok();
    assert_eq!(harness.list_new_texts(), ["data"]);
    harness.reply_with_text("Done.").assert_ok();
    harness.start_queued_turn(AGENT).assert_ok();
    assert_eq!(harness.list_new_texts(), ["later"]);
}

#[test]
fn steering_messages_that_miss_their_turn_start_one_together() {
    let mut harness = start_turn(AGENT);
    for text in ["a", "b"] {
        harness.send_text(text, OnBusy::Steer).assert_ok();
    }
    harness.reply_with_text("Done.").assert_ok();
    harness.start_queued_turn(AGENT).assert_ok();
    assert_eq!(harness.list_new_texts(), ["a", "b"]);
    harness.reply_with_text("Done.").assert_ok();
    assert_eq!(harness.find_queued_turn_job(), None);
    harness.send_text("c", OnBusy::Steer).assert_events(TURN_START);
}

#[test]
fn steering_reaches_the_child_of_a_router() {
    let mut harness = start_turn("{algorithm: router, routes: {a: {tools: [read]}}}");
    harness.send_text("early", OnBusy::Steer).assert_ok();
    harness.reply_with_text(r#"{"route": "a"}"#).assert_ok();
    assert_eq!(harness.list_new_texts(), ["Hello.", "early"]);
    harness.reply_with_calls(&["read"]).assert_ok();
    harness.send_text("late", OnBusy::Steer).assert_ok();
    harness.complete_task("read", json!("data")).assert_ok();
    assert_eq!(harness.list_new_texts(), ["data", "late"]);
}

#[test]
fn interrupt_ends_a_turn_at_once_if_no_side_effect_is_in_flight() {
    let mut harness = start_turn(AGENT);
    harness.reply_with_calls(&["read", "gated"]).assert_ok();
    harness.send_text("stop", OnBusy::Interrupt).assert_events(&format!(
        "session.queued {TURN_CANCELLED} [turn] run.interrupted run.cancel run.completed/cancelled"
    ));
    harness.start_queued_turn(AGENT).assert_events(TURN_START);
}

#[test]
fn interrupt_waits_for_an_at_most_once_call_and_starts_nothing_meanwhile() {
    let mut harness = start_turn(AGENT);
    harness.reply_with_calls(&["pay", "gated", "pay"]).assert_ok();
    harness
        .send_text("stop", OnBusy::Interrupt)
        .assert_events("session.queued [turn] run.interrupted");
    harness.grant_approval(0).assert_events("[turn] approval.granted");
    harness.complete_task("pay", json!("paid")).assert_events("[turn] tool.completed/pay");
    harness.complete_task("pay", json!("paid")).assert_events(&format!(
        "{TURN_CANCELLED} [turn] tool.completed/pay run.cancel run.completed/cancelled"
    ));
    assert!(harness.tasks.is_empty());
}

#[test]
fn interrupt_waits_for_a_descendant_until_its_lease_expires() {
    let mut harness =
        start_turn("{name: turn, algorithm: supervisor, workers: {w: {name: w, tools: [pay]}}}");
    harness.reply_with_arguments(&[("delegate_w", json!({"task": "x"}))]).assert_ok();
    harness.reply_with_calls(&["pay"]).assert_ok();
    harness
        .send_text("stop", OnBusy::Interrupt)
        .assert_events("session.queued [turn] run.interrupted [w] run.interrupted");
    harness.advance_clock(LEASE_TTL).assert_events(&format!(
        "{TURN_CANCELLED} [turn] child.completed/cancelled run.cancel run.completed/cancelled
         [w] tool.failed/OutcomeUnknown run.cancel run.completed/cancelled"
    ));
}

#[test]
fn interrupt_also_ends_the_turns_that_are_queued_before_it() {
    let mut harness = start_turn(AGENT);
    harness.send_text("a", OnBusy::Enqueue).assert_ok();
    harness.send_text("stop", OnBusy::Interrupt).assert_ok();
    harness.start_queued_turn(AGENT).assert_events(&format!(
        "session.message child.started {TURN_CANCELLED}
         [turn] run.started run.interrupted run.cancel run.completed/cancelled"
    ));
    harness.start_queued_turn(AGENT).assert_events(TURN_START);
    assert_eq!(harness.list_new_texts(), ["stop"]);
}

#[test]
fn next_message_answers_the_oldest_question_unless_it_interrupts() {
    let mut harness = start_turn(AGENT);
    let question = ("ask_user", json!({"question": "Which?"}));
    harness.reply_with_arguments(&[question.clone(), question.clone(), question]).assert_ok();
    for (index, on_busy) in [None, Some(OnBusy::Reject)].into_iter().enumerate() {
        let text = format!("answer {index}");
        harness
            .send_text(&text, on_busy)
            .assert_events("session.answered [turn] question.answered tool.completed/ask_user");
        harness.send_text(&text, on_busy).assert_events("");
        assert_eq!(
            harness.list_call_ids("question.answered")[index],
            harness.list_call_ids("question.asked")[index]
        );
    }
    harness.send_text("stop", OnBusy::Interrupt).assert_ok();
    assert_eq!(harness.get_last_event("session.reply")["kind"], "cancelled");
}
