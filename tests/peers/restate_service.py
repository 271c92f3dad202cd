"""The agent loop as a service of Restate's Python SDK: an ASGI application."""

from typing import Any

import restate

import workload

agent = restate.Service("agent")
# Stating the type spares the SDK an inspection of the function at each step.
OPTIONS = restate.RunOptions(type_hint=str)


@agent.handler()
async def run(ctx: restate.Context, request: dict[str, Any]) -> str:
    run_id, turns = request["runId"], request["turns"]
    last = run_id
    for turn in range(turns):
        key = await ctx.run_typed("model", workload.call_model, OPTIONS, run_id, turn, turns, last)
        last = await ctx.run_typed("tool", workload.call_tool, OPTIONS, key)
    return await ctx.run_typed("model", workload.call_model, OPTIONS, run_id, turns, turns, last)


app = restate.app([agent])
