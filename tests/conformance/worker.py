"""The Python worker of the conformance suite: `worker.py URL VERSION`."""

import asyncio
import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Awaitable

import runlog

_, URL, VERSION = sys.argv
app = runlog.App(URL, lease_ttl=2)


def crash_if_asked(point: str) -> None:
    try:
        os.remove(f"crash-{point}")
    except FileNotFoundError:
        return
    os.kill(os.getpid(), signal.SIGKILL)


def perform_effect(name: str) -> str:
    with open("effects", "a") as effects:
        effects.write(f"{name}\n")
    crash_if_asked(name)
    while os.path.exists(f"hold-{name}"):
        time.sleep(0.02)
    return "done"


async def describe_result(call: Awaitable[str]) -> str:
    try:
        return await call
    except runlog.ToolError as error:
        return error.type


async def run_step(ctx: runlog.Context, name: str, at_least_once: bool = False) -> str:
    return await describe_result(ctx.step(name, perform_effect, name, at_least_once=at_least_once))


@app.tool
def notify() -> str:
    return perform_effect("notify")


@app.tool
def measure(text: str) -> int:
    return len(text)


@app.function
async def invoice(ctx: runlog.Context) -> str:
    return await run_step(ctx, "bill")


@app.function(agents=[invoice], model="test/model")
async def pipeline(ctx: runlog.Context) -> dict[str, str]:
    results = {"reserve": await run_step(ctx, "reserve")}
    crash_if_asked("after-reserve")
    results["ask"] = (await ctx.ask("Continue?")).text
    crash_if_asked("after-ask")
    results["pack"], results["label"] = await asyncio.gather(
        run_step(ctx, "pack"), run_step(ctx, "label", at_least_once=True)
    )
    crash_if_asked("after-pack")
    results["notify"] = await describe_result(ctx.call(notify))
    crash_if_asked("after-notify")
    await ctx.sleep(0.01)
    crash_if_asked("after-sleep")
    results["bill"] = await ctx.child(invoice)
    crash_if_asked("after-bill")
    results["ship"] = await run_step(ctx, "ship")
    crash_if_asked("after-ship")
    return results


@app.function
async def order(ctx: runlog.Context) -> list[str]:
    is_new = VERSION == "changed" or (VERSION == "guarded" and ctx.changed("reserve"))
    first = await run_step(ctx, "reserve" if is_new else "charge")
    ctx.emit("acme.waiting")
    await ctx.signal("acme.go")
    return [first, await run_step(ctx, "ship")]


@app.function
async def block(ctx: runlog.Context, seconds: int) -> str:
    def hold_gil() -> str:
        # Unlike `CDLL`, `PyDLL` keeps the GIL during a call.
        ctypes.PyDLL(None).sleep(seconds)
        return "done"

    return await ctx.step("block", hold_gil)


@app.function
async def enlarge(ctx: runlog.Context, text: str) -> int:
    doubled = await ctx.step("double", lambda: text * 2)
    ctx.emit("acme.waiting")
    suffix = (await ctx.signal("acme.go"))["text"]
    return await ctx.call(measure, doubled + suffix)


# `serve` installs its own handler only after `ready`.
signal.signal(signal.SIGTERM, signal.default_int_handler)
with contextlib.suppress(KeyboardInterrupt), app:
    print("ready", flush=True)
    app.serve()
