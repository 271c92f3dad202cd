//! A single input cannot exhaust the server's CPU time or memory. No test here depends on elapsed
//! time.

use runlog_sdk::{Run, catalog::OutcomeKind, limits::MAX_PAYLOAD_BYTES, model::ModelReply, v1};
use runlog_tests::{mock_model, read_event_data, with_timeout};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::engine::{Fixture, wait_for_outcome_kind};

async fn start_workflow(fixture: &Fixture, nodes: Value, input: Value) -> Run {
    let agent =
        json!({"name": "w", "algorithm": "workflow", "nodes": nodes, "output": {"done": true}});
    fixture.client.start("").definition(agent.to_string()).input(input).await.unwrap()
}

async fn get_failure_reason(run: &Run) -> String {
    let outcome = with_timeout("the run to end", run.result()).await.unwrap();
    assert_eq!(outcome.kind, OutcomeKind::Failed, "{outcome:?}");
    outcome.reason.unwrap()
}

#[tokio::test]
async fn s7_a_deep_mismatch_under_a_recursive_schema_is_reported_everywhere() {
    let build_branch = |name| json!({"type": "object", "required": [name], "properties": {"child": {"$ref": "#"}}});
    let schema = json!({"anyOf": [build_branch("a"), build_branch("b"), build_branch("c")]});
    let tree = (0..40).fold(json!("wrong"), |child, _| json!({"c": 0, "child": child}));
    let config = json!({
        "tools": {"echo": {"parameters": schema}},
        "validators": {"tree": {"schema": schema}},
        "providers": {"constant": {"api": "worker"}},
    });
    let text = tree.to_string();
    let provider = runlog_sdk::Provider::new("constant", move |_| {
        let mut reply = ModelReply::default();
        reply.response.message.content = Some(text.clone());
        async { Ok(reply) }
    });
    let fixture =
        Fixture::with_config(&config.to_string(), |worker| worker.provider(provider)).await;

    let run = mock_model::start_run(&fixture.client, &["echo"], json!([[["echo", tree]]])).await;
    assert!(mock_model::get_tool_results(&run).await[0].contains("InvalidArguments"));
    assert!(fixture.get_calls().is_empty());

    let node = json!({"id": "n", "model": "constant/m", "prompt": "Go.", "schema": schema});
    let run = start_workflow(&fixture, json!([node]), json!({})).await;
    assert!(get_failure_reason(&run).await.contains("reply: not valid"));

    let agent = json!({"name": "g", "algorithm": "generate_test_repair", "model": "constant/m", "validator": "tree"});
    let run = fixture.client.start("").definition(agent.to_string()).task("Go.").await.unwrap();
    wait_for_outcome_kind(&run).await;
    let verdict = read_event_data(&run, "aaa.validate.completed").await.remove(0);
    assert!(verdict.to_string().contains("$: not valid"), "{verdict}");
    fixture.verify_store().await;
}

#[tokio::test]
async fn s9_step_starts_fewer_items_as_item_cost_increases() {
    let fixture = Fixture::new().await;
    let mut max_step_sizes = Vec::new();
    for range_size in [1, 20_000] {
        let args = json!({"item": "${item}", "size": format!("${{range({range_size}).sum()}}")});
        let node = json!({"id": "n", "over": "range(40)", "max_parallel": 1_000, "tool": "echo", "args": args});
        let run = start_workflow(&fixture, json!([node]), json!({})).await;
        assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
        // The events of one step have the same time.
        let mut events = runlog_tests::read_log(&run).await;
        events.retain(|event| event.r#type == "aaa.tool.requested");
        assert_eq!(events.len(), 40);
        max_step_sizes
            .push(events.chunk_by(|a, b| a.time == b.time).map(<[_]>::len).max().unwrap());
    }
    assert!(max_step_sizes[0] == 40 && max_step_sizes[1] < 20, "{max_step_sizes:?}");
    fixture.verify_store().await;
}

#[tokio::test]
async fn s9_cost_limit_applies_to_all_expressions_of_a_decision() {
    let fixture = Fixture::new().await;
    // Each condition is within the cost limit of one expression, and is charged before it is
    // evaluated.
    let condition = "task.matches(task)";
    let build_node = |n| json!({"id": format!("n{n}"), "when": condition, "tool": "echo"});
    let input = json!({"task": format!("({}", "a".repeat(15_000))});
    let run = start_workflow(&fixture, (0..20).map(build_node).collect(), input).await;
    assert!(get_failure_reason(&run).await.contains("one decision needs more computation"));
    fixture.verify_store().await;
}

#[tokio::test]
async fn s10_upload_over_the_memory_limit_is_rejected_and_no_command_output_is_lost() {
    let print_tool = json!({"command": ["sh", "-c", "printf '\"%02500000d\"' 7"]});
    let fixture =
        Fixture::with_config(&json!({"tools": {"print": print_tool}}).to_string(), |worker| worker)
            .await;

    // Unfinished uploads hold memory, so at most three of these fit.
    let (mut senders, mut uploads) = (Vec::new(), tokio::task::JoinSet::new());
    for _ in 0..4 {
        let (sender, receiver) = mpsc::unbounded_channel();
        for _ in 0..MAX_PAYLOAD_BYTES >> 20 {
            sender.send(v1::WritePayloadRequest { chunk: vec![b' '; 1 << 20] }).unwrap();
        }
        let engine = v1::engine_client::EngineClient::connect(fixture.server.url.clone());
        let mut engine = engine.await.unwrap();
        uploads.spawn(
            async move { engine.write_payload(UnboundedReceiverStream::new(receiver)).await },
        );
        senders.push(sender);
    }
    let upload_result =
        with_timeout("an upload to be rejected", uploads.join_next()).await.unwrap().unwrap();
    assert_eq!(upload_result.unwrap_err().code(), runlog_sdk::Code::ResourceExhausted);

    let node = json!({"id": "n", "over": "range(4)", "tool": "print", "args": {}});
    let large_run = start_workflow(&fixture, json!([node]), json!({})).await;
    let small_run =
        mock_model::start_run(&fixture.client, &["echo"], json!([[["echo", {}]]])).await;
    assert_eq!(wait_for_outcome_kind(&small_run).await, OutcomeKind::Success);
    // One byte over `MAX_PAYLOAD_BYTES` fails each upload.
    senders
        .iter()
        .for_each(|sender| drop(sender.send(v1::WritePayloadRequest { chunk: vec![b' '] })));
    assert_eq!(wait_for_outcome_kind(&large_run).await, OutcomeKind::Success);
    let results = read_event_data(&large_run, "aaa.tool.completed").await;
    let lengths = results.iter().map(|completion| completion["result"].as_str().unwrap().len());
    assert_eq!(Vec::from_iter(lengths), [2_500_000; 4]);
    fixture.verify_store().await;
}
