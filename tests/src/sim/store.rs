//! An in-memory store that simulates the latency and the failure modes of FoundationDB.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use runlog_common::kv::{Key, KeyRange, Row, Store, StoreError, Transaction, Write, Writes};
use runlog_store::{
    conflicts::{CommitHistory, ReadConflictSet},
    watchers::Watchers,
};

use super::environment::{Environment, Millis, ProcessState};

/// FoundationDB's transaction time limit, and the maximum duration of a watch in the real store.
const TIMEOUT_MS: Millis = 5_000;

pub struct Database {
    environment: Arc<Environment>,
    state: Mutex<State>,
    watchers: Watchers,
    unavailable_until: AtomicU64,
    /// The latest version that a connection without a process reads.
    max_observed_version: AtomicU64,
}

#[derive(Default)]
struct State {
    /// Each value that each key has had, with its version, oldest first.
    values: BTreeMap<Key, Versions>,
    history: CommitHistory,
}

type Versions = Vec<(u64, Option<Bytes>)>;

fn get_value_at(versions: &Versions, version: u64) -> Option<Bytes> {
    versions.iter().rev().find(|(write_version, _)| *write_version <= version)?.1.clone()
}

impl State {
    fn get(&self, key: &Key, version: u64) -> Option<Bytes> {
        get_value_at(self.values.get(key)?, version)
    }

    fn apply_writes(&mut self, mut writes: Writes) -> Arc<Writes> {
        let version = self.history.version() + 1;
        let Ok(()) =
            writes.resolve_atomic_ops(version, |key| Ok::<_, Infallible>(self.get(key, version)));
        for range in &writes.cleared_ranges {
            self.values
                .range_mut(range.to_bounds())
                .for_each(|(_, versions)| versions.push((version, None)));
        }
        for (key, write) in &writes.keys {
            let value = if let Write::Set(value) = write { Some(value.clone()) } else { None };
            self.values.entry(key.clone()).or_default().push((version, value));
        }
        let writes = Arc::new(writes);
        self.history.record_commit(writes.clone());
        writes
    }
}

impl Database {
    pub fn new(environment: Arc<Environment>) -> Arc<Self> {
        let (state, watchers, unavailable_until) = Default::default();
        let max_observed_version = u64::MAX.into();
        Arc::new(Self { environment, state, watchers, unavailable_until, max_observed_version })
    }

    /// Connects the server `process` to the store. With `None`, the connection has no latency and
    /// never fails.
    pub fn connect(self: &Arc<Self>, process: Option<Arc<ProcessState>>) -> Arc<dyn Store> {
        Arc::new(Connection { database: self.clone(), process })
    }

    /// Runs `read`, during which a connection without a process reads the store at `version`.
    pub fn observe_version<T>(&self, version: u64, read: impl FnOnce() -> T) -> T {
        self.max_observed_version.store(version, Relaxed);
        let result = read();
        self.max_observed_version.store(u64::MAX, Relaxed);
        result
    }

    /// Returns the first result of `inspect` over the versions and values that `key` has had.
    pub fn find_version<T>(
        &self,
        key: &Key,
        inspect: impl Fn(u64, Option<&Bytes>) -> Option<T>,
    ) -> Option<T> {
        let state = self.state.lock();
        state.values.get(key)?.iter().find_map(|(version, value)| inspect(*version, value.as_ref()))
    }

    /// Returns a key that contains `text`, or whose current value does, in escaped form.
    pub fn find_key_with(&self, text: &str) -> Option<String> {
        let (state, finder) = (self.state.lock(), memchr::memmem::Finder::new(text));
        let (key, _) = state.values.iter().find(|(key, versions)| {
            get_value_at(versions, u64::MAX)
                .is_some_and(|value| finder.find(key).or(finder.find(&value)).is_some())
        })?;
        Some(key.escape_ascii().to_string())
    }

    pub fn fail_until(&self, time: Millis) {
        self.unavailable_until.fetch_max(time, Relaxed);
        self.state.lock().history.invalidate_transactions();
    }

    /// Returns when the latest outage or partition between `process` and the store ends, or ended.
    pub fn get_unreachable_until(&self, process: &ProcessState) -> Millis {
        self.unavailable_until.load(Relaxed).max(process.partitioned_until.load(Relaxed))
    }
}

#[derive(Clone)]
struct Connection {
    database: Arc<Database>,
    process: Option<Arc<ProcessState>>,
}

struct SimulatedTransaction {
    connection: Connection,
    version: u64,
    deadline: Millis,
    reads: Mutex<ReadConflictSet>,
}

#[async_trait]
impl Store for Connection {
    async fn begin_transaction(&self) -> Result<Box<dyn Transaction>, StoreError> {
        Ok(Box::new(SimulatedTransaction::new(self.clone())))
    }

    async fn wait_for_change(&self, key: &Key, last_value: Option<&Bytes>) {
        let Database { environment, state, watchers, .. } = &*self.database;
        let watch = watchers.watch_key(key);
        let (is_spurious, is_late) = (
            environment.should_inject_fault(environment.faults.delay_rate),
            environment.should_inject_fault(environment.faults.delay_rate),
        );
        if state.lock().get(key, u64::MAX).as_ref() == last_value {
            let fallback_delay = if is_spurious { 1..500 } else { TIMEOUT_MS..TIMEOUT_MS + 1 };
            tokio::select! {
                biased;
                () = watch.wait_until_fired() => {}
                () = environment.sleep_random(fallback_delay), if is_spurious || self.is_shared() => {}
            }
        }
        environment.sleep_random(if is_late { 1..TIMEOUT_MS } else { 1..3 }).await;
    }

    fn is_shared(&self) -> bool {
        !self.database.environment.faults.embedded
    }
}

impl SimulatedTransaction {
    fn new(connection: Connection) -> Self {
        let version = connection.database.state.lock().history.open_transaction();
        let deadline = connection.database.environment.now() + TIMEOUT_MS;
        Self { connection, version, deadline, reads: Mutex::default() }
    }

    fn get_read_version(&self) -> u64 {
        match &self.connection {
            Connection { database, process: None } => {
                self.version.min(database.max_observed_version.load(Relaxed))
            }
            _ => self.version,
        }
    }

    /// Simulates the one-way latency between the server and the store. Returns false if the
    /// transaction times out first.
    async fn simulate_latency(&self) -> bool {
        let Connection { database, process: Some(process) } = &self.connection else { return true };
        let environment = &database.environment;
        let delay = async {
            environment
                .sleep_random(if environment.should_inject_fault(environment.faults.delay_rate) {
                    1..200
                } else {
                    1..3
                })
                .await;
            while let available_at = database.get_unreachable_until(process).min(self.deadline)
                && available_at > environment.now()
            {
                environment.sleep_until(available_at).await;
            }
        };
        match process.run_operation(environment, delay).await {
            Some(()) => environment.now() < self.deadline,
            None => pending().await,
        }
    }

    fn should_inject_fault(&self, probability: f64) -> bool {
        self.connection.process.is_some()
            && self.connection.database.environment.should_inject_fault(probability)
    }

    async fn read_state<T>(
        &self,
        read_fn: impl FnOnce(&State, &mut ReadConflictSet) -> T,
    ) -> Result<T, StoreError> {
        let database = &self.connection.database;
        if !self.simulate_latency().await {
            return Err(StoreError::Unavailable("a read timed out".into()));
        }
        if self.should_inject_fault(database.environment.faults.conflict_rate / 4.0) {
            return Err(StoreError::Conflict);
        }
        Ok(read_fn(&database.state.lock(), &mut self.reads.lock()))
    }

    fn apply_commit(&self, writes: Writes) -> Result<(), StoreError> {
        let Database { environment, state, watchers, .. } = &*self.connection.database;
        let mut state = state.lock();
        if state.history.has_conflict(self.version, &self.reads.lock()) {
            return Err(StoreError::Conflict);
        }
        let writes = state.apply_writes(writes);
        environment.log_trace(format_args!(
            "commit {}: {} keys",
            state.history.version(),
            writes.keys.len()
        ));
        watchers.notify_watchers(&writes);
        Ok(())
    }
}

#[async_trait]
impl Transaction for SimulatedTransaction {
    async fn get(&self, keys: &[Key]) -> Result<Vec<Option<Bytes>>, StoreError> {
        if keys.is_empty() {
            return Ok(Vec::new());
        }
        let get = self.read_state(|state, reads| {
            reads.keys.extend_from_slice(keys);
            keys.iter().map(|key| state.get(key, self.get_read_version())).collect()
        });
        get.await
    }

    async fn scan(&self, range: &KeyRange, limit: usize) -> Result<Vec<Row>, StoreError> {
        let rows = self.scan_without_conflict(range, limit).await?;
        self.reads.lock().ranges.push(range.get_scanned_range(&rows, limit));
        Ok(rows)
    }

    async fn scan_without_conflict(
        &self,
        range: &KeyRange,
        limit: usize,
    ) -> Result<Vec<Row>, StoreError> {
        let scan = self.read_state(|state, _| {
            let rows = state.values.range(range.to_bounds()).filter_map(|(key, versions)| {
                get_value_at(versions, self.get_read_version()).map(|value| (key.clone(), value))
            });
            rows.take(limit).collect()
        });
        scan.await
    }

    fn add_read_conflict(&self, key: &Key) {
        self.reads.lock().keys.push(key.clone());
    }

    async fn commit(self: Box<Self>, writes: Writes) -> Result<(), StoreError> {
        self.commit_and_continue(writes).await.map(drop)
    }

    async fn commit_and_continue(
        self: Box<Self>,
        writes: Writes,
    ) -> Result<Option<Box<dyn Transaction>>, StoreError> {
        writes.check_size()?;
        let environment = self.connection.database.environment.clone();
        let fail_as_unknown = |reason: &str| {
            environment.log_trace(format_args!("a commit is not confirmed: {reason}"));
            Err(StoreError::Unknown(reason.into()))
        };
        if !self.simulate_latency().await {
            return fail_as_unknown("the request timed out");
        }
        if self.should_inject_fault(environment.faults.conflict_rate) {
            return Err(StoreError::Conflict);
        }
        if !self.should_inject_fault(environment.faults.unknown_commit_rate) {
            let begin_next = || Box::new(Self::new(self.connection.clone())) as _;
            let commit_result =
                self.apply_commit(writes).map(|()| self.connection.is_shared().then(begin_next));
            return if self.simulate_latency().await {
                commit_result
            } else {
                fail_as_unknown("the response timed out")
            };
        }
        match environment.random_range(0..3) {
            0 => fail_as_unknown("the request was lost"),
            1 if self.connection.is_shared() => {
                let environment = environment.clone();
                tokio::spawn(async move {
                    environment
                        .sleep_random(1..*environment.choose_random(&[5, 50, TIMEOUT_MS]))
                        .await;
                    self.apply_commit(writes)
                });
                fail_as_unknown("the request is still in flight")
            }
            _ => fail_as_unknown(if self.apply_commit(writes).is_ok() {
                "it was applied"
            } else {
                "it conflicted"
            }),
        }
    }
}

impl Drop for SimulatedTransaction {
    fn drop(&mut self) {
        self.connection.database.state.lock().history.close_transaction(self.version);
    }
}
