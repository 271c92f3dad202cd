//! Durable functions as a session's agent.

use runlog_sdk::{
    Failure, Group, Json, Worker,
    algorithm::{Context, Prompt, Step},
    catalog::OutcomeKind,
    v1::OnBusy,
};
use runlog_tests::{read_event_types, wait_for_events, with_timeout};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::{Fixture, PendingToolCall, submit_text, wait_for_approval, wait_for_question};

const AGENT: &str = "{name: desk, algorithm: external, model: manual/m, ask_user: true}";

#[tokio::test]
async fn function_is_answered_corrected_steered_and_interrupted() {
    let mut fixture = Fixture::start("{}").await;
    let (sender, mut steps) = mpsc::unbounded_channel();
    let function = move |cx: Context, _: Json| {
        let sender = sender.clone();
        async move {
            let pay = |step: Step, amount: u32| {
                let sender = sender.clone();
                cx.step_with(step, json!({"amount": amount}), |arguments: Value, _| {
                    PendingToolCall::forward(sender, arguments)
                })
            };
            let order = cx.ask_user("Which order?").await?;
            pay(Step::new("pay").requires_approval(), 500).await?;
            cx.ask(Prompt::from(&*order)).await?;
            pay(Step::new("pay"), 1).await?;
            pay(Step::new("pay"), 2).await?;
            Ok::<_, Failure>(())
        }
    };
    let worker = Worker::new(fixture.client.clone()).group(Group::durable("desk", function));
    let _worker = worker.start().await.unwrap();
    let session = fixture.create_session(AGENT).await;
    let turn = session.send("Refund me.").await.unwrap();
    wait_for_question(session.run()).await;
    fixture.server.restart().await;
    session.send("A1").await.unwrap();

    let call_id = wait_for_approval(session.run()).await.call_id;
    submit_text(&session, "To my card.", OnBusy::Steer).await;
    fixture.server.restart().await;
    turn.run.approve_with(&call_id, json!({"amount": 80})).await.unwrap();
    let step = with_timeout("a step", steps.recv()).await.unwrap();
    assert_eq!(step.request, json!({"amount": 80}));
    step.respond(json!("paid"));
    let model_call = fixture.take_model_call().await;
    let [prompt, notice, steering] = model_call.list_texts()[..] else {
        panic!("{:?}", model_call.request)
    };
    assert_eq!((prompt, steering), ("A1", "To my card."));
    assert!(notice.ends_with(r#"these arguments: {"amount":80}"#), "{notice}");
    model_call.reply_with_text("Done.");

    let step = with_timeout("a step", steps.recv()).await.unwrap();
    submit_text(&session, "Stop.", OnBusy::Interrupt).await;
    fixture.server.restart().await;
    step.respond(json!("paid"));
    assert_eq!(turn.reply().await.unwrap().kind, OutcomeKind::Cancelled);
    let event_types = read_event_types(&turn.run).await;
    let expected =
        ["tool.started", "runlog.run.interrupted", "tool.completed", "run.cancel", "run.completed"];
    assert_eq!(event_types[event_types.len() - expected.len()..], expected);
    wait_for_events(session.run(), "aaa.session.message", 2).await;
    fixture.verify_store().await;
}
