"""A Pydantic AI model whose requests the runlog server makes."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.exceptions import ModelAPIError
from pydantic_ai.messages import InstructionPart, ModelMessage, ModelResponse
from pydantic_ai.models import (
    CompletedStreamedResponse,
    Model,
    ModelRequestParameters,
    StreamedResponse,
    parse_model_id,
)
from pydantic_ai.profiles import ModelProfile
from pydantic_ai.profiles.anthropic import anthropic_model_profile
from pydantic_ai.settings import ModelSettings, ToolOrOutput
from pydantic_ai.tools import ToolDefinition

from .._adapters.messages import build_tool_spec
from .._adapters.models import (
    build_model_name,
    build_unsupported_error,
    request_reply,
)
from ..errors import ModelError
from ._messages import build_response, convert_messages

current_agent_name = ContextVar("runlog_pydantic_ai_agent_name", default="")

_FORWARDED_PARAMS = (
    *("max_tokens", "temperature", "top_p", "top_k", "seed", "logit_bias"),
    *("presence_penalty", "frequency_penalty", "parallel_tool_calls", "service_tier", "extra_body"),
)
_PARAM_NAMES = {name: name for name in _FORWARDED_PARAMS} | {
    "stop_sequences": "stop",
    "anthropic_metadata": "metadata",
    "anthropic_thinking": "thinking",
    "openai_reasoning_effort": "reasoning_effort",
    "openai_service_tier": "service_tier",
    "openai_text_verbosity": "verbosity",
    "openai_user": "user",
}
# The server controls timeouts, retries and caching. Pydantic AI applies the framing itself.
_IGNORED_SETTINGS = frozenset(
    {"timeout", "request_timeout", "first_event_timeout", "max_retries", "cache"}
    | {"framing_announcement", "tool_choice"}
)


def translate_model(model: Model | str) -> str:
    """Returns the server's name for a Pydantic AI model or model id."""
    if isinstance(model, Model):
        return build_model_name(model.system, model.model_name, model.base_url)
    provider, name = parse_model_id(model)
    return build_model_name(provider, name) if provider else model


class RunlogModel(Model):
    """The model `name`, in the server's form `provider/model`. It needs a durable function."""

    def __init__(self, name: str, *, settings: ModelSettings | None = None) -> None:
        self._name = name
        self._system, _, self._model_name = name.partition("/")
        vendor_profile = anthropic_model_profile(self._model_name) or {}
        profile = ModelProfile(
            supports_json_schema_output=True,
            supports_inline_system_prompts=self._system != "anthropic",
            supports_thinking=True,
            supports_forced_tool_choice=vendor_profile.get("supports_forced_tool_choice", True),
        )
        super().__init__(settings=settings, profile=profile)

    @property
    def model_name(self) -> str:
        return self._model_name

    @property
    def system(self) -> str:
        return self._system

    @property
    def provider(self) -> None:
        return None

    def _convert_settings(
        self, settings: ModelSettings, parameters: ModelRequestParameters
    ) -> dict[str, Any]:
        if unknown := settings.keys() - _PARAM_NAMES.keys() - _IGNORED_SETTINGS:
            raise build_unsupported_error(f"the model setting {min(unknown)!r}")
        params = {_PARAM_NAMES[k]: value for k, value in settings.items() if k in _PARAM_NAMES}
        if (thinking := parameters.thinking) is not None:
            if self._system == "anthropic":
                raise build_unsupported_error("`thinking` for Anthropic (use `anthropic_thinking`)")
            effort = thinking if isinstance(thinking, str) else "medium" if thinking else "none"
            params.setdefault("reasoning_effort", effort)
        return params

    def _select_tools(
        self, settings: ModelSettings, parameters: ModelRequestParameters
    ) -> tuple[list[ToolDefinition], str | None]:
        """Returns the tools to offer, and the `tool_choice` parameter."""
        choice, function_tools = settings.get("tool_choice"), parameters.declared_function_tools
        if choice == "required" or (isinstance(choice, list) and choice):
            tools = [*function_tools, *parameters.output_tools]
            selected_tools = [tool for tool in tools if choice == "required" or tool.name in choice]
            return selected_tools, "required"
        if choice not in (None, "auto"):
            names = choice.function_tools if isinstance(choice, ToolOrOutput) else []
            function_tools = [tool for tool in function_tools if tool.name in names]
        # Anthropic rejects a forced call while thinking. Pydantic AI retries after a text reply.
        can_force = self.profile.get("supports_forced_tool_choice") and (
            "anthropic_thinking" not in settings
        )
        is_forced = can_force and not parameters.allow_text_output
        return [*function_tools, *parameters.output_tools], "required" if is_forced else None

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        settings, parameters = self.prepare_request(model_settings, model_request_parameters)
        settings = settings or {}
        tools, tool_choice = self._select_tools(settings, parameters)
        output_object = parameters.output_object if parameters.output_mode == "native" else None
        instructions = InstructionPart.join(parameters.instruction_parts or [])
        try:
            reply = await request_reply(
                self._name,
                convert_messages(messages, instructions),
                agent_name=current_agent_name.get(),
                tools=[
                    build_tool_spec(tool.name, tool.description, tool.parameters_json_schema)
                    for tool in tools
                ],
                response_schema=output_object.json_schema if output_object else None,
                settings=self._convert_settings(settings, parameters)
                | {"tool_choice": tool_choice},
            )
        except ModelError as error:
            raise ModelAPIError(self._name, f"{error.type}: {error}") from error
        return build_response(reply, self._system, self._model_name)

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        """Yields one event for each complete part. Clients read tokens from the run's log."""
        response = await self.request(messages, model_settings, model_request_parameters)
        _, parameters = self.prepare_request(model_settings, model_request_parameters)
        yield CompletedStreamedResponse(
            response, model_request_parameters=parameters, replay_events=True
        )
