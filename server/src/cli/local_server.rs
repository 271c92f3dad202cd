//! Shares a data directory between processes. One process locks the store, and the others connect
//! to it over a Unix socket.

use std::{
    env,
    fs::{self, Permissions},
    io,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use runlog_common::kv::{Store, StoreError};
use runlog_config::Config;
use runlog_engine::Activity;
use runlog_sdk::limits::MAX_SILENCE;
use serde::{Deserialize, Serialize};
use tempfile::{NamedTempFile, TempDir, TempPath};
use tokio::{
    net::{UnixListener, UnixStream},
    sync::Mutex,
};
use tonic::{
    Status,
    body::Body,
    transport::{Channel, Endpoint},
};
use tower::ServiceExt;

use super::supervised::{CLOCK_OFFSET_MS, start_node};
use crate::node::{ExecutionScope, Node, Service};

const ADDRESS_FILE: &str = "holder.json";
const SOCKET_DIRECTORY_PREFIX: &str = "runlog-";

/// The contents of `ADDRESS_FILE` in the data directory. The socket is in another directory, since
/// its path length is limited.
#[derive(Serialize, Deserialize)]
struct ServerAddress {
    socket: PathBuf,
    /// The local server is `serve` or `embed`, so it also executes runs that no client awaits.
    #[serde(rename = "serving")]
    is_serving: bool,
    #[serde(default)]
    config_digest: Option<String>,
}

impl ServerAddress {
    fn read(directory: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(directory.join(ADDRESS_FILE)).ok()?).ok()
    }

    /// Replaces the file atomically.
    fn write(&self, directory: &Path) -> Result<()> {
        let address_file = NamedTempFile::new_in(directory)?;
        serde_json::to_writer(&address_file, self)?;
        address_file.persist(directory.join(ADDRESS_FILE))?;
        Ok(())
    }

    /// Removes a dead server's socket and its empty directory. Any other path in the file is left
    /// untouched.
    fn remove_stale_socket(&self) -> io::Result<()> {
        let directory = self.socket.parent().unwrap_or(&self.socket);
        let name = directory.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with(SOCKET_DIRECTORY_PREFIX)
            && fs::symlink_metadata(&self.socket)?.file_type().is_socket()
        {
            fs::remove_file(&self.socket)?;
            fs::remove_dir(directory)?;
        }
        Ok(())
    }
}

/// Whether a `serve` or `embed` process has locked `directory`.
pub async fn is_served(directory: &Path) -> bool {
    match ServerAddress::read(directory) {
        Some(ServerAddress { socket, is_serving: true, .. }) => {
            UnixStream::connect(socket).await.is_ok()
        }
        _ => false,
    }
}

/// Whether `config` was loaded from a file, and the running server of `directory` has a different
/// configuration.
pub async fn has_other_config(directory: &Path, config: &Config) -> bool {
    match ServerAddress::read(directory) {
        Some(address) if config.digest.is_some() && address.config_digest != config.digest => {
            UnixStream::connect(address.socket).await.is_ok()
        }
        _ => false,
    }
}

/// Only this user can reach a socket in it.
pub fn create_socket_directory() -> io::Result<TempDir> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(SOCKET_DIRECTORY_PREFIX).permissions(Permissions::from_mode(0o700)).tempdir()
}

/// This process's server, while it holds the lock on a data directory.
pub struct LocalServer {
    pub node: Node,
    address_file: TempPath,
    _socket_directory: TempDir,
    /// Dropped last, so that this process never deletes the next server's address file.
    _lock: Arc<dyn Store>,
}

impl LocalServer {
    /// Returns `None` if another process has locked `directory`.
    pub async fn open(
        directory: &Path,
        config: Arc<Config>,
        scope: ExecutionScope,
    ) -> Result<Option<Self>> {
        let path = directory.to_owned();
        let store =
            match tokio::task::spawn_blocking(move || runlog_store::open_embedded(&path)).await? {
                Err(StoreError::Locked) => return Ok(None),
                store => store?,
            };
        ServerAddress::read(directory).map(|stale_address| stale_address.remove_stale_socket());
        let config_digest = config.digest.clone();
        let is_serving = matches!(scope, ExecutionScope::All);
        let node = start_node(store.clone(), config, scope).await?;
        let start_listening = || {
            let socket_directory = create_socket_directory()?;
            let socket = std::path::absolute(socket_directory.path().join("socket"))?;
            node.listen_unix(UnixListener::bind(&socket)?);
            ServerAddress { socket, is_serving, config_digest }.write(directory)?;
            anyhow::Ok((TempPath::try_from_path(directory.join(ADDRESS_FILE))?, socket_directory))
        };
        let (address_file, _socket_directory) = start_listening()
            .with_context(|| format!("cannot open a socket in {}", env::temp_dir().display()))?;
        Ok(Some(Self { node, address_file, _socket_directory, _lock: store }))
    }

    /// Tells other processes that this server has reloaded `config`.
    pub fn publish_config(&self, config: &Config) -> Result<()> {
        let directory = self.address_file.parent().context("the address file has no directory")?;
        let address = ServerAddress::read(directory).context("the address file cannot be read")?;
        ServerAddress { config_digest: config.digest.clone(), ..address }.write(directory)
    }

    /// Waits up to `grace` for calls in flight, then unlocks the directory.
    pub async fn drain(self, grace: Duration) {
        self.node.drain(grace).await;
    }
}

/// A connection to the process that has locked a data directory. If there is none, this process
/// takes the lock.
pub struct LocalConnection {
    pub path: PathBuf,
    config: Arc<Config>,
    /// Of this process's server.
    scope: ExecutionScope,
    route: Mutex<Route>,
    local_server: parking_lot::Mutex<Option<LocalServer>>,
}

#[derive(Clone)]
enum Route {
    Unknown,
    InProcess(Service),
    Socket(Channel),
    Closed,
}

impl LocalConnection {
    pub fn new(path: PathBuf, config: Arc<Config>, scope: ExecutionScope) -> Arc<Self> {
        Arc::new(Self {
            path,
            config,
            scope,
            route: Mutex::new(Route::Unknown),
            local_server: None.into(),
        })
    }

    /// Opens the store now, unless another process has locked it, instead of at the first request.
    pub async fn connect(self: &Arc<Self>) -> Result<()> {
        let route = self.clone().resolve_route().await;
        route.map(drop).map_err(|status| anyhow!("{}", status.message()))
    }

    /// If this process's server is idle, moves its clock to the next timer, by at most `max_ms`.
    /// Returns the skipped time, or `None` if the server is idle and there is none to skip.
    pub async fn skip_time(&self, max_ms: Option<u64>) -> Result<Option<u64>> {
        let engine = self.local_server.lock().as_ref().map(|server| server.node.get_engine());
        let engine = engine.context("cannot skip time: this process has not locked the store")?;
        let Activity::Idle { next_timer_at } = engine.read_activity().await? else {
            return Ok(Some(0));
        };
        let delay_ms = next_timer_at.map(|due_at| due_at.saturating_sub(engine.now()));
        let step_ms = delay_ms.into_iter().chain(max_ms).min().unwrap_or_default();
        CLOCK_OFFSET_MS.fetch_add(step_ms, SeqCst);
        engine.poll_timers();
        Ok((step_ms > 0 || delay_ms == Some(0)).then_some(step_ms))
    }

    /// Sends one request. A failure resets the route, so the SDK's next attempt reaches whichever
    /// process then holds the lock.
    pub async fn send_request(
        self: Arc<Self>,
        request: http::Request<Body>,
    ) -> Result<http::Response<Body>, Status> {
        let cached_route = self.route.lock().await.clone();
        let route = match cached_route {
            // Spawned, so that a dropped request does not leave the store half open.
            Route::Unknown => {
                tokio::spawn(self.clone().resolve_route()).await.unwrap_or(Ok(cached_route))?
            }
            cached_route => cached_route,
        };
        match route {
            Route::InProcess(service) => {
                let Ok(response) = service.oneshot(request).await;
                return Ok(response.map(Body::new));
            }
            Route::Socket(channel) => {
                if let Ok(response) = channel.oneshot(request).await {
                    return Ok(response);
                }
                let mut route = self.route.lock().await;
                if matches!(*route, Route::Socket(_)) {
                    *route = Route::Unknown;
                }
            }
            Route::Unknown | Route::Closed => {}
        }
        let path = self.path.display();
        Err(Status::unavailable(format!("the process that holds {path} does not answer")))
    }

    async fn resolve_route(self: Arc<Self>) -> Result<Route, Status> {
        let mut route = self.route.lock().await;
        if matches!(*route, Route::Unknown) {
            let local_server = LocalServer::open(&self.path, self.config.clone(), self.scope).await;
            *route = match local_server
                .map_err(|error| Status::failed_precondition(format!("{error:#}")))?
            {
                Some(local_server) => {
                    Route::InProcess(self.local_server.lock().insert(local_server).node.service())
                }
                None => self.connect_to_local_server().map_or(Route::Unknown, Route::Socket),
            };
        }
        Ok(route.clone())
    }

    fn connect_to_local_server(&self) -> Option<Channel> {
        let socket = ServerAddress::read(&self.path)?.socket;
        let endpoint = Endpoint::from_shared(format!("unix://{}", socket.to_str()?)).ok()?;
        // A server suspended with ctrl-z still accepts connections.
        let endpoint = endpoint.http2_keep_alive_interval(MAX_SILENCE / 2);
        Some(endpoint.keep_alive_timeout(MAX_SILENCE / 2).connect_lazy())
    }

    /// Drains this process's node, if it has locked the directory.
    pub async fn close(&self, grace: Duration) {
        *self.route.lock().await = Route::Closed;
        let local_server = self.local_server.lock().take();
        if let Some(local_server) = local_server {
            local_server.drain(grace).await;
        }
    }
}
