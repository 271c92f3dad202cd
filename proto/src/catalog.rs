//! The payloads of the engine's events. Fields may be added; none is ever removed or renamed.

use serde::{Deserialize, Serialize};

use crate::{
    Json, Money, Rates,
    guard::{GuardVerdict, LlmWithheld, StateUnused, TaskRedacted},
    memory::{MemoryCompleted, MemoryFailed, MemoryRequested, MemoryStarted},
    model::{CallDelta, Conv, Message, ModelRequest, ModelResponse, Usage},
    payloads::payloads,
};
pub use crate::{
    control::*,
    decisions::*,
    effects::*,
    outcome::{Budget, Ledger, OnExhausted, Outcome, OutcomeKind},
    priority::Priority,
    questions::*,
    session::{
        SessionAnswered, SessionMessage, SessionQueued, SessionRedefined, SessionReply,
        SessionSteered,
    },
    steps::*,
    tool_error::ToolError,
};

/// Declares each type's name, its variant of [`Payload`], and the struct that holds its data.
macro_rules! catalog {
    ($($name:literal => $variant:ident($data:ty),)*) => {
        /// An event's type and data.
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        // Replies are both the largest and the most frequent variant, so boxing would save nothing.
        #[allow(clippy::large_enum_variant)]
        pub enum Payload {
            $(#[doc = concat!("`", $name, "`")] $variant($data),)*
            /// A user-defined type, or one that this version does not recognize.
            Other { event_type: String, data: Json },
        }

        impl Payload {
            /// Every type that has a variant.
            pub const TYPES: &[&str] = &[$($name),*];

            pub fn decode(event_type: &str, data: &str) -> Result<Self, serde_json::Error> {
                Ok(match event_type {
                    $($name => Self::$variant(serde_json::from_str(data)?),)*
                    _ => Self::Other { event_type: event_type.into(), data: serde_json::from_str(data)? },
                })
            }

            /// The data, as JSON.
            pub fn encode(&self) -> String {
                // Preallocates enough for a typical event, to avoid reallocation.
                let mut json = Vec::with_capacity(1024);
                serde_json::to_writer(&mut json, self).expect("payload serialization is infallible");
                String::from_utf8(json).expect("serialized JSON is valid UTF-8")
            }

            pub fn event_type(&self) -> &str {
                match self {
                    $(Self::$variant(_) => $name,)*
                    Self::Other { event_type, .. } => event_type,
                }
            }
        }

        /// Serializes only the data, without the event type.
        impl Serialize for Payload {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                match self {
                    $(Self::$variant(data) => data.serialize(serializer),)*
                    Self::Other { data, .. } => data.serialize(serializer),
                }
            }
        }
    };
}

catalog! {
    "aaa.run.started" => RunStarted(RunStarted),
    "aaa.run.completed" => RunCompleted(Outcome),
    "aaa.run.erased" => RunErased(RunErased),
    "aaa.run.cancel" => RunCancel(Reason),
    "aaa.budget.exceeded" => BudgetExceeded(Reason),
    "aaa.timer.fired" => TimerFired(TimerFired),
    "aaa.child.started" => ChildStarted(ChildStarted),
    "aaa.child.completed" => ChildCompleted(ChildCompleted),
    "aaa.llm.requested" => LlmRequested(LlmRequested),
    "aaa.llm.completed" => LlmCompleted(LlmCompleted),
    "aaa.llm.failed" => LlmFailed(LlmFailed),
    "aaa.llm.delta" => LlmDelta(LlmDelta),
    "aaa.context.summary" => ContextSummary(ContextSummary),
    "aaa.tool.requested" => ToolRequested(ToolRequested),
    "aaa.tool.started" => ToolStarted(ToolStarted),
    "aaa.tool.completed" => ToolCompleted(ToolCompleted),
    "aaa.tool.failed" => ToolFailed(ToolFailed),
    "aaa.tool.fenced" => ToolFenced(ToolFenced),
    "aaa.tool.stale_result" => ToolStaleResult(ToolStaleResult),
    "aaa.approval.requested" => ApprovalRequested(ApprovalRequested),
    "aaa.approval.granted" => ApprovalGranted(ApprovalDecision),
    "aaa.approval.denied" => ApprovalDenied(ApprovalDecision),
    "aaa.session.message" => SessionMessage(SessionMessage),
    "aaa.session.reply" => SessionReply(SessionReply),
    "aaa.session.summary" => SessionSummary(ContextSummary),
    "aaa.guard.verdict" => GuardVerdict(GuardVerdict),
    "aaa.memory.requested" => MemoryRequested(MemoryRequested),
    "aaa.memory.started" => MemoryStarted(MemoryStarted),
    "aaa.memory.completed" => MemoryCompleted(MemoryCompleted),
    "aaa.memory.failed" => MemoryFailed(MemoryFailed),
    "aaa.validate.requested" => ValidateRequested(ValidateRequested),
    "aaa.validate.completed" => ValidateCompleted(ValidateCompleted),
    "aaa.plan.created" => PlanCreated(Plan),
    "aaa.plan.revised" => PlanRevised(Plan),
    "aaa.task.started" => TaskStarted(TaskStarted),
    "aaa.route.selected" => RouteSelected(RouteSelected),
    "aaa.node.skipped" => NodeSkipped(NodeSkipped),
    "aaa.fsm.transitioned" => FsmTransitioned(FsmTransitioned),
    "aaa.fsm.ignored" => FsmIgnored(FsmIgnored),
    "runlog.plan.kept" => PlanKept(PlanKept),
    "runlog.node.failed" => NodeFailed(NodeFailed),
    "runlog.map.started" => MapStarted(MapStarted),
    "runlog.map.items" => MapItems(MapItems),
    "runlog.map.results" => MapResults(MapResults),
    "runlog.llm.reasoning_delta" => LlmReasoningDelta(LlmDelta),
    "runlog.llm.arguments_delta" => LlmArgumentsDelta(LlmArgumentsDelta),
    "runlog.llm.attempt_failed" => LlmAttemptFailed(LlmAttemptFailed),
    "runlog.llm.redacted" => LlmRedacted(LlmRequested),
    "runlog.llm.withheld" => LlmWithheld(LlmWithheld),
    "runlog.llm.state_unused" => StateUnused(StateUnused),
    "runlog.task.redacted" => TaskRedacted(TaskRedacted),
    "runlog.tool.interrupted" => ToolInterrupted(ToolInterrupted),
    "runlog.tool.resolved" => ToolResolved(ToolResolved),
    "runlog.tool.notice" => ToolNotice(ToolNotice),
    "runlog.tools.held" => ToolsHeld(ToolsHeld),
    "runlog.session.redefined" => SessionRedefined(SessionRedefined),
    "runlog.session.queued" => SessionQueued(SessionQueued),
    "runlog.session.steered" => SessionSteered(SessionSteered),
    "runlog.session.answered" => SessionAnswered(SessionAnswered),
    "runlog.run.interrupted" => RunInterrupted(RunInterrupted),
    "runlog.run.paused" => RunPaused(RunPaused),
    "runlog.run.resumed" => RunResumed(RunResumed),
    "runlog.run.retried" => RunRetried(RunRetried),
    "runlog.budget.changed" => BudgetChanged(BudgetChanged),
    "runlog.event.omitted" => EventOmitted(EventOmitted),
    "runlog.tool.repeated" => ToolRepeated(ToolRepeated),
    "runlog.result.kept" => ResultKept(ResultKept),
    "runlog.result.reused" => ResultReused(ResultReused),
    "runlog.question.asked" => QuestionAsked(QuestionAsked),
    "runlog.question.answered" => QuestionAnswered(QuestionAnswered),
    "runlog.question.expired" => QuestionExpired(QuestionExpired),
    "runlog.timer.set" => TimerSet(TimerSet),
    "runlog.child.requested" => ChildRequested(ChildRequested),
    "runlog.step.attempt_failed" => StepAttemptFailed(StepAttemptFailed),
    "runlog.algorithm.woken" => AlgorithmWoken(AlgorithmWoken),
}

/// The event types that stream fragments of a reply.
pub const DELTA_TYPES: [&str; 3] =
    ["aaa.llm.delta", "runlog.llm.reasoning_delta", "runlog.llm.arguments_delta"];

/// The `type` values of the call errors that the engine itself generates.
pub mod error_type {
    pub const APPROVAL_DENIED: &str = "ApprovalDenied";
    pub const BLOCKED: &str = "Blocked";
    pub const EXECUTION_ABANDONED: &str = "ExecutionAbandoned";
    pub const EXPRESSION: &str = "ExpressionError";
    pub const FATAL: &str = "FatalError";
    pub const GUARDRAIL_BLOCKED: &str = "GuardrailBlocked";
    pub const INVALID_ARGUMENTS: &str = "InvalidArguments";
    pub const INVALID_RESULT: &str = "InvalidResult";
    pub const MODEL_CONFIG: &str = "LLMConfigError";
    pub const OUTCOME_UNKNOWN: &str = "OutcomeUnknown";
    pub const QUESTION_EXPIRED: &str = "QuestionExpired";
    pub const RATE_LIMITED: &str = "RateLimited";
    pub const TIMEOUT: &str = "Timeout";
    pub const UNKNOWN_TOOL: &str = "UnknownTool";
}

/// The indexed key-value pairs of a run.
pub type Labels = std::collections::BTreeMap<String, String>;

payloads! {
    pub struct RunStarted {
        pub algo: String,
        pub input: Json,
        pub parent: Option<String>,
        pub run_tag: Option<String>,
        pub budget: Budget,
        #[serde(default)]
        pub agent: String,
        /// The hash of the run's resolved definition.
        #[serde(default)]
        pub definition: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub forked_from: Option<ForkPoint>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub retry: Option<RetryOrigin>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub reuse: Option<ReuseScope>,
        #[serde(default, skip_serializing_if = "Labels::is_empty")]
        pub labels: Labels,
        #[serde(default, skip_serializing_if = "Priority::is_normal")]
        pub priority: Priority,
    }

    /// The source run of a fork, and the seq of the last copied event.
    pub struct ForkPoint {
        pub run_id: String,
        pub seq: u64,
    }

    /// Appended after a scrub, with counts of what was erased from this run.
    pub struct RunErased {
        pub reason: String,
        pub events: u64,
        pub blobs: u64,
        #[serde(default)]
        pub provider_state: u64,
    }

    /// The run starts no more work, and is cancelled once its at-most-once calls and its children
    /// have ended.
    pub struct RunInterrupted {}

    pub struct Reason {
        #[serde(default)]
        pub reason: Option<String>,
    }

    pub struct TimerSet {
        pub kind: String,
        pub delay_ms: u64,
    }

    pub struct TimerFired {
        pub kind: String,
    }

    /// An external algorithm's request for a child, which `aaa.child.started` follows.
    pub struct ChildRequested {
        pub agent: String,
        #[serde(default = "Json::empty_object")]
        pub input: Json,
        #[serde(default)]
        pub tag: Option<String>,
    }

    pub struct ChildStarted {
        pub child_run_id: String,
        pub tag: Option<String>,
    }

    pub struct ChildCompleted {
        pub child_run_id: String,
        pub tag: Option<String>,
        pub outcome: Outcome,
        pub ledger: Ledger,
        /// Whether a client started the child, rather than the parent's algorithm.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        pub adopted: bool,
    }

    pub struct LlmRequested {
        pub request: ModelRequest,
        #[serde(default)]
        pub tag: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub conv: Option<Conv>,
    }

    pub struct LlmCompleted {
        pub tag: String,
        pub response: ModelResponse,
        pub usage: Usage,
        pub cost: Option<Money>,
        /// The rates used to calculate `cost`: one entry for each time that the provider sampled.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub rates: Vec<Rates>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub context: Option<Json>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub state_id: Option<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub state: Option<String>,
    }

    pub struct LlmFailed {
        pub tag: String,
        pub error: ModelError,
    }

    pub struct ModelError {
        #[serde(rename = "type")]
        pub error_type: String,
        pub message: String,
        pub retryable: bool,
    }

    /// A fragment of a streaming reply. Only the deltas of a request's last attempt belong to its
    /// reply.
    pub struct LlmDelta {
        pub text: String,
        pub tag: String,
        #[serde(default)]
        pub request: String,
        #[serde(default)]
        pub attempt: u32,
    }

    /// Fragments of tool call arguments. As with [`LlmDelta`], only the last attempt's are valid.
    pub struct LlmArgumentsDelta {
        pub calls: Vec<CallDelta>,
        pub tag: String,
        pub request: String,
        pub attempt: u32,
    }

    pub struct LlmAttemptFailed {
        pub tag: String,
        pub request: String,
        pub attempt: u32,
        pub error: ModelError,
        /// Absent if no attempt follows.
        pub retry_in_ms: Option<u64>,
        /// What the provider may have billed. Budgets count it; the ledger does not.
        pub possible_spend: Ledger,
        /// What the provider reported for an unusable reply. Both budgets and the ledger count it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub usage: Option<Usage>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub cost: Option<Money>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub rates: Vec<Rates>,
        /// The model that the request's next attempts use instead.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub fallback_model: Option<String>,
    }

    /// Replaces the messages of a conversation before index `upto`, whose hash is `prefix_hash`.
    pub struct ContextSummary {
        pub upto: usize,
        pub prefix_hash: String,
        pub text: String,
        pub usage: Usage,
        pub cost: Option<Money>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub rates: Vec<Rates>,
    }

    pub struct ToolRequested {
        pub call_id: String,
        pub name: String,
        #[serde(default = "Json::empty_object")]
        pub arguments: Json,
        /// The model's raw text, if it was not a JSON object.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub raw_arguments: Option<String>,
        /// Present for an inline step, which needs no declaration.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub step: Option<StepOptions>,
    }

    pub struct ToolStarted {
        pub call_id: String,
        pub name: String,
        pub attempt: u32,
        pub worker: String,
        pub idempotency_key: String,
    }

    pub struct ToolCompleted {
        pub call_id: String,
        pub name: String,
        pub result: Json,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub early: Option<EarlyResult>,
        /// The arguments that an approver put in place of the request's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub corrected_arguments: Option<Json>,
    }

    pub struct ToolFailed {
        pub call_id: String,
        pub name: String,
        pub error: ToolError,
        /// Only for an at-most-once call that had started.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub effect: Option<ToolEffect>,
        /// The arguments that an approver put in place of the request's.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        pub corrected_arguments: Option<Json>,
    }

    pub struct ToolFenced {
        pub call_id: String,
        pub attempt: u32,
        pub worker: String,
        pub reason: String,
    }

    pub struct ToolStaleResult {
        pub call_id: String,
        pub attempt: u32,
        /// The next attempt's number, if the call was to be retried.
        pub superseded_by: Option<u32>,
        pub worker: String,
        /// `completed` or `failed`.
        pub outcome: String,
        /// The result, or the error.
        pub data: Json,
    }

    pub struct ApprovalRequested {
        pub call_id: String,
        pub name: String,
        pub arguments: Json,
        #[serde(default)]
        pub reason: String,
        /// The requests with an unknown outcome, or the `runlog.tools.held` events, that block the
        /// call. Approving the call releases these holds.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        pub held_by: Vec<EventRef>,
    }
}

impl ChildCompleted {
    /// Returns the tag if the parent's algorithm assigned it.
    pub fn own_tag(&self) -> Option<&str> {
        self.tag.as_deref().filter(|_| !self.adopted)
    }
}

impl LlmRequested {
    /// The messages that the request adds to its conversation.
    pub fn get_new_messages(&mut self) -> &mut Vec<Message> {
        match &mut self.conv {
            Some(conv) => &mut conv.delta,
            None => &mut self.request.messages,
        }
    }
}

impl ToolError {
    pub fn new(error_type: impl Into<String>, message: impl Into<String>) -> Self {
        Self {
            error_type: error_type.into(),
            message: message.into(),
            traceback: None,
            details: None,
        }
    }
}
