//! A schedule in the mixed workload.

use anyhow::{Result, ensure};
use runlog_proto::v1;
use serde_json::{Value, json};

use super::{Simulation, scenario::Scenario};

const NAME: &str = "periodic";
const TENANT: &str = "south";
/// The ticks, in seconds since the simulation began.
const TICKS: [&str; 2] = ["06", "09"];

pub fn add_schedule(scenario: &mut Scenario) {
    let schedule = json!({
        "cron": "6,9 0 8 15 1 *", "overlap": "allow", "tenant": TENANT,
        "agent": "loop", "input": {"task": r#"[[["once", {}]]]"#},
    });
    scenario.update_configs(json!({"schedules": {NAME: schedule}}), |config, file| {
        config.schedules.clone_from(&file.schedules)
    });
}

fn find_tick(run: &v1::Run) -> Option<String> {
    run.labels.get("schedule")?;
    let meta: Value = run.meta.parse().unwrap_or_default();
    let time = meta["scheduled_at"].as_str().unwrap_or_default();
    Some(time.trim_start_matches("2027-01-15T08:00:").trim_end_matches('Z').into())
}

impl Simulation {
    /// Fails if a run has no tick of its own. An outage may skip any tick but the last.
    pub(super) fn find_unfired_tick(&self) -> Result<Option<String>> {
        if !self.scenario.config.schedules.contains_key(NAME) {
            return Ok(None);
        }
        let mut ticks =
            Vec::from_iter(self.observer.list_runs(TENANT, "")?.iter().filter_map(find_tick));
        ticks.sort();
        ensure!(
            ticks.is_sorted_by(|a, b| a < b) && ticks.iter().all(|tick| TICKS.contains(&&**tick)),
            "the schedule has runs for the ticks {ticks:?}, not at most one for each of {TICKS:?}"
        );
        let has_fired = ticks.last().map(String::as_str) == TICKS.last().copied();
        Ok((!has_fired).then(|| "the schedule's last tick has no run".into()))
    }
}
