//! A set of runs in one store that together log every event type of the catalog.

use std::{collections::BTreeSet, time::Duration};

use runlog_config::yaml;
use runlog_sdk::{
    Erase, Failure, MemoryStore, Run, Worker,
    catalog::{OutcomeKind, Payload},
    memory::{MemoryAnswer, MemoryOp},
    v1,
};
use runlog_tests::{
    TestEnvironment, environment::EXPORT_DIRECTORY_VARIABLE, mock_model, read_event_data,
    wait_for_events, with_timeout,
};
use serde_json::{Value, json};

use crate::engine::{
    CallLog, build_declaration, create_echo_tool, create_hanging_tool, wait_for_outcome_kind,
};

const CONFIG: &str = "
providers:
  s: {api: scripted, script: replies.yaml, models: {brief: {max_input_tokens: 4000}}}
validators: {any: {expression: 'true'}}
guards: [{name: words, stages: [input], denylist: [forbidden]}]
memory: {store: worker}
";
const REPLIES: &str = r#"
replies:
  - {contains: Results of the steps, text: done}
  - {contains: Plan what remains, text: '{"steps": [{"id": "b", "description": "good", "depends_on": []}]}'}
  - {model: planner, text: '{"steps": [{"id": "a", "description": "fail", "depends_on": []}]}'}
  - {model: doer, contains: good, text: done}
  - {model: doer, error: {type: FatalError}}
  - {text: all is well}
"#;
/// Agent definitions, each with its expected outcome kind.
const AGENTS: &str = "
- [success, {stream: true, recall: {}, write_back: true}]
- [success, {algorithm: generate_test_repair, validator: any}]
- [success, {algorithm: plan_and_execute, model: s/planner, executor: {model: s/doer}}]
- [success, {algorithm: router, classifier: \"'only'\", routes: {only: {}}}]
- [success, {algorithm: workflow, nodes: [{id: a, tool: echo, when: 'false'}]}]
- [budget_exceeded, {budget: {max_tokens: 1}}]
- [timeout, {algorithm: workflow, nodes: [{id: a, tool: hang}], budget: {deadline_s: 0.05}}]
";

/// Builds a worker with the tools, and a memory store whose writes succeed and whose recalls fail.
fn build_worker(client: &runlog_sdk::Client) -> Worker {
    let store = MemoryStore::new(|call| async move {
        match call.request.op {
            MemoryOp::Recall => Err(Failure::new("Broken", "it cannot search")),
            _ => Ok(MemoryAnswer::remembered(Vec::new())),
        }
    });
    let (calls, slow_tool) =
        (CallLog::default(), create_hanging_tool("slow").timeout(Duration::from_millis(50)));
    let worker = Worker::new(client.clone()).provider(mock_model::create_provider()).memory(store);
    let worker = worker
        .tool(create_echo_tool("echo", &calls))
        .tool(create_hanging_tool("hang"))
        .tool(slow_tool);
    worker.tool(create_echo_tool("gated", &calls).requires_approval())
}

async fn log_approval_and_fence_events(client: &runlog_sdk::Client) {
    let turn = json!([[["gated", {}], ["gated", {}], ["slow", {}]]]);
    let run = mock_model::start_run(client, &["gated", "slow"], turn).await;
    let approvals = wait_for_events(&run, "aaa.approval.requested", 2).await;
    wait_for_events(&run, "aaa.tool.fenced", 1).await;
    run.approve(approvals[0]["call_id"].as_str().unwrap()).await.unwrap();
    run.deny(approvals[1]["call_id"].as_str().unwrap(), "no").await.unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
}

async fn log_stale_result_event(client: &runlog_sdk::Client) {
    let acquire_task = async |worker_id: &str, wait_ms| {
        let tools = vec![v1::ToolDeclaration { timeout_ms: 50, ..build_declaration("manual") }];
        let hello = Some(v1::Hello { worker_id: worker_id.into(), tools, ..Default::default() });
        let response =
            client.engine().acquire_task(v1::AcquireTaskRequest { hello, wait_ms }).await;
        response.unwrap().into_inner().task
    };
    acquire_task("first", 1).await;
    let run =
        mock_model::start_run(client, &["manual"], json!([[["manual", {}]], [["manual", {}]]]))
            .await;
    let lease = acquire_task("second", 60_000).await.unwrap().lease;
    wait_for_events(&run, "aaa.tool.failed", 1).await;
    let outcome = Some(v1::task_result::Outcome::Value("1".into()));
    let result = Some(v1::TaskResult { lease, outcome });
    client.engine().complete_task(v1::CompleteTaskRequest { result }).await.unwrap();
    run.cancel("enough").await.unwrap();
}

async fn run_state_machine(client: &runlog_sdk::Client) -> Run {
    let definition = "{name: m, algorithm: fsm, initial: a, transitions: {a: {go: b}, c: {stop: b}}, \
                   terminal: [b]}";
    let run = client.start("").definition(definition).await.unwrap();
    for signal in ["stop", "go"] {
        run.signal(signal, json!({})).await.unwrap();
    }
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    run
}

async fn run_session_until_summary(client: &runlog_sdk::Client) {
    let definition = "{name: chat, model: s/brief}".into();
    let settings = v1::CreateSessionRequest { definition, ..Default::default() };
    let session = client.create_session(settings).await.unwrap();
    while read_event_data(session.run(), "aaa.session.summary").await.is_empty() {
        let turn = session.send("word ".repeat(400)).await.unwrap();
        assert_eq!(with_timeout("a reply", turn.reply()).await.unwrap().kind, OutcomeKind::Success);
    }
}

#[tokio::test]
async fn every_type_of_the_catalog_is_logged() {
    let environment = TestEnvironment::create();
    environment.write_file("runlog.yaml", CONFIG);
    environment.write_file("replies.yaml", REPLIES);
    let server = environment.start_server().await;
    let client = server.create_client();
    let _worker = build_worker(&client).start().await.unwrap();
    for (expected_kind, fields) in yaml::parse::<Vec<(OutcomeKind, Value)>>(AGENTS).unwrap() {
        let mut agent = json!({"name": "a", "model": "s/m"});
        agent.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        let run = client.start("").definition(agent.to_string()).task("hi").await.unwrap();
        assert_eq!(
            wait_for_outcome_kind(&run).await,
            expected_kind,
            "{agent}: {:?}",
            run.result().await
        );
        if agent["write_back"] == true {
            wait_for_events(&run, "aaa.memory.completed", 1).await;
        }
    }
    log_approval_and_fence_events(&client).await;
    log_stale_result_event(&client).await;
    run_session_until_summary(&client).await;
    run_state_machine(&client).await;
    run_state_machine(&client).await.erase(Erase::default()).await.unwrap();
    environment.verify_store(&server).await;

    let export = environment.get_stdout(&["export", "--server", &server.url]).await;
    let lines = export.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    let logged_types: BTreeSet<_> =
        lines.map(|line| line["type"].as_str().unwrap().to_owned()).collect();
    let catalog = Vec::from_iter(Payload::TYPES.iter().filter(|name| name.starts_with("aaa.")));
    let missing_types =
        Vec::from_iter(catalog.iter().filter(|name| !logged_types.contains(***name)));
    assert_eq!((catalog.len(), missing_types), (39, Vec::new()));
    if let Some(directory) = std::env::var_os(EXPORT_DIRECTORY_VARIABLE) {
        std::fs::write(std::path::Path::new(&directory).join("catalog.jsonl"), export).unwrap();
    }
}
