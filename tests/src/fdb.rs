//! A real, single-process FoundationDB for the tests of one test program.

use std::{
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::OnceLock,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::process::{find_free_port, find_in_path};

/// Kills the server and removes its directory when the test program closes the script's standard
/// input.
const SCRIPT: &str = r#"
fdbserver --public-address "$1" --cluster-file fdb.cluster --datadir data --logdir . \
    --knob-min-available-space-ratio 0.001 >output 2>&1 &
echo $! >pid; read -r _; kill -9 $!; wait; rm -rf "$PWD"
"#;

pub fn is_installed() -> bool {
    find_in_path("fdbserver").is_some() && find_in_path("fdbcli").is_some()
}

/// Returns the reason why the FoundationDB tests must be skipped, or `None` if they can run.
pub fn get_skip_reason() -> Option<&'static str> {
    if !is_installed() {
        return Some("fdbserver and fdbcli are not on PATH");
    }
    (!cfg!(feature = "fdb")).then_some("the tests were built without `--features fdb`")
}

/// Returns the cluster file of the shared server, which is started on first use. `None` if
/// FoundationDB is unavailable.
pub fn get_cluster_file() -> Option<&'static Path> {
    get_skip_reason().is_none().then(require_cluster_file)
}

/// Like [`get_cluster_file`], for a test in which only other programs connect to FoundationDB, so
/// that the feature `fdb` is not required.
pub fn require_cluster_file() -> &'static Path {
    static SERVER: OnceLock<(PathBuf, Child)> = OnceLock::new();
    assert!(is_installed(), "fdbserver and fdbcli are not on PATH");
    &SERVER.get_or_init(start_server).0
}

/// Sends `signal` to the shared server.
pub fn send_signal(signal: Signal) {
    let pid = get_cluster_file().map(|file| std::fs::read_to_string(file.with_file_name("pid")));
    let pid = pid.and_then(|text| Pid::from_raw(text.ok()?.trim().parse().ok()?));
    kill_process(pid.expect("the server is running"), signal).expect("it can be signalled");
}

fn start_server() -> (PathBuf, Child) {
    let directory = tempfile::tempdir().expect("a directory can be made").keep();
    let (address, cluster_file) =
        (format!("127.0.0.1:{}", find_free_port()), directory.join("fdb.cluster"));
    std::fs::write(&cluster_file, format!("test:test@{address}\n"))
        .expect("the directory is writable");
    let mut server = Command::new("sh");
    server.args(["-c", SCRIPT, "sh", &address]).current_dir(&directory);
    let server = server.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let server = server.expect("sh starts");
    configure_database(&cluster_file, "new single ssd");
    (cluster_file, server)
}

/// Runs `configure <options>`, and waits until the database accepts a write.
pub fn configure_database(cluster_file: &Path, options: &str) {
    run_commands(cluster_file, &format!("configure {options}; writemode on; clear ready"));
}

/// Locks or unlocks the shared server's database.
pub fn set_locked(is_locked: bool) {
    // `unlock` asks for a passphrase on the terminal, so this clears the lock's key.
    let unlock_commands =
        r"option on ACCESS_SYSTEM_KEYS; option on LOCK_AWARE; writemode on; clear \xff/dbLocked";
    run_commands(
        get_cluster_file().expect("the server is running"),
        if is_locked { "lock" } else { unlock_commands },
    );
}

fn run_commands(cluster_file: &Path, commands: &str) {
    let mut cli = Command::new("fdbcli");
    cli.arg("-C").arg(cluster_file).args(["--no-status", "--timeout", "90", "--exec", commands]);
    let output = cli.output().expect("fdbcli runs");
    assert!(output.status.success(), "fdbcli failed: {output:?}");
}
