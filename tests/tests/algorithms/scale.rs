//! Workflows and plans with many nodes, children and steps.

use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use runlog_sdk::{Client, Run, v1};
use runlog_tests::{parse_data, read_event_data, wait_until};
use serde_json::json;

use crate::algorithms::fixture::Fixture;

/// A child agent that ends in the step that starts it, and a child agent that never ends.
const IMMEDIATE_CHILD: &str = "{algorithm: workflow, nodes: [], output: '${input.n}'}";
const NON_TERMINATING_CHILD: &str =
    "{algorithm: fsm, initial: a, transitions: {a: {go: b}}, terminal: [b]}";

async fn start_map(
    client: &Client,
    child_agent: &str,
    item_count: usize,
    max_parallel: usize,
) -> Run {
    let definition = format!(
        "{{name: fan, algorithm: workflow, nodes: [{{id: each, over: input.items, \
         max_parallel: {max_parallel}, agent: {child_agent}, input: {{n: '${{item}}'}}}}]}}"
    );
    let input = json!({"items": Vec::from_iter(0..item_count)});
    client.start("").definition(definition).input(input).await.unwrap()
}

/// Waits, without a timeout, until the run has `count` events of type `event_type`.
async fn wait_for_event_count(run: &Run, event_type: &str, count: usize) {
    let (mut from_seq, mut event_count) = (0, 0);
    while event_count < count {
        tokio::time::sleep(Duration::from_millis(50)).await;
        for event in run.read(from_seq, &[event_type]).try_collect::<Vec<_>>().await.unwrap() {
            (from_seq, event_count) = (event.seq + 1, event_count + 1);
        }
    }
}

/// Asserts that the result pages have `count` results, and returns them in order.
async fn read_paged_results(run: &Run, count: usize) -> Vec<serde_json::Value> {
    let pages = run.read(0, &["runlog.map.results"]).map_ok(|event| parse_data(&event));
    let mut pages: Vec<_> = pages.try_collect().await.unwrap();
    pages.sort_by_key(|page| page["offset"].as_u64());
    let results =
        Vec::from_iter(pages.iter().flat_map(|page| page["results"].as_array().unwrap().clone()));
    assert_eq!(results.len(), count);
    results
}

async fn cancel_tree(client: &Client, run: &Run, child_count: usize) {
    run.cancel("enough").await.unwrap();
    wait_for_event_count(run, "aaa.child.completed", child_count).await;
    let request = v1::ListRunsRequest { status: "running".into(), ..Default::default() };
    assert_eq!(client.runs(request).count().await, 0);
}

#[tokio::test]
async fn immediately_ending_children_are_split_across_steps() {
    let (fixture, item_count) = (Fixture::new().await, 600);
    let run = start_map(&fixture.client, IMMEDIATE_CHILD, item_count, 1).await;
    let outcome = runlog_tests::with_timeout("the map", run.result()).await.unwrap();
    assert_eq!(outcome.value, json!({"each": Vec::from_iter(0..item_count)}).into());
    assert_eq!(read_paged_results(&run, item_count).await, Vec::from_iter(0..item_count));
    // All events of one step have the same timestamp.
    let timestamps: Vec<_> = run.history(0).map_ok(|event| event.time).try_collect().await.unwrap();
    assert!(timestamps.chunk_by(|a, b| a == b).all(|step| step.len() < item_count));
    fixture.verify_store().await;
}

#[tokio::test]
async fn step_reads_its_own_large_event() {
    let fixture = Fixture::new().await;
    let definition = format!(
        "{{name: a, algorithm: workflow, output: '${{size(input.text)}}', \
         nodes: [{{id: a, agent: {IMMEDIATE_CHILD}, input: {{n: 1}}}}]}}"
    );
    // The second size exceeds the limit of the step's own transaction.
    for byte_count in [20_000, 1_100_000] {
        let builder = fixture.client.start("").definition(definition.clone());
        let outcome =
            builder.input(json!({"text": "x".repeat(byte_count)})).result().await.unwrap();
        assert_eq!(outcome.value, json!(byte_count).into());
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn start_with_wait_returns_the_stored_run_state() {
    let fixture = Fixture::new().await;
    let request = v1::StartRunRequest {
        run_id: "r".into(),
        definition: format!(
            "{{name: a, algorithm: workflow, budget: {{deadline_s: 0.2}}, nodes: [{{id: a, agent: {NON_TERMINATING_CHILD}}}]}}"
        ),
        wait_ms: 60_000,
        ..Default::default()
    };
    let run = fixture.client.engine().start_run(request).await.unwrap().into_inner().run.unwrap();
    assert_eq!(run.status, "timeout");
    assert_eq!(run, fixture.client.run("r").state().await.unwrap());
}

#[tokio::test]
async fn map_respects_max_parallel_and_can_be_cancelled() {
    let (fixture, max_parallel) = (Fixture::new().await, 400);
    let run = start_map(&fixture.client, NON_TERMINATING_CHILD, 1_000, max_parallel).await;
    let check_children_started = async || {
        (read_event_data(&run, "aaa.child.started").await.len() >= max_parallel).then_some(())
    };
    wait_until("the children to start", check_children_started).await;
    fixture.verify_store().await;
    runlog_tests::with_timeout("the cancel", cancel_tree(&fixture.client, &run, max_parallel))
        .await;
    assert_eq!(read_event_data(&run, "aaa.child.started").await.len(), max_parallel);
    fixture.verify_store().await;
}

#[tokio::test]
async fn long_node_chain_retains_every_result() {
    let (fixture, node_count) = (Fixture::new().await, 140);
    let build_node = |n: usize| {
        let args = json!({"value": format!("${{results.n{} + 1}}", n - 1)});
        json!({"id": format!("n{n}"), "after": [format!("n{}", n - 1)], "tool": "echo", "args": args})
    };
    let first_node = json!({"id": "n0", "tool": "echo", "args": {"value": 0}});
    let nodes = Vec::from_iter([first_node].into_iter().chain((1..node_count).map(build_node)));
    let definition = json!({"name": "chain", "algorithm": "workflow", "nodes": nodes});
    let run = fixture.client.start("").definition(definition.to_string()).await.unwrap();
    let outcome = runlog_tests::with_timeout("the chain", run.result()).await.unwrap();
    let expected = serde_json::Value::from_iter((0..node_count).map(|n| (format!("n{n}"), n)));
    assert_eq!(outcome.value, expected.into());
}

#[tokio::test]
async fn each_step_of_a_long_plan_receives_its_description() {
    let (fixture, step_count) = (Fixture::new().await, 70);
    let build_description = |n: usize| format!("{}{n}", "x".repeat(if n == 3 { 5_000 } else { 1 }));
    let build_step = |n: usize| {
        let dependencies = Vec::from_iter(n.checked_sub(2).map(|n| format!("s{n}")));
        json!({"id": format!("s{n}"), "description": build_description(n), "depends_on": dependencies})
    };
    let plan = json!({"say": {"steps": Vec::from_iter((0..step_count).map(build_step))}});
    fixture.model.lock().script = vec![serde_json::from_value(plan).unwrap()];
    let definition = r#"{name: planner, algorithm: plan_and_execute, model: sim/m, synthesize: false,
        executor: {algorithm: workflow, output: do, nodes: [
            {id: wait, tool: gated, when: "task.contains('(s9):')"},
            {id: do, after: [wait], tool: echo, args: {value: "${task.capture('[)]: (.*)')}"}}]}}"#;
    let run = fixture.client.start("").definition(definition).task("t").await.unwrap();
    let get_pending_approval =
        async || fixture.client.approvals().boxed().try_next().await.unwrap();
    let approval = wait_until("a step to wait", get_pending_approval).await;
    fixture.verify_store().await;
    fixture.client.run(approval.run_id).approve(approval.call_id).await.unwrap();
    let outcome = runlog_tests::with_timeout("the plan", run.result()).await.unwrap();
    let expected = (0..step_count).map(|n| (format!("s{n}"), build_description(n)));
    let value: serde_json::Value = outcome.value.decode().unwrap();
    assert_eq!(value["results"], serde_json::Value::from_iter(expected));
}
