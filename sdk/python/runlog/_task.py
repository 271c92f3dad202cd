"""What a tool, a step or a provider knows about its call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ._async_client import AsyncClient
from ._serialization import load_json
from ._sync_client import Client
from .model import ModelRequest


@dataclass
class TaskContext:
    """One attempt at one call."""

    _app_client: AsyncClient = field(repr=False)
    run_id: str
    tenant: str
    meta: dict[str, Any]
    user: str
    """On whose behalf the run acts. Empty if on nobody's."""
    attempt: int
    """From 1."""
    idempotency_key: str
    """The same for every attempt at this call, and different for every other call."""
    traceparent: str
    tracestate: str
    _arguments_json: str = field(default="{}", repr=False)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """As JSON, after any correction by an approver."""
        arguments: dict[str, Any] = load_json(self._arguments_json)
        return arguments

    @cached_property
    def cancelled(self) -> threading.Event:
        """Set after a timeout or a cancel. A thread cannot be stopped, so it should poll this."""
        # `setdefault` is atomic, and the loop and the tool's thread may both be here.
        event: threading.Event = vars(self).setdefault("_cancelled", threading.Event())
        return event

    @property
    def async_client(self) -> AsyncClient:
        """The app's client, in this call's tenant and trace."""
        client = self._app_client.for_tenant(self.tenant)
        return client.with_trace(self.traceparent, self.tracestate)

    @property
    def client(self) -> Client:
        """As `async_client`, for synchronous code."""
        client = Client._from_connection(self._app_client._connection).for_tenant(self.tenant)
        return client.with_trace(self.traceparent, self.tracestate)


current_task: ContextVar[TaskContext | None] = ContextVar("runlog_task", default=None)


def get_task() -> TaskContext:
    """The context of the tool, step or provider that is running."""
    if task := current_task.get():
        return task
    raise RuntimeError("get_task() was called outside a tool, a step or a provider")


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """One attempt at a model's reply."""

    request: ModelRequest
    """With the whole transcript."""
    max_output_tokens: int | None
    """The reply must not be longer, since a budget depends on it."""
    _push_delta: Callable[[str, bool], None] = field(repr=False)

    def push_text(self, text: str) -> None:
        """Streams more of the answer, if the request has `stream`."""
        self._push_delta(text, False)

    def push_reasoning(self, text: str) -> None:
        self._push_delta(text, True)
