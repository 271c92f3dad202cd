"""Durable execution for LangChain agents. Requires the extra `langchain`."""

from __future__ import annotations

import functools
from typing import Any

from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.pregel import Pregel
from langgraph.types import Command

from .._adapters.messages import get_part_url
from .._adapters.runs import AgentInput, declare_agent
from .._app import App
from .._context import Context
from .._threads import call_function
from ..model import Part
from ._approvals import build_resume_value
from ._middleware import RunlogMiddleware
from ._model import RunlogChatModel

__all__ = ["RunlogChatModel", "RunlogMiddleware", "register_agent"]


def _convert_attachment(part: Part) -> dict[str, Any]:
    if part["type"] == "image":
        image = {"url": get_part_url(part), "detail": part.get("detail")}
        return {"type": "image_url", "image_url": image}
    source = {"base64": part["data"]} if "data" in part else {"url": part["url"]}
    block = {"type": part["type"], "mime_type": part["media_type"], **source}
    return {**block, "filename": part.get("name", "attachment")}


def _build_input(agent_input: AgentInput) -> dict[str, Any]:
    attachments = [_convert_attachment(part) for part in agent_input.attachments]
    content: Any = [agent_input.task, *attachments] if attachments else agent_input.task
    return {"messages": [HumanMessage(content)]}


def register_agent(
    app: App, agent: Pregel[Any, Any, Any, Any], *, sync: bool = False, **options: Any
) -> str:
    """Implements `App.add_agent`. With `sync`, the agent runs through `invoke`, in a thread."""
    if f"{RunlogMiddleware().name}.before_agent" not in agent.nodes:
        raise TypeError(
            f"the agent {agent.name!r} needs `RunlogMiddleware()`, from runlog.langchain, as the "
            "last item of `middleware`"
        )

    async def execute_agent(ctx: Context, agent_input: AgentInput) -> object:
        # Interrupts need a checkpointer. A replay starts from the input, so it must be empty.
        graph = agent.copy({"checkpointer": InMemorySaver()})
        run_options = {"context": agent_input.deps, "durability": "exit", **agent_input.run_options}
        config = run_options.pop("config", {})
        configurable = {"thread_id": ctx.run_id, **config.get("configurable", {})}
        invoke_graph = functools.partial(
            call_function,
            graph.invoke if sync else graph.ainvoke,
            config={**config, "configurable": configurable},
            **run_options,
        )
        state = await invoke_graph(_build_input(agent_input))
        while interrupts := state.get("__interrupt__"):
            resume = {interrupt.id: build_resume_value(interrupt.value) for interrupt in interrupts}
            state = await invoke_graph(Command(resume=resume))
        output = state.get("structured_response")
        return str(state["messages"][-1].text) if output is None else output

    agent_name = None if agent.name == "LangGraph" else agent.name
    return declare_agent(app, execute_agent, agent_name, None, **options)
