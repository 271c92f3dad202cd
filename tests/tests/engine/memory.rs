//! Tests memory as a run uses it: recall, write-back, the memory tools, and a worker's store.

use runlog_sdk::{
    Client, Failure, Group, MemoryCall, MemoryStore, ModelCall, Provider, Run, Worker,
    catalog::OutcomeKind,
    memory::{MemoryAnswer, MemoryItem, MemoryOp},
    model::{Message, ModelReply, Role},
    v1,
};
use runlog_tests::{mock_model, read_event_data, read_event_types, wait_for_events, wait_until};
use serde_json::{Value, json};

use crate::engine::{Fixture, build_event, get_error_reason, wait_for_outcome_kind};

const MEMORY_AGENT: &str = "{name: noting, model: brief/m, system: S, recall: , write_back: true}";

fn create_constant_provider() -> Provider {
    Provider::new("brief", |_: ModelCall| async {
        let mut reply = ModelReply::default();
        reply.response.message = Message::new(Role::Assistant, "Noted.");
        Ok(reply)
    })
}

/// Runs [`MEMORY_AGENT`] until its write-back has a result.
async fn run_with_write_back(client: &Client, user: &str, text: &str) -> Run {
    let run = client.start("").definition(MEMORY_AGENT).user(user).task(text).await.unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    let check_write_back = async || {
        read_event_types(&run)
            .await
            .pop()
            .filter(|last_type| ["memory.completed", "memory.failed"].contains(&last_type.as_str()))
    };
    wait_until("the write-back", check_write_back).await;
    run
}

/// Reads the message texts of the run's first model request.
async fn read_first_prompt(run: &Run) -> Vec<String> {
    let request = read_event_data(run, "aaa.llm.requested").await.remove(0);
    let messages = request["request"]["messages"].as_array().unwrap();
    messages.iter().map(|message| message["content"].as_str().unwrap().into()).collect()
}

async fn call_memory_tools(client: &Client, user: &str, turns: Value) -> Vec<String> {
    let agent = json!({"name": "p", "model": mock_model::MODEL, "memory_tools": ["remember", "recall", "forget"]});
    let run = client.start("").definition(agent.to_string()).user(user).task(turns.to_string());
    mock_model::get_tool_results(&run.await.unwrap()).await
}

#[tokio::test]
async fn memory_is_recalled_only_for_the_same_user() {
    let mut fixture =
        Fixture::with_config("", |worker| worker.provider(create_constant_provider())).await;
    let first_run = run_with_write_back(&fixture.client, "ann", "My cat is\ncalled Miso").await;
    let expected = "run.started memory.requested memory.completed llm.requested llm.completed \
                    run.completed memory.requested memory.completed";
    assert_eq!(read_event_types(&first_run).await.join(" "), expected);
    assert_eq!(read_first_prompt(&first_run).await.len(), 2);
    fixture.server.restart().await;

    let prompt_texts =
        read_first_prompt(&run_with_write_back(&fixture.client, "ann", "cat?").await).await;
    assert_eq!([&prompt_texts[0], &prompt_texts[2]], ["S", "cat?"]);
    assert!(prompt_texts[1].ends_with(":\n- My cat is called Miso"), "{prompt_texts:?}");
    let other_tenant_client = fixture.client.for_tenant("other");
    let _worker = Worker::new(other_tenant_client.clone())
        .provider(create_constant_provider())
        .start()
        .await
        .unwrap();
    for (client, user) in
        [(&fixture.client, "bob"), (&fixture.client, ""), (&other_tenant_client, "ann")]
    {
        assert_eq!(
            read_first_prompt(&run_with_write_back(client, user, "cat?").await).await,
            ["S", "cat?"],
            "{user}"
        );
    }
    fixture.verify_store().await;
}

#[tokio::test]
async fn a_model_remembers_recalls_and_forgets_through_tools() {
    let fixture = Fixture::new().await;
    let remember_results =
        call_memory_tools(&fixture.client, "ann", json!([[["remember", {"text": "Likes tea"}]]]))
            .await;
    let id = serde_json::from_str::<Value>(&remember_results[0]).unwrap()["ids"][0].clone();
    let (recall_call, forget_call) =
        (json!(["recall", {"query": "TEA"}]), json!(["forget", {"memory_id": id}]));
    let recall_as_ann_call = json!(["recall", {"query": "tea", "user": "ann"}]);
    let bob_results = call_memory_tools(
        &fixture.client,
        "bob",
        json!([[recall_call, forget_call, recall_as_ann_call]]),
    )
    .await;
    assert_eq!(bob_results[..2], ["[]", r#"{"deleted":0}"#]);
    assert!(bob_results[2].starts_with("InvalidArguments"));
    let expected = json!([{"id": id, "memory": "Likes tea"}]).to_string();
    assert_eq!(call_memory_tools(&fixture.client, "ann", json!([[recall_call]])).await, [expected]);
    assert_eq!(
        call_memory_tools(&fixture.client, "ann", json!([[forget_call], [recall_call]])).await,
        ["[]"]
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn algorithm_requests_memory_operations_and_a_failure_does_not_end_its_run() {
    let handler = |input_event: v1::Event, _| async move {
        Ok(vec![build_event("", "aaa.memory.requested", &input_event.data)])
    };
    let group = Group::new("aaa.algo.relay", ["acme.ask"], handler);
    let fixture = Fixture::with_config("", |worker| worker.group(group)).await;
    let build_agent =
        |has_memory| format!("{{name: relay, algorithm: external, memory: {has_memory}}}");
    let start_run =
        |has_memory, user| fixture.client.start("").definition(build_agent(has_memory)).user(user);
    let request_operation = async |run: &Run, request: Value, result_type, count| {
        run.append(vec![build_event("", "acme.ask", &request.to_string())], None).await.unwrap();
        wait_for_events(run, result_type, count).await.pop().unwrap()
    };
    let (ann_run, bob_run) =
        (start_run(true, "ann").await.unwrap(), start_run(true, "bob").await.unwrap());
    let build_write_request =
        |text| json!({"op": "remember", "user": "ann", "entries": [{"id": "home", "text": text}]});
    assert_eq!(
        request_operation(&ann_run, build_write_request("in Oslo"), "aaa.memory.completed", 1)
            .await["ids"],
        json!(["home"])
    );
    request_operation(&bob_run, build_write_request("in Lima"), "aaa.memory.completed", 1).await;
    let failure = request_operation(
        &ann_run,
        json!({"op": "recall", "as_of": "soon"}),
        "aaa.memory.failed",
        1,
    )
    .await;
    assert_eq!(failure["error"]["type"], "InvalidArguments");
    let recall_result = request_operation(
        &ann_run,
        json!({"op": "recall", "query": "in"}),
        "aaa.memory.completed",
        2,
    )
    .await;
    assert_eq!(
        (&recall_result["items"][0]["text"], &recall_result["items"][1]),
        (&json!("in Oslo"), &Value::Null)
    );
    let run_without_memory = start_run(false, "ann").await.unwrap();
    assert_eq!(
        request_operation(&run_without_memory, build_write_request("x"), "aaa.memory.failed", 1)
            .await["error"]["type"],
        "NoMemory"
    );
    fixture.verify_store().await;
}

/// Creates a store that fails the first attempt of each recall, and abandons the first attempt of
/// each write.
fn create_flaky_store() -> MemoryStore {
    MemoryStore::new(|MemoryCall { request, context, .. }| async move {
        let text = format!("{}/{}", context.tenant, context.user);
        let item = MemoryItem {
            text,
            valid_at: Some("2020-01-02T03:04:05Z".into()),
            ..Default::default()
        };
        match (request.op, context.attempt) {
            (MemoryOp::Recall, 1) => Err(Failure::new("Busy", "later").retryable()),
            (MemoryOp::Recall, _) => Ok(MemoryAnswer::Recalled { items: vec![item] }),
            (_, 1) => Err(Failure::abandoned("the link broke")),
            _ => Ok(MemoryAnswer::remembered(vec![context.idempotency_key])),
        }
    })
}

#[tokio::test]
async fn worker_store_write_is_retried_only_if_at_least_once() {
    let fixture = Fixture::with_config("memory: {store: worker}", |worker| {
        worker.provider(create_constant_provider())
    })
    .await;
    assert_eq!(
        get_error_reason(fixture.client.start("").definition(MEMORY_AGENT).await),
        "UNDECLARED"
    );
    let start_worker = |store| Worker::new(fixture.client.clone()).memory(store).start();

    let worker = start_worker(create_flaky_store()).await.unwrap();
    let at_most_once_run = run_with_write_back(&fixture.client, "ann", "hi").await;
    assert!(
        read_first_prompt(&at_most_once_run).await[1].ends_with("\n- (2020-01-02) default/ann")
    );
    assert!(
        read_event_types(&at_most_once_run)
            .await
            .ends_with(&["memory.started".into(), "memory.failed".into()])
    );
    assert_eq!(
        read_event_data(&at_most_once_run, "aaa.memory.failed").await[0]["error"]["type"],
        "OutcomeUnknown"
    );
    worker.drain(runlog_tests::TIMEOUT).await;

    let _worker = start_worker(create_flaky_store().at_least_once()).await.unwrap();
    let at_least_once_run = run_with_write_back(&fixture.client, "ann", "hi").await;
    assert!(
        read_event_types(&at_least_once_run)
            .await
            .ends_with(&["memory.requested".into(), "memory.completed".into()])
    );
    fixture.verify_store().await;
}

#[tokio::test]
async fn write_back_completes_after_its_run_ends_and_the_server_restarts() {
    let mut fixture = Fixture::with_config("memory: {store: worker}", |worker| {
        worker.provider(create_constant_provider())
    })
    .await;
    let start_worker =
        || Worker::new(fixture.client.clone()).memory(create_flaky_store().at_least_once()).start();
    start_worker().await.unwrap().drain(runlog_tests::TIMEOUT).await;
    let agent = "{name: w, model: brief/m, write_back: true}";
    let run = fixture.client.start("").definition(agent).task("hi").await.unwrap();
    assert_eq!(wait_for_outcome_kind(&run).await, OutcomeKind::Success);
    fixture.environment.verify_store(&fixture.server).await;
    fixture.server.restart().await;
    let _worker = start_worker().await.unwrap();
    assert_eq!(wait_for_events(&run, "aaa.memory.completed", 1).await[0]["tag"], "writeback");
    fixture.verify_store().await;
}

#[tokio::test]
async fn command_recalls_the_write_back_of_the_previous_command() {
    let environment = runlog_tests::TestEnvironment::create();
    environment
        .write_file("runlog.yaml", "providers: {brief: {api: scripted, script: script.yaml}}");
    environment.write_file("script.yaml", "replies: [{text: Noted.}]");
    environment.write_file("agent.yaml", MEMORY_AGENT);
    environment.get_stdout(&["run", "agent.yaml", "My cat is called Miso"]).await;
    environment.get_stdout(&["run", "agent.yaml", "cat?", "--id", "second"]).await;
    assert!(
        environment
            .get_stdout(&["events", "second", "--json"])
            .await
            .contains("- My cat is called Miso")
    );
}
