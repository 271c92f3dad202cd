//! Tests per-tenant limits, and the error details of a rejection.

use std::time::Duration;

use futures::future::join_all;
use runlog_sdk::{Client, Code, WorkerHandle, catalog::Budget, v1};
use runlog_tests::{mock_model, with_timeout};
use serde_json::{Value, json};
use tonic_types::StatusExt;

use crate::tenancy::{Fixture, get_error_reason, start_worker_and_put_agent};

/// Creates a fixture with a client of acme, which has `limits`, and one of globex, which has none.
/// Neither client retries.
async fn create_limited_fixture(limits: Value) -> (Fixture, [Client; 2], [WorkerHandle; 2]) {
    let prices = json!({"api": "worker", "models": {"one": {"price_in_per_mtok": 1000}}});
    let config = json!({"limits": {"tenants": {"acme": limits}}, "providers": {"pseudo": prices}});
    let fixture = Fixture::new(config).await;
    let clients = ["acme", "globex"].map(|key| fixture.create_client(key));
    let workers = [
        start_worker_and_put_agent(&clients[0]).await,
        start_worker_and_put_agent(&clients[1]).await,
    ];
    (fixture, clients.map(|client| client.with_patience(Duration::ZERO)), workers)
}

/// Returns the name of the limit that rejected a call, and the retry delay.
fn get_limit_and_retry_delay<T>(result: runlog_sdk::Result<T>) -> (String, Duration) {
    let error = result.err().expect("the call must be rejected");
    assert_eq!(
        (error.code(), error.reason()),
        (Code::ResourceExhausted, Some("TENANT_LIMIT".into()))
    );
    let details = error.status().get_error_details();
    let limit = details.error_info().unwrap().metadata["limit"].clone();
    assert!(error.to_string().contains(&limit), "{error}");
    (limit, details.retry_info().unwrap().retry_delay.unwrap())
}

#[tokio::test]
async fn requests_over_the_rate_limit_are_rejected_and_workers_continue() {
    let (_fixture, [acme, globex], _workers) =
        create_limited_fixture(json!({"requests_per_s": 0.001, "burst": 3})).await;
    // `put_agent` consumed the first request of the burst.
    let run = acme.start("pseudo").task(r#"[[["echo", {}]]]"#).await.unwrap();
    let request = v1::WaitRunRequest { run_id: run.id().into(), wait_ms: 0 };
    let response = with_timeout("the run to end", acme.engine().wait_run(request)).await.unwrap();
    assert_eq!(response.into_inner().run.unwrap().status, "success");
    let (limit, retry_delay) = get_limit_and_retry_delay(run.state().await);
    assert!(
        limit == "requests_per_s" && (500..=1_000).contains(&retry_delay.as_secs()),
        "{retry_delay:?}"
    );
    for _ in 0..5 {
        assert_eq!(get_error_reason(globex.run("none").state().await), "NOT_FOUND");
    }
}

#[tokio::test]
async fn open_run_limit_applies_to_concurrent_starts() {
    let (mut fixture, [acme, globex], _workers) =
        create_limited_fixture(json!({"max_open_runs": 3})).await;
    let start_run = |client: &Client, n: usize| {
        client.start("pseudo").id(format!("r{n}")).task(r#"[[["gated", {}]]]"#).into_future()
    };
    let mut open_runs: Vec<_> =
        join_all((0..20).map(|n| start_run(&acme, n))).await.into_iter().flatten().collect();
    assert!((1..=3).contains(&open_runs.len()), "{} started", open_runs.len());
    for n in open_runs.len()..3 {
        open_runs.push(start_run(&acme, 100 + n).await.unwrap());
    }
    fixture.server.restart().await;
    let acme = fixture.create_client("acme").with_patience(Duration::ZERO);
    assert_eq!(get_limit_and_retry_delay(start_run(&acme, 200).await).0, "max_open_runs");
    start_run(&acme, open_runs[0].id()[1..].parse().unwrap()).await.unwrap();
    start_run(&globex.with_patience(runlog_tests::TIMEOUT), 200).await.unwrap();
    acme.run(open_runs[0].id()).cancel("").await.unwrap();
    start_run(&acme, 200).await.unwrap();
    fixture.verify_store().await;
}

#[tokio::test]
async fn daily_limit_rejects_new_runs_and_turns() {
    // A reply is 15 tokens, and costs a cent.
    for (limit, value) in [("daily_tokens", json!(40)), ("daily_cost", json!(0.03))] {
        let (_fixture, [acme, globex], _workers) =
            create_limited_fixture(json!({limit: value})).await;
        let settings = v1::CreateSessionRequest { agent: "pseudo".into(), ..Default::default() };
        let session = acme.create_session(settings).await.unwrap();
        let send_message = async |nonce: &str| session.send_with("[]", &[], nonce).await;
        let start_run = |client: &Client, id: &str| client.start("pseudo").id(id).task("[]");
        // A turn counts once, and not again in its session.
        send_message("a").await.unwrap().reply().await.unwrap();
        send_message("b").await.unwrap().reply().await.unwrap();
        mock_model::get_tool_results(&start_run(&acme, "last").await.unwrap()).await;
        let (reported_limit, retry_delay) =
            get_limit_and_retry_delay(start_run(&acme, "more").await);
        assert!(reported_limit == limit && retry_delay <= Duration::from_secs(86_400));
        assert_eq!(get_limit_and_retry_delay(send_message("c").await).0, limit);
        send_message("b").await.unwrap();
        start_run(&acme, "last").await.unwrap();
        start_run(&globex, "more").await.unwrap();
    }
}

#[tokio::test]
async fn run_budget_is_clamped_to_the_tenant_limit() {
    let (fixture, [acme, _], _workers) =
        create_limited_fixture(json!({"budget": {"max_steps": 2, "deadline_s": 900}})).await;
    let task = r#"[[["echo", {}]], [["echo", {}]]]"#;
    let requested_budget =
        Budget { max_steps: Some(100), deadline_s: Some(600.0), ..Budget::default() };
    let run = acme.start("pseudo").task(task).budget(requested_budget).await.unwrap();
    let run = with_timeout("the run to end", run.wait()).await.unwrap();
    let budget = run.budget.unwrap();
    assert_eq!(
        (&*run.status, budget.max_steps, budget.deadline_s),
        ("budget_exceeded", Some(2), Some(600.0))
    );
    let settings = v1::CreateSessionRequest { agent: "pseudo".into(), ..Default::default() };
    let session = acme.create_session(settings).await.unwrap();
    assert_eq!(
        session.send(task).await.unwrap().reply().await.unwrap().kind.to_string(),
        "budget_exceeded"
    );
    assert_eq!(session.run().state().await.unwrap().status, "running");
    fixture.verify_store().await;
}
