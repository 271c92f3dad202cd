//! Tests a store that is unavailable, full, slow, corrupted or of a newer format.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::FuturesUnordered};
use runlog::node::{ExecutionScope, Node};
use runlog_common::kv::{Key, KeyRange, Row, Store, StoreError, Transaction, Write, Writes};
use runlog_config::Config;
use runlog_sdk::{Client, Code, Json, Tool, Worker, v1};
use runlog_tests::{
    Server, TestEnvironment, fdb, mock_model, read_event_data, wait_for_events, wait_until,
    with_timeout,
};
use rustix::process::Signal;
use serde_json::json;
use tokio::sync::RwLock;
use tonic_types::StatusExt;

async fn wait_for_serving_status(server: &Server, should_serve: bool) {
    wait_until("the health to change", async || {
        (server.is_serving().await == should_serve).then_some(())
    })
    .await;
}

fn build_signal_request(run_id: &str) -> v1::SignalRequest {
    v1::SignalRequest {
        run_id: run_id.into(),
        r#type: "acme.note".into(),
        id: "note".into(),
        ..Default::default()
    }
}

/// Makes the store fail and recover during a tool call, and asserts that the run completes.
async fn assert_survives_outage(
    environment: &TestEnvironment,
    server: &Server,
    set_failing: impl AsyncFn(bool),
) {
    let _worker = environment.start_worker(&server.url, "worker", 2_000).await;
    let run = mock_model::start_run(
        &server.create_client(),
        &["once"],
        json!([[["once", {"label": "x", "until": "go"}]]]),
    )
    .await;
    wait_until("the call", async || environment.read_effects().pop()).await;
    set_failing(true).await;
    let result = with_timeout(
        "an error status",
        server.create_client().engine().signal(build_signal_request(run.id())),
    )
    .await;
    assert_eq!(result.unwrap_err().code(), Code::Unavailable);
    wait_for_serving_status(server, false).await;
    set_failing(false).await;
    wait_for_serving_status(server, true).await;
    server
        .create_client()
        .call(build_signal_request(run.id()), |mut engine, request| async move {
            engine.signal(request).await
        })
        .await
        .unwrap();
    environment.write_file("go", "");
    assert_eq!(mock_model::get_tool_results(&run).await, ["did x"]);
    assert_eq!(read_event_data(&run, "acme.note").await.len(), 1);
    environment.verify_store(server).await;
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn server_is_unavailable_while_the_disk_rejects_writes() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let environment = TestEnvironment::with_embedded_store();
    let server = environment.start_server().await;
    let pid = Pid::from_raw(server.process.0.id().unwrap() as i32);
    let build_limit = |is_full: bool| Rlimit { current: is_full.then_some(0), maximum: None };
    assert_survives_outage(&environment, &server, async |is_full| {
        _ = prlimit(pid, Resource::Fsize, build_limit(is_full)).unwrap()
    })
    .await;
}

/// Held by each test that uses FoundationDB, since these tests suspend or lock it.
static CLUSTER_LOCK: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[tokio::test]
async fn a_locked_database_is_reported_as_locked() {
    let _lock_guard = CLUSTER_LOCK.lock().await;
    let Some(environment) = TestEnvironment::try_for_cluster("a locked FoundationDB") else {
        return;
    };
    let server = environment.start_server().await;
    assert_survives_outage(&environment, &server, async |is_locked| {
        fdb::set_locked(is_locked);
        if is_locked {
            let status = server
                .create_client()
                .engine()
                .signal(build_signal_request("r"))
                .await
                .unwrap_err();
            assert!(status.message().contains("database_locked"), "{status}");
        }
    })
    .await;
}

#[tokio::test]
async fn unreachable_cluster_is_reported_as_unavailable_even_at_startup() {
    let _lock_guard = CLUSTER_LOCK.lock().await;
    let Some(environment) = TestEnvironment::try_for_cluster("an unreachable FoundationDB") else {
        return;
    };
    fdb::send_signal(Signal::STOP);
    let server = environment.start_server().await;
    assert!(!server.is_serving().await);
    assert_eq!(
        server.create_client().engine().signal(build_signal_request("r")).await.unwrap_err().code(),
        Code::Unavailable
    );
    fdb::send_signal(Signal::CONT);
    wait_for_serving_status(&server, true).await;
    assert_survives_outage(&environment, &server, async |is_unreachable| {
        fdb::send_signal(if is_unreachable { Signal::STOP } else { Signal::CONT })
    })
    .await;
}

/// A store whose transactions block while the lock is held for writing.
struct BlockingStore(Arc<dyn Store>, Arc<RwLock<()>>);

#[async_trait]
impl Store for BlockingStore {
    async fn begin_transaction(&self) -> Result<Box<dyn Transaction>, StoreError> {
        drop(self.1.read().await);
        self.0.begin_transaction().await
    }

    async fn wait_for_change(&self, key: &Key, last_value: Option<&Bytes>) {
        self.0.wait_for_change(key, last_value).await;
    }

    fn is_shared(&self) -> bool {
        false
    }
}

async fn start_node(store: Arc<dyn Store>) -> anyhow::Result<Node> {
    Node::start(store, Arc::new(Config::default()), ExecutionScope::All).await
}

#[tokio::test(flavor = "multi_thread")]
async fn overload_is_rejected_with_a_retry_delay_and_recovers() {
    let (directory, lock) = (tempfile::tempdir().unwrap(), Arc::new(RwLock::new(())));
    let node = start_node(Arc::new(BlockingStore(
        runlog_store::open_embedded(directory.path()).unwrap(),
        lock.clone(),
    )))
    .await
    .unwrap();
    let (client, write_guard) = (node.client(), lock.write().await);
    let send_signal =
        async || client.engine().signal(build_signal_request("absent")).await.unwrap_err();
    let mut pending_requests: FuturesUnordered<_> = (0..17_000).map(|_| send_signal()).collect();
    let status = with_timeout("an error status", pending_requests.next()).await.unwrap();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(status.get_details_retry_info().unwrap().retry_delay > Some(Duration::ZERO));
    drop(write_guard);
    with_timeout("the backlog to clear", pending_requests.count()).await;
    assert_eq!(send_signal().await.code(), Code::NotFound);
}

async fn commit_write(store: &Arc<dyn Store>, key: &Key, write: Write) {
    let writes = Writes { keys: [(key.clone(), write)].into(), ..Writes::default() };
    store.begin_transaction().await.unwrap().commit(writes).await.unwrap();
}

/// Reads the rows whose keys contain `text`.
async fn find_rows(store: &Arc<dyn Store>, text: &str) -> Vec<Row> {
    let full_range = KeyRange { begin: Key::new(), end: vec![0xff].into() };
    let rows =
        store.begin_transaction().await.unwrap().scan(&full_range, usize::MAX).await.unwrap();
    rows.into_iter().filter(|(key, _)| String::from_utf8_lossy(key).contains(text)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn store_of_a_newer_format_is_rejected() {
    let directory = tempfile::tempdir().unwrap();
    let store = runlog_store::open_embedded(directory.path()).unwrap();
    drop(start_node(store.clone()).await.unwrap());
    let (key, version) = find_rows(&store, "format").await.remove(0);
    assert_eq!(*version, [4]);
    commit_write(&store, &key, Write::Set(vec![3].into())).await;
    drop(start_node(store.clone()).await.unwrap());
    assert_eq!(
        *find_rows(&store, "format").await[0].1,
        [4],
        "an older runlog must now reject the store"
    );
    commit_write(&store, &key, Write::Set(vec![5].into())).await;
    let error_message = start_node(store).await.err().unwrap().to_string();
    assert_eq!(error_message, "the store has format 5, and this runlog reads 4: upgrade runlog");
}

async fn find_problems(client: &Client) -> Vec<v1::Problem> {
    client.verify().await.unwrap().map_ok(|response| response.problems).try_concat().await.unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn verify_detects_the_loss_of_any_key_of_a_run() {
    let directory = tempfile::tempdir().unwrap();
    let store = runlog_store::open_embedded(directory.path()).unwrap();
    let node = start_node(store.clone()).await.unwrap();
    let build_tool = |name: &str| {
        let declaration = v1::ToolDeclaration { name: name.into(), ..Default::default() };
        Tool::raw(declaration, |_, _| async { Ok(Json::from(json!("x".repeat(200_000)))) })
    };
    let client = node.client();
    let worker =
        Worker::new(client.clone()).provider(mock_model::create_provider()).tool(build_tool("big"));
    let _worker = worker.tool(build_tool("gated").requires_approval()).start().await.unwrap();
    let start_run = |turns: serde_json::Value| {
        client
            .start("")
            .definition(mock_model::build_agent_definition(&["big", "gated"]))
            .task(turns.to_string())
    };
    let parent = start_run(json!([[["big", {}]], vec![json!(["gated", {}]); 20]]))
        .id("victim")
        .await
        .unwrap();
    wait_for_events(&parent, "aaa.approval.requested", 20).await;
    parent.signal("acme.note", json!({})).await.unwrap();
    parent.set_timer("later", Duration::from_secs(3_600)).await.unwrap();
    mock_model::get_tool_results(
        &start_run(json!([])).id("victim.child").parent("victim").await.unwrap(),
    )
    .await;
    assert_eq!(find_problems(&client).await, []);

    let rows = find_rows(&store, "victim").await;
    assert!(rows.len() > 40);
    for (key, value) in rows {
        commit_write(&store, &key, Write::Clear).await;
        // An idle worker's entry in the grant index is optional: it is retained only for reuse.
        let is_optional = key.starts_with(b"\x15\x0c");
        assert!(
            is_optional || !find_problems(&client).await.is_empty(),
            "verify did not detect the loss of {key:?}"
        );
        commit_write(&store, &key, Write::Set(value)).await;
    }
}
