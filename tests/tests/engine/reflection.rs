//! Tests a client that discovers the protocol through gRPC reflection.

use runlog_tests::{TestEnvironment, mock_model, process::find_in_path, report_skip, with_timeout};
use serde_json::{Value, json};

#[tokio::test]
async fn grpcurl_starts_and_watches_a_run() {
    if find_in_path("grpcurl").is_none() {
        return report_skip("reflection", "grpcurl is not on PATH");
    }
    let environment = TestEnvironment::create();
    let server = environment.start_server().await;
    let _worker = environment.start_worker(&server.url, "worker", 15_000).await;
    let call_method = async |method: &str, request: Value| -> Vec<Value> {
        let mut grpcurl = tokio::process::Command::new("grpcurl");
        grpcurl.args([
            "-plaintext",
            "-d",
            &request.to_string(),
            &server.url["http://".len()..],
            method,
        ]);
        let output = with_timeout("grpcurl", grpcurl.output()).await.unwrap();
        assert!(output.status.success(), "{output:?}");
        serde_json::Deserializer::from_slice(&output.stdout)
            .into_iter()
            .map(Result::unwrap)
            .collect()
    };
    assert_eq!(
        call_method("grpc.health.v1.Health/Check", json!({})).await,
        [json!({"status": "SERVING"})]
    );
    call_method(
        "runlog.v1.Engine/PutAgent",
        json!({"definition": mock_model::build_agent_definition(&["once"])}),
    )
    .await;
    let input = json!({"task": json!([[["once", {"label": "x"}]]]).to_string()}).to_string();
    call_method(
        "runlog.v1.Engine/StartRun",
        json!({"agent": "pseudo", "run_id": "r1", "input": input}),
    )
    .await;
    let watch_responses = call_method("runlog.v1.Engine/WatchRun", json!({"run_id": "r1"})).await;
    let events: Vec<_> = watch_responses
        .iter()
        .filter_map(|response| response["events"].as_array())
        .flatten()
        .collect();
    assert_eq!((events.len(), &events[8]["id"]), (9, &json!("r1:completed")));
    assert!(events[8]["data"].as_str().unwrap().contains("did x"));
}
