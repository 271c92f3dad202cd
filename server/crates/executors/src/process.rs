//! Child processes that inherit none of the server's secrets and do not outlive it.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
};

use anyhow::Context;
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::{
    io::AsyncReadExt,
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command},
};

/// The environment variables that every child inherits, in addition to `LC_*`.
const INHERITED_VARIABLES: &[&str] =
    &["PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LANGUAGE", "TZ", "TMPDIR"];
/// The script of the process group leader. Its standard input closes only when the server exits,
/// for any reason, and it then kills the group.
const WATCHDOG_SCRIPT: &str = "trap '' HUP INT TERM; read _; kill -s KILL 0";
const TAIL_BYTES: usize = 2048;

/// How to start a configured command.
pub struct Program {
    path: PathBuf,
    arguments: Vec<String>,
    directory: PathBuf,
    env: Vec<(OsString, OsString)>,
}

impl Program {
    pub fn new(
        command: &[String],
        variables: &BTreeMap<String, String>,
        passed_names: &[String],
        directory: &Path,
    ) -> Option<Self> {
        let (name, arguments) = command.split_first()?;
        let path = if name.contains('/') { directory.join(name) } else { name.into() };
        let is_passed = |name: &str| {
            INHERITED_VARIABLES.contains(&name)
                || name.starts_with("LC_")
                || passed_names.iter().any(|passed_name| passed_name == name)
        };
        let inherited_variables =
            env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_passed));
        let env = inherited_variables
            .chain(variables.iter().map(|(name, value)| (name.into(), value.into())));
        Some(Self {
            path,
            arguments: arguments.into(),
            directory: directory.into(),
            env: env.collect(),
        })
    }

    /// Starts the program in a new process group, with `variables` added to its environment.
    pub fn spawn(&self, variables: &[(&str, String)]) -> anyhow::Result<Process> {
        let group = ProcessGroup::new().context("cannot start /bin/sh")?;
        let mut child = Command::new(&self.path)
            .args(&self.arguments)
            .current_dir(&self.directory)
            .env_clear()
            .envs(self.env.iter().cloned())
            .envs(variables.iter().cloned())
            .process_group(group.id.as_raw_pid())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .with_context(|| format!("cannot start {}", self.path.display()))?;
        Ok(Process {
            stdin: child.stdin.take().expect("piped"),
            stdout: child.stdout.take().expect("piped"),
            stderr: child.stderr.take().expect("piped"),
            child,
            group,
        })
    }
}

pub struct Process {
    pub child: Child,
    pub stdin: ChildStdin,
    pub stdout: ChildStdout,
    pub stderr: ChildStderr,
    pub group: ProcessGroup,
}

/// A process group, which is killed when this is dropped or the server dies.
pub struct ProcessGroup {
    id: Pid,
    /// Not reaped until after the kill, so `id` cannot be reused by another group.
    _watchdog: Child,
}

impl ProcessGroup {
    fn new() -> anyhow::Result<Self> {
        let watchdog = Command::new("/bin/sh")
            .args(["-c", WATCHDOG_SCRIPT])
            .env_clear()
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let id = watchdog.id().and_then(|id| Pid::from_raw(id.try_into().ok()?));
        Ok(Self { id: id.context("the watchdog has no process id")?, _watchdog: watchdog })
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        // This fails only if the group has no processes left.
        let _ = kill_process_group(self.id, Signal::KILL);
    }
}

/// The last `TAIL_BYTES` that a process wrote to its standard error.
#[derive(Clone, Default)]
pub struct StderrTail(Arc<Mutex<Vec<u8>>>);

impl StderrTail {
    pub async fn capture_stderr(&self, mut stderr: ChildStderr) {
        let mut chunk = vec![0; TAIL_BYTES];
        while let Ok(length @ 1..) = stderr.read(&mut chunk).await {
            let mut tail = self.0.lock();
            tail.extend(&chunk[..length]);
            let excess_bytes = tail.len().saturating_sub(TAIL_BYTES);
            tail.drain(..excess_bytes);
        }
    }

    /// Returns `summary`, followed by the captured standard error if there is any.
    pub fn format_message(&self, summary: &str) -> String {
        match String::from_utf8_lossy(&self.0.lock()).trim() {
            "" => summary.into(),
            stderr_text => format!("{summary}: {stderr_text}"),
        }
    }
}
