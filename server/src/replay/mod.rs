//! Checks the current agents against a recorded run. Each run's algorithm receives its log, and its
//! decisions are compared with the logged ones. Everything else is taken from the recording:
//! replies, results, approvals, signals, timers and verdicts. So nothing is called or awaited.

mod actions;
mod agents;
mod decisions;
mod recording;
mod settings;

use std::{collections::VecDeque, fmt};

pub use agents::Agents;
use anyhow::{Context, Result, ensure};
use decisions::ReplayTarget;
pub use recording::{Recording, Tree};
use runlog_sdk::{algorithm::Mismatch, v1};
use serde::Serialize;

/// The result of replaying a run and its descendants.
#[derive(Debug, Serialize)]
pub struct Replayed {
    pub run_id: String,
    pub runs: usize,
    /// How many decisions matched.
    pub decisions: usize,
    /// The earliest difference in the tree.
    pub difference: Option<Difference>,
}

#[derive(Debug, Serialize)]
pub struct Difference {
    pub run_id: String,
    pub agent: String,
    /// The event for which the agent now decides differently.
    pub seq: u64,
    pub event_type: String,
    #[serde(flatten)]
    pub mismatch: Mismatch,
    #[serde(skip)]
    time: (i64, i32),
}

impl Difference {
    fn from_event(event: &v1::Event, agent: &str, mismatch: Mismatch) -> Self {
        let v1::Event { run_id, seq, r#type: event_type, time, .. } = event.clone();
        let time = time.map(|time| (time.seconds, time.nanos)).unwrap_or_default();
        Self { run_id, agent: agent.into(), seq, event_type, mismatch, time }
    }
}

impl Tree<'_> {
    /// `model` overrides the root's model, as it does in a start request.
    pub async fn replay(&self, agents: &mut Agents, model: Option<&str>) -> Result<Replayed> {
        let result = self.replay_runs(agents, model).await;
        result.with_context(|| format!("cannot replay run {:?}", self.root))
    }

    async fn replay_runs(&self, agents: &mut Agents, model: Option<&str>) -> Result<Replayed> {
        let root =
            ReplayTarget { model: model.map(Into::into), ..ReplayTarget::from_run_id(self.root) };
        let (mut pending_targets, mut differences) = (VecDeque::from([root]), Vec::new());
        let (mut run_count, mut decisions) = (0, 0);
        while let Some(target) = pending_targets.pop_front() {
            let log = self.load_log(&target.run_id)?;
            let file = match &target.inline_agent {
                Some(file) => file.clone(),
                None => agents.load_file(&log.start_event.agent).await?,
            };
            let comparison =
                decisions::compare_decisions(self, &log, &target, &file, &agents.code)?;
            (run_count, decisions) = (run_count + 1, decisions + comparison.decision_count);
            pending_targets.extend(comparison.children);
            differences.extend(comparison.difference);
        }
        let difference = differences.into_iter().min_by_key(|difference| difference.time);
        ensure!(decisions > 0 || difference.is_some(), "its agent has decided nothing in this log");
        Ok(Replayed { run_id: self.root.into(), runs: run_count, decisions, difference })
    }
}

impl fmt::Display for Replayed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { run_id: root, runs, decisions, difference } = self;
        let Some(Difference { run_id, agent, seq, event_type, mismatch, .. }) = difference else {
            let plural_suffix = |count: &usize| if *count == 1 { "" } else { "s" };
            let counts = format!(
                "{decisions} decision{} in {runs} run{}",
                plural_suffix(decisions),
                plural_suffix(runs)
            );
            return write!(f, "{root}: the same ({counts})");
        };
        write!(f, "{root}: differs after event {seq} ({event_type})")?;
        if run_id != root {
            write!(f, " of its descendant {run_id}")?;
        }
        write!(f, "\n  agent:    {agent}")?;
        if !mismatch.place.is_empty() {
            write!(f, "\n  in:       {}", mismatch.place)?;
        }
        write!(f, "\n  recorded: {}\n  now:      {}", mismatch.logged, mismatch.replayed)
    }
}
