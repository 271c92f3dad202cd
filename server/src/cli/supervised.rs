//! Starts this process's server. A server failure terminates the process.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering::SeqCst},
};

use anyhow::{Error, Result};
use runlog_common::kv::Store;
use runlog_config::Config;
use runlog_engine::Environment;
use tokio::sync::SetOnce;

use super::file_limit::raise_open_file_limit;
use crate::node::{ExecutionScope, Node};

/// Global, since a command can start a server at any time by taking over a data directory.
static FAILURE: SetOnce<String> = SetOnce::const_new();
/// How far the virtual time of an SDK's test is ahead of the system's clock.
pub static CLOCK_OFFSET_MS: AtomicU64 = AtomicU64::new(0);

pub async fn start_node(
    store: Arc<dyn Store>,
    config: Arc<Config>,
    scope: ExecutionScope,
) -> Result<Node> {
    raise_open_file_limit();
    let environment = Environment::default();
    let clock = environment.clock;
    let clock = Box::new(move || clock() + CLOCK_OFFSET_MS.load(SeqCst));
    let node =
        Node::start_with_environment(Environment { clock, ..environment }, store, config, scope)
            .await?;
    let failure = node.wait_for_failure();
    tokio::spawn(async move { failure.await.map(|cause| FAILURE.set(cause)) });
    Ok(node)
}

/// Runs `command`, unless a server that it has started fails first.
pub async fn run_until_failure<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::select! {
        biased;
        cause = FAILURE.wait() => Err(Error::msg(cause)),
        result = command => result,
    }
}
