//! A temporary working directory with its own store, in which real `runlog` processes run.
//!
//! The store is FoundationDB if it is available, and otherwise the embedded store.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::{Output, Stdio},
};

use futures::TryStreamExt;
use runlog_common::kv::Store;
use runlog_sdk::Client;
use tempfile::TempDir;
use tokio::{io::AsyncReadExt, process::Command};
use tonic::transport::Endpoint;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};

use crate::{
    fdb,
    process::{Process, find_free_port, get_program_path, read_lines},
    wait_until, with_timeout,
};

/// The environment variable that names a directory in which to save an export of each verified
/// store.
pub const EXPORT_DIRECTORY_VARIABLE: &str = "RUNLOG_TEST_EXPORTS";

pub struct TestEnvironment {
    directory: TempDir,
    /// The FoundationDB cluster file and key prefix.
    fdb: Option<(PathBuf, String)>,
}

impl TestEnvironment {
    /// Uses FoundationDB if it is available, and otherwise the embedded store.
    pub fn create() -> Self {
        fdb::get_cluster_file().map_or_else(Self::with_embedded_store, Self::with_fdb)
    }

    pub fn with_embedded_store() -> Self {
        Self { directory: tempfile::tempdir().expect("a directory can be made"), fdb: None }
    }

    pub fn with_fdb(cluster_file: &Path) -> Self {
        let prefix = format!("test{:x}", rand::random::<u64>());
        Self { fdb: Some((cluster_file.into(), prefix)), ..Self::with_embedded_store() }
    }

    /// For a multi-server test. Reports `test_name` as skipped and returns `None` if FoundationDB
    /// is unavailable.
    pub fn try_for_cluster(test_name: &str) -> Option<Self> {
        fdb::get_skip_reason().inspect(|reason| crate::print_skip(test_name, reason));
        fdb::get_cluster_file().map(Self::with_fdb)
    }

    /// Opens the store directly. The embedded store can be opened only while no server runs.
    pub fn open_store(&self) -> std::sync::Arc<dyn Store> {
        let store = match &self.fdb {
            Some((cluster_file, prefix)) => runlog_store::open_fdb(cluster_file, prefix),
            None => runlog_store::open_embedded(&self.resolve_path(".runlog")),
        };
        store.expect("the store opens")
    }

    /// Disables the removal of the directory on drop, and returns its path.
    pub fn keep_directory(&mut self) -> &Path {
        self.directory.disable_cleanup(true);
        self.directory.path()
    }

    pub fn resolve_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_file(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        let path = self.resolve_path(name);
        std::fs::write(&path, content).expect("the directory is writable");
        path
    }

    /// Builds a command that runs the program `name` in this directory, without the environment
    /// variables that could reach a real provider.
    pub fn build_program_command(&self, name: &str) -> Command {
        self.build_isolated_command(get_program_path(name))
    }

    /// Like [`TestEnvironment::build_program_command`], for a program of any origin.
    pub fn build_isolated_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let inherited_variables = ["PATH", "LD_LIBRARY_PATH", "RUST_BACKTRACE", "RUNLOG_LOG"];
        command.env_clear().envs(
            std::env::vars().filter(|(name, _)| inherited_variables.contains(&name.as_str())),
        );
        // A killed local server leaves its socket in `TMPDIR`.
        command.env("TMPDIR", self.directory.path());
        command.current_dir(self.directory.path()).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// Like [`TestEnvironment::build_isolated_command`], with the variables that select this
    /// environment's store.
    pub fn build_store_command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.build_isolated_command(program);
        if let Some((cluster_file, prefix)) = &self.fdb {
            command.env("RUNLOG_FDB", cluster_file).env("RUNLOG_FDB_PREFIX", prefix);
        }
        command
    }

    /// Builds the command `runlog ARGS` for this environment's store.
    pub fn build_command(&self, args: &[&str]) -> Command {
        let mut command = self.build_store_command(get_program_path("runlog_under_test"));
        command.args(args);
        command
    }

    pub async fn run_command(&self, args: &[&str]) -> Output {
        with_timeout("runlog to exit", self.build_command(args).output())
            .await
            .expect("runlog starts")
    }

    /// Runs `runlog ARGS`, asserts that it succeeds, and returns its standard output.
    pub async fn get_stdout(&self, args: &[&str]) -> String {
        let output = self.run_command(args).await;
        assert!(
            output.status.success(),
            "runlog {args:?}: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        String::from_utf8(output.stdout).expect("runlog prints UTF-8")
    }

    pub async fn start_server(&self) -> Server {
        self.start_server_with(|_| {}).await
    }

    /// Like [`TestEnvironment::start_server`]. `configure` can add arguments or environment
    /// variables.
    pub async fn start_server_with(&self, configure: impl FnOnce(&mut Command)) -> Server {
        let address = format!("127.0.0.1:{}", find_free_port());
        let mut command = self.build_command(&["serve", "--listen", &address]);
        configure(&mut command);
        let log_path = self.resolve_path(&format!("server-{address}.log"));
        let process = Server::spawn_process(&mut command, &log_path).await;
        Server { url: format!("http://{address}"), process, command, log_path }
    }

    /// Starts a `test_worker`, and waits until it has declared its tools.
    pub async fn start_worker(&self, urls: &str, name: &str, lease_ttl_ms: u64) -> Process {
        let mut command = self.build_program_command("test_worker");
        let mut worker = Process::spawn(
            command.args([urls, name, &lease_ttl_ms.to_string()]).stdout(Stdio::piped()),
        );
        let mut stdout = worker.0.stdout.take().expect("its output is piped");
        // The worker exits without output if a task aborts it first.
        drop(with_timeout("the worker to start", stdout.read_u8()).await);
        worker.0.stdout = Some(stdout);
        worker
    }

    /// Reads the side effects that the workers' tools recorded: each line, split into words.
    pub fn read_effects(&self) -> Vec<Vec<String>> {
        read_lines(&self.resolve_path("effects"))
            .iter()
            .map(|line| line.split(' ').map(String::from).collect())
            .collect()
    }

    /// Asserts that `verify` reports no problem, and saves an export for an external log checker.
    pub async fn verify_store(&self, server: &Server) {
        let responses = server.create_client().verify().await.expect("verify starts");
        let responses: Vec<_> =
            with_timeout("verify", responses.try_collect()).await.expect("verify ends");
        let problems: Vec<_> = responses.iter().flat_map(|response| &response.problems).collect();
        assert!(problems.is_empty(), "verify found {problems:#?}");
        if let Some(directory) = std::env::var_os(EXPORT_DIRECTORY_VARIABLE)
            .filter(|_| responses.iter().any(|verify_response| verify_response.runs > 0))
        {
            let mut export_command = self.build_program_command("runlog_under_test");
            let path = Path::new(&directory).join(format!("{:x}.jsonl", rand::random::<u64>()));
            export_command
                .args(["export", "--server", &server.url])
                .stdout(std::fs::File::create(path).unwrap());
            assert!(Process::spawn(&mut export_command).wait().await.success());
        }
    }
}

/// A running `runlog serve` process.
pub struct Server {
    pub url: String,
    pub process: Process,
    command: Command,
    /// The file with the server's standard error since its last start.
    pub log_path: PathBuf,
}

impl Server {
    async fn spawn_process(command: &mut Command, log_path: &Path) -> Process {
        let mut process = Process::spawn(command.stderr(std::fs::File::create(log_path).unwrap()));
        wait_until("the server to listen", async || {
            let exit_status = process.0.try_wait().unwrap();
            let stderr = std::fs::read_to_string(log_path).unwrap();
            assert!(exit_status.is_none(), "the server exited: {stderr}");
            stderr.contains("listening on").then_some(())
        })
        .await;
        process
    }

    pub fn create_client(&self) -> Client {
        Client::connect(&self.url).expect("the address is valid").with_patience(crate::TIMEOUT)
    }

    pub async fn is_serving(&self) -> bool {
        let channel = Endpoint::new(self.url.clone()).expect("the address is valid").connect_lazy();
        let request = HealthCheckRequest { service: "runlog.v1.Engine".into() };
        let response =
            HealthClient::new(channel).check(request).await.expect("the health check responds");
        response.into_inner().status() == ServingStatus::Serving
    }

    /// Sends SIGHUP, and returns the line in which the server reports the result.
    pub async fn reload(&self) -> String {
        let read_reports = || {
            let lines = read_lines(&self.log_path).into_iter();
            Vec::from_iter(
                lines.filter(|line| line.contains("the reload is") || line.contains("reloaded")),
            )
        };
        let report_count = read_reports().len();
        self.process.send_sighup();
        wait_until("the reload", async || read_reports().get(report_count).cloned()).await
    }

    /// Restarts the server at the same address, after a `kill -9` if it is still running.
    pub async fn restart(&mut self) {
        self.process.kill().await;
        self.process = Self::spawn_process(&mut self.command, &self.log_path).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!(
                "{} printed:\n{}",
                self.url,
                std::fs::read_to_string(&self.log_path).unwrap_or_default()
            );
        }
    }
}
