//! The steps of a run's plans and their statuses. A step is identified by its index across all
//! plans, so that advancing does not reread a long plan.

use std::{collections::BTreeMap, mem};

use runlog_common::error::{Result, try_collect_all};
use runlog_proto::catalog::{Payload, PlanStep};
use serde::{Deserialize, Serialize};

use crate::Context;

/// The limit across all of a run's plans. It keeps the state small enough to read on every
/// transition.
pub const MAX_STEPS: usize = 256;
pub const LAYOUT_VERSION: u8 = 1;
/// Up to this many steps, rereading the plan is cheaper than copying its steps.
const MAX_UNCOPIED_STEPS: usize = 64;
const MAX_COPY_BYTES: usize = 4 << 10;
const PLAN_STATE_KEY: u16 = 0;
const SCHEDULE_KEY: u16 = 1;
/// Keyed by step index: a copy of a step of a long plan, until the step starts.
const STEP_COPY_KEY: u16 = 2;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum StepStatus {
    Pending,
    Running,
    /// Holds the seq of the child's completion event.
    Done(u64),
    /// A failure that has not been reported to the planner yet.
    Failed(u64),
    Discarded,
}

#[derive(Default, Serialize, Deserialize)]
pub struct PlanState {
    /// The seq of each plan.
    pub plan_seqs: Vec<u64>,
    pub statuses: Vec<StepStatus>,
    pub replan_count: u32,
    /// Whether a planner request is in progress, or its reply is not yet applied.
    pub is_planning: bool,
    #[serde(skip)]
    schedule: StepSchedule,
}

/// The plan data that is needed to schedule steps.
#[derive(Default, Serialize, Deserialize)]
struct StepSchedule {
    pending_steps: Vec<PendingStep>,
    /// The indexes of the running steps, by id.
    running_steps: BTreeMap<String, usize>,
}

#[derive(Serialize, Deserialize)]
struct PendingStep {
    index: usize,
    dependencies: Vec<usize>,
    is_copied: bool,
}

/// A step that is ready to start, with the indexes of the steps whose results it receives.
pub struct ReadyStep {
    pub id: String,
    pub description: String,
    pub dependencies: Vec<usize>,
}

impl PlanState {
    pub fn load(cx: &mut Context) -> Result<Self> {
        let (state, schedule) =
            (cx.get_state::<Self>(PLAN_STATE_KEY)?, cx.get_state(SCHEDULE_KEY)?);
        let Some(mut state) = state else { return Ok(Self::default()) };
        state.schedule = schedule.unwrap_or_default();
        // A run without a layout version may have no stored schedule yet.
        if state.schedule.pending_steps.len() != state.count_steps(StepStatus::Pending) {
            let steps = state.read_steps(cx)?;
            state.rebuild_pending_steps(cx, &steps);
        }
        Ok(state)
    }

    pub fn save(&self, cx: &mut Context) {
        cx.set_state(PLAN_STATE_KEY, self);
        cx.set_state(SCHEDULE_KEY, &self.schedule);
    }

    /// Reads the steps of all plans from the log.
    pub fn read_steps(&self, cx: &mut Context) -> Result<Vec<PlanStep>> {
        let steps =
            cx.read_payloads(&self.plan_seqs)?.into_iter().flat_map(|payload| match payload {
                Payload::PlanCreated(plan) | Payload::PlanRevised(plan) => plan.steps,
                _ => Vec::new(),
            });
        Ok(steps.collect())
    }

    pub fn count_steps(&self, status: StepStatus) -> usize {
        self.statuses.iter().filter(|step_status| **step_status == status).count()
    }

    pub fn discard_steps(&mut self, predicate: fn(StepStatus) -> bool) {
        self.statuses
            .iter_mut()
            .filter(|status| predicate(**status))
            .for_each(|step_status| *step_status = StepStatus::Discarded);
    }

    /// Replaces the pending steps with the plan at `seq`.
    pub fn apply_plan(&mut self, cx: &mut Context, seq: u64) -> Result<()> {
        self.discard_steps(|status| status == StepStatus::Pending);
        for replaced_step in
            mem::take(&mut self.schedule.pending_steps).into_iter().filter(|step| step.is_copied)
        {
            cx.remove_state((STEP_COPY_KEY, replaced_step.index));
        }
        self.plan_seqs.push(seq);
        let steps = self.read_steps(cx)?;
        self.statuses.resize(steps.len(), StepStatus::Pending);
        self.rebuild_pending_steps(cx, &steps);
        Ok(())
    }

    fn rebuild_pending_steps(&mut self, cx: &mut Context, steps: &[PlanStep]) {
        let index_by_id: BTreeMap<_, _> = steps.iter().map(|step| &step.id).zip(0..).collect();
        let indexed_steps = steps.iter().enumerate();
        let pending_steps =
            indexed_steps.filter(|(index, _)| self.statuses[*index] == StepStatus::Pending);
        let entries = pending_steps.map(|(index, step)| {
            // A step with an unknown dependency depends on itself, so it never starts.
            let find_index = |id| index_by_id.get(id).copied().unwrap_or(index);
            let mut dependencies: Vec<usize> = step.depends_on.iter().map(find_index).collect();
            dependencies.sort_unstable();
            dependencies.dedup();
            let is_copied =
                steps.len() > MAX_UNCOPIED_STEPS && step.description.len() <= MAX_COPY_BYTES;
            if is_copied {
                cx.set_state((STEP_COPY_KEY, index), &(&step.id, &step.description));
            }
            PendingStep { index, dependencies, is_copied }
        });
        self.schedule.pending_steps = entries.collect();
    }

    /// Starts the first steps whose dependencies are done, until `max_parallel` are running.
    pub fn start_ready_steps(
        &mut self,
        cx: &mut Context,
        max_parallel: usize,
    ) -> Result<Vec<ReadyStep>> {
        let capacity = max_parallel.saturating_sub(self.count_steps(StepStatus::Running));
        let is_done = |index: &usize| matches!(self.statuses[*index], StepStatus::Done(_));
        let can_start = |step: &mut PendingStep| step.dependencies.iter().all(is_done);
        let selected_steps: Vec<_> =
            self.schedule.pending_steps.extract_if(.., can_start).take(capacity).collect();
        let steps = if selected_steps.iter().all(|step| step.is_copied) {
            vec![]
        } else {
            self.read_steps(cx)?
        };
        let ready_steps =
            selected_steps.into_iter().map(|PendingStep { index, dependencies, is_copied }| {
                let (id, description): (String, String) = match steps.get(index) {
                    Some(step) => (step.id.clone(), step.description.clone()),
                    None => cx.require_state((STEP_COPY_KEY, index))?,
                };
                if is_copied {
                    cx.remove_state((STEP_COPY_KEY, index));
                }
                self.statuses[index] = StepStatus::Running;
                self.schedule.running_steps.insert(id.clone(), index);
                Ok(ReadyStep { id, description, dependencies })
            });
        try_collect_all(ready_steps)
    }

    /// Records the final `status` of the step `id`. Returns false if there is no such step.
    pub fn complete_step(
        &mut self,
        cx: &mut Context,
        id: &str,
        status: StepStatus,
    ) -> Result<bool> {
        let index = match self.schedule.running_steps.remove(id) {
            None => self.read_steps(cx)?.iter().position(|step| step.id == id),
            running_index => running_index,
        };
        let Some(index) = index else { return Ok(false) };
        self.schedule.pending_steps.retain(|step| step.index != index);
        self.statuses[index] = status;
        Ok(true)
    }
}
