//! The transport to a server: a list of endpoints with failover, or a service that the caller
//! provides.

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{
    future::{self, BoxFuture},
    stream::BoxStream,
};
use http::{HeaderValue, Request, Response, header::AUTHORIZATION};
use parking_lot::Mutex;
use runlog_proto::{
    TENANT_KEY, TRACEPARENT_KEY, TRACESTATE_KEY, USER_KEY,
    limits::MAX_SILENCE,
    v1::{WorkRequest, WorkResponse, engine_client::EngineClient},
};
use tonic::{
    Status,
    body::Body,
    codegen::{Body as HttpBody, Bytes},
    transport::{Certificate, ClientTlsConfig, Endpoint},
};
use tower::{BoxError, Service, ServiceExt};

use crate::{Error, Result, error::iter_error_chain};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// Holds a message of the largest size, so that none waits for a window update.
const STREAM_WINDOW_BYTES: u32 = 4 << 20;
/// Large enough that several unread streams do not block the others.
const CONNECTION_WINDOW_BYTES: u32 = 64 << 20;

/// The generated client.
pub type Engine = EngineClient<Connection>;

type ResponseFuture = BoxFuture<'static, Result<Response<Body>, Status>>;
pub(crate) type Channel = Arc<dyn Fn(Request<Body>) -> ResponseFuture + Send + Sync>;

/// Opens a `Work` stream to a server in this process, whose messages are not encoded.
#[doc(hidden)]
pub type WorkChannel = Arc<
    dyn Fn(BoxStream<'static, WorkRequest>) -> BoxFuture<'static, Result<WorkResponses, Status>>
        + Send
        + Sync,
>;
type WorkResponses = BoxStream<'static, Result<WorkResponse, Status>>;

pub(crate) fn create_channel<S, B>(service: S) -> Channel
where
    S: Service<Request<Body>, Response = Response<B>> + Clone + Send + Sync + 'static,
    S::Future: Send,
    S::Error: Into<BoxError>,
    B: HttpBody<Data = Bytes> + Send + 'static,
    B::Error: Into<BoxError>,
{
    Arc::new(move |request| {
        let response_future = service.clone().oneshot(request);
        Box::pin(async move {
            let response =
                response_future.await.map_err(|error| Status::from_error(error.into()))?;
            Ok(response.map(Body::new))
        })
    })
}

pub(crate) enum Transport {
    Service(Channel, Option<WorkChannel>),
    Endpoints { endpoints: Vec<Endpoint>, current: Mutex<(EndpointGeneration, Option<Channel>)> },
}

/// Counts endpoint changes, so that concurrent failures cause only one failover.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct EndpointGeneration(usize);

impl Transport {
    pub fn from_urls(
        urls: impl IntoIterator<Item: AsRef<str>>,
        ca_certificate: Option<&[u8]>,
    ) -> Result<Self> {
        let endpoints =
            urls.into_iter().map(|url| build_endpoint(url.as_ref().trim(), ca_certificate));
        let endpoints = endpoints.collect::<Result<Vec<_>>>()?;
        if endpoints.is_empty() {
            return Err(Error::invalid_argument("no server was given"));
        }
        Ok(Self::Endpoints { endpoints, current: Mutex::default() })
    }

    /// Returns a transport to the same servers with new connections, which belong to the runtime
    /// that first uses them.
    pub fn clone_without_connection(&self) -> Self {
        match self {
            Self::Service(channel, work_channel) => {
                Self::Service(channel.clone(), work_channel.clone())
            }
            Self::Endpoints { endpoints, current } => Self::Endpoints {
                endpoints: endpoints.clone(),
                current: Mutex::new((current.lock().0, None)),
            },
        }
    }

    pub fn get_channel(&self) -> (EndpointGeneration, Channel) {
        match self {
            Self::Service(channel, _) => (EndpointGeneration::default(), channel.clone()),
            Self::Endpoints { endpoints, current } => {
                let (generation, channel) = &mut *current.lock();
                let connect =
                    || create_channel(endpoints[generation.0 % endpoints.len()].connect_lazy());
                (*generation, channel.get_or_insert_with(connect).clone())
            }
        }
    }

    pub fn get_work_channel(&self) -> Option<&WorkChannel> {
        match self {
            Self::Service(_, work_channel) => work_channel.as_ref(),
            Self::Endpoints { .. } => None,
        }
    }

    /// Switches to the next endpoint, unless another call has done so since `failed_generation`.
    pub fn fail_over(&self, failed_generation: EndpointGeneration) {
        if let Self::Endpoints { current, .. } = self {
            let mut current = current.lock();
            if current.0 == failed_generation {
                *current = (EndpointGeneration(failed_generation.0 + 1), None);
            }
        }
    }
}

fn build_endpoint(url: &str, ca_certificate: Option<&[u8]>) -> Result<Endpoint> {
    let scheme = if ca_certificate.is_some() { "https" } else { "http" };
    let full_url = if url.contains("://") { url.to_owned() } else { format!("{scheme}://{url}") };
    let endpoint = Endpoint::from_shared(full_url).ok().filter(|endpoint| {
        let uri = endpoint.uri();
        matches!(uri.scheme_str(), Some("http" | "https"))
            && uri.host().is_some_and(|host| !host.is_empty())
    });
    let invalid_url_error =
        || Error::invalid_argument(format!("{url:?} is not an address like http://127.0.0.1:7470"));
    let mut endpoint = endpoint.ok_or_else(invalid_url_error)?;
    if endpoint.uri().scheme_str() == Some("https") {
        let tls = match ca_certificate {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_native_roots(),
        };
        endpoint = endpoint.tls_config(tls).map_err(|error| {
            let cause = iter_error_chain(&error).last().unwrap_or(&error);
            Error::invalid_argument(format!("cannot set up TLS for {url}: {cause}"))
        })?;
    }
    Ok(endpoint
        .tcp_nodelay(true)
        .connect_timeout(CONNECT_TIMEOUT)
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        // A frozen server still accepts connections. Ping timeouts fail the unary calls that wait
        // on it.
        .http2_keep_alive_interval(MAX_SILENCE / 2)
        .keep_alive_timeout(MAX_SILENCE / 2))
}

/// The caller's identity and trace context.
#[derive(Clone, Default)]
pub(crate) struct Identity {
    pub tenant: Option<Arc<str>>,
    pub user: Option<Arc<str>>,
    pub token: Option<Arc<str>>,
    /// `traceparent` and `tracestate`.
    pub trace: Option<Arc<[String; 2]>>,
}

impl Identity {
    fn insert_headers(&self, headers: &mut http::HeaderMap) -> Result<(), Status> {
        let parse_header = |field, text: &str| {
            let message = format_args!("the {field} has characters that a header cannot carry");
            HeaderValue::from_bytes(text.as_bytes())
                .map_err(|_| Status::invalid_argument(message.to_string()))
        };
        if let Some(tenant) = &self.tenant {
            headers.insert(TENANT_KEY, parse_header("tenant", tenant)?);
        }
        if let Some(user) = &self.user {
            headers.insert(USER_KEY, parse_header("user", user)?);
        }
        for (key, text) in [TRACEPARENT_KEY, TRACESTATE_KEY]
            .into_iter()
            .zip(self.trace.iter().flat_map(|trace| trace.iter()))
        {
            // An invalid trace context is ignored.
            if let Some(value) = HeaderValue::from_str(text).ok().filter(|_| !text.is_empty()) {
                headers.insert(key, value);
            }
        }
        if let Some(token) = &self.token {
            let mut value = parse_header("token", &format!("Bearer {token}"))?;
            value.set_sensitive(true);
            headers.insert(AUTHORIZATION, value);
        }
        Ok(())
    }
}

/// The service under an [`Engine`]. It adds the client's tenant and token to each request.
#[derive(Clone)]
pub struct Connection {
    pub(crate) channel: Channel,
    pub(crate) identity: Identity,
}

impl Service<Request<Body>> for Connection {
    type Response = Response<Body>;
    type Error = Status;
    type Future = ResponseFuture;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: Request<Body>) -> ResponseFuture {
        match self.identity.insert_headers(request.headers_mut()) {
            Ok(()) => (self.channel)(request),
            Err(status) => Box::pin(future::err(status)),
        }
    }
}
