"""A LangChain chat model whose requests the runlog server makes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage, ToolMessage, convert_to_openai_messages
from langchain_core.messages.tool import invalid_tool_call, tool_call
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import Runnable, ensure_config
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import Field

from .._adapters.messages import build_tool_call, build_tool_spec, convert_chat_message
from .._adapters.models import (
    build_model_name,
    build_tool_choice,
    build_unsupported_error,
    get_replacement_model,
    request_reply,
)
from .._adapters.runs import get_agent_run
from ..errors import UnsupportedFeatureError
from ..model import Message, ModelResponse, ToolSpec

T = TypeVar("T")

# The fields of the providers' chat model classes, by how they are handled.
_FORWARDED_PARAMS = (
    *("temperature", "top_p", "top_k", "seed", "stop", "max_tokens", "logit_bias", "n"),
    *("presence_penalty", "frequency_penalty", "reasoning", "reasoning_effort", "verbosity"),
    *("thinking", "output_config", "service_tier", "truncation", "inference_geo", "extra_body"),
)
_PARAM_NAMES = {name: name for name in _FORWARDED_PARAMS} | {
    "stop_sequences": "stop",
    "max_output_tokens": "max_tokens",
}
_UNSUPPORTED_FIELDS = (
    *("betas", "container", "context_management", "default_headers", "default_query", "include"),
    *("logprobs", "mcp_servers", "reuse_last_container", "store", "use_previous_response_id"),
    *("cached_content", "response_modalities", "safety_settings", "thinking_budget"),
    "thinking_level",
)
_BASE_URL_FIELDS = ("openai_api_base", "anthropic_api_url", "base_url")
_PROVIDERS_BY_CLASS = {
    "ChatOpenAI": "openai",
    "ChatAnthropic": "anthropic",
    "ChatGoogleGenerativeAI": "gemini",
    "ChatOpenRouter": "openrouter",
}


def run_on_function_loop(create_coroutine: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """Blocks a thread of the durable function until the coroutine has finished."""
    loop = get_agent_run().loop
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return asyncio.run_coroutine_threadsafe(create_coroutine(), loop).result()
    raise RuntimeError("`invoke` would block the durable function's event loop: use `ainvoke`")


def _convert_message(message: BaseMessage) -> Message:
    converted = convert_chat_message(convert_to_openai_messages([message])[0])
    if isinstance(message, AIMessage) and message.invalid_tool_calls:
        converted["tool_calls"] = converted.get("tool_calls", []) + [
            build_tool_call(call["id"] or "", call["name"] or "", call["args"] or "")
            for call in message.invalid_tool_calls
        ]
    if isinstance(message, ToolMessage):
        converted["is_error"] = message.status == "error"
    return converted


def _convert_tool(tool: dict[str, Any] | type | Callable[..., Any] | BaseTool) -> ToolSpec:
    if isinstance(tool, dict) and tool.get("type", "function") not in ("function", "object"):
        raise build_unsupported_error(f"the provider tool {tool['type']!r}")
    function = convert_to_openai_tool(tool)["function"]
    parameters = function.get("parameters", {"type": "object", "properties": {}})
    return build_tool_spec(function["name"], function.get("description"), parameters)


def _build_message(reply: ModelResponse) -> AIMessage:
    message = AIMessage(reply["message"].get("content") or "")
    for call in reply["message"].get("tool_calls", []):
        if (raw_arguments := call.get("raw_arguments")) is None:
            message.tool_calls.append(
                tool_call(name=call["name"], args=call["arguments"], id=call["id"])
            )
        else:
            error = "the arguments are not a JSON object"
            message.invalid_tool_calls.append(
                invalid_tool_call(name=call["name"], args=raw_arguments, id=call["id"], error=error)
            )
    usage = reply["usage"]
    message.usage_metadata = {
        "input_tokens": usage["prompt_tokens"],
        "output_tokens": usage["completion_tokens"],
        "total_tokens": usage["prompt_tokens"] + usage["completion_tokens"],
        "input_token_details": {"cache_read": usage.get("cached_tokens", 0)},
        "output_token_details": {"reasoning": usage.get("reasoning_tokens", 0)},
    }
    message.response_metadata = {
        "model_provider": "runlog",
        "model_name": reply.get("model"),
        "finish_reason": reply.get("finish_reason"),
    }
    return message


class RunlogChatModel(BaseChatModel):
    """The model `model`, in the server's form `provider/model`. It needs a durable function."""

    model: str
    params: dict[str, Any] = Field(default_factory=dict)
    """Passed to the provider."""

    @property
    def _llm_type(self) -> str:
        return "runlog"

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: Any = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        if tool_choice is True or tool_choice == "any":
            tool_choice = "required"
        if isinstance(tool_choice, str):
            tool_choice = build_tool_choice(tool_choice)
        specs = [_convert_tool(tool) for tool in tools]
        return self.bind(tools=specs, tool_choice=tool_choice or None, **kwargs)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> ChatResult:
        tools, response_format = kwargs.pop("tools", []), kwargs.get("response_format") or {}
        response_schema = response_format.get("json_schema", {}).get("schema")
        if response_schema is not None:
            del kwargs["response_format"]
        reply = await request_reply(
            self.model,
            [_convert_message(message) for message in messages],
            agent_name=ensure_config().get("metadata", {}).get("lc_agent_name", ""),
            tools=tools,
            response_schema=response_schema,
            settings=self.params | kwargs | ({"stop": stop} if stop else {}),
        )
        return ChatResult(generations=[ChatGeneration(message=_build_message(reply))])

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: object = None,
        **kwargs: Any,
    ) -> ChatResult:
        return run_on_function_loop(lambda: self._agenerate(messages, stop, **kwargs))


def _translate_model_name(model: BaseChatModel) -> str:
    provider = _PROVIDERS_BY_CLASS.get(type(model).__name__)
    if provider is None:
        raise UnsupportedFeatureError(
            f"{type(model).__name__} has no corresponding provider: pass "
            '`model="PROVIDER/MODEL"` to `app.add_agent`'
        )
    name = str(getattr(model, "model_name", None) or getattr(model, "model", ""))
    base_url = next(filter(None, (getattr(model, name, None) for name in _BASE_URL_FIELDS)), None)
    return build_model_name(provider, name.removeprefix("models/"), base_url)


def translate_model(model: BaseChatModel) -> RunlogChatModel:
    """Returns a model with the name and the settings of the provider's `model`."""
    if isinstance(model, RunlogChatModel):
        return model
    name = get_replacement_model() or _translate_model_name(model)
    fields = {field: getattr(model, field, None) for field in model.model_fields_set}
    for field in _UNSUPPORTED_FIELDS:
        if fields.get(field):
            raise build_unsupported_error(f"{type(model).__name__}.{field}")
    params = {_PARAM_NAMES[k]: value for k, value in fields.items() if k in _PARAM_NAMES}
    if params.get("n") == 1:
        del params["n"]
    params |= fields.get("model_kwargs") or {}
    # The profile selects the structured output strategy.
    return RunlogChatModel(model=name, params=params, profile=model.profile, cache=False)
