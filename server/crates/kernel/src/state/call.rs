//! A call: one unit of work that a worker performs for a run, in one or more attempts.

use std::sync::Arc;

use base64::{Engine as _, prelude::BASE64_URL_SAFE_NO_PAD};
use runlog_common::{
    Millis,
    codec::{decode, encode},
    error::{Error, Result},
};
use runlog_proto::{
    catalog::{EventRef, Ledger, StepOptions},
    memory::MemoryOp,
};
use serde::{Deserialize, Serialize};

pub use super::call_key::CallKey;
use super::{keys::RunKey, lane::Lane, trace};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub key: CallKey,
    /// The seq of the request, or of the event to deliver.
    pub seq: u64,
    /// The id of the request. Empty for a delivery.
    pub id: String,
    pub work: Work,
    pub phase: Phase,
    /// The number of attempts that have been granted.
    pub attempt_count: u32,
    /// Its reservation in the budgets of its run and that run's ancestors.
    pub reservation: Ledger,
    pub timer_due_at: Option<Millis>,
    /// The result of the guard evaluation of its request, once that has finished.
    #[serde(default)]
    pub guard_result: Option<GuardResult>,
    /// The fingerprint of the guards outside its run's definition that have checked its request.
    #[serde(default)]
    pub added_guards_fingerprint: u64,
    /// The idempotency key of an attempt by the run that this run was restored from.
    #[serde(default)]
    pub foreign_idempotency_key: Option<String>,
    #[serde(default)]
    pub token_reservation: Option<TokenReservation>,
    /// A retry has looked up a kept result for it.
    #[serde(default)]
    pub is_reuse_checked: bool,
    /// It repeats a tool call that had started in the run that is retried.
    #[serde(default)]
    pub is_repeat: bool,
    /// It needed approval before its run was restored, and must request it again once the budget
    /// has capacity for it.
    #[serde(default)]
    pub needs_new_approval: bool,
    /// Its approval was denied, and it fails with this message once the budget has capacity for it.
    #[serde(default)]
    pub denial_message: Option<String>,
    /// Its `guard_result` is from a restored log, whose run may have had other guards.
    #[serde(default)]
    pub needs_guard_check: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Work {
    Tool(ToolWork),
    Model(ModelWork),
    Delivery(DeliveryWork),
    /// Contains the validator's name.
    Validation(String),
    Memory(MemoryWork),
    /// A guard's check, which replaces the call's work until the check has a result.
    Check(Box<CheckWork>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CheckWork {
    /// The call's original work and attempt count.
    pub original_work: Work,
    pub original_attempt_count: u32,
    /// The name of the run's blob that contains the suspended guard evaluation.
    pub blob_name: String,
    /// The output token limit of a judge.
    pub output_limit: u64,
    #[serde(default)]
    pub output_retry: OutputRetry,
}

/// The retry state of an output limit that the user did not set. A reply that it truncates is
/// requested again.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct OutputRetry {
    pub is_allowed: bool,
    /// The limit that truncated the last reply, or 0.
    pub truncated_at: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GuardResult {
    Passed,
    /// The event at this seq is to be sent instead.
    Redacted(u64),
    /// It needs approval, for this reason.
    Escalated(String),
    Blocked(String),
    /// A memory store is to be sent this query instead.
    RedactedQuery(String),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ToolWork {
    pub call_id: String,
    pub name: String,
    pub is_approved: bool,
    /// The holds that its latest request for approval names.
    #[serde(default)]
    pub held_by: Vec<EventRef>,
    /// Present for an inline step.
    #[serde(default)]
    pub step: Option<StepOptions>,
    /// The attempts at a step in which the worker did not call its closure.
    #[serde(default)]
    pub unstarted_count: u32,
    /// The seq of the `aaa.approval.granted` whose arguments replace those of the request.
    #[serde(default)]
    pub correction_seq: Option<u64>,
    /// For a question: the seq of its answer, or of its expiry.
    #[serde(default)]
    pub answer_seq: Option<u64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ModelWork {
    pub tag: String,
    /// `provider/model`.
    pub model: String,
    pub failure_count: u32,
    /// An upper bound on the tokens of the messages. This and the fields up to `schema_token_bound`
    /// are set only under a budget.
    pub message_token_bound: u64,
    /// A hash of the parts of the prompt other than the messages.
    pub preamble_hash: String,
    pub output_limit: u64,
    /// The run whose budget lowered `output_limit` below the request's limit.
    pub limiting_run_id: Option<Arc<str>>,
    #[serde(default)]
    pub output_retry: OutputRetry,
    /// The reserved input tokens, if the transcript can have more. Otherwise 0.
    #[serde(default)]
    pub input_limit: u64,
    /// The prompt size that the executor has reported, or 0.
    #[serde(default)]
    pub required_input_tokens: u64,
    /// An upper bound on the tokens of the tools and the response schema.
    #[serde(default)]
    pub schema_token_bound: u64,
    /// The part of `failure_count` from before `model` took over.
    #[serde(default)]
    pub earlier_failure_count: u32,
    /// How many times another model has taken over.
    #[serde(default)]
    pub fallback_count: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemoryWork {
    pub op: MemoryOp,
    pub tag: String,
    /// It was requested after the run ended, and is not counted in the run's open calls.
    pub is_write_back: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeliveryWork {
    pub group: String,
    /// The number of later events of this run that are queued for the group.
    pub backlog_count: u64,
    /// The seqs of the steps that wait for the next acknowledgement.
    #[serde(default)]
    pub parked_steps: Vec<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Phase {
    /// Ready to dispatch, or between two other phases within one transition.
    #[serde(rename = "Moving")]
    Ready,
    /// Waits for other calls to release their reservations in the budget of the run with this id.
    #[serde(rename = "Unfunded")]
    AwaitingBudget(Arc<str>),
    #[serde(rename = "Approval")]
    AwaitingApproval,
    Queued {
        queue: String,
        queued_at: Millis,
        #[serde(default)]
        lane: Lane,
    },
    Leased(Lease),
    /// Waits for its internal timer, and is then retried.
    Backoff,
    /// A delivery that waits for an operator, or a step that waits for its algorithm's next
    /// acknowledgement.
    Parked,
    /// Waits for the earlier calls of its order group.
    AwaitingOrder,
    /// A question that waits for a person.
    AwaitingAnswer,
    /// Admitted, and waits until the run with this id is resumed.
    Paused(Arc<str>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lease {
    /// The fence: a random value that proves ownership of the lease.
    pub secret: u64,
    pub worker_id: Arc<str>,
    pub worker_name: Arc<str>,
    pub ttl_ms: u64,
    pub granted_at: Millis,
    pub expires_at: Millis,
    pub timeout_at: Option<Millis>,
    /// After an outage, neither `expires_at` nor `timeout_at` applies until this time.
    pub grace_until: Millis,
    /// The number of grace periods since its worker last renewed it.
    pub grace_count: u8,
    /// The number of the last delta.
    pub last_delta_number: u32,
    /// The clock that set `expires_at`.
    #[serde(default)]
    pub clock: ClockId,
    /// The clock that set `grace_until`.
    #[serde(default)]
    pub grace_clock: ClockId,
    #[serde(default)]
    pub spend_reservation: Option<SpendReservation>,
}

/// What the latest attempt of a model call has taken from a `tokens_per_min` limit.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct TokenReservation {
    /// The estimate for the prompt.
    pub input_tokens: u64,
    pub total_tokens: u64,
}

/// What an attempt in flight has reserved against spend limits.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SpendReservation {
    pub spend: Ledger,
    pub reserved_at: Millis,
    /// Whether it is also reserved against the limits of the run's user.
    pub includes_user: bool,
}

/// Identifies one server's wall clock between two clock steps. Only times from the same clock are
/// comparable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ClockId {
    pub server_id: u64,
    /// The sum of its clock steps since the server started.
    pub offset_ms: i64,
}

impl Lease {
    pub fn get_due_time(&self) -> Millis {
        self.expires_at.min(self.timeout_at.unwrap_or(Millis::MAX)).max(self.grace_until)
    }
}

impl Call {
    pub fn new(key: CallKey, seq: u64, id: String, work: Work) -> Self {
        let reservation = Ledger::default();
        Self {
            key,
            seq,
            id,
            work,
            phase: Phase::Ready,
            attempt_count: 0,
            reservation,
            timer_due_at: None,
            guard_result: None,
            added_guards_fingerprint: 0,
            foreign_idempotency_key: None,
            is_reuse_checked: false,
            is_repeat: false,
            needs_new_approval: false,
            denial_message: None,
            needs_guard_check: false,
            token_reservation: None,
        }
    }

    /// Returns the call with its original work, if it is a check.
    pub fn without_check(self) -> Self {
        match self.work {
            Work::Check(check) => Self {
                work: check.original_work,
                attempt_count: check.original_attempt_count,
                ..self
            },
            _ => self,
        }
    }

    /// The seq of the event that is sent to its worker.
    pub fn get_sent_seq(&self) -> u64 {
        if let Some(GuardResult::Redacted(seq)) = self.guard_result { seq } else { self.seq }
    }

    /// The span id of the attempt under `lease`. It must not reveal the lease's secret.
    pub fn derive_span_id(&self, incarnation: u64, lease: &Lease) -> u64 {
        let ((kind, number), attempt) = (self.key.to_tuple(), self.attempt_count.into());
        trace::derive_span_id(&[
            incarnation,
            kind.into(),
            number,
            self.seq,
            attempt,
            lease.granted_at,
        ])
    }

    /// Whether the call continues after its run has ended.
    pub fn can_outlive_run(&self) -> bool {
        matches!(
            self.work,
            Work::Delivery(_) | Work::Memory(MemoryWork { is_write_back: true, .. })
        )
    }

    pub fn is_step(&self) -> bool {
        matches!(self.work, Work::Tool(ToolWork { step: Some(_), .. }))
    }

    /// The attempts that may have had an effect.
    pub fn count_started_attempts(&self) -> u32 {
        let unstarted_count =
            if let Work::Tool(tool) = &self.work { tool.unstarted_count } else { 0 };
        self.attempt_count.saturating_sub(unstarted_count)
    }

    pub fn get_lease(&self) -> Option<&Lease> {
        if let Phase::Leased(lease) = &self.phase { Some(lease) } else { None }
    }
}

/// The record of a revoked lease, used to handle a late report from its worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RevokedLease {
    pub request_id: String,
    /// Set for a tool call. Late reports for other calls are dropped.
    pub call_id: Option<String>,
    pub attempt: u32,
    pub worker_name: Arc<str>,
    pub reason: String,
    pub is_superseded: bool,
    pub is_fence_recorded: bool,
    pub is_stale_result_recorded: bool,
}

/// The token with which a worker identifies its lease.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeaseToken {
    pub run: RunKey,
    pub incarnation: u64,
    /// The hash of the root run's id, which selects a commit shard without a read.
    pub tree_hash: u32,
    pub call: CallKey,
    pub secret: u64,
}

impl LeaseToken {
    pub fn to_text(&self) -> String {
        BASE64_URL_SAFE_NO_PAD.encode(encode(self))
    }

    pub fn parse(text: &str) -> Result<Self> {
        let bytes = (text.len() < 1024).then(|| BASE64_URL_SAFE_NO_PAD.decode(text).ok()).flatten();
        let token = bytes.and_then(|bytes| decode(&bytes).ok());
        token.ok_or_else(|| Error::invalid("lease", "not one that a server gave out"))
    }
}

/// A hash of the id of a tree's root.
pub fn hash_root_id(root_id: &str) -> u32 {
    root_id
        .bytes()
        .fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
}
