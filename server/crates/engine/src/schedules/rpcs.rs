//! The RPCs that manage schedules.

use runlog_common::{
    error::{Error, Result, try_collect_all},
    kv::KeyRange,
    names,
};
use runlog_config::Scope;
use runlog_kernel::state::keys::{self, ScheduleKey};
use runlog_proto::v1;

use super::{
    PAGE_SIZE, Schedule, ScheduleSource, check_not_configured,
    messages::{build_schedule_message, parse_settings},
};
use crate::{
    Caller, Engine,
    service::listing::{apply_page_token, build_next_page_token},
};

fn build_schedule_key(caller: &Caller, name: String) -> Result<ScheduleKey> {
    names::check_name("name", &name)?;
    Ok(ScheduleKey { tenant: caller.tenant.clone(), name })
}

impl Engine {
    pub async fn put_schedule(
        &self,
        caller: &Caller,
        request: v1::PutScheduleRequest,
    ) -> Result<v1::PutScheduleResponse> {
        let key = build_schedule_key(caller, request.name)?;
        let settings = parse_settings(&key.name, request.settings.unwrap_or_default())?;
        // The caller must be allowed to start such a run itself.
        if settings.model.is_some() {
            caller.require_any_scope(&[Scope::Define])?;
        }
        settings.user.iter().try_for_each(|user| caller.check_can_act_as(user))?;
        let now = self.now();
        let transaction = self.db.run_transaction(|buffer| {
            self.load_agent(buffer, &key.tenant, &settings.agent)?;
            self.write_schedule(buffer, &key, &settings, ScheduleSource::Client, now)
        });
        let schedule = transaction.await?.map(|record| build_schedule_message(&key.name, record));
        self.poll_timers();
        Ok(v1::PutScheduleResponse { schedule: schedule.transpose()? })
    }

    pub async fn get_schedule(
        &self,
        caller: &Caller,
        request: v1::GetScheduleRequest,
    ) -> Result<v1::GetScheduleResponse> {
        let key = build_schedule_key(caller, request.name)?;
        let transaction = self.db.run_transaction(|buffer| {
            let mut schedule = Schedule::load(buffer, &key)?;
            Ok((schedule.read_input()?, schedule.record))
        });
        let (input, record) = transaction.await?;
        let mut schedule = build_schedule_message(&key.name, record)?;
        schedule.settings.get_or_insert_default().input = input;
        Ok(v1::GetScheduleResponse { schedule: Some(schedule) })
    }

    pub async fn list_schedules(
        &self,
        caller: &Caller,
        request: v1::ListSchedulesRequest,
    ) -> Result<v1::ListSchedulesResponse> {
        let full_range = KeyRange::from_prefix(&ScheduleKey::records_prefix(&caller.tenant));
        let range = apply_page_token(full_range.clone(), &request.page_token)?;
        let transaction = self.db.run_transaction(|buffer| {
            let rows = buffer.scan(&range, PAGE_SIZE);
            let schedules = try_collect_all(rows.iter().map(|(record_key, _)| {
                let key =
                    build_schedule_key(caller, keys::unpack_suffix(&full_range, record_key)?)?;
                let record = Schedule::load(buffer, &key)?.record;
                build_schedule_message(&key.name, record)
            }))?;
            let next_page_token = build_next_page_token(&rows, PAGE_SIZE);
            Ok(v1::ListSchedulesResponse { schedules, next_page_token })
        });
        transaction.await
    }

    pub async fn delete_schedule(
        &self,
        caller: &Caller,
        request: v1::DeleteScheduleRequest,
    ) -> Result<v1::DeleteScheduleResponse> {
        let key = build_schedule_key(caller, request.name)?;
        // Separate, so that the retry of a commit with an unknown result does not fail.
        self.db.run_transaction(|buffer| Schedule::load(buffer, &key).map(drop)).await?;
        let transaction = self.db.run_transaction(|buffer| {
            let Some(schedule) = Schedule::find(buffer, &key)? else { return Ok(()) };
            check_not_configured(&schedule)?;
            schedule.delete()
        });
        transaction.await.map(|()| v1::DeleteScheduleResponse {})
    }

    async fn set_schedule_paused(
        &self,
        caller: &Caller,
        name: String,
        is_paused: bool,
    ) -> Result<Option<v1::Schedule>> {
        let key = build_schedule_key(caller, name)?;
        let update =
            self.update_schedule(&key, |schedule, now| schedule.set_paused(is_paused, now));
        build_schedule_message(&key.name, update.await?.1).map(Some)
    }

    pub async fn pause_schedule(
        &self,
        caller: &Caller,
        request: v1::PauseScheduleRequest,
    ) -> Result<v1::PauseScheduleResponse> {
        let schedule = self.set_schedule_paused(caller, request.name, true).await?;
        Ok(v1::PauseScheduleResponse { schedule })
    }

    pub async fn resume_schedule(
        &self,
        caller: &Caller,
        request: v1::ResumeScheduleRequest,
    ) -> Result<v1::ResumeScheduleResponse> {
        let schedule = self.set_schedule_paused(caller, request.name, false).await?;
        Ok(v1::ResumeScheduleResponse { schedule })
    }

    pub async fn trigger_schedule(
        &self,
        caller: &Caller,
        request: v1::TriggerScheduleRequest,
    ) -> Result<v1::TriggerScheduleResponse> {
        let key = build_schedule_key(caller, request.name)?;
        let run_id = self.ensure_id(&request.run_id);
        let run = caller.build_run_key(&run_id)?;
        let update = self.update_schedule(&key, |schedule, now| schedule.trigger(&run_id, now));
        let (is_pending, record) = update.await?;
        let Some(start) = record.pending_start.filter(|_| is_pending) else {
            return Ok(v1::TriggerScheduleResponse { run: self.load_run_message(&run).await? });
        };
        let result = self.start_pending_run(&key, &start.firing).await;
        // The caller is told that the start was rejected, so it must not happen later.
        if result.as_ref().is_err_and(|error| !matches!(error, Error::Unavailable(_))) {
            let withdrawal = self.update_schedule(&key, |schedule, _| {
                Ok(schedule.is_pending(&run_id) && schedule.withdraw_pending_start())
            });
            withdrawal.await?;
        }
        Ok(v1::TriggerScheduleResponse { run: Some(result?) })
    }
}
