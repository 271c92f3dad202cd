"""A durable function of runlog's Python SDK, with one step for each call."""

import os
from importlib.metadata import version

import runlog
import uvloop

import workload
from measure import Job, Peer, measure, measure_directory_bytes


async def agent(ctx: runlog.Context, turns: int) -> str:
    run_id = last = ctx.run_id
    for turn in range(turns):
        key = await ctx.step("model", workload.call_model, run_id, turn, turns, last)
        last = await ctx.step("tool", workload.call_tool, key)
    return await ctx.step("model", workload.call_model, run_id, turns, turns, last)


async def main(job: Job) -> None:
    if not job.fsync:
        raise SystemExit("--no-fsync: runlog always syncs its commits")
    store = job.data / "runlog"
    app = runlog.App(data=store)
    app.function(agent)

    async def run(run_id: str, turns: int) -> str:
        return (await app.run(agent, {"turns": turns}, run_id=run_id)).text

    async with app:
        versions = {"runlog-agents": version("runlog-agents")}
        await measure(
            job, Peer(run, [os.getpid()], lambda: measure_directory_bytes(store), versions)
        )


if __name__ == "__main__":
    uvloop.run(main(Job.from_argv()))
