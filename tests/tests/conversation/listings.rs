//! Listings of approval requests and questions.

use futures::TryStreamExt;
use runlog_sdk::{Items, v1};
use serde_json::json;

use super::{Fixture, wait_for_approval};

async fn list_amounts(approvals: Items<v1::Approval>) -> Vec<String> {
    approvals.map_ok(|approval| approval.arguments).try_collect().await.unwrap()
}

#[tokio::test]
async fn approvals_are_listed_oldest_first_and_a_session_includes_its_descendants() {
    let mut fixture =
        Fixture::start("tools: {refund: {requires_approval: true, approval_expiry_s: 3600}}").await;
    let agent = "{name: desk, model: manual/m, algorithm: supervisor, workers: {w: {name: clerk, tools: [refund]}}}";
    let session = fixture.create_session(agent).await;
    let turn = session.send("Refund me.").await.unwrap();
    fixture.take_model_call().await.reply_with_call("delegate_w", json!({"task": "Refund."}));
    fixture.take_model_call().await.reply_with_call("refund", json!({"amount": 0}));
    let approval = wait_for_approval(session.run()).await;
    assert_eq!((&*approval.agent, &*approval.user), ("clerk", "ann"));
    assert_eq!(approval.expires_at.unwrap().seconds - approval.requested_at.unwrap().seconds, 3600);
    // The order of these ids is the reverse of their age.
    for (amount, run_id) in [(1, "z"), (2, "a")] {
        let start =
            fixture.client.start("").definition("{name: other, model: manual/m, tools: [refund]}");
        let run = start.id(run_id).task("Refund.").await.unwrap();
        fixture.take_model_call().await.reply_with_call("refund", json!({"amount": amount}));
        wait_for_approval(&run).await;
    }
    let expected = [0, 1, 2].map(|amount| json!({"amount": amount}).to_string());
    assert_eq!(list_amounts(fixture.client.approvals()).await, expected);
    assert_eq!(list_amounts(turn.run.tree_approvals()).await, expected[..1]);
    assert_eq!(list_amounts(turn.run.approvals()).await, expected[..0]);
    fixture.verify_store().await;
}

#[tokio::test]
async fn user_sees_and_answers_only_their_own_questions() {
    let mut fixture = Fixture::start("{}").await;
    let session = fixture.create_session(super::AGENT).await;
    session.send("Hello.").await.unwrap();
    fixture.take_model_call().await.reply_with_call("ask_user", json!({"question": "Which?"}));
    let question = super::wait_for_question(session.run()).await;
    for (user, is_owner) in [("eve", false), ("ann", true)] {
        let client = fixture.client.for_user(user);
        let questions: Vec<_> = client.questions().try_collect().await.unwrap();
        assert_eq!(questions.len(), usize::from(is_owner));
        assert_eq!(
            client.run(&question.run_id).answer(&question.call_id, "A1").await.is_ok(),
            is_owner
        );
    }
    let error =
        fixture.client.run(&question.run_id).answer(&question.call_id, "B2").await.unwrap_err();
    assert!(error.to_string().contains(r#"was answered already by "ann""#), "{error}");
}
