//! A stdio MCP server's process, and its diagnostics after it exits.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{StreamExt, stream};
use parking_lot::Mutex;
use runlog_sdk::payload_memory::{Reservation, Stage};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    process::{ChildStdin, ChildStdout},
    time::timeout,
};
use tokio_util::{
    io::{ReaderStream, StreamReader},
    sync::CancellationToken,
    task::AbortOnDropHandle,
};

use crate::process::{Process, Program, StderrTail};

/// How long to wait for an unresponsive server to exit and finish writing to standard error.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);
const READ_BUFFER_BYTES: usize = 64 << 10;

/// Dropping it kills the process.
pub struct Subprocess {
    pub stderr: StderrTail,
    input: CountingStdin,
    exit_token: CancellationToken,
    _supervisor: AbortOnDropHandle<()>,
}

impl Subprocess {
    /// Also returns its standard output and input.
    pub fn start(
        program: &Program,
    ) -> anyhow::Result<(Self, impl AsyncRead + Unpin + use<>, CountingStdin)> {
        let Process { mut child, stdin, stdout, stderr: stderr_pipe, group } = program.spawn(&[])?;
        let (stderr, exit_token) = (StderrTail::default(), CancellationToken::new());
        let (stderr_tail, supervisor_token) = (stderr.clone(), exit_token.clone());
        let supervisor = tokio::spawn(async move {
            let wait_for_child = async move {
                let _ = child.wait().await;
                // Kill its descendants, which would keep its pipes open and hide its exit.
                drop(group);
            };
            tokio::join!(wait_for_child, stderr_tail.capture_stderr(stderr_pipe));
            supervisor_token.cancel();
        });
        let _supervisor = AbortOnDropHandle::new(supervisor);
        let input = CountingStdin(Arc::new(Mutex::new((stdin, 0))));
        Ok((
            Self { stderr, input: input.clone(), exit_token, _supervisor },
            limit_memory(stdout),
            input,
        ))
    }

    pub fn has_exited(&self) -> bool {
        self.exit_token.is_cancelled()
    }

    /// Waits up to `EXIT_TIMEOUT`, and returns whether the process has exited.
    pub async fn wait_for_exit(&self) -> bool {
        timeout(EXIT_TIMEOUT, self.exit_token.cancelled()).await.is_ok()
    }

    /// Returns the number of bytes written to its standard input.
    pub fn get_written_bytes(&self) -> u64 {
        self.input.0.lock().1
    }

    /// Whether the process exits with all input after `offset` still unread in its pipe. A call
    /// sent while the server was exiting is then known not to have run.
    pub async fn exits_without_reading_past(&self, offset: u64) -> bool {
        self.wait_for_exit().await && {
            let (pipe, written_bytes) = &*self.input.0.lock();
            rustix::io::ioctl_fionread(pipe)
                .is_ok_and(|unread_bytes| *written_bytes <= offset + unread_bytes)
        }
    }
}

/// Applies backpressure: reads a long line only as payload memory becomes available.
fn limit_memory(stdout: ChildStdout) -> impl AsyncRead + Unpin {
    let state = (
        ReaderStream::with_capacity(stdout, READ_BUFFER_BYTES),
        Reservation::new(Stage::TaskOutput),
    );
    let chunks = stream::unfold(state, |(mut chunks, mut reservation)| async move {
        let chunk = chunks.next().await?;
        match &chunk {
            Ok(bytes) if !bytes.contains(&b'\n') => reservation.grow(bytes.len()).await,
            _ => reservation = Reservation::new(Stage::TaskOutput),
        }
        Some((chunk, (chunks, reservation)))
    });
    StreamReader::new(Box::pin(chunks.fuse()))
}

/// A pipe, and the number of bytes written to it. One lock covers a write and its count: otherwise
/// a server could read a call, execute it and exit before the call was counted.
#[derive(Clone)]
pub struct CountingStdin(Arc<Mutex<(ChildStdin, u64)>>);

impl AsyncWrite for CountingStdin {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let (pipe, written_bytes) = &mut *self.0.lock();
        let length = ready!(Pin::new(pipe).poll_write(cx, bytes))?;
        *written_bytes += length as u64;
        Poll::Ready(Ok(length))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().0).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        self.poll_flush(cx)
    }
}
