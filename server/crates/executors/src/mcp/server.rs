//! One MCP server. It is connected on first use, and again after the connection is lost.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, anyhow};
use rmcp::model::{CallToolRequestParams, CallToolResponse, CallToolResult};
use runlog_config::McpConfig;
use runlog_sdk::Failure;
use serde_json::Value;
use tokio::{
    sync::{Mutex, Notify, OnceCell, Semaphore},
    time::timeout,
};

use super::{
    connection::{Connection, Endpoint},
    errors::{Disposition, classify_error, get_cause, should_reconnect},
    http_client::CallRegistration,
};
use crate::TOOL_CONCURRENCY;

/// The server rejected the call, or never received it.
const MCP_ERROR: &str = "McpError";
/// Leaves time for `npx` or `uvx` to download the server.
const STARTUP_TIMEOUT_S: f64 = 60.0;

pub struct Server {
    pub name: String,
    /// The concurrency limit of each tool.
    concurrency: u32,
    /// Notified when the tool list may have changed.
    pub list_changed: Arc<Notify>,
    config: McpConfig,
    directory: PathBuf,
    /// Created on first use, so that a missing secret affects only this server.
    endpoint: OnceCell<Endpoint>,
    current_connection: Mutex<Option<Arc<Connection>>>,
    /// Keyed by tool name. The engine's per-tool call count resets when the declarations change.
    permits: parking_lot::Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Server {
    pub fn new(name: &str, config: &McpConfig, directory: &Path) -> Self {
        Self {
            name: name.into(),
            concurrency: config.concurrency.unwrap_or(TOOL_CONCURRENCY),
            list_changed: Arc::default(),
            config: config.clone(),
            directory: directory.into(),
            endpoint: OnceCell::new(),
            current_connection: Mutex::default(),
            permits: Default::default(),
        }
    }

    /// Whether a reload can keep this server. A stdio server may have state, whereas connecting to
    /// a URL again rereads its secrets.
    pub fn is_reusable(&self, config: &McpConfig) -> bool {
        config.command.is_some() && self.config == *config
    }

    /// The tool definitions as JSON, so that a malformed one does not hide the others.
    pub async fn list_tools(&self) -> Result<Vec<Value>, String> {
        let mut can_resend = true;
        loop {
            let (connection, is_new) =
                self.connect().await.map_err(|error| self.describe_error(&error))?;
            let error = match self.with_timeout(connection.list_tools()).await {
                Ok(Ok(definitions)) => return Ok(definitions),
                Ok(Err(error)) if should_reconnect(&error) => {
                    self.disconnect(&connection).await;
                    if !is_new && std::mem::take(&mut can_resend) {
                        continue;
                    }
                    get_cause(error)
                }
                Ok(Err(error)) => get_cause(error),
                Err(error) => {
                    // A server that is busy with a call, which holds a third reference, is not hung.
                    if Arc::strong_count(&connection) <= 2 {
                        self.disconnect(&connection).await;
                    }
                    error
                }
            };
            return Err(self.describe_error(&error.context("cannot list its tools")));
        }
    }

    /// Dropping the future cancels the call at the server.
    pub async fn call_tool(
        &self,
        mut request: CallToolRequestParams,
    ) -> Result<CallToolResult, Failure> {
        let create_permits = || Semaphore::new(self.concurrency as usize).into();
        let tool_name = request.name.to_string();
        let permits = self.permits.lock().entry(tool_name).or_insert_with(create_permits).clone();
        let _permit = permits.acquire().await;
        let _registration = self.config.url.is_some().then(|| CallRegistration::new(&mut request));
        let mut can_resend = true;
        loop {
            let (connection, is_new) =
                self.connect().await.map_err(|error| self.build_no_effect_failure(error))?;
            if is_new {
                self.list_changed.notify_one();
            }
            let offset = connection.get_written_bytes();
            let (error, disposition) =
                match connection.service.call_tool_once(request.clone()).await {
                    Ok(CallToolResponse::Complete(result)) => return Ok(result),
                    // The tool has started, so no later error shows that it had no effect.
                    Ok(CallToolResponse::InputRequired(round))
                        if round.request_state.is_some()
                            && round
                                .input_requests
                                .as_ref()
                                .is_none_or(|requests| requests.is_empty()) =>
                    {
                        request.request_state = round.request_state;
                        match connection.service.call_tool(request.clone()).await {
                            Ok(result) => return Ok(result),
                            Err(error) => (error, Disposition::Unknown),
                        }
                    }
                    Ok(_) => {
                        let error =
                            anyhow!("it asked for input or created a task, without support");
                        return Err(self.build_unknown_failure(&connection, error));
                    }
                    Err(error) => match classify_error(&error) {
                        Disposition::Unknown
                            if should_reconnect(&error)
                                && connection.exits_without_reading(offset).await =>
                        {
                            (error, Disposition::Undelivered)
                        }
                        disposition => (error, disposition),
                    },
                };
            if should_reconnect(&error) {
                self.disconnect(&connection).await;
            }
            match disposition {
                Disposition::Undelivered if std::mem::take(&mut can_resend) => {}
                Disposition::Undelivered | Disposition::Rejected => {
                    self.list_changed.notify_one();
                    return Err(self.build_no_effect_failure(get_cause(error)));
                }
                Disposition::Unknown => {
                    return Err(self.build_unknown_failure(&connection, get_cause(error)));
                }
            }
        }
    }

    /// An open connection with a valid access token, and whether this call created it.
    async fn connect(&self) -> anyhow::Result<(Arc<Connection>, bool)> {
        // The timeout includes the wait for the lock, or callers would time out one after another.
        self.with_timeout(async {
            let read_endpoint = async || Endpoint::new(&self.config, &self.directory);
            let endpoint = self.endpoint.get_or_try_init(read_endpoint).await?;
            let mut current_connection = self.current_connection.lock().await;
            if let Some(connection) =
                current_connection.as_ref().filter(|connection| connection.is_open())
            {
                connection.renew_token().await?;
                return Ok((connection.clone(), false));
            }
            *current_connection = None;
            let connection = Connection::open(endpoint, &self.list_changed).await?;
            Ok((current_connection.insert(Arc::new(connection)).clone(), true))
        })
        .await?
    }

    /// Calls in flight keep `connection` open until they end.
    async fn disconnect(&self, connection: &Arc<Connection>) {
        self.current_connection.lock().await.take_if(|current| Arc::ptr_eq(current, connection));
    }

    async fn with_timeout<T>(&self, operation: impl Future<Output = T>) -> anyhow::Result<T> {
        let duration =
            Duration::from_secs_f64(self.config.startup_timeout_s.unwrap_or(STARTUP_TIMEOUT_S));
        let result = timeout(duration, operation).await.ok();
        result.with_context(|| format!("no answer in {duration:?} (`startup_timeout_s`)"))
    }

    fn describe_error(&self, error: &anyhow::Error) -> String {
        let text = format!("{error:#}");
        self.endpoint.get().map(|endpoint| endpoint.redact(&text)).unwrap_or(text)
    }

    fn build_no_effect_failure(&self, error: anyhow::Error) -> Failure {
        let message = self.describe_error(&error.context(format!("mcp.{}", self.name)));
        Failure::new(MCP_ERROR, message).no_effect()
    }

    fn build_unknown_failure(&self, connection: &Connection, error: anyhow::Error) -> Failure {
        let summary = format!("the MCP server `{}` returned no result: {error:#}", self.name);
        Failure::abandoned(self.describe_error(&anyhow!(connection.append_stderr(&summary))))
    }
}
