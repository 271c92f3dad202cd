//! Clients, which retry each request until some server responds.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use anyhow::{Result, bail, ensure};
use futures::future::{try_join_all, try_join3};
use runlog_common::error::{Error, ErrorReason};
use runlog_proto::{
    catalog::{Payload, ToolEffect},
    v1::{self, resolve_call_request::Finding},
};
use runlog_sdk::RunUpdate;

use super::{
    Simulation,
    erasure::is_erasable,
    observer::{create_caller, get_run_key},
    scenario::{ClientAction, Job},
};

/// What each tenant subscribes to.
pub const SUBSCRIBED_TYPES: [&str; 11] = [
    "runlog.run.paused",
    "runlog.run.resumed",
    "acme.*",
    "aaa.run.*",
    "aaa.approval.*",
    "aaa.tool.started",
    "aaa.tool.completed",
    "aaa.tool.failed",
    "runlog.tool.resolved",
    "runlog.tools.held",
    "runlog.question.asked",
];

/// Makes a call of the `Engine` service for a tenant.
macro_rules! rpc {
    ($sim:expr, $tenant:expr, $method:ident, $request:expr) => {{
        let (caller, request) = (create_caller($tenant), $request);
        $sim.call_rpc(async |engine| engine.$method(&caller, request.clone()).await).await
    }};
}
pub(super) use rpc;

/// Returns `None` if the request was rejected for `reason`, which faults and races can cause.
pub(super) fn ignore_rejection<T>(
    reason: ErrorReason,
    result: Result<T, Error>,
) -> Result<Option<T>> {
    match result {
        Err(Error::Rejected(actual_reason, _)) if actual_reason == reason => Ok(None),
        result => Ok(Some(result?)),
    }
}

impl Simulation {
    pub(super) async fn put_agents(&self, tenant: &str) -> Result<()> {
        for definition in self.scenario.agents.iter().cloned() {
            rpc!(self, tenant, put_agent, v1::PutAgentRequest { definition })?;
        }
        Ok(())
    }

    /// Starts a run, performs the job's actions on it, and watches it until it ends.
    pub(super) async fn run_job(&self, job: &Job) -> Result<()> {
        let (tenant, run_id) = (job.tenant, &job.start_request.run_id);
        self.environment.sleep_random(job.after_ms..job.after_ms + 1).await;
        if job.is_session() {
            self.create_session(job).await?;
        } else {
            rpc!(self, tenant, start_run, job.start_request.clone())?;
        }
        self.environment.log_trace(format_args!("{tenant}/{run_id} has started"));
        let actions = job.actions.iter().map(async |(after_ms, action)| {
            self.environment.sleep_random(*after_ms..after_ms + 1).await;
            self.perform_action(tenant, run_id.clone(), action.clone()).await
        });
        let conversation = async {
            match job {
                _ if !job.messages.is_empty() => self.send_messages(job).await,
                _ if !job.concurrent_messages.is_empty() => {
                    self.send_concurrent_messages(job).await
                }
                _ => Ok(()),
            }
        };
        try_join3(self.watch_run(tenant, run_id), try_join_all(actions), conversation).await?;
        let request = v1::WaitRunRequest { run_id: run_id.clone(), wait_ms: 0 };
        let run = rpc!(self, tenant, wait_run, request)?.run;
        self.history.borrow_mut().ended_runs.extend(run);
        Ok(())
    }

    pub(super) async fn watch_run(&self, tenant: &str, run_id: &str) -> Result<()> {
        let (next_seq, has_ended) = (Cell::new(0), Cell::new(false));
        let (previews, updates) =
            (self.environment.random_range(0..4) > 0, RefCell::new(Vec::new()));
        let build_request =
            || v1::WatchRunRequest { run_id: run_id.into(), from_seq: next_seq.get(), previews };
        let handle_response = |response: v1::WatchRunResponse| {
            for event in response.events {
                self.environment
                    .log_trace(format_args!("{tenant}/{run_id} {} {}", event.r#type, event.id));
                if event.seq != next_seq.replace(event.seq + 1) {
                    self.environment
                        .record_violation(format_args!("a watch skipped or repeated: {event:?}"));
                }
                has_ended.set(has_ended.get() || event.r#type == "aaa.run.completed");
                updates.borrow_mut().push(RunUpdate::Event(event.clone().into()));
                self.history.borrow_mut().events.push(event);
            }
            if !previews && !response.previews.is_empty() {
                self.environment.record_violation(format_args!("a watch got unrequested previews"));
            }
            updates.borrow_mut().extend(response.previews.into_iter().map(RunUpdate::Preview));
        };
        self.read_stream(
            async |engine| engine.watch_run(&create_caller(tenant), build_request()).await,
            handle_response,
        )
        .await?;
        ensure!(has_ended.get(), "the watch of {tenant}/{run_id} ended before the run did");
        self.history.borrow_mut().watches.push(((tenant.into(), run_id.into()), updates.take()));
        Ok(())
    }

    async fn perform_action(
        &self,
        tenant: &str,
        run_id: String,
        action: ClientAction,
    ) -> Result<()> {
        match action {
            ClientAction::Append(events) => self.append_events(tenant, run_id, events).await?,
            ClientAction::Signal(v1::NewEvent { id, r#type, data, payload_id, .. }) => {
                let request = v1::SignalRequest { run_id, r#type, data, id, payload_id };
                let signal =
                    ignore_rejection(ErrorReason::RunEnded, rpc!(self, tenant, signal, request))?;
                self.history.borrow_mut().events.extend(signal.and_then(|signal| signal.event));
            }
            ClientAction::Timer { id, delay_ms } => {
                let request = v1::SetTimerRequest { run_id, kind: "nudge".into(), delay_ms, id };
                ignore_rejection(ErrorReason::RunEnded, rpc!(self, tenant, set_timer, request))?;
            }
            ClientAction::Cancel => {
                let request = v1::CancelRunRequest { run_id, reason: String::new() };
                let run = rpc!(self, tenant, cancel_run, request)?.run;
                self.history.borrow_mut().ended_runs.extend(run);
            }
            ClientAction::Pause { duration_ms } => {
                self.pause_and_resume(tenant, run_id, duration_ms).await?
            }
            ClientAction::RaiseBudget => self.raise_budget(tenant, run_id).await?,
            ClientAction::Retry { is_bulk } => {
                self.retry_until_done(tenant, run_id, is_bulk).await?
            }
            ClientAction::RetryOnce => self.retry_once(tenant, run_id).await?,
            ClientAction::Fork => self.fork_at_random_seq(tenant, run_id).await?,
            ClientAction::Import { source_stopped } => {
                self.export_and_import(run_id, source_stopped).await?
            }
            ClientAction::StartChild(child) => {
                let request = v1::StartRunRequest { parent_run_id: run_id, ..*child };
                let child = request.run_id.clone();
                let start_result = rpc!(self, tenant, start_run, request);
                if ignore_rejection(ErrorReason::RunEnded, start_result)?.is_some() {
                    self.watch_run(tenant, &child).await?;
                }
            }
        }
        Ok(())
    }

    /// Appends `events`, and then checks that reusing one of their ids with different data is
    /// rejected.
    async fn append_events(
        &self,
        tenant: &str,
        run_id: String,
        events: Vec<v1::NewEvent>,
    ) -> Result<()> {
        let mut request = v1::AppendRequest { run_id: run_id.clone(), events, expected_seq: None };
        let append_result = rpc!(self, tenant, append, request.clone());
        let Some(append_result) = ignore_rejection(ErrorReason::RunEnded, append_result)? else {
            let run = (tenant.to_owned(), run_id);
            let ids = request.events.into_iter().map(|event| (run.clone(), event.id));
            self.history.borrow_mut().rejected_events.extend(ids);
            return Ok(());
        };
        self.history.borrow_mut().events.extend(append_result.events);
        request.events[0].data = r#"{"other":"content"}"#.into();
        match ignore_rejection(ErrorReason::EventExists, rpc!(self, tenant, append, request))? {
            Some(response) => {
                bail!("promise 3: an id was reused with different data: {response:?}")
            }
            None => Ok(()),
        }
    }

    /// Reads the tenant's subscription indefinitely, and resolves the approval requests in it.
    pub(super) async fn consume_subscription(self: &Rc<Self>, tenant: &'static str) -> Result<()> {
        let cursor = RefCell::new(String::new());
        let build_request = || v1::SubscribeRequest {
            types: SUBSCRIBED_TYPES.map(String::from).into(),
            cursor: cursor.borrow().clone(),
            ttl_ms: 60_000,
        };
        let handle_response = |mut response: v1::SubscribeResponse| {
            response.events.retain(|event| !is_erasable(&event.run_id));
            cursor.replace(response.cursor);
            for event in &response.events {
                if let Ok(Payload::ApprovalRequested(approval_request)) = event.payload() {
                    for _ in 0..2 {
                        let (event, call_id) = (event.clone(), approval_request.call_id.clone());
                        self.spawn_task(async move |sim| {
                            sim.resolve_approval(&event, call_id).await
                        });
                    }
                }
                if let Ok(Payload::QuestionAsked(question)) = event.payload() {
                    let event = event.clone();
                    self.spawn_task(async move |sim| {
                        sim.answer_question(&event, question.call_id).await
                    });
                }
                if let Ok(Payload::ToolFailed(failure)) = event.payload()
                    && failure.effect == Some(ToolEffect::Unknown)
                    && self.scenario.has_conflicting_approvals
                {
                    let event = event.clone();
                    self.spawn_task(async move |sim| {
                        sim.resolve_call(&event, failure.call_id).await
                    });
                }
            }
            let mut history = self.history.borrow_mut();
            history.subscription_events.entry(tenant.into()).or_default().extend(response.events);
        };
        self.read_stream(
            async |engine| engine.subscribe(&create_caller(tenant), build_request()).await,
            handle_response,
        )
        .await?;
        bail!("the subscription of {tenant} ended")
    }

    async fn resolve_approval(&self, request_event: &v1::Event, call_id: String) -> Result<()> {
        self.environment.sleep_random(0..*self.environment.choose_random(&[3, 3, 3_000])).await;
        let granted =
            !self.scenario.has_conflicting_approvals || self.environment.random_range(0..3) > 0;
        let is_corrected = granted
            && self.scenario.has_conflicting_approvals
            && self.environment.random_range(0..4) == 0;
        let request = v1::ResolveApprovalRequest {
            arguments: if is_corrected { r#"{"bytes":9}"#.into() } else { String::new() },
            run_id: request_event.run_id.clone(),
            call_id: call_id.clone(),
            granted,
            reason: String::new(),
        };
        let result = rpc!(self, &request_event.tenant, resolve_approval, request);
        if ignore_rejection(ErrorReason::NotPending, result)?.is_some() {
            self.history.borrow_mut().approval_decisions.push((
                get_run_key(request_event),
                call_id,
                granted,
            ));
        }
        Ok(())
    }

    /// Simulates a user who resolves some of the calls whose outcome is unknown.
    async fn resolve_call(&self, failure_event: &v1::Event, call_id: String) -> Result<()> {
        self.environment.sleep_random(0..3_000).await;
        let finding = match self.environment.random_range(0..3) {
            0 => Finding::NoEffect(true),
            1 => Finding::Result("7".into()),
            _ => return Ok(()),
        };
        let request = v1::ResolveCallRequest {
            run_id: failure_event.run_id.clone(),
            call_id,
            finding: Some(finding),
        };
        rpc!(self, &failure_event.tenant, resolve_call, request)?;
        Ok(())
    }

    /// Simulates an operator who periodically retries parked events.
    pub(super) async fn retry_parked(&self, tenant: &str) -> Result<()> {
        loop {
            self.environment.sleep_random(1_000..3_000).await;
            for group in
                self.observer.list_groups(tenant)?.into_iter().filter(|group| group.parked > 0)
            {
                let request = v1::RetryParkedRequest { group: group.name, run_id: String::new() };
                rpc!(self, tenant, retry_parked, request)?;
            }
        }
    }
}
