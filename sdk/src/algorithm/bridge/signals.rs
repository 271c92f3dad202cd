//! Pairs the signals of each type with the waits for them, oldest first.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::Json;

#[derive(Clone)]
pub(super) struct Signal {
    pub seq: u64,
    pub time_ms: u64,
    pub data: Json,
}

#[derive(Default)]
struct Queue {
    /// By seq.
    unconsumed: BTreeMap<u64, Signal>,
    waiting_handles: VecDeque<u64>,
}

#[derive(Default)]
pub(super) struct Signals {
    queues: HashMap<String, Queue>,
    /// By handle: each wait's type, and the signal that is on its way to it.
    waits: HashMap<u64, (String, Option<Signal>)>,
}

impl Signals {
    pub fn add_signal(&mut self, event_type: &str, signal: Signal) {
        self.queues.entry(event_type.into()).or_default().unconsumed.insert(signal.seq, signal);
    }

    pub fn add_wait(&mut self, event_type: &str, handle: u64) {
        self.queues.entry(event_type.into()).or_default().waiting_handles.push_back(handle);
        self.waits.insert(handle, (event_type.into(), None));
    }

    /// The oldest wait and the oldest signal of this type, if there are both.
    pub fn take_pair(&mut self, event_type: &str) -> Option<(u64, Signal)> {
        let queue = self.queues.get_mut(event_type).filter(|queue| !queue.unconsumed.is_empty())?;
        let handle = queue.waiting_handles.pop_front()?;
        let (_, signal) = queue.unconsumed.pop_first()?;
        self.waits.get_mut(&handle)?.1 = Some(signal.clone());
        Some((handle, signal))
    }

    /// Ends a wait that has not received its signal. Returns its type, or `None` if it is no wait.
    pub fn cancel_wait(&mut self, handle: u64) -> Option<String> {
        let (event_type, signal) = self.waits.remove(&handle)?;
        match signal {
            Some(signal) => self.add_signal(&event_type, signal),
            None => self.queues.get_mut(&event_type)?.waiting_handles.retain(|own| *own != handle),
        }
        Some(event_type)
    }

    /// Ends a wait that has received its signal.
    pub fn remove_wait(&mut self, handle: u64) {
        self.waits.remove(&handle);
    }
}
