"""The Python SDK's worker. driver.mts declares the same in TypeScript."""

import asyncio
import json
from typing import Any

import runlog
from runlog.model import ModelResponse

Record = dict[str, Any]


def mark_record(record: Record) -> Record:
    return record | {"text": record["text"] + "!"}


def build_app(url: str) -> runlog.App:
    app = runlog.App(url)

    @app.tool
    def python_mark(record: Record) -> Record:
        return mark_record(record)

    @app.function
    async def python_steps(ctx: runlog.Context, records: list[Record]) -> list[Record]:
        return [await ctx.step("mark", mark_record, record) for record in records]

    @app.function
    async def python_parallel_steps(ctx: runlog.Context, records: list[Record]) -> list[Record]:
        return await asyncio.gather(*(ctx.step("mark", mark_record, record) for record in records))

    @app.function
    async def python_child(ctx: runlog.Context, record: Record) -> Record:
        return mark_record(record)

    @app.function(agents=[python_child])
    async def python_children(ctx: runlog.Context, records: list[Record]) -> list[Record]:
        return await asyncio.gather(*(ctx.child(python_child, {"record": r}) for r in records))

    @app.provider("python_caller")
    def call_tools(call: runlog.ModelCall) -> ModelResponse | str:
        """Calls the tool for each record of the task, and answers with the transcript's results."""
        messages = call.request["messages"]
        lines = (messages[0]["content"] or "").split("\n")
        results = [message["content"] or "" for message in messages if message["role"] == "tool"]
        if len(results) == len(lines):
            return "\n".join(results)
        arguments = {"record": json.loads(lines[len(results)])}
        return {
            "message": {
                "role": "assistant",
                "tool_calls": [{"name": "python_mark", "arguments": arguments}],
            }
        }

    @app.provider("python_streamer")
    def stream_task(call: runlog.ModelCall) -> str:
        words = [f"{word} " for word in (call.request["messages"][0]["content"] or "").split(" ")]
        for word in words:
            call.push_text(word)
        return "".join(words)

    app.agent("python_tool_loop", model="python_caller/m", tools=[python_mark], max_turns=1000)
    app.agent("python_stream", model="python_streamer/m", stream=True)
    return app
