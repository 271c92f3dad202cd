"""A durable runtime for LLM agents: runs survive crashes, and side effects do not repeat."""

import importlib
from typing import TYPE_CHECKING

from . import errors, model, v1
from ._app import App
from ._async_client import AsyncClient, AsyncRun, AsyncSentMessage, AsyncSession
from ._context import Context, get_context
from ._direct_calls import allow_direct_model_calls
from ._outcome import Outcome, OutcomeKind
from ._sync_client import Client, Run, SentMessage, Session
from ._task import ModelCall, TaskContext, get_task
from ._tokens import Token
from .errors import (
    ApprovalDeniedError,
    ModelError,
    OutcomeUnknownError,
    Park,
    QuestionExpiredError,
    RpcError,
    RunFailedError,
    RunlogError,
    RunParkedError,
    ToolError,
    ToolTimeoutError,
)
from .model import Reply
from .v1 import Event

if TYPE_CHECKING:
    from . import events
else:

    def __getattr__(name: str) -> object:
        # Its classes are slow to create, and most programs use none.
        if name == "events":
            return importlib.import_module(".events", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "App",
    "ApprovalDeniedError",
    "AsyncClient",
    "AsyncRun",
    "AsyncSentMessage",
    "AsyncSession",
    "Client",
    "Context",
    "Event",
    "ModelCall",
    "ModelError",
    "Outcome",
    "OutcomeKind",
    "OutcomeUnknownError",
    "Park",
    "QuestionExpiredError",
    "Reply",
    "RpcError",
    "Run",
    "RunFailedError",
    "RunParkedError",
    "RunlogError",
    "SentMessage",
    "Session",
    "TaskContext",
    "Token",
    "ToolError",
    "ToolTimeoutError",
    "allow_direct_model_calls",
    "errors",
    "events",
    "get_context",
    "get_task",
    "model",
    "v1",
]
