//! Wakes the worker's thread once for each iteration of a foreign event loop.
//!
//! A wakeup for each result would make the two threads alternate, and would send the results of one
//! batch in many messages and commits.

use std::{mem, sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::Notify, time::timeout};

/// Bounds the delay of a result if other code blocks the event loop before its flush.
const DEFERRAL_DURATION: Duration = Duration::from_millis(10);

type Wakeup = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Wakeups {
    /// `None` unless a task exists that performs them.
    deferred: Mutex<Option<Vec<Wakeup>>>,
    flush_requested: Notify,
}

/// Performs the remaining wakeups when it is dropped, also by a runtime that shuts down.
struct Deferral(Arc<Wakeups>);

impl Deferral {
    async fn serve_flushes(self) {
        loop {
            self.0.flush_requested.notified().await;
            let wakeups = self.0.deferred.lock().as_mut().map(mem::take);
            wakeups.into_iter().flatten().for_each(|wake| wake());
        }
    }
}

impl Drop for Deferral {
    fn drop(&mut self) {
        let wakeups = self.0.deferred.lock().take();
        wakeups.into_iter().flatten().for_each(|wake| wake());
    }
}

impl Wakeups {
    /// Defers wakeups for `DEFERRAL_DURATION`, unless they are deferred already.
    pub fn start_deferral(self: &Arc<Self>, runtime: &Handle) {
        let mut deferred = self.deferred.lock();
        if deferred.is_none() {
            *deferred = Some(Vec::new());
            drop(deferred);
            let deferral = Deferral(self.clone());
            runtime.spawn(async { timeout(DEFERRAL_DURATION, deferral.serve_flushes()).await });
        }
    }

    /// Calls `wake` at the next flush, or at once if no deferral is in progress.
    pub fn schedule_wakeup(&self, wake: impl FnOnce() + Send + 'static) {
        if let Some(deferred) = &mut *self.deferred.lock() {
            return deferred.push(Box::new(wake));
        }
        wake();
    }

    pub fn flush(&self) {
        if self.deferred.lock().as_ref().is_some_and(|deferred| !deferred.is_empty()) {
            self.flush_requested.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{sync::oneshot, time::Instant};

    use super::*;

    async fn measure_delay(wakeups: &Wakeups, should_flush: bool) -> Duration {
        let (started_at, (sender, receiver)) = (Instant::now(), oneshot::channel());
        wakeups.schedule_wakeup(move || sender.send(()).unwrap());
        if should_flush {
            wakeups.flush();
        }
        receiver.await.unwrap();
        started_at.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn wakeup_waits_for_a_flush_or_the_end_of_the_deferral() {
        let wakeups = Arc::<Wakeups>::default();
        assert_eq!(measure_delay(&wakeups, false).await, Duration::ZERO);
        wakeups.start_deferral(&Handle::current());
        assert_eq!(measure_delay(&wakeups, true).await, Duration::ZERO);
        assert_eq!(measure_delay(&wakeups, true).await, Duration::ZERO);
        assert_eq!(measure_delay(&wakeups, false).await, DEFERRAL_DURATION);
        assert_eq!(measure_delay(&wakeups, false).await, Duration::ZERO);
    }

    #[test]
    fn runtime_that_shuts_down_performs_the_deferred_wakeups() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let (wakeups, (sender, mut receiver)) = (Arc::<Wakeups>::default(), oneshot::channel());
        wakeups.start_deferral(runtime.handle());
        wakeups.schedule_wakeup(move || sender.send(()).unwrap());
        assert!(receiver.try_recv().is_err());
        drop(runtime);
        assert_eq!(receiver.try_recv(), Ok(()));
    }
}
