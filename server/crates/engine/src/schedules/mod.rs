//! Stores schedules and starts their runs.

mod messages;
mod record;
mod rpcs;

use std::sync::Arc;

use runlog_common::{
    Millis,
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::{Key, KeyRange},
    names,
};
use runlog_config::{Overlap, ScheduleConfig};
use runlog_kernel::state::{
    TransactionBuffer, blob,
    index::ScheduledJob,
    keys::{self, ScheduleKey},
};
use runlog_proto::{limits::MAX_REASON_BYTES, v1};
use serde_json::json;

use self::record::{Firing, convert_to_timestamp};
pub use self::record::{Schedule, ScheduleRecord};
use crate::{Caller, Engine};

const MAX_SCHEDULES: u64 = 1_000;
const PAGE_SIZE: usize = 100;

/// Who writes a schedule's settings.
#[derive(Clone, Copy, PartialEq)]
pub enum ScheduleSource {
    ConfigFile,
    Client,
    /// It replaces no schedule, and creates a paused one.
    Import,
}

fn check_not_configured(schedule: &Schedule) -> Result<()> {
    if schedule.record.is_configured {
        let message = format!("{:?} is defined by the server's runlog.yaml", schedule.key.name);
        return Err(Error::invalid("name", message));
    }
    Ok(())
}

fn build_job_key(key: &ScheduleKey, due_at: Millis) -> Key {
    keys::timer_index_key(due_at, &ScheduledJob::FireSchedule(key.clone()))
}

fn change_schedule_count(
    buffer: &mut TransactionBuffer,
    key: &ScheduleKey,
    change: i64,
) -> Result<()> {
    let count = buffer.read::<u64>(&key.count_key())?.unwrap_or(0).saturating_add_signed(change);
    match count {
        0 => buffer.clear(key.count_key()),
        1..=MAX_SCHEDULES => buffer.write(key.count_key(), &count),
        _ => {
            let message = format!("a tenant may have {MAX_SCHEDULES} schedules");
            return Err(Error::Rejected(ErrorReason::LimitReached, message));
        }
    }
    Ok(())
}

impl Schedule<'_> {
    pub fn read_input(&mut self) -> Result<String> {
        blob::find(self.buffer, &self.key.input_key())?
            .ok_or_else(|| Error::Corrupt(format!("the schedule {:?} has no input", self.key.name)))
    }

    pub fn delete(mut self) -> Result<()> {
        change_schedule_count(self.buffer, self.key, -1)?;
        self.withdraw_pending_start();
        if let Some(due_at) = self.record.job_due_at {
            self.buffer.clear(build_job_key(self.key, due_at));
        }
        blob::remove(self.buffer, self.key.input_key());
        self.buffer.clear(self.key.record_key());
        Ok(())
    }
}

impl Engine {
    /// Writes the record of `schedule`, and moves its job. Poll the timers after the commit.
    fn save_schedule(&self, schedule: Schedule, now: Millis) -> ScheduleRecord {
        let Schedule { buffer, key, mut record, .. } = schedule;
        if let Some(due_at) = record.job_due_at {
            buffer.clear(build_job_key(key, due_at));
        }
        record.job_due_at = record.find_due_time(now);
        if let Some(due_at) = record.job_due_at {
            self.schedule_job(buffer, due_at, &ScheduledJob::FireSchedule(key.clone()));
        }
        buffer.write(key.record_key(), &record);
        record
    }

    /// Applies `update` to a schedule in one transaction.
    async fn update_schedule<T: Send>(
        &self,
        key: &ScheduleKey,
        update: impl Fn(&mut Schedule, Millis) -> Result<T> + Sync,
    ) -> Result<(T, ScheduleRecord)> {
        let now = self.now();
        let transaction = self.db.run_transaction(|buffer| {
            let mut schedule = Schedule::load(buffer, key)?;
            let output = update(&mut schedule, now)?;
            Ok((output, self.save_schedule(schedule, now)))
        });
        transaction.await.inspect(|_| self.poll_timers())
    }

    /// Creates the schedule or replaces its settings, which must be valid. Returns `None` if
    /// `source` leaves an existing schedule unchanged. Poll the timers after the commit.
    pub(crate) fn write_schedule(
        &self,
        buffer: &mut TransactionBuffer,
        key: &ScheduleKey,
        settings: &ScheduleConfig,
        source: ScheduleSource,
        now: Millis,
    ) -> Result<Option<ScheduleRecord>> {
        let input = self.redact_upload(settings.encode_input());
        let mut settings = ScheduleConfig { input: Default::default(), ..settings.clone() };
        if let Some(redactor) = &self.config().redactor {
            settings.labels.values_mut().for_each(|value| redactor.redact_text(value));
        }
        let (mut record, has_same_ticks) = match Schedule::find(buffer, key)? {
            Some(_) if source == ScheduleSource::Import => return Ok(None),
            Some(schedule) => {
                if source == ScheduleSource::Client {
                    check_not_configured(&schedule)?;
                }
                let ScheduleConfig { cron, timezone, every, .. } = &schedule.settings;
                let has_same_ticks = (cron, timezone, every)
                    == (&settings.cron, &settings.timezone, &settings.every);
                (schedule.record, has_same_ticks)
            }
            None => {
                change_schedule_count(buffer, key, 1)?;
                let is_paused = source == ScheduleSource::Import;
                (ScheduleRecord { is_paused, ..Default::default() }, false)
            }
        };
        record.settings = serde_json::to_string(&settings).expect("settings always serialize");
        record.is_configured = source == ScheduleSource::ConfigFile;
        if settings.overlap != Overlap::Queue {
            record.queued_ticks.clear();
        }
        blob::remove(buffer, key.input_key());
        blob::write(buffer, key.input_key(), &input);
        let mut schedule = Schedule { buffer, key, record, settings };
        // Otherwise a restart would drop the tick that was missed during it.
        if !has_same_ticks {
            schedule.reset_next_tick(now)?;
        }
        Ok(Some(self.save_schedule(schedule, now)))
    }

    /// Executes the schedule's job, whose key in the timer index is `job_key`.
    pub(crate) async fn fire_schedule(&self, key: &ScheduleKey, job_key: &Key) -> Result<()> {
        let (now, random_suffix) = (self.now(), self.generate_random_u64() as u32);
        let transaction = self.db.run_transaction(|buffer| {
            if buffer.get(job_key).is_none() {
                return Ok(None);
            }
            let Some(mut schedule) = Schedule::find(buffer, key)? else {
                buffer.clear(job_key.clone());
                return Ok(None);
            };
            let firing = schedule.advance(now, random_suffix)?;
            schedule.buffer.clear(job_key.clone());
            self.save_schedule(schedule, now);
            Ok(firing)
        });
        let Some(firing) = transaction.await? else { return Ok(()) };
        self.poll_timers();
        let error = match self.start_pending_run(key, &firing).await {
            Err(error @ (Error::Unavailable(_) | Error::Overloaded)) => return Err(error),
            result => {
                result.err().map(|error| names::truncate_text(&error.to_string(), MAX_REASON_BYTES))
            }
        };
        let update = self.update_schedule(key, |schedule, _| {
            let is_new_error = error.is_some()
                && schedule.is_pending(&firing.run_id)
                && schedule.record.error != error;
            if is_new_error {
                schedule.record.error.clone_from(&error);
            }
            Ok(is_new_error)
        });
        if update.await?.0 {
            let (tenant, schedule) = (&*key.tenant, &key.name);
            tracing::warn!(tenant, schedule, error, "a scheduled run cannot start");
        }
        Ok(())
    }

    async fn start_pending_run(&self, key: &ScheduleKey, firing: &Firing) -> Result<v1::Run> {
        let transaction = self.db.run_transaction(|buffer| {
            let mut schedule = Schedule::load(buffer, key)?;
            Ok((schedule.read_input()?, schedule.settings))
        });
        let (input, settings) = transaction.await?;
        let scheduled_at = convert_to_timestamp(firing.fired_at).to_string();
        let v1::ScheduleSettings { agent, model, budget, user, priority, .. } =
            messages::build_settings_message(&settings);
        let request = v1::StartRunRequest {
            run_id: firing.run_id.clone(),
            agent,
            input,
            model,
            budget,
            user,
            priority,
            meta: json!({"scheduled_at": scheduled_at}).to_string(),
            labels: settings.build_run_labels(&key.name),
            ..Default::default()
        };
        let (caller, claim_key) = (Caller::new(&key.tenant)?, key.claim_key(&firing.run_id));
        Ok(self.start_run_or_session(&caller, request, None, Some(claim_key)).await?.run)
    }

    /// The keys of the tenant's schedules that the configuration file does not define.
    pub(crate) async fn list_client_schedules(
        &self,
        tenant: &Arc<str>,
    ) -> Result<Vec<ScheduleKey>> {
        let full_range = KeyRange::from_prefix(&ScheduleKey::records_prefix(tenant));
        let (mut range, mut schedule_keys) = (full_range.clone(), Vec::new());
        while range.begin < range.end {
            for (key, value) in self.db.read_page(&mut range, PAGE_SIZE).await? {
                if !decode::<ScheduleRecord>(&value)?.is_configured {
                    let name = keys::unpack_suffix(&full_range, &key)?;
                    schedule_keys.push(ScheduleKey { tenant: tenant.clone(), name });
                }
            }
        }
        Ok(schedule_keys)
    }

    /// Deletes the schedules that clients created for `user`, or for the whole tenant.
    pub(crate) async fn erase_schedules(
        &self,
        tenant: &Arc<str>,
        user: Option<&str>,
    ) -> Result<()> {
        for key in self.list_client_schedules(tenant).await? {
            let transaction = self.db.run_transaction(|buffer| {
                let is_selected = |schedule: &Schedule| {
                    !schedule.record.is_configured
                        && (user.is_none() || schedule.settings.user.as_deref() == user)
                };
                Schedule::find(buffer, &key)?.filter(is_selected).map_or(Ok(()), Schedule::delete)
            });
            transaction.await?;
        }
        Ok(())
    }
}
