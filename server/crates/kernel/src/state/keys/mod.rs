//! The key layout. A key is a FoundationDB tuple whose first element identifies its kind.

mod group;
mod limits;
mod notification;
mod run;
mod schedule;

pub use group::GroupKey;
pub use limits::*;
pub use notification::RunChange;
pub use run::RunKey;
pub use runlog_common::kv::tuple::{extend, join, pack, prefix_range, unpack, unpack_suffix};
use runlog_common::{
    Millis,
    codec::encode,
    kv::{Key, KeyRange},
};
pub use schedule::ScheduleKey;

use super::index::ScheduledJob;

const SINGLETON: u16 = 0;
const AGENT: u16 = 1;
const DEFINITION: u16 = 2;
const DECLARATION: u16 = 3;
const RUN: u16 = 4;
const LISTING: u16 = 5;
const APPROVAL: u16 = 6;
const QUEUE: u16 = 7;
const TIMER_INDEX: u16 = 8;
const GROUPS: u16 = 9;
const GROUP: u16 = 10;
const WORKER: u16 = 11;
const GRANT: u16 = 12;
const NOTIFICATION: u16 = 13;
const COMMIT_ID: u16 = 14;
const UPLOAD: u16 = 15;
const USER_APPROVAL: u16 = 30;
const ERASURE_JOB: u16 = 31;
const ENDED_ROOT: u16 = 32;
const DEFINITION_USE: u16 = 33;
const USAGE: u16 = 34;
const MEMORY: u16 = 50;
const FORK: u16 = 60;
const UNRESOLVED: u16 = 70;
const SERVER: u16 = 71;
const SERVER_RULES: u16 = 72;
const SERVER_WORKERS: u16 = 73;
const PENDING_INPUT: u16 = 90;
const BULK_OPERATION: u16 = 100;
const SCHEDULE: u16 = 120;
const SCHEDULE_INPUT: u16 = 121;
const SCHEDULE_CLAIM: u16 = 122;
const SCHEDULE_COUNT: u16 = 123;
const CONFIGURED: u16 = 124;

pub fn format_version_key() -> Key {
    pack((SINGLETON, "format"))
}

/// When the latest outage ended.
pub fn outage_end_key() -> Key {
    pack((SINGLETON, "resumed"))
}

/// Prefix, followed by shard: the counters whose sum is the number of open runs.
pub fn open_runs_prefix() -> Key {
    pack((SINGLETON, "open"))
}

pub const OPEN_RUNS_SHARD_COUNT: u64 = 64;

/// Prefix, followed by agent name: the hash of each agent's file.
pub fn agents_prefix(tenant: &str) -> Key {
    pack((AGENT, tenant))
}

/// The blob key of an agent's file or of a resolved definition.
pub fn definition_key(tenant: &str, hash: &str) -> Key {
    pack((DEFINITION, tenant, hash))
}

/// Prefix, followed by queue: every [`declaration_key`] of the tenant's workers.
pub fn declarations_prefix(tenant: &str) -> Key {
    pack((DECLARATION, tenant))
}

/// What a worker last declared for a queue.
pub fn declaration_key(tenant: &str, queue: &str) -> Key {
    pack((DECLARATION, tenant, queue))
}

/// Prefix, followed by tenant and run id: all keys of each run.
pub fn runs_prefix() -> Key {
    pack(RUN)
}

/// Prefix of the runs whose `facet` is `value`, newest first.
pub fn listing_prefix(tenant: &str, facet: &str, value: &str) -> Key {
    pack((LISTING, tenant, facet, value))
}

/// Prefix, followed by run id and call id: the calls that wait for approval.
pub fn approvals_prefix(tenant: &str) -> Key {
    pack((APPROVAL, tenant))
}

/// Prefix, followed by server id: the servers of a cluster.
pub fn servers_prefix() -> Key {
    pack(SERVER)
}

/// The blob of the rules that a server's workers have declared.
pub fn server_rules_key(server_id: u64) -> Key {
    pack((SERVER_RULES, server_id))
}

/// The blob that lists the workers that are connected to a server.
pub fn server_workers_key(server_id: u64) -> Key {
    pack((SERVER_WORKERS, server_id))
}

/// Prefix, followed by root, run id, call id and seq: the calls with an unknown outcome of `user`,
/// or of the whole tenant if `user` is empty.
pub fn unresolved_calls_prefix(tenant: &str, user: &str) -> Key {
    pack((UNRESOLVED, tenant, user))
}

/// The approvals of every tenant.
pub fn approvals_range() -> KeyRange {
    prefix_range(APPROVAL)
}

/// The index of approvals by user that formats 2 and 3 kept.
pub fn user_approvals_range() -> KeyRange {
    prefix_range(USER_APPROVAL)
}

/// Prefix, followed by tenant: the listings of approval requests and questions.
pub fn pending_inputs_prefix() -> Key {
    pack(PENDING_INPUT)
}

/// Prefix, followed by tenant, lane and enqueue time: the calls that wait for a worker.
pub fn queue_prefix(name: &str) -> Key {
    pack((QUEUE, name))
}

pub fn queues_range() -> KeyRange {
    prefix_range(QUEUE)
}

/// The ranges of the queues, the timer index, the approvals and the listings.
pub fn index_ranges() -> [KeyRange; 4] {
    [QUEUE, TIMER_INDEX, APPROVAL, LISTING].map(prefix_range)
}

/// Incremented when a call is added to the queue.
pub fn queue_notification_key(name: &str) -> Key {
    pack((NOTIFICATION, 0, name))
}

/// Incremented when another server revokes a lease of this worker, or of one with the same hash
/// bucket.
pub fn worker_notification_key(worker_id: &str) -> Key {
    pack((
        NOTIFICATION,
        1,
        worker_id.bytes().fold(0u8, |hash, byte| hash.wrapping_mul(31) ^ byte) as u16,
    ))
}

pub fn timer_index_key(due_at: Millis, job: &ScheduledJob) -> Key {
    pack((TIMER_INDEX, due_at, &*encode(job)))
}

pub fn timer_index_range() -> KeyRange {
    prefix_range(TIMER_INDEX)
}

/// The tenant's groups, subscriptions and paused agents, in one value, since every commit needs them all.
pub fn groups_key(tenant: &str) -> Key {
    pack((GROUPS, tenant))
}

/// Prefix, followed by worker id: the session through which each worker may be granted tasks.
pub fn workers_prefix() -> Key {
    pack(WORKER)
}

/// Prefix, followed by tenant and run id: the runs in which this worker may hold leases.
pub fn grants_prefix(worker_id: &str) -> Key {
    pack((GRANT, worker_id))
}

/// Prefix, followed by server start time, server and shard: the id of each commit shard's latest
/// commit.
pub fn commit_ids_prefix() -> Key {
    pack(COMMIT_ID)
}

/// Tells the shard whose commit id is at `owner` that another writer has changed a run record. It
/// has a hash, so that it does not retain the id of an erased run.
pub fn invalidation_key(owner: &Key, record_key: &Key) -> Key {
    extend(owner, hash_record_key(record_key))
}

pub fn hash_record_key(record_key: &Key) -> u64 {
    xxhash_rust::xxh3::xxh3_64(record_key)
}

/// The key of a payload that was uploaded with `WritePayload`.
pub fn upload_key(tenant: &str, id: &str) -> Key {
    pack((UPLOAD, tenant, id))
}

/// Prefix of the unfinished erasure jobs.
pub fn erasure_jobs_prefix() -> Key {
    pack(ERASURE_JOB)
}

/// Prefix, followed by tenant, end time and run id: the root runs that have ended.
pub fn ended_roots_prefix(is_scrubbed: bool) -> Key {
    pack((ENDED_ROOT, is_scrubbed))
}

/// Prefix, followed by run id: the runs that were started with this inline definition.
pub fn definition_uses_prefix(tenant: &str, hash: &str) -> Key {
    pack((DEFINITION_USE, tenant, hash))
}

/// Prefix, followed by id: the tenant's bulk operations.
pub fn bulk_operations_prefix(tenant: &str) -> Key {
    pack((BULK_OPERATION, tenant))
}

/// A tenant's agents, definitions and uploads.
pub fn tenant_resource_ranges(tenant: &str) -> [KeyRange; 3] {
    [AGENT, DEFINITION, UPLOAD].map(|kind| prefix_range((kind, tenant)))
}

/// Prefix, followed by day and kind: the counters for the tenant's limits.
pub fn usage_prefix(tenant: &str) -> Key {
    pack((USAGE, tenant))
}

/// Prefix, followed by user: the built-in memory store.
pub fn memory_prefix(tenant: &str) -> Key {
    pack((MEMORY, tenant))
}

/// Prefix, followed by tenant and name: the stored resources that came from the configuration key
/// `section`.
pub fn configured_resources_prefix(section: &str) -> Key {
    pack((CONFIGURED, section))
}

/// The ranges of the data that an export includes. Each is ordered by tenant.
pub fn exported_ranges() -> [KeyRange; 5] {
    [RUN, AGENT, GROUPS, MEMORY, SCHEDULE].map(prefix_range)
}
