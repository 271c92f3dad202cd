"""The capability that makes a Pydantic AI agent durable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import (
    AbstractCapability,
    ValidatedToolArgs,
    WrapRunHandler,
    WrapToolExecuteHandler,
)
from pydantic_ai.durable_exec import JSON_CODEC, BaseDurabilityCapability, DurabilityEngineSpec
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.models import Model, ModelResolutionContext
from pydantic_ai.run import AgentRunResult
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset

from .._adapters.models import get_replacement_model
from .._adapters.runs import get_agent_run, is_in_durable_function, require_context
from .._adapters.tools import run_tool_without_step
from .._context import get_context
from ..errors import ToolError
from ._backend import RunlogBackend
from ._model import RunlogModel, current_agent_name, translate_model
from ._tools import StepToolset, apply_correction, convert_tool_error, current_tool_call, is_step


class _RegisteredToolsetsView(WrapperAgent[Any, Any]):
    """Exposes only the toolsets that `BaseDurabilityCapability` can register."""

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        leaves: list[AbstractToolset[Any]] = []
        for toolset in self.wrapped.toolsets:
            toolset.apply(leaves.append)
        return [leaf for leaf in leaves if isinstance(leaf, FunctionToolset) and leaf.id]


class RunlogDurability(BaseDurabilityCapability[Any]):
    """In a durable function, sends model calls through the server and runs tools as steps.

    Args:
        model: `provider/model`. By default, it is derived from the agent's own model.
        name: Replaces the agent's name.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="runlog",
        durable_unit_noun="step",
        durable_container_noun="durable function",
        codec=JSON_CODEC,
        wrapped_toolset_kinds=frozenset({"function"}),
    )

    def __init__(self, model: str | None = None, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.model = model

    @property
    def in_durable_context(self) -> bool:
        return get_context() is not None

    def get_durable_operation_backend(self) -> RunlogBackend:
        return RunlogBackend()

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        return super().for_agent(_RegisteredToolsetsView(agent))

    def get_model(self) -> str | None:
        has_own_model = self.agent is not None and self.agent.model is not None
        return None if has_own_model else self.model

    def _choose_model_name(self, model: Model | str) -> str:
        """`self.model` replaces the agent's own model, but not a fallback or a per-run one."""
        is_default = self.agent is not None and model in (self.agent.model, self.model)
        return get_replacement_model() or (is_default and self.model) or translate_model(model)

    async def resolve_model_id(
        self, ctx: ModelResolutionContext[Any], *, model_id: str
    ) -> Model | None:
        if is_in_durable_function():
            return RunlogModel(self._choose_model_name(model_id))
        return RunlogModel(model_id) if model_id == self.model else None

    def get_wrapper_model(self, model: Model) -> Model | None:
        if isinstance(model, RunlogModel) or not is_in_durable_function():
            return None
        return RunlogModel(self._choose_model_name(model), settings=model.settings)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        if not self.in_durable_context:
            return None
        wrap_registered = super().get_wrapper_toolset

        def wrap_leaf(leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
            wrapped = wrap_registered(leaf) or leaf
            return StepToolset(wrapped, makes_steps=wrapped is leaf)

        return toolset.visit_and_replace(wrap_leaf)

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        token = current_agent_name.set(self.name)
        try:
            with require_context().use_local_timers():
                return await super().wrap_run(ctx, handler=handler)
        finally:
            current_agent_name.reset(token)

    async def durable_sleep(self, seconds: float) -> None:
        await require_context().sleep(max(seconds, 0))

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        """Lets each call proceed to its step, which the server holds until a person decides."""
        if not (self.in_durable_context and requests.approvals):
            return None
        call_ids = [call.tool_call_id for call in requests.approvals]
        get_agent_run().approval_call_ids.update(call_ids)
        return requests.build_results(approvals=dict.fromkeys(call_ids, True))

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        if not self.in_durable_context:
            return await handler(args)

        async def invoke_tool(approved: dict[str, Any]) -> Any:
            assert ctx.tool_manager is not None and ctx.tool_manager.tools is not None
            tool = ctx.tool_manager.tools[call.tool_name]
            return await handler(apply_correction(ctx, tool, args, approved))

        token = current_tool_call.set(call)
        try:
            if is_step(call.tool_name, tool_def):
                return await handler(args)
            return await run_tool_without_step(
                call.tool_name, call.tool_call_id, call.args_as_dict(), invoke_tool
            )
        except ToolError as error:
            raise convert_tool_error(error) from error
        finally:
            current_tool_call.reset(token)
