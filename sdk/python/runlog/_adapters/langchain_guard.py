"""Rejects the direct model calls of LangChain. It requires only `langchain-core`."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.tracers.context import register_configure_hook

from .._direct_calls import build_bypass_error, is_direct_call_forbidden


class _BypassDetector(BaseCallbackHandler):
    """LangChain calls it before any model, whichever middleware or tool owns that model."""

    raise_error = True
    run_inline = True

    def on_chat_model_start(self, serialized: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if kwargs["invocation_params"].get("_type") != "runlog" and is_direct_call_forbidden():
            raise build_bypass_error(
                f"a call to {serialized['name']}",
                'use `RunlogChatModel(model="PROVIDER/MODEL")`, and list `RunlogMiddleware` last '
                "in the `middleware` of an agent",
            )

    on_llm_start = on_chat_model_start


_detector = ContextVar[_BypassDetector | None]("runlog_langchain_bypass_detector", default=None)
register_configure_hook(_detector, inheritable=False)


def install_guard() -> None:
    """Applies to the current task, and to the tasks, threads and steps that it starts."""
    _detector.set(_BypassDetector())
