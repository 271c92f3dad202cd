//! A private network in which each process has its own namespace, so that it can be partitioned.
//!
//! The test first moves itself to a new network namespace, so the machine's network is unaffected.

use std::{
    env,
    net::Ipv4Addr,
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::process::get_program_path;

/// Set in the process that `enter_private_network` has started.
const IS_PRIVATE_VARIABLE: &str = "RUNLOG_CHAOS_IS_PRIVATE_NETWORK";
/// The address of the bridge, which the test's clients use.
const CLIENT_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 77, 0, 1);
/// No interface has this address, so frames that are sent to it are dropped without an error.
const UNUSED_MAC_ADDRESS: &str = "02:00:00:00:00:00";
/// Three `fdbserver` processes, three servers and four workers.
pub const HOST_COUNT: u8 = 10;
/// In a set of peers, bit 0 is the test's clients and bit `n` is host `n - 1`.
pub const ALL_PEERS: u16 = (2 << HOST_COUNT) - 1;

/// Replaces this process with a copy in new user and network namespaces, unless it is that copy.
/// The copy uses the paths of the `programs` that have been built.
pub fn enter_private_network(programs: &[&str]) -> Result<()> {
    if env::var_os(IS_PRIVATE_VARIABLE).is_some() {
        return Ok(());
    }
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--net"])
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1));
    command.envs(
        programs.iter().map(|name| (format!("CARGO_BIN_EXE_{name}"), get_program_path(name))),
    );
    Err(command.env(IS_PRIVATE_VARIABLE, "1").exec()).context("cannot run `unshare`")
}

/// Runs the `ip` commands in `script`, in the namespace of `host` or else in this process's.
fn run_ip_script(host: Option<&Host>, script: &str) -> Result<()> {
    let mut command = Command::new("sh");
    if let Some(host) = host {
        command = Command::new("nsenter");
        command.args([&host.format_namespace_flag(), "sh"]);
    }
    let output = command.args(["-c", r#"echo "$0" | ip -batch -"#, script]).output()?;
    ensure!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(())
}

fn get_peer_address(peer_index: u8) -> Ipv4Addr {
    Ipv4Addr::from_bits(CLIENT_ADDRESS.to_bits() + u32::from(peer_index))
}

/// A network namespace that is connected to the bridge.
pub struct Host {
    pub address: Ipv4Addr,
    /// Keeps the namespace while its process restarts. It exits when its standard input is closed.
    holder: Child,
}

/// Creates the bridge and `HOST_COUNT` hosts.
pub fn create_hosts() -> Result<Vec<Host>> {
    ensure!(env::var_os(IS_PRIVATE_VARIABLE).is_some(), "only the program `chaos` can partition");
    let script = format!(
        "link set dev lo up
         link add name hub type bridge
         address add {CLIENT_ADDRESS}/24 dev hub
         link set dev hub up"
    );
    run_ip_script(None, &script)?;
    (1..=HOST_COUNT).map(Host::create).collect()
}

impl Host {
    fn create(peer_index: u8) -> Result<Self> {
        let mut command = Command::new("unshare");
        command.args(["--net", "sh", "-c", "echo; exec cat"]);
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        // The line is printed once the namespace exists.
        let mut stdout = holder.stdout.take().context("the holder has no output")?;
        std::io::Read::read_exact(&mut stdout, &mut [0]).context("`unshare --net` failed")?;
        let host = Self { address: get_peer_address(peer_index), holder };
        let (pid, address) = (host.holder.id(), host.address);
        let hub_script = format!(
            "link add name port{peer_index} type veth peer name eth0 netns {pid}
             link set dev port{peer_index} master hub up"
        );
        let host_script =
            format!("link set dev lo up\naddress add {address}/24 dev eth0\nlink set dev eth0 up");
        run_ip_script(None, &hub_script)?;
        run_ip_script(Some(&host), &host_script).map(|()| host)
    }

    /// The flag with which `nsenter` runs a program on this host.
    pub fn format_namespace_flag(&self) -> String {
        format!("--net=/proc/{}/ns/net", self.holder.id())
    }

    /// Drops the packets that this host sends to `peers`. It still receives theirs.
    pub fn disconnect(&self, peers: u16) -> Result<()> {
        let peer_indexes = (0..=HOST_COUNT).filter(|index| (peers >> index) & 1 == 1);
        let commands = peer_indexes.map(get_peer_address).map(|peer| {
            format!("neighbor replace {peer} lladdr {UNUSED_MAC_ADDRESS} dev eth0 nud permanent")
        });
        run_ip_script(Some(self), &Vec::from_iter(commands).join("\n"))
    }

    pub fn reconnect(&self) -> Result<()> {
        run_ip_script(Some(self), "neighbor flush dev eth0 nud permanent")
    }
}
