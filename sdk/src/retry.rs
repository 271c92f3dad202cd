//! The retry policy for all calls.

use std::time::Duration;

use futures::future::BoxFuture;
use http::uri::PathAndQuery;
use prost::Message;
use runlog_proto::UnaryRequest;
use tokio::time::{Instant, sleep};
use tonic::{Request, Response, Status};

use crate::{
    Client, Code, Engine, Error, Result, codec::PassThroughCodec, transport::EndpointGeneration,
};

const INITIAL_BACKOFF: Duration = Duration::from_millis(20);
/// Short, so that a worker reconnects well within one lease period after its server recovers.
const MAX_BACKOFF: Duration = Duration::from_secs(1);
const MAX_SERVER_RETRY_DELAY: Duration = Duration::from_secs(60);

/// The state of a series of consecutive failures.
#[derive(Default)]
pub(crate) struct RetryState {
    first_failure_at: Option<Instant>,
    failure_count: u32,
}

impl RetryState {
    /// Waits until the next attempt is due. Returns `error` if it is not transient or the retry
    /// timeout would be exceeded.
    pub async fn wait_for_retry(
        &mut self,
        client: &Client,
        generation: EndpointGeneration,
        error: Error,
    ) -> Result<()> {
        if !error.is_transient() {
            return Err(error);
        }
        if error.code() == Code::Unavailable {
            client.route.fail_over(generation);
        }
        let delay = self.compute_next_delay(&error);
        let elapsed = self.first_failure_at.get_or_insert_with(Instant::now).elapsed();
        if elapsed.saturating_add(delay.max(error.get_retry_delay().unwrap_or_default()))
            > client.retry_timeout
        {
            return Err(error);
        }
        tracing::debug!(%error, ?delay, "retrying");
        sleep(delay).await;
        Ok(())
    }

    pub fn has_failed(&self) -> bool {
        self.failure_count > 0
    }

    fn compute_next_delay(&mut self, error: &Error) -> Duration {
        let backoff = INITIAL_BACKOFF.saturating_mul(2u32.saturating_pow(self.failure_count));
        self.failure_count = self.failure_count.saturating_add(1);
        let server_delay = error.get_retry_delay().unwrap_or_default().min(MAX_SERVER_RETRY_DELAY);
        server_delay + backoff.min(MAX_BACKOFF).mul_f64(rand::random_range(0.5..1.0))
    }
}

impl Client {
    /// Makes any call of the generated client under the retry policy.
    ///
    /// ```no_run
    /// # use runlog_sdk::{Client, v1};
    /// # async fn example(client: Client) -> runlog_sdk::Result<()> {
    /// let request = v1::RenewLeaseRequest { lease: "...".into() };
    /// let answer = client.call(request, |mut e, r| async move { e.renew_lease(r).await }).await?;
    /// # Ok(()) }
    /// ```
    pub async fn call<R: Clone, T, F>(&self, request: R, rpc: impl Fn(Engine, R) -> F) -> Result<T>
    where
        F: Future<Output = Result<Response<T>, Status>>,
    {
        let mut retry = RetryState::default();
        loop {
            let (generation, engine) = self.get_connection();
            let error = match rpc(engine, request.clone()).await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => status.into(),
            };
            retry.wait_for_retry(self, generation, error).await?;
        }
    }

    /// As [`Client::call`], but every RPC shares one copy of the gRPC client's code.
    pub(crate) async fn call_unary<R: UnaryRequest>(&self, request: R) -> Result<R::Response> {
        let path = PathAndQuery::from_static(R::PATH);
        let response = self.call_path(path, request.encode_to_vec()).await?;
        R::Response::decode(response.as_slice()).map_err(Error::malformed_response)
    }

    pub(crate) fn call_path(
        &self,
        path: PathAndQuery,
        request: Vec<u8>,
    ) -> BoxFuture<'_, Result<Vec<u8>>> {
        Box::pin(async move {
            let path = &path;
            let send_request = |_: Engine, request: Vec<u8>| async move {
                self.open_grpc().unary(Request::new(request), path.clone(), PassThroughCodec).await
            };
            self.call(request, send_request).await
        })
    }
}
