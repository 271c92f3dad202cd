//! A cluster of real processes, which are killed, frozen and partitioned under load.

mod audit;
mod load;
mod network;
mod process_group;
mod soak;

use std::{
    cell::Cell,
    fmt,
    fs::File,
    num::NonZeroU32,
    path::PathBuf,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use futures::future::{try_join, try_join_all};
use humantime::parse_duration;
use rand::{SeedableRng, rngs::StdRng};
use runlog_sdk::Client;
use serde_json::json;
use tokio::time::{sleep, timeout_at};

use self::{
    audit::Audit,
    load::{ObservedRun, generate_load},
    process_group::{FDBSERVER, Location, ProcessGroup, WORKER_COUNT, rotate_addresses},
    soak::{MemorySamples, SAMPLE_COUNT},
};
pub use self::{network::enter_private_network, process_group::Fault};
use crate::{TestEnvironment, fdb};

/// The API key of every client and worker. A server needs `auth` to listen beyond loopback.
const TOKEN: &str = "rlk_0123456789abcdef0123456789abcdef";

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Language {
    Rust,
    Python,
    Typescript,
}

impl Language {
    /// Each language has its own durable function, since SDKs log a step's result differently.
    fn format_function_name(self) -> String {
        format!("steps_{self:?}").to_lowercase()
    }
}

/// Kills and freezes servers, workers and FoundationDB under load, and checks that nothing is lost.
#[derive(clap::Parser)]
pub struct Options {
    /// One server on the embedded store, instead of three on FoundationDB
    #[arg(long)]
    pub embedded: bool,
    /// The languages of the four workers, which take them in turn
    #[arg(long, value_enum, value_delimiter = ',', default_value = "rust")]
    pub workers: Vec<Language>,
    /// Run each process in its own network namespace, and inject partitions too (Linux only)
    #[arg(long, conflicts_with = "embedded")]
    pub partitions: bool,
    /// Instead of injecting faults, run the load for this long and report each process's memory
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    pub soak: Option<Duration>,
    /// Fail if a process's memory grows by more from the second quarter of the soak to the last
    #[arg(long, value_name = "PERCENT", default_value_t = 20.0, requires = "soak")]
    pub max_growth: f64,
    /// How many runs to start while faults are injected at random
    #[arg(long, default_value_t = 10_000)]
    pub runs: usize,
    /// The maximum number of runs to start per second
    #[arg(long, default_value = "50")]
    pub rate: NonZeroU32,
    /// How many times to kill a server first, with no other fault, to measure the recovery time
    #[arg(long, default_value_t = 6)]
    pub timed_kills: usize,
    /// How many times to freeze a server first, to measure the recovery time (FoundationDB only)
    #[arg(long, default_value_t = 3)]
    pub timed_freezes: usize,
    /// The lease TTL of tools and models. Fault durations and intervals are proportional to it
    #[arg(long, default_value = "8s", value_parser = parse_duration)]
    pub lease: Duration,
    /// The seed that selects the faults. Their timing relative to the runs is not reproducible
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Fail if the chaos run has not finished in this time, not counting the soak
    #[arg(long, default_value = "30m", value_parser = parse_duration)]
    pub time_limit: Duration,
    /// Write the output of `runlog export` here
    #[arg(long, value_name = "FILE")]
    pub export: Option<PathBuf>,
}

/// The statistics of a chaos run in which every check passed.
pub struct Report {
    pub counts: std::collections::BTreeMap<String, usize>,
    /// For each timed server fault, how long it took until every run made progress again.
    pub stalls: Vec<(Fault, Duration)>,
    /// The duration of the random faults, or of the soak.
    pub duration: Duration,
    memory: Option<MemorySamples>,
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.counts.iter().try_for_each(|(label, count)| writeln!(f, "{count:>9} {label}"))?;
        for (fault, stall) in &self.stalls {
            writeln!(f, "{fault:?} of a server: every run made progress again after {stall:.2?}")?;
        }
        self.memory.iter().try_for_each(|memory| writeln!(f, "{memory}"))?;
        let phase = if self.memory.is_some() { "a soak" } else { "random faults" };
        write!(f, "{phase} for {:.0?}; verify is clean", self.duration)
    }
}

/// Its processes are killed when it is dropped, before their directories are removed.
struct Cluster {
    servers: ProcessGroup,
    workers: ProcessGroup,
    store: Option<(ProcessGroup, TestEnvironment)>,
    environment: TestEnvironment,
    addresses: Vec<String>,
    clients: Vec<Client>,
}

pub async fn run_chaos_test(options: &Options) -> Result<Report> {
    ensure!(
        options.workers.len() <= WORKER_COUNT,
        "--workers takes up to {WORKER_COUNT} languages"
    );
    let export = options.export.as_ref().map(|path| {
        File::create(path).with_context(|| format!("cannot write to {}", path.display()))
    });
    let export = export.transpose()?;
    let deadline =
        tokio::time::Instant::now() + options.time_limit + options.soak.unwrap_or_default();
    let startup = timeout_at(deadline, Cluster::start(options)).await;
    let mut cluster = startup.context("the cluster did not start within --time-limit")??;
    let result = timeout_at(deadline, run_and_audit(&mut cluster, options, export)).await;
    let result = result.context("the runs and their checks did not end within --time-limit");
    result.flatten().with_context(|| {
        let directory = cluster.environment.keep_directory().display();
        format!("the chaos run failed; its process logs and effects are in {directory}")
    })
}

async fn run_and_audit(
    cluster: &mut Cluster,
    options: &Options,
    export: Option<File>,
) -> Result<Report> {
    let (mut runs, faults) = match options.soak {
        Some(_) => Default::default(),
        None => cluster.inject_timed_server_faults(options).await?,
    };
    let (started_at, mut memory) = (Instant::now(), None);
    runs.extend(match options.soak {
        Some(duration) => {
            cluster.run_soak(options, duration, memory.insert(MemorySamples::default())).await?
        }
        None => cluster.inject_random_faults(options).await?,
    });
    let duration = started_at.elapsed();

    // The export precedes the checks, so that it exists if one fails.
    if let Some(file) = export {
        cluster.run_command("export", Some(file)).await?;
    }
    let mut audit = Audit::check_runs(&runs, &cluster.environment.read_effects()).await?;
    cluster.run_command("verify", None).await?;
    for group in cluster.process_groups() {
        group.check_processes()?;
        for fault in &group.injected_faults {
            let label = match fault {
                Fault::Kill => "killed",
                Fault::Freeze => "frozen",
                Fault::Partition { .. } => "partitioned",
            };
            *audit.counts.entry(format!("{}s {label}", group.kind)).or_default() += 1;
        }
    }
    memory.iter().try_for_each(|memory| memory.check_growth(options.max_growth))?;
    let stalls = faults
        .into_iter()
        .filter_map(|(fault, injected_at)| Some((fault, audit.measure_stall(injected_at)?)));
    Ok(Report { stalls: stalls.collect(), counts: audit.counts, duration, memory })
}

impl Cluster {
    async fn start(options: &Options) -> Result<Self> {
        let hosts = &mut if options.partitions { network::create_hosts()? } else { Vec::new() };
        // Only the servers connect to FoundationDB, and they may be another build.
        let has_other_build =
            std::env::var_os("RUNLOG_TEST_BINARY").is_some() && fdb::is_installed();
        let (environment, store) = match fdb::get_skip_reason().filter(|_| !has_other_build) {
            _ if options.embedded => (TestEnvironment::with_embedded_store(), None),
            Some(reason) => bail!("{reason}; --embedded needs no FoundationDB"),
            None => {
                let fdb_environment = TestEnvironment::with_embedded_store();
                let (group, cluster_file) = ProcessGroup::start_foundationdb(
                    &fdb_environment,
                    Location::allocate(hosts, 3),
                )?;
                (TestEnvironment::with_fdb(&cluster_file), Some((group, fdb_environment)))
            }
        };
        let scopes = ["run", "read", "approve", "define", "work", "admin", "delegate"];
        let config = json!({
            "providers": {"pseudo": {"api": "worker", "lease_ttl_s": options.lease.as_secs_f64()}},
            "auth": {"keys": {"chaos": {"key_env": "CHAOS_KEY", "tenant": "*", "scopes": scopes}}},
        });
        environment.write_file("runlog.yaml", config.to_string());
        let server_count = if options.embedded { 1 } else { 3 };
        let locations = Location::allocate(hosts, server_count);
        let addresses = Vec::from_iter(locations.iter().map(|location| location.address.clone()));
        let mut servers = ProcessGroup::start_servers(&environment, locations)?;
        servers.wait_for_output("listening on").await?;
        let locations = Location::allocate(hosts, WORKER_COUNT);
        let mut workers =
            ProcessGroup::start_workers(&environment, locations, &addresses, options)?;
        workers.wait_for_output("ready").await?;
        let connect_client = |index| {
            Ok(Client::connect_any(rotate_addresses(&addresses, index))?
                .with_token(TOKEN)
                .with_patience(options.time_limit))
        };
        let clients = (0..server_count).map(connect_client).collect::<Result<_>>()?;
        Ok(Self { servers, workers, store, environment, addresses, clients })
    }

    fn process_groups(&mut self) -> impl Iterator<Item = &mut ProcessGroup> {
        let store = self.store.as_mut().map(|(group, _)| group);
        [&mut self.servers, &mut self.workers].into_iter().chain(store)
    }

    /// Injects a fault into each server in turn. Workers fail over to the next server, so from the
    /// third fault on the target has all of them. In a cluster it stays down, and the others must
    /// take over.
    async fn inject_timed_server_faults(
        &mut self,
        options: &Options,
    ) -> Result<(Vec<ObservedRun>, Vec<(Fault, SystemTime)>)> {
        let (freeze_count, downtime) = match options.embedded {
            true => (0, Duration::ZERO),
            false => (options.timed_freezes, options.lease),
        };
        let faults =
            [vec![Fault::Kill; options.timed_kills], vec![Fault::Freeze; freeze_count]].concat();
        let is_finished = Cell::new(false);
        let injection = async {
            let mut injected_faults = Vec::new();
            for (server_index, fault) in faults.into_iter().enumerate() {
                sleep(options.lease / 2).await;
                injected_faults.push((fault, SystemTime::now()));
                self.servers.inject_fault(server_index, fault, downtime).await?;
            }
            is_finished.set(true);
            Ok(injected_faults)
        };
        let ids = (0..).map(|index| format!("timed{index}")).take_while(|_| !is_finished.get());
        try_join(generate_load(&self.clients, options, ids), injection).await
    }

    async fn inject_random_faults(&mut self, options: &Options) -> Result<Vec<ObservedRun>> {
        let (started_count, is_load_finished) = (Cell::new(0), Cell::new(false));
        let (clients, mut rng) = (self.clients.clone(), StdRng::seed_from_u64(options.seed));
        let load = async {
            let ids = (0..options.runs).map(|index| format!("run{index}"));
            let ids = ids.inspect(|_| started_count.update(|count| count + 1));
            generate_load(&clients, options, ids).await.inspect(|_| is_load_finished.set(true))
        };
        let injections = self.process_groups().map(|group| {
            let (rng, started_count, is_load_finished) =
                (StdRng::from_rng(&mut rng), &started_count, &is_load_finished);
            // No run makes progress while FoundationDB recovers, so its faults are less frequent.
            let fault_interval =
                options.lease.mul_f64(if group.kind == FDBSERVER { 2.0 } else { 0.5 });
            async move {
                group
                    .inject_random_faults(rng, (options.lease, fault_interval), || {
                        started_count.get() < options.runs
                    })
                    .await?;
                while !is_load_finished.get() {
                    group.check_processes()?;
                    sleep(Duration::from_millis(200)).await;
                }
                Ok(())
            }
        });
        Ok(try_join(load, try_join_all(injections)).await?.0)
    }

    async fn run_soak(
        &mut self,
        options: &Options,
        duration: Duration,
        memory: &mut MemorySamples,
    ) -> Result<Vec<ObservedRun>> {
        let is_finished = Cell::new(false);
        memory.interval = duration / SAMPLE_COUNT;
        let sampling = async {
            for _ in 0..SAMPLE_COUNT {
                sleep(memory.interval).await;
                for group in [&mut self.servers, &mut self.workers] {
                    group.check_processes()?;
                    for (name, pid) in group.list_processes() {
                        memory.sample_process(name, pid)?;
                    }
                }
            }
            is_finished.set(true);
            Ok(())
        };
        let ids = (0..).map(|index| format!("soak{index}")).take_while(|_| !is_finished.get());
        Ok(try_join(generate_load(&self.clients, options, ids), sampling).await?.0)
    }

    /// Runs `runlog COMMAND`, which must succeed, against the servers.
    async fn run_command(&self, name: &str, output: Option<File>) -> Result<()> {
        let mut command = self.environment.build_program_command("runlog_under_test");
        command.args([name, "--server", &self.addresses.join(","), "--token", TOKEN]);
        output.map(|file| command.stdout(file));
        ensure!(command.status().await?.success(), "`runlog {name}` failed");
        Ok(())
    }
}
