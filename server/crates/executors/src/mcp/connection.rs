//! One connection to an MCP server: its transport, its handshake and its notifications.

use std::{path::Path, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use rmcp::{
    ClientHandler, Peer, RoleClient, ServiceError,
    model::{
        ClientConfig, ClientRequest, Implementation, ListToolsRequest, PaginatedRequestParams,
        ProtocolVersion, SubscriptionFilter,
    },
    service::{
        ClientInitializeError, ClientLifecycleMode, ClientServiceExt, NotificationContext,
        RunningService,
    },
    transport::{
        StreamableHttpClientTransport,
        async_rw::AsyncRwTransport,
        auth::AuthClient,
        streamable_http_client::{StreamableHttpClient, StreamableHttpClientTransportConfig},
    },
};
use runlog_config::McpConfig;
use runlog_proto::limits::MAX_PAYLOAD_BYTES;
use serde_json::{Value, json};
use tokio::{sync::Notify, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::{
    errors::get_transport_cause, http_client::HttpClient, oauth::OAuthClient, stdio::Subprocess,
};
use crate::{
    credentials::{AuthScheme, Credentials, create_client_builder},
    process::Program,
};

const MAX_HTTP_REQUESTS: usize = 1024;
const MAX_LIST_PAGES: usize = 1_000;
const RESUBSCRIBE_DELAY: Duration = Duration::from_secs(10);

type Service = RunningService<RoleClient, NotificationHandler>;

/// How to reach a server.
pub enum Endpoint {
    Stdio(Program),
    Http { url: String, credentials: Credentials, oauth: Option<Arc<OAuthClient>> },
}

impl Endpoint {
    /// Reads the secrets that `config` names.
    pub fn new(config: &McpConfig, directory: &Path) -> anyhow::Result<Self> {
        let McpConfig { command, env, pass_env, api_key_env, headers, headers_env, .. } = config;
        let Some(url) = config.url.clone() else {
            let program = command
                .as_ref()
                .and_then(|command| Program::new(command, env, pass_env, directory));
            return program.map(Self::Stdio).context("give either `command` or `url`");
        };
        let credentials = Credentials::from_env(
            api_key_env.as_deref(),
            AuthScheme::Bearer,
            headers,
            headers_env,
        )?;
        let oauth = config.oauth.as_ref().map(|oauth| OAuthClient::new(oauth, &url)).transpose()?;
        Ok(Self::Http { url, credentials, oauth: oauth.map(Arc::new) })
    }

    /// Removes the secrets from `text`, in which the server may have echoed one.
    pub fn redact(&self, text: &str) -> String {
        match self {
            Self::Stdio(_) => text.into(),
            Self::Http { credentials, oauth: None, .. } => credentials.redact(text),
            Self::Http { credentials, oauth: Some(oauth), .. } => {
                oauth.redact(&credentials.redact(text))
            }
        }
    }
}

pub struct NotificationHandler {
    list_changed: Arc<Notify>,
}

impl ClientHandler for NotificationHandler {
    fn get_info(&self) -> ClientConfig {
        let implementation = Implementation::new("runlog", env!("CARGO_PKG_VERSION"));
        ClientConfig::new(Default::default(), implementation)
            .with_protocol_version(ProtocolVersion::LATEST_WITH_INITIALIZE)
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.list_changed.notify_one();
    }
}

pub struct Connection {
    pub service: Service,
    process: Option<Subprocess>,
    oauth: Option<(Arc<OAuthClient>, AuthClient<HttpClient>)>,
    _subscription: AbortOnDropHandle<()>,
}

struct HandshakeError {
    message: String,
    /// The mode to try next, after the automatic one.
    retry_mode: Option<ClientLifecycleMode>,
}

impl From<ClientInitializeError> for HandshakeError {
    /// The automatic mode misdetects two kinds of server: a current one that needs over 10 s to
    /// start, and an older one that exits or returns HTTP 500 when it receives `server/discover`.
    fn from(error: ClientInitializeError) -> Self {
        let mut retry_mode = Some(ClientLifecycleMode::Initialize);
        let message = match error {
            ClientInitializeError::JsonRpcError(error) => {
                let preferred_versions = vec![ProtocolVersion::LATEST];
                retry_mode = Some(ClientLifecycleMode::Discover { preferred_versions });
                error.to_string()
            }
            ClientInitializeError::TransportError { error, .. } => {
                let cause = get_transport_cause(error);
                if cause.downcast_ref().is_some_and(reqwest::Error::is_connect) {
                    retry_mode = None;
                }
                format!("{cause:#}")
            }
            ClientInitializeError::LegacyFallbackFailed { discover, fallback } => {
                let [discover, initialize] =
                    [*discover, *fallback].map(|error| Self::from(error).message);
                format!("server/discover: {discover}; initialize: {initialize}")
            }
            ClientInitializeError::ConnectionClosed(_) => "it closed the connection".into(),
            error => error.to_string(),
        };
        Self { message, retry_mode }
    }
}

impl Connection {
    /// `list_changed` is notified whenever the server announces a change to its tools.
    pub async fn open(endpoint: &Endpoint, list_changed: &Arc<Notify>) -> anyhow::Result<Self> {
        let preferred_versions = vec![ProtocolVersion::LATEST];
        let auto_mode = ClientLifecycleMode::Auto { preferred_versions, legacy_version: None };
        let first_error = match Self::open_in_mode(endpoint, list_changed, auto_mode).await? {
            Ok(connection) => return Ok(connection),
            Err(error) => error,
        };
        let Some(mode) = first_error.retry_mode else {
            bail!("cannot connect: {}", first_error.message)
        };
        let retry = Self::open_in_mode(endpoint, list_changed, mode).await?;
        retry.map_err(|retry| match retry.message == first_error.message {
            true => anyhow!("cannot connect: {}", first_error.message),
            false => {
                anyhow!("cannot connect: {}; on retry: {}", first_error.message, retry.message)
            }
        })
    }

    /// The outer error occurs before the handshake, so another mode would not help.
    async fn open_in_mode(
        endpoint: &Endpoint,
        list_changed: &Arc<Notify>,
        mode: ClientLifecycleMode,
    ) -> anyhow::Result<Result<Self, HandshakeError>> {
        let handler = NotificationHandler { list_changed: list_changed.clone() };
        let (service, process, oauth) = match endpoint {
            Endpoint::Stdio(program) => {
                let (process, stdout, stdin) = Subprocess::start(program)?;
                let transport = AsyncRwTransport::new_client(stdout, stdin)
                    .with_max_line_length(MAX_PAYLOAD_BYTES);
                (handler.serve_with_lifecycle(transport, mode).await, Some(process), None)
            }
            Endpoint::Http { url, credentials, oauth } => {
                let client = create_client_builder(url)
                    .default_headers(credentials.headers.clone())
                    .build()
                    .map(HttpClient)?;
                match oauth {
                    None => (serve_http(handler, client, url, mode).await, None, None),
                    Some(oauth) => {
                        let client = oauth.authorize(client).await?;
                        let service = serve_http(handler, client.clone(), url, mode).await;
                        (service, None, Some((oauth.clone(), client)))
                    }
                }
            }
        };
        let service = match service.map_err(HandshakeError::from) {
            Ok(service) => service,
            Err(mut error) => {
                if let Some(process) = process {
                    process.wait_for_exit().await;
                    error.message = process.stderr.format_message(&error.message);
                }
                return Ok(Err(error));
            }
        };
        let subscription = subscribe_to_changes(service.peer().clone(), list_changed.clone());
        let _subscription = AbortOnDropHandle::new(tokio::spawn(subscription));
        Ok(Ok(Self { service, process, oauth, _subscription }))
    }

    pub fn is_open(&self) -> bool {
        !self.process.as_ref().is_some_and(Subprocess::has_exited)
            && !self.service.is_transport_closed()
    }

    pub async fn renew_token(&self) -> anyhow::Result<()> {
        match &self.oauth {
            Some((oauth, client)) => oauth.renew_token(client).await,
            None => Ok(()),
        }
    }

    /// rmcp's `list_all_tools` fails as a whole on one malformed tool, and answers from a cache.
    pub async fn list_tools(&self) -> Result<Vec<Value>, ServiceError> {
        let (mut definitions, mut cursor) = (Vec::new(), None);
        for _ in 0..MAX_LIST_PAGES {
            let params = PaginatedRequestParams::default().with_cursor(cursor);
            let request = ClientRequest::ListToolsRequest(ListToolsRequest::with_param(params));
            let mut page = json!(self.service.send_request(request).await?);
            let tools = page.get_mut("tools").and_then(Value::as_array_mut);
            definitions.append(tools.ok_or(ServiceError::UnexpectedResponse)?);
            cursor = page["nextCursor"].as_str().map(String::from);
            if cursor.is_none() {
                return Ok(definitions);
            }
        }
        Err(ServiceError::ListPaginationExceeded { max_pages: MAX_LIST_PAGES })
    }

    /// Returns the number of bytes written to a stdio server.
    pub fn get_written_bytes(&self) -> u64 {
        self.process.as_ref().map_or(0, Subprocess::get_written_bytes)
    }

    /// Whether this is a stdio server that exits before it reads any byte past `offset`.
    pub async fn exits_without_reading(&self, offset: u64) -> bool {
        match &self.process {
            Some(process) => process.exits_without_reading_past(offset).await,
            None => false,
        }
    }

    pub fn append_stderr(&self, summary: &str) -> String {
        self.process
            .as_ref()
            .map_or(summary.into(), |process| process.stderr.format_message(summary))
    }
}

#[expect(clippy::result_large_err, reason = "the library's error, once for each connection")]
async fn serve_http(
    handler: NotificationHandler,
    client: impl StreamableHttpClient,
    url: &str,
    mode: ClientLifecycleMode,
) -> Result<Service, ClientInitializeError> {
    let config = StreamableHttpClientTransportConfig::with_uri(url)
        .max_concurrent_requests(MAX_HTTP_REQUESTS);
    let transport = StreamableHttpClientTransport::with_client(client, config);
    handler.serve_with_lifecycle(transport, mode).await
}

/// From revision 2026-07-28 on, a server sends notifications only within a subscription.
async fn subscribe_to_changes(peer: Peer<RoleClient>, list_changed: Arc<Notify>) {
    let is_needed = peer.peer_info().is_some_and(|info| {
        !info.protocol_version.has_initialize()
            && info
                .capabilities
                .tools
                .as_ref()
                .is_some_and(|tools| tools.list_changed == Some(true))
    });
    while is_needed && !peer.is_transport_closed() {
        let filter = SubscriptionFilter::builder().tools_list_changed().build();
        if let Ok(mut subscription) = peer.listen(filter).await {
            // The first notification covers a change before the subscription began.
            list_changed.notify_one();
            while let Ok(Some(_)) = subscription.next().await {
                list_changed.notify_one();
            }
        }
        sleep(RESUBSCRIBE_DELAY).await;
    }
}
