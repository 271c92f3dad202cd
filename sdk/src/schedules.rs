//! Schedules, which start runs at given times.

use crate::{
    Client, Items, Result, Run,
    client::{generate_random_id, require_field},
    listing::paginate,
    v1,
};

/// A handle to a schedule.
///
/// ```no_run
/// # use runlog_sdk::{Client, v1::ScheduleSettings};
/// # async fn example(client: Client) -> runlog_sdk::Result<()> {
/// let settings =
///     ScheduleSettings { cron: "0 2 * * *".into(), agent: "enrich".into(), ..Default::default() };
/// client.schedule("nightly").put(settings).await?;
/// let outcome = client.schedule("nightly").trigger().await?.result().await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct Schedule {
    client: Client,
    name: String,
}

impl Client {
    /// A handle to the schedule `name`, which need not exist yet.
    pub fn schedule(&self, name: impl Into<String>) -> Schedule {
        Schedule { client: self.clone(), name: name.into() }
    }

    /// The tenant's schedules, by name and without their inputs.
    pub fn schedules(&self) -> Items<v1::Schedule> {
        paginate!(self, v1::ListSchedulesRequest::default(), schedules)
    }
}

impl Schedule {
    /// Creates the schedule, or replaces its settings.
    pub async fn put(&self, settings: v1::ScheduleSettings) -> Result<v1::Schedule> {
        let request = v1::PutScheduleRequest { name: self.name.clone(), settings: Some(settings) };
        require_field(self.client.call_unary(request).await?.schedule)
    }

    /// Its settings, and its last and next firing.
    pub async fn state(&self) -> Result<v1::Schedule> {
        let request = v1::GetScheduleRequest { name: self.name.clone() };
        require_field(self.client.call_unary(request).await?.schedule)
    }

    /// Stops its ticks. Its runs continue.
    pub async fn pause(&self) -> Result<v1::Schedule> {
        let request = v1::PauseScheduleRequest { name: self.name.clone() };
        require_field(self.client.call_unary(request).await?.schedule)
    }

    /// Continues at its next tick.
    pub async fn resume(&self) -> Result<v1::Schedule> {
        let request = v1::ResumeScheduleRequest { name: self.name.clone() };
        require_field(self.client.call_unary(request).await?.schedule)
    }

    /// Starts its run now. Fails while its last run is open, unless it allows overlap.
    pub async fn trigger(&self) -> Result<Run> {
        let id = generate_random_id();
        let request = v1::TriggerScheduleRequest { name: self.name.clone(), run_id: id.clone() };
        self.client.call_unary(request).await?;
        Ok(self.client.run(id))
    }

    /// Deletes the schedule. Its runs continue.
    pub async fn delete(&self) -> Result<()> {
        let request = v1::DeleteScheduleRequest { name: self.name.clone() };
        self.client.call_unary(request).await.map(drop)
    }
}
