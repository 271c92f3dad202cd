//! Executes a worker's task: calls the scenario's model, tool or handler, and simulates its
//! duration.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use futures::stream;
use runlog_engine::memory::RequestOrigin;
use runlog_kernel::state::keys::RunKey;
use runlog_proto::{
    catalog::Payload,
    guard, ids,
    memory::MemoryRequested,
    model::{Message, ModelReply, ModelRequest, ModelResponse, Usage, count_leading_system},
    v1::{self, task::Kind, task_result::Outcome},
};

use super::{
    Simulation,
    conversations::find_correction,
    environment::Millis,
    guards::{self, BLOCKED_ARGUMENT, CARD_NUMBER},
    history::Attempt,
    observer::{Observer, create_caller, get_run_key},
    steps,
};
use crate::parse_data;

/// A longer result is uploaded. The SDK's limit is far higher, and would be far more expensive to
/// reach.
const MAX_INLINE_BYTES: usize = 16 << 10;

pub struct TaskPlan {
    duration_ms: Range<Millis>,
    deltas: Vec<String>,
    outcome: Outcome,
    billed_usage: Usage,
    /// Executed after `duration_ms`. Its result replaces `outcome`.
    memory_call: Option<Box<(RequestOrigin, MemoryRequested)>>,
}

pub enum Progress {
    Delta(String),
    Completed { outcome: Outcome, payload_id: Option<String> },
}

impl TaskPlan {
    fn new(duration_ms: Range<Millis>, outcome: Outcome) -> Self {
        let (deltas, billed_usage, memory_call) = Default::default();
        Self { duration_ms, deltas, outcome, billed_usage, memory_call }
    }
}

pub fn build_failure(message: String, retryable: bool, unbilled: bool) -> Outcome {
    let r#type = "Simulated".into();
    Outcome::Failure(v1::Failure { r#type, message, retryable, unbilled, ..Default::default() })
}

fn estimate_tokens(message: &Message) -> u64 {
    1 + message.text().len() as u64 / 2 + 10 * message.tool_calls.len() as u64
}

/// Assembles the request `id` with all its messages.
fn assemble_request(observer: &Observer, log: &[v1::Event], id: &str) -> Result<ModelRequest> {
    let find_payload = |id: &str| -> Result<Payload> {
        let event = log.iter().find(|event| event.id == id);
        Ok(event.with_context(|| format!("a conversation lacks the event {id}"))?.payload()?)
    };
    let payload = find_payload(&guard::redacted_id(id)).or_else(|_| find_payload(id))?;
    let (Payload::LlmRequested(model_request) | Payload::LlmRedacted(model_request)) = payload
    else {
        bail!("{id} is not a model request")
    };
    let Some(conv) = model_request.conv else {
        let mut request = model_request.request;
        if let Some(history) = &request.history {
            let turns = observer.read_history(&log[0].tenant, history)?;
            ensure!(turns.len() == history.full_messages, "the history of {id} has changed");
            let system_count = count_leading_system(&request.messages);
            request.messages.splice(system_count..system_count, turns);
        }
        return Ok(request);
    };
    let Payload::LlmCompleted(reply) = find_payload(&ids::result_of(&conv.prev))? else {
        bail!("{id} continues a conversation that has no reply")
    };
    let mut messages = assemble_request(observer, log, &conv.prev)?.messages;
    messages.extend([reply.response.message].into_iter().chain(conv.delta));
    Ok(ModelRequest { messages, ..model_request.request })
}

impl Simulation {
    /// Checks that `task` is committed, and computes its result. Returns its index among the
    /// recorded attempts, and its plan.
    pub(super) fn begin_task(&self, worker: &str, mut task: v1::Task) -> Result<(usize, TaskPlan)> {
        let describe_uncommitted_task =
            || format!("promise 1: {worker} was sent a task before its commit");
        let event = self
            .observer
            .resolve_claim(task.event.take().unwrap_or_default())
            .with_context(describe_uncommitted_task)?;
        let read_committed_log = |from_seq, types: &[&str]| {
            let log = self
                .observer
                .read_log(&get_run_key(&event), from_seq, types)
                .with_context(describe_uncommitted_task)?;
            // A task can arrive after a later attempt's arguments have been corrected.
            let start_id = format!("{}:attempt:{}", event.id, task.attempt);
            let start_index = log.iter().position(|logged_event| logged_event.id == start_id);
            let earlier_log = &log[..start_index.unwrap_or(log.len())];
            let redacted_id = guard::redacted_id(&event.id);
            let is_logged =
                |logged_event: &v1::Event| match find_correction(earlier_log, &logged_event.id) {
                    Some(arguments) => {
                        logged_event.id == event.id && parse_data(&event)["arguments"] == arguments
                    }
                    None => match log.iter().find(|candidate| candidate.id == redacted_id) {
                        Some(redaction) => parse_data(redaction) == parse_data(&event),
                        None => *logged_event == event,
                    },
                };
            let logged_event = log.iter().find(|logged_event| logged_event.seq == event.seq);
            ensure!(
                logged_event.is_some_and(is_logged),
                "{}: {}",
                describe_uncommitted_task(),
                event.id
            );
            Ok(log)
        };
        let plan = match task.kind.as_ref().context("a task has no kind")? {
            kind @ (Kind::Tool(_) | Kind::Step(_)) => {
                let log = read_committed_log(
                    event.seq,
                    &["aaa.tool.requested", "aaa.approval.granted", "aaa.tool.started"],
                )?;
                let id = format!("{}:attempt:{}", event.id, task.attempt);
                let start_event = log.iter().find(|start_event| start_event.id == id);
                ensure!(
                    start_event.is_some_and(|candidate| parse_data(candidate)["worker"] == worker),
                    "{}: {id}",
                    describe_uncommitted_task()
                );
                ensure!(
                    !event.data.contains(BLOCKED_ARGUMENT) && !event.data.contains("[REDACTED]"),
                    "a guard did not block {}",
                    event.id
                );
                let name = parse_data(&event)["name"].take();
                let mut plan = self.call_tool(name.as_str().unwrap_or_default(), &event)?;
                if let (Kind::Step(step), Outcome::Value(value)) = (kind, &plan.outcome)
                    && value.len() <= MAX_INLINE_BYTES
                {
                    let events =
                        self.observer.read_log(&get_run_key(&event), 0, &steps::EVENT_TYPES)?;
                    plan.outcome = steps::add_reaction(value.clone(), step, events);
                }
                plan
            }
            Kind::Model(model) => {
                let log = read_committed_log(
                    0,
                    &["aaa.llm.requested", "runlog.llm.redacted", "aaa.llm.completed"],
                )?;
                self.call_model(
                    &assemble_request(&self.observer, &log, &event.id)?,
                    model,
                    task.attempt,
                )?
            }
            Kind::Validator(v1::ValidatorTask { name }) => {
                read_committed_log(event.seq, &["aaa.validate.requested"])?;
                let validator = self
                    .scenario
                    .validators
                    .iter()
                    .find(|(validator_name, _)| validator_name == name);
                let (_, validate) = validator.context("a task is for an undeclared validator")?;
                let verdict =
                    validate(parse_data(&event)["candidate"].as_str().unwrap_or_default());
                TaskPlan::new(1..3_000, Outcome::Value(serde_json::to_string(&verdict)?))
            }
            Kind::Memory(_) => {
                let log = self.observer.read_log(&get_run_key(&event), event.seq, &[])?;
                let is_logged = log.first().is_some_and(|request| request.id == event.id);
                ensure!(is_logged, "{}: {}", describe_uncommitted_task(), event.id);
                let origin = RequestOrigin {
                    run: RunKey::new(&*event.tenant, &*event.run_id),
                    user: task.user.clone(),
                    incarnation: task.incarnation,
                    seq: event.seq,
                };
                let memory_call = Some(Box::new((origin, serde_json::from_str(&event.data)?)));
                TaskPlan { memory_call, ..TaskPlan::new(1..1_000, Outcome::Value(String::new())) }
            }
            Kind::Guard(_) => {
                let finding = guards::evaluate_check(&serde_json::from_str(&event.data)?);
                let failure_rate = self.environment.faults.task_failure_rate;
                let outcome = match self.environment.should_inject_fault(failure_rate) {
                    true => build_failure("the guard is flaky".into(), true, false),
                    false => Outcome::Value(serde_json::to_string(&finding)?),
                };
                TaskPlan::new(1..400, outcome)
            }
            Kind::Group(v1::GroupTask { name, .. }) => {
                let group = self
                    .scenario
                    .groups
                    .iter()
                    .find(|candidate_group| candidate_group.declaration.name == *name);
                let group = group.with_context(|| format!("{worker} is not in {name}"))?;
                let types: Vec<&str> = group.declaration.types.iter().map(String::as_str).collect();
                let mut log = read_committed_log(0, &types)?;
                log.retain(|logged_event| logged_event.seq <= event.seq);
                let outcome = match self
                    .environment
                    .should_inject_fault(self.environment.faults.task_failure_rate)
                {
                    true => build_failure("the handler is flaky".into(), true, false),
                    false => Outcome::Handled(v1::Handled {
                        events: (group.handler)(&log),
                        stamp: log.len() as u64,
                        ..Default::default()
                    }),
                };
                TaskPlan::new(1..500, outcome)
            }
        };
        // A check is not an attempt at the request that it checks.
        let event = match task.kind {
            Some(Kind::Guard(_)) => v1::Event { id: format!("{} (check)", event.id), ..event },
            _ => event,
        };
        let attempts = &mut self.history.borrow_mut().attempts;
        let (attempt_index, v1::Event { tenant, run_id, id, .. }) = (attempts.len(), &event);
        self.environment.log_trace(format_args!(
            "{worker} begins task {attempt_index}: attempt {} at {tenant}/{run_id} {id}, under {}",
            task.attempt, task.lease
        ));
        let (worker, billed_usage) = (worker.into(), plan.billed_usage);
        attempts.push(Attempt {
            started_at: self.environment.now(),
            worker,
            task,
            event,
            billed_usage,
            deltas: Vec::new(),
            outcome: None,
            receipt: None,
        });
        Ok((attempt_index, plan))
    }

    fn call_tool(&self, name: &str, request: &v1::Event) -> Result<TaskPlan> {
        let tool = self.scenario.find_tool(name).context("a task is for an undeclared tool")?;
        let outcome = match (tool.handler)(&parse_data(request)["arguments"]) {
            Ok(result) => Outcome::Value(result.to_string()),
            Err(message) => build_failure(message, false, false),
        };
        Ok(TaskPlan::new(tool.duration_ms.clone(), outcome))
    }

    /// A reply's `model` is its attempt number, so the log shows which attempt's reply was applied.
    fn call_model(
        &self,
        request: &ModelRequest,
        task: &v1::ModelTask,
        attempt: u32,
    ) -> Result<TaskPlan> {
        let unredacted_message =
            request.messages.iter().find(|message| message.text().contains(CARD_NUMBER));
        ensure!(unredacted_message.is_none(), "a guard did not redact {unredacted_message:?}");
        let message = (self.scenario.model)(request);
        let token_limit =
            Some(task.max_output_tokens).filter(|token_limit| *token_limit > 0).unwrap_or(u64::MAX);
        let usage = Usage {
            prompt_tokens: request.messages.iter().map(estimate_tokens).sum(),
            completion_tokens: estimate_tokens(&message).min(token_limit),
            ..Usage::default()
        };
        // Each delta is unique, so that a watcher's text shows any that is lost or repeated.
        let delta_count = if request.stream { self.environment.random_range(1..9) } else { 0 };
        let deltas = (0..delta_count).map(|number| format!("{attempt}é{number} ")).collect();
        let (outcome, billed_usage) =
            if self.environment.should_inject_fault(self.environment.faults.task_failure_rate) {
                let unbilled = self.environment.random_range(0..2) == 0;
                let billed_usage = if unbilled { Usage::default() } else { usage };
                let mut outcome = build_failure("the provider is flaky".into(), true, unbilled);
                if let Outcome::Failure(failure) = &mut outcome
                    && unbilled
                    && self.environment.random_range(0..2) == 0
                {
                    failure.r#type = runlog_proto::catalog::error_type::RATE_LIMITED.into();
                }
                (outcome, billed_usage)
            } else {
                let finish_reason =
                    (estimate_tokens(&message) > token_limit).then(|| "length".into());
                let model = attempt.to_string();
                let response =
                    ModelResponse { message, usage, model, finish_reason, ..Default::default() };
                let reply = ModelReply { response, ..Default::default() };
                (Outcome::Value(serde_json::to_string(&reply)?), usage)
            };
        Ok(TaskPlan { deltas, billed_usage, ..TaskPlan::new(1..400, outcome) })
    }

    pub(super) async fn execute_plan(
        &self,
        tenant: &str,
        plan: TaskPlan,
        report_progress: impl Fn(Progress),
    ) {
        let TaskPlan { duration_ms, deltas, mut outcome, memory_call, .. } = plan;
        for text in deltas {
            self.environment.sleep_random(1..100).await;
            report_progress(Progress::Delta(text));
        }
        self.environment.sleep_random(duration_ms).await;
        if let Some((origin, request)) = memory_call.as_deref() {
            outcome = self.execute_memory_request(origin, request).await;
        }
        let upload = match &outcome {
            Outcome::Value(text) if text.len() > MAX_INLINE_BYTES => {
                let build_chunks =
                    || stream::iter([Ok(v1::WritePayloadRequest { chunk: text.clone().into() })]);
                let upload = self.call_rpc(async |engine| {
                    engine.write_payload(&create_caller(tenant), build_chunks()).await
                });
                let upload =
                    upload.await.inspect_err(|error| self.environment.record_violation(error));
                upload.ok().map(|response| response.payload_id)
            }
            _ => None,
        };
        report_progress(Progress::Completed { outcome, payload_id: upload });
    }
}
