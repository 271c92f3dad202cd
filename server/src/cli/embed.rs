//! `runlog embed`: the embedded store, as the child process of a program that uses an SDK.
//!
//! The first line of standard output is the URL to connect to, or else the output is an error. The
//! URL stays valid when another process locks or releases the data directory. SIGTERM drains, and
//! the end of standard input stops at once, so that the server does not outlive a killed parent.
//!
//! For tests, the input line `skip-time [MAX_MS]` moves the clock to the next timer if no work is in
//! progress. The reply is `busy SKIPPED_MS`, or `idle` if there is neither work nor time to skip.

use std::{
    convert::Infallible,
    io::{self, Write},
    process::ExitCode,
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use runlog_api::http::ListenerService;
use runlog_sdk::shutdown_signal;
use tempfile::TempDir;
use tokio::{net::UnixListener, runtime::Handle, sync::oneshot};
use tokio_stream::wrappers::UnixListenerStream;
use tokio_util::sync::CancellationToken;

use super::{
    INTERRUPT_GRACE,
    args::GlobalArgs,
    local_server::{self, LocalConnection},
    target::StoreLocation,
};
use crate::{
    listener::{build_server, erase_io_type, serve_connections},
    node::ExecutionScope,
};

/// Half of the cores, since the program that has started this server is also its worker.
pub fn count_threads() -> usize {
    thread::available_parallelism().map_or(1, |count| count.get().div_ceil(2))
}

pub async fn run_embedded(globals: &GlobalArgs) -> Result<ExitCode> {
    let shutdown = shutdown_signal()?;
    let (connection, _socket_directory) = match start_listening(globals).await {
        Ok(started) => started,
        Err(error) => {
            writeln!(io::stdout(), "{error:#}")?;
            return Ok(ExitCode::FAILURE);
        }
    };
    let (end_of_input, input_ended) = oneshot::channel();
    let (controlled, runtime) = (connection.clone(), Handle::current());
    // Tokio's own reader cannot be cancelled, and would delay the exit.
    thread::spawn(move || end_of_input.send(read_commands(&controlled, &runtime)));
    let drain = async {
        shutdown.await;
        connection.close(INTERRUPT_GRACE).await;
    };
    tokio::select! {
        () = drain => {}
        result = input_ended => {
            connection.close(Duration::ZERO).await;
            result??;
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn start_listening(globals: &GlobalArgs) -> Result<(Arc<LocalConnection>, TempDir)> {
    let config = globals.load_config()?;
    let StoreLocation::Directory(directory) = globals.resolve_store_location()? else {
        bail!("a program reaches FoundationDB through `runlog serve`: set RUNLOG_SERVER");
    };
    ensure!(
        !local_server::has_other_config(&directory, &config).await,
        "the runlog process that has locked {} has another configuration than this program: \
         restart that process, or wait until it has ended",
        directory.display()
    );
    let connection = LocalConnection::new(directory, config, ExecutionScope::All);
    connection.connect().await?;

    let socket_directory = local_server::create_socket_directory()?;
    let socket = std::path::absolute(socket_directory.path().join("socket"))?;
    let listener = UnixListener::bind(&socket)
        .with_context(|| format!("cannot listen on {}", socket.display()))?;
    let target = connection.clone();
    let proxy = ListenerService::new(tower::service_fn(move |request| {
        let response = target.clone().send_request(request);
        async { Ok::<_, Infallible>(response.await.unwrap_or_else(tonic::Status::into_http)) }
    }));
    let connections = erase_io_type(UnixListenerStream::new(listener));
    tokio::spawn(serve_connections(build_server(), proxy, connections, CancellationToken::new()));
    writeln!(io::stdout(), "unix://{}", socket.display())?;
    Ok((connection, socket_directory))
}

fn read_commands(connection: &LocalConnection, runtime: &Handle) -> Result<()> {
    for line in io::stdin().lines() {
        let line = line?;
        let max_ms = match Vec::from_iter(line.split_whitespace())[..] {
            ["skip-time"] => None,
            ["skip-time", number] => {
                Some(number.parse().with_context(|| format!("invalid MAX_MS in {line:?}"))?)
            }
            _ => bail!("unknown command {line:?}"),
        };
        match runtime.block_on(connection.skip_time(max_ms))? {
            Some(skipped_ms) => writeln!(io::stdout(), "busy {skipped_ms}")?,
            None => writeln!(io::stdout(), "idle")?,
        }
    }
    Ok(())
}
