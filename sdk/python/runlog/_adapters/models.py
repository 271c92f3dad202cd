"""Sends a framework's model request through the server."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

from .._serialization import dump_json
from ..errors import UnsupportedFeatureError
from ..model import Message, ModelResponse, ToolSpec
from .runs import get_agent_run, require_context, sanitize_name

_PROVIDER_ALIASES = {
    "openai-chat": "openai",
    "openai-responses": "openai",
    "google": "gemini",
    "google-gla": "gemini",
    "google_genai": "gemini",
}
_PROVIDER_HOSTS = {
    "openai": "api.openai.com",
    "anthropic": "api.anthropic.com",
    "gemini": "generativelanguage.googleapis.com",
    "openrouter": "openrouter.ai",
}
# The server drops these from `params`, since it controls what is sent, billed and stored.
_RESERVED_PARAMS = frozenset(
    {"background", "best_of", "conversation", "functions", "input", "instructions", "messages"}
    | {"model", "n", "n_cmpl", "previous_response_id", "prompt", "system", "tools"}
)

_scope: ContextVar[tuple[str, ...]] = ContextVar("runlog_model_call_scope", default=())


@contextlib.contextmanager
def enter_scope(name: str) -> Iterator[None]:
    """Distinguishes the model calls inside it from concurrent ones with equal messages."""
    token = _scope.set((*_scope.get(), name))
    try:
        yield
    finally:
        _scope.reset(token)


def build_unsupported_error(feature: str) -> UnsupportedFeatureError:
    return UnsupportedFeatureError(f"{feature} cannot be expressed in a runlog model request")


def build_model_name(provider: str, model: str, base_url: str | None = None) -> str:
    """Returns `provider/model`. It raises if that would redirect requests from `base_url`."""
    provider = _PROVIDER_ALIASES.get(provider, provider)
    host = urlsplit(base_url).hostname if base_url else None
    if host and host != _PROVIDER_HOSTS.get(provider, host):
        raise UnsupportedFeatureError(
            f"the model {model!r} has a custom base URL on {host}: add it under `providers` in "
            'runlog.yaml, and pass `model="PROVIDER/MODEL"` to `app.add_agent`'
        )
    return f"{provider}/{model}"


def get_replacement_model() -> str | None:
    """Returns the `model` option of `App.add_agent`, which replaces the framework's models."""
    run = get_agent_run()
    return run.declared_model if run.replaces_models else None


def build_tool_choice(choice: str) -> object:
    """`choice` is `auto`, `none`, `required` or a tool's name."""
    if choice in ("auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}


def _build_params(model: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    params = {name: value for name, value in settings.items() if value is not None}
    params |= params.pop("extra_body", {})
    if reserved := params.keys() & _RESERVED_PARAMS:
        raise build_unsupported_error(f"the parameter {min(reserved)!r}")
    if model.startswith("anthropic/") and "stop" in params:
        params["stop_sequences"] = params.pop("stop")
    return params


def _build_key(agent_name: str, messages: Sequence[Message]) -> str:
    """Identifies a call by its agent, its user messages and the earlier replies.

    Instructions, tool lists and settings are omitted: they can contain the date, or change in a
    deployment, without invalidating a logged reply.
    """
    turns = [
        [message.get("content"), [call.get("id") for call in message.get("tool_calls", [])]]
        for message in messages
        if message["role"] in ("user", "assistant")
    ]
    digest = hashlib.sha256(dump_json([_scope.get(), agent_name, turns]).encode()).hexdigest()
    return f"{sanitize_name(agent_name or 'agent')}-{digest[:16]}"


async def request_reply(
    model: str,
    messages: Sequence[Message],
    *,
    agent_name: str,
    tools: Sequence[ToolSpec],
    response_schema: Mapping[str, Any] | None,
    settings: Mapping[str, Any],
) -> ModelResponse:
    """`settings` has the names of the Chat Completions API. Raises `ModelError`."""
    run = get_agent_run()
    model = get_replacement_model() or model
    reply = await require_context().ask(
        messages,
        # `None` selects the run's model, which the start request may have replaced.
        model=None if model == run.declared_model else model,
        tools=tools,
        response_schema=response_schema,
        params=_build_params(model, settings),
        stream=run.stream,
        key=_build_key(agent_name, messages),
        ignore_changes=True,
    )
    return reply.response
