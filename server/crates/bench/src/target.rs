//! The servers under test, and their store.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use runlog_sdk::Client;
use rustix::process::{Pid, Signal, kill_process};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

use crate::{TargetOptions, cluster::Cluster, machine};

const TIMEOUT: Duration = Duration::from_secs(10);
const DATA_DIRECTORY: &str = "data";

pub struct BenchTarget {
    /// A temporary directory on the disk under test.
    pub directory: PathBuf,
    pub fdb: Option<Cluster>,
    /// The client of the server given by `--server`.
    remote: Option<Client>,
    options: TargetOptions,
    /// The server processes that the benchmark started, with their URLs.
    servers: Vec<(Child, String)>,
}

impl BenchTarget {
    pub fn new(options: TargetOptions, directory: &Path) -> Result<Self> {
        let mut fdb = None;
        let remote = options.remote.clone().map(|client| client.with_patience(TIMEOUT));
        if let (None, Some(file)) = (&remote, &options.cluster_file) {
            fdb = Some(Cluster::open(file)?);
        } else if remote.is_none() {
            let message = "the directory is in memory, where a sync does nothing: pass --data-dir";
            ensure!(!machine::is_in_memory(directory)?, "{}: {message}", directory.display());
        }
        Ok(Self { directory: directory.into(), fdb, remote, options, servers: Vec::new() })
    }

    pub fn log(&self, line: impl std::fmt::Display) {
        (self.options.log)(&line.to_string());
    }

    /// Builds a command that runs this executable on the store, without the inherited `RUNLOG_*`
    /// settings.
    pub fn build_command(&self, args: &[&str]) -> Result<Command> {
        let mut command = Command::new(&self.options.executable);
        command.args(args).current_dir(&self.directory).env_clear();
        command.envs(env::vars_os().filter(|(name, _)| {
            name == "RUNLOG_LOG" || !name.to_string_lossy().starts_with("RUNLOG_")
        }));
        // Passed as environment variables, since `args` may contain --server, which rejects store
        // flags.
        match &self.fdb {
            Some(Cluster { file, prefix, .. }) => {
                command.env("RUNLOG_FDB", file).env("RUNLOG_FDB_PREFIX", prefix)
            }
            None => command.env("RUNLOG_DATA", DATA_DIRECTORY),
        };
        command.stdin(Stdio::null()).kill_on_drop(true);
        Ok(command)
    }

    /// Starts another server and returns its client, or returns the remote server's client.
    pub async fn start_server(&mut self) -> Result<Client> {
        if let Some(remote) = &self.remote {
            return Ok(remote.clone());
        }
        let command = self.build_command(&["serve", "--listen", "127.0.0.1:0"])?;
        let (child, url) =
            spawn_server(command, &self.options).await.context("cannot start a server")?;
        let client = Client::connect(&url)?.with_patience(TIMEOUT);
        self.servers.push((child, url));
        Ok(client)
    }

    /// Stops all servers and starts one on an empty store. `config` is the contents of its
    /// configuration file.
    pub async fn restart_with_empty_store(&mut self, config: &str) -> Result<Client> {
        self.stop_and_clear().await?;
        fs::write(self.directory.join("runlog.yaml"), config)?;
        self.start_server().await
    }

    pub fn get_url(&self) -> Result<&str> {
        Ok(&self.servers.first().context("no server has been started")?.1)
    }

    pub fn list_server_pids(&self) -> Vec<u32> {
        self.servers.iter().filter_map(|(child, _)| child.id()).collect()
    }

    /// Returns the pids of the started servers and of this process.
    pub fn list_pids(&self) -> Vec<u32> {
        [self.list_server_pids(), vec![std::process::id()]].concat()
    }

    pub fn get_store_name(&self) -> &'static str {
        match (&self.remote, &self.fdb) {
            (Some(_), _) => "remote",
            (_, Some(_)) => "fdb",
            (_, None) => "embedded",
        }
    }

    /// The size of the data directory, or of the keys and values in FoundationDB.
    pub async fn measure_stored_bytes(&self) -> Result<Option<u64>> {
        Ok(match &self.fdb {
            Some(cluster) => Some(cluster.measure_stored_bytes().await?),
            None => {
                self.remote.is_none().then(|| machine::measure_directory_bytes(&self.directory))
            }
        })
    }

    /// Waits up to five seconds for background work to finish.
    pub async fn wait_until_idle(&self) {
        const IDLE_CPU_SECONDS: f64 = 0.075;
        let read_cpu = || machine::read_cpu_seconds(&self.list_pids()).unwrap_or_default();
        for _ in 0..10 {
            let initial_cpu_seconds = read_cpu();
            tokio::time::sleep(Duration::from_millis(500)).await;
            if read_cpu() - initial_cpu_seconds < IDLE_CPU_SECONDS {
                return;
            }
        }
    }

    /// Sends `signal` to the started servers. Kills any that has not exited after `TIMEOUT`.
    pub async fn stop_servers(&mut self, signal: Signal) {
        for (mut server, _) in self.servers.drain(..) {
            let pid = server.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
            pid.map(|pid| kill_process(pid, signal));
            if tokio::time::timeout(TIMEOUT, server.wait()).await.is_err() {
                server.kill().await.ok();
            }
        }
    }

    /// Stops the started servers and clears their store.
    pub async fn stop_and_clear(&mut self) -> Result<()> {
        // On SIGTERM a server removes its socket.
        self.stop_servers(Signal::TERM).await;
        if let Some(cluster) = &self.fdb {
            cluster.clear().await?;
        } else if self.directory.join(DATA_DIRECTORY).exists() {
            fs::remove_dir_all(self.directory.join(DATA_DIRECTORY))?;
        }
        Ok(())
    }
}

/// Starts a server, and returns once it has printed its URL.
async fn spawn_server(mut command: Command, options: &TargetOptions) -> Result<(Child, String)> {
    let log = options.log;
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stderr.take().context("no standard error")?).lines();
    while let Some(line) = lines.next_line().await? {
        if let Some(url) = line.strip_prefix(options.ready_prefix) {
            tokio::spawn(async move {
                while let Ok(Some(line)) = lines.next_line().await {
                    log(&line);
                }
            });
            return Ok((child, url.into()));
        }
        log(&line);
    }
    bail!("the server ended with {}", child.wait().await?)
}
