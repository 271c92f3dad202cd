//! A worker's side of the `Work` stream, across reconnections.

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
use runlog_proto::limits::{KEEP_ALIVE, MAX_SILENCE};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_stream::wrappers::ReceiverStream;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::Status;

use super::{Tool, execute::Executor, leases::Leases};
use crate::{
    Client, Code, Engine, Error, Result,
    retry::RetryState,
    streams::{idle_timeout_status, with_idle_timeout},
    v1,
};

/// How long the last results may take to reach a server after the grace period.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

enum StreamEnd {
    Closed,
    /// Only a hello can declare tools, so a new stream is needed.
    ToolsChanged,
}

pub(super) struct Session {
    client: Client,
    hello: v1::Hello,
    leases: Leases,
    executor: Arc<Executor>,
    new_tools: watch::Receiver<Vec<Tool>>,
    /// Taken at the first response.
    ready_sender: Option<oneshot::Sender<()>>,
    retry: RetryState,
    drain_token: CancellationToken,
    grace_expiry_token: CancellationToken,
}

impl Session {
    pub fn new(
        client: Client,
        hello: v1::Hello,
        executor: Arc<Executor>,
        ready_sender: oneshot::Sender<()>,
        new_tools: watch::Receiver<Vec<Tool>>,
    ) -> Self {
        Self {
            client,
            hello,
            leases: Leases::new(executor.clone()),
            executor,
            new_tools,
            ready_sender: Some(ready_sender),
            retry: RetryState::default(),
            drain_token: CancellationToken::new(),
            grace_expiry_token: CancellationToken::new(),
        }
    }

    /// Serves until the worker has drained. `drain` provides the grace period, which is zero if the
    /// channel is closed.
    pub async fn run(mut self, mut drain: watch::Receiver<Option<Duration>>) -> Result<()> {
        let (drain_token, grace_expiry) =
            (self.drain_token.clone(), self.grace_expiry_token.clone());
        let shutdown_timer = tokio::spawn(async move {
            let grace_period =
                drain.wait_for(Option::is_some).await.ok().and_then(|grace_period| *grace_period);
            drain_token.cancel();
            let mut grace_timer = pin!(sleep(grace_period.unwrap_or_default()));
            loop {
                tokio::select! {
                    biased;
                    () = &mut grace_timer => break,
                    Ok(()) = drain.changed() => {
                        let later_timer = sleep(drain.borrow().unwrap_or_default());
                        if later_timer.deadline() < grace_timer.deadline() {
                            grace_timer.set(later_timer);
                        }
                    }
                }
            }
            grace_expiry.cancel();
            sleep(FINAL_FLUSH_TIMEOUT).await;
        });
        tokio::select! {
            outcome = self.run_reconnect_loop() => outcome,
            _ = AbortOnDropHandle::new(shutdown_timer) => Ok(()),
        }
    }

    async fn run_reconnect_loop(&mut self) -> Result<()> {
        loop {
            let (generation, engine) = self.client.get_connection();
            let mut error = Error::from(match self.run_stream(engine).await {
                Ok(StreamEnd::ToolsChanged) => continue,
                Ok(StreamEnd::Closed) => Status::unavailable("the server ended the stream"),
                Err(status) => status,
            });
            if self.drain_token.is_cancelled() && self.leases.is_empty() {
                return Ok(());
            }
            let fatal_codes =
                [Code::InvalidArgument, Code::Unauthenticated, Code::PermissionDenied];
            if self.ready_sender.is_none() && fatal_codes.contains(&error.code()) {
                tracing::error!(%error, "the worker stops: the server rejected it");
            } else if self.ready_sender.is_none() {
                if !self.retry.has_failed() || !error.is_transient() {
                    tracing::warn!(%error, "the worker lost its stream, and will connect again");
                }
                if !error.is_transient() {
                    error = Error::new(Code::Unavailable, error);
                }
            }
            self.retry.wait_for_retry(&self.client, generation, error).await?;
        }
    }

    /// Runs one stream, from its hello to its end.
    async fn run_stream(&mut self, mut engine: Engine) -> Result<StreamEnd, Status> {
        // The channel's capacity is 1, so further messages are batched until the previous one is
        // sent.
        let (requests, outbound) = mpsc::channel(1);
        let hello =
            Some(v1::Hello { leases: self.leases.reset_for_new_stream(), ..self.hello.clone() });
        let mut drain = self.drain_token.is_cancelled();
        requests.try_send(v1::WorkRequest { hello, drain, ..Default::default() }).ok();
        let outbound = ReceiverStream::new(outbound);
        let mut responses = match self.client.route.get_work_channel() {
            Some(open_stream) => with_idle_timeout(open_stream(outbound.boxed())).await?,
            None => with_idle_timeout(engine.work(outbound)).await?.into_inner().boxed(),
        };

        let (mut last_received_at, mut last_sent_at) = (Instant::now(), Instant::now());
        let (mut must_send, mut has_abandoned) = (false, false);
        let mut drain_signal = pin!(self.drain_token.clone().cancelled_owned());
        let mut grace_expiry = pin!(self.grace_expiry_token.clone().cancelled_owned());
        let mut timer = pin!(sleep_until(last_sent_at + KEEP_ALIVE));
        loop {
            if let Some(deadline) =
                self.leases.next_deadline().filter(|deadline| *deadline < timer.deadline())
            {
                timer.as_mut().reset(deadline);
            }
            let should_send =
                (must_send || self.leases.has_pending_messages()) && !requests.is_closed();
            tokio::select! {
                biased;
                response = responses.try_next() => {
                    let Some(response) = response? else { return Ok(StreamEnd::Closed) };
                    last_received_at = Instant::now();
                    self.handle_response(response, last_received_at);
                }
                () = &mut timer => {
                    let now = Instant::now();
                    if now >= last_received_at + MAX_SILENCE {
                        return Err(idle_timeout_status());
                    }
                    self.leases.handle_deadlines(now);
                    if now >= last_sent_at + KEEP_ALIVE {
                        (must_send, last_sent_at) = (true, now);
                    }
                    timer.as_mut().reset((last_sent_at + KEEP_ALIVE).min(last_received_at + MAX_SILENCE));
                }
                () = self.executor.reports.wait_for_reports() => self.leases.process_reports(),
                Ok(permit) = requests.reserve(), if should_send => {
                    permit.send(v1::WorkRequest { drain, ..self.leases.build_next_request() });
                    (must_send, last_sent_at) = (false, Instant::now());
                }
                Ok(()) = self.new_tools.changed(), if !drain => {
                    self.replace_tools();
                    return Ok(StreamEnd::ToolsChanged);
                }
                () = &mut drain_signal, if !drain => (drain, must_send) = (true, true),
                () = &mut grace_expiry, if !has_abandoned => {
                    has_abandoned = true;
                    self.leases.process_reports();
                    self.leases.abandon_all();
                }
            }
        }
    }

    /// The handlers of removed tools are kept, for tasks that were granted and have not arrived.
    fn replace_tools(&mut self) {
        let tools = self.new_tools.borrow_and_update();
        self.hello.tools = tools.iter().map(|tool| tool.declaration.clone()).collect();
        let handlers =
            tools.iter().map(|tool| (tool.declaration.name.clone(), tool.handler.clone()));
        self.executor.handlers.tools.write().extend(handlers);
    }

    fn handle_response(&mut self, response: v1::WorkResponse, now: Instant) {
        self.retry = RetryState::default();
        if let Some(ready_sender) = self.ready_sender.take() {
            self.client.retry_timeout = Duration::MAX;
            ready_sender.send(()).ok();
        }
        self.leases.handle_response(response, now);
    }
}
