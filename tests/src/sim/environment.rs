//! The state that a whole simulation shares: the clock, the random number generator, the faults and
//! the trace.

use std::{
    fmt,
    future::poll_fn,
    ops::Range,
    pin::pin,
    sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    task::Poll,
    time::Duration,
};

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::faults::FaultConfig;

/// Milliseconds since the simulation began.
pub type Millis = u64;

pub struct Environment {
    started_at: Instant,
    rng: Mutex<StdRng>,
    pub faults: FaultConfig,
    /// Whether faults are being injected.
    pub is_injecting_faults: AtomicBool,
    trace: Option<Mutex<Vec<String>>>,
    violation: Mutex<Option<String>>,
}

impl Environment {
    pub fn new(rng: StdRng, faults: FaultConfig, is_traced: bool) -> Self {
        Self {
            started_at: Instant::now(),
            rng: Mutex::new(rng),
            faults,
            is_injecting_faults: AtomicBool::new(false),
            trace: is_traced.then(Mutex::default),
            violation: Mutex::default(),
        }
    }

    pub fn now(&self) -> Millis {
        self.started_at.elapsed().as_millis() as Millis
    }

    pub async fn sleep_until(&self, time: Millis) {
        sleep_until(self.started_at + Duration::from_millis(time)).await;
    }

    pub async fn sleep_random(&self, range: Range<Millis>) {
        sleep(Duration::from_millis(self.random_range(range))).await;
    }

    pub fn random_range(&self, range: Range<u64>) -> u64 {
        self.rng.lock().random_range(range)
    }

    pub fn choose_random<'a, T>(&self, choices: &'a [T]) -> &'a T {
        &choices[self.random_range(0..choices.len() as u64) as usize]
    }

    pub fn create_rng(&self) -> StdRng {
        StdRng::from_rng(&mut *self.rng.lock())
    }

    /// Whether a fault with this `probability` is injected now.
    pub fn should_inject_fault(&self, probability: f64) -> bool {
        probability > 0.0
            && self.is_injecting_faults.load(Relaxed)
            && self.rng.lock().random_bool(probability)
    }

    pub fn log_trace(&self, line: fmt::Arguments) {
        if let Some(trace) = &self.trace {
            trace.lock().push(format!("{:>7} {line}", self.now()));
        }
    }

    pub fn take_trace(&self) -> Vec<String> {
        self.trace.as_ref().map(|trace| std::mem::take(&mut *trace.lock())).unwrap_or_default()
    }

    /// Fails the simulation. Only the first violation is kept, since the others may follow from it.
    pub fn record_violation(&self, message: impl fmt::Display) {
        self.log_trace(format_args!("VIOLATION: {message}"));
        self.violation.lock().get_or_insert_with(|| message.to_string());
    }

    pub fn get_violation(&self) -> Option<String> {
        self.violation.lock().clone()
    }
}

/// The state of one server or worker process.
#[derive(Default)]
pub struct ProcessState {
    pub kill_token: CancellationToken,
    pub drain_token: CancellationToken,
    pub frozen_until: AtomicU64,
    /// For a server: it cannot reach the store until then.
    pub partitioned_until: AtomicU64,
}

impl ProcessState {
    /// Runs `operation` in the process: it is suspended while the process is frozen, and cancelled
    /// once it is killed.
    pub async fn run_operation<T>(
        &self,
        environment: &Environment,
        operation: impl Future<Output = T>,
    ) -> Option<T> {
        let mut operation = pin!(operation);
        loop {
            let poll_unless_frozen = poll_fn(|cx| match self.frozen_until.load(Relaxed) {
                frozen_until if frozen_until > 0 && frozen_until > environment.now() => {
                    Poll::Ready(Err(frozen_until))
                }
                _ => operation.as_mut().poll(cx).map(Ok),
            });
            tokio::select! {
                biased;
                () = self.kill_token.cancelled() => return None,
                poll_result = poll_unless_frozen => match poll_result {
                    Ok(value) => return Some(value),
                    Err(resume_time) => environment.sleep_until(resume_time).await,
                }
            }
        }
    }
}
