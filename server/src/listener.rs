//! The HTTP server of every listener. Its connections and its service are boxed, since the server
//! is large and would be compiled once for each of their types.

use std::time::Duration;

use futures::{FutureExt, Stream, StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream};
use runlog_api::http::ListenerService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use tonic::transport::{Error, Server, server::Connected};

use crate::coalescing_io::CoalescingIo;

const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
/// The number of calls that a client may cancel before the server accepts them. Beyond it, the
/// connection is closed. A client that cancels many waits at once can exceed the library's default
/// of 20.
const MAX_EARLY_CANCELS: usize = 4_096;
/// Detects the connections of clients that have disappeared.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);

pub trait Connection: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Connection for T {}

impl Connected for Box<dyn Connection> {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

pub type Connections = BoxStream<'static, std::io::Result<Box<dyn Connection>>>;

pub fn erase_io_type(
    incoming: impl Stream<Item = std::io::Result<impl Connection + 'static>> + Send + 'static,
) -> Connections {
    incoming.map_ok(|io| Box::new(CoalescingIo::new(io)) as Box<dyn Connection>).boxed()
}

pub fn build_server() -> Server {
    Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_concurrent_streams(None)
        .http2_max_pending_accept_reset_streams(Some(MAX_EARLY_CANCELS))
        .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
}

/// Serves `connections` until `shutdown_token` is cancelled and they have closed.
pub fn serve_connections(
    server: Server,
    service: ListenerService,
    connections: Connections,
    shutdown_token: CancellationToken,
) -> BoxFuture<'static, Result<(), Error>> {
    server
        .serve_with_incoming_shutdown(service, connections, shutdown_token.cancelled_owned())
        .boxed()
}
