//! Guards and redaction check what a person adds to a run.

use runlog_sdk::{
    Erase, Failure, Group, Guard, Json, Worker, WorkerHandle,
    algorithm::{Context, Prompt},
    guard::Finding,
    v1::OnBusy,
};
use runlog_tests::with_timeout;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{
    AGENT, CONFIG, Fixture, PendingCall, submit_text, wait_for_approval, wait_for_question,
};

const WORKER_GUARD_CONFIG: &str = "guards: [{name: manual, stages: [input], worker: true}]";
const INTERRUPTED_TEXT: &str = "[This turn ended as cancelled: a new message interrupted the turn]";

/// The worker of the guard `manual`. The test answers the checks of texts that begin with `Slow`,
/// and the guard allows any other text.
struct ManualGuard {
    checks: mpsc::UnboundedReceiver<PendingCall<String, Finding>>,
    _worker: WorkerHandle,
}

impl ManualGuard {
    async fn start(fixture: &Fixture) -> Self {
        let (sender, checks) = mpsc::unbounded_channel();
        let guard = Guard::new("manual", move |check, _| {
            let sender = sender.clone();
            async move {
                match check.text.starts_with("Slow") {
                    true => PendingCall::<String, Finding>::forward(sender, check.text).await,
                    false => Ok(Finding::allow()),
                }
            }
        });
        let worker = Worker::new(fixture.client.clone()).guard(guard).start().await.unwrap();
        Self { checks, _worker: worker }
    }

    async fn take_check(&mut self) -> PendingCall<String, Finding> {
        with_timeout("a check", self.checks.recv()).await.unwrap()
    }
}

#[tokio::test]
async fn guards_check_corrected_arguments() {
    let guard = "guards: [{name: limit, tool_allowlist: {allowed: [refund], arguments: arguments.amount < 1000}}]";
    let mut fixture = Fixture::start(&format!("{CONFIG}\n{guard}")).await;
    let session = fixture.create_session(AGENT).await;
    let turn = session.send("Refund me.").await.unwrap();
    fixture.take_model_call().await.reply_with_call("refund", json!({"amount": 500}));
    let call_id = wait_for_approval(session.run()).await.call_id;
    let decision = json!({"call_id": call_id, "arguments": {"amount": 5000}});
    turn.run.signal("aaa.approval.granted", decision).await.unwrap();
    let model_call = fixture.take_model_call().await;
    assert!(model_call.list_texts()[1].contains("5000}]\nBlocked"), "{:?}", model_call.request);
    assert!(fixture.refund_calls.is_empty());
    fixture.verify_store().await;
}

#[tokio::test]
async fn answers_and_steering_messages_are_checked_for_the_turn_and_for_the_history() {
    const CARD: &str = "4242424242424242";
    let configs = [
        r"guards: [{name: cards, stages: [input], regex: {card: '\b\d{16}\b'}, action: redact}]",
        r"redaction: {patterns: {card: '\b\d{16}\b'}}",
    ];
    for config in configs {
        let mut fixture = Fixture::start(config).await;
        let session = fixture.create_session(AGENT).await;
        let turn = session.send("Refund me.").await.unwrap();
        submit_text(&session, &format!("Marker one {CARD}"), OnBusy::Steer).await;
        submit_text(&session, "Marker two", OnBusy::Steer).await;
        fixture.take_model_call().await.reply_with_call("ask_user", json!({"question": "Card?"}));
        let question = wait_for_question(session.run()).await;
        turn.run.answer(question.call_id, format!("Marker three {CARD}")).await.unwrap();
        submit_text(&session, "Next.", OnBusy::Enqueue).await;
        for _ in 0..2 {
            let model_call = fixture.take_model_call().await;
            let transcript = model_call.list_texts().join("|");
            assert_eq!(
                (transcript.matches("Marker").count(), transcript.contains(CARD)),
                (3, false),
                "{transcript}"
            );
            model_call.reply_with_text("Done.");
        }
        fixture.client.run("s:t1").wait().await.unwrap();
        turn.run.erase(Erase::default()).await.unwrap();
        assert!(!fixture.get_stdout(&["export"]).await.contains("Marker"));
        fixture.verify_store().await;
    }
}

#[tokio::test]
async fn erasing_a_turn_scrubs_a_large_redaction_on_a_later_page_than_its_message() {
    let config = r"guards: [{name: cards, regex: {card: '\b\d{16}\b'}, action: redact}]";
    let mut fixture = Fixture::start(config).await;
    let function = |cx: Context, _: Json| async move {
        cx.signal::<Value>("desk.ready").await?;
        cx.ask(Prompt::from("Hello.")).await?;
        Ok::<_, Failure>(())
    };
    let worker = Worker::new(fixture.client.clone()).group(Group::durable("desk", function));
    let _worker = worker.start().await.unwrap();
    let session =
        fixture.create_session("{name: desk, algorithm: external, model: manual/m}").await;
    // Its redacted form is long enough to be stored as a blob.
    let text = format!("Marker 4242424242424242 {}", "x".repeat(20_000));
    let turn = session.send(text.as_str()).await.unwrap();
    // A page of an erasure has 16 log values.
    for index in 0..16 {
        submit_text(&session, &format!("Message {index}."), OnBusy::Enqueue).await;
    }
    turn.run.signal("desk.ready", json!({})).await.unwrap();
    fixture.take_model_call().await.reply_with_text("Done.");
    turn.reply().await.unwrap();
    turn.run.erase(Erase::default()).await.unwrap();
    assert!(!fixture.get_stdout(&["export"]).await.contains("Marker"));
    fixture.verify_store().await;
}

#[tokio::test]
async fn guards_check_the_messages_that_are_queued_before_an_interruption() {
    let built_in_guards = r"{name: cards, regex: {card: '\b\d{16}\b'}, action: redact},
        {name: words, denylist: [forbidden]}";
    for worker_guard in ["", ", {name: manual, stages: [input], worker: true}"] {
        let config = format!("guards: [{built_in_guards}{worker_guard}]");
        let mut fixture = Fixture::start(&config).await;
        let _guard = match worker_guard {
            "" => None,
            _ => Some(ManualGuard::start(&fixture).await),
        };
        let session = fixture.create_session(AGENT).await;
        session.send("Hello.").await.unwrap();
        let _first_call = fixture.take_model_call().await;
        submit_text(&session, "Queued.", OnBusy::Enqueue).await;
        submit_text(&session, "A forbidden word.", OnBusy::Enqueue).await;
        submit_text(&session, "Marker 4242424242424242", OnBusy::Steer).await;
        let message = submit_text(&session, "Stop.", OnBusy::Interrupt).await;
        let model_call = fixture.take_model_call().await;
        let expected = [
            ["Hello.", INTERRUPTED_TEXT],
            ["Queued.", INTERRUPTED_TEXT],
            ["[a message that the guards have not checked]", "[This turn ended as cancelled]"],
            ["Marker [REDACTED]", "[This turn ended as cancelled]"],
        ];
        assert_eq!(model_call.list_texts(), [expected.as_flattened(), &["Stop."]].concat());
        model_call.reply_with_text("Done.");
        message.turn().await.unwrap().reply().await.unwrap();
        fixture.verify_store().await;
        fixture.client.run("s:t3").erase(Erase::default()).await.unwrap();
        assert!(!fixture.get_stdout(&["export"]).await.contains("Marker"));
        fixture.verify_store().await;
    }
}

#[tokio::test]
async fn an_interruption_waits_for_the_check_of_a_steering_message() {
    let mut fixture = Fixture::start(WORKER_GUARD_CONFIG).await;
    let mut guard = ManualGuard::start(&fixture).await;
    let session = fixture.create_session(AGENT).await;
    session.send("Hello.").await.unwrap();
    let model_call = fixture.take_model_call().await;
    submit_text(&session, "Slow steering.", OnBusy::Steer).await;
    model_call.reply_with_call("refund", json!({"amount": 1}));
    fixture.take_refund_call().await.respond(json!("paid"));
    let check = guard.take_check().await;
    submit_text(&session, "Stop.", OnBusy::Interrupt).await;
    check.respond(Finding::allow());
    let model_call = fixture.take_model_call().await;
    assert_eq!(
        model_call.list_texts(),
        ["Hello.", "paid", "Slow steering.", INTERRUPTED_TEXT, "Stop."]
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn import_resumes_the_message_check_of_an_interrupted_turn() {
    let mut source = Fixture::start(WORKER_GUARD_CONFIG).await;
    let mut source_guard = ManualGuard::start(&source).await;
    let session = source.create_session(AGENT).await;
    session.send("Hello.").await.unwrap();
    let _first_call = source.take_model_call().await;
    submit_text(&session, "Slow message.", OnBusy::Enqueue).await;
    submit_text(&session, "Stop.", OnBusy::Interrupt).await;
    let _source_check = source_guard.take_check().await;
    source.verify_store().await;

    let mut target = Fixture::start(WORKER_GUARD_CONFIG).await;
    let mut target_guard = ManualGuard::start(&target).await;
    target.environment.write_file("all.jsonl", source.get_stdout(&["export"]).await);
    target.get_stdout(&["import", "all.jsonl", "--resume", "--source-stopped"]).await;
    target_guard.take_check().await.respond(Finding::allow());
    let model_call = target.take_model_call().await;
    assert_eq!(
        model_call.list_texts(),
        ["Hello.", INTERRUPTED_TEXT, "Slow message.", INTERRUPTED_TEXT, "Stop."]
    );
    target.verify_store().await;
}
