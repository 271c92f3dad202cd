//! A run's internal timers. A run has one timer index entry, due no later than its first timer.

use runlog_common::{Millis, codec::decode, error::Result, kv::entry_kind::EntryKind};
use runlog_proto::catalog::{OutcomeKind, Payload, TimerFired};
use serde::de::IgnoredAny;

use crate::{
    Effect, MAX_WORK_UNITS, Reply, Transition,
    state::{
        call::Call,
        index::{InternalTimer, ScheduledJob, Timer, TimerIndexEntry},
        keys::{self, RunKey},
    },
    step::run::{ENGINE_SOURCE, EventOrigin, Run},
};

/// An internal timer that only a newer server can decode is retained, and checked again after this
/// delay.
const UNKNOWN_TIMER_RETRY_MS: u64 = 5_000;

impl Transition<'_> {
    pub(crate) fn fire_due_timers(
        &mut self,
        key: &RunKey,
        due_at: Millis,
        as_of: Millis,
    ) -> Result<Reply> {
        let index_key = keys::timer_index_key(due_at, &ScheduledJob::FireRunTimers(key.clone()));
        if self.buffer.get(&index_key).is_none() {
            return Ok(Reply::Done);
        }
        self.buffer.clear(index_key);
        self.update_run_if_exists(key, |run| {
            run.record.timer_due_at = run.record.timer_due_at.filter(|time| *time != due_at);
            run.is_timer_index_stale = true;
            run.prune_idle_workers(0);
            for (due_at, timer) in run
                .list_timers(MAX_WORK_UNITS / 4)?
                .into_iter()
                .filter(|(due_at, _)| *due_at <= as_of)
            {
                // Firing an earlier timer may have cleared this one.
                if let Some(timer) = timer
                    && run.remove_entry(&timer.to_entry_key(due_at)).is_some()
                {
                    run.fire_timer(timer, as_of)?;
                    run.reduce_events()?;
                }
            }
            Ok(())
        })
    }
}

impl Run<'_, '_> {
    pub fn set_timer(&mut self, timer: InternalTimer, due_at: Millis) {
        self.put_entry(timer.to_entry_key(due_at), &(due_at, timer));
        if self.record.timer_due_at.is_none_or(|time| due_at < time) {
            self.set_timer_index_entry(Some(due_at));
        }
    }

    /// Leaves the timer index entry unchanged. If it fires early, no timer is due and it is
    /// rescheduled.
    pub fn clear_timer(&mut self, timer: InternalTimer, due_at: Millis) {
        self.remove_entry(&timer.to_entry_key(due_at));
    }

    /// Replaces the internal timer of `call`. The caller must then store `call`.
    pub fn set_call_timer(&mut self, call: &mut Call, due_at: Option<Millis>) {
        if let Some(previous_due_at) = std::mem::replace(&mut call.timer_due_at, due_at) {
            self.clear_timer(InternalTimer::Call(call.key), previous_due_at);
        }
        if let Some(due_at) = due_at {
            self.set_timer(InternalTimer::Call(call.key), due_at);
        }
    }

    /// Defers the remaining work to a separate transition that is due immediately.
    pub fn schedule_continuation(&mut self) {
        // The due time is constant, so that a run has at most one `Continue` timer.
        self.set_timer(InternalTimer::Continue, self.record.started_at);
    }

    /// Returns the first `limit` internal timers. A variant that this version cannot decode is
    /// `None`.
    fn list_timers(&mut self, limit: usize) -> Result<Vec<(Millis, Option<InternalTimer>)>> {
        let decode_timer = |value: &[u8]| {
            decode(value).or_else(|_| {
                decode::<(Millis, IgnoredAny)>(value).map(|(due_at, _)| (due_at, None))
            })
        };
        self.list_entries(EntryKind::InternalTimer, limit)
            .iter()
            .map(|(_, value)| decode_timer(value))
            .collect()
    }

    fn find_first_due_time(&mut self) -> Result<Option<Millis>> {
        let timers = match self.list_timers(1)?.pop() {
            Some((_, None)) => self.list_timers(MAX_WORK_UNITS / 4)?,
            first_timer => return Ok(first_timer.map(|(due_at, _)| due_at)),
        };
        let retry_at = self.transition.now + UNKNOWN_TIMER_RETRY_MS;
        let due_times =
            timers.iter().map(|(due_at, timer)| timer.map_or(retry_at.max(*due_at), |_| *due_at));
        Ok(due_times.min())
    }

    pub fn update_timer_index(&mut self) -> Result<()> {
        if self.is_timer_index_stale || !self.is_open() {
            let first_due_at = self.find_first_due_time()?;
            if first_due_at != self.record.timer_due_at {
                self.set_timer_index_entry(first_due_at);
            }
        }
        Ok(())
    }

    fn set_timer_index_entry(&mut self, due_at: Option<Millis>) {
        let job = ScheduledJob::FireRunTimers(self.key.clone());
        if let Some(previous_due_at) = std::mem::replace(&mut self.record.timer_due_at, due_at) {
            self.transition.buffer.clear(keys::timer_index_key(previous_due_at, &job));
        }
        if let Some(due_at) = due_at {
            let root = Some(self.record.get_root_id(&self.key).clone());
            self.transition.buffer.write(
                keys::timer_index_key(due_at, &job),
                &TimerIndexEntry { server_id: self.transition.host.server_id(), root },
            );
            self.transition.effects.push(Effect::SchedulePoll(due_at));
        }
    }

    fn fire_timer(&mut self, internal_timer: InternalTimer, as_of: Millis) -> Result<()> {
        match internal_timer {
            InternalTimer::Call(key) => {
                self.get_call(key)?.map_or(Ok(()), |call| self.handle_call_timer(call, as_of))
            }
            InternalTimer::Timer(seq) => {
                if let Some(timer) = self
                    .get_entry::<Timer>(&EntryKind::Timer.build_key(seq))?
                    .filter(|_| self.is_open())
                {
                    let origin = EventOrigin {
                        cause_seq: Some(seq),
                        ..EventOrigin::from_cause(&timer.id, "fired")
                    };
                    self.record_event(
                        origin,
                        Payload::TimerFired(TimerFired { kind: timer.kind }),
                    )?;
                }
                Ok(())
            }
            InternalTimer::Deadline => {
                let payload = Payload::TimerFired(TimerFired { kind: "deadline".into() });
                let seconds = self.record.budget.deadline_s.unwrap_or_default();
                let reason = format!("the deadline of {seconds} s has passed");
                self.force_end(
                    self.build_singleton_origin("deadline", ENGINE_SOURCE),
                    payload,
                    OutcomeKind::Timeout,
                    &reason,
                )
            }
            InternalTimer::Continue if self.is_open() => self.continue_waiting_calls(),
            InternalTimer::Continue => self.clean_up_entries(),
        }
    }
}
