//! Converts schedules from and to their protobuf messages.

use std::time::Duration;

use runlog_common::{
    error::{Error, Result},
    names::{self, to_non_empty},
};
use runlog_config::{Overlap, ScheduleConfig};
use runlog_kernel::state::log::convert_to_timestamp;
use runlog_proto::{catalog::Priority, limits::MAX_INLINE_BYTES, v1};

use super::ScheduleRecord;
use crate::service::input;

pub fn parse_settings(name: &str, message: v1::ScheduleSettings) -> Result<ScheduleConfig> {
    let convert_text = |text: &str| to_non_empty(text).map(String::from);
    let priority = v1::Priority::try_from(message.priority);
    let overlap = v1::Overlap::try_from(message.overlap);
    names::check_length("input", &message.input, MAX_INLINE_BYTES)?;
    let input = input::parse_object("input", &message.input)?;
    let settings = ScheduleConfig {
        cron: convert_text(&message.cron),
        timezone: convert_text(&message.timezone),
        every: (message.every_ms > 0).then(|| Duration::from_millis(message.every_ms)),
        overlap: match overlap.map_err(|error| Error::invalid("overlap", error))? {
            v1::Overlap::Unspecified | v1::Overlap::Skip => Overlap::Skip,
            v1::Overlap::Queue => Overlap::Queue,
            v1::Overlap::Allow => Overlap::Allow,
        },
        input: input.decode().map_err(|error| Error::invalid("input", error))?,
        model: convert_text(&message.model),
        budget: input::parse_budget(message.budget)?,
        priority: Priority::from_wire(priority.map_err(|error| Error::invalid("priority", error))?),
        user: convert_text(&message.user),
        agent: message.agent,
        labels: message.labels,
        tenant: None,
    };
    settings.validate_fields(name).map(|()| settings)
}

/// The message has no `input`.
pub fn build_settings_message(settings: &ScheduleConfig) -> v1::ScheduleSettings {
    let overlap = match settings.overlap {
        Overlap::Skip => v1::Overlap::Skip,
        Overlap::Queue => v1::Overlap::Queue,
        Overlap::Allow => v1::Overlap::Allow,
    };
    v1::ScheduleSettings {
        cron: settings.cron.clone().unwrap_or_default(),
        timezone: settings.timezone.clone().unwrap_or_default(),
        every_ms: settings.every.map_or(0, |interval| interval.as_millis() as u64),
        overlap: overlap.into(),
        agent: settings.agent.clone(),
        input: String::new(),
        model: settings.model.clone().unwrap_or_default(),
        budget: Some(settings.budget.into()),
        user: settings.user.clone().unwrap_or_default(),
        labels: settings.labels.clone(),
        priority: settings.priority.map(v1::Priority::from).unwrap_or_default().into(),
    }
}

pub fn build_schedule_message(name: &str, record: ScheduleRecord) -> Result<v1::Schedule> {
    Ok(v1::Schedule {
        name: name.into(),
        settings: Some(build_settings_message(&record.decode_settings()?)),
        configured: record.is_configured,
        paused: record.is_paused,
        next_fire_at: record.next_tick_at.map(convert_to_timestamp),
        last_fired_at: record
            .last_firing
            .as_ref()
            .map(|firing| convert_to_timestamp(firing.fired_at)),
        last_run_id: record.last_firing.map(|firing| firing.run_id).unwrap_or_default(),
        error: record.error.unwrap_or_default(),
        queued_ticks: record.queued_ticks.len() as u64,
        skipped_ticks: record.skipped_tick_count,
    })
}
