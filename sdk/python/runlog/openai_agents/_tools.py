"""Runs the function tools of the OpenAI Agents SDK as steps."""

from __future__ import annotations

import copy
import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import jsonschema
from agents import FunctionTool, ModelBehaviorError, RunContextWrapper, ToolOriginType
from agents.exceptions import ToolTimeoutError
from agents.mcp import MCPToolCustomDataContext
from agents.tool import (
    default_tool_timeout_error_message,
    get_function_tool_origin,
    invoke_function_tool,
    maybe_invoke_function_tool_failure_error_function,
    set_function_tool_failure_error_function,
)
from agents.tool_context import ToolContext

from .._adapters.messages import parse_arguments
from .._adapters.runs import get_agent_run
from .._adapters.tools import (
    format_tool_error,
    is_agent_tool,
    run_tool_step,
    run_tool_without_step,
)
from .._context import get_context
from .._serialization import dump_json
from .._value_codec import encode_value
from ..errors import ToolError, UnsupportedFeatureError

MALFORMED_ARGUMENTS_MESSAGE = "InvalidArguments: the arguments are not a JSON object"

_mcp_errors: ContextVar[list[object] | None] = ContextVar("runlog_mcp_errors", default=None)


@dataclass
class _McpErrorDetector:
    """Wraps a server's `custom_data_extractor`, the only hook that receives `isError`."""

    extractor: Any

    def __call__(self, context: MCPToolCustomDataContext) -> Any:
        if context.is_error and (errors := _mcp_errors.get()) is not None:
            errors.append(context.tool_output)
        return self.extractor(context) if self.extractor else None


def _detect_mcp_errors(context: ToolContext[Any]) -> list[object]:
    """Returns a list that receives the output of each failed MCP call in the current task."""
    for server in context.agent.mcp_servers if context.agent else []:
        if not isinstance(server.custom_data_extractor, _McpErrorDetector):
            server.custom_data_extractor = _McpErrorDetector(server.custom_data_extractor)
    errors: list[object] = []
    _mcp_errors.set(errors)
    return errors


class _DurableInvoker:
    """Replaces `on_invoke_tool`. Outside a durable function it calls the original tool."""

    def __init__(self, tool: FunctionTool) -> None:
        self._original = copy.copy(tool)
        # This copy raises its errors, so that the step is logged as failed.
        self._raising = set_function_tool_failure_error_function(copy.copy(tool), None)
        self._raising.timeout_behavior = "raise_exception"
        origin = get_function_tool_origin(tool)
        self._runs_agent = origin is not None and origin.type is ToolOriginType.AGENT_AS_TOOL

    async def __call__(self, context: ToolContext[Any], arguments_text: str) -> Any:
        name, arguments = self._original.name, parse_arguments(arguments_text)

        async def invoke_original(approved: dict[str, Any] | None) -> Any:
            text = arguments_text if approved == arguments else dump_json(approved)
            return await invoke_function_tool(
                function_tool=self._original, context=context, arguments=text
            )

        if get_context() is None:
            return await invoke_original(arguments)
        if arguments is None:
            return MALFORMED_ARGUMENTS_MESSAGE
        try:
            if self._runs_agent or is_agent_tool(name):
                return await run_tool_without_step(
                    name, context.tool_call_id, arguments, invoke_original
                )
            return await run_tool_step(
                name,
                context.tool_call_id,
                arguments,
                lambda approved: self._execute_tool(context, approved),
            )
        except ToolError as error:
            return format_tool_error(error)

    async def _execute_tool(self, context: ToolContext[Any], arguments: dict[str, Any]) -> object:
        mcp_errors = _detect_mcp_errors(context)
        try:
            output = await invoke_function_tool(
                function_tool=self._raising, context=context, arguments=dump_json(arguments)
            )
        except (ToolError, UnsupportedFeatureError):
            raise
        except Exception as error:
            message = await self._format_failure(context, error)
            if message is None:
                raise
            # The SDK raises `ModelBehaviorError` for invalid arguments, before it calls the tool.
            no_effect = isinstance(error, ModelBehaviorError) or getattr(error, "no_effect", False)
            failure = ToolError(message, no_effect=no_effect)
            failure.retryable = getattr(error, "retryable", False)
            raise failure from error
        if mcp_errors:
            is_text = isinstance(output, dict) and "text" in output
            raise ToolError(output["text"] if is_text else dump_json(output))
        try:
            encode_value(output)
        except TypeError:
            # The SDK would send the same text to the model.
            return str(output)
        return output

    async def _format_failure(self, context: ToolContext[Any], error: Exception) -> str | None:
        """Returns the text that the SDK would send to the model, or `None` if it would raise."""
        tool = self._original
        if not isinstance(error, ToolTimeoutError):
            return await maybe_invoke_function_tool_failure_error_function(
                function_tool=tool, context=context, error=error
            )
        if tool.timeout_behavior == "raise_exception":
            return None
        if tool.timeout_error_function is None:
            return default_tool_timeout_error_message(
                tool_name=tool.name, timeout_seconds=error.timeout_seconds
            )
        message = tool.timeout_error_function(context, error)
        return await message if inspect.isawaitable(message) else message


def _redirect_approval(tool: FunctionTool) -> None:
    """In a durable function, makes the call's step require approval instead of interrupting.

    A run that resumes from an interruption lists its MCP tools again, and would call those
    uninstrumented copies directly.
    """
    setting = tool.needs_approval
    if setting is False:
        return
    validator = jsonschema.Draft202012Validator(tool.params_json_schema)

    async def check_approval(
        context: RunContextWrapper[Any], arguments: dict[str, Any], call_id: str
    ) -> bool:
        is_required: Any = True
        # A predicate sees arguments before coercion, such as "500" for a number. The SDK requires
        # approval for those, but only with its own invoker.
        if callable(setting) and validator.is_valid(arguments):
            is_required = setting(context, arguments, call_id)
            is_required = await is_required if inspect.isawaitable(is_required) else is_required
        if is_required and get_context():
            get_agent_run().approval_call_ids.add(call_id)
            return False
        return bool(is_required)

    tool.needs_approval = check_approval


def instrument_tool(tool: FunctionTool) -> None:
    """Modifies `tool` in place, once."""
    if not isinstance(tool.on_invoke_tool, _DurableInvoker):
        tool.on_invoke_tool = _DurableInvoker(tool)
        # The invoker applies the timeout inside the step, so a wait for approval does not count.
        tool.timeout_seconds = None
        _redirect_approval(tool)
