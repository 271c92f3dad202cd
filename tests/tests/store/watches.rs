//! On a shared store, servers are notified of each other's steps without watching any key of a run.

use std::{collections::BTreeSet, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use runlog::node::{ExecutionScope, Node};
use runlog_common::kv::{Key, KeyRange, Store, StoreError, Transaction, decode_counter};
use runlog_config::Config;
use runlog_sdk::Run;
use runlog_tests::{mock_model, process::read_memory_kib, wait_until, with_timeout};
use serde_json::json;

use super::{SharedStore, scan_range};

/// The packed tuples `(13, 2)` and `(13, 3)`: the prefixes of the runs' notification keys.
const STEP_PREFIX: &[u8] = b"\x15\x0d\x15\x02";
const END_PREFIX: &[u8] = b"\x15\x0d\x15\x03";

/// A shared store that records its watches. It never polls, so only a write can end a watch.
struct RecordingStore {
    inner: SharedStore,
    watched_keys: Mutex<BTreeSet<Key>>,
}

#[async_trait]
impl Store for RecordingStore {
    async fn begin_transaction(&self) -> Result<Box<dyn Transaction>, StoreError> {
        self.inner.begin_transaction().await
    }

    async fn wait_for_change(&self, key: &Key, last_value: Option<&Bytes>) {
        self.watched_keys.lock().insert(key.clone());
        self.inner.wait_for_change(key, last_value).await;
    }

    fn is_shared(&self) -> bool {
        true
    }
}

impl RecordingStore {
    async fn wait_until_watching(&self, prefix: &[u8]) {
        let is_watching = || self.watched_keys.lock().iter().any(|key| key.starts_with(prefix));
        wait_until("a watch", async || is_watching().then_some(())).await;
    }

    async fn sum_counters(&self, prefix: &[u8]) -> i64 {
        let rows = scan_range(&self.inner, KeyRange::from_prefix(prefix), 100).await;
        rows.iter().map(|(_, value)| decode_counter(Some(value))).sum()
    }
}

async fn append_note(run: &Run) {
    run.signal("acme.note", json!({})).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_watched_run_writes_notifications_and_none_of_its_keys_is_watched() {
    let directory = tempfile::tempdir().unwrap();
    let inner = runlog_store::open_embedded(directory.path()).unwrap();
    let store = Arc::new(RecordingStore { inner, watched_keys: Mutex::default() });
    let start_node =
        || Node::start(store.clone(), Arc::new(Config::default()), ExecutionScope::All);
    let (writer, reader) = (start_node().await.unwrap(), start_node().await.unwrap());
    let client = writer.client();
    // Declares the model. Without a worker, a run then stays open until it is cancelled.
    let worker = runlog_sdk::Worker::new(client.clone()).provider(mock_model::create_provider());
    worker.start().await.unwrap().drain(runlog_tests::TIMEOUT).await;
    let start_run = async |id| {
        client
            .start("")
            .id(id)
            .definition(mock_model::build_agent_definition(&[]))
            .task("[]")
            .await
            .unwrap()
    };

    let unwatched_run = start_run("unwatched-run").await;
    append_note(&unwatched_run).await;
    unwatched_run.cancel("").await.unwrap();
    assert_eq!(
        [store.sum_counters(STEP_PREFIX).await, store.sum_counters(END_PREFIX).await],
        [0, 0]
    );

    let awaited_run = start_run("awaited-run").await;
    let remote_run = reader.client().run("awaited-run");
    let outcome = tokio::spawn(async move { remote_run.result().await });
    store.wait_until_watching(END_PREFIX).await;
    append_note(&awaited_run).await;
    assert_eq!(
        [store.sum_counters(STEP_PREFIX).await, store.sum_counters(END_PREFIX).await],
        [0, 0]
    );
    awaited_run.cancel("").await.unwrap();
    with_timeout("the outcome", outcome).await.unwrap().unwrap();

    let watched_run = start_run("watched-run").await;
    let events = reader.client().run("watched-run").events(0);
    let notes = events.try_filter(|event| std::future::ready(event.r#type == "acme.note"));
    let notes = tokio::spawn(notes.take(2).try_collect::<Vec<_>>());
    store.wait_until_watching(STEP_PREFIX).await;
    append_note(&watched_run).await;
    append_note(&watched_run).await;
    assert_eq!(store.sum_counters(STEP_PREFIX).await, 2);
    assert_eq!(with_timeout("the events", notes).await.unwrap().unwrap().len(), 2);

    for key in store.watched_keys.lock().iter() {
        assert!(!String::from_utf8_lossy(key).contains("-run"), "{key:?} was watched");
    }
}

/// `RUNLOG_WATCHED_KEYS=1000000` gives each watch its own key, which exposes a memory leak in the
/// client.
#[tokio::test]
#[ignore = "takes minutes, and needs FoundationDB and Linux"]
async fn memory_usage_is_constant_over_a_million_watches() {
    const BATCH_SIZE: u64 = 2_000;
    let key_count =
        std::env::var("RUNLOG_WATCHED_KEYS").map_or(16_384, |text| text.parse().unwrap());
    let store = super::open_fdb("watches").expect("FoundationDB is available");
    let mut samples = Vec::new();
    for first_index in (0..1_000_000).step_by(BATCH_SIZE as usize) {
        let watches = (first_index..first_index + BATCH_SIZE).map(async |index| {
            let key = super::build_key(&format!("notification/{}", index % key_count));
            tokio::time::timeout(
                std::time::Duration::from_millis(400),
                store.wait_for_change(&key, None),
            )
            .await
        });
        futures::future::join_all(watches).await;
        if (first_index + BATCH_SIZE).is_multiple_of(100_000) {
            samples.push(read_memory_kib(std::process::id(), "VmRSS").unwrap());
            println!(
                "{} watches: {} KiB resident",
                first_index + BATCH_SIZE,
                samples[samples.len() - 1]
            );
            assert!(samples[samples.len() - 1] < samples[0] + (16 << 10), "{samples:?}");
        }
    }
}
