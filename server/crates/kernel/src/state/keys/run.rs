//! The keys of one run, and its entries in the indexes.

use std::{fmt, sync::Arc};

use foundationdb_tuple::{PackResult, TupleDepth, TuplePack, TupleUnpack};
use runlog_common::{
    Millis,
    error::Result,
    kv::{Key, KeyRange},
};
use serde::{Deserialize, Serialize};

use super::{
    FORK, RUN, approvals_prefix, definition_uses_prefix, ended_roots_prefix, extend, grants_prefix,
    join, listing_prefix, pack, prefix_range, queue_prefix, unpack,
};
use crate::state::{call_key::CallKey, lane::Lane};

/// Identifies a run.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RunKey {
    pub tenant: Arc<str>,
    pub id: Arc<str>,
}

/// The run prefix of a key. The suffix is skipped, because it may contain a number that is too
/// large for the tuple library to unpack without its type.
struct RunKeyPrefix(RunKey);

impl<'a> TupleUnpack<'a> for RunKeyPrefix {
    fn unpack(key: &'a [u8], depth: TupleDepth) -> PackResult<(&'a [u8], Self)> {
        let (_, (_, tenant, id)) = <(u16, String, String)>::unpack(key, depth)?;
        Ok((&[], Self(RunKey::new(tenant, id))))
    }
}

impl RunKey {
    pub fn new(tenant: impl Into<Arc<str>>, id: impl Into<Arc<str>>) -> Self {
        Self { tenant: tenant.into(), id: id.into() }
    }

    /// Returns the run of a key under [`super::runs_prefix`].
    pub fn from_store_key(key: &[u8]) -> Result<Self> {
        unpack(key).map(|RunKeyPrefix(run)| run)
    }

    /// Another run of the same tenant.
    pub fn with_id(&self, id: impl Into<Arc<str>>) -> Self {
        Self::new(self.tenant.clone(), id)
    }

    fn build_key(&self, subspace: u16, suffix: impl TuplePack) -> Key {
        join((RUN, &*self.tenant, &*self.id, subspace), suffix)
    }

    fn build_subspace_key(&self, subspace: u16) -> Key {
        pack((RUN, &*self.tenant, &*self.id, subspace))
    }

    pub fn key_range(&self) -> KeyRange {
        prefix_range((RUN, &*self.tenant, &*self.id))
    }

    pub fn record_key(&self) -> Key {
        self.build_subspace_key(0)
    }

    /// Has the reason while the run is paused, and an empty value once it has ended. Unlike the run
    /// record, it rarely changes, so watching or reading it causes few conflicts.
    pub fn status_key(&self) -> Key {
        self.build_subspace_key(1)
    }

    /// The batch of events that ends with `last_seq`.
    pub fn log_batch_key(&self, last_seq: u64) -> Key {
        self.build_key(2, last_seq)
    }

    /// The batches that hold `seq` and all later events.
    pub fn log_range_from(&self, seq: u64) -> KeyRange {
        KeyRange { begin: self.log_batch_key(seq), end: self.build_subspace_key(3) }
    }

    /// Stores the seq of an event with an external id.
    pub fn event_id_key(&self, id: &str) -> Key {
        self.build_key(3, id)
    }

    /// Prefix of the entries that do not fit in the run record.
    pub fn entries_prefix(&self) -> Key {
        self.build_subspace_key(4)
    }

    /// Prefix, followed by hash: the run's large payloads.
    pub fn blobs_prefix(&self) -> Key {
        self.build_subspace_key(5)
    }

    pub fn blob_key(&self, hash: &str) -> Key {
        self.build_key(5, hash)
    }

    /// A lease that was revoked, in case its worker still reports.
    pub fn revoked_lease_key(&self, secret: u64) -> Key {
        self.build_key(6, secret)
    }

    /// The seq of the latest decision on a call. Formats 1 to 3 stored whether it was granted.
    pub fn approval_decision_key(&self, call_id: &str) -> Key {
        self.build_key(7, call_id)
    }

    /// Prefix, followed by run id and seq: the calls that wait for this run's budget.
    pub fn budget_waiters_prefix(&self) -> Key {
        self.build_subspace_key(8)
    }

    /// Stores the token bound of the conversation of `request_id`, including its reply.
    pub fn conversation_length_key(&self, request_id: &str) -> Key {
        self.build_key(9, request_id)
    }

    /// Prefix, followed by seq: the events that are queued after the one that the group is
    /// handling.
    pub fn backlog_prefix(&self, group_id: u64) -> Key {
        self.build_key(10, group_id)
    }

    /// The seq at which a restored run requested a call's approval again. It supersedes earlier
    /// decisions.
    pub fn repeated_approval_key(&self, call_id: &str) -> Key {
        self.build_key(12, call_id)
    }

    /// Stores the status, turn and seq of the session message with `nonce`.
    pub fn nonce_key(&self, nonce: &str) -> Key {
        self.build_key(20, nonce)
    }

    /// The blob of an external algorithm's state.
    pub fn snapshot_key(&self) -> Key {
        self.build_subspace_key(11)
    }

    /// Stores the progress of the run's erasure.
    pub fn erasure_key(&self) -> Key {
        self.build_subspace_key(40)
    }

    /// Marks a child that was erased without its parent. The log still contains its id, so the id
    /// cannot be reused.
    pub fn erased_child_key(&self, id: &str) -> Key {
        self.build_key(41, id)
    }

    /// Stores the state that is needed to resume a restored run.
    pub fn pause_key(&self) -> Key {
        self.build_subspace_key(60)
    }

    /// Prefix, followed by run id and seq: the calls that wait until this run is resumed.
    pub fn paused_calls_prefix(&self) -> Key {
        self.build_subspace_key(100)
    }

    /// Prefix, followed by seq: the run's `runlog.result.kept` events with `result_key`.
    pub fn kept_results_prefix(&self, result_key: &str) -> Key {
        self.build_key(101, result_key)
    }

    /// The seq of the last kept result with `result_key` that this run has used.
    pub fn reuse_cursor_key(&self, result_key: &str) -> Key {
        self.build_key(102, result_key)
    }

    /// Prefix of the holds of the tree whose root is this run.
    pub fn holds_prefix(&self) -> Key {
        self.build_subspace_key(70)
    }

    /// The seq of a call's `runlog.tool.resolved`.
    pub fn resolution_key(&self, call_id: &str) -> Key {
        self.build_key(71, call_id)
    }

    /// Exists while the call waits for its answer.
    pub fn question_key(&self, call_id: &str) -> Key {
        self.build_key(90, call_id)
    }

    /// The seq of the answer to a question, or of its expiry.
    pub fn answer_key(&self, call_id: &str) -> Key {
        self.build_key(91, call_id)
    }

    /// Prefix, followed by run id: the run's forks. It outlives the run's own keys.
    pub fn forks_prefix(&self, incarnation: &str) -> Key {
        pack((FORK, &*self.tenant, &*self.id, incarnation))
    }

    pub fn ended_root_key(&self, is_scrubbed: bool, ended_at: Millis) -> Key {
        extend(&ended_roots_prefix(is_scrubbed), (&*self.tenant, ended_at, &*self.id))
    }

    pub fn definition_use_key(&self, hash: &str) -> Key {
        extend(&definition_uses_prefix(&self.tenant, hash), &*self.id)
    }

    /// Stores a guard's finding, by verdict id.
    pub fn verdict_key(&self, id: &str) -> Key {
        self.build_key(50, id)
    }

    /// Present once the task or the session message at `seq` has passed the input guards.
    pub fn task_check_key(&self, seq: u64) -> Key {
        self.build_key(51, seq)
    }

    pub fn approval_key(&self, call_id: &str) -> Key {
        extend(&approvals_prefix(&self.tenant), (&*self.id, call_id))
    }

    pub fn queued_call_key(
        &self,
        name: &str,
        lane: &Lane,
        queued_at: Millis,
        call: CallKey,
    ) -> Key {
        extend(&self.lane_prefix(name, lane), (queued_at, &*self.id, call.to_tuple()))
    }

    /// Prefix, followed by enqueue time: the tenant's calls in `lane`. The prefix of the default
    /// lane also covers the other lanes, which sort before its calls.
    pub fn lane_prefix(&self, name: &str, lane: &Lane) -> Key {
        match lane.to_key_element() {
            Some(element) => extend(&queue_prefix(name), (&*self.tenant, element)),
            None => extend(&queue_prefix(name), &*self.tenant),
        }
    }

    /// Returns the queue, the tenant and the enqueue time of a key from
    /// [`RunKey::queued_call_key`].
    pub fn parse_queued_call_key(key: &[u8]) -> Result<(String, String, Millis)> {
        if let Ok((_, queue, tenant, _lane, queued_at, _run, _call)) =
            unpack::<(u16, _, _, String, _, String, (u16, u64))>(key)
        {
            return Ok((queue, tenant, queued_at));
        }
        let (_, queue, tenant, queued_at, _run, _call): (u16, _, _, _, String, (u16, u64)) =
            unpack(key)?;
        Ok((queue, tenant, queued_at))
    }

    pub fn grant_key(&self, worker_id: &str) -> Key {
        extend(&grants_prefix(worker_id), (&*self.tenant, &*self.id))
    }

    pub fn listing_key(&self, facet: &str, value: &str, started_at: Millis) -> Key {
        extend(&listing_prefix(&self.tenant, facet, value), (u64::MAX - started_at, &*self.id))
    }
}

impl fmt::Display for RunKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "run {:?}", self.id)
    }
}
