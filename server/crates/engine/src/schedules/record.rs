//! A schedule's stored state, and the rules by which its ticks become runs.
//!
//! A transaction chooses the id of the next run and writes a claim key for it. The run's start
//! deletes that key, and fails without it. So any server may attempt the start, and a tick still
//! has at most one run.

use std::collections::VecDeque;

use jiff::Timestamp;
use runlog_common::{
    Millis,
    error::{Error, ErrorReason, Result},
};
use runlog_config::{Overlap, ScheduleConfig};
use runlog_kernel::state::{
    TransactionBuffer,
    keys::{RunKey, ScheduleKey},
    run_record::RunRecord,
};
use serde::{Deserialize, Serialize};

const MAX_QUEUED_TICKS: usize = 100;
/// How often a schedule with queued ticks checks whether its last run has ended.
const QUEUE_POLL_INTERVAL_MS: Millis = 1_000;
const INITIAL_BACKOFF_MS: Millis = 1_000;
const MAX_BACKOFF_MS: Millis = 60_000;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ScheduleRecord {
    /// A `ScheduleConfig` as JSON. Its input is in a separate blob.
    pub settings: String,
    pub is_configured: bool,
    pub is_paused: bool,
    pub next_tick_at: Option<Millis>,
    /// No later tick is at or before this, whatever a server's clock says.
    pub last_tick_at: Millis,
    pub queued_ticks: VecDeque<Millis>,
    pub pending_start: Option<PendingStart>,
    pub last_firing: Option<Firing>,
    pub error: Option<String>,
    pub skipped_tick_count: u64,
    /// The due time of its entry in the timer index.
    pub job_due_at: Option<Millis>,
}

/// A tick or a trigger, and its run.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Firing {
    pub fired_at: Millis,
    pub run_id: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PendingStart {
    pub firing: Firing,
    pub attempt_count: u32,
    pub next_attempt_at: Millis,
}

/// A schedule in a transaction.
pub struct Schedule<'a> {
    pub buffer: &'a mut TransactionBuffer,
    pub key: &'a ScheduleKey,
    pub record: ScheduleRecord,
    pub settings: ScheduleConfig,
}

pub fn convert_to_timestamp(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time as i64).unwrap_or(Timestamp::MAX)
}

impl ScheduleRecord {
    pub fn decode_settings(&self) -> Result<ScheduleConfig> {
        serde_json::from_str(&self.settings)
            .map_err(|error| Error::Corrupt(format!("the settings of a schedule: {error}")))
    }

    /// When the schedule next has something to do.
    pub fn find_due_time(&self, now: Millis) -> Option<Millis> {
        let start_at = match &self.pending_start {
            Some(start) => Some(start.next_attempt_at),
            None => self.queued_ticks.front().map(|_| now + QUEUE_POLL_INTERVAL_MS),
        };
        start_at.into_iter().chain(self.next_tick_at).min()
    }
}

impl<'a> Schedule<'a> {
    pub fn find(buffer: &'a mut TransactionBuffer, key: &'a ScheduleKey) -> Result<Option<Self>> {
        let Some(record) = buffer.read::<ScheduleRecord>(&key.record_key())? else {
            return Ok(None);
        };
        let mut schedule = Self { buffer, key, settings: record.decode_settings()?, record };
        schedule.settle_pending_start();
        Ok(Some(schedule))
    }

    pub fn load(buffer: &'a mut TransactionBuffer, key: &'a ScheduleKey) -> Result<Self> {
        Self::find(buffer, key)?
            .ok_or_else(|| Error::NotFound(format!("there is no schedule {:?}", key.name)))
    }

    fn build_run_key(&self, run_id: &str) -> RunKey {
        RunKey::new(self.key.tenant.clone(), run_id)
    }

    /// Records the pending run as the last one, if it has started.
    fn settle_pending_start(&mut self) {
        let Some(PendingStart { firing, .. }) = &self.record.pending_start else { return };
        let claim_key = self.key.claim_key(&firing.run_id);
        let record_key = self.build_run_key(&firing.run_id).record_key();
        // A client may have taken a trigger's run id, which leaves the claim unused.
        match [&claim_key, &record_key].map(|key| self.buffer.get(key).is_some()) {
            [true, false] => return,
            [true, true] => self.buffer.clear(claim_key),
            [false, _] => {}
        }
        self.record.last_firing = self.record.pending_start.take().map(|start| start.firing);
        self.record.error = None;
    }

    /// Prevents the pending run from starting. Returns whether there was one.
    pub fn withdraw_pending_start(&mut self) -> bool {
        let Some(start) = self.record.pending_start.take() else { return false };
        self.buffer.clear(self.key.claim_key(&start.firing.run_id));
        true
    }

    pub fn is_pending(&self, run_id: &str) -> bool {
        self.record.pending_start.as_ref().is_some_and(|start| start.firing.run_id == run_id)
    }

    fn set_pending_start(&mut self, firing: Firing, next_attempt_at: Millis) {
        self.buffer.set(self.key.claim_key(&firing.run_id), Default::default());
        self.record.pending_start =
            Some(PendingStart { firing, attempt_count: 0, next_attempt_at });
    }

    /// The id of the last run, if it is open and `overlap` makes the next one depend on that.
    fn find_blocking_run(&mut self) -> Result<Option<String>> {
        let firing = self.record.last_firing.as_ref();
        let Some(firing) = firing.filter(|_| self.settings.overlap != Overlap::Allow) else {
            return Ok(None);
        };
        let run = self.build_run_key(&firing.run_id);
        let is_open = RunRecord::inspect(self.buffer, &run, |record| record.end.is_none())?;
        Ok((is_open == Some(true)).then(|| firing.run_id.clone()))
    }

    pub fn reset_next_tick(&mut self, now: Millis) -> Result<()> {
        self.record.next_tick_at = match self.record.is_paused {
            true => None,
            false => {
                self.settings.parse_recurrence()?.find_next_tick(now.max(self.record.last_tick_at))
            }
        };
        Ok(())
    }

    pub fn set_paused(&mut self, is_paused: bool, now: Millis) -> Result<()> {
        if std::mem::replace(&mut self.record.is_paused, is_paused) == is_paused {
            return Ok(());
        }
        if is_paused {
            self.withdraw_pending_start();
            self.record.queued_ticks.clear();
        }
        self.reset_next_tick(now)
    }

    /// Fires the latest tick that is due. Returns the run to start now, if there is one.
    pub fn advance(&mut self, now: Millis, random_suffix: u32) -> Result<Option<Firing>> {
        let is_blocked = self.find_blocking_run()?.is_some();
        if let Some(due_tick) = self.record.next_tick_at.filter(|tick| *tick <= now) {
            self.record.last_tick_at =
                self.settings.parse_recurrence()?.find_latest_tick(due_tick, now);
            self.reset_next_tick(now)?;
            self.enqueue_last_tick(is_blocked);
        }
        if self.record.pending_start.is_none()
            && !is_blocked
            && let Some(fired_at) = self.record.queued_ticks.pop_front()
        {
            // The suffix keeps a client from suppressing a tick by taking its run's id.
            let time = convert_to_timestamp(fired_at).strftime("%Y%m%dT%H%M%SZ");
            let run_id = format!("{}-{time}-{random_suffix:08x}", self.key.name);
            self.set_pending_start(Firing { fired_at, run_id }, now);
        }
        let start = self.record.pending_start.as_mut();
        Ok(start.filter(|start| start.next_attempt_at <= now).map(|start| {
            start.next_attempt_at =
                now + MAX_BACKOFF_MS.min(INITIAL_BACKOFF_MS << start.attempt_count.min(16));
            start.attempt_count = start.attempt_count.saturating_add(1);
            start.firing.clone()
        }))
    }

    fn enqueue_last_tick(&mut self, is_blocked: bool) {
        // An earlier tick whose run could not start was missed, and only the latest one fires.
        if self.settings.overlap != Overlap::Queue || self.record.error.is_some() {
            self.record.skipped_tick_count += u64::from(self.withdraw_pending_start());
        }
        let is_skipped = match self.settings.overlap {
            Overlap::Skip => is_blocked,
            Overlap::Queue => self.record.queued_ticks.len() >= MAX_QUEUED_TICKS,
            Overlap::Allow => false,
        };
        match is_skipped {
            true => self.record.skipped_tick_count += 1,
            false => self.record.queued_ticks.push_back(self.record.last_tick_at),
        }
    }

    /// Makes `run_id` the pending run, unless it exists. Returns whether it is pending.
    pub fn trigger(&mut self, run_id: &str, now: Millis) -> Result<bool> {
        let (run, name) = (self.build_run_key(run_id), &self.key.name);
        if let Some(record) = RunRecord::find(self.buffer, &run)? {
            if record.labels == self.settings.build_run_labels(name) {
                return Ok(false);
            }
            let message = format!("{run} exists already, and is not a run of {name:?}");
            return Err(Error::Rejected(ErrorReason::RunExists, message));
        }
        if self.is_pending(run_id) {
            return Ok(true);
        }
        if self.record.pending_start.is_some() && self.record.error.is_none() {
            return Err(Error::Unavailable(format!("the schedule {name:?} is starting a run")));
        }
        if let Some(open_run_id) = self.find_blocking_run()? {
            let message = format!(
                "the last run of {name:?} is open, and `overlap` is not `allow`: wait for \
                 {open_run_id:?}, or cancel it"
            );
            return Err(Error::Rejected(ErrorReason::RunOpen, message));
        }
        self.withdraw_pending_start();
        let firing = Firing { fired_at: now, run_id: run_id.into() };
        self.set_pending_start(firing, now + INITIAL_BACKOFF_MS);
        Ok(true)
    }
}
