//! Guarantee 4 over a whole run tree: no at-most-once call starts unapproved while an earlier call
//! holds it. The subscription delivers a tenant's events in commit order.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use runlog_proto::{catalog::error_type, ids, v1};

use super::find_root;
use crate::{
    parse_data,
    sim::{
        Simulation,
        conversations::find_correction,
        history::{Fork, History},
        observer::{RecordedRun, RecordedRuns, RunKey, get_run_key},
    },
};

/// A run's id, and the id of one of its tool requests.
type CallKey = (String, String);

#[derive(Default)]
struct TreeState {
    /// The tool name of each call whose outcome is unknown.
    unknown_calls: BTreeMap<CallKey, String>,
    /// The tool and the arguments of each call that reported an error since the last success.
    failed_calls: BTreeSet<(String, String)>,
    running_calls: BTreeMap<CallKey, String>,
    /// By call: the unknown calls at the time when its approval was requested.
    holds_at_approval_request: BTreeMap<CallKey, Vec<CallKey>>,
    approved_calls: BTreeSet<CallKey>,
    /// The tools that a fork, a retry or an import holds until a person approves a call to them.
    held_tools: BTreeSet<String>,
    /// The tools to which a person has approved a call.
    approved_tools: BTreeSet<String>,
    /// The at-most-once tools that started before that.
    tools_started_unapproved: BTreeSet<String>,
}

pub fn check_holds(sim: &Simulation, history: &History, records: &RecordedRuns) -> Result<()> {
    let mut trees = BTreeMap::new();
    for (key, root) in records.iter().filter(|(_, record)| record.run.parent_run_id.is_empty()) {
        trees.insert(key.clone(), TreeState::from_copied_log(sim, history, records, root)?);
    }
    for event in history.subscription_events.values().flatten() {
        let root = find_root(records, &records[&get_run_key(event)]);
        let tree = trees.get_mut(&get_run_key(&root.log[0])).context("a run has no root")?;
        tree.apply_event(sim, history, records, event)?;
    }
    history.forks.iter().try_for_each(|fork| check_inherited_holds(records, &trees, fork))
}

/// A fork holds each tool that its source held when it was forked, even after the fork point.
fn check_inherited_holds(
    records: &RecordedRuns,
    trees: &BTreeMap<RunKey, TreeState>,
    fork: &Fork,
) -> Result<()> {
    let (record, tree) = (&records[&fork.key], &trees[&fork.key]);
    let source_key = (fork.key.0.clone(), record.run.forked_from.clone());
    for ((run_id, request_id), tool) in &trees[&source_key].unknown_calls {
        let failure = records[&source_key].find_event(&ids::result_of(request_id));
        let was_held = *run_id == source_key.1
            && failure.is_some_and(|failure| failure.seq < fork.source_length);
        ensure!(
            !was_held || !tree.tools_started_unapproved.contains(tool),
            "promise 4: {:?} started {tool} unapproved, after the unknown outcome of {request_id}",
            fork.key
        );
    }
    Ok(())
}

impl TreeState {
    /// Returns the state after the events that `root` has copied, which no subscription delivers.
    fn from_copied_log(
        sim: &Simulation,
        history: &History,
        records: &RecordedRuns,
        root: &RecordedRun,
    ) -> Result<Self> {
        let copied_events = &root.log[..root.copied_count as usize];
        // The order of the events of several copied logs is not recorded.
        let has_children = copied_events.iter().any(|event| event.r#type == "aaa.child.started");
        let mut tree = Self::default();
        for event in copied_events {
            if !has_children || event.r#type == "runlog.tools.held" {
                tree.apply_event(sim, history, records, event)?;
            }
        }
        // These concern the calls of the source.
        (tree.approved_calls, tree.approved_tools, tree.tools_started_unapproved) =
            Default::default();
        Ok(tree)
    }

    fn apply_event(
        &mut self,
        sim: &Simulation,
        history: &History,
        records: &RecordedRuns,
        event: &v1::Event,
    ) -> Result<()> {
        if event.r#type == "aaa.run.completed" {
            let was_executed = |(run_id, request_id): &CallKey| {
                let mut requests = history.attempts.iter().map(|attempt| &attempt.event);
                requests.any(|attempted_request| {
                    (&attempted_request.tenant, &attempted_request.run_id, &attempted_request.id)
                        == (&event.tenant, run_id, request_id)
                })
            };
            let interrupted_calls =
                self.running_calls.extract_if(.., |call, _| call.0 == event.run_id);
            self.unknown_calls.extend(interrupted_calls.filter(|(call, _)| was_executed(call)));
        }
        if event.r#type == "runlog.tools.held" {
            let names = parse_data(event)["tools"].take();
            let tools = sim.scenario.tools.iter().map(|tool| tool.declaration.name.clone());
            self.held_tools.extend(tools.filter(|tool| {
                names.as_array().is_none_or(|names| names.iter().any(|name| name == tool))
            }));
        }
        let record = &records[&get_run_key(event)];
        let request = record.find_event(&event.causation_id);
        let Some(request) = request.filter(|request| request.r#type == "aaa.tool.requested") else {
            return Ok(());
        };
        let correction = find_correction(&record.log[..event.seq as usize], &request.id);
        let (call, request) = ((event.run_id.clone(), request.id.clone()), parse_data(request));
        let tool = request["name"].as_str().unwrap_or_default().to_owned();
        let call_signature =
            (tool.clone(), correction.as_ref().unwrap_or(&request["arguments"]).to_string());
        let blocking_calls = self.unknown_calls.iter().filter(|(_, name)| **name == tool);
        let blocking_calls = Vec::from_iter(blocking_calls.map(|(call, _)| call.clone()));
        let declaration = sim.scenario.find_tool(&tool).map(|tool| &tool.declaration);
        let is_at_most_once =
            declaration.is_some_and(|own| own.delivery() != v1::Delivery::AtLeastOnce);
        match &*event.r#type {
            "aaa.tool.completed" => {
                self.running_calls.remove(&call);
                self.failed_calls.clear();
            }
            "aaa.tool.failed" if self.running_calls.remove(&call).is_some() => {
                let error = &parse_data(event)["error"]["type"];
                if *error == error_type::OUTCOME_UNKNOWN || *error == error_type::TIMEOUT {
                    self.unknown_calls.insert(call, tool);
                } else {
                    self.failed_calls.insert(call_signature);
                }
            }
            "runlog.tool.resolved" => _ = self.unknown_calls.remove(&call),
            "aaa.approval.requested" => {
                _ = self.holds_at_approval_request.insert(call, blocking_calls)
            }
            "aaa.approval.granted" => {
                let is_held =
                    !blocking_calls.is_empty() || self.failed_calls.contains(&call_signature);
                ensure!(
                    event.source == "client" || !is_held || record.is_copied(event),
                    "promise 4: {call:?} was approved automatically while held"
                );
                let released_calls =
                    self.holds_at_approval_request.remove(&call).unwrap_or_default();
                self.unknown_calls.retain(|unknown_call, _| !released_calls.contains(unknown_call));
                self.approved_calls.insert(call);
                if event.source == "client" {
                    self.held_tools.remove(&tool);
                    self.approved_tools.insert(tool);
                }
            }
            "aaa.tool.started" if is_at_most_once => {
                let is_error_repeat = self.failed_calls.contains(&call_signature);
                ensure!(
                    self.approved_calls.contains(&call)
                        || record.is_copied(event)
                        || blocking_calls.is_empty() && !is_error_repeat,
                    "promise 4: {call:?} started unapproved, after the unknown outcomes {blocking_calls:?} \
                     and with repeats_error={is_error_repeat}"
                );
                ensure!(
                    !self.held_tools.contains(&tool),
                    "promise 4: {call:?} started unapproved, though its tree holds {tool}"
                );
                if !self.approved_tools.contains(&tool) {
                    self.tools_started_unapproved.insert(tool.clone());
                }
                self.running_calls.insert(call, tool);
            }
            _ => {}
        }
        Ok(())
    }
}
