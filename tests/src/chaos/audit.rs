//! Checks the logs against the events that clients observed and the effects that tools recorded.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use runlog_proto::{
    catalog::{Payload, error_type},
    v1,
};

use super::load::{ObservedRun, fingerprint_event};

/// A run that still makes progress this long after a server's failure was not stalled by it.
const STALL_DETECTION_WINDOW: Duration = Duration::from_millis(500);

/// The errors with which a fault can end a call.
const FAULT_ERRORS: [&str; 2] = [error_type::OUTCOME_UNKNOWN, error_type::EXECUTION_ABANDONED];

#[derive(Default)]
pub struct Audit {
    /// Counts of the checked items, and of the faults' effects in the logs.
    pub counts: BTreeMap<String, usize>,
    /// The timestamps of each pair of consecutive events in an open run.
    event_intervals: Vec<(SystemTime, SystemTime)>,
}

/// By run: each effect's label, attempt and idempotency key.
type Effects<'a> = BTreeMap<&'a str, Vec<[&'a str; 3]>>;

impl Audit {
    pub async fn check_runs(runs: &[ObservedRun], lines: &[Vec<String>]) -> Result<Self> {
        let (mut effects, mut audit) = (Effects::new(), Self::default());
        for line in lines {
            let [label, attempt, key, worker] = &line[..] else {
                anyhow::bail!("{line:?} is an incomplete line")
            };
            audit.add_count(format!("effects of {worker}"), 1);
            let run = label.split('/').next().unwrap_or_default();
            effects.entry(run).or_default().push([label, attempt, key]);
        }
        let load_log =
            async |observed_run| anyhow::Ok((observed_run, read_log(observed_run).await?));
        let mut logs = stream::iter(runs).map(load_log).buffered(32);
        while let Some((observed_run, log)) = logs.try_next().await? {
            let id = observed_run.run.id();
            let effects = effects.get(id).map_or(&[][..], Vec::as_slice);
            audit.check_log(observed_run, &log).with_context(|| format!("run {id}"))?;
            audit.check_effects(&log, effects).with_context(|| format!("run {id}"))?;
        }
        Ok(audit)
    }

    fn add_count(&mut self, label: impl Into<String>, amount: usize) {
        *self.counts.entry(label.into()).or_default() += amount;
    }

    fn check_log(&mut self, observed_run: &ObservedRun, log: &[v1::Event]) -> Result<()> {
        let stored_fingerprints: BTreeSet<_> = log.iter().map(fingerprint_event).collect();
        let lost_events: Vec<_> = observed_run
            .events
            .iter()
            .filter(|event| !stored_fingerprints.contains(event))
            .collect();
        ensure!(lost_events.is_empty(), "events that a client observed are lost: {lost_events:?}");
        let completions: Vec<_> =
            log.iter().filter(|event| event.r#type == "aaa.run.completed").collect();
        ensure!(completions.len() == 1, "it has {} completions", completions.len());
        ensure!(
            crate::parse_data(completions[0])["kind"] == "success",
            "it ended as {}",
            completions[0].data
        );
        self.add_count("runs, all ended", 1);
        self.add_count("events stored", log.len());
        self.add_count("events acknowledged or streamed, none lost", observed_run.events.len());

        // A signal comes from the client, so it does not show that the run is making progress.
        let progress_events =
            log.iter().filter(|event| event.seq <= completions[0].seq && event.source != "client");
        let times =
            progress_events.map(|event| SystemTime::try_from(event.time.unwrap_or_default()));
        let times = times.collect::<Result<Vec<_>, _>>()?;
        self.event_intervals.extend(times.array_windows().map(|&[from, to]| (from, to)));
        Ok(())
    }

    fn check_effects(&mut self, log: &[v1::Event], effects: &[[&str; 3]]) -> Result<()> {
        let (mut labels, mut grants) = (BTreeMap::new(), BTreeSet::new());
        for event in log {
            match event.payload()? {
                Payload::ToolRequested(call) => {
                    let label = call.arguments.decode::<serde_json::Value>()?["label"].take();
                    labels.insert(call.call_id, label.as_str().unwrap_or_default().to_owned());
                }
                Payload::ToolStarted(start) => {
                    let label = labels[&start.call_id].clone();
                    self.add_count("inline steps started", start.name.ends_with("_step").into());
                    grants.insert([label, start.attempt.to_string(), start.idempotency_key]);
                }
                Payload::ToolCompleted(completion) => {
                    let label = &labels[&completion.call_id];
                    ensure!(
                        effects.iter().any(|entry| entry[0] == label),
                        "{label} completed without being executed"
                    );
                }
                Payload::ToolFailed(failure) => {
                    let error_type = &*failure.error.error_type;
                    ensure!(FAULT_ERRORS.contains(&error_type), "a call ended as {}", event.data);
                    self.add_count(format!("tool calls ended {error_type}"), 1);
                }
                Payload::ToolStaleResult(_) => self.add_count("stale results, not applied", 1),
                Payload::LlmAttemptFailed(_) => {
                    self.add_count("model attempts lost and repeated", 1)
                }
                _ => {}
            }
        }
        let mut keys = BTreeMap::new();
        for &effect @ [label, _, key] in effects {
            ensure!(grants.remove(&effect.map(String::from)), "{effect:?} had no grant of its own");
            let is_once = label.contains("/once/");
            match keys.insert(label, key) {
                None if is_once => self.add_count("at-most-once effects, none twice", 1),
                None => self.add_count("at-least-once calls run", 1),
                Some(previous_key) => {
                    ensure!(!is_once, "the at-most-once effect {label} happened twice");
                    ensure!(previous_key == key, "the idempotency key of {label} changed");
                    self.add_count("at-least-once calls repeated, with the same key", 1);
                }
            }
        }
        Ok(())
    }

    /// Returns how long after `failure_time` the last of the runs that were open then made progress
    /// again.
    pub fn measure_stall(&self, failure_time: SystemTime) -> Option<Duration> {
        let open_intervals = self
            .event_intervals
            .iter()
            .filter(|(from, _)| *from <= failure_time + STALL_DETECTION_WINDOW);
        open_intervals.filter_map(|(_, to)| to.duration_since(failure_time).ok()).max()
    }
}

async fn read_log(observed_run: &ObservedRun) -> Result<Vec<v1::Event>> {
    Ok(observed_run.run.history(0).try_collect().await?)
}
