//! The processes of a cluster, and fault injection into them.

use std::{
    fs::File,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rand::{RngExt, rngs::StdRng};
use tokio::{process::Command, time::sleep};

use super::{
    Language, Options, TOKEN,
    network::{ALL_PEERS, Host},
};
use crate::{
    TestEnvironment, fdb,
    process::{Process, find_free_port, read_lines},
};

pub const FDBSERVER: &str = "fdbserver";
pub const WORKER_COUNT: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// `kill -9`, and later a new process.
    Kill,
    /// SIGSTOP, and later SIGCONT.
    Freeze,
    /// The packets that the process sends to these peers are dropped.
    Partition { peers: u16 },
}

/// Where a process runs.
pub struct Location {
    /// The address that it may listen on.
    pub address: String,
    /// `None` for the test's own network namespace.
    host: Option<Host>,
}

/// A process that is restarted with the same command after it is killed.
struct ManagedProcess {
    name: String,
    command: Command,
    process: Process,
    /// The file with the output of all its restarts.
    output_path: PathBuf,
    host: Option<Host>,
}

/// The processes of one kind.
pub struct ProcessGroup {
    pub kind: &'static str,
    processes: Vec<ManagedProcess>,
    pub injected_faults: Vec<Fault>,
}

impl Location {
    /// Returns `count` locations: on the last `hosts`, or on loopback if there are none.
    pub fn allocate(hosts: &mut Vec<Host>, count: usize) -> Vec<Self> {
        let create_location = |host: Option<Host>| {
            let ip = host.as_ref().map_or(std::net::Ipv4Addr::LOCALHOST, |host| host.address);
            Self { address: format!("{ip}:{}", find_free_port()), host }
        };
        (0..count).map(|_| hosts.pop()).map(create_location).collect()
    }
}

/// Wraps `command`, whose environment must be explicit. `nsenter` replaces itself with the program,
/// so signals reach that.
fn wrap_for_host(command: &Command, host: &Host) -> Command {
    let (command, mut wrapper) = (command.as_std(), Command::new("nsenter"));
    wrapper.arg(host.format_namespace_flag()).arg(command.get_program()).args(command.get_args());
    wrapper.env_clear().envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    wrapper.current_dir(command.get_current_dir().unwrap_or(Path::new(".")));
    wrapper
}

impl ProcessGroup {
    /// `build_command` receives an index and an address, and returns a name and a command.
    fn start(
        environment: &TestEnvironment,
        kind: &'static str,
        locations: Vec<Location>,
        build_command: impl Fn(usize, &str) -> Result<(String, Command)>,
    ) -> Result<Self> {
        let mut processes = Vec::new();
        for (index, Location { address, host }) in locations.into_iter().enumerate() {
            let (name, mut command) = build_command(index, &address)?;
            if let Some(host) = &host {
                command = wrap_for_host(&command, host);
            }
            let output_path = environment.resolve_path(&format!("{name}.log"));
            let file = File::create(&output_path)?;
            command.stdout(file.try_clone()?).stderr(file);
            let process = Process::spawn(&mut command);
            processes.push(ManagedProcess { name, command, process, output_path, host });
        }
        Ok(Self { kind, processes, injected_faults: Vec::new() })
    }

    /// Starts processes that are each a coordinator in its own zone, with two replicas of all data.
    pub fn start_foundationdb(
        environment: &TestEnvironment,
        locations: Vec<Location>,
    ) -> Result<(Self, PathBuf)> {
        let addresses = Vec::from_iter(locations.iter().map(|location| &*location.address));
        let cluster_file =
            environment.write_file("fdb.cluster", format!("chaos:chaos@{}", addresses.join(",")));
        let group = Self::start(environment, FDBSERVER, locations, |index, address| {
            let zone = format!("zone{index}");
            std::fs::create_dir(environment.resolve_path(&zone))?;
            let mut command = environment.build_isolated_command(FDBSERVER);
            command
                .current_dir(environment.resolve_path(&zone))
                .arg("--cluster-file")
                .arg(&cluster_file);
            command.args(["--public-address", address, "--datadir", "data", "--logdir", "."]);
            command.args(["--locality-zoneid", &zone, "--locality-machineid", &zone]);
            command.args(["--memory", "2GiB", "--cache-memory", "128MiB"]);
            command.args(["--knob-min-available-space-ratio", "0.001"]);
            Ok((zone, command))
        })?;
        fdb::configure_database(&cluster_file, "new double ssd");
        Ok((group, cluster_file))
    }

    pub fn start_servers(environment: &TestEnvironment, locations: Vec<Location>) -> Result<Self> {
        Self::start(environment, "server", locations, |index, address| {
            let mut command = environment.build_command(&["serve", "--listen", address]);
            command.env("CHAOS_KEY", TOKEN);
            Ok((format!("server{index}"), command))
        })
    }

    /// Starts workers that take turns at the languages, and initially connect to different servers.
    pub fn start_workers(
        environment: &TestEnvironment,
        locations: Vec<Location>,
        server_addresses: &[String],
        options: &Options,
    ) -> Result<Self> {
        // The variable lets a prebuilt program use the SDKs of another checkout.
        let package_directory = std::env::var_os("CARGO_MANIFEST_DIR")
            .unwrap_or_else(|| env!("CARGO_MANIFEST_DIR").into());
        let repository = Path::new(&package_directory).join("..");
        Self::start(environment, "worker", locations, |index, _| {
            let language = options.workers[index % options.workers.len()];
            let build_script_command = |interpreter: &Path, name: &str| {
                let mut command = environment.build_isolated_command(interpreter);
                command.arg(repository.join("tests/conformance").join(name));
                command
            };
            let mut command = match language {
                Language::Rust => environment.build_program_command("test_worker"),
                Language::Python => {
                    let interpreter = repository.join("sdk/python/.venv/bin/python");
                    ensure!(interpreter.exists(), "Python workers need `sdk/python/develop`");
                    build_script_command(&interpreter, "chaos_worker.py")
                }
                Language::Typescript => {
                    let mut command = build_script_command(Path::new("node"), "chaos_worker.mts");
                    // By default V8 enlarges its young generation at an unpredictable time, which a
                    // soak cannot distinguish from a leak.
                    command.env("NODE_OPTIONS", "--max-semi-space-size=4");
                    command
                }
            };
            let name = format!("{language:?}{index}").to_lowercase();
            command.arg(rotate_addresses(server_addresses, index).join(",")).arg(&name);
            command.args([options.lease.as_millis().to_string(), language.format_function_name()]);
            command.env("RUNLOG_TOKEN", TOKEN);
            Ok((name, command))
        })
    }

    /// Lists the name and the id of each running process.
    pub fn list_processes(&self) -> impl Iterator<Item = (String, u32)> {
        let processes = self.processes.iter();
        processes.filter_map(|managed| Some((managed.name.clone(), managed.process.0.id()?)))
    }

    /// Waits until every process has printed `text`. Fails if one exits first.
    pub async fn wait_for_output(&mut self, text: &str) -> Result<()> {
        let lacks_text =
            |managed: &ManagedProcess| find_output_lines(&managed.output_path, text).is_empty();
        while self.processes.iter().any(lacks_text) {
            self.check_processes()?;
            sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }

    /// Injects `fault` into the process at `index`, and reverts it after `duration`.
    pub async fn inject_fault(
        &mut self,
        index: usize,
        fault: Fault,
        duration: Duration,
    ) -> Result<()> {
        self.check_processes()?;
        self.injected_faults.push(fault);
        let process_count = self.processes.len();
        let managed_process = &mut self.processes[index % process_count];
        let host = managed_process.host.as_ref().context("a partition needs a host");
        match fault {
            Fault::Kill => managed_process.process.kill().await,
            Fault::Partition { peers } => host?.disconnect(peers)?,
            Fault::Freeze => managed_process.process.suspend(),
        }
        sleep(duration).await;
        match fault {
            Fault::Kill => managed_process.process = Process::spawn(&mut managed_process.command),
            Fault::Freeze => managed_process.process.resume(),
            Fault::Partition { .. } => managed_process.host.iter().try_for_each(Host::reconnect)?,
        }
        Ok(())
    }

    /// Injects faults into one process at a time, some longer than `lease`, while `should_continue`
    /// returns true.
    pub async fn inject_random_faults(
        &mut self,
        mut rng: StdRng,
        (lease, mean_interval): (Duration, Duration),
        should_continue: impl Fn() -> bool,
    ) -> Result<()> {
        while should_continue() {
            let fault_count = if self.processes[0].host.is_some() { 5 } else { 3 };
            let (fault, max_lease_ratio) = match rng.random_range(0..fault_count) {
                0 | 1 => (Fault::Kill, 0.25),
                2 => (Fault::Freeze, 1.5),
                3 => (Fault::Partition { peers: ALL_PEERS }, 1.5),
                _ => (Fault::Partition { peers: rng.random_range(1..ALL_PEERS) }, 1.5),
            };
            let duration = lease.mul_f64(rng.random_range(0.0..max_lease_ratio));
            self.inject_fault(rng.random_range(0..self.processes.len()), fault, duration).await?;
            sleep(mean_interval.mul_f64(rng.random_range(0.5..1.5))).await;
        }
        Ok(())
    }

    /// Fails if a process has panicked or exited unexpectedly. An `fdbserver` that exits is
    /// restarted instead.
    pub fn check_processes(&mut self) -> Result<()> {
        for ManagedProcess { name, command, process, output_path, .. } in &mut self.processes {
            let panics = find_output_lines(output_path, "panicked at");
            ensure!(panics.is_empty(), "{name} printed: {panics:?}");
            if let Some(status) = process.0.try_wait()? {
                let lines = read_lines(output_path);
                let output = lines[lines.len().saturating_sub(20)..].join("\n");
                ensure!(self.kind == FDBSERVER, "{name} ended with {status}:\n{output}");
                *process = Process::spawn(command);
            }
        }
        Ok(())
    }
}

fn find_output_lines(output_path: &Path, text: &str) -> Vec<String> {
    read_lines(output_path).into_iter().filter(|line| line.contains(text)).collect()
}

/// Returns `addresses` rotated left by `offset`.
pub fn rotate_addresses(addresses: &[String], offset: usize) -> Vec<String> {
    addresses.iter().cycle().skip(offset).take(addresses.len()).cloned().collect()
}
