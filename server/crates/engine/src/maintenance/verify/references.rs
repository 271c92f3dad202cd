//! Checks, in one transaction, that everything a run record references exists.

use std::collections::BTreeMap;

use bytes::Bytes;
use runlog_agent::is_inline;
use runlog_common::{
    Millis,
    codec::{decode, encode},
    error::Result,
    kv::{Key, KeyRange, entry_kind::EntryKind},
};
use runlog_kernel::state::{
    TransactionBuffer,
    call::{Call, CallKey, Phase, Work},
    index::{InternalTimer, ScheduledJob, Timer},
    keys::{self, GroupKey, RunKey},
    pending_input::{InputKind, PendingInput},
    run_record::RunRecord,
};
use runlog_proto::catalog::Ledger;

/// More than any run can have.
const MAX_ENTRIES: usize = 10_000_000;

/// The mutable parts of a run, as read in one transaction.
pub struct RunSnapshot {
    pub record: RunRecord,
    pub entries: BTreeMap<Key, Bytes>,
    /// An ancestor has ended, so this run is about to be ended too.
    pub is_orphaned: bool,
    pub problems: Vec<String>,
}

pub fn read_all_entries(
    buffer: &mut TransactionBuffer,
    run: &RunKey,
    record: &RunRecord,
) -> BTreeMap<Key, Bytes> {
    record.entries.scan(buffer, run, &KeyRange::from_prefix(&[]), MAX_ENTRIES).into_iter().collect()
}

impl RunSnapshot {
    pub fn read(buffer: &mut TransactionBuffer, run: &RunKey) -> Result<Option<Self>> {
        let Some(record) = RunRecord::find(buffer, run)? else {
            let has_log = !buffer.scan(&run.log_range_from(0), 1).is_empty();
            return if has_log { RunRecord::load(buffer, run).map(|_| None) } else { Ok(None) };
        };
        if record.import_token.is_some() {
            return Ok(None);
        }
        let ended_ancestors = record
            .ancestors
            .iter()
            .filter(|ancestor| run.with_id(ancestor.id.clone()).has_ended(buffer));
        let is_orphaned = ended_ancestors.count() > 0;
        let mut snapshot = Self {
            entries: read_all_entries(buffer, run, &record),
            record,
            is_orphaned,
            problems: Vec::new(),
        };
        snapshot.check_indexes(buffer, run)?;
        snapshot.check_calls(buffer, run)?;
        snapshot.check_parent_and_children(buffer, run)?;
        Ok(Some(snapshot))
    }

    fn check_invariant(&mut self, condition: bool, problem: impl std::fmt::Display) {
        if !condition {
            self.problems.push(problem.to_string());
        }
    }

    fn decode_entries<T: serde::de::DeserializeOwned>(&self, kind: EntryKind) -> Result<Vec<T>> {
        self.entries
            .range(kind.to_key_range().to_bounds())
            .map(|(_, value)| decode(value))
            .collect()
    }

    fn has_internal_timer(&self, timer: InternalTimer, due_at: Millis) -> bool {
        self.entries.contains_key(&timer.to_entry_key(due_at))
    }

    fn check_indexes(&mut self, buffer: &mut TransactionBuffer, run: &RunKey) -> Result<()> {
        let record = self.record.clone();
        for (facet, value) in record.list_facets() {
            let is_listed =
                buffer.get(&run.listing_key(facet, &value, record.started_at)).is_some();
            self.check_invariant(
                is_listed,
                format_args!("it is missing from the listing {facet}={value}"),
            );
        }
        self.check_invariant(
            buffer.get(&run.status_key())
                == record.end.map(|_| Default::default()).or(record.pause.as_ref().map(encode)),
            "its status key disagrees with its record",
        );
        let was_started = record.ancestors.is_empty() || record.is_adopted;
        let is_intact = !record.is_erased && buffer.get(&run.erasure_key()).is_none();
        if was_started && is_intact && is_inline(&record.definition_hash) {
            let is_claimed = buffer.get(&run.definition_use_key(&record.definition_hash)).is_some();
            self.check_invariant(is_claimed, "its definition may be erased with another run");
        }
        let first_timer_at = self
            .decode_entries::<(Millis, InternalTimer)>(EntryKind::InternalTimer)?
            .first()
            .map(|(due_at, _)| *due_at);
        let is_scheduled_in_time = first_timer_at.is_none_or(|due_at| {
            record.timer_due_at.is_some_and(|scheduled_at| scheduled_at <= due_at)
        });
        let is_indexed = record.timer_due_at.is_none_or(|scheduled_at| {
            buffer
                .get(&keys::timer_index_key(
                    scheduled_at,
                    &ScheduledJob::FireRunTimers(run.clone()),
                ))
                .is_some()
        });
        self.check_invariant(
            is_scheduled_in_time && is_indexed,
            "it has an internal timer that no scheduled job will fire",
        );
        if record.is_restored {
            return Ok(());
        }
        if record.end.is_some() {
            let has_open_work = record.open_call_count + record.open_child_count > 0;
            self.check_invariant(
                !has_open_work
                    || self.has_internal_timer(InternalTimer::Continue, record.started_at),
                "it has ended, and nothing will close what is open",
            );
            return Ok(());
        }
        self.check_invariant(
            record
                .get_deadline()
                .is_none_or(|due_at| self.has_internal_timer(InternalTimer::Deadline, due_at)),
            "its deadline has no internal timer",
        );
        for timer in self.decode_entries::<Timer>(EntryKind::Timer)? {
            self.check_invariant(
                self.has_internal_timer(InternalTimer::Timer(timer.seq), timer.due_at),
                format_args!("timer {} has no internal timer", timer.id),
            );
        }
        Ok(())
    }

    /// Whether the approval request or the question of `call_id` is in all of its listings.
    fn is_listed(
        &self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
        kind: InputKind,
        call_id: &str,
    ) -> Result<bool> {
        let Some(input) = buffer.read::<PendingInput>(&kind.build_key(run, call_id))? else {
            return Ok(false);
        };
        let listing_keys = input.list_listing_keys(kind, run, &self.record);
        Ok(listing_keys.iter().filter(|key| buffer.get(key).is_none()).count() == 0)
    }

    fn check_calls(&mut self, buffer: &mut TransactionBuffer, run: &RunKey) -> Result<()> {
        let calls = [
            self.decode_entries::<Call>(EntryKind::Request)?,
            self.decode_entries(EntryKind::Delivery)?,
        ]
        .concat();
        let is_ending = self.is_orphaned || self.record.end.is_some();
        for call in &calls {
            let has_timer = call.timer_due_at.is_some_and(|due_at| {
                self.has_internal_timer(InternalTimer::Call(call.key), due_at)
            });
            let group = GroupKey { tenant: run.tenant.clone(), id: call.key.to_tuple().1 };
            let can_progress = match (&call.phase, &call.work) {
                _ if self.record.is_restored && matches!(call.key, CallKey::Request(_)) => true,
                _ if is_ending && !call.can_outlive_run() => true,
                (Phase::Ready, _) if self.record.interruption.is_some() => true,
                (Phase::Queued { queue, queued_at, lane }, _) => {
                    buffer.get(&run.queued_call_key(queue, lane, *queued_at, call.key)).is_some()
                }
                (Phase::Leased(lease), _) => {
                    buffer.get(&run.grant_key(&lease.worker_id)).is_some() && has_timer
                }
                (Phase::AwaitingApproval, Work::Tool(tool)) => {
                    self.is_listed(buffer, run, InputKind::Approval, &tool.call_id)?
                }
                (Phase::AwaitingAnswer, Work::Tool(tool)) => {
                    self.is_listed(buffer, run, InputKind::Question, &tool.call_id)?
                }
                (Phase::AwaitingBudget(owner), _) => buffer
                    .get(&keys::extend(
                        &run.with_id(owner.clone()).budget_waiters_prefix(),
                        (&*run.id, call.seq),
                    ))
                    .is_some(),
                (Phase::Paused(owner), _) => {
                    let owner = run.with_id(owner.clone());
                    let row_key = keys::extend(&owner.paused_calls_prefix(), (&*run.id, call.seq));
                    let will_release = |owner: RunRecord| owner.pause.is_some() || owner.is_resuming;
                    buffer.get(&row_key).is_some()
                        & RunRecord::find(buffer, &owner)?.is_some_and(will_release)
                }
                (Phase::Parked, Work::Tool(_)) => calls.iter().any(|other_call| {
                    matches!(&other_call.work, Work::Delivery(delivery) if delivery.parked_steps.contains(&call.seq))
                }),
                (Phase::Parked, _) => {
                    buffer.get(&keys::extend(&group.parked_prefix(), &*run.id)).is_some()
                }
                (Phase::Backoff, _) => has_timer,
                (Phase::AwaitingOrder, _) => {
                    calls.iter().any(|other_call| other_call.seq < call.seq)
                }
                (Phase::Ready | Phase::AwaitingApproval | Phase::AwaitingAnswer, _) => false,
            };
            self.check_invariant(
                can_progress,
                format_args!("nothing will advance the call at seq {}", call.seq),
            );
        }
        if self.record.has_budget_limit() {
            // Descendants' calls may account for the rest of the reservation.
            let reserved_total =
                calls.iter().fold(Ledger::default(), |sum, call| sum + call.reservation);
            let is_covered = reserved_total - self.record.account.reserved == Ledger::default();
            self.check_invariant(is_covered, "its calls hold more than its budget has reserved");
        }
        Ok(())
    }

    fn check_parent_and_children(
        &mut self,
        buffer: &mut TransactionBuffer,
        run: &RunKey,
    ) -> Result<()> {
        if let Some(parent) =
            self.record.ancestors.last().map(|parent| run.with_id(parent.id.clone()))
        {
            let open_child = RunRecord::find(buffer, &parent)?.map(|record| {
                record.entries.get(buffer, &parent, &EntryKind::Child.build_key(&*run.id))
            });
            let is_consistent =
                open_child.is_some_and(|entry| entry.is_some() == self.record.end.is_none());
            self.check_invariant(
                is_consistent,
                format_args!(
                    "its parent {:?} is missing, or disagrees on whether it has ended",
                    parent.id
                ),
            );
        }
        let children: Vec<Key> = self
            .entries
            .range(EntryKind::Child.to_key_range().to_bounds())
            .map(|(key, _)| key.clone())
            .collect();
        for key in children {
            let (_, id): (u16, String) = keys::unpack(&key)?;
            let child = RunRecord::find(buffer, &run.with_id(&*id))?;
            let is_linked = child.is_some_and(|child| {
                child.ancestors.last().is_some_and(|parent| parent.id == run.id)
            });
            self.check_invariant(
                is_linked,
                format_args!("its child {id:?} is missing, or has another parent"),
            );
        }
        Ok(())
    }
}
