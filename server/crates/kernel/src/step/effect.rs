//! Actions that the host performs after a transition's writes have committed.

use std::sync::Arc;

use runlog_common::Millis;
use runlog_proto::{
    Money,
    catalog::{Outcome, OutcomeKind},
    model::Usage,
    v1,
};

use super::span::Span;
use crate::{
    LeasedTask,
    state::{
        call::{LeaseToken, TokenReservation},
        keys::RunKey,
        run_record::RunRecord,
    },
};

/// A side effect to execute only after the writes have committed.
pub enum Effect {
    /// Sends a task to the reserved slot.
    PushTask {
        slot_index: usize,
        token: LeaseToken,
        task: Box<LeasedTask>,
    },
    /// A task that its worker was granted through an earlier session.
    ResendTask {
        worker_id: Arc<str>,
        session: u64,
        token: LeaseToken,
        task: Box<LeasedTask>,
    },
    RevokeLease {
        worker_id: Arc<str>,
        secret: u64,
    },
    /// The run has ended, so the worker can drop the state of its external algorithm.
    ReleaseAlgorithm {
        worker_id: Arc<str>,
        incarnation: u64,
    },
    /// The worker has reconnected elsewhere, so this session can be granted no more leases.
    EvictSession {
        worker_id: Arc<str>,
        session: u64,
    },
    /// A run has new events.
    EventsAppended(RunKey, LogUpdate),
    /// A run that is awaited has ended.
    RunEnded(RunKey, Arc<RunCompletion>),
    /// A timer index entry is due at this time.
    SchedulePoll(Millis),
    Telemetry(TelemetryEvent),
    /// An attempt to call `model`, a name without its provider, has a result.
    UpdateRate {
        queue: String,
        model: String,
        tenant: Arc<str>,
        feedback: RateFeedback,
    },
    /// The usage journal has a new entry.
    UsageReported,
}

#[derive(Clone, Copy, Debug)]
pub enum RateFeedback {
    /// `used_tokens` replaces `reservation`. It is 0 if the provider did no work.
    Settled { reservation: TokenReservation, used_tokens: u64 },
    /// The provider has answered with a 429. `retry_after_ms` is 0 if it gave no delay.
    Rejected { retry_after_ms: Millis },
}

#[derive(Clone)]
pub struct LogUpdate {
    pub incarnation: u64,
    pub next_seq: u64,
    /// The transition's only event, if it is a short delta and the run is watched.
    pub delta: Option<Box<v1::Event>>,
}

pub struct RunCompletion {
    pub record: RunRecord,
    pub outcome: Outcome,
}

impl Effect {
    pub(crate) fn is_push_for_lease(&self, secret: u64) -> bool {
        matches!(self, Self::PushTask { token, .. } if token.secret == secret)
    }
}

/// Input for metrics, traces and logs.
pub enum TelemetryEvent {
    RunStarted,
    RunEnded { run: RunKey, kind: OutcomeKind, trace_id: Option<u128> },
    LeaseLost { run: RunKey, seq: u64, attempt: u32 },
    ModelReplied { model: String, usage: Usage, cost: Option<Money> },
    ModelFailed { model: String },
    Span(Box<Span>),
}
