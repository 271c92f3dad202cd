//! Clients that fork, retry and import runs. Each of these creates a run from a copy of a log.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, future::try_join, stream};
use rand::{RngExt, rngs::StdRng};
use runlog_common::error::ErrorReason;
use runlog_proto::v1;
use serde_json::{Value, json};

use super::{
    Simulation,
    clients::{ignore_rejection, rpc},
    history::{Fork, Import},
    observer::create_caller,
    scenario::{ClientAction, Job, Scenario, build_event, build_start_request},
    workload::{NOTE, generate_agent_and_input},
};

/// An import keeps the ids of its runs, so it goes to another tenant than its source.
pub const EXPORT_TENANT: &str = "north";
const IMPORT_TENANT: &str = "south";
/// The user of the runs that are exported.
const EXPORT_USER: &str = "exporter";
const MAX_FORK_ATTEMPTS: usize = 4;

/// Whether `run` is in the imported tree.
pub fn is_imported(run: &v1::Run) -> bool {
    run.tenant == IMPORT_TENANT && run.user == EXPORT_USER
}

pub fn add_forks_and_retries(scenario: &mut Scenario, rng: &mut StdRng) {
    for job in scenario.jobs.iter_mut().filter(|job| !job.is_session()) {
        if rng.random_ratio(1, 6) {
            job.actions.push((rng.random_range(0..8_000), ClientAction::Fork));
        }
        if rng.random_ratio(1, 2) {
            job.actions.push((0, ClientAction::RetryOnce));
        }
    }
}

pub fn add_import(scenario: &mut Scenario, rng: &mut StdRng) {
    let (agent, input) = generate_agent_and_input(rng);
    let start_request = v1::StartRunRequest {
        user: EXPORT_USER.into(),
        ..build_start_request("exported", agent, &input)
    };
    let mut job = Job::new(EXPORT_TENANT, rng.random_range(0..6_000), start_request);
    let (after_ms, source_stopped) = (rng.random_range(0..5_000), rng.random_bool(0.5));
    // The note may still be in a group's backlog when the run is exported.
    let note = ClientAction::Append(vec![build_event("note", NOTE, json!({}))]);
    job.actions = vec![(after_ms, note), (after_ms + 200, ClientAction::Import { source_stopped })];
    scenario.jobs.push(job);
}

impl Simulation {
    async fn follow_copy(&self, run: v1::Run) -> Result<()> {
        let raise_budget = async {
            match run.budget.unwrap_or_default().on_exhausted() {
                v1::OnExhausted::Pause => self.raise_budget(&run.tenant, run.run_id.clone()).await,
                _ => Ok(()),
            }
        };
        try_join(self.watch_run(&run.tenant, &run.run_id), raise_budget).await.map(drop)
    }

    /// Forks the run at a random event, if one of a few random events is a valid fork point.
    pub(super) async fn fork_at_random_seq(&self, tenant: &str, run_id: String) -> Result<()> {
        let (fork_id, source) =
            (format!("{run_id}.fork"), self.get_run_state(tenant, &run_id).await?);
        for _ in 0..MAX_FORK_ATTEMPTS {
            let request = v1::ForkRunRequest {
                run_id: run_id.clone(),
                fork_id: fork_id.clone(),
                at_seq: self.environment.random_range(0..source.next_seq),
                ..Default::default()
            };
            let result = rpc!(self, tenant, fork_run, request);
            if let Some(response) = ignore_rejection(ErrorReason::NotForkable, result)? {
                let fork = Fork { key: (tenant.into(), fork_id), source_length: source.next_seq };
                self.history.borrow_mut().forks.push(fork);
                return self.follow_copy(response.run.context("the response has no run")?).await;
            }
        }
        Ok(())
    }

    /// Waits for the end of the run, and retries it if it did not finish.
    pub(super) async fn retry_once(&self, tenant: &str, run_id: String) -> Result<()> {
        let status = loop {
            let request = v1::WaitRunRequest { run_id: run_id.clone(), wait_ms: 5_000 };
            let run = rpc!(self, tenant, wait_run, request)?.run.unwrap_or_default();
            if run.outcome.is_some() {
                break run.status;
            }
        };
        if !["failed", "timeout", "budget_exceeded", "cancelled"].contains(&&*status) {
            return Ok(());
        }
        let request = v1::RetryRunRequest { run_id, ..Default::default() };
        let retry = rpc!(self, tenant, retry_run, request)?.run;
        self.follow_copy(retry.context("the response has no run")?).await
    }

    /// Exports the run's tree, and imports and resumes it in another tenant.
    pub(super) async fn export_and_import(
        &self,
        run_id: String,
        source_stopped: bool,
    ) -> Result<()> {
        let source_length = self.get_run_state(EXPORT_TENANT, &run_id).await?.next_seq;
        let request = v1::ExportRunsRequest { run_ids: vec![run_id.clone()], all_tenants: false };
        let text = RefCell::new(String::new());
        self.read_stream(
            async |engine| {
                text.take();
                engine.export_runs(&create_caller(EXPORT_TENANT), request.clone()).await
            },
            |response| text.borrow_mut().push_str(&response.text),
        )
        .await?;
        for line in text.borrow().lines() {
            let record: Value = serde_json::from_str(line)?;
            let exported_run_id = record["runid"].as_str().map(String::from);
            self.observer.imported_run_ids.lock().extend(exported_run_id);
        }
        let [source_field, target_field] =
            [EXPORT_TENANT, IMPORT_TENANT].map(|tenant| format!(r#""tenant":"{tenant}""#));
        let request = v1::ImportRunsRequest {
            chunk: text.take().replace(&source_field, &target_field).into(),
            last: true,
            resume: true,
            source_stopped,
            ..Default::default()
        };
        let problems = RefCell::new(Vec::new());
        loop {
            self.read_stream(
                async |engine| {
                    problems.take();
                    engine.import_runs(request.clone(), stream::empty().boxed())
                },
                |response| problems.borrow_mut().extend(response.problems),
            )
            .await?;
            // An earlier attempt may still be storing a large tree.
            let problems = problems.take();
            let is_race = |problem: &v1::Problem| problem.description.contains("is importing");
            ensure!(problems.iter().all(is_race), "an import reported {problems:?}");
            if problems.is_empty() {
                break;
            }
        }
        let key = (IMPORT_TENANT.into(), run_id.clone());
        self.history.borrow_mut().imports.push(Import { key, source_length, source_stopped });
        self.watch_run(IMPORT_TENANT, &run_id).await
    }
}
