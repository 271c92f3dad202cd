//! Joins the writes of one connection's streams.
//!
//! An HTTP/2 stream that sends a message wakes its connection's task, and tokio runs that task
//! next. So a burst of small messages on many streams costs one system call for each.

use std::{
    io::{IoSlice, Result},
    pin::Pin,
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// A write that follows the previous one within this time is part of a burst.
const BURST_INTERVAL: Duration = Duration::from_micros(100);
/// A longer write is not deferred, since its system call is a small part of its cost.
const MAX_DEFERRED_BYTES: usize = 256;

/// Defers each small write of a burst until the tasks that are ready have run. The caller then
/// repeats the write, with the messages of those tasks appended. It sets no timer.
pub struct CoalescingIo<T> {
    io: T,
    /// Taken when a write is deferred, so that its repetition proceeds.
    last_write_at: Option<Instant>,
}

impl<T> CoalescingIo<T> {
    pub fn new(io: T) -> Self {
        Self { io, last_write_at: None }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for CoalescingIo<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        buf: &mut ReadBuf,
    ) -> Poll<Result<()>> {
        Pin::new(&mut self.io).poll_read(cx, buf)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for CoalescingIo<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context, buf: &[u8]) -> Poll<Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
        bufs: &[IoSlice],
    ) -> Poll<Result<usize>> {
        let is_burst = self
            .last_write_at
            .take()
            .is_some_and(|last_write_at| last_write_at.elapsed() < BURST_INTERVAL);
        if is_burst && bufs.iter().map(|buf| buf.len()).sum::<usize>() <= MAX_DEFERRED_BYTES {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        let result = ready!(Pin::new(&mut self.io).poll_write_vectored(cx, bufs));
        self.last_write_at = Some(Instant::now());
        Poll::Ready(result)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn a_small_write_of_a_burst_is_deferred_once() {
        let (mut io, cx) = (CoalescingIo::new(Vec::new()), &mut Context::from_waker(Waker::noop()));
        // A time in the future is within the burst, however slow the test is.
        let burst_time = Some(Instant::now() + Duration::from_secs(3600));
        io.last_write_at = burst_time;
        assert!(Pin::new(&mut io).poll_write(cx, b"a").is_pending());
        assert!(Pin::new(&mut io).poll_write(cx, b"ab").is_ready());
        assert_eq!(io.io, b"ab");
        io.last_write_at = burst_time;
        assert!(Pin::new(&mut io).poll_write(cx, &[0; MAX_DEFERRED_BYTES + 1]).is_ready());
    }
}
