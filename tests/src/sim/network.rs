//! The simulated network, which loses requests, responses and whole connections.

use std::{future::pending, sync::Arc, time::Duration};

use futures::{StreamExt, stream, stream::BoxStream};
use runlog_common::error::{Error, Result};
use runlog_engine::{Engine, ResponseStream};
use runlog_proto::limits::MAX_SILENCE;
use tokio::{sync::mpsc, time::timeout};

use super::{
    Simulation,
    environment::{Environment, Millis, ProcessState},
};

/// How long a client waits for a response before it retries.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(7);

/// One direction of a connection. Messages arrive in order until one is lost, and then all later
/// ones are lost too. The receiver may or may not be notified.
pub struct Pipe<T> {
    environment: Arc<Environment>,
    packets: mpsc::UnboundedSender<(Millis, Packet<T>)>,
}

enum Packet<T> {
    Message(T),
    Reset,
    Blackhole,
}

impl<T: Send + 'static> Pipe<T> {
    pub fn new(environment: &Arc<Environment>) -> (Self, BoxStream<'static, T>) {
        let (packets, packet_receiver) = mpsc::unbounded_channel();
        let messages = stream::unfold(
            (environment.clone(), packet_receiver),
            |(environment, mut packet_receiver)| async {
                let (arrival_time, packet) = packet_receiver.recv().await?;
                environment.sleep_until(arrival_time).await;
                match packet {
                    Packet::Message(message) => Some((message, (environment, packet_receiver))),
                    Packet::Reset => None,
                    Packet::Blackhole => pending().await,
                }
            },
        );
        (Self { environment: environment.clone(), packets }, messages.fuse().boxed())
    }

    pub fn send(&self, message: T) {
        let environment = &self.environment;
        let (delay, packet) = match environment
            .should_inject_fault(environment.faults.network_fault_rate)
            .then(|| environment.random_range(0..4))
        {
            None => (1..4, Packet::Message(message)),
            Some(0) => (1..4, Packet::Blackhole),
            Some(1) => (1..7_000, Packet::Message(message)),
            Some(_) => (1..4, Packet::Reset),
        };
        drop(self.packets.send((environment.now() + environment.random_range(delay), packet)));
    }
}

fn connection_lost_error<T>() -> Result<T> {
    Err(Error::Unavailable("the connection was lost".into()))
}

impl Simulation {
    /// Picks a random server. Returns `None` if that server is not listening.
    pub(super) fn pick_server(&self) -> Option<(Arc<Engine>, Arc<ProcessState>)> {
        let server = self.environment.choose_random(&self.servers);
        Some((server.engine.borrow().clone()?, server.process.borrow().clone()))
    }

    /// Runs `operation` in a server's process, and waits up to `timeout_duration` for its response.
    async fn await_response<T>(
        &self,
        process: &ProcessState,
        timeout_duration: Duration,
        operation: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let response =
            timeout(timeout_duration, process.run_operation(&self.environment, operation))
                .await
                .ok()
                .flatten();
        let is_delivered =
            !self.environment.should_inject_fault(2.0 * self.environment.faults.network_fault_rate);
        response.filter(|_| is_delivered).unwrap_or_else(connection_lost_error)
    }

    /// Retries `attempt`, each time with a random server, until it succeeds or fails permanently.
    async fn retry_request<T>(
        &self,
        attempt: impl AsyncFn(Arc<Engine>, &ProcessState) -> Result<T>,
    ) -> Result<T> {
        loop {
            if let Some((engine, process)) = self.pick_server() {
                match attempt(engine, &process).await {
                    Err(Error::Unavailable(_) | Error::Overloaded) => {}
                    result => return result,
                }
            }
            self.environment.sleep_random(1..400).await;
        }
    }

    pub(super) async fn call_rpc<T>(
        &self,
        rpc: impl AsyncFn(Arc<Engine>) -> Result<T>,
    ) -> Result<T> {
        self.retry_request(async |engine, process| {
            self.await_response(process, REQUEST_TIMEOUT, rpc(engine)).await
        })
        .await
    }

    /// Reads a stream to its end, and reopens it after each disconnection.
    pub(super) async fn read_stream<T>(
        &self,
        open_stream: impl AsyncFn(Arc<Engine>) -> Result<ResponseStream<T>>,
        handle_response: impl Fn(T),
    ) -> Result<()> {
        let read_future = self.retry_request(async |engine, process| {
            let mut responses =
                self.await_response(process, REQUEST_TIMEOUT, open_stream(engine)).await?;
            loop {
                let next_response = async { responses.next().await.transpose() };
                match self.await_response(process, MAX_SILENCE, next_response).await? {
                    Some(response) => handle_response(response),
                    None => return Ok(()),
                }
            }
        });
        read_future.await
    }
}
