"""The chaos test's Python worker: `chaos_worker.py URLS NAME LEASE_TTL_MS FUNCTION`.

It serves the same tools, model and function as tests/src/bin/test_worker.rs.
"""

import asyncio
import contextlib
import json
import sys
from typing import Any

import runlog
from runlog.model import ModelResponse, ToolCall

_, URLS, NAME, LEASE_TTL_MS, FUNCTION_NAME = sys.argv
app = runlog.App(
    URLS.split(","), name=NAME, lease_ttl=int(LEASE_TTL_MS) / 1000, transcript_cache_bytes=1 << 20
)


async def record_effect(label: str, sleep_ms: int) -> str:
    task = runlog.get_task()
    with open("effects", "a") as effects:  # noqa: ASYNC230 (one short write)
        effects.write(f"{label} {task.attempt} {task.idempotency_key} {NAME}\n")
    await asyncio.sleep(sleep_ms / 1000)
    return f"did {label}"


@app.tool
async def once(label: str, sleep_ms: int) -> str:
    return await record_effect(label, sleep_ms)


@app.tool(at_least_once=True)
async def again(label: str, sleep_ms: int) -> str:
    return await record_effect(label, sleep_ms)


@app.provider("pseudo")
async def build_reply(call: runlog.ModelCall) -> ModelResponse | str:
    messages = call.request["messages"]
    turns = json.loads(messages[0]["content"] or "")
    turn_index = sum(message["role"] == "assistant" for message in messages)
    if turn_index == len(turns):
        return "done"
    calls = [ToolCall(name=name, arguments=fields) for name, fields in turns[turn_index]]
    return {"message": {"role": "assistant", "tool_calls": calls}}


@app.function(name=FUNCTION_NAME, tools=[])
async def run_steps(ctx: runlog.Context, calls: list[tuple[str, dict[str, Any]]]) -> None:
    for name, arguments in calls:
        # The audit counts the failures.
        with contextlib.suppress(runlog.ToolError):
            label, sleep_ms = arguments["label"], arguments["sleep_ms"]
            await ctx.step(
                f"{name}_step", record_effect, label, sleep_ms, at_least_once=name == "again"
            )


with app:
    print("ready", flush=True)
    app.serve()
