"""Declares a framework's agent as a durable function, and holds the state of one execution."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import re
import weakref
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict

from .._app import App
from .._context import Context, current_context, get_context
from .._direct_calls import DIRECT_CALL_HINT, is_direct_call_forbidden
from .._serialization import Duration, dump_json
from ..errors import UnsupportedFeatureError
from ..model import Part

_MAX_NAME_LENGTH = 64


class AgentToolOptions(TypedDict, total=False):
    """The settings of one tool of a framework's agent."""

    at_least_once: bool
    max_attempts: int
    requires_approval: bool
    timeout: Duration
    runs_agent: bool
    """The tool is not a step. Its code is replayed, and the agent that it runs is logged."""


class ModelCallInStepError(UnsupportedFeatureError):
    """A step cannot make requests, so a model call in it cannot go through the server."""


@dataclass(kw_only=True)
class AgentRun:
    """The state of one instance of a durable function that runs agents."""

    declared_model: str | None = None
    """The `model` of the agent's definition, which a start request can replace."""
    replaces_models: bool = False
    """Whether every model call uses `declared_model`."""
    stream: bool = True
    tool_options: Mapping[str, AgentToolOptions] = field(default_factory=dict)
    per_run_deps: object = None
    approval_call_ids: set[str] = field(default_factory=set)
    """The tool calls for which the framework has requested approval."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)


@dataclass(frozen=True)
class AgentInput:
    task: str
    attachments: list[Part]
    deps: Any
    run_options: dict[str, Any]
    """Keyword arguments for the framework's own run method."""


_agent_runs = weakref.WeakKeyDictionary[Context, AgentRun]()


def is_in_durable_function() -> bool:
    """Unlike `get_context()`, this is also true in a step that does not allow direct calls."""
    return current_context.get() is not None and is_direct_call_forbidden()


def require_context() -> Context:
    if context := get_context():
        return context
    if is_in_durable_function():
        raise ModelCallInStepError(
            "a model cannot be called inside a step: if a tool runs an agent, pass "
            '`tool_options={"TOOL": {"runs_agent": True}}` to `app.add_agent`. ' + DIRECT_CALL_HINT
        )
    raise RuntimeError(
        "a runlog model was called outside a durable function: start the agent with `app.run`"
    )


def get_agent_run() -> AgentRun:
    """A function that was not declared by `declare_agent` gets the default settings."""
    context = require_context()
    if context not in _agent_runs:
        _agent_runs[context] = AgentRun()
    return _agent_runs[context]


def sanitize_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:_MAX_NAME_LENGTH] or "_"


def _validate_tool_options(tool_options: Mapping[str, AgentToolOptions]) -> None:
    for tool_name, options in tool_options.items():
        if unknown := options.keys() - AgentToolOptions.__optional_keys__:
            raise TypeError(f"tool_options[{tool_name!r}] has the unknown key {min(unknown)!r}")


async def _create_deps(deps: Any, exit_stack: contextlib.AsyncExitStack) -> object:
    """`deps` is what `deps_factory` returned."""
    if isinstance(deps, contextlib.AbstractAsyncContextManager):
        return await exit_stack.enter_async_context(deps)
    return await deps if inspect.isawaitable(deps) else deps


def declare_agent(
    app: App,
    execute_agent: Callable[[Context, AgentInput], Awaitable[object]],
    agent_name: str | None,
    agent_model: str | None,
    /,
    *,
    name: str | None = None,
    model: str | None = None,
    deps: object = None,
    deps_factory: Callable[[Context], object] | None = None,
    tool_options: Mapping[str, AgentToolOptions] | None = None,
    run_options: Mapping[str, Any] | None = None,
    stream: bool = True,
    **fields: Any,
) -> str:
    """The keyword arguments are the options of `App.add_agent`. Returns the declared name."""
    name = name or (agent_name and sanitize_name(agent_name))
    if not name:
        raise ValueError("the agent has no name: pass `name=` to `app.add_agent`")
    if deps is not None and deps_factory is not None:
        raise TypeError("`deps` and `deps_factory` are mutually exclusive")
    _validate_tool_options(tool_options or {})
    declared_model = model or agent_model

    async def run_agent(ctx: Context, task: str, attachments: list[Part] | None = None) -> object:
        run = _agent_runs[ctx] = AgentRun(
            declared_model=declared_model,
            replaces_models=model is not None,
            stream=stream,
            tool_options=tool_options or {},
        )
        with ctx.use_local_timers():
            async with contextlib.AsyncExitStack() as exit_stack:
                if deps_factory:
                    # The dependencies may refer to `ctx`, which would keep its entry alive.
                    exit_stack.callback(setattr, run, "per_run_deps", None)
                    run.per_run_deps = await _create_deps(deps_factory(ctx), exit_stack)
                run_deps = run.per_run_deps if deps_factory else deps
                agent_input = AgentInput(task, attachments or [], run_deps, {**(run_options or {})})
                output = await execute_agent(ctx, agent_input)
        if isinstance(output, str):
            return {"text": output}
        return {"text": dump_json(output), "output": output}

    if declared_model:
        fields["model"] = declared_model
    app.function(run_agent, name=name, **{"tools": [], **fields})
    return name
