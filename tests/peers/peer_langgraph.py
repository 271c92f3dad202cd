"""A two-node LangGraph graph, checkpointed to SQLite with durability="sync"."""

import asyncio
import operator
import os
import sqlite3
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from itertools import chain
from typing import Annotated, TypedDict

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph

import workload
from measure import Job, Peer, measure, measure_sqlite_bytes

Update = dict[str, list[str]]


def extend_messages(messages: list[str], writes: Sequence[list[str]]) -> list[str]:
    return list(chain(messages, *writes))


def build_graph(delta: bool) -> StateGraph:
    class State(TypedDict):
        turns: int
        messages: Annotated[list[str], DeltaChannel(extend_messages) if delta else operator.add]

    def model(state: State) -> Update:
        seen = state["messages"]
        return {"messages": [workload.model(seen[0], len(seen) // 2, state["turns"], seen[-1])]}

    def tool(state: State) -> Update:
        return {"messages": [workload.tool(state["messages"][-1])]}

    def select_next_node(state: State) -> str:
        return END if len(state["messages"]) > workload.count_steps(state["turns"]) else "tool"

    graph = StateGraph(State)
    graph.add_node("model", model)
    graph.add_node("tool", tool)
    graph.add_edge(START, "model")
    graph.add_conditional_edges("model", select_next_node, ["tool", END])
    graph.add_edge("tool", "model")
    return graph


async def main(job: Job) -> None:
    os.environ["LANGSMITH_TRACING"] = "false"
    builder = build_graph(delta=job.get_choice("transcript", "delta", "full") == "delta")
    path = job.data / "langgraph.db"
    with SqliteSaver.from_conn_string(str(path)) as saver:
        saver.setup()
        saver.conn.execute(f"PRAGMA synchronous={'FULL' if job.fsync else 'NORMAL'}")
        graph = builder.compile(checkpointer=saver)

        def invoke(run_id: str, turns: int) -> str:
            config = {
                "configurable": {"thread_id": run_id},
                "recursion_limit": workload.count_steps(turns) + 1,
            }
            state = graph.invoke({"turns": turns, "messages": [run_id]}, config, durability="sync")
            return str(state["messages"][-1])

        with ThreadPoolExecutor(job.concurrency) as threads:

            async def run(run_id: str, turns: int) -> str:
                return await asyncio.wrap_future(threads.submit(invoke, run_id, turns))

            versions = {
                name: version(name) for name in ("langgraph", "langgraph-checkpoint-sqlite")
            }
            versions["sqlite"] = sqlite3.sqlite_version
            await measure(
                job, Peer(run, [os.getpid()], lambda: measure_sqlite_bytes(path), versions)
            )


if __name__ == "__main__":
    asyncio.run(main(Job.from_argv()))
