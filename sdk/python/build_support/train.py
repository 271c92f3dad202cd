"""The workload that `maturin --pgo` profiles. scripts/train.ts is the same for TypeScript."""

import asyncio
import tempfile

import runlog
from runlog.model import ModelResponse

CONCURRENCY = 32
ROUND_COUNT = 10
STEP_COUNT = 15


async def look_up(order: int) -> dict[str, object]:
    return {"order": order, "note": "In transit. " * order}


def format_id(order: int) -> str:
    return f"order-{order}"


async def reply(call: runlog.ModelCall) -> ModelResponse | str:
    if call.request["messages"][-1]["role"] != "tool":
        return {
            "message": {
                "role": "assistant",
                "tool_calls": [{"name": "look_up", "arguments": {"order": 40}}],
            }
        }
    words = ["The ", "order ", "is ", "in ", "transit."]
    for word in words:
        call.push_text(word)
    return "".join(words)


async def run_workload(app: runlog.App) -> None:
    tool = app.tool(look_up)
    app.provider("scripted")(reply)
    support = app.agent("support", model="scripted/m", tools=[tool], stream=True)

    @app.function
    async def run_steps(ctx: runlog.Context) -> None:
        for order in range(STEP_COUNT):
            await ctx.step("look_up_order", look_up, order)
            await ctx.step("format_id", format_id, order)

    @app.function(agents=[support])
    async def run_calls(ctx: runlog.Context) -> object:
        await asyncio.gather(*(ctx.call(tool, order) for order in (1, 2, 3)))
        return await ctx.child(support, {"task": "Where is my order?"})

    async def run_rounds() -> None:
        for _ in range(ROUND_COUNT):
            (await app.run(run_steps)).unwrap()
            run = await app.start(run_calls)
            async for _event in run.events():
                pass
            (await run.result()).unwrap()

    async with app:
        await asyncio.gather(*(run_rounds() for _ in range(CONCURRENCY)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(run_workload(runlog.App(data=directory)))
