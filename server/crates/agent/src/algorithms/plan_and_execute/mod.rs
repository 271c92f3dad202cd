//! `plan_and_execute`: the model writes a plan, a child executes each step, and the model replans
//! when a step fails.

mod state;
mod validation;

use indexmap::IndexMap;
use runlog_common::{bounds::check_count, error::Result};
use runlog_proto::{
    Json,
    catalog::{LlmCompleted, Outcome, OutcomeKind, Payload, PlanKept, TaskStarted},
    model::Message,
    session::answer_text,
};
use serde::Serialize;
use serde_json::json;

use self::state::{LAYOUT_VERSION, MAX_STEPS, PlanState, ReadyStep, StepStatus};
use crate::{
    Agent, Algorithm, Context, EventRef, Requirements, parameters,
    runtime::{
        calls,
        chat::{self, ChatInput},
        replies,
    },
};

const PLAN_TAG: &str = "plan";
const REPLAN_TAG: &str = "replan";
const REVIEW_TAG: &str = "review";
const SYNTHESIS_TAG: &str = "synth";
const DEFAULT_MAX_PARALLEL: usize = 3;
const DEFAULT_MAX_REPLANS: u32 = 1;
const DEFAULT_PLANNER_PROMPT: &str = "Divide the task into as few steps as it needs. Someone else carries \
    out each step, and sees only the task, that step, and the results of the steps that it depends on.";
const FORMAT_INSTRUCTIONS: &str = "Reply with only a JSON object of the form {\"steps\": [{\"id\": \"a\", \
    \"description\": \"what to do\", \"depends_on\": [\"ids of steps whose results it needs\"]}]}. \
    Steps that do not depend on each other run at the same time.";
const SYNTHESIS_PROMPT: &str =
    "Answer the task from the results of the steps that were taken for it.";

parameters! {
    /// The model writes a plan, and a child executes each step.
    pub struct PlanAndExecute {
        executor: Agent,
        /// The maximum number of concurrent steps. The default is 3.
        max_parallel: Option<usize>,
        /// The maximum number of plan revisions and reviews. The default is 1.
        max_replans: Option<u32>,
        /// Whether the model writes an answer from the results. The default is true.
        synthesize: Option<bool>,
        planner_system: Option<String>,
        /// Whether the planner may revise the plan after a step that succeeds.
        #[serde(default)]
        review_progress: bool,
    }
}

/// Step results, by step id.
type StepResults = IndexMap<String, Json>;

impl Algorithm for PlanAndExecute {
    fn validate_and_init(&mut self) -> Result<()> {
        self.max_parallel.map_or(Ok(()), |count| check_count("max_parallel", count, MAX_STEPS))
    }

    fn get_requirements(&self) -> Requirements<'_> {
        Requirements {
            uses_model: true,
            agents: vec![self.executor.with_path("executor")],
            ..Requirements::default()
        }
    }

    fn reduce(&self, cx: &mut Context, event: &EventRef) -> Result<()> {
        match event.payload {
            Payload::RunStarted(start_event) => {
                cx.set_layout_version(LAYOUT_VERSION);
                ChatInput::parse_or_finish(cx, &start_event.input)
                    .map(|_| self.request_plan(cx, PLAN_TAG, ""))
                    .transpose()?;
            }
            Payload::LlmCompleted(reply) if reply.tag == SYNTHESIS_TAG => {
                let text = reply.response.message.text();
                let state = PlanState::load(cx)?;
                finish_plan(cx, &state, Some(text), replies::get_complete_text(reply).err())?;
            }
            Payload::LlmCompleted(reply) => handle_plan_reply(cx, reply)?,
            Payload::LlmFailed(failure) if failure.tag == REVIEW_TAG => {
                let reason = chat::to_failure_outcome(failure).reason.unwrap_or_default();
                cx.emit_event(Payload::PlanKept(PlanKept { reason }));
            }
            Payload::LlmFailed(failure) => cx.finish_run(chat::to_failure_outcome(failure)),
            Payload::PlanCreated(_) | Payload::PlanRevised(_) | Payload::PlanKept(_) => {
                let mut state = PlanState::load(cx)?;
                if let Payload::PlanCreated(_) | Payload::PlanRevised(_) = event.payload {
                    state.apply_plan(cx, event.seq)?;
                }
                state.is_planning = false;
                self.advance_plan(cx, state, false)?;
            }
            Payload::ChildCompleted(child) => {
                let Some(id) = child.own_tag() else { return Ok(()) };
                let mut state = PlanState::load(cx)?;
                let is_done = child.outcome.kind == OutcomeKind::Success;
                let status = if is_done {
                    StepStatus::Done(event.seq)
                } else {
                    StepStatus::Failed(event.seq)
                };
                if state.complete_step(cx, id, status)? {
                    self.advance_plan(cx, state, self.review_progress)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}

impl PlanAndExecute {
    fn request_plan(&self, cx: &mut Context, tag: &str, progress: &str) -> Result<()> {
        let step_schema = json!({
            "type": "object",
            "properties": {
                "id": {"type": "string"},
                "description": {"type": "string"},
                "depends_on": {"type": "array", "items": {"type": "string"}},
            },
            "required": ["id", "description", "depends_on"],
            "additionalProperties": false,
        });
        let schema = json!({
            "type": "object",
            "properties": {"steps": {"type": "array", "items": step_schema}},
            "required": ["steps"],
            "additionalProperties": false,
        });
        let system =
            [self.planner_system.as_deref().unwrap_or(DEFAULT_PLANNER_PROMPT), FORMAT_INSTRUCTIONS]
                .join("\n\n");
        let task = build_task_message(cx, progress)?;
        chat::request_completion(
            cx,
            tag,
            chat::build_single_turn_request(cx, &system, task, Some(schema)),
        );
        Ok(())
    }

    /// Takes the next action that `state` requires: replan, start steps, synthesize or finish.
    fn advance_plan(
        &self,
        cx: &mut Context,
        mut state: PlanState,
        should_review: bool,
    ) -> Result<()> {
        let can_replan = state.replan_count < self.max_replans.unwrap_or(DEFAULT_MAX_REPLANS);
        let failures = describe_failures(cx, &state)?;
        let has_pending_steps = state.count_steps(StepStatus::Pending) > 0;
        if state.is_planning {
            // A failure stays in the state, and is handled after the planner replies.
        } else if !failures.is_empty() && !can_replan {
            cx.finish_run(Outcome::because(OutcomeKind::Failed, failures.join("; ")));
        } else if !failures.is_empty() || should_review && can_replan && has_pending_steps {
            let progress = format_progress(cx, &state, &failures)?;
            self.request_plan(
                cx,
                if failures.is_empty() { REVIEW_TAG } else { REPLAN_TAG },
                &progress,
            )?;
            state.discard_steps(|status| matches!(status, StepStatus::Failed(_)));
            (state.replan_count, state.is_planning) = (state.replan_count + 1, true);
        } else if has_pending_steps || state.count_steps(StepStatus::Running) > 0 {
            for step in
                state.start_ready_steps(cx, self.max_parallel.unwrap_or(DEFAULT_MAX_PARALLEL))?
            {
                self.start_step(cx, &state, &step)?;
            }
        } else if self.synthesize.unwrap_or(true) {
            let results = calls::encode_value(&read_results(cx, &state.statuses)?)?;
            let task = build_task_message(cx, &format!("\n\nResults of the steps: {results}"))?;
            chat::request_completion(
                cx,
                SYNTHESIS_TAG,
                chat::build_single_turn_request(cx, SYNTHESIS_PROMPT, task, None),
            );
        } else {
            finish_plan(cx, &state, None, None)?;
        }
        state.save(cx);
        Ok(())
    }

    fn start_step(&self, cx: &mut Context, state: &PlanState, step: &ReadyStep) -> Result<()> {
        let mut instructions = format!("\n\nDo only this step ({}): {}", step.id, step.description);
        if !step.dependencies.is_empty() {
            let dependency_results =
                read_results(cx, step.dependencies.iter().map(|index| &state.statuses[*index]))?;
            instructions += &format!(
                "\n\nResults of earlier steps: {}",
                calls::encode_value(&dependency_results)?
            );
        }
        let task = build_task_message(cx, &instructions)?;
        let mut input = json!({"task": task.text()});
        if !task.parts.is_empty() {
            input["attachments"] = json!(task.parts);
        }
        let child_run_id = cx.derive_child_id(&step.id);
        cx.emit_event(Payload::TaskStarted(TaskStarted { step_id: step.id.clone(), child_run_id }));
        cx.start_child(&self.executor, &step.id, input.into(), None);
        Ok(())
    }
}

fn handle_plan_reply(cx: &mut Context, reply: &LlmCompleted) -> Result<()> {
    let state = PlanState::load(cx)?;
    let previous_steps = state.read_steps(cx)?;
    let plan = replies::parse_structured(reply)
        .and_then(|plan| validation::validate_plan(&state, &previous_steps, plan));
    match (plan, reply.tag.as_str()) {
        (Ok(plan), PLAN_TAG) => cx.emit_event(Payload::PlanCreated(plan)),
        (Ok(plan), _) => cx.emit_event(Payload::PlanRevised(plan)),
        (Err(reason), REVIEW_TAG) => cx.emit_event(Payload::PlanKept(PlanKept { reason })),
        (Err(reason), _) => {
            cx.finish_run(Outcome::because(
                OutcomeKind::Failed,
                format!("the plan is unusable: {reason}"),
            ));
        }
    }
    Ok(())
}

/// Builds a message from the run's task and attachments, followed by `suffix`.
fn build_task_message(cx: &mut Context, suffix: &str) -> Result<Message> {
    let task = ChatInput::from_context(cx)?.into_task();
    Ok(Message { content: Some(format!("Task: {}{suffix}", task.text())), ..task })
}

/// Reads the step id and outcome from the child completion event at each of `seqs`.
fn read_outcomes(
    cx: &mut Context,
    seqs: &[u64],
) -> Result<impl Iterator<Item = (String, Outcome)> + use<>> {
    Ok(cx.read_payloads(seqs)?.into_iter().filter_map(|payload| match payload {
        Payload::ChildCompleted(child) => Some((child.tag?, child.outcome)),
        _ => None,
    }))
}

fn read_results<'a>(
    cx: &mut Context,
    statuses: impl IntoIterator<Item = &'a StepStatus>,
) -> Result<StepResults> {
    let seqs = statuses.into_iter().filter_map(|status| match status {
        StepStatus::Done(seq) => Some(*seq),
        _ => None,
    });
    Ok(read_outcomes(cx, &seqs.collect::<Vec<_>>())?
        .map(|(id, outcome)| (id, outcome.value))
        .collect())
}

fn describe_failures(cx: &mut Context, state: &PlanState) -> Result<Vec<String>> {
    let seqs = state.statuses.iter().filter_map(|status| match status {
        StepStatus::Failed(seq) => Some(*seq),
        _ => None,
    });
    let describe_failure = |(id, outcome)| {
        Some(format!("step {id:?} {}", replies::get_outcome_value(&outcome).err()?))
    };
    Ok(read_outcomes(cx, &seqs.collect::<Vec<_>>())?.filter_map(describe_failure).collect())
}

/// Formats the progress report for a replan or review request.
fn format_progress(cx: &mut Context, state: &PlanState, failures: &[String]) -> Result<String> {
    let mut text = String::from("\n\nThe plan so far:");
    for (step, status) in state.read_steps(cx)?.iter().zip(&state.statuses) {
        let status = match status {
            StepStatus::Pending => "not started",
            StepStatus::Running => "running",
            StepStatus::Done(_) => "done",
            StepStatus::Failed(_) => "failed",
            StepStatus::Discarded => continue,
        };
        text += &format!("\n- {} ({status}): {}", step.id, step.description);
    }
    text += &format!("\n\nResults: {}", calls::encode_value(&read_results(cx, &state.statuses)?)?);
    if !failures.is_empty() {
        text += &format!("\n\nFailures: {}", failures.join("; "));
    }
    Ok(text
        + "\n\nPlan what remains. Your steps replace those that have failed or not started, and \
               may depend on those that are done or running.")
}

/// Finishes the run. If `text` is `None`, the last step's result is used.
fn finish_plan(
    cx: &mut Context,
    state: &PlanState,
    text: Option<&str>,
    failure_reason: Option<String>,
) -> Result<()> {
    #[derive(Serialize)]
    struct PlanOutput {
        text: String,
        results: StepResults,
    }
    let results = read_results(cx, &state.statuses)?;
    let text = text.map(String::from).or_else(|| results.values().last().map(answer_text));
    let value = calls::encode_value(&PlanOutput { text: text.unwrap_or_default(), results })?;
    let kind =
        if failure_reason.is_some() { OutcomeKind::NoSolution } else { OutcomeKind::Success };
    cx.finish_run(Outcome { kind, value, reason: failure_reason });
    Ok(())
}
