//! Times single steps in the worker: from the start of one step to the start of its run's next one.

use std::{collections::HashMap, time::Instant};

use parking_lot::Mutex;

/// Records nothing until it is started.
#[derive(Default)]
pub struct StepTimer(Mutex<Option<Recording>>);

#[derive(Default)]
struct Recording {
    /// The start of each open run's latest step, by the key that its next step receives.
    start_times: HashMap<u64, Instant>,
    /// In seconds. Small, since the benchmark's memory is part of the report.
    durations: Vec<f32>,
}

impl StepTimer {
    pub fn start_recording(&self) {
        *self.0.lock() = Some(Recording::default());
    }

    /// Returns the seconds of each step since [`Self::start_recording`].
    pub fn finish_recording(&self) -> Vec<f64> {
        self.0.lock().take().unwrap_or_default().durations.into_iter().map(f64::from).collect()
    }

    /// Records the start of a step that received the hexadecimal `key`. `next_key` is `None` for a
    /// run's last step.
    pub fn record_step(&self, key: &str, next_key: Option<&str>) {
        let Some(Recording { start_times, durations }) = &mut *self.0.lock() else { return };
        let (now, parse_key) = (Instant::now(), |key| u64::from_str_radix(key, 16).ok());
        let previous_start = parse_key(key).and_then(|key| start_times.remove(&key));
        durations.extend(previous_start.map(|start| (now - start).as_secs_f32()));
        start_times.extend(next_key.and_then(parse_key).map(|key| (key, now)));
    }
}
