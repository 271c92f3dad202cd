//! `runlog serve`.

use std::{process::ExitCode, sync::Arc};

use anyhow::{Context, Result, ensure};
use runlog_config::Config;
use runlog_engine::telemetry::metrics;
use runlog_sdk::shutdown_signal;
use rustix::process::Signal;
use tokio::{
    net::{TcpListener, lookup_host},
    signal::unix::{SignalKind, signal},
};

use super::{
    args::{GlobalArgs, ServeArgs},
    file_limit::raise_open_file_limit,
    local_server::LocalServer,
    output::print_diagnostic,
    supervised::start_node,
    target::{StoreLocation, drain_unless_interrupted},
};
use crate::node::{ExecutionScope, ListenerSecurity, Node};

/// The prefix of the line that reports readiness. The server's URL follows it.
pub const READY_PREFIX: &str = "listening on ";

pub async fn run_server(globals: &GlobalArgs, args: ServeArgs) -> Result<ExitCode> {
    raise_open_file_limit();
    let ServeArgs { listen, monitor_listen, grace, .. } = args;
    // With SIGXFSZ handled, exceeding the file size limit is a store error, like a full disk,
    // instead of terminating the process.
    let _xfsz_handler = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
    // Before the slow steps, since an unhandled SIGHUP terminates the process.
    let mut hangups = signal(SignalKind::hangup())?;
    let config = globals.load_config()?;
    let security = ListenerSecurity::new(&config).await?;
    let listener = bind_listener(&listen, &config)
        .await
        .with_context(|| format!("cannot listen on {listen}"))?;
    let monitor = match monitor_listen {
        Some(address) => {
            metrics::enable_recording();
            let monitor = TcpListener::bind(&address).await;
            Some(monitor.with_context(|| format!("cannot listen on {address}"))?)
        }
        None => None,
    };
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", listener.local_addr()?);
    let serve_until_stopped = async |node: &Node, on_reload: &dyn Fn(&Config) -> Result<()>| {
        let shutdown = shutdown_signal()?;
        node.listen_tcp(listener, security.clone());
        if let Some(monitor) = monitor {
            print_diagnostic(format_args!("metrics at http://{}/metrics", monitor.local_addr()?));
            node.listen_monitor(monitor);
        }
        print_diagnostic(format_args!("{READY_PREFIX}{url}"));
        let handle_hangups = async {
            while hangups.recv().await.is_some() {
                match reload_config(globals, node, &security).await {
                    Ok(config) => finish_reload(node, on_reload(&config)).await,
                    Err(error) => print_diagnostic(format_args!(
                        "error: the reload is refused, and the previous configuration stays in \
                         force: {error:#}"
                    )),
                }
            }
            std::future::pending().await
        };
        tokio::select! {
            () = shutdown => {}
            () = handle_hangups => {}
        }
        anyhow::Ok(())
    };
    match globals.resolve_store_location()? {
        StoreLocation::Directory(path) => {
            let local_server = LocalServer::open(&path, config, ExecutionScope::All)
                .await?
                .with_context(|| {
                    let path = path.display();
                    format!("another runlog process holds {path}: stop it, or pass another --data")
                })?;
            serve_until_stopped(&local_server.node, &|config| local_server.publish_config(config))
                .await?;
            drain_unless_interrupted(local_server.drain(grace)).await?;
        }
        StoreLocation::Fdb(store) => {
            let node = start_node(store, config, ExecutionScope::All).await?;
            serve_until_stopped(&node, &|_| Ok(())).await?;
            drain_unless_interrupted(node.drain(grace)).await?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Changes nothing if it fails.
async fn reload_config(
    globals: &GlobalArgs,
    node: &Node,
    security: &ListenerSecurity,
) -> Result<Arc<Config>> {
    let config = globals.load_config()?;
    // Without this, a file that is missing for a moment would remove every rule.
    ensure!(config.digest.is_some(), "there is no runlog.yaml");
    let new_security = security.prepare_replacement(&config).await?;
    node.replace_config(config.clone()).await?;
    security.replace(&new_security);
    Ok(config)
}

async fn finish_reload(node: &Node, publish_result: Result<()>) {
    match node.store_configured_resources().await.map_err(Into::into).and(publish_result) {
        Ok(()) => print_diagnostic("reloaded the configuration"),
        Err(error) => print_diagnostic(format_args!("error: the reload is incomplete: {error:#}")),
    }
}

async fn bind_listener(listen: &str, config: &Config) -> Result<TcpListener> {
    let addresses: Vec<_> = lookup_host(listen).await?.collect();
    let is_local = addresses.iter().all(|address| address.ip().is_loopback());
    ensure!(
        is_local || config.auth.is_some(),
        "without `auth` in runlog.yaml, the server takes only a loopback address such as 127.0.0.1:7470"
    );
    if !is_local && config.tls.is_none() {
        print_diagnostic(
            "warning: without `tls` in runlog.yaml or a proxy, tokens cross the network in clear",
        );
    }
    Ok(TcpListener::bind(&*addresses).await?)
}
