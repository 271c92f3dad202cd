//! Polls the sockets of streamed replies at an interval that grows with their number.
//!
//! Each read of a socket costs a system call, a TCP acknowledgement and the wakeup of several
//! tasks, however little it returns. So these sockets are registered with separate I/O drivers that
//! sleep between polls, and a busy server reads several tokens at once. No task runs on them.

use std::{
    future::{self, poll_fn},
    io,
    sync::{
        OnceLock,
        atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use futures::FutureExt;
use reqwest::ClientBuilder;
use tokio::runtime::{Builder, Handle};
use tower::util::MapFutureLayer;

const INTERVAL_PER_STREAM: Duration = Duration::from_micros(125);
const MAX_INTERVAL: Duration = Duration::from_millis(50);
/// The drivers poll at different times, so that the work does not arrive all at once.
const DRIVER_COUNT: u32 = 4;
/// Enough for one poll to return every ready socket.
const MAX_EVENTS_PER_POLL: usize = 8192;

static STREAM_COUNT: AtomicU32 = AtomicU32::new(0);

/// Counts as one open stream until it is dropped.
pub struct OpenStream(());

impl OpenStream {
    pub fn new() -> Self {
        STREAM_COUNT.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        STREAM_COUNT.fetch_sub(1, Relaxed);
    }
}

/// Makes `builder` register its connections with the drivers, which the first call starts.
pub fn poll_at_intervals(builder: ClientBuilder) -> Result<ClientBuilder, String> {
    static DRIVERS: OnceLock<io::Result<Vec<Handle>>> = OnceLock::new();
    static CONNECTION_COUNT: AtomicUsize = AtomicUsize::new(0);
    let drivers = DRIVERS.get_or_init(|| {
        let epoch = Instant::now();
        (0..DRIVER_COUNT).map(|index| start_driver(index, epoch)).collect()
    });
    let drivers =
        drivers.as_ref().map_err(|error| format!("cannot start an I/O driver: {error}"))?;
    Ok(builder.connector_layer(MapFutureLayer::new(move |connect| {
        run_with_driver(connect, &drivers[CONNECTION_COUNT.fetch_add(1, Relaxed) % drivers.len()])
    })))
}

/// Runs `future` in the current task. The sockets that it creates belong to `driver`.
fn run_with_driver<F: Future>(
    future: F,
    driver: &'static Handle,
) -> impl Future<Output = F::Output> {
    let mut future = Box::pin(future);
    poll_fn(move |cx| {
        let _context = driver.enter();
        future.poll_unpin(cx)
    })
}

fn start_driver(index: u32, epoch: Instant) -> io::Result<Handle> {
    let runtime = Builder::new_current_thread()
        .enable_all()
        .max_io_events_per_tick(MAX_EVENTS_PER_POLL)
        .on_thread_park(move || {
            thread::sleep(compute_delay(index, STREAM_COUNT.load(Relaxed), epoch.elapsed()))
        })
        .build()?;
    let handle = runtime.handle().clone();
    let run_driver = move || runtime.block_on(future::pending::<()>());
    thread::Builder::new().name("runlog-streams".into()).spawn(run_driver)?;
    Ok(handle)
}

/// Returns the time from `elapsed` to the next poll of the driver `index`.
fn compute_delay(index: u32, stream_count: u32, elapsed: Duration) -> Duration {
    let interval = (INTERVAL_PER_STREAM * stream_count.max(1)).min(MAX_INTERVAL);
    let phase = (elapsed + interval * index / DRIVER_COUNT).as_nanos() % interval.as_nanos();
    interval - Duration::from_nanos_u128(phase)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_grows_with_the_stream_count_and_differs_by_driver() {
        let list_delays = |stream_count| {
            let compute = |index| compute_delay(index, stream_count, Duration::from_secs(1));
            [0, 1, 2, 3].map(|index| compute(index).as_micros())
        };
        assert_eq!(list_delays(0), list_delays(1));
        assert_eq!(list_delays(8), [1_000, 750, 500, 250]);
        assert_eq!(list_delays(u32::MAX), [50_000, 37_500, 25_000, 12_500]);
    }
}
