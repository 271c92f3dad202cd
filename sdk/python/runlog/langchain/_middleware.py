"""The middleware that makes a LangChain agent durable."""

from __future__ import annotations

import copy
import functools
from collections.abc import Awaitable, Callable
from typing import Any

from langchain.agents.middleware import AgentMiddleware, ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.errors import GraphInterrupt, ParentCommand
from langgraph.prebuilt.tool_node import ToolCallRequest
from langgraph.types import Command, Send

from .._adapters.runs import is_in_durable_function
from .._adapters.tools import (
    format_tool_error,
    is_agent_tool,
    run_tool_step,
    run_tool_without_step,
)
from .._context import get_context
from .._threads import call_function
from ..errors import ToolError, UnsupportedFeatureError
from ._approvals import build_interrupt_error, get_open_calls
from ._model import run_on_function_loop, translate_model

ToolResult = ToolMessage | Command[Any]

# `ToolNode` reports invalid arguments with this text, before it calls the tool.
_INVALID_ARGUMENTS_PREFIX = "Error invoking tool"


def _encode_result(result: object) -> object:
    """Returns a value that a step can log. A message with only content is logged as the content."""
    match result:
        case ToolMessage(artifact=None, content=content):
            return content
        case ToolMessage():
            return {"content": result.content, "artifact": result.artifact}
        case Command():
            targets = [result.goto] if isinstance(result.goto, str | Send) else result.goto
            goto = [(item.node, item.arg) if isinstance(item, Send) else item for item in targets]
            return {"update": result.update, "goto": goto, "graph": result.graph}
        case list():
            return {"results": [_encode_result(item) for item in result]}
    raise TypeError(f"a tool returned the unexpected type {type(result).__name__}")


def _decode_result(logged: Any, request: ToolCallRequest) -> Any:
    match logged:
        case {"results": results}:
            return [_decode_result(item, request) for item in results]
        case {"update": update, "goto": targets, "graph": graph}:
            goto = [Send(*item) if isinstance(item, tuple) else item for item in targets]
            return Command(update=update, goto=goto, graph=graph)
    fields = logged if isinstance(logged, dict) else {"content": logged}
    call = request.tool_call
    return ToolMessage(name=call["name"], tool_call_id=call["id"], **fields)


async def _call_tool(
    request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
) -> Any:
    call = request.tool_call
    name, call_id = call["name"], call["id"] or ""
    get_open_calls().pop(call_id, None)
    if request.tool is None:
        return await handler(request)

    async def invoke_handler(arguments: dict[str, Any]) -> ToolResult:
        return await handler(request.override(tool_call={**call, "args": arguments}))

    async def execute_tool(arguments: dict[str, Any]) -> object:
        try:
            result = await invoke_handler(arguments)
        except GraphInterrupt as interrupt:
            raise build_interrupt_error() from interrupt
        except ParentCommand as command:
            return _encode_result(command.args[0])
        if isinstance(result, ToolMessage) and result.status == "error":
            text = str(result.text)
            raise ToolError(text, no_effect=text.startswith(_INVALID_ARGUMENTS_PREFIX))
        return _encode_result(result)

    try:
        if is_agent_tool(name):
            return await run_tool_without_step(name, call_id, call["args"], invoke_handler)
        logged = await run_tool_step(name, call_id, call["args"], execute_tool)
    except ToolError as error:
        return ToolMessage(
            format_tool_error(error), name=name, tool_call_id=call_id, status="error"
        )
    return _decode_result(logged, request)


def _record_open_calls(response: ModelResponse[Any]) -> ModelResponse[Any]:
    message = response.result[0]
    if not (
        isinstance(message, AIMessage)
        and message.response_metadata.get("model_provider") == "runlog"
    ):
        raise UnsupportedFeatureError(
            "a later middleware has replaced the model: list `RunlogMiddleware` last"
        )
    for call in message.tool_calls:
        get_open_calls()[call["id"] or ""] = copy.deepcopy(call)
    return response


class RunlogMiddleware(AgentMiddleware[Any, Any, Any]):
    """In a durable function, sends model calls through the server and runs tools as steps.

    List it last, so that it sees the model and the tool call that other middleware has chosen.
    """

    def before_agent(self, state: Any, runtime: Any) -> None:
        """Adds a graph node, by which `App.add_agent` detects this middleware."""

    async def abefore_agent(self, state: Any, runtime: Any) -> None:
        """Avoids the thread in which LangGraph would call `before_agent`."""

    def wrap_model_call(
        self, request: ModelRequest[Any], handler: Callable[[ModelRequest[Any]], ModelResponse[Any]]
    ) -> ModelResponse[Any]:
        if not is_in_durable_function():
            return handler(request)
        return _record_open_calls(handler(request.override(model=translate_model(request.model))))

    async def awrap_model_call(
        self,
        request: ModelRequest[Any],
        handler: Callable[[ModelRequest[Any]], Awaitable[ModelResponse[Any]]],
    ) -> ModelResponse[Any]:
        if not is_in_durable_function():
            return await handler(request)
        request = request.override(model=translate_model(request.model))
        return _record_open_calls(await handler(request))

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], ToolResult]
    ) -> ToolResult:
        if get_context() is None:
            return handler(request)
        call_in_thread = functools.partial(call_function, handler)
        result: ToolResult = run_on_function_loop(lambda: _call_tool(request, call_in_thread))
        return result

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[ToolResult]]
    ) -> ToolResult:
        if get_context() is None:
            return await handler(request)
        result: ToolResult = await _call_tool(request, handler)
        return result
