//! Child processes that can be killed and suspended, and that never outlive their test.

use std::{
    collections::HashMap,
    env, fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::{ExitStatus, Stdio},
    sync::OnceLock,
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tokio::process::{Child, Command};

static BUILT_PROGRAMS: OnceLock<HashMap<String, PathBuf>> = OnceLock::new();

/// Reads a `field` of Linux's status of the process `pid`, such as `VmRSS`.
pub fn read_memory_kib(pid: u32, field: &str) -> Result<u64> {
    let path = format!("/proc/{pid}/status");
    let status = fs::read_to_string(&path).with_context(|| format!("cannot read {path}"))?;
    let value = status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
    let value = value.with_context(|| format!("{path} has no {field}"))?;
    Ok(value.trim().trim_end_matches(" kB").parse()?)
}

/// Returns the path of this package's program `name`.
///
/// `RUNLOG_TEST_BINARY=$PWD/target/release/runlog cargo test` runs that file wherever a test would
/// run `runlog_under_test`, so that the release binary can be tested. The path must be absolute,
/// since each test has its own working directory.
pub fn get_program_path(name: &str) -> PathBuf {
    if let Some(path) = env::var_os("RUNLOG_TEST_BINARY").filter(|_| name == "runlog_under_test") {
        return path.into();
    }
    let built_path = BUILT_PROGRAMS.get().and_then(|programs| programs.get(name)).cloned();
    built_path
        .or_else(|| env::var_os(format!("CARGO_BIN_EXE_{name}")).map(PathBuf::from))
        .unwrap_or_else(|| panic!("CARGO_BIN_EXE_{name} is not set: run the tests with Cargo"))
}

/// Builds `names` for [`get_program_path`]. Cargo passes their paths to tests, but not to `cargo
/// run`. Builds nothing if the environment has all the paths.
pub fn build_programs(names: &[&str]) -> anyhow::Result<()> {
    if names.iter().all(|name| env::var_os(format!("CARGO_BIN_EXE_{name}")).is_some()) {
        return Ok(());
    }
    let mut command = std::process::Command::new(env!("CARGO"));
    command.args(["build", "--workspace", "--message-format=json-render-diagnostics"]);
    command.args(names.iter().flat_map(|name| ["--bin", name]));
    command.args((!cfg!(debug_assertions)).then_some("--release"));
    command.args(cfg!(feature = "fdb").then_some("--features=fdb"));
    let output =
        command.current_dir(env!("CARGO_MANIFEST_DIR")).stderr(Stdio::inherit()).output()?;
    anyhow::ensure!(output.status.success(), "cargo could not build {names:?}");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let programs = messages.flatten().filter_map(|message| {
        Some((message["target"]["name"].as_str()?.into(), message["executable"].as_str()?.into()))
    });
    BUILT_PROGRAMS.get_or_init(|| programs.collect());
    Ok(())
}

pub fn find_in_path(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|dir| dir.join(name)).find(|path| path.is_file())
}

/// Finds a free loopback port below the ephemeral range, so that it is still free after a restart.
pub fn find_free_port() -> u16 {
    let ports = std::iter::repeat_with(|| rand::random_range(12_000..32_000));
    ports
        .take(1_000)
        .find(|port| TcpListener::bind(("127.0.0.1", *port)).is_ok())
        .expect("a port is free")
}

/// Reads the lines of `path`. Returns an empty list if the file does not exist yet.
pub fn read_lines(path: &Path) -> Vec<String> {
    std::fs::read_to_string(path).unwrap_or_default().lines().map(String::from).collect()
}

/// Whether a process with this id is running.
pub fn is_running(pid: &str) -> bool {
    let output = std::process::Command::new("ps").args(["-o", "stat=", "-p", pid]).output();
    output.expect("ps runs").stdout.trim_ascii().first().is_some_and(|state| *state != b'Z')
}

pub struct Process(pub Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let child = command.kill_on_drop(true).spawn();
        Self(child.unwrap_or_else(|error| panic!("{command:?} cannot start: {error}")))
    }

    fn send_signal(&self, signal: Signal) {
        if let Some(pid) = self.0.id().and_then(|id| Pid::from_raw(id as i32)) {
            kill_process(pid, signal).expect("a child can be signalled");
        }
    }

    /// `kill -9`.
    pub async fn kill(&mut self) {
        self.send_signal(Signal::KILL);
        self.wait().await;
    }

    pub fn terminate(&self) {
        self.send_signal(Signal::TERM);
    }

    pub fn send_sighup(&self) {
        self.send_signal(Signal::HUP);
    }

    pub fn suspend(&self) {
        self.send_signal(Signal::STOP);
    }

    pub fn resume(&self) {
        self.send_signal(Signal::CONT);
    }

    pub async fn wait(&mut self) -> ExitStatus {
        crate::with_timeout("a process to exit", self.0.wait())
            .await
            .expect("a child can be waited for")
    }
}
