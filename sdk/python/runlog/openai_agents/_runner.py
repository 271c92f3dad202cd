"""Sends the model calls of every `Runner.run` in a durable function through the server."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from agents import Model, RunConfig
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner
from agents.run_config import CallModelData, ModelInputData

from .._adapters.models import get_replacement_model
from .._adapters.runs import is_in_durable_function, require_context
from .._direct_calls import build_bypass_error, is_direct_call_forbidden
from ..errors import UnsupportedFeatureError
from ._model import RunlogModel, RunlogProvider, current_agent_name


def validate_model(model: Model | str | None, owner: str) -> None:
    if isinstance(model, Model) and not isinstance(model, RunlogModel):
        raise UnsupportedFeatureError(
            f"the {type(model).__name__} of {owner} would bypass the server: use a model name, or "
            'pass `model="PROVIDER/MODEL"` to `app.add_agent`'
        )


def configure_run(run_options: dict[str, Any]) -> dict[str, Any]:
    """Replaces the `run_config` of `run_options`. Agents that run as tools inherit the result."""
    if not is_direct_call_forbidden():
        return run_options
    if not is_in_durable_function():
        raise build_bypass_error("`Runner.run` in a tool", "run the agent in a durable function")
    config = run_options.get("run_config") or {}
    config = RunConfig(**config) if isinstance(config, dict) else config
    if isinstance(config.model_provider, RunlogProvider):
        return run_options
    model = get_replacement_model() or config.model

    async def filter_model_input(data: CallModelData[Any]) -> ModelInputData:
        validate_model(model or data.agent.model, f"the agent {data.agent.name!r}")
        current_agent_name.set(data.agent.name)
        if config.call_model_input_filter is None:
            return data.model_data
        filtered = config.call_model_input_filter(data)
        return await filtered if inspect.isawaitable(filtered) else filtered

    durable_config = dataclasses.replace(
        config,
        model=model,
        model_provider=RunlogProvider(),
        call_model_input_filter=filter_model_input,
        tracing_disabled=config.tracing_disabled or require_context().is_replaying,
    )
    return {**run_options, "run_config": durable_config}


class _DurableRunner(AgentRunner):
    """Outside a durable function and a tool, it passes each call to `delegate` unchanged."""

    def __init__(self, delegate: AgentRunner) -> None:
        self._delegate = delegate

    async def run(self, *args: Any, **options: Any) -> Any:
        return await self._delegate.run(*args, **configure_run(options))

    def run_sync(self, *args: Any, **options: Any) -> Any:
        return self._delegate.run_sync(*args, **configure_run(options))

    def run_streamed(self, *args: Any, **options: Any) -> Any:
        return self._delegate.run_streamed(*args, **configure_run(options))


def install_guard() -> None:
    if not isinstance(runner := get_default_agent_runner(), _DurableRunner):
        set_default_agent_runner(_DurableRunner(runner))
