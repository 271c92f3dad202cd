"""A durable function of runlog's TypeScript SDK, in a Node.js process on the embedded store."""

import asyncio
import json
from pathlib import Path

from measure import Job, Peer, measure, measure_directory_bytes
from servers import output

SOURCE_DIRECTORY = Path(__file__).parent


async def main(job: Job) -> None:
    if not job.fsync:
        raise SystemExit("--no-fsync: runlog always syncs its commits")
    store, pipe = job.data / "runlog", asyncio.subprocess.PIPE
    service = await asyncio.create_subprocess_exec(
        "node",
        SOURCE_DIRECTORY / "runlog_service.mts",
        store,
        stdin=pipe,
        stdout=pipe,
        limit=1 << 24,
    )
    requests, responses = service.stdin, service.stdout
    assert requests
    assert responses
    answers: dict[str, asyncio.Future[str]] = {}

    async def run(run_id: str, turns: int) -> str:
        answer = answers[run_id] = asyncio.get_running_loop().create_future()
        requests.write(f"{run_id} {turns}\n".encode())
        return await answer

    async def read_answers() -> None:
        async for line in responses:
            run_id, _, answer = line.decode().partition(" ")
            answers.pop(run_id).set_result(answer)
        if exit_status := await service.wait():
            raise RuntimeError(f"node exited with status {exit_status}")

    manifest = json.loads((SOURCE_DIRECTORY.parents[1] / "sdk/typescript/package.json").read_text())
    versions = {"runlog": manifest["version"], "node": output("node", "--version")}
    async with asyncio.TaskGroup() as group:
        group.create_task(read_answers())
        await measure(
            job, Peer(run, [service.pid], lambda: measure_directory_bytes(store), versions)
        )
        requests.close()


if __name__ == "__main__":
    asyncio.run(main(Job.from_argv()))
