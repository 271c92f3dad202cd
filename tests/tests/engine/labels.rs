//! Labels, and the filters of `runs`.

use std::time::SystemTime;

use futures::TryStreamExt;
use runlog_sdk::{
    Client, Code,
    catalog::{Outcome, OutcomeKind},
    v1,
};
use runlog_tests::{TestEnvironment, mock_model};
use serde_json::{Value, json};

use crate::engine::{Fixture, get_error_reason, sleep_ms};

/// The rows of `runlog runs FLAGS`, sorted by id.
async fn list_rows(environment: &TestEnvironment, flags: &str) -> Vec<Value> {
    let args = Vec::from_iter(["runs", "--json"].into_iter().chain(flags.split_whitespace()));
    let stdout = environment.get_stdout(&args).await;
    let mut rows: Vec<Value> = stdout.lines().map(|line| line.parse().unwrap()).collect();
    rows.sort_by_key(|row| row["run_id"].to_string());
    rows
}

async fn list_ids(environment: &TestEnvironment, flags: &str) -> String {
    let rows = list_rows(environment, flags).await;
    Vec::from_iter(rows.iter().map(|row| row["run_id"].as_str().unwrap())).join(" ")
}

#[tokio::test]
async fn labels_select_runs_through_forks_export_and_erasure() {
    let fixture = Fixture::new().await;
    let start = |id| fixture.build_hanging_run().id(id);
    let first_run = start("a").label("order", "A=1").label("batch", "x").await.unwrap();
    start("a-child").parent("a").await.unwrap();
    start("b").label("order", "B").label("batch", "x").await.unwrap();
    start("c").await.unwrap();
    first_run.fork(0).id("a-fork").await.unwrap();
    let failure = Outcome::because(OutcomeKind::Failed, "node x: AuthError: wrong key");
    fixture.client.run("b").complete(failure).await.unwrap();
    assert_eq!(get_error_reason(start("a").label("order", "other").await), "RUN_EXISTS");
    let error = start("d").parent("a").label("order", "other").await.unwrap_err();
    assert!(error.to_string().contains("its parent's labels"), "{error}");
    fixture.verify_store().await;

    let copy = TestEnvironment::create();
    copy.write_file("export.jsonl", fixture.environment.get_stdout(&["export"]).await);
    copy.get_stdout(&["import", "export.jsonl"]).await;
    for environment in [&fixture.environment, &copy] {
        for (flags, expected_ids) in [
            ("--label order=A=1", "a a-child a-fork"),
            ("--label batch=x --roots", "a a-fork b"),
            ("--label batch=x --label order=B", "b"),
            ("--label order=A", ""),
            ("--error AuthError", "b"),
        ] {
            assert_eq!(list_ids(environment, flags).await, expected_ids, "{flags}");
        }
    }
    let rows = list_rows(&copy, "--label order=A=1").await;
    assert_eq!(rows[2]["labels"], json!({"batch": "x", "order": "A=1"}));
    assert_eq!(rows[2]["forked_from"], "a");

    fixture.environment.get_stdout(&["erase", "a", "--force"]).await;
    assert_eq!(list_ids(&fixture.environment, "--label batch=x").await, "b");
    assert!(!fixture.environment.get_stdout(&["export"]).await.contains("A=1"));
    fixture.verify_store().await;
}

async fn list_runs(client: &Client, request: v1::ListRunsRequest) -> Vec<v1::Run> {
    client.runs(v1::ListRunsRequest { page_size: 1, ..request }).try_collect().await.unwrap()
}

#[tokio::test]
async fn since_is_inclusive_and_until_is_exclusive() {
    let fixture = Fixture::new().await;
    for _ in 0..4 {
        fixture.build_hanging_run().await.unwrap();
        sleep_ms(2).await;
    }
    let runs = list_runs(&fixture.client, Default::default()).await;
    let (future, epoch) = (SystemTime::now() + runlog_tests::TIMEOUT, SystemTime::UNIX_EPOCH);
    for (since, until, expected_runs) in [
        (runs[2].started_at, runs[0].started_at, &runs[1..3]),
        (None, runs[2].started_at, &runs[3..]),
        (runs[0].started_at, runs[2].started_at, &[]),
        (None, Some(epoch.into()), &[]),
        (Some(epoch.into()), Some(future.into()), &runs),
    ] {
        let request = v1::ListRunsRequest { since, until, ..Default::default() };
        let actual_runs = list_runs(&fixture.client, request).await;
        let get_ids = |runs: &[v1::Run]| Vec::from_iter(runs.iter().map(|run| run.run_id.clone()));
        assert_eq!(get_ids(&actual_runs), get_ids(expected_runs), "{since:?} {until:?}");
    }
}

#[tokio::test]
async fn turns_inherit_labels_and_invalid_labels_are_rejected() {
    let fixture = Fixture::new().await;
    let session = fixture.client.create_session(v1::CreateSessionRequest {
        definition: mock_model::build_agent_definition(&[]),
        labels: [("ticket".into(), "17".into())].into(),
        ..Default::default()
    });
    let turn = session.await.unwrap().send("[]").await.unwrap();
    assert_eq!(turn.run.state().await.unwrap().labels["ticket"], "17");

    let start = || fixture.build_hanging_run();
    for (builder, expected_message) in [
        (start().label("a=b", "c"), "label key"),
        (start().label("a", "\n"), "control character"),
        (start().label("a", "x".repeat(257)), "over the limit of 256"),
        ((0..17).fold(start(), |builder, index| builder.label(index.to_string(), "")), "16 labels"),
    ] {
        let error = builder.await.unwrap_err();
        assert_eq!(error.code(), Code::InvalidArgument);
        assert!(error.to_string().contains(expected_message), "{error}");
    }
}
