//! Forks, imports and erasure of runs that have the events of a conversation.

use runlog_sdk::{Erase, Session, v1::OnBusy};
use runlog_tests::{read_log, wait_for_events};
use serde_json::json;

use super::{AGENT, CONFIG, Fixture, submit_text, wait_for_approval, wait_for_question};

/// Plays a turn with an answer, a steering message and a correction. Each text has `Marker`. The
/// turn is itself a queued message, and is turn 1.
async fn run_marked_turn(fixture: &mut Fixture) -> Session {
    let session = fixture.create_session(AGENT).await;
    session.send("Hello.").await.unwrap();
    let message = submit_text(&session, "Marker task", OnBusy::Enqueue).await;
    // It is long enough to be stored as a blob.
    submit_text(&session, &format!("Marker steering {}", "x".repeat(20_000)), OnBusy::Steer).await;
    fixture.take_model_call().await.reply_with_text("Hi.");
    let turn = message.turn().await.unwrap();
    fixture
        .take_model_call()
        .await
        .reply_with_call("ask_user", json!({"question": "Marker question"}));
    wait_for_question(&turn.run).await;
    session.send("Marker answer").await.unwrap();
    fixture.take_model_call().await.reply_with_call("refund", json!({"amount": 500}));
    let call_id = wait_for_approval(&turn.run).await.call_id;
    turn.run.approve_with(call_id, json!({"amount": 80, "note": "Marker"})).await.unwrap();
    fixture.take_refund_call().await.respond(json!("paid"));
    fixture.take_model_call().await.reply_with_text("Done.");
    turn.reply().await.unwrap();
    session
}

async fn import_export(source: &Fixture) -> Fixture {
    let target = Fixture::start(CONFIG).await;
    target.environment.write_file("all.jsonl", source.get_stdout(&["export"]).await);
    target.get_stdout(&["import", "all.jsonl"]).await;
    target.verify_store().await;
    target.get_stdout(&["import", "all.jsonl", "--resume", "--source-stopped"]).await;
    target
}

#[tokio::test]
async fn fork_continues_from_each_new_event() {
    let mut fixture = Fixture::start(CONFIG).await;
    run_marked_turn(&mut fixture).await;
    let turn = fixture.client.run("s:t1");
    let log = read_log(&turn).await;
    let fork_after = async |event_type: &str| {
        let seq = log.iter().find(|event| event.r#type == event_type).unwrap().seq;
        turn.fork(seq).await.unwrap()
    };

    fork_after("aaa.llm.requested").await;
    let first_call = fixture.take_model_call().await;
    assert!(first_call.list_texts().last().unwrap().starts_with("Marker steering"));

    let fork = fork_after("runlog.question.asked").await;
    fork.answer(wait_for_question(&fork).await.call_id, "Another answer").await.unwrap();
    let second_call = fixture.take_model_call().await;
    assert_eq!(second_call.list_texts().last(), Some(&"Another answer"));

    fork_after("runlog.question.answered").await;
    let third_call = fixture.take_model_call().await;
    assert_eq!(third_call.list_texts().last(), Some(&"Marker answer"));

    let fork = fork_after("aaa.approval.granted").await;
    let approval = wait_for_approval(&fork).await;
    assert!(approval.arguments.contains("80"), "{approval:?}");
    fork.approve(approval.call_id).await.unwrap();
    let refund_call = fixture.take_refund_call().await;
    assert_eq!(refund_call.request["amount"], 80);
    fixture.verify_store().await;
}

#[tokio::test]
async fn erasing_a_turn_removes_its_messages_from_the_session() {
    let mut fixture = Fixture::start(CONFIG).await;
    let session = run_marked_turn(&mut fixture).await;
    fixture.client.run("s:t1").erase(Erase::default()).await.unwrap();
    let export = fixture.get_stdout(&["export"]).await;
    assert!(export.contains("Hello.") && !export.contains("Marker"));
    fixture.verify_store().await;

    let mut target = import_export(&fixture).await;
    target.client.session("s").send("Next.").await.unwrap();
    let model_call = target.take_model_call().await;
    assert_eq!(
        model_call.list_texts(),
        ["Hello.", "Hi.", "[erased]", "[erased]", "[erased]", "Next."]
    );

    session.send("Marker open turn").await.unwrap();
    submit_text(&session, "Marker queued", OnBusy::Enqueue).await;
    fixture.take_model_call().await.reply_with_call("ask_user", json!({"question": "Marker"}));
    wait_for_question(session.run()).await;
    session.run().erase(Erase { force: true, ..Erase::default() }).await.unwrap();
    assert!(!fixture.get_stdout(&["export"]).await.contains("Marker"));
    assert_eq!(fixture.get_stdout(&["questions", "--json"]).await, "");
    fixture.verify_store().await;
}

#[tokio::test]
async fn import_resumes_a_question_a_queue_and_an_interruption() {
    let mut source = Fixture::start(CONFIG).await;
    let session = source.create_session(AGENT).await;
    session.send("Hello.").await.unwrap();
    submit_text(&session, "Steering.", OnBusy::Steer).await;
    submit_text(&session, "Queued.", OnBusy::Enqueue).await;
    source.take_model_call().await.reply_with_call("ask_user", json!({"question": "Which?"}));
    wait_for_question(session.run()).await;

    let mut target = import_export(&source).await;
    let session = target.client.session("s");
    session.send("A1").await.unwrap();
    let model_call = target.take_model_call().await;
    assert_eq!(model_call.list_texts(), ["Hello.", "A1", "Steering."]);
    model_call.reply_with_text("Done.");
    target.take_model_call().await.reply_with_call("refund", json!({"amount": 1}));
    let _refund_call = target.take_refund_call().await;
    submit_text(&session, "Stop.", OnBusy::Interrupt).await;

    let mut last_target = import_export(&target).await;
    let model_call = last_target.take_model_call().await;
    let texts = model_call.list_texts();
    assert_eq!((texts[4], texts[7]), ("Queued.", "Stop."));
    assert!(texts[5].starts_with("OutcomeUnknown"), "{texts:?}");
    wait_for_events(&last_target.client.run("s:t1"), "aaa.run.cancel", 1).await;
    last_target.verify_store().await;
}
