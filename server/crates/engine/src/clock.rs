//! The wall clock, and how far it has been stepped since the server started.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use runlog_common::Millis;
use tokio::time::Instant;

/// A smaller difference from the monotonic clock is drift, or a delay between reading the two.
const MIN_STEP_MS: u64 = 1_000;

pub struct Clock {
    read_wall_clock: Box<dyn Fn() -> Millis + Send + Sync>,
    started_at: (Millis, Instant),
    offset_ms: AtomicI64,
}

impl Clock {
    pub fn new(read_wall_clock: Box<dyn Fn() -> Millis + Send + Sync>) -> Self {
        let started_at = (read_wall_clock(), Instant::now());
        Self { read_wall_clock, started_at, offset_ms: AtomicI64::new(0) }
    }

    pub fn now(&self) -> Millis {
        (self.read_wall_clock)()
    }

    /// Returns the current time, and the wall clock's total offset in ms from the monotonic clock.
    pub fn read_with_offset(&self) -> (Millis, i64) {
        let (now, (wall_start, monotonic_start)) = (self.now(), self.started_at);
        let measured_offset_ms =
            now as i64 - wall_start as i64 - monotonic_start.elapsed().as_millis() as i64;
        let stored_offset_ms = self.offset_ms.load(Relaxed);
        if measured_offset_ms.abs_diff(stored_offset_ms) < MIN_STEP_MS {
            return (now, stored_offset_ms);
        }
        self.offset_ms.store(measured_offset_ms, Relaxed);
        (now, measured_offset_ms)
    }
}
