//! The run record: the small mutable record that every transition reads and writes.

use std::sync::Arc;

use bytes::Bytes;
use runlog_common::{
    Millis,
    bounds::seconds_to_millis,
    codec,
    error::{Error, ErrorReason, Result},
    kv::{Key, KeyRange, entry_kind::EntryKind},
};
use runlog_proto::catalog::{
    Budget, EventRef, Labels, Ledger, OutcomeKind, PauseReason, Priority, ReuseScope,
};
use serde::{Deserialize, Serialize};

use super::{
    TransactionBuffer,
    call::Call,
    entries::Entries,
    holds::MapItem,
    keys::{self, RunKey},
    log_tail::LogTail,
    restored::ForkOrigin,
    session::{Session, Turn},
    trace::{self, Trace},
    usage::UsageItem,
};

/// The status of a run that has not ended.
pub const RUNNING: &str = "running";
/// Selects the running runs that an operator or a budget has paused, in a listing.
pub const PAUSED: &str = "paused";
/// Each run is in one of these two listings, which are given as a facet and a value.
pub const ROOT_LISTING: (&str, &str) = ("", "");
pub const CHILD_LISTING: (&str, &str) = ("child", "");
/// Selects the paused runs whose own budget is exhausted.
pub const PAUSED_BY_BUDGET: &str = "paused_by_budget";

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RunRecord {
    /// Distinguishes this run from a deleted run with the same id.
    pub incarnation: u64,
    pub agent: String,
    /// The hash of the run's resolved definition.
    pub definition_hash: String,
    /// From the root down to the parent.
    pub ancestors: Vec<Ancestor>,
    /// The label that the parent assigned to this run.
    pub tag: Option<String>,
    /// Whether a client started it as a child, and not its parent's algorithm.
    pub is_adopted: bool,
    pub user: String,
    /// A JSON object, or empty.
    pub meta: String,
    pub budget: Budget,
    pub started_at: Millis,
    pub next_seq: u64,
    pub end: Option<RunEnd>,
    pub ledger: Ledger,
    pub account: BudgetAccount,
    pub open_call_count: u32,
    pub open_child_count: u32,
    /// The due time of the run's timer index entry. It may be earlier than its first internal
    /// timer.
    pub timer_due_at: Option<Millis>,
    /// Workers that have no lease in this run, but remain in the grant index for the next
    /// transition.
    pub idle_workers: Vec<Arc<str>>,
    pub entries: Entries,
    pub session: Option<Session>,
    pub turn: Option<Turn>,
    /// The seq of the first event that has not been applied to the algorithm, if a transition
    /// deferred any.
    pub next_unapplied_seq: Option<u64>,
    /// Identifies an external algorithm's state after the last event that it acknowledged.
    pub state_token: u64,
    /// The seq of the event that the snapshot was committed with.
    pub snapshot_seq: Option<u64>,
    /// The seq of its `aaa.child.completed`, in its parent's log.
    pub parent_completion_seq: Option<u64>,
    /// The tombstone: its erasure has begun.
    pub is_erased: bool,
    /// Incremented when its copies of an erased child's data are scrubbed.
    pub scrub_count: u32,
    /// Whether it was added to its tenant's count of open runs.
    pub in_tenant_count: bool,
    /// Whether it is in the store's count of open runs.
    #[serde(default)]
    pub in_global_count: bool,
    #[serde(default)]
    pub trace: Option<Box<Trace>>,
    /// It was restored from a log, and has no queued call, internal timer or delivery until it is
    /// resumed.
    #[serde(default)]
    pub is_restored: bool,
    /// If set, the record only reserves the run id for the unfinished import or fork with this
    /// token.
    #[serde(default)]
    pub import_token: Option<u64>,
    #[serde(default)]
    pub fork: Option<Box<ForkOrigin>>,
    /// It has caused a hold, or has had a child that could have.
    #[serde(default)]
    pub may_have_holds: bool,
    /// The map items that it is in, outermost first.
    #[serde(default)]
    pub map_items: Vec<MapItem>,
    /// The resolutions and the corrections of arguments to include in its next model request.
    #[serde(default)]
    pub notices: Vec<EventRef>,
    /// A server has waited for its next transition, so each transition increments a notification
    /// key.
    #[serde(default)]
    pub should_notify_transitions: bool,
    /// A server has waited for its end, which then increments a notification key.
    #[serde(default)]
    pub should_notify_end: bool,
    /// The worker that probably has the external algorithm's state in memory.
    #[serde(default)]
    pub algorithm_worker: Option<Arc<str>>,
    /// The events that are not yet under the log's own keys. Empty unless the run is busy.
    #[serde(default)]
    pub log_tail: LogTail,
    /// The commit shard that may have this record in its cache.
    #[serde(default)]
    pub cache_owner: Option<Key>,
    /// Set by `runlog.run.interrupted`.
    #[serde(default)]
    pub interruption: Option<Box<Interruption>>,
    #[serde(default)]
    pub labels: Labels,
    /// The error type in the reason of its outcome.
    #[serde(default)]
    pub error_type: Option<String>,
    #[serde(default)]
    pub priority: Priority,
    /// The fallback model that last took over, and when.
    #[serde(default)]
    pub fallback: Option<(String, Millis)>,
    /// The tokens of its latest model reply and that reply's prompt, from which the size of the
    /// next prompt is estimated.
    #[serde(default)]
    pub last_reply_tokens: u64,
    /// The spend that is not yet in the usage journal.
    #[serde(default)]
    pub unreported_usage: Vec<UsageItem>,
    /// Set between `runlog.run.paused` and `runlog.run.resumed`.
    #[serde(default)]
    pub pause: Option<PauseReason>,
    /// It has been resumed, and some of the calls that its pause stopped have not been released.
    #[serde(default)]
    pub is_resuming: bool,
    /// The items of its maps that have failed without ending it.
    #[serde(default)]
    pub failed_item_count: u64,
    #[serde(default)]
    pub retry_of: Option<String>,
    #[serde(default)]
    pub retried_by: Option<String>,
    #[serde(default)]
    pub reuse: Option<Box<ReuseScope>>,
    /// Whether it is in [`CHILD_LISTING`]. The children of formats 1 to 3 are in [`ROOT_LISTING`].
    #[serde(default)]
    pub in_child_listing: bool,
    /// The call that was last written to `entries`, with that value. The next transition probably
    /// reads it, and need not decode it if the record was cached.
    #[serde(skip)]
    pub decoded_call: Option<Box<(Bytes, Call)>>,
}

/// The progress of an interruption. Each key is the last entry that needs no more attention.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Interruption {
    pub last_call_key: Option<Key>,
    pub last_child_key: Option<Key>,
    /// The seq of the model request that exists only for guards to check the turn's message.
    #[serde(default)]
    pub message_check_seq: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ancestor {
    pub id: Arc<str>,
    /// Whether it has a budget limit that its descendants' calls must reserve against.
    pub has_budget_limit: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RunEnd {
    pub kind: OutcomeKind,
    /// The seq of `aaa.run.completed`.
    pub seq: u64,
    pub ended_at: Millis,
}

/// The budget usage of a run with a budget limit and all its descendants.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BudgetAccount {
    /// Includes the possible spend of lost attempts.
    pub spent: Ledger,
    pub reserved: Ledger,
    pub waiter_count: u32,
}

impl RunRecord {
    // These two are not generic, so that other crates do not compile the large serde code again.
    #[inline(never)]
    pub fn encode(&self) -> Bytes {
        codec::encode(self)
    }

    #[inline(never)]
    pub(super) fn decode(value: &[u8]) -> Result<Self> {
        codec::decode(value)
    }

    pub fn find(buffer: &mut TransactionBuffer, run: &RunKey) -> Result<Option<Self>> {
        buffer.read_record(&run.record_key())
    }

    /// Reads a part of the record. Cheaper than [`RunRecord::find`] if that may follow.
    pub fn inspect<T>(
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        inspect: impl FnOnce(&Self) -> T,
    ) -> Result<Option<T>> {
        buffer.inspect_record(&run.record_key(), inspect)
    }

    /// Every change to an existing record must use this, so that no cache keeps the old one.
    pub fn store(mut self, buffer: &mut TransactionBuffer, run: &RunKey) {
        let (key, is_busy) = (run.record_key(), self.is_busy());
        if !is_busy || buffer.always_checkpoints {
            self.log_tail.checkpoint(buffer, run);
        }
        if let Some(owner) = self.cache_owner.take()
            && Some(&owner) != buffer.get_cache_owner()
        {
            buffer.set(keys::invalidation_key(&owner, &key), Default::default());
        }
        self.cache_owner = buffer.get_cache_owner().filter(|_| is_busy).cloned();
        buffer.write_record(key, self);
    }

    /// Whether a worker holds a lease, so that another transition is certain to follow.
    fn is_busy(&self) -> bool {
        self.end.is_none() && !self.is_erased && self.entries.has_inline(EntryKind::Worker)
    }

    pub fn load(buffer: &mut TransactionBuffer, run: &RunKey) -> Result<Self> {
        let record = Self::find(buffer, run)?.filter(|record| record.import_token.is_none());
        record.ok_or_else(|| Self::build_not_found_error(run))
    }

    pub fn build_not_found_error(run: &RunKey) -> Error {
        Error::NotFound(format!("there is no {run}"))
    }

    pub fn get_root_id<'a>(&'a self, run: &'a RunKey) -> &'a Arc<str> {
        self.ancestors.first().map_or(&run.id, |root| &root.id)
    }

    /// Whether it is a session's turn, and not a descendant or a fork of one.
    pub fn is_turn(&self) -> bool {
        let parent_and_turn = self.ancestors.last().zip(self.turn.as_ref());
        parent_and_turn.is_some_and(|(parent, turn)| *parent.id == turn.history.session_id)
    }

    /// Whether its definition was resolved for it, and is not one of its parent's.
    pub fn has_own_definition(&self) -> bool {
        self.ancestors.is_empty() || self.is_adopted || self.is_turn()
    }

    pub fn derive_span_id(&self) -> u64 {
        trace::derive_span_id(&[self.incarnation])
    }

    pub fn has_budget_limit(&self) -> bool {
        let Budget { max_steps, max_tokens, max_cost, .. } = self.budget;
        max_steps.is_some() || max_tokens.is_some() || max_cost.is_some()
    }

    pub fn get_deadline(&self) -> Option<Millis> {
        self.budget
            .deadline_s
            .map(|seconds| self.started_at.saturating_add(seconds_to_millis(seconds)))
    }

    /// Why the run itself is paused, if it is. An ancestor's pause also stops its calls.
    pub fn get_pause_reason(&self) -> Option<PauseReason> {
        (self.is_restored && self.end.is_none()).then_some(PauseReason::Import).or(self.pause)
    }

    pub fn get_status(&self) -> String {
        self.end.map_or_else(|| RUNNING.into(), |end| end.kind.to_string())
    }

    /// The listings that the run is in, as facets and values.
    pub fn list_facets(&self) -> Vec<(&'static str, String)> {
        let user = (!self.user.is_empty()).then(|| self.user.clone());
        let (facet, value) = if self.in_child_listing { CHILD_LISTING } else { ROOT_LISTING };
        let mut facets = vec![
            (facet, value.into()),
            ("agent", self.agent.clone()),
            ("status", self.get_status()),
        ];
        facets.extend(user.clone().map(|user| ("user", user)));
        facets.extend(self.pause.map(|_| ("status", PAUSED.into())));
        if self.pause == Some(PauseReason::Budget) {
            facets.push(("status", PAUSED_BY_BUDGET.into()));
        }
        facets.extend(self.error_type.clone().map(|error_type| ("error", error_type)));
        facets.extend(Self::list_label_facets(&self.labels));
        for open_only in [false, true]
            .into_iter()
            .filter(|open_only| self.session.is_some() && (!open_only || self.end.is_none()))
        {
            let users = [String::new()].into_iter().chain(user.clone());
            facets.extend(users.map(|user| (Self::get_session_facet(open_only), user)));
        }
        facets
    }

    /// No label key contains `=`.
    pub fn list_label_facets(labels: &Labels) -> impl Iterator<Item = (&'static str, String)> {
        labels.iter().map(|(key, value)| ("label", format!("{key}={value}")))
    }

    /// The run's keys in the listings, the retention index and its original run's fork index.
    pub fn list_index_keys(&self, run: &RunKey, is_scrubbed: bool) -> Vec<Key> {
        let facets = self.list_facets().into_iter();
        let listing_keys =
            facets.map(|(facet, value)| run.listing_key(facet, &value, self.started_at));
        let end = self.end.filter(|_| self.ancestors.is_empty());
        let ended_root_key = end.map(|end| run.ended_root_key(is_scrubbed, end.ended_at));
        listing_keys
            .chain(ended_root_key)
            .chain(self.fork.as_ref().map(|fork| fork.build_index_key(run)))
            .collect()
    }

    /// The prefix of the run's unresolved calls in the listing of `user`, or of the whole tenant if
    /// `user` is empty.
    pub fn build_unresolved_prefix(&self, run: &RunKey, user: &str) -> Key {
        keys::extend(
            &keys::unresolved_calls_prefix(&run.tenant, user),
            (&**self.get_root_id(run), &*run.id),
        )
    }

    fn iter_unresolved_prefixes(&self, run: &RunKey) -> impl Iterator<Item = Key> {
        let users = [""].into_iter().chain(Some(&*self.user).filter(|user| !user.is_empty()));
        users.map(|user| self.build_unresolved_prefix(run, user))
    }

    /// A call's rows in the listings of calls whose outcome is unknown.
    pub fn list_unresolved_keys(&self, run: &RunKey, call_id: &str, seq: u64) -> Vec<Key> {
        self.iter_unresolved_prefixes(run)
            .map(|prefix| keys::extend(&prefix, (call_id, seq)))
            .collect()
    }

    /// Removes the run's calls from those listings.
    pub fn clear_unresolved_calls(&self, buffer: &mut TransactionBuffer, run: &RunKey) {
        if self.may_have_holds {
            self.iter_unresolved_prefixes(run)
                .for_each(|prefix| buffer.clear_range(KeyRange::from_prefix(&prefix)));
        }
    }

    /// The number of forks between this run and a run that was started directly.
    pub fn get_fork_generation(&self) -> u32 {
        self.fork.as_ref().map_or(0, |fork| fork.generation)
    }

    /// Checks that the log has only been appended to since this record was read.
    pub fn check_unchanged(&self, buffer: &mut TransactionBuffer, run: &RunKey) -> Result<()> {
        let get_version = |record: &Self| {
            (
                record.incarnation,
                record.is_erased,
                record.scrub_count,
                record.definition_hash.clone(),
            )
        };
        match Self::find(buffer, run)?
            .is_some_and(|current_record| get_version(&current_record) == get_version(self))
        {
            true => Ok(()),
            false => {
                Err(Error::Unavailable(format!("an erasure changed {run} while it was being read")))
            }
        }
    }

    /// Fails for an open child in a paused tree, because its paused parent could not process its
    /// completion.
    pub fn check_can_end_independently(&self, run: &RunKey) -> Result<()> {
        if !self.is_restored || self.end.is_some() || self.ancestors.is_empty() {
            return Ok(());
        }
        let message =
            format!("{run} is paused: resume its tree, or cancel {:?}", self.get_root_id(run));
        Err(Error::Rejected(ErrorReason::RunPaused, message))
    }

    /// The facet's values are user names, and the empty value lists all users.
    pub fn get_session_facet(open_only: bool) -> &'static str {
        if open_only { "open session" } else { "session" }
    }
}
