//! Validation of a planner's reply.

use std::collections::BTreeSet;

use runlog_common::names;
use runlog_proto::catalog::{Plan, PlanStep};

use super::state::{MAX_STEPS, PlanState, StepStatus};
use crate::runtime::graph;

const MAX_ID_BYTES: usize = 128;

/// Validates a plan and prefixes its step ids with the revision number. The error is the reason for
/// rejection.
pub fn validate_plan(
    state: &PlanState,
    previous_steps: &[PlanStep],
    Plan { mut steps }: Plan,
) -> Result<Plan, String> {
    let find_status =
        |id: &str| Some(state.statuses[previous_steps.iter().position(|step| step.id == id)?]);
    let remaining_capacity = MAX_STEPS.saturating_sub(previous_steps.len());
    if steps.is_empty() || steps.len() > remaining_capacity {
        return Err(format!(
            "it has {} steps, and must have from 1 to {remaining_capacity}",
            steps.len()
        ));
    }
    let prefix = if state.plan_seqs.is_empty() {
        String::new()
    } else {
        format!("r{}-", state.plan_seqs.len())
    };
    let has_started = |id: &str| {
        find_status(id)
            .is_some_and(|status| !matches!(status, StepStatus::Pending | StepStatus::Discarded))
    };
    let new_ids: BTreeSet<String> = steps.iter().map(|step| step.id.clone()).collect();
    for step in &mut steps {
        names::check_length("a step's id", &step.id, MAX_ID_BYTES)
            .and_then(|()| names::check_label("a step's id", &step.id))
            .map_err(|error| error.to_string())?;
        for id in &mut step.depends_on {
            // A step that reuses an earlier step's id and depends on that id refers to the earlier
            // step.
            if new_ids.contains(id) && !(*id == step.id && has_started(id)) {
                id.insert_str(0, &prefix);
            }
        }
        step.id.insert_str(0, &prefix);
        if find_status(&step.id).is_some() {
            return Err(format!("{:?} is the id of an earlier step", step.id));
        }
    }
    let edges = steps.iter().map(|step| {
        (
            step.id.as_str(),
            step.depends_on.iter().map(String::as_str).filter(|id| !has_started(id)).collect(),
        )
    });
    graph::resolve_dependencies(&edges.collect::<Vec<_>>())?;
    Ok(Plan { steps })
}
