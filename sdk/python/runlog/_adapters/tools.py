"""Runs a framework's tool call as a step."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any, cast

from .._context import StepOptions
from .._task import get_task
from ..errors import ToolError
from . import deps
from .models import enter_scope
from .runs import get_agent_run, require_context, sanitize_name

Invoke = Callable[[dict[str, Any]], Awaitable[Any]]
"""Calls the tool with the arguments as approved."""

_DEPS_KEY = "$deps"


def format_tool_error(error: ToolError) -> str:
    """Returns the text that the model receives."""
    return str(error) if error.type == "ToolError" else f"{error.type}: {error}"


def _build_step_options(name: str, call_id: str, arguments: dict[str, Any]) -> StepOptions:
    run = get_agent_run()
    options: dict[str, Any] = {**run.tool_options.get(name, {}), "key": call_id}
    options.pop("runs_agent", None)
    if call_id in run.approval_call_ids:
        options["requires_approval"] = True
    options["reads_arguments"] = True
    # The call id identifies the step, so a deployment can change a tool's options.
    return cast(StepOptions, {**options, "arguments": arguments, "ignore_changes": True})


def is_agent_tool(name: str) -> bool:
    return get_agent_run().tool_options.get(name, {}).get("runs_agent", False)


async def run_tool_step(name: str, call_id: str, arguments: dict[str, Any], invoke: Invoke) -> Any:
    """Raises `ToolError` for a failure that the model should receive."""
    run_deps = get_agent_run().per_run_deps
    has_executed = False

    async def execute_tool() -> object:
        nonlocal has_executed
        has_executed = True
        snapshot = deps.take_snapshot(run_deps)
        result = await invoke(get_task().arguments)
        changes = deps.find_changes(run_deps, snapshot)
        if changes or (isinstance(result, dict) and _DEPS_KEY in result):
            return {_DEPS_KEY: changes, "result": result}
        return result

    options = _build_step_options(name, call_id, arguments)
    logged = await require_context().step(sanitize_name(name), execute_tool, **options)
    if not (isinstance(logged, dict) and _DEPS_KEY in logged):
        return logged
    if logged[_DEPS_KEY] and not has_executed:
        deps.apply_changes(run_deps, logged[_DEPS_KEY])
    return logged["result"]


async def run_tool_without_step(
    name: str, call_id: str, arguments: dict[str, Any], invoke: Invoke
) -> Any:
    """For a tool whose code is replayed. If it requires approval, only the approval is a step."""
    options = _build_step_options(name, call_id, arguments)
    if options.get("requires_approval"):

        async def get_approved_arguments() -> dict[str, Any]:
            return get_task().arguments

        options["at_least_once"] = True
        context = require_context()
        arguments = await context.step(sanitize_name(name), get_approved_arguments, **options)
    with enter_scope(call_id):
        return await invoke(arguments)
