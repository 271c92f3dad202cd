"""Rejects a framework's model call that would bypass the server, and so the run's budget."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from ._context import current_context
from ._task import current_task
from .errors import UnsupportedFeatureError

# By a module that is loaded whenever its framework can call a model. Each has `install_guard`.
_GUARD_MODULES = {
    "pydantic_ai.models": "runlog._adapters.pydantic_ai_guard",
    "agents.model_settings": "runlog.openai_agents._runner",
    "langchain_core.language_models": "runlog._adapters.langchain_guard",
}
DIRECT_CALL_HINT = (
    "To make the call without a budget, put it in a step or a tool, under "
    "`with runlog.allow_direct_model_calls()`"
)

_is_allowed = ContextVar("runlog_allows_direct_model_calls", default=False)


@contextlib.contextmanager
def allow_direct_model_calls() -> Iterator[None]:
    """Lets a framework in a step or a tool call its provider, outside the budget and the guards."""
    token = _is_allowed.set(True)
    try:
        yield
    finally:
        _is_allowed.reset(token)


def is_direct_call_forbidden() -> bool:
    # A function's own code is replayed, so it would repeat a direct call.
    return not _is_allowed.get() if current_task.get() else current_context.get() is not None


def build_bypass_error(subject: str, remedy: str) -> UnsupportedFeatureError:
    return UnsupportedFeatureError(
        f"{subject} would bypass the server and its budget: {remedy}. {DIRECT_CALL_HINT}"
    )


@functools.cache
def _import_guard(module_name: str) -> Callable[[], None]:
    try:
        install_guard: Callable[[], None] = importlib.import_module(module_name).install_guard
    except ImportError as error:
        logging.getLogger("runlog").warning(
            "direct model calls are not detected, since %s cannot be imported: %s",
            module_name,
            error,
        )
        return lambda: None
    return install_guard


def install_guards() -> None:
    """Call it in the task of a function or a tool. It imports no framework that is not loaded."""
    for framework_module, guard_module in _GUARD_MODULES.items():
        if framework_module in sys.modules:
            _import_guard(guard_module)()
