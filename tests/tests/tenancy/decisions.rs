//! Tests what the scope `approve` can read, and the decisions that `GetDecision` reports.

use futures::TryStreamExt;
use runlog_sdk::{Client, Code, v1};
use runlog_tests::wait_for_events;
use serde_json::{Value, json};

use crate::tenancy::{Fixture, start_gated_run, start_worker_and_put_agent};

async fn get_only_approval(client: &Client) -> v1::Approval {
    let response = client.engine().list_approvals(v1::ListApprovalsRequest::default()).await;
    let [approval] = response.unwrap().into_inner().approvals.try_into().unwrap();
    approval
}

async fn get_decision(client: &Client, approval: &v1::Approval) -> v1::GetDecisionResponse {
    let v1::Approval { run_id, call_id, seq, .. } = approval.clone();
    let request = v1::GetDecisionRequest { run_id, call_id, seq };
    client.engine().get_decision(request).await.unwrap().into_inner()
}

async fn read_payload(client: &Client, run_id: &str, seq: u64) -> Result<Value, Code> {
    let request = v1::ReadPayloadRequest { run_id: run_id.into(), seq };
    let response = client.engine().read_payload(request).await.map_err(|error| error.code())?;
    let chunks = response.into_inner().map_ok(|response| response.chunk);
    Ok(serde_json::from_slice(&chunks.try_concat().await.unwrap()).unwrap())
}

#[tokio::test]
async fn an_approver_reads_only_a_pending_request_and_its_decision() {
    let fixture = Fixture::new(json!({})).await;
    let (acme, approver) = (fixture.create_client("acme"), fixture.create_client("approve"));
    let _worker = start_worker_and_put_agent(&acme).await;

    let (run, call_id) = start_gated_run(&acme, "denied").await;
    let approval = get_only_approval(&approver).await;
    let decision = get_decision(&approver, &approval).await;
    assert_eq!((decision.pending, decision.event), (true, None));
    assert_eq!(read_payload(&approver, "denied", approval.seq).await.unwrap()["name"], "gated");
    for seq in 0..approval.seq {
        assert_eq!(read_payload(&approver, "denied", seq).await, Err(Code::PermissionDenied));
    }
    run.deny(call_id, "too much").await.unwrap();
    let decision = get_decision(&approver, &approval).await;
    let event = decision.event.unwrap();
    assert_eq!((decision.pending, &*event.r#type), (false, "aaa.approval.denied"));
    let data: Value = serde_json::from_str(&event.data).unwrap();
    assert_eq!((&data["by"], &data["reason"]), (&json!("acme"), &json!("too much")));
    assert_eq!(read_payload(&approver, "denied", approval.seq).await, Err(Code::PermissionDenied));

    let (run, _) = start_gated_run(&acme, "cancelled").await;
    let approval = get_only_approval(&approver).await;
    run.cancel("").await.unwrap();
    wait_for_events(&run, "aaa.run.completed", 1).await;
    let expected_decision =
        v1::GetDecisionResponse { pending: false, event: None, run_status: "cancelled".into() };
    assert_eq!(get_decision(&approver, &approval).await, expected_decision);
}
