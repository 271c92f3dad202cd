"""Durable execution for agents of the OpenAI Agents SDK. Requires the extra `openai-agents`."""

from __future__ import annotations

from typing import Any

from agents import Agent, Runner

from .._adapters.messages import get_part_url
from .._adapters.runs import AgentInput, declare_agent
from .._app import App
from .._context import Context
from ..errors import UnsupportedFeatureError
from ..model import Part
from ._model import RunlogModel, translate_model
from ._runner import configure_run, validate_model
from ._tools import MALFORMED_ARGUMENTS_MESSAGE

__all__ = ["RunlogModel", "register_agent"]


def _convert_attachment(part: Part) -> dict[str, Any]:
    if part["type"] == "image":
        detail = part.get("detail", "auto")
        return {"type": "input_image", "image_url": get_part_url(part), "detail": detail}
    if "data" not in part:
        raise UnsupportedFeatureError(f"an attachment of type {part['type']!r} needs `data`")
    return {"type": "input_file", "file_data": get_part_url(part), "filename": part.get("name")}


def _build_input(agent_input: AgentInput) -> Any:
    if not agent_input.attachments:
        return agent_input.task
    attachments = [_convert_attachment(part) for part in agent_input.attachments]
    content = [{"type": "input_text", "text": agent_input.task}, *attachments]
    return [{"role": "user", "content": content}]


def register_agent(app: App, agent: Agent[Any], **options: Any) -> str:
    """Implements `App.add_agent`."""
    if "session" in (options.get("run_options") or {}):
        raise UnsupportedFeatureError(
            "`session` is not supported, since a replay would append to it again: use a runlog "
            "session"
        )
    agent_model = options.get("model")
    if agent_model is None:
        validate_model(agent.model, f"the agent {agent.name!r}")
        model = agent.model
        agent_model = model.name if isinstance(model, RunlogModel) else translate_model(model)

    async def execute_agent(ctx: Context, agent_input: AgentInput) -> object:
        run_options = configure_run(agent_input.run_options)
        result = await Runner.run(
            agent, _build_input(agent_input), context=agent_input.deps, **run_options
        )
        # The SDK interrupts only if `needs_approval` could not be given the arguments.
        while result.interruptions:
            state = result.to_state()
            for interruption in result.interruptions:
                state.reject(interruption, rejection_message=MALFORMED_ARGUMENTS_MESSAGE)
            result = await Runner.run(agent, state, **run_options)
        return result.final_output

    return declare_agent(app, execute_agent, agent.name, agent_model, **options)
