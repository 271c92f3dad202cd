"""The payloads of the events that programs most often react to, as `Event.payload` gives them.

    match event.payload:
        case events.ApprovalRequested(call_id=call_id, name="refund"):
            run.approve(call_id)

`Event.data` has every field of any event.
"""

from dataclasses import dataclass, fields
from typing import Any, ClassVar, Literal, NotRequired, TypedDict, dataclass_transform

from ._outcome import OutcomeKind
from .model import ModelRequest, ModelResponse, Usage

_classes: dict[str, type["Payload"]] = {}


@dataclass_transform(frozen_default=True)
class Payload:
    event_type: ClassVar[str]

    def __init_subclass__(cls, event_type: str = "") -> None:
        dataclass(frozen=True)(cls)
        if event_type:
            cls.event_type = event_type
            _classes[event_type] = cls


def decode_payload(event_type: str, data: dict[str, Any]) -> Payload:
    cls: Any = _classes.get(event_type)
    if cls is None:
        return Other(event_type, data)
    payload: Payload = cls(**{field.name: data.get(field.name) for field in fields(cls)})
    return payload


class Error(TypedDict):
    type: str
    message: str
    traceback: NotRequired[str]


class ChildOutcome(TypedDict):
    kind: OutcomeKind
    value: Any
    reason: str | None


class Other(Payload):
    """An event of your own type, or of one that has no class here."""

    type: str
    data: dict[str, Any]


class RunStarted(Payload, event_type="aaa.run.started"):
    agent: str
    input: dict[str, Any]
    parent: str | None


class RunCompleted(Payload, event_type="aaa.run.completed"):
    kind: OutcomeKind
    value: Any
    reason: str | None


class RunCancel(Payload, event_type="aaa.run.cancel"):
    reason: str | None


class BudgetExceeded(Payload, event_type="aaa.budget.exceeded"):
    reason: str | None


class TimerSet(Payload, event_type="runlog.timer.set"):
    kind: str
    delay_ms: int


class TimerFired(Payload, event_type="aaa.timer.fired"):
    kind: str


class ChildStarted(Payload, event_type="aaa.child.started"):
    child_run_id: str
    tag: str | None


class ChildCompleted(Payload, event_type="aaa.child.completed"):
    child_run_id: str
    tag: str | None
    outcome: ChildOutcome


class LlmRequested(Payload, event_type="aaa.llm.requested"):
    request: ModelRequest
    tag: str
    conv: dict[str, Any] | None
    """`{prev, delta}`: the request that this one continues, and the new messages."""


class LlmDelta(Payload, event_type="aaa.llm.delta"):
    text: str
    tag: str
    request: str
    attempt: int


class LlmCompleted(Payload, event_type="aaa.llm.completed"):
    response: ModelResponse
    tag: str
    usage: Usage
    cost: float | None


class LlmAttemptFailed(Payload, event_type="runlog.llm.attempt_failed"):
    error: Error
    tag: str
    request: str
    attempt: int
    retry_in_ms: int | None
    fallback_model: str | None


class LlmFailed(Payload, event_type="aaa.llm.failed"):
    error: Error
    tag: str


class ToolRequested(Payload, event_type="aaa.tool.requested"):
    call_id: str
    name: str
    arguments: dict[str, Any]


class ToolStarted(Payload, event_type="aaa.tool.started"):
    call_id: str
    name: str
    attempt: int
    worker: str
    idempotency_key: str


class ToolCompleted(Payload, event_type="aaa.tool.completed"):
    call_id: str
    name: str
    result: Any
    corrected_arguments: dict[str, Any] | None


class ToolFailed(Payload, event_type="aaa.tool.failed"):
    call_id: str
    name: str
    error: Error
    effect: Literal["unknown", "possible", "none"] | None
    corrected_arguments: dict[str, Any] | None


class ApprovalRequested(Payload, event_type="aaa.approval.requested"):
    call_id: str
    name: str
    arguments: dict[str, Any]
    reason: str


class ApprovalGranted(Payload, event_type="aaa.approval.granted"):
    call_id: str
    by: str | None
    arguments: dict[str, Any] | None
    """The approver's correction."""


class ApprovalDenied(Payload, event_type="aaa.approval.denied"):
    call_id: str
    by: str | None
    reason: str | None


class QuestionAsked(Payload, event_type="runlog.question.asked"):
    call_id: str
    question: str
    choices: list[str]
    expiry_ms: int | None


class QuestionAnswered(Payload, event_type="runlog.question.answered"):
    call_id: str
    text: str
    by: str | None


class QuestionExpired(Payload, event_type="runlog.question.expired"):
    call_id: str


class RunInterrupted(Payload, event_type="runlog.run.interrupted"):
    pass


class RunPaused(Payload, event_type="runlog.run.paused"):
    reason: Literal["operator", "budget"]
    message: str | None
    by: str | None


class RunResumed(Payload, event_type="runlog.run.resumed"):
    by: str | None


class RunRetried(Payload, event_type="runlog.run.retried"):
    run_id: str
    """Of the retry."""


class BudgetChanged(Payload, event_type="runlog.budget.changed"):
    budget: dict[str, Any]
    by: str | None


class GuardVerdict(Payload, event_type="aaa.guard.verdict"):
    guard: str
    stage: str
    action: str
    categories: list[str]


class SessionMessage(Payload, event_type="aaa.session.message"):
    turn: int
    text: str


class SessionQueued(Payload, event_type="runlog.session.queued"):
    text: str
    on_busy: Literal["enqueue", "interrupt", "steer"]


class SessionSteered(Payload, event_type="runlog.session.steered"):
    turn: int
    text: str
    queued_seq: int


class SessionAnswered(Payload, event_type="runlog.session.answered"):
    turn: int
    text: str
    run_id: str
    call_id: str


class SessionReply(Payload, event_type="aaa.session.reply"):
    turn: int
    text: str
    kind: OutcomeKind
    reason: str | None
    run_id: str
