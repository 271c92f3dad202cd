//! Workers that implement exactly the protocol in the comment on `Work` in engine.proto.

use std::{cell::RefCell, collections::BTreeMap, ops::Range, rc::Rc, sync::Arc};

use anyhow::{Result, bail};
use futures::{StreamExt, stream::BoxStream};
use runlog_common::error::Error;
use runlog_proto::{
    limits::{KEEP_ALIVE, MAX_SILENCE},
    v1::{self, task_result::Outcome},
};
use tokio::{
    sync::mpsc,
    task::{AbortHandle, spawn_local},
};

use super::{
    Simulation,
    environment::{Millis, ProcessState},
    network::Pipe,
    observer::{create_caller, get_run_key},
    scenario::PROVIDER,
    tasks::Progress,
};

/// A quarter of the shortest lease of any scenario.
const RENEWAL_INTERVAL_MS: Millis = 500;

/// A worker, which is restarted as a new process after each stop.
#[derive(Default)]
pub struct Worker {
    pub name: String,
    pub tenant: &'static str,
    pub process: RefCell<Arc<ProcessState>>,
}

struct WorkerProcess {
    sim: Rc<Simulation>,
    tenant: &'static str,
    process_state: Arc<ProcessState>,
    hello: v1::Hello,
    leases: BTreeMap<String, LeaseState>,
    progress_sender: mpsc::UnboundedSender<(String, Progress)>,
    progress_receiver: mpsc::UnboundedReceiver<(String, Progress)>,
}

struct LeaseState {
    /// The index in the history's `attempts`.
    attempt_index: usize,
    task: AbortHandle,
    result: Option<Outcome>,
}

/// A server's response, and the interval for which that server had been healthy on this stream.
type ReceivedResponse = (Result<v1::WorkResponse, Error>, Range<Millis>);

impl Simulation {
    pub(super) async fn supervise_worker(self: &Rc<Self>, worker: &Worker) -> Result<()> {
        let scenario = &self.scenario;
        for generation in 0.. {
            let hello = v1::Hello {
                worker_id: format!("{}.{generation}", worker.name),
                capacity: *self.environment.choose_random(&[2, 5, 50]),
                tools: scenario.tools.iter().map(|tool| tool.declaration.clone()).collect(),
                providers: vec![v1::ProviderDeclaration { name: PROVIDER.into(), capacity: 0 }],
                validators: Vec::from_iter(scenario.validators.iter().map(|(name, _)| {
                    let (name, max_attempts) =
                        (name.to_string(), super::scenario::UNLIMITED_ATTEMPTS);
                    v1::ValidatorDeclaration {
                        name,
                        lease_ttl_ms: 2_000,
                        max_attempts,
                        ..Default::default()
                    }
                })),
                groups: scenario.groups.iter().map(|group| group.declaration.clone()).collect(),
                memory: (!scenario.config.memory.is_built_in()).then(|| v1::MemoryDeclaration {
                    delivery: v1::Delivery::AtLeastOnce.into(),
                    lease_ttl_ms: 2_000,
                    ..Default::default()
                }),
                guards: Vec::from_iter(
                    scenario.config.guards.iter().filter(|guard| guard.worker).map(|guard| {
                        v1::GuardDeclaration { name: guard.name.clone(), capacity: 0 }
                    }),
                ),
                ..Default::default()
            };
            let (process_state, (progress_sender, progress_receiver)) =
                (worker.process.borrow().clone(), mpsc::unbounded_channel());
            let (sim, tenant, leases) = (self.clone(), worker.tenant, BTreeMap::new());
            let process = WorkerProcess {
                sim,
                tenant,
                process_state: process_state.clone(),
                hello,
                leases,
                progress_sender,
                progress_receiver,
            };
            process_state.run_operation(&self.environment, process.serve()).await.transpose()?;
            process_state.kill_token.cancel();
            self.environment.log_trace(format_args!("{}.{generation} stops", worker.name));
            self.environment.sleep_random(1..3_000).await;
            worker.process.take();
        }
        Ok(())
    }

    /// Opens a `Work` stream to a random server. The server's end runs until the server closes it.
    fn open_work_stream(
        self: &Rc<Self>,
        tenant: &'static str,
    ) -> Option<(Pipe<v1::WorkRequest>, BoxStream<'static, ReceivedResponse>)> {
        let (sim, (engine, process_state)) = (self.clone(), self.pick_server()?);
        let ((request_pipe, requests), (response_pipe, response_stream)) =
            (Pipe::new(&sim.environment), Pipe::new(&sim.environment));
        spawn_local(async move {
            let server_task = async {
                let mut responses =
                    match engine.work(&create_caller(tenant), requests.map(Ok)).await {
                        Ok(responses) => responses,
                        Err(error) => return response_pipe.send((Err(error), 0..0)),
                    };
                let opened_at = sim.environment.now();
                while let Some(response) = responses.next().await {
                    let resumed_at =
                        process_state.frozen_until.load(std::sync::atomic::Ordering::Relaxed);
                    let healthy_since = opened_at
                        .max(resumed_at)
                        .max(sim.database.get_unreachable_until(&process_state));
                    response_pipe.send((response, healthy_since..sim.environment.now()));
                }
            };
            process_state.run_operation(&sim.environment, server_task).await
        });
        Some((request_pipe, response_stream))
    }
}

impl WorkerProcess {
    /// Serves until it has drained.
    async fn serve(mut self) -> Result<()> {
        loop {
            if let Some((request_pipe, response_stream)) = self.sim.open_work_stream(self.tenant)
                && self.run_stream(&request_pipe, response_stream).await?
            {
                return Ok(());
            }
            self.sim.environment.log_trace(format_args!("{} has no stream", self.hello.worker_id));
            self.sim.environment.sleep_random(1..400).await;
        }
    }

    /// Runs one stream, from its hello to its end. Returns true if the worker has drained.
    async fn run_stream(
        &mut self,
        request_pipe: &Pipe<v1::WorkRequest>,
        mut response_stream: BoxStream<'static, ReceivedResponse>,
    ) -> Result<bool> {
        let (environment, process_state) =
            (self.sim.environment.clone(), self.process_state.clone());
        let results = self.leases.iter().filter_map(|(lease, lease_state)| {
            Some(v1::TaskResult {
                lease: lease.clone(),
                outcome: Some(lease_state.result.clone()?),
            })
        });
        let hello =
            v1::Hello { leases: self.leases.keys().cloned().collect(), ..self.hello.clone() };
        let mut request = v1::WorkRequest {
            hello: Some(hello),
            deltas: self.list_streamed_deltas(),
            results: results.collect(),
            ..Default::default()
        };
        let (mut last_received_at, mut renewed_at, mut drain) = (environment.now(), None, false);
        loop {
            let send_interval_ms = if self.leases.is_empty() {
                KEEP_ALIVE.as_millis() as u64
            } else {
                RENEWAL_INTERVAL_MS
            };
            let is_due = renewed_at.is_none_or(|time| time + send_interval_ms <= environment.now());
            if is_due {
                (request.renew, renewed_at) =
                    (self.leases.keys().cloned().collect(), Some(environment.now()));
            }
            if is_due || request != v1::WorkRequest::default() {
                request_pipe.send(std::mem::take(&mut request));
            }
            tokio::select! {
                biased;
                next_response = response_stream.next() => match next_response {
                    Some((Ok(response), healthy_interval)) => {
                        last_received_at = environment.now();
                        self.handle_response(response, healthy_interval, &mut request)?;
                    }
                    Some((Err(Error::Unavailable(_) | Error::Overloaded), _)) => return Ok(false),
                    Some((Err(error), _)) => bail!("a worker's stream ended with: {error}"),
                    None => return Ok(drain && self.leases.is_empty()),
                },
                Some((lease, progress)) = self.progress_receiver.recv() => {
                    self.handle_progress(lease, progress, &mut request);
                }
                () = process_state.drain_token.cancelled(), if !drain => (drain, request.drain) = (true, true),
                () = environment.sleep_until(renewed_at.unwrap_or(0) + send_interval_ms) => {
                    if environment.now() >= last_received_at + MAX_SILENCE.as_millis() as u64 {
                        return Ok(false);
                    }
                }
            }
        }
    }

    /// Lists every delta of the held leases, for a new stream.
    fn list_streamed_deltas(&self) -> Vec<v1::Delta> {
        let attempts = &self.sim.history.borrow().attempts;
        let deltas = self.leases.iter().flat_map(|(lease, lease_state)| {
            (1..).zip(attempts[lease_state.attempt_index].deltas.clone()).map(|(number, text)| {
                v1::Delta { lease: lease.clone(), number, text, ..Default::default() }
            })
        });
        deltas.collect()
    }

    fn handle_response(
        &mut self,
        response: v1::WorkResponse,
        healthy_interval: Range<Millis>,
        request: &mut v1::WorkRequest,
    ) -> Result<()> {
        let name = self.hello.worker_id.clone();
        self.sim
            .history
            .borrow_mut()
            .connected_intervals
            .entry(name.clone())
            .or_default()
            .push(healthy_interval);
        for task in response.tasks {
            if !self.leases.contains_key(&task.lease) {
                self.accept_task(task)?;
            }
        }
        for lease in response.revoked {
            self.leases.get(&lease).inspect(|lease_state| lease_state.task.abort());
            let outcome = Outcome::Abandoned("the lease was revoked".into());
            self.handle_progress(lease, Progress::Completed { outcome, payload_id: None }, request);
        }
        for receipt in response.receipts {
            if let Some(lease_state) = self.leases.remove(&receipt.lease) {
                let (attempt_index, status) = (lease_state.attempt_index, receipt.status());
                self.sim
                    .environment
                    .log_trace(format_args!("{name} has {status:?} for task {attempt_index}"));
                self.sim.history.borrow_mut().attempts[attempt_index].receipt = Some(status);
            }
        }
        Ok(())
    }

    fn accept_task(&mut self, task: v1::Task) -> Result<()> {
        let (lease, progress_sender) = (task.lease.clone(), self.progress_sender.clone());
        // A task that was granted before an erasure may arrive after it.
        let run = task.event.as_ref().map(get_run_key).unwrap_or_default();
        let begin_task = || self.sim.begin_task(&self.hello.worker_id, task.clone());
        let (attempt_index, plan) = self.sim.observer.read_before_erasure(&run, begin_task)?;
        let (sim, process_state, tenant, task_lease) =
            (self.sim.clone(), self.process_state.clone(), self.tenant, lease.clone());
        let task = spawn_local(async move {
            let report_progress =
                |progress| drop(progress_sender.send((task_lease.clone(), progress)));
            process_state
                .run_operation(&sim.environment, sim.execute_plan(tenant, plan, report_progress))
                .await
        });
        self.leases
            .insert(lease, LeaseState { attempt_index, task: task.abort_handle(), result: None });
        Ok(())
    }

    fn handle_progress(
        &mut self,
        lease: String,
        progress: Progress,
        request: &mut v1::WorkRequest,
    ) {
        let Some(lease_state) =
            self.leases.get_mut(&lease).filter(|lease_state| lease_state.result.is_none())
        else {
            return;
        };
        match progress {
            Progress::Delta(text) => {
                let attempts = &mut self.sim.history.borrow_mut().attempts;
                let deltas = &mut attempts[lease_state.attempt_index].deltas;
                deltas.push(text.clone());
                let number = deltas.len() as u32;
                request.deltas.push(v1::Delta { lease, number, text, ..Default::default() });
            }
            Progress::Completed { outcome, payload_id } => {
                lease_state.result =
                    Some(payload_id.map_or_else(|| outcome.clone(), Outcome::PayloadId));
                self.sim.history.borrow_mut().attempts[lease_state.attempt_index].outcome =
                    Some(outcome);
                request.results.push(v1::TaskResult { lease, outcome: lease_state.result.clone() });
            }
        }
    }
}
