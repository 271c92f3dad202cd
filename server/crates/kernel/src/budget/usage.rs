//! Counts a tenant's open runs and its spend.
//!
//! Spend accumulates in the run record, which every transition writes anyway, and moves to the
//! usage journal later. Only a tenant with limits has counters that each call adds to.

use std::mem;

use runlog_common::Millis;
use runlog_proto::catalog::{Ledger, Payload};

use crate::{
    Effect, Transition,
    run::lifecycle::NewRun,
    state::{
        call::hash_root_id,
        keys,
        spend_limits::{SpendAccount, hash_user},
        usage::{DAY_MS, OutcomeItem, ShardedCounter, UsageEntry, UsageItem},
    },
    step::run::Run,
};

/// How long spend may stay in the run record.
const MAX_REPORT_DELAY_MS: Millis = 60_000;
const MAX_UNREPORTED_ITEMS: usize = 8;

impl Transition<'_> {
    /// Lowers the budget of a root or a turn to the tenant's limit, which then also covers its
    /// descendants.
    pub(crate) fn apply_tenant_budget_limit(&mut self, new_run: &mut NewRun) {
        if new_run.record.session.is_none() {
            new_run.record.budget = new_run
                .record
                .budget
                .within(self.host.as_read_only().get_limits(&new_run.key.tenant).budget);
        }
    }
}

impl Run<'_, '_> {
    fn add_to_open_runs(&mut self, amount: i64) {
        let counter = ShardedCounter::from_open_runs(&self.key.tenant);
        counter.add_amount(self.transition.buffer, hash_root_id(&self.key.id), amount);
    }

    /// Counts a new event. A model's spend is counted when it is charged, since its events do not
    /// name the model.
    pub fn count_usage(&mut self, payload: &Payload) {
        match payload {
            Payload::RunStarted(_) => {
                let limits = self.transition.host.as_read_only().get_limits(&self.key.tenant);
                if limits.max_open_runs.is_some() {
                    self.record.in_tenant_count = true;
                    self.add_to_open_runs(1);
                }
            }
            Payload::RunCompleted(_) if self.record.in_tenant_count => self.add_to_open_runs(-1),
            // The run that is retried has counted a reused result.
            _ if self
                .new_events
                .last()
                .is_some_and(|event| matches!(event.payload, Payload::ResultReused(_))) => {}
            Payload::ToolCompleted(_) | Payload::ToolFailed(_) => self.add_usage("", Ledger::STEP),
            _ => {}
        }
    }

    /// Counts `spend` on `model`, which is empty for a tool.
    pub fn add_usage(&mut self, model: &str, spend: Ledger) {
        if spend == Ledger::default() {
            return;
        }
        let Transition { host, buffer, now, .. } = &mut *self.transition;
        let (items, day) = (&mut self.record.unreported_usage, *now / DAY_MS);
        match items.iter_mut().find(|item| item.day == day && item.model == model) {
            Some(item) => item.spend = item.spend + spend,
            None => items.push(UsageItem { day, model: model.into(), spend }),
        }
        let limits = host.as_read_only().get_limits(&self.key.tenant);
        if limits.has_spend_limit() {
            let shard = (*now, hash_root_id(&self.key.id));
            SpendAccount::iter_for_run(&self.key.tenant, hash_user(&self.record.user))
                .for_each(|account| account.add_spend(buffer, limits, shard, spend));
        }
    }

    /// Returns the outcome of a root or a turn that has ended in this transition. A session has
    /// none, because its duration is not a latency.
    fn find_new_outcome(&self) -> Option<OutcomeItem> {
        let record = &self.record;
        let first_new_seq = record.next_seq - self.new_events.len() as u64;
        let end = record.end.filter(|end| end.seq >= first_new_seq)?;
        let is_counted =
            record.is_turn() || (record.ancestors.is_empty() && record.session.is_none());
        is_counted.then(|| OutcomeItem {
            day: end.ended_at / DAY_MS,
            kind: end.kind,
            duration_ms: end.ended_at.saturating_sub(record.started_at),
        })
    }

    /// Moves the run's spend to the journal when it ends, or when its timer index entry fires. A
    /// lease leaves such an entry, so an ordinary step need not write the journal.
    pub fn report_usage_if_due(&mut self) {
        let (item_count, now) = (self.record.unreported_usage.len(), self.transition.now);
        let can_wait = self.is_open()
            && !self.is_timer_index_stale
            && item_count <= MAX_UNREPORTED_ITEMS
            && self.record.timer_due_at.is_some_and(|due_at| due_at <= now + MAX_REPORT_DELAY_MS);
        let outcome = self.find_new_outcome();
        if (item_count == 0 && outcome.is_none()) || can_wait {
            return;
        }
        let entry = UsageEntry {
            tenant: self.key.tenant.clone(),
            user: if item_count == 0 { String::new() } else { self.record.user.clone() },
            agent: self.record.agent.clone(),
            items: mem::take(&mut self.record.unreported_usage),
            outcome,
        };
        self.transition.buffer.append_versionstamped(keys::usage_journal_prefix(), &entry);
        self.transition.effects.push(Effect::UsageReported);
    }
}
