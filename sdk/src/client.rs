//! The client: server addresses, caller identity and the retry timeout.

use std::{fmt, sync::Arc, time::Duration};

use tonic::{
    body::Body,
    client::Grpc,
    codegen::{Body as HttpBody, Bytes},
};
use tower::{BoxError, Service};

use crate::{
    Connection, Engine, Error, Result,
    transport::{EndpointGeneration, Identity, Transport, WorkChannel, create_channel},
    v1,
};

const DEFAULT_RETRY_TIMEOUT: Duration = Duration::from_secs(60);

/// A client of a runlog server or cluster. Clones share their connection.
///
/// A call that fails with `UNAVAILABLE` or `RESOURCE_EXHAUSTED` is retried until the client's
/// [retry timeout](Self::with_patience) expires. Retries are idempotent, because the client
/// generates the ids.
#[derive(Clone)]
pub struct Client {
    pub(crate) route: Arc<Transport>,
    pub(crate) retry_timeout: Duration,
    identity: Identity,
}

impl Client {
    /// A client of the server at `url`. It connects at its first call.
    pub fn connect(url: impl AsRef<str>) -> Result<Self> {
        Self::connect_any([url])
    }

    /// A client of a cluster. It uses one server until that server fails or stops responding.
    pub fn connect_any(urls: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        Ok(Self::new(Transport::from_urls(urls, None)?))
    }

    /// As [`connect_any`](Self::connect_any), but trusts only the CA certificate `pem` instead of
    /// the system's root certificates.
    pub fn connect_trusting(urls: impl IntoIterator<Item: AsRef<str>>, pem: &[u8]) -> Result<Self> {
        Ok(Self::new(Transport::from_urls(urls, Some(pem))?))
    }

    /// A client that sends its requests to `service`: a server in this process, or a channel of
    /// your own. A [`Worker`](crate::Worker) calls it from its own thread, but cannot give it a
    /// connection of its own, so do not drive `service` on a runtime that tools may block.
    pub fn from_service<S, B>(service: S) -> Self
    where
        S: Service<http::Request<Body>, Response = http::Response<B>>,
        S: Clone + Send + Sync + 'static,
        S::Future: Send,
        S::Error: Into<BoxError>,
        B: HttpBody<Data = Bytes> + Send + 'static,
        B::Error: Into<BoxError>,
    {
        Self::new(Transport::Service(create_channel(service), None))
    }

    /// Makes the workers of this client use `work_channel` instead of the RPC `Work`.
    #[doc(hidden)]
    pub fn with_work_channel(self, work_channel: WorkChannel) -> Self {
        let (_, channel) = self.route.get_channel();
        Self { route: Transport::Service(channel, Some(work_channel)).into(), ..self }
    }

    fn new(route: Transport) -> Self {
        Self {
            route: route.into(),
            retry_timeout: DEFAULT_RETRY_TIMEOUT,
            identity: Identity::default(),
        }
    }

    /// Returns a clone that acts in `tenant`.
    pub fn for_tenant(&self, tenant: impl AsRef<str>) -> Self {
        let mut client = self.clone();
        client.identity.tenant = Some(tenant.as_ref().into());
        client
    }

    /// Returns a clone that acts as `user` and can access only that user's runs. Its token needs
    /// the scope `delegate`.
    pub fn for_user(&self, user: impl AsRef<str>) -> Self {
        let mut client = self.clone();
        client.identity.user = Some(user.as_ref().into());
        client
    }

    /// Returns a clone that sends the bearer token `token`.
    pub fn with_token(&self, token: impl AsRef<str>) -> Self {
        let mut client = self.clone();
        client.identity.token = Some(token.as_ref().into());
        client
    }

    /// Returns a clone with a W3C trace context. The runs and turns that it starts join that trace.
    pub fn with_trace(
        &self,
        traceparent: impl Into<String>,
        tracestate: impl Into<String>,
    ) -> Self {
        let mut client = self.clone();
        client.identity.trace = Some([traceparent.into(), tracestate.into()].into());
        client
    }

    pub(crate) fn trace_context(&self) -> Option<&[String; 2]> {
        self.identity.trace.as_deref()
    }

    /// Returns a clone that stops retrying once a call has failed for `retry_timeout`. The default
    /// is a minute.
    pub fn with_patience(&self, retry_timeout: Duration) -> Self {
        Self { retry_timeout, ..self.clone() }
    }

    /// Returns the generated client for the current server, with this tenant and token. It does not
    /// retry.
    pub fn engine(&self) -> Engine {
        self.get_connection().1
    }

    pub(crate) fn get_connection(&self) -> (EndpointGeneration, Engine) {
        let (generation, service) = self.get_service();
        (generation, Engine::new(service))
    }

    fn get_service(&self) -> (EndpointGeneration, Connection) {
        let (generation, channel) = self.route.get_channel();
        (generation, Connection { channel, identity: self.identity.clone() })
    }

    pub(crate) fn open_grpc(&self) -> Grpc<Connection> {
        Grpc::new(self.get_service().1)
    }

    pub(crate) fn with_separate_connection(&self) -> Self {
        let mut client = self.clone();
        client.route = self.route.clone_without_connection().into();
        client
    }

    /// Stores the agent file text `definition` under the name that it declares.
    pub async fn put_agent(&self, definition: impl Into<String>) -> Result<v1::Agent> {
        let request = v1::PutAgentRequest { definition: definition.into() };
        require_field(self.call_unary(request).await?.agent)
    }

    /// A stored agent, with its definition as JSON.
    pub async fn agent(&self, name: impl Into<String>) -> Result<v1::Agent> {
        require_field(self.call_unary(v1::GetAgentRequest { name: name.into() }).await?.agent)
    }

    /// Deletes a consumer group and its backlog.
    pub async fn delete_group(&self, name: impl Into<String>) -> Result<()> {
        self.call_unary(v1::DeleteGroupRequest { name: name.into() }).await.map(drop)
    }

    /// Redelivers the parked events of `group`, or only those of `run`. Returns their count.
    pub async fn retry_parked(&self, group: impl Into<String>, run: Option<&str>) -> Result<u64> {
        let run_id = run.unwrap_or_default().into();
        let request = v1::RetryParkedRequest { group: group.into(), run_id };
        Ok(self.call_unary(request).await?.retried)
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("tenant", &self.identity.tenant).finish_non_exhaustive()
    }
}

/// A method of the generated client, in the form that [`Client::call`] takes.
macro_rules! rpc {
    ($method:ident) => {
        |mut engine: $crate::Engine, request| async move { engine.$method(request).await }
    };
}
pub(crate) use rpc;

/// Returns a required response field, or an error if it is absent.
pub(crate) fn require_field<T>(field: Option<T>) -> Result<T> {
    field.ok_or_else(|| Error::malformed_response(format!("no {}", std::any::type_name::<T>())))
}

/// Returns 96 random bits in hex, for an id that makes a call idempotent.
pub(crate) fn generate_random_id() -> String {
    format!("{:024x}", rand::random::<u128>() >> 32)
}

/// Generates `id` if the caller has left it empty.
pub(crate) fn ensure_id(id: &mut String) {
    if id.is_empty() {
        *id = generate_random_id();
    }
}
