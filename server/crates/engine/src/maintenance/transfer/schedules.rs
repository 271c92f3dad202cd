//! Exports and imports the schedules that clients created.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use runlog_common::{
    error::{Error, Result},
    names,
};
use runlog_config::ScheduleConfig;
use runlog_kernel::state::keys::ScheduleKey;
use runlog_proto::v1;

use super::{SCHEDULE_LINE_TYPE, parse_line_data, write_line};
use crate::{
    Engine, ResponseStream,
    schedules::{Schedule, ScheduleSource},
};

impl Engine {
    pub(super) fn export_schedules(self: &Arc<Self>, tenant: Arc<str>) -> ResponseStream<String> {
        let engine = self.clone();
        let lines = async move {
            let schedule_keys = stream::iter(engine.list_client_schedules(&tenant).await?);
            Ok::<_, Error>(schedule_keys.then(move |key| engine.clone().export_schedule(key)))
        };
        stream::once(lines).try_flatten().boxed()
    }

    async fn export_schedule(self: Arc<Self>, key: ScheduleKey) -> Result<String> {
        let transaction = self.db.run_transaction(|buffer| {
            let mut text = String::new();
            if let Some(mut schedule) = Schedule::find(buffer, &key)? {
                schedule.settings.input = serde_json::from_str(&schedule.read_input()?)
                    .map_err(|error| Error::Corrupt(format!("the input of a schedule: {error}")))?;
                write_line(
                    &mut text,
                    &key.tenant,
                    SCHEDULE_LINE_TYPE,
                    &key.name,
                    &schedule.settings,
                )?;
            }
            Ok(text)
        });
        transaction.await
    }

    /// The schedule is paused, since the source of the export may still fire it. Returns whether it
    /// is new.
    pub(super) async fn import_schedule(&self, line: &v1::Event) -> Result<bool> {
        let (settings, now): (ScheduleConfig, _) = (parse_line_data(line)?, self.now());
        names::check_name("id", &line.id)?;
        settings.validate_fields(&line.id)?;
        let key = ScheduleKey { tenant: line.tenant.as_str().into(), name: line.id.clone() };
        let transaction = self.db.run_transaction(|buffer| {
            self.write_schedule(buffer, &key, &settings, ScheduleSource::Import, now)
        });
        Ok(transaction.await?.is_some())
    }
}
