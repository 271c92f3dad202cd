"""Durable execution for Pydantic AI agents. Requires the extra `pydantic-ai`."""

from __future__ import annotations

from typing import Any

from pydantic_ai.agent import AbstractAgent
from pydantic_ai.durable_exec import replay_scope

from .._adapters.runs import AgentInput, declare_agent
from .._app import App
from .._context import Context
from ._durability import RunlogDurability
from ._messages import convert_attachment
from ._model import RunlogModel, translate_model

__all__ = ["RunlogDurability", "RunlogModel", "register_agent"]


def register_agent(app: App, agent: AbstractAgent[Any, Any], **options: Any) -> str:
    """Implements `App.add_agent`."""
    durability = RunlogDurability.from_agent(agent)
    if durability is None:
        raise TypeError(
            f"the agent {agent.name!r} needs `capabilities=[RunlogDurability()]`, "
            "from runlog.pydantic_ai"
        )
    agent_model = durability.model or options.get("model")
    if agent_model is None and agent.model is not None:
        agent_model = translate_model(agent.model)

    async def execute_agent(ctx: Context, agent_input: AgentInput) -> object:
        attachments = [convert_attachment(part) for part in agent_input.attachments]
        prompt = [agent_input.task, *attachments] if attachments else agent_input.task
        run_options = {"run_id": ctx.run_id, "deps": agent_input.deps, **agent_input.run_options}
        with replay_scope(is_replaying=lambda: ctx.is_replaying):
            return (await agent.run(prompt, **run_options)).output

    return declare_agent(app, execute_agent, agent.name, agent_model, **options)
