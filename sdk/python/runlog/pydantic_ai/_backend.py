"""Maps the durable operations of Pydantic AI to runlog requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from pydantic_ai.durable_exec import (
    BoundDurableOperation,
    CapabilityOperationId,
    DurableOperation,
    DurableOperationBackend,
    ToolsetCallToolId,
    ToolsetCallToolParams,
    ToolsetValidateToolArgumentsId,
    durable_unit_scope,
)

from .._adapters.runs import ModelCallInStepError, require_context, sanitize_name
from .._adapters.tools import is_agent_tool
from ._tools import Payload, call_tool_in_step, current_tool_call

_CALLS_MODEL_RESULT = {"$pydantic_ai": "calls_model"}


@dataclass
class _BoundOperation:
    operation: DurableOperation[Any, Any, Any]

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        match self.operation.operation_id:
            case ToolsetCallToolId():
                return await self._call_tool(params)
            case ToolsetValidateToolArgumentsId():
                name, key = f"{params.name}.validate", f"{params.ctx.tool_call_id}.validate"
                return await self._run_step(name, key, params)
            case CapabilityOperationId(capability_id=capability_id, operation=operation):
                return await self._run_step(f"{capability_id}.{operation}", None, params)
        # The remaining operations call a model, and `RunlogModel` logs its own requests.
        return await self.operation.handler(params)

    async def _call_tool(self, params: ToolsetCallToolParams) -> Any:
        if is_agent_tool(current_tool_call.get().tool_name):
            return await self.operation.handler(params)

        async def call_tool(args: dict[str, Any]) -> Payload:
            result = await self.operation.handler(replace(params, tool_args=args))
            return cast(Payload, self.operation.result_codec.dump(result))

        assert params.tool is not None
        payload = await call_tool_in_step(params.ctx, params.tool, params.tool_args, call_tool)
        return self.operation.result_codec.load(payload)

    async def _run_step(self, name: str, key: str | None, params: Any) -> Any:
        """Pydantic AI requires these operations to be idempotent, so they run at least once."""

        async def execute_operation() -> object:
            try:
                with durable_unit_scope():
                    return self.operation.result_codec.dump(await self.operation.handler(params))
            except ModelCallInStepError:
                return _CALLS_MODEL_RESULT

        logged = await require_context().step(
            sanitize_name(name),
            execute_operation,
            key=key,
            arguments=_identify_arguments(getattr(params, "arguments", {})),
            at_least_once=True,
        )
        # An operation that calls a model, such as a summary, is replayed around its model calls.
        if logged == _CALLS_MODEL_RESULT:
            return await self.operation.handler(params)
        return self.operation.result_codec.load(logged)


def _identify_arguments(arguments: dict[str, Any]) -> dict[str, Any]:
    """Keeps the scalars, truncated. Other values can have timestamps, or a whole transcript."""
    return {
        name: value[:200] if isinstance(value, str) else value
        for name, value in arguments.items()
        if isinstance(value, str | int)
    }


class RunlogBackend(DurableOperationBackend[dict[str, Any]]):
    def bind(
        self, operation: DurableOperation[Any, Any, Any]
    ) -> BoundDurableOperation[Any, Any, Any]:
        return _BoundOperation(operation)

    def config_for_tool(
        self, operation: DurableOperation[Any, Any, Any], *, tool: object | None, tool_name: str
    ) -> dict[str, Any] | Literal[False]:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()
