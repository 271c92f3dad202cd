//! Routes commands to the commit shards, and queues them in bounded memory until their transaction.

mod analysis;
mod batch;
mod fair_queue;
mod offload;
pub mod redaction;
mod run_cache;
mod shard;
pub mod staging;
mod transaction;

use std::{sync::Arc, thread};

use bytes::Bytes;
use runlog_common::{
    error::{Error, Result},
    kv::{Key, KeyRange},
};
use runlog_config::guards::Analysis;
use runlog_kernel::{
    Command, Reply,
    state::{call::hash_root_id, keys},
};
use tokio::sync::{Mutex, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};

use self::{
    offload::{SlowTree, SlowTrees},
    shard::CommitShard,
};
use crate::{Engine, build_shutdown_error};

/// The total weight of queued commands. Each weighs 1, plus 1 for every `WEIGHT_BYTES` of its data.
const QUEUE_CAPACITY: usize = 16_384;
const WEIGHT_BYTES: usize = 16 << 10;
/// The keys of a shard are deleted this long after its last commit.
const COMMIT_ID_TTL_MS: u64 = 30 * 86_400_000;

/// The number of regular shards. A run tree always uses the same one, so a server's own
/// transactions do not conflict. More shards would make smaller batches, which cost more per step.
fn count_shards(is_shared: bool, thread_count: usize) -> usize {
    // A shared store has a longer commit latency, and accepts concurrent commits.
    if is_shared { 2 * thread_count.max(2) } else { thread_count }
}

pub type ReplyCallback = Box<dyn FnOnce(Result<Reply>) + Send + Sync>;

pub struct Job {
    pub command: Command,
    callback: Option<ReplyCallback>,
    /// The keys of the blobs that were staged for the command, which it will read.
    pub staged_keys: Vec<Key>,
    /// The guard analyses that were computed for the command outside the shard.
    pub analyses: Vec<Arc<Analysis>>,
    /// The hash of the run's root id, once known from the command or the run record.
    pub tree: Option<u32>,
    /// Set once the job is assigned to the slow shard.
    slow_tree: Option<Arc<SlowTree>>,
    _permit: OwnedSemaphorePermit,
}

impl Job {
    fn new(command: Command, callback: ReplyCallback, permit: OwnedSemaphorePermit) -> Self {
        let (staged_keys, analyses, tree) = (Vec::new(), Vec::new(), command.get_tree_hash());
        Self {
            command,
            callback: Some(callback),
            staged_keys,
            analyses,
            tree,
            slow_tree: None,
            _permit: permit,
        }
    }

    /// Until its tree is known, a run is assumed to be a root.
    pub fn get_assumed_tree(&self) -> u32 {
        self.tree.unwrap_or_else(|| hash_root_id(&self.command.get_tree_member().id))
    }

    fn get_tenant(&self) -> Arc<str> {
        self.command.get_run_key().tenant.clone()
    }

    pub fn is_finished(&self) -> bool {
        self.callback.is_none()
    }

    pub fn finish(&mut self, result: Result<Reply>) {
        if let Some(callback) = self.callback.take() {
            callback(result);
        }
    }
}

pub struct Committer {
    /// Bounded by `capacity`. The last is the slow shard, which applies the commands that
    /// [`offload`] finds too expensive for the others.
    shards: Vec<mpsc::UnboundedSender<Job>>,
    capacity: Arc<Semaphore>,
    /// Held by the committing shard, on a store that allows one commit at a time.
    pub commit_lock: Option<Mutex<()>>,
    /// A permit for each thread that may compute guards' analyses. Half of the cores are left for
    /// other tenants' steps.
    analysis_threads: Semaphore,
    slow_trees: SlowTrees,
}

impl Committer {
    pub fn new(is_shared: bool, thread_count: usize) -> (Self, Vec<mpsc::UnboundedReceiver<Job>>) {
        let (shards, receivers) =
            (0..=count_shards(is_shared, thread_count)).map(|_| mpsc::unbounded_channel()).unzip();
        let (capacity, commit_lock) =
            (Arc::new(Semaphore::new(QUEUE_CAPACITY)), (!is_shared).then(Mutex::default));
        let analysis_threads = Semaphore::new(
            thread::available_parallelism().map_or(1, |count| count.get().div_ceil(2)),
        );
        (
            Self {
                shards,
                capacity,
                commit_lock,
                analysis_threads,
                slow_trees: SlowTrees::default(),
            },
            receivers,
        )
    }

    fn compute_weight(command: &Command) -> u32 {
        (1 + command.estimate_bytes() / WEIGHT_BYTES).min(QUEUE_CAPACITY / 2) as u32
    }

    fn get_slow_shard_index(&self) -> usize {
        self.shards.len() - 1
    }

    fn select_shard(&self, tree: u32) -> usize {
        tree as usize % self.get_slow_shard_index()
    }

    pub fn send(&self, job: Job) {
        let index = match job.slow_tree {
            Some(_) => self.get_slow_shard_index(),
            None => self.select_shard(job.get_assumed_tree()),
        };
        let shard = &self.shards[index];
        if let Err(mpsc::error::SendError(mut job)) = shard.send(job) {
            job.finish(Err(build_shutdown_error()));
        }
    }
}

impl Engine {
    pub(super) fn start_commit_shards(
        self: &Arc<Self>,
        receivers: Vec<mpsc::UnboundedReceiver<Job>>,
    ) {
        let (started_at, server_id) =
            if self.db.store.is_shared() { (self.now(), self.id) } else { (u64::MAX, 0) };
        for (shard_index, receiver) in receivers.into_iter().enumerate() {
            let commit_id_key =
                keys::extend(&keys::commit_ids_prefix(), (started_at, server_id, shard_index));
            let shard = CommitShard::new(
                self.clone(),
                receiver,
                commit_id_key,
                shard_index == self.committer.get_slow_shard_index(),
            );
            self.spawn_critical("a commit shard", shard.run());
        }
    }

    /// A random number, and the time by which [`Engine::prune_commit_ids`] judges the id.
    fn generate_commit_id(&self) -> Bytes {
        [self.generate_random_u64(), self.now()].map(u64::to_be_bytes).concat().into()
    }

    /// Deletes the keys of stopped shards. A running shard needs its commit id to resolve a commit
    /// with an unknown result, and its invalidation keys, which follow that id.
    pub(super) async fn prune_commit_ids(&self) -> Result<()> {
        let expired_at = self.now().saturating_sub(COMMIT_ID_TTL_MS);
        let end = keys::extend(&keys::commit_ids_prefix(), expired_at);
        let old_servers = KeyRange { begin: keys::commit_ids_prefix(), end };
        let transaction = self.db.run_transaction(|buffer| {
            let mut live_key: Option<Key> = None;
            for (key, value) in buffer.scan(&old_servers, 1_000) {
                let time_bytes = value.get(8..).and_then(|bytes| bytes.try_into().ok());
                if time_bytes.is_some_and(|bytes| u64::from_be_bytes(bytes) >= expired_at) {
                    live_key = Some(key);
                } else if live_key.as_ref().is_none_or(|live_key| !key.starts_with(live_key)) {
                    buffer.clear(key);
                }
            }
            Ok(())
        });
        transaction.await
    }

    /// Applies a client's `command`, or fails immediately with `Overloaded` if the queue is full.
    pub(super) async fn try_execute_command(&self, mut command: Command) -> Result<Reply> {
        let permit = self
            .committer
            .capacity
            .clone()
            .try_acquire_many_owned(Committer::compute_weight(&command));
        let permit = permit.map_err(|_| Error::Overloaded)?;
        self.apply_redaction(&mut command)?;
        let (callback, reply) = create_reply_channel();
        self.committer.send(Job::new(command, callback, permit));
        reply.await
    }

    /// Applies a `command` that completes work in progress, so it waits for queue capacity.
    pub(super) async fn execute_command(&self, command: Command) -> Result<Reply> {
        let (callback, reply) = create_reply_channel();
        self.submit_command(command, callback).await;
        reply.await
    }

    /// Like [`Engine::execute_command`], but with a `callback`, which is called in commit order and
    /// must not block.
    pub(super) async fn submit_command(&self, mut command: Command, callback: ReplyCallback) {
        if let Err(error) = self.apply_redaction(&mut command) {
            return callback(Err(error));
        }
        match self
            .committer
            .capacity
            .clone()
            .acquire_many_owned(Committer::compute_weight(&command))
            .await
        {
            Ok(permit) => self.committer.send(Job::new(command, callback, permit)),
            Err(_) => callback(Err(build_shutdown_error())),
        }
    }
}

fn create_reply_channel() -> (ReplyCallback, impl Future<Output = Result<Reply>>) {
    let (sender, receiver) = oneshot::channel();
    let callback = Box::new(move |result| drop(sender.send(result)));
    (callback, async { receiver.await.unwrap_or_else(|_| Err(build_shutdown_error())) })
}
