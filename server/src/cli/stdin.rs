//! The lines of standard input, which a chat and its prompts share.

use std::{io, sync::LazyLock, thread};

use anyhow::{Context, Result};
use rustix::termios::{QueueSelector, tcflush};
use tokio::sync::{Mutex, mpsc};

/// A detached thread reads them, since a terminal read cannot be cancelled. It starts at first use,
/// so that a command that needs no input reads none.
static LINES: LazyLock<Mutex<mpsc::Receiver<io::Result<String>>>> = LazyLock::new(|| {
    let (sender, receiver) = mpsc::channel(1);
    thread::spawn(move || io::stdin().lines().try_for_each(|line| sender.blocking_send(line)));
    Mutex::new(receiver)
});

/// Returns the next line, trimmed, or `None` at the end of input. It is cancel-safe.
pub async fn read_line() -> Result<Option<String>> {
    let line = LINES.lock().await.recv().await.transpose().context("standard input")?;
    Ok(line.map(|line| line.trim_start_matches('\u{feff}').trim().into()))
}

/// Discards what has been typed and not yet read.
pub fn discard_typed_input() {
    tcflush(io::stdin(), QueueSelector::IFlush).ok();
    if let Ok(mut lines) = LINES.try_lock() {
        while lines.try_recv().is_ok() {}
    }
}
