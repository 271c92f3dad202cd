"""Runs Pydantic AI's tool calls as steps."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ValidationError
from pydantic_ai import RunContext
from pydantic_ai.durable_exec import JSON_CODEC, durable_unit_scope
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.messages import ToolCallPart, ToolReturn, ToolReturnContent
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import FunctionToolset, ToolsetTool, WrapperToolset

from .._adapters.tools import format_tool_error, is_agent_tool, run_tool_step
from .._context import get_context
from ..errors import ToolError

Payload = dict[str, Any]
"""A tool's result as JSON, with a `kind` such as `tool_return` or `model_retry`."""

current_tool_call: ContextVar[ToolCallPart] = ContextVar("runlog_pydantic_ai_tool_call")

_PAYLOAD_KEY = "$pydantic_ai"
_STEP_METADATA_KEY = "runlog_step"
_RETRY_ERROR_TYPE = "RetryRequested"


def is_step(tool_name: str, definition: ToolDefinition) -> bool:
    """False also for a tool that a wrapper toolset implements itself, such as tool search."""
    is_wrapped = _STEP_METADATA_KEY in (definition.metadata or {})
    return is_wrapped and definition.durable is not False and not is_agent_tool(tool_name)


def apply_correction(
    ctx: RunContext[Any], tool: ToolsetTool[Any], args: dict[str, Any], approved: dict[str, Any]
) -> dict[str, Any]:
    """Returns the validated `args`, with the values that an approver changed in `approved`."""
    requested = current_tool_call.get().args_as_dict()
    if approved == requested:
        return args
    try:
        before, after = (
            tool.args_validator.validate_python(arguments, context=ctx.validation_context)
            for arguments in (requested, approved)
        )
    except ValidationError as error:
        raise ToolError(str(error), type="InvalidArguments", no_effect=True) from error
    # A hook may have changed `args`, so values that the approver did not change come from there.
    unchanged = {k: v for k, v in args.items() if before.get(k, v) == after.get(k, v)}
    removed = before.keys() - after.keys()
    return {k: v for k, v in (after | unchanged).items() if k not in removed}


def convert_tool_error(error: ToolError) -> Exception:
    if error.type == _RETRY_ERROR_TYPE:
        return ModelRetry(str(error))
    return ToolFailed(format_tool_error(error))


async def call_tool_in_step(
    ctx: RunContext[Any],
    tool: ToolsetTool[Any],
    args: dict[str, Any],
    call_tool: Callable[[dict[str, Any]], Awaitable[Payload]],
) -> Payload:
    async def invoke_tool(approved: dict[str, Any]) -> object:
        with durable_unit_scope():
            payload = await call_tool(apply_correction(ctx, tool, args, approved))
        # A failed step holds an equal repeat for approval, and a plain result is readable.
        match payload:
            case {"kind": "tool_failed", "message": message} if len(payload) == 2:
                raise ToolError(message)
            case {"kind": "model_retry", "message": message} if message.startswith("Timed out"):
                raise ToolError(message, type=_RETRY_ERROR_TYPE)
            case {"kind": "tool_return", "result": result} if len(payload) == 2:
                if not (isinstance(result, dict) and _PAYLOAD_KEY in result):
                    return result
        return {_PAYLOAD_KEY: payload}

    call = current_tool_call.get()
    try:
        logged = await run_tool_step(
            call.tool_name, call.tool_call_id, call.args_as_dict(), invoke_tool
        )
    except ToolError as error:
        raise convert_tool_error(error) from error
    if isinstance(logged, dict) and _PAYLOAD_KEY in logged:
        return dict(logged[_PAYLOAD_KEY])
    return {"kind": "tool_return", "result": logged}


@dataclass
class StepToolset(WrapperToolset[Any]):
    """Wraps each leaf toolset.

    `BaseDurabilityCapability` makes the steps of a `FunctionToolset` that has an `id`. This class
    makes those of every other toolset, for which that class either requires an `id` or makes none.
    """

    makes_steps: bool = True

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = dict(await super().get_tools(ctx))
        for name, tool in tools.items():
            metadata = {**(tool.tool_def.metadata or {}), _STEP_METADATA_KEY: True}
            tools[name] = replace(tool, tool_def=replace(tool.tool_def, metadata=metadata))
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if not (
            self.makes_steps
            and get_context()
            and is_step(current_tool_call.get().tool_name, tool.tool_def)
        ):
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)

        async def call_wrapped_tool(args: dict[str, Any]) -> Payload:
            try:
                result = await self.wrapped.call_tool(name, args, ctx, tool)
            except ModelRetry as error:
                # An MCP toolset raises this for any error, after which the effect is unknown.
                if not isinstance(self.wrapped, FunctionToolset):
                    raise ToolError(error.message, type=_RETRY_ERROR_TYPE) from error
                return {"kind": "model_retry", "message": error.message}
            except ToolFailed as error:
                return {"kind": "tool_failed", "message": error.message}
            except ApprovalRequired as error:
                return {"kind": "approval_required", "metadata": error.metadata}
            except CallDeferred as error:
                return {"kind": "call_deferred", "metadata": error.metadata, "type": error.kind}
            if isinstance(result, ToolReturn):
                return {"kind": "rich_return", "result": JSON_CODEC.dump(ToolReturn, result)}
            return {"kind": "tool_return", "result": JSON_CODEC.dump(ToolReturnContent, result)}

        payload = await call_tool_in_step(ctx, tool, tool_args, call_wrapped_tool)
        match payload["kind"]:
            case "model_retry":
                raise ModelRetry(payload["message"])
            case "approval_required":
                raise ApprovalRequired(payload["metadata"])
            case "call_deferred":
                raise CallDeferred(payload["metadata"], kind=payload["type"])
            case "rich_return":
                return JSON_CODEC.load(ToolReturn, payload["result"])
        return JSON_CODEC.load(ToolReturnContent, payload["result"])
