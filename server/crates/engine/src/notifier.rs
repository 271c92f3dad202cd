//! Notifies a run's watchers and waiters of this server's commits, so that they get deltas and
//! outcomes without a read. The store remains the source of truth: a receiver that lags reads it.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use runlog_kernel::state::keys::RunKey;
use tokio::sync::broadcast;

/// How many notifications a receiver may lag behind.
const CHANNEL_CAPACITY: usize = 4;

#[derive(Clone)]
pub struct Notifier<T>(Arc<Mutex<HashMap<RunKey, broadcast::Sender<T>>>>);

/// Receives the notifications for one run that are published after its creation.
pub struct Receiver<T> {
    notifier: Notifier<T>,
    run: RunKey,
    receiver: Option<broadcast::Receiver<T>>,
}

impl<T: Clone> Notifier<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn subscribe(&self, run: RunKey) -> Receiver<T> {
        let mut senders = self.0.lock();
        let sender =
            senders.entry(run.clone()).or_insert_with(|| broadcast::Sender::new(CHANNEL_CAPACITY));
        Receiver { notifier: self.clone(), run, receiver: Some(sender.subscribe()) }
    }

    pub fn is_watched(&self, run: &RunKey) -> bool {
        self.0.lock().contains_key(run)
    }

    pub fn publish(&self, run: &RunKey, notification: T) {
        self.0.lock().get(run).map(|sender| sender.send(notification).is_ok());
    }
}

impl<T: Clone> Receiver<T> {
    /// Returns `None` if the receiver lagged and missed notifications.
    pub async fn recv(&mut self) -> Option<T> {
        self.receiver.as_mut()?.recv().await.ok()
    }
}

impl<T> Drop for Receiver<T> {
    fn drop(&mut self) {
        let mut senders = self.notifier.0.lock();
        self.receiver = None;
        if senders.get(&self.run).is_some_and(|sender| sender.receiver_count() == 0) {
            senders.remove(&self.run);
        }
    }
}
