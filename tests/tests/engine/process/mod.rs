//! Servers in the test's own process, on a store and with a clock that the test controls.

mod activity;
mod clock;
mod run_cache;
mod shards;
mod supervision;
mod upgrades;

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use async_trait::async_trait;
use bytes::Bytes;
use runlog::node::{ExecutionScope, Node};
use runlog_common::kv::{Key, KeyRange, Row, Store, StoreError, Transaction, Write, Writes};
use runlog_config::Config;
use runlog_tests::TestEnvironment;

/// The first tuple element of a timer index key, and of a commit shard's commit id key.
const TIMER_INDEX_PREFIX: &[u8] = b"\x15\x08";
const SHARD_PREFIX: &[u8] = b"\x15\x0e";

#[derive(Default)]
struct StoreInstrumentation {
    /// The keys that each commit has written.
    commits: Mutex<Vec<Vec<Key>>>,
    reads: Mutex<Vec<Key>>,
    /// Commits wait while this is locked for writing.
    commit_lock: tokio::sync::RwLock<()>,
    should_panic_in_shard: AtomicBool,
    should_panic_in_scheduler: AtomicBool,
}

/// Wraps a test environment's store, which several servers can share even if it is the embedded
/// one.
struct InstrumentedStore(Arc<dyn Store>, Arc<StoreInstrumentation>);

struct InstrumentedTransaction(Box<dyn Transaction>, Arc<StoreInstrumentation>);

#[async_trait]
impl Store for InstrumentedStore {
    async fn begin_transaction(&self) -> Result<Box<dyn Transaction>, StoreError> {
        Ok(Box::new(InstrumentedTransaction(self.0.begin_transaction().await?, self.1.clone())))
    }

    async fn wait_for_change(&self, key: &Key, last_value: Option<&Bytes>) {
        self.0.wait_for_change(key, last_value).await;
    }

    fn is_shared(&self) -> bool {
        true
    }
}

#[async_trait]
impl Transaction for InstrumentedTransaction {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>, StoreError> {
        self.1.reads.lock().unwrap().extend_from_slice(keys);
        self.0.get(keys).await
    }

    async fn scan(&self, range: &KeyRange, limit: usize) -> Result<Vec<Row>, StoreError> {
        let should_panic = self.1.should_panic_in_scheduler.load(SeqCst);
        assert!(!should_panic || !range.begin.starts_with(TIMER_INDEX_PREFIX), "injected fault");
        self.0.scan(range, limit).await
    }

    fn add_read_conflict(&self, key: &Key) {
        let should_panic = self.1.should_panic_in_shard.load(SeqCst);
        assert!(!should_panic || !key.starts_with(SHARD_PREFIX), "injected fault");
        self.0.add_read_conflict(key);
    }

    async fn commit(self: Box<Self>, writes: Writes) -> Result<(), StoreError> {
        self.commit_and_continue(writes).await.map(drop)
    }

    async fn commit_and_continue(
        self: Box<Self>,
        writes: Writes,
    ) -> Result<Option<Box<dyn Transaction>>, StoreError> {
        let (Self(transaction, instrumentation), keys) =
            (*self, writes.keys.keys().cloned().collect());
        drop(instrumentation.commit_lock.read().await);
        let next_transaction = transaction.commit_and_continue(writes).await?;
        instrumentation.commits.lock().unwrap().push(keys);
        Ok(next_transaction.map(|next_transaction| {
            Box::new(Self(next_transaction, instrumentation)) as Box<dyn Transaction>
        }))
    }
}

struct Fixture {
    store: Arc<dyn Store>,
    instrumentation: Arc<StoreInstrumentation>,
    config: Arc<Config>,
    environment: TestEnvironment,
}

/// An agent whose run stays open, and does nothing.
const IDLE_AGENT: &str =
    "{name: idle, algorithm: fsm, initial: a, terminal: [b], transitions: {a: {acme.stop: b}}}";

impl Fixture {
    fn new(config: &str) -> Self {
        let (environment, instrumentation) =
            (TestEnvironment::create(), Arc::<StoreInstrumentation>::default());
        let config = Config::parse(config, &environment.resolve_path("")).unwrap().into();
        Self {
            store: Arc::new(InstrumentedStore(environment.open_store(), instrumentation.clone())),
            instrumentation,
            config,
            environment,
        }
    }

    async fn start_node(&self) -> Node {
        Node::start(self.store.clone(), self.config.clone(), ExecutionScope::All).await.unwrap()
    }
}

async fn read_rows(store: &dyn Store) -> Vec<Row> {
    let full_range = KeyRange { begin: Key::new(), end: vec![0xff].into() };
    store.begin_transaction().await.unwrap().scan(&full_range, 100_000).await.unwrap()
}

async fn write_rows(store: &dyn Store, rows: impl IntoIterator<Item = Row>) {
    let keys = rows.into_iter().map(|(key, value)| (key, Write::Set(value))).collect();
    store
        .begin_transaction()
        .await
        .unwrap()
        .commit(Writes { keys, ..Writes::default() })
        .await
        .unwrap();
}

fn contains_text(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}
