"""Rejects the direct model requests of Pydantic AI, which has no hook for all agents."""

from __future__ import annotations

from pydantic_ai import models

from .._direct_calls import build_bypass_error, is_direct_call_forbidden


class _ContextualPermission:
    """Each provider's model tests `ALLOW_MODEL_REQUESTS` before a request, in the caller's task."""

    def __bool__(self) -> bool:
        if is_direct_call_forbidden():
            raise build_bypass_error(
                "a request of Pydantic AI",
                "give the agent `capabilities=[RunlogDurability()]`, and run it in a durable "
                "function or in a tool that has `runs_agent`",
            )
        return True


def install_guard() -> None:
    # `False` forbids every request already.
    if models.ALLOW_MODEL_REQUESTS is True:
        models.ALLOW_MODEL_REQUESTS = _ContextualPermission()  # type: ignore[assignment]
