//! The kernel's commands and replies.

use std::{borrow::Cow, collections::BTreeSet, sync::Arc};

use runlog_agent::Definition;
use runlog_common::{Millis, kv::Key};
use runlog_proto::{
    Json,
    catalog::{
        ApprovalDecision, Budget, Outcome, Payload, QuestionAnswered, SessionMessage, ToolsHeld,
    },
    model::{ModelResponse, ReplyDelta},
    session::OnBusy,
    v1,
};
use serde::{Deserialize, Serialize};

use crate::{
    Resolution, TurnPlan,
    state::{
        ReadSet,
        call::{LeaseToken, hash_root_id},
        erasure::EraseOptions,
        index::QueuedCall,
        keys::RunKey,
        run_record::RunRecord,
        session::SentMessage,
        trace::Trace,
    },
};

/// Every command is idempotent.
pub enum Command {
    Start(Box<StartCommand>),
    Cancel {
        run: RunKey,
        reason: String,
    },
    Complete {
        run: RunKey,
        outcome: Outcome,
    },
    Append {
        run: RunKey,
        drafts: Vec<EventDraft>,
        expected_seq: Option<u64>,
    },
    /// Sends a session message. The kernel assigns its turn number.
    SendMessage {
        run: RunKey,
        message: SessionMessage,
        /// Overrides the agent's setting.
        on_busy: Option<OnBusy>,
        /// The sender, who is recorded if the message answers a question.
        by: Option<String>,
        trace: Option<Box<Trace>>,
        /// If this is missing or stale, a message that would start a turn gets [`Reply::Outdated`].
        plan: Option<Box<TurnPlan>>,
    },
    /// Removes the scheduled job at `job_key`, and starts a turn for the session's first queued
    /// message. A missing or stale `plan` gets [`Reply::Outdated`], if a turn can start.
    StartQueuedTurn {
        run: RunKey,
        job_key: Key,
        plan: Option<Box<TurnPlan>>,
    },
    CloseSession {
        run: RunKey,
        reason: String,
    },
    /// Grants or denies an approval request.
    DecideApproval {
        run: RunKey,
        is_granted: bool,
        decision: ApprovalDecision,
    },
    AnswerQuestion {
        run: RunKey,
        answer: QuestionAnswered,
    },
    /// Records the actual outcome of a call whose outcome was unknown.
    ResolveCall {
        run: RunKey,
        resolution: Resolution,
    },
    Report {
        token: LeaseToken,
        report: Report,
    },
    /// Leases the call that is queued at `key`, if a worker still has a free slot.
    GrantLease {
        queued_call: QueuedCall,
        key: Key,
        admission: Admission,
    },
    /// Fails the call that is queued at `key`, because no executor serves its queue any more.
    RejectCall {
        queued_call: QueuedCall,
        key: Key,
        reason: String,
    },
    /// Sends a worker's new session the granted tasks whose secrets are not in `held_secrets`.
    ResendTasks {
        run: RunKey,
        worker_id: Arc<str>,
        session: u64,
        held_secrets: Arc<BTreeSet<u64>>,
    },
    /// Expires the leases of a worker that is known to be dead.
    ExpireWorkerLeases {
        run: RunKey,
        worker_id: Arc<str>,
    },
    /// Removes the timer index entry at `due_at`, and fires the internal timers that were due at
    /// `as_of`.
    FireTimers {
        run: RunKey,
        root: Option<Arc<str>>,
        due_at: Millis,
        as_of: Millis,
    },
    /// Begins a run's erasure. Repeat it while the reply is [`Reply::HasMore`].
    BeginErasure {
        run: RunKey,
        incarnation: u64,
        options: EraseOptions,
    },
    /// Applies an operator's action. The reply is [`Reply::Updated`] if it changed the run.
    Control {
        run: RunKey,
        action: ControlAction,
        /// The actor to record in the log.
        by: Option<String>,
    },
    /// Resumes a restored run. The reply is [`Reply::Resumed`] if it was paused and open.
    ResumeRestored {
        run: RunKey,
        /// The event that an open root records first.
        held_tools: Option<ToolsHeld>,
    },
    RetryParked {
        run: RunKey,
        group: u64,
    },
    DropDeliveries {
        run: RunKey,
        group: u64,
    },
}

#[derive(Clone)]
pub enum ControlAction {
    Pause,
    Resume,
    /// Each field that is set replaces the run's.
    UpdateBudget(Budget),
    /// Contains the id of the retry.
    RecordRetry(String),
}

pub struct StartCommand {
    /// The cached reads that `definition` was resolved from. Empty if they have just been read.
    pub read_set: ReadSet,
    pub run: RunKey,
    pub definition: Arc<Definition>,
    pub input: Json,
    /// Overrides the definition's budget.
    pub budget: Budget,
    pub user: String,
    pub meta: String,
    pub parent: Option<Arc<str>>,
    pub tag: Option<String>,
    pub is_session: bool,
    /// Overrides the agent's model.
    pub model: Option<String>,
    /// The inline agent file of a session.
    pub inline_file: Option<Json>,
    pub trace: Option<Box<Trace>>,
    pub labels: runlog_proto::catalog::Labels,
    /// A key that must exist, and that the start deletes. So only one start can use it.
    pub claim_key: Option<runlog_common::kv::Key>,
    /// `None` selects the parent's priority, or else the default.
    pub priority: Option<runlog_proto::catalog::Priority>,
}

/// An external event that has no seq yet.
#[derive(Clone)]
pub struct EventDraft {
    /// Empty if the kernel is to derive one.
    pub id: String,
    pub cause: String,
    pub payload: Payload,
}

/// A worker's report on a lease.
pub enum Report {
    Renew,
    /// Checks, on the worker's behalf, whether the lease is still valid.
    Check,
    /// The deltas are merged before they are logged.
    Deltas(Vec<Delta>),
    Value(Json),
    /// A step's value, and the algorithm's reaction to it.
    StepValue(Json, Reaction),
    Handled(HandlerResult),
    Failure(Failure),
    Abandoned(String),
    /// A result that could not be parsed, with the error message.
    Invalid(String),
}

/// The result of a consumer group's handler.
pub struct HandlerResult {
    pub drafts: Vec<EventDraft>,
    pub state_token: u64,
    /// Empty to leave the run's snapshot unchanged.
    pub snapshot: String,
}

/// What an algorithm does about a step's result, which it has seen before the commit.
pub struct Reaction {
    /// The state that the result was applied to.
    pub previous_state_token: u64,
    pub time_ms: u64,
    pub handler_result: HandlerResult,
}

/// A failed attempt. It is stored as JSON while guards check its `message`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Failure {
    pub error_type: String,
    pub message: String,
    pub retryable: bool,
    pub retry_after_ms: u64,
    pub unbilled: bool,
    /// The usage that the provider reported for an unusable reply.
    pub billed_response: Option<Box<ModelResponse>>,
    pub park: bool,
    pub no_effect: bool,
    pub traceback: Option<String>,
    pub details: Option<Json>,
}

impl Failure {
    pub fn new(error_type: &str, message: impl Into<String>) -> Self {
        Self { error_type: error_type.into(), message: message.into(), ..Self::default() }
    }
}

/// The result of applying a report.
#[derive(Clone, Debug, PartialEq)]
pub enum ReportStatus {
    Accepted,
    /// The deltas were accepted and are in the log, so later ones may be previewed.
    Logged(Box<ReplyPosition>),
    /// The lease is no longer valid.
    Stale,
    Rejected(String),
}

/// A point in a run's log at which an attempt held its lease, and no guard withheld its deltas.
#[derive(Clone, Debug, PartialEq)]
pub struct ReplyPosition {
    pub incarnation: u64,
    pub request: String,
    pub attempt: u32,
    /// The events before this seq contain the attempt's deltas up to `last_delta_number`.
    pub next_seq: u64,
    pub last_delta_number: u32,
}

/// What the rate limits and spend limits allow a queued call.
#[derive(Clone, Debug, PartialEq)]
pub enum Admission {
    /// It may start, and this many tokens were taken from `tokens_per_min` limits.
    Granted { reserved_tokens: u64 },
    /// Calls in flight may use all that is left of a spend limit, so it is tried again later.
    Deferred,
    /// A spend limit has been reached, as `reason` describes.
    Exhausted { reason: String },
    /// Its provider keeps rejecting calls to its model, so its fallback model takes over.
    Unavailable,
}

/// The result of an attempt to lease a queued call.
#[derive(Clone, Copy, PartialEq)]
pub enum GrantResult {
    Leased,
    /// The call has left the queue without a lease.
    Dequeued,
    /// No worker had a free slot.
    StillQueued,
    /// Another server dequeued the call first.
    AlreadyDequeued,
}

pub enum Reply {
    Done,
    HasMore,
    Resumed,
    Updated,
    /// The read set of a start, or the plan of a turn, is stale.
    Outdated,
    Started {
        record: Box<RunRecord>,
        is_created: bool,
        /// A worker of this server has been granted a first call of its tree.
        is_leased: bool,
    },
    Events(Vec<v1::Event>),
    Status(ReportStatus),
    Grant(GrantResult),
    MessageSent(SentMessage),
    /// The same decision on an approval request is recorded already.
    AlreadyDecided {
        by: Option<String>,
    },
}

impl Command {
    /// The run that the command opens first.
    pub fn get_run_key(&self) -> &RunKey {
        match self {
            Self::Start(start) => &start.run,
            Self::Report { token, .. } => &token.run,
            Self::GrantLease { queued_call, .. } | Self::RejectCall { queued_call, .. } => {
                &queued_call.run
            }
            Self::Cancel { run, .. }
            | Self::Complete { run, .. }
            | Self::Append { run, .. }
            | Self::SendMessage { run, .. }
            | Self::StartQueuedTurn { run, .. }
            | Self::AnswerQuestion { run, .. }
            | Self::CloseSession { run, .. }
            | Self::DecideApproval { run, .. }
            | Self::ResendTasks { run, .. }
            | Self::ExpireWorkerLeases { run, .. }
            | Self::FireTimers { run, .. }
            | Self::BeginErasure { run, .. }
            | Self::Control { run, .. }
            | Self::ResumeRestored { run, .. }
            | Self::ResolveCall { run, .. }
            | Self::RetryParked { run, .. }
            | Self::DropDeliveries { run, .. } => run,
        }
    }

    /// The keys that the command always reads, for prefetching.
    pub fn iter_prefetch_keys(&self) -> impl Iterator<Item = Key> {
        let read_set = if let Self::Start(start) = self { Some(&start.read_set) } else { None };
        read_set
            .into_iter()
            .flat_map(ReadSet::keys)
            .cloned()
            .chain([self.get_run_key().record_key()])
    }

    /// The hash of the root run's id, if the command contains the root.
    pub fn get_tree_hash(&self) -> Option<u32> {
        match self {
            Self::Report { token, .. } => Some(token.tree_hash),
            Self::GrantLease { queued_call, .. } | Self::RejectCall { queued_call, .. } => {
                Some(hash_root_id(&queued_call.root))
            }
            Self::FireTimers { root, .. } => root.as_deref().map(hash_root_id),
            Self::Start(start) if start.parent.is_none() => Some(hash_root_id(&start.run.id)),
            _ => None,
        }
    }

    /// A stored run of the command's tree, whose record identifies the root.
    pub fn get_tree_member(&self) -> Cow<'_, RunKey> {
        match self {
            Self::Start(start) if let Some(parent) = &start.parent => {
                Cow::Owned(start.run.with_id(parent.clone()))
            }
            _ => Cow::Borrowed(self.get_run_key()),
        }
    }

    /// Replaces a result that cannot be stored with a failure of its attempt. Returns false if the
    /// command has no result.
    pub fn replace_result_with_failure(&mut self, cause: &str) -> bool {
        let Self::Report { report, .. } = self else { return false };
        *report = match report {
            // The reaction may be all that does not fit.
            Report::StepValue(value, _) => Report::Value(value.clone()),
            Report::Value(_) | Report::Handled(_) => Report::Invalid(cause.into()),
            _ => return false,
        };
        true
    }

    /// The approximate memory size of the command.
    pub fn estimate_bytes(&self) -> usize {
        let count_bytes = |drafts: &[EventDraft]| {
            let count_bytes = |draft: &EventDraft| match &draft.payload {
                Payload::Other { data, .. } => data.as_str().len(),
                Payload::ToolRequested(request) => 1024 + request.arguments.as_str().len(),
                Payload::LlmRequested(llm_request) => {
                    let delta = llm_request.conv.iter().flat_map(|conv| &conv.delta);
                    let messages = llm_request.request.messages.iter().chain(delta);
                    1024 + messages.map(|message| message.text().len()).sum::<usize>()
                }
                _ => 1024,
            };
            drafts.iter().map(count_bytes).sum()
        };
        match self {
            Self::Start(start) => start.input.as_str().len(),
            Self::SendMessage { message, .. } => {
                let attachment_data =
                    message.attachments.iter().filter_map(|part| part.data.as_ref());
                message.text.len() + attachment_data.map(String::len).sum::<usize>()
            }
            Self::AnswerQuestion { answer, .. } => answer.text.len(),
            Self::DecideApproval { decision, .. } => {
                decision.arguments.as_ref().map_or(0, |arguments| arguments.as_str().len())
            }
            Self::Complete { outcome, .. } => outcome.value.as_str().len(),
            Self::Append { drafts, .. } => count_bytes(drafts),
            Self::Report { report: Report::Handled(handler_result), .. } => {
                count_bytes(&handler_result.drafts) + handler_result.snapshot.len()
            }
            Self::Report { report: Report::Value(value), .. } => value.as_str().len(),
            Self::Report { report: Report::StepValue(value, reaction), .. } => {
                value.as_str().len() + count_bytes(&reaction.handler_result.drafts)
            }
            Self::Report { report: Report::Deltas(deltas), .. } => {
                deltas.iter().map(|delta| delta.content.count_bytes()).sum()
            }
            _ => 0,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Delta {
    pub number: u32,
    pub content: ReplyDelta,
}
