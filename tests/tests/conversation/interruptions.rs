//! Interruptions that need more than one transaction.

use futures::TryStreamExt;
use runlog_sdk::{catalog::OutcomeKind, v1::OnBusy};
use runlog_tests::{read_event_data, wait_for_events};
use serde_json::json;

use super::{Fixture, submit_text};

/// The kernel interrupts at most 256 children in one transition.
const CHILD_COUNT: usize = 266;

#[tokio::test]
async fn interrupt_reaches_more_children_than_one_transition_processes() {
    let fixture = Fixture::start("{}").await;
    let question = json!({"id": "ask", "tool": "ask_user", "args": {"question": "Which?"}});
    let child = json!({"algorithm": "workflow", "ask_user": true, "nodes": [question]});
    let map = json!({
        "id": "each", "over": json!(vec![0; CHILD_COUNT]).to_string(),
        "max_parallel": CHILD_COUNT, "input": "go", "agent": child,
    });
    let agent = json!({"name": "desk", "algorithm": "workflow", "nodes": [map]});
    let session = fixture.create_session(&agent.to_string()).await;
    let turn = session.send("Hello.").await.unwrap();
    wait_for_events(&turn.run, "aaa.child.started", CHILD_COUNT).await;

    fixture.client.put_agent(super::AGENT).await.unwrap();
    submit_text(&session, "Stop.", OnBusy::Interrupt).await;
    assert_eq!(turn.reply().await.unwrap().kind, OutcomeKind::Cancelled);
    assert_eq!(read_event_data(&turn.run, "aaa.child.completed").await.len(), CHILD_COUNT);
    assert!(session.run().questions().try_next().await.unwrap().is_none());
}
