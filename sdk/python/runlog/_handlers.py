"""Calls the user's tools, providers and durable functions, and encodes their results."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from pydantic_core import ValidationError

from ._context import Context, current_context
from ._direct_calls import allow_direct_model_calls, install_guards
from ._exception_codec import encode_exception
from ._instance import Instance
from ._loop_hooks import current_instance
from ._registry import Function, Registry, Tool
from ._serialization import dump_json
from ._task import ModelCall
from ._threads import call_function
from .errors import Park, ToolError

logger = logging.getLogger("runlog")
# The server would refuse a larger value, and in the end park the run.
_MAX_OUTCOME_BYTES = 1 << 20


def _format_validation_error(error: ValidationError) -> str:
    problems = error.errors(include_url=False)
    return "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in problems)


async def call_tool(tool: Tool, arguments: dict[str, Any]) -> object:
    try:
        bound = tool.parameters.bind_arguments(arguments)
    except ValidationError as error:
        message = _format_validation_error(error)
        raise ToolError(message, type="InvalidArguments", no_effect=True) from None
    install_guards()
    return await call_function(tool.function, *bound.args, **bound.kwargs)


async def call_provider(function: Callable[..., Any], call: ModelCall) -> object:
    # The server has budgeted this call.
    with allow_direct_model_calls():
        response = await call_function(function, call)
    if isinstance(response, str):
        response = {"message": {"role": "assistant", "content": response}}
    finish_reason = "tool_calls" if response["message"].get("tool_calls") else "stop"
    return {"response": {"finish_reason": finish_reason, **response}}


def _find_park(error: BaseException) -> BaseException | None:
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(_find_park, error.exceptions)), None)
    return error if isinstance(error, Park) else None


async def _call_durable_function(function: Function, context: Context, input: Any) -> str:
    try:
        bound = function.parameters.bind_input(input)
    except ValidationError as error:
        reason = f"input: {_format_validation_error(error)}"
        return dump_json({"outcome": {"kind": "invalid_input", "value": None, "reason": reason}})
    install_guards()
    value = dump_json(await function.function(context, *bound.args, **bound.kwargs))
    if (byte_count := len(value.encode())) > _MAX_OUTCOME_BYTES:
        raise ValueError(
            f"{function.name} returned {byte_count} bytes of JSON, and the limit of a run's value "
            f"is {_MAX_OUTCOME_BYTES}: store the data in a step, and return a reference to it"
        )
    return f'{{"value":{value}}}'


async def run_instance(instance: Instance, function: Function, registry: Registry) -> None:
    context = Context(instance, registry)
    current_instance.set(instance)
    current_context.set(context)
    try:
        result = await _call_durable_function(function, context, instance.start["input"])
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        if instance.is_stopped:
            return
        park = _find_park(error)
        if not park:
            logger.exception("run %r of %s failed", context.run_id, function.name)
        result = dump_json({"error": {**encode_exception(park or error), "park": bool(park)}})
    if instance.is_stopped:
        return
    try:
        instance.native.finish(instance.id, result)
    except ValueError as error:
        instance.native.finish(instance.id, dump_json({"error": encode_exception(error)}))
    except asyncio.CancelledError:
        # The instance was stopped natively, and its `stop` command is on its way.
        return
