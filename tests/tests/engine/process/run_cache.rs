//! A server caches the record of a busy run, and notices when another server changes it.

use runlog::node::Node;
use runlog_kernel::state::keys::RunKey;
use runlog_sdk::{Tool, Worker, WorkerHandle, catalog::OutcomeKind};
use runlog_tests::{read_log, with_timeout};
use serde_json::{Map, Value, json};
use tokio::sync::{mpsc, oneshot};

use super::Fixture;

const CALL_COUNT: usize = 12;
const RUN_ID: &str = "busy";

/// Receives a sender for each call of the tool, which finishes when that is dropped.
type ToolCalls = mpsc::UnboundedReceiver<oneshot::Sender<()>>;

async fn start_busy_run(node: &Node) -> (ToolCalls, WorkerHandle) {
    let (call_sender, calls) = mpsc::unbounded_channel();
    let tool = Tool::new("wait", "Waits for the test.", move |_: Map<String, Value>, _| {
        let (sender, receiver) = oneshot::channel();
        call_sender.send(sender).unwrap();
        async move { Ok(receiver.await.is_ok()) }
    });
    let worker = Worker::new(node.client()).tool(tool).start().await.unwrap();
    let map = json!({"id": "map", "over": format!("range({CALL_COUNT})"), "max_parallel": 1, "tool": "wait", "args": {}});
    let agent = json!({"name": "busy", "algorithm": "workflow", "nodes": [map], "output": {}});
    node.client().start("").definition(agent.to_string()).id(RUN_ID).await.unwrap();
    (calls, worker)
}

#[tokio::test(flavor = "multi_thread")]
async fn steps_of_a_busy_run_do_not_read_its_record() {
    let fixture = Fixture::new("");
    let node = fixture.start_node().await;
    let (mut calls, _worker) = start_busy_run(&node).await;
    for _ in 0..CALL_COUNT {
        with_timeout("a call", calls.recv()).await.unwrap();
    }
    let record_key = RunKey::new("default", RUN_ID).record_key();
    let reads = fixture.instrumentation.reads.lock().unwrap();
    // The start reads it, and so does a step that is retried after a conflict.
    let read_count = reads.iter().filter(|key| **key == record_key).count();
    assert!((1..CALL_COUNT / 2).contains(&read_count), "the record was read {read_count} times");
}

#[tokio::test(flavor = "multi_thread")]
async fn write_of_another_server_invalidates_the_cached_record() {
    let fixture = Fixture::new("");
    let (node, other_node) = (fixture.start_node().await, fixture.start_node().await);
    let (mut calls, _worker) = start_busy_run(&node).await;
    let run = other_node.client().run(RUN_ID);
    for index in 0..CALL_COUNT {
        let _open_call = with_timeout("a call", calls.recv()).await.unwrap();
        if index % 2 == 1 {
            run.signal("acme.note", json!({"index": index})).await.unwrap();
        }
    }
    assert_eq!(with_timeout("the run", run.result()).await.unwrap().kind, OutcomeKind::Success);
    let events = read_log(&run).await;
    assert!(events.iter().map(|event| event.seq).eq(0..events.len() as u64));
    assert_eq!(events.iter().filter(|event| event.r#type == "acme.note").count(), CALL_COUNT / 2);
}
