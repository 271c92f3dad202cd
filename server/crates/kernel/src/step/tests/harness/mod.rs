//! A test harness for one run tree, with an in-memory store and a virtual clock. It asserts the
//! kernel's invariants after each command.

mod client;
mod host;
mod invariants;
mod snapshot;
mod store;
mod worker;

use std::collections::BTreeSet;

pub use host::{Rng, WORKER_ID, WORKER_SESSION};
use runlog_common::{
    Millis,
    codec::decode,
    error::{Error, ErrorReason, Result},
    kv::KeyRange,
};
use serde_json::Value;
pub use worker::Task;

use self::{host::TestHost, snapshot::RunSnapshot, store::MemoryStore};
use crate::{
    ApplyResult, Command, Effect, Reply, ReportStatus, apply_command,
    state::{
        index::{ScheduledJob, WorkerSessionRecord},
        keys::{self, RunKey},
    },
};

const TENANT: &str = "test";
pub const ROOT_ID: &str = "root";
pub const SECOND: Millis = 1_000;
/// The default lease duration of tools and models.
pub const LEASE_TTL: Millis = 15 * SECOND;
const START_TIME: Millis = 1_800_000_000_000;
/// A clock advance that fires more timers than this indicates an infinite loop.
const MAX_FIRED_TIMERS: usize = 1_000;

pub fn build_run_key(id: &str) -> RunKey {
    RunKey::new(TENANT, id)
}

pub struct Harness {
    pub now: Millis,
    pub host: TestHost,
    pub store: MemoryStore,
    /// The runs, in order of creation.
    pub runs: Vec<RunSnapshot>,
    /// The tasks that the worker has received, and that are neither taken by the test nor revoked.
    pub tasks: Vec<Task>,
}

/// The reply to a command, and the events that it and the timers that were then due appended.
#[must_use]
pub struct Output {
    pub reply: Result<Reply>,
    pub events: String,
}

impl Output {
    /// Asserts that the command succeeded and appended the whitespace-separated `expected` events.
    #[track_caller]
    pub fn assert_events(self, expected: &str) {
        assert_eq!(self.events, Vec::from_iter(expected.split_whitespace()).join(" "));
        self.assert_ok();
    }

    #[track_caller]
    pub fn assert_ok(self) {
        if let Err(error) = self.reply {
            panic!("the command failed: {error}");
        }
    }

    #[track_caller]
    pub fn assert_status(self, expected: ReportStatus) -> Self {
        let Ok(Reply::Status(status)) = &self.reply else { panic!("the reply is not a status") };
        assert_eq!(*status, expected);
        self
    }

    /// Asserts that the command failed with a message that contains `expected`.
    #[track_caller]
    pub fn assert_error(self, expected: &str) {
        let message = self.reply.err().expect("the command fails").to_string();
        assert!(message.contains(expected), "expected {expected:?} in {message:?}");
    }

    #[track_caller]
    pub fn assert_rejected(self, expected: ErrorReason) {
        let error = self.reply.err();
        let is_expected = matches!(error, Some(Error::Rejected(reason, _)) if reason == expected);
        assert!(is_expected, "expected {expected:?}, got {error:?}");
    }
}

impl Harness {
    pub fn new() -> Self {
        let mut store = MemoryStore::default();
        let session = WorkerSessionRecord { session: WORKER_SESSION, is_built_in: false };
        let session_key = keys::extend(&keys::workers_prefix(), WORKER_ID);
        let result = store.transact(|buffer| {
            buffer.write(session_key.clone(), &session);
            Ok(())
        });
        result.expect("the write succeeds");
        Self { now: START_TIME, host: TestHost::new(), store, runs: Vec::new(), tasks: Vec::new() }
    }

    /// Creates a harness whose configuration file is `yaml`.
    pub fn with_config(yaml: &str) -> Self {
        let mut harness = Self::new();
        harness.host.set_config(yaml);
        harness
    }

    /// Applies `command`, and then fires the timers that are due.
    pub fn apply(&mut self, command: Command) -> Output {
        self.collect_events(|harness| {
            let reply = harness.commit_command(&command);
            harness.fire_timers_until(harness.now);
            reply
        })
    }

    /// Advances the clock by `duration_ms`, and fires each timer at its due time.
    pub fn advance_clock(&mut self, duration_ms: Millis) -> Output {
        self.collect_events(|harness| {
            harness.fire_timers_until(harness.now + duration_ms);
            Ok(Reply::Done)
        })
    }

    pub fn get_run(&self, id: &str) -> &RunSnapshot {
        self.runs.iter().find(|run| *run.key.id == *id).expect("the run exists")
    }

    pub fn get_root(&self) -> &RunSnapshot {
        self.get_run(ROOT_ID)
    }

    /// Returns the data of the root run's latest event of `event_type`.
    #[track_caller]
    pub fn get_last_event(&self, event_type: &str) -> Value {
        self.get_root().list_event_data(event_type).pop().expect("the event has been logged")
    }

    fn collect_events(&mut self, operation: impl FnOnce(&mut Self) -> Result<Reply>) -> Output {
        let event_counts: Vec<_> = self.runs.iter().map(|run| run.events.len()).collect();
        let reply = operation(self);
        let first_indexes = event_counts.into_iter().chain(std::iter::repeat(0));
        let words = self.runs.iter().zip(first_indexes);
        let words: Vec<_> = words.flat_map(|(run, index)| run.format_events(index)).collect();
        Output { reply, events: words.join(" ") }
    }

    fn commit_command(&mut self, command: &Command) -> Result<Reply> {
        let rng = self.host.rng;
        let result = self.store.transact(|buffer| {
            // Each execution of a command uses the same random numbers.
            self.host.rng = rng;
            apply_command(buffer, &mut self.host, self.now, command)
        })?;
        let ApplyResult::Done(reply, effects) = result else {
            panic!("the harness does not stage blobs");
        };
        let mut notified_seqs =
            Vec::from_iter(self.runs.iter().map(|run| (run.key.clone(), run.events.len() as u64)));
        for effect in effects {
            match effect {
                Effect::PushTask { token, task, .. } | Effect::ResendTask { token, task, .. } => {
                    self.tasks.push(Task { token, message: task.into_complete_message() });
                }
                Effect::RevokeLease { secret, .. } => {
                    self.tasks.retain(|task| task.token.secret != secret);
                }
                Effect::EventsAppended(run, update) => notified_seqs.push((run, update.next_seq)),
                _ => {}
            }
        }
        self.refresh_runs();
        // The host reports no watchers, but one may subscribe before a transition commits.
        for run in &self.runs {
            let log_end = (run.key.clone(), run.events.len() as u64);
            assert!(notified_seqs.contains(&log_end), "{} lacks `EventsAppended`", run.key);
        }
        self.assert_invariants();
        Ok(reply)
    }

    fn refresh_runs(&mut self) {
        if self.runs.is_empty() {
            self.runs.push(RunSnapshot::new(build_run_key(ROOT_ID)));
        }
        let mut index = 0;
        while let Some(run) = self.runs.get_mut(index) {
            let event_count = run.events.len();
            run.refresh(&self.store, &self.host);
            let children = run.list_started_children(event_count);
            self.runs.extend(children.into_iter().map(RunSnapshot::new));
            index += 1;
        }
        let rows = self.store.scan(&KeyRange::from_prefix(&keys::runs_prefix()), usize::MAX);
        let stored_runs = rows.iter().map(|(key, _)| RunKey::from_store_key(key).unwrap());
        let logged_runs = self.runs.iter().map(|run| run.key.clone());
        assert_eq!(BTreeSet::from_iter(stored_runs), logged_runs.collect(), "the stored runs");
    }

    /// Returns the timer index, in order of due time.
    fn list_timers(&self) -> Vec<(Millis, RunKey)> {
        let mut timers = Vec::new();
        for (key, _) in self.store.scan(&keys::timer_index_range(), usize::MAX) {
            let (_, due_at, job): (u16, Millis, Vec<u8>) = keys::unpack(&key).unwrap();
            if let ScheduledJob::FireRunTimers(run) = decode(&job).unwrap() {
                timers.push((due_at, run));
            }
        }
        timers
    }

    fn find_next_timer(&self) -> Option<(Millis, RunKey)> {
        self.list_timers().into_iter().next()
    }

    fn fire_timers_until(&mut self, end_time: Millis) {
        for _ in 0..MAX_FIRED_TIMERS {
            let Some((due_at, run)) =
                self.find_next_timer().filter(|(due_at, _)| *due_at <= end_time)
            else {
                self.now = end_time;
                return;
            };
            self.now = self.now.max(due_at);
            let command = Command::FireTimers { run, root: None, due_at, as_of: self.now };
            self.commit_command(&command).expect("the timers fire");
        }
        panic!("more than {MAX_FIRED_TIMERS} timers fired");
    }
}
