//! Wakes an event loop from Rust threads.

use std::{
    io::{self, Read, Write},
    os::{
        fd::{AsRawFd, RawFd},
        unix::net::UnixStream,
    },
    sync::Arc,
};

pub struct Waker(Arc<SocketPair>);

struct SocketPair {
    reader: UnixStream,
    writer: UnixStream,
}

impl Waker {
    /// Also returns the function that makes the descriptor readable.
    pub fn new() -> io::Result<(Self, impl Fn() + Send + Sync + 'static)> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        writer.set_nonblocking(true)?;
        let sockets = Arc::new(SocketPair { reader, writer });
        // A write fails only if the socket is full, and then it is readable already.
        Ok((Self(sockets.clone()), move || drop((&sockets.writer).write(&[0]))))
    }

    pub fn get_descriptor(&self) -> RawFd {
        self.0.reader.as_raw_fd()
    }

    /// Call it before emptying a queue, so that an item which arrives meanwhile wakes the loop.
    pub fn reset(&self) {
        drop((&self.0.reader).read(&mut [0; 256]));
    }
}
