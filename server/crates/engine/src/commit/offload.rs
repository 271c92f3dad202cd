//! Moves expensive commands from the regular shards to the slow shard, where they delay only each
//! other.
//!
//! A regular shard applies a command under a quota of metered cost. A command that exceeds it is
//! discarded, and applied again in the slow shard. The other commands of its run tree move there
//! too, so that they keep their order and do not conflict with its transaction.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use runlog_common::cost::{MILLISECOND, Nanos};
use runlog_kernel::Command;

/// The total cost allowed for one tenant's commands in a batch of a regular shard.
const TENANT_QUOTA: Nanos = 3 * MILLISECOND;
/// A command within this cost stays in its shard even if `TENANT_QUOTA` is exhausted.
const MIN_COMMAND_QUOTA: Nanos = MILLISECOND / 10;
/// A larger command goes directly to the slow shard.
const MAX_COMMAND_BYTES: usize = 256 << 10;
/// A batch of any shard accepts no more commands after its applied ones have cost this much.
const BATCH_QUOTA: Nanos = 5 * MILLISECOND;
/// The same, including the executions that a cache miss discarded. It is higher because on a shared
/// store most commands of a batch miss before the first is applied.
const BATCH_QUOTA_WITH_MISSES: Nanos = 50 * MILLISECOND;
/// The cost of applying a command, apart from the work that is metered.
const BASE_COMMAND_COST: Nanos = MILLISECOND / 25;

type SlowTreeMap = Mutex<HashMap<u32, Weak<SlowTree>>>;

/// The run trees that have a command in the slow shard.
#[derive(Default)]
pub struct SlowTrees(Arc<SlowTreeMap>);

/// Keeps a tree in the slow shard until the last clone is dropped.
pub struct SlowTree {
    tree: u32,
    trees: Arc<SlowTreeMap>,
}

impl SlowTrees {
    pub fn find(&self, tree: u32) -> Option<Arc<SlowTree>> {
        self.0.lock().get(&tree)?.upgrade()
    }

    /// Call only if [`SlowTrees::find`] returned `None` for `tree`.
    pub fn insert(&self, tree: u32) -> Arc<SlowTree> {
        let slow_tree = Arc::new(SlowTree { tree, trees: self.0.clone() });
        self.0.lock().insert(tree, Arc::downgrade(&slow_tree));
        slow_tree
    }
}

impl Drop for SlowTree {
    fn drop(&mut self) {
        let mut trees = self.trees.lock();
        if trees.get(&self.tree).is_some_and(|entry| entry.strong_count() == 0) {
            trees.remove(&self.tree);
        }
    }
}

/// The metered cost of one batch's commands.
#[derive(Default)]
pub struct BatchCost {
    by_tenant: HashMap<String, Nanos>,
    applied: Nanos,
    total: Nanos,
}

impl BatchCost {
    /// The quota of `command` in a regular shard, or `None` if it exceeds `MAX_COMMAND_BYTES`.
    pub fn get_quota(&self, command: &Command) -> Option<Nanos> {
        let spent_nanos = self.by_tenant.get(&*command.get_run_key().tenant).copied().unwrap_or(0);
        let quota = TENANT_QUOTA.saturating_sub(spent_nanos).max(MIN_COMMAND_QUOTA);
        (command.estimate_bytes() <= MAX_COMMAND_BYTES).then_some(quota)
    }

    pub fn add_command(&mut self, command: &Command, cost: Nanos, has_missed: bool) {
        self.total = self.total.saturating_add(cost);
        if !has_missed {
            self.applied = self.applied.saturating_add(cost).saturating_add(BASE_COMMAND_COST);
        }
        let tenant: &str = &command.get_run_key().tenant;
        match self.by_tenant.get_mut(tenant) {
            Some(spent_nanos) => *spent_nanos = spent_nanos.saturating_add(cost),
            None => drop(self.by_tenant.insert(tenant.into(), cost)),
        }
    }

    pub fn is_at_limit(&self) -> bool {
        self.applied >= BATCH_QUOTA || self.total >= BATCH_QUOTA_WITH_MISSES
    }
}
