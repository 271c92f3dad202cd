//! One conversation uses every feature, and the server is killed after each step of it.

use runlog_sdk::{
    catalog::OutcomeKind,
    v1::{MessageStatus, OnBusy},
};
use runlog_tests::{read_event_data, wait_for_events};
use serde_json::{Value, json};

use super::{AGENT, CONFIG, Fixture, submit_text, wait_for_approval, wait_for_question};

impl Fixture {
    /// Waits for event number `count` of this type in `run_id`, and then kills the server.
    async fn kill_after(&mut self, run_id: &str, event_type: &str, count: usize) {
        wait_for_events(&self.client.run(run_id), event_type, count).await;
        self.server.restart().await;
    }
}

#[tokio::test]
async fn every_feature_survives_a_kill_after_each_step() {
    let mut fixture = Fixture::start(CONFIG).await;
    let agent = AGENT.replace('}', ", output_schema: {type: object, required: [done]}}");
    let session = fixture.create_session(&agent).await;
    let first_turn = session.send("Refund me.").await.unwrap();
    let model_call = fixture.take_model_call().await;
    fixture.server.restart().await;

    let steering = submit_text(&session, "To my card.", OnBusy::Unspecified).await;
    assert_eq!(steering.status, MessageStatus::Queued);
    fixture.server.restart().await;
    model_call.reply_with_call("ask_user", json!({"question": "Which order?"}));
    fixture.kill_after("s:t0", "runlog.question.asked", 1).await;
    assert_eq!(wait_for_question(session.run()).await.question, "Which order?");
    // Each message is sent again, as by a client that has lost the response.
    for _ in 0..2 {
        assert_eq!(
            submit_text(&session, "A1", OnBusy::Unspecified).await.status,
            MessageStatus::Answered
        );
        fixture.server.restart().await;
    }
    assert_eq!(
        submit_text(&session, "To my card.", OnBusy::Unspecified).await.status,
        MessageStatus::Steered
    );
    assert_eq!(steering.turn().await.unwrap().number, 0);

    let model_call = fixture.take_model_call().await;
    assert_eq!(model_call.list_texts(), ["Refund me.", "A1", "To my card."]);
    model_call.reply_with_call("refund", json!({"amount": 500}));
    fixture.kill_after("s:t0", "aaa.approval.requested", 1).await;
    let call_id = wait_for_approval(session.run()).await.call_id;
    first_turn.run.approve_with(&call_id, json!({"amount": 80})).await.unwrap();
    let refund_call = fixture.take_refund_call().await;
    assert_eq!(refund_call.request, json!({"amount": 80}));
    fixture.server.restart().await;
    first_turn.run.approve_with(&call_id, json!({"amount": 80})).await.unwrap();
    let follow_up = submit_text(&session, "Also B2.", OnBusy::Enqueue).await;
    fixture.server.restart().await;
    refund_call.respond(json!("paid"));
    fixture.kill_after("s:t0", "aaa.tool.completed", 2).await;

    fixture.take_model_call().await.reply_with_text("Done!");
    fixture.kill_after("s:t0", "aaa.llm.completed", 3).await;
    fixture.take_model_call().await.reply_with_text(r#"{"done": true}"#);
    // This kill races with the job that starts the queued turn.
    let outcome = first_turn.run.result().await.unwrap();
    fixture.server.restart().await;
    assert_eq!(outcome.value.decode::<Value>().unwrap()["output"], json!({"done": true}));

    fixture.take_model_call().await.reply_with_call("refund", json!({"amount": 10}));
    let refund_call = fixture.take_refund_call().await;
    let interruption = submit_text(&session, "Stop.", OnBusy::Interrupt).await;
    fixture.kill_after("s:t1", "runlog.run.interrupted", 1).await;
    refund_call.respond(json!("paid again"));
    let second_reply = follow_up.turn().await.unwrap().reply().await.unwrap();
    assert_eq!((second_reply.turn, second_reply.kind), (1, OutcomeKind::Cancelled));
    fixture.server.restart().await;

    let model_call = fixture.take_model_call().await;
    let expected = [
        "Refund me.",
        "A1",
        "To my card.",
        "[A person changed the arguments of this call to {\"amount\":80}]\npaid",
        r#"{"done": true}"#,
        "Also B2.",
        "paid again",
        "[This turn ended as cancelled: a new message interrupted the turn]",
        "Stop.",
    ];
    assert_eq!(model_call.list_texts(), expected);
    model_call.reply_with_text(r#"{"done": false}"#);
    assert_eq!(
        interruption.turn().await.unwrap().reply().await.unwrap().kind,
        OutcomeKind::Success
    );
    assert_eq!(read_event_data(session.run(), "aaa.session.message").await.len(), 3);
    assert!(fixture.model_calls.is_empty() && fixture.refund_calls.is_empty());
    fixture.verify_store().await;

    fixture
        .environment
        .write_file("s.jsonl", fixture.get_stdout(&["export", "--whole", "s"]).await);
    assert!(fixture.get_stdout(&["replay", "s.jsonl"]).await.starts_with("s: the same"));
}

#[tokio::test]
async fn question_expires_across_a_kill() {
    let mut fixture = Fixture::start(CONFIG).await;
    let session = fixture.create_session(&AGENT.replace("true", "{expiry_s: 0.3}")).await;
    session.send("Hello.").await.unwrap();
    fixture.take_model_call().await.reply_with_call("ask_user", json!({"question": "Which?"}));
    fixture.kill_after("s:t0", "runlog.question.asked", 1).await;
    let model_call = fixture.take_model_call().await;
    assert_eq!(model_call.list_texts()[1], "QuestionExpired: the user did not answer in time");
    fixture.verify_store().await;
}

#[tokio::test]
async fn queued_message_gets_a_reply_if_its_agent_cannot_run_and_an_error_if_its_session_ends() {
    let mut fixture = Fixture::start(CONFIG).await;
    let session = fixture.create_session(AGENT).await;
    session.send("Hello.").await.unwrap();
    let message = submit_text(&session, "More.", OnBusy::Enqueue).await;
    fixture.client.put_agent(&AGENT.replace("manual", "absent")).await.unwrap();
    fixture.take_model_call().await.reply_with_text("Hi.");
    let reply = message.turn().await.unwrap().reply().await.unwrap();
    assert!(
        reply.reason.unwrap().contains(r#"the turn cannot start: there is no provider "absent""#)
    );
    assert!(fixture.model_calls.is_empty());

    fixture.client.put_agent(AGENT).await.unwrap();
    session.send("Again.").await.unwrap();
    let message = submit_text(&session, "Too late.", OnBusy::Enqueue).await;
    assert_eq!(session.state().await.unwrap().queued_messages, 1);
    session.close().await.unwrap();
    assert!(
        message
            .turn()
            .await
            .unwrap_err()
            .to_string()
            .contains("ended before this message had a turn")
    );
    fixture.verify_store().await;
}
