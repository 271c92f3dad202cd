"""Converts the interrupts of `HumanInTheLoopMiddleware` to approvals."""

from __future__ import annotations

import weakref
from typing import Any

from langchain_core.messages import ToolCall

from .._adapters.runs import get_agent_run, require_context
from .._context import Context
from ..errors import UnsupportedFeatureError

# A batched interrupt identifies calls by name and arguments, and a step by its id.
_open_calls = weakref.WeakKeyDictionary[Context, dict[str, ToolCall]]()


def get_open_calls() -> dict[str, ToolCall]:
    """Returns the calls that a model has requested and that have not started, by id."""
    return _open_calls.setdefault(require_context(), {})


def build_interrupt_error() -> UnsupportedFeatureError:
    return UnsupportedFeatureError(
        "`interrupt()` is supported only in `HumanInTheLoopMiddleware`, listed before "
        "`RunlogMiddleware`"
    )


def _find_call_ids(action: dict[str, Any]) -> list[str]:
    calls = {id: call for id, call in get_open_calls().items() if call["name"] == action["name"]}
    # If another middleware has changed the arguments, every open call of the tool is held.
    call_ids = [id for id, call in calls.items() if call["args"] == action["args"]] or list(calls)
    if not call_ids:
        raise UnsupportedFeatureError(
            f"approval was requested for {action['name']!r}, which no agent with "
            "`RunlogMiddleware` has called"
        )
    return call_ids


def build_resume_value(interrupt_value: object) -> dict[str, Any]:
    """Lets each call proceed to its step, which the server holds until a person decides."""
    approval_call_ids = get_agent_run().approval_call_ids
    match interrupt_value:
        case {"type": "tool_approval", "tool_call_id": str(call_id)} if call_id in get_open_calls():
            approval_call_ids.add(call_id)
            return {"type": "approve"}
        case {"action_requests": list(actions), "review_configs": list(configs)}:
            for action, config in zip(actions, configs, strict=True):
                if "approve" not in config["allowed_decisions"]:
                    raise UnsupportedFeatureError(
                        f"`allowed_decisions` for {action['name']!r} must include 'approve'"
                    )
                approval_call_ids.update(_find_call_ids(action))
            return {"decisions": [{"type": "approve"} for _ in actions]}
    raise build_interrupt_error()
