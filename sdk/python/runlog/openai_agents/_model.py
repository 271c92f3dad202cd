"""A model of the OpenAI Agents SDK whose requests the runlog server makes."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator
from contextvars import ContextVar
from typing import Any

from agents import (
    AgentOutputSchemaBase,
    FunctionTool,
    Handoff,
    Model,
    ModelProvider,
    ModelResponse,
    ModelSettings,
    ModelTracing,
    Tool,
    TResponseInputItem,
    Usage,
)
from agents.items import TResponseOutputItem, TResponseStreamEvent
from agents.models import get_default_model
from agents.models.chatcmpl_converter import Converter
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types.responses import (
    Response,
    ResponseCompletedEvent,
    ResponseFunctionToolCall,
    ResponseOutputMessage,
    ResponseOutputText,
    ResponseUsage,
)
from openai.types.responses.response_prompt_param import ResponsePromptParam

from .. import model as runlog_model
from .._adapters.messages import build_tool_spec, convert_chat_message, get_arguments_text
from .._adapters.models import build_tool_choice, build_unsupported_error, request_reply
from ._tools import instrument_tool

current_agent_name = ContextVar("runlog_openai_agents_agent_name", default="")

_FORWARDED_SETTINGS = frozenset(
    {"temperature", "top_p", "frequency_penalty", "presence_penalty", "max_tokens", "verbosity"}
    | {"parallel_tool_calls", "metadata", "truncation", "prompt_cache_retention", "extra_body"}
)
# The server controls timeouts and retries, and always reports usage.
_IGNORED_SETTINGS = frozenset({"timeout", "retry", "include_usage", "preserve_raw_usage"})


def translate_model(model: object) -> str:
    """Returns the server's name for a model name of the SDK, or for `None`, its default."""
    name = model if isinstance(model, str) else get_default_model()
    name = name.removeprefix("litellm/").removeprefix("any-llm/")
    return name if "/" in name else f"openai/{name}"


def _convert_settings(settings: ModelSettings) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for field in dataclasses.fields(settings):
        name, value = field.name, getattr(settings, field.name)
        if value is None or name in _IGNORED_SETTINGS or (name == "store" and not value):
            continue
        if name in _FORWARDED_SETTINGS:
            params[name] = value
        elif name == "extra_args":
            params |= value
        elif name == "tool_choice" and isinstance(value, str):
            params[name] = build_tool_choice(value)
        elif name == "reasoning":
            reasoning = value.model_dump(exclude_none=True)
            # The server translates `reasoning_effort` for both of OpenAI's APIs.
            params["reasoning_effort"] = reasoning.pop("effort", None)
            params["reasoning"] = reasoning or None
        else:
            raise build_unsupported_error(f"ModelSettings.{name}")
    return params


def _convert_tool(tool: Tool) -> runlog_model.ToolSpec:
    if not isinstance(tool, FunctionTool):
        raise build_unsupported_error(type(tool).__name__)
    # This rejects the features that only the Responses API has, such as deferred loading.
    Converter.tool_to_openai(tool)
    # Only the model sees every tool: of MCP servers, of handoff targets and of nested agents.
    instrument_tool(tool)
    return build_tool_spec(tool.name, tool.description, tool.params_json_schema)


def _build_output(message: runlog_model.Message) -> list[TResponseOutputItem]:
    output: list[TResponseOutputItem] = [
        ResponseFunctionToolCall(
            type="function_call",
            call_id=call["id"],
            name=call["name"],
            arguments=get_arguments_text(call),
        )
        for call in message.get("tool_calls", [])
    ]
    if text := message.get("content"):
        item = ResponseOutputMessage(
            id=FAKE_RESPONSES_ID,
            type="message",
            role="assistant",
            status="completed",
            content=[ResponseOutputText(type="output_text", text=text, annotations=[])],
        )
        output.insert(0, item)
    return output


def _build_usage(usage: runlog_model.Usage) -> Usage:
    converted = Usage(
        requests=1,
        input_tokens=usage["prompt_tokens"],
        output_tokens=usage["completion_tokens"],
        total_tokens=usage["prompt_tokens"] + usage["completion_tokens"],
    )
    converted.input_tokens_details.cached_tokens = usage.get("cached_tokens", 0)
    converted.output_tokens_details.reasoning_tokens = usage.get("reasoning_tokens", 0)
    return converted


class RunlogModel(Model):
    """The model `name`, in the server's form `provider/model`. It needs a durable function."""

    def __init__(self, name: str) -> None:
        self.name = name
        # `Model.get_default_model_settings` reads this attribute.
        self.model = name.removeprefix("openai/")

    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: ModelSettings,
        tools: list[Tool],
        output_schema: AgentOutputSchemaBase | None,
        handoffs: list[Handoff[Any, Any]],
        tracing: ModelTracing,
        *,
        previous_response_id: str | None,
        conversation_id: str | None,
        prompt: ResponsePromptParam | None,
    ) -> ModelResponse:
        provider_state = {
            "previous_response_id": previous_response_id,
            "conversation_id": conversation_id,
            "prompt": prompt,
        }
        for name, value in provider_state.items():
            if value is not None:
                raise build_unsupported_error(f"`{name}`")
        chat_messages = Converter.items_to_messages(input, preserve_tool_output_all_content=True)
        messages = [convert_chat_message(message) for message in chat_messages]
        if system_instructions:
            messages.insert(0, {"role": "system", "content": system_instructions})
        tool_specs = [_convert_tool(tool) for tool in tools] + [
            build_tool_spec(handoff.tool_name, handoff.tool_description, handoff.input_json_schema)
            for handoff in handoffs
        ]
        is_structured = output_schema is not None and not output_schema.is_plain_text()
        reply = await request_reply(
            self.name,
            messages,
            agent_name=current_agent_name.get(),
            tools=tool_specs,
            response_schema=output_schema.json_schema()
            if output_schema and is_structured
            else None,
            settings=_convert_settings(model_settings),
        )
        return ModelResponse(_build_output(reply["message"]), _build_usage(reply["usage"]), None)

    async def stream_response(
        self, *args: Any, **kwargs: Any
    ) -> AsyncIterator[TResponseStreamEvent]:
        """Yields only the completed response. Clients read tokens from the run's log."""
        reply = await self.get_response(*args, **kwargs)
        response = Response(
            id=FAKE_RESPONSES_ID,
            object="response",
            created_at=0,
            model=self.name,
            output=reply.output,
            usage=ResponseUsage.model_validate(reply.usage, from_attributes=True),
            tools=[],
            tool_choice="auto",
            parallel_tool_calls=True,
        )
        yield ResponseCompletedEvent(
            type="response.completed", response=response, sequence_number=0
        )


class RunlogProvider(ModelProvider):
    def get_model(self, model_name: str | None) -> Model:
        return RunlogModel(translate_model(model_name))
