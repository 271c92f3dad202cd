//! A command's target: a server, FoundationDB, or the process that has locked the data directory.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use runlog_common::kv::Store;
use runlog_config::Config;
use runlog_engine::db;
use runlog_sdk::{Client, shutdown_signal};

use super::{
    args::{ClientCommand, DEFAULT_PREFIX, GlobalArgs},
    local_server::{self, LocalConnection},
    output::print_diagnostic,
    supervised::start_node,
};
use crate::node::{ExecutionScope, Node};

const DEFAULT_DATA_DIRECTORY: &str = ".runlog";
/// Short, since the likeliest cause is a wrong address or a server that was never started.
const SERVER_RETRY_TIMEOUT: Duration = Duration::from_secs(5);
/// A drain that takes longer than this prints a message.
const DRAIN_MESSAGE_DELAY: Duration = Duration::from_secs(1);

/// The store that the flags select.
pub enum StoreLocation {
    Directory(PathBuf),
    Fdb(Arc<dyn Store>),
}

impl GlobalArgs {
    pub fn load_config(&self) -> Result<Arc<Config>> {
        Ok(Config::load(self.config.as_deref())?.into())
    }

    pub fn get_data_directory(&self) -> PathBuf {
        self.data.clone().unwrap_or_else(|| DEFAULT_DATA_DIRECTORY.into())
    }

    pub fn resolve_store_location(&self) -> Result<StoreLocation> {
        Ok(match (&self.data, &self.fdb) {
            (Some(_), Some(_)) => bail!("--data and --fdb name two stores: give one of them"),
            (_, Some(cluster)) => {
                StoreLocation::Fdb(runlog_store::open_fdb(cluster, &self.fdb_prefix)?)
            }
            (None, None) if self.fdb_prefix != DEFAULT_PREFIX => bail!("--fdb-prefix needs --fdb"),
            (_, None) => StoreLocation::Directory(self.get_data_directory()),
        })
    }

    /// Returns the data directory, which must exist, for a `command` that accesses its files
    /// directly.
    pub fn require_data_directory(&self, command: &str) -> Result<PathBuf> {
        let is_local = self.server.is_empty() && self.fdb.is_none();
        let Some(StoreLocation::Directory(path)) =
            is_local.then(|| self.resolve_store_location()).transpose()?
        else {
            bail!("{command} works on a data directory, and not with --server or --fdb");
        };
        ensure!(path.exists(), "there is no data directory at {}", path.display());
        Ok(path)
    }

    pub fn connect(&self, urls: &[String]) -> Result<Client> {
        let Some(path) = &self.ca_cert else { return Ok(Client::connect_any(urls)?) };
        let pem = std::fs::read(path).with_context(|| path.display().to_string())?;
        Ok(Client::connect_trusting(urls, &pem)?)
    }

    /// Returns `client` with the tenant, the token and the trace context from the environment.
    pub fn configure_client(&self, client: Client) -> Client {
        let [trace_parent, trace_state] = ["TRACEPARENT", "TRACESTATE"].map(std::env::var);
        let trace_state = trace_state.unwrap_or_default();
        let client = trace_parent
            .iter()
            .fold(client, |client, trace_parent| client.with_trace(trace_parent, &trace_state));
        let client = self.tenant.iter().fold(client, |client, tenant| client.for_tenant(tenant));
        self.token.iter().fold(client, |client, token| client.with_token(token.trim()))
    }
}

pub enum Target {
    Server,
    Directory(Arc<LocalConnection>),
    Fdb(Node),
}

impl Target {
    /// Rejects a `command` that would appear to succeed on this target but have no effect.
    pub async fn open(globals: &GlobalArgs, command: &ClientCommand) -> Result<Self> {
        if !globals.server.is_empty() {
            return Ok(Self::Server);
        }
        let config = globals.load_config()?;
        let needs_data = matches!(
            command,
            ClientCommand::Verify | ClientCommand::Erase(_) | ClientCommand::Export { .. }
        );
        Ok(match globals.resolve_store_location()? {
            StoreLocation::Directory(directory) => {
                let path = directory.display();
                ensure!(!needs_data || directory.exists(), "there is no data directory at {path}");
                ensure!(
                    !command.is_detached() || local_server::is_served(&directory).await,
                    "--detach needs a server to execute the run: start `runlog serve` on {path}, or give --server"
                );
                ensure!(
                    !command.starts_runs()
                        || !local_server::has_other_config(&directory, &config).await,
                    "the runlog process that holds {path} has another configuration than this \
                     command: restart that process, reload it with SIGHUP if it is `runlog serve`, \
                     or wait until it has ended"
                );
                Self::Directory(LocalConnection::new(directory, config, ExecutionScope::Awaited))
            }
            StoreLocation::Fdb(store) => {
                // The client would wait for the file to appear.
                if let Some(cluster) = &globals.fdb {
                    cluster.metadata().with_context(|| cluster.display().to_string())?;
                }
                ensure!(
                    !needs_data || db::has_been_opened(store.clone()).await?,
                    "FoundationDB has nothing under the prefix {:?}",
                    globals.fdb_prefix
                );
                Self::Fdb(start_node(store, config, ExecutionScope::Awaited).await?)
            }
        })
    }

    pub fn build_client(&self, globals: &GlobalArgs) -> Result<Client> {
        Ok(globals.configure_client(match self {
            Self::Server => globals.connect(&globals.server)?.with_patience(SERVER_RETRY_TIMEOUT),
            Self::Directory(connection) => {
                let connection = connection.clone();
                Client::from_service(tower::service_fn(move |request| {
                    connection.clone().send_request(request)
                }))
            }
            Self::Fdb(node) => node.client().with_patience(SERVER_RETRY_TIMEOUT),
        }))
    }

    /// Waits up to `grace` for the calls that this process is executing, unless interrupted.
    pub async fn close(self, grace: Duration) -> Result<()> {
        let drain = async {
            match self {
                Self::Directory(connection) => connection.close(grace).await,
                Self::Fdb(node) => node.drain(grace).await,
                Self::Server => {}
            }
        };
        drain_unless_interrupted(drain).await
    }
}

pub async fn drain_unless_interrupted(drain: impl Future<Output = ()>) -> Result<()> {
    let shutdown = shutdown_signal()?;
    let print_message = async {
        tokio::time::sleep(DRAIN_MESSAGE_DELAY).await;
        print_diagnostic("waiting for the calls in flight; ctrl-c stops them");
        std::future::pending().await
    };
    tokio::select! {
        () = drain => {}
        () = shutdown => {}
        () = print_message => {}
    }
    Ok(())
}
