//! The configuration key `schedules`. A schedule that is created by RPC has the same settings.

use std::time::Duration;

use runlog_common::{
    bounds::check_budget,
    error::{Error, Result},
    names,
};
use runlog_proto::{
    DEFAULT_TENANT,
    catalog::{Budget, Labels, Priority},
    limits::MAX_INLINE_BYTES,
};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::{Map, Value};

use crate::recurrence::Recurrence;

/// The label whose value is the name of the schedule that started a run.
const SCHEDULE_LABEL: &str = "schedule";

/// Starts a run at each tick of `cron` or `every`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScheduleConfig {
    /// A cron expression of five fields, or of six that begin with the seconds.
    pub cron: Option<String>,
    /// The IANA time zone of `cron`, such as `Europe/Berlin`. The default is UTC.
    pub timezone: Option<String>,
    /// An interval of at least a second, such as `30s` or `2h`.
    #[serde(
        default,
        serialize_with = "serialize_interval",
        deserialize_with = "deserialize_interval"
    )]
    #[schemars(with = "Option<String>")]
    pub every: Option<Duration>,
    /// What a tick does while the previous run is open.
    #[serde(default)]
    pub overlap: Overlap,
    pub agent: String,
    /// The input of each run.
    #[serde(default)]
    pub input: Map<String, Value>,
    /// Replaces the agent's model.
    pub model: Option<String>,
    /// Each limit that is set overrides the agent's.
    #[serde(default)]
    pub budget: Budget,
    pub priority: Option<Priority>,
    /// The user on whose behalf the runs act.
    pub user: Option<String>,
    /// The labels of each run, in addition to `schedule`.
    #[serde(default)]
    pub labels: Labels,
    /// The default is `default`.
    #[serde(default, skip_serializing)]
    pub tenant: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Overlap {
    /// It starts no run.
    #[default]
    Skip,
    /// Its run starts when the earlier ones have ended.
    Queue,
    /// Its run starts at once.
    Allow,
}

fn serialize_interval<S: Serializer>(
    interval: &Option<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    interval.map(|interval| humantime::format_duration(interval).to_string()).serialize(serializer)
}

fn deserialize_interval<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    let text = Option::<String>::deserialize(deserializer)?;
    text.map(|text| humantime::parse_duration(&text)).transpose().map_err(D::Error::custom)
}

impl ScheduleConfig {
    pub fn get_tenant(&self) -> &str {
        self.tenant.as_deref().unwrap_or(DEFAULT_TENANT)
    }

    pub fn parse_recurrence(&self) -> Result<Recurrence> {
        match (&self.cron, self.every, self.timezone.as_deref()) {
            (Some(cron), None, timezone) => Recurrence::from_cron(cron, timezone),
            (None, Some(interval), None) => Recurrence::from_interval(interval),
            (None, Some(_), Some(_)) => Err(Error::invalid("timezone", "it needs `cron`")),
            _ => Err(Error::Invalid("give either `cron` or `every`".into())),
        }
    }

    pub fn encode_input(&self) -> String {
        serde_json::to_string(&self.input).expect("a JSON object always serializes")
    }

    /// The labels of the runs of the schedule `name`.
    pub fn build_run_labels(&self, name: &str) -> Labels {
        self.labels.clone().into_iter().chain([(SCHEDULE_LABEL.into(), name.into())]).collect()
    }

    pub fn validate_fields(&self, name: &str) -> Result<()> {
        if self.parse_recurrence()?.find_next_tick(0).is_none() {
            return Err(Error::invalid("cron", "it matches no date"));
        }
        names::check_name("agent", &self.agent)?;
        names::check_name("tenant", self.get_tenant())?;
        names::check_length("input", &self.encode_input(), MAX_INLINE_BYTES)?;
        self.model.as_deref().map(names::split_model).transpose()?;
        self.user.as_deref().map(names::check_user).transpose()?;
        check_budget(&self.budget)?;
        if self.labels.contains_key(SCHEDULE_LABEL) {
            let message = format!("the key {SCHEDULE_LABEL:?} is reserved for the schedule's name");
            return Err(Error::invalid("labels", message));
        }
        names::check_run_labels(&self.build_run_labels(name))
    }
}
