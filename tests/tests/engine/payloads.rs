//! Tests large, unusual and repeated payloads.

use std::sync::Arc;

use futures::TryStreamExt;
use runlog::node::{ExecutionScope, Node};
use runlog_common::kv::{KeyRange, Store};
use runlog_config::Config;
use runlog_sdk::{Json, Tool, Worker, catalog::OutcomeKind, limits::MAX_PAYLOAD_BYTES, v1};
use runlog_tests::{fdb, mock_model, read_event_data, read_log};
use serde_json::json;

use crate::engine::{CallLog, Fixture, build_declaration, create_echo_tool, wait_for_outcome_kind};

async fn count_stored_bytes(store: &Arc<dyn Store>) -> usize {
    let full_range = KeyRange { begin: Default::default(), end: vec![0xff].into() };
    let rows = store.begin_transaction().await.unwrap().scan(&full_range, 1_000_000).await.unwrap();
    rows.iter().map(|(key, value)| key.len() + value.len()).sum()
}

/// Generates random text that compresses poorly.
fn generate_random_text(length: usize) -> String {
    (0..length).map(|_| rand::random_range('a'..='z')).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn r8_stored_bytes_grow_with_new_content_only() {
    let directory = tempfile::tempdir().unwrap();
    let store = fdb::get_cluster_file().map_or_else(
        || runlog_store::open_embedded(directory.path()),
        |file| runlog_store::open_fdb(file, "r8"),
    );
    let store = store.unwrap();
    let node =
        Node::start(store.clone(), Arc::new(Config::default()), ExecutionScope::All).await.unwrap();
    let names: Vec<String> = (0..40).map(|n| format!("tool{n}")).collect();
    let build_tool = |name: &String| {
        Tool::raw(
            v1::ToolDeclaration {
                description: generate_random_text(500),
                ..build_declaration(name)
            },
            |arguments, _| async { Ok(arguments) },
        )
    };
    let worker = names.iter().map(build_tool).fold(Worker::new(node.client()), Worker::tool);
    let _worker = worker.provider(mock_model::create_provider()).start().await.unwrap();
    let system = generate_random_text(100_000);
    let agent = json!({"name": "big", "model": mock_model::MODEL, "system": system, "tools": names, "max_turns": 1_000});
    node.client().put_agent(agent.to_string()).await.unwrap();

    let mut added_bytes = Vec::new();
    for turn_count in [0, 200, 400] {
        let initial_bytes = count_stored_bytes(&store).await;
        let task = json!(vec![json!([["tool0", {}]]); turn_count]).to_string();
        let run = node.client().start("big").task(task).await.unwrap();
        assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
        added_bytes.push(count_stored_bytes(&store).await - initial_bytes);
        let first_request =
            runlog_tests::parse_data(&run.read(1, &[]).try_next().await.unwrap().unwrap());
        assert_eq!(first_request["request"]["messages"][0]["content"], system);
        assert_eq!(first_request["request"]["tools"].as_array().unwrap().len(), 40);
    }
    assert!(
        added_bytes[1] < 200 * 1_600 && added_bytes[2] < 400 * 1_600,
        "bytes stored: {added_bytes:?}"
    );
}

#[tokio::test]
async fn r9_valid_json_survives_exactly_and_other_output_becomes_text() {
    let config = r#"
tools:
  nan: {command: [printf, '{"mean":NaN}']}
  binary: {command: [printf, 'a\377b']}
"#;
    const UNUSUAL_JSON: &str =
        r#"{"nul":"a\u0000b","big":123456789012345678901234567890.10,"lone":"\ud800","e":1E400}"#;
    let unusual_json_tool =
        Tool::raw(build_declaration("odd"), |_, _| async { Ok(Json::parse(UNUSUAL_JSON)?) });
    let fixture = Fixture::with_config(config, |worker| worker.tool(unusual_json_tool)).await;
    let turns = json!([[["odd", {}], ["echo", {"s": "a\u{0}b"}], ["nan", {}], ["binary", {}]]]);
    let input =
        Json::parse(&format!(r#"{{"task":{},"extra":{UNUSUAL_JSON}}}"#, json!(turns.to_string())))
            .unwrap();
    let agent = mock_model::build_agent_definition(&["odd", "echo", "nan", "binary"]);
    let run = fixture.client.start("").definition(agent).input(&input).await.unwrap();
    assert_eq!(
        mock_model::get_tool_results(&run).await,
        [UNUSUAL_JSON, r#"{"s":"a\u0000b"}"#, r#"{"mean":NaN}"#, "a\u{fffd}b"]
    );
    let events = read_log(&run).await;
    assert!(events[0].data.contains(input.as_str()));
    assert!(
        events.iter().any(|event| event.data.ends_with(&format!(r#""result":{UNUSUAL_JSON}}}"#)))
    );
    fixture.verify_store().await;
}

/// The SDK's client accepts no message over 4 MiB, like any default gRPC client.
#[tokio::test(flavor = "multi_thread")]
async fn r15_a_result_of_10_mb_is_stored_used_and_read_back() {
    let large_result_tool = Tool::raw(build_declaration("big"), |_, _| async {
        Ok(json!("é".repeat(5_000_000)).into())
    });
    let fixture = Fixture::with_config("", |worker| worker.tool(large_result_tool)).await;
    let run = mock_model::start_run(&fixture.client, &["big"], json!([[["big", {}]]])).await;
    assert_eq!(mock_model::get_tool_results(&run).await, ["é".repeat(200)]);
    let request =
        v1::ReadEventsRequest { run_id: run.id().into(), from_seq: 5, ..Default::default() };
    let page = fixture.client.engine().read_events(request).await.unwrap().into_inner();
    assert!(page.events[0].claimed && page.events[0].data == r#"{"$claim":true}"#);
    assert!(
        read_event_data(&run, "aaa.tool.completed").await[0]["result"] == "é".repeat(5_000_000)
    );
    fixture.verify_store().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn r15_500_calls_of_20_kb_fit_in_one_decision() {
    let fixture = Fixture::new().await;
    let calls: Vec<_> =
        (0..500).map(|n| json!(["echo", {"n": n, "text": "x".repeat(20_000)}])).collect();
    let run = mock_model::start_run(&fixture.client, &["echo"], json!([calls])).await;
    let tool_results = mock_model::get_tool_results(&run).await;
    assert!((0..500).all(|n| tool_results[n].starts_with(&format!(r#"{{"n":{n},"#))));
    let results = read_event_data(&run, "aaa.tool.completed").await;
    assert_eq!((results.len(), fixture.get_calls().len()), (500, 500));
    assert!(
        results
            .iter()
            .all(|completion| completion["result"]["text"].as_str().unwrap().len() == 20_000)
    );
    fixture.verify_store().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn r15_exceeding_a_limit_fails_once_with_the_size_and_the_limit() {
    let size = MAX_PAYLOAD_BYTES + 1;
    let config = format!("tools: {{huge: {{command: [head, -c, '{size}', /dev/zero]}}}}");
    let fixture = Fixture::with_config(&config, |worker| {
        worker.tool(create_echo_tool("other", &CallLog::default()))
    })
    .await;
    let run = mock_model::start_run(&fixture.client, &["huge"], json!([[["huge", {}]]])).await;
    let tool_results = mock_model::get_tool_results(&run).await.remove(0);
    assert!(
        tool_results.contains(&size.to_string())
            && tool_results.contains(&MAX_PAYLOAD_BYTES.to_string()),
        "{tool_results}"
    );

    let run = mock_model::start_run(
        &fixture.client,
        &["echo"],
        json!([vec![json!(["echo", {}]); 1_001]]),
    )
    .await;
    let outcome = run.result().await.unwrap();
    assert_eq!(
        outcome.reason.unwrap(),
        "1001 calls and events in one decision is over the limit of 1000"
    );
    assert!(fixture.get_calls().is_empty());
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_request_that_references_a_large_result_is_read_forked_and_scrubbed() {
    let fixture = Fixture::new().await;
    let arguments = json!({"text": format!("\"{}", generate_random_text(20_000))});
    let run =
        mock_model::start_run(&fixture.client, &["echo"], json!([[["echo", arguments]]])).await;
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    let log = read_log(&run).await;
    let last_request = log.iter().rfind(|event| event.r#type == "aaa.llm.requested").unwrap();
    let fork = run.fork(last_request.seq).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&fork).await, OutcomeKind::Success);
    for run in [&run, &fork] {
        let requests = read_event_data(run, "aaa.llm.requested").await;
        assert!(
            requests[1]["conv"]["delta"][0]["content"].as_str() == Some(&arguments.to_string())
        );
    }
    fixture.verify_store().await;
    run.erase(Default::default()).await.unwrap();
    assert!(read_log(&run).await.iter().all(|event| event.data.len() < 1_000));
    fixture.verify_store().await;
}
