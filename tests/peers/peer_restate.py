"""A single Restate node, and a Rust, Node.js or Python service with one ctx.run for each step."""

import asyncio
import json
import os
import secrets
import signal
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from measure import Job, Peer, measure, measure_directory_bytes
from servers import (
    LOOPBACK,
    find_free_ports,
    output,
    restrict_to_loopback,
    retry_until_ready,
    run_process,
)

CONFIG = """
base-dir = {base}
node-name = "peer"
listen-mode = "tcp"
bind-address = "{host}:{fabric}"
advertised-host = "{host}"
disable-telemetry = true
disable-prometheus = true
log-filter = "error"
default-num-partitions = {partitions}
rocksdb-perf-level = "disable"

[admin]
bind-address = "{host}:{admin}"
advertised-host = "{host}"
disable-web-ui = true

[ingress]
bind-address = "{host}:{ingress}"
advertised-host = "{host}"

[worker]
max-command-batch-size = 256

[worker.storage]
rocksdb-disable-statistics = true

[bifrost]
default-provider = "{log}"

[bifrost.local]
rocksdb-disable-statistics = true
rocksdb-disable-wal-compression = true
rocksdb-disable-wal-fsync = {no_fsync}

[log-server]
rocksdb-disable-statistics = true
rocksdb-disable-wal-compression = true
rocksdb-disable-wal-fsync = {no_fsync}

[networking]
disable-compression = true
"""


class Http:
    """JSON over kept-alive connections; minimal, as it competes with the peer for the CPU."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def post(self, path: str, payload: object, *headers: str) -> object:
        body = json.dumps(payload)
        link = self.idle.pop() if self.idle else await asyncio.open_connection(LOOPBACK, self.port)
        reader, writer = link
        head = [f"POST {path} HTTP/1.1", f"host: {LOOPBACK}", "content-type: application/json"]
        writer.write(
            "\r\n".join([*head, f"content-length: {len(body)}", *headers, "", body]).encode()
        )
        status, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().lower().splitlines()
        length = next(int(x.partition(":")[2]) for x in lines if x.startswith("content-length:"))
        reply = await reader.readexactly(length)
        self.idle.append(link)
        if not status.split()[1].startswith("2"):
            raise RuntimeError(f"{status}: {reply!r}")
        return json.loads(reply)


def build_service_command(job: Job, port: int) -> list[str | Path]:
    sdk = job.get_choice("sdk", "rust", "node", "python")
    if sdk == "rust":
        return [
            job.server.with_name("restate-service") / "release/restate-service",
            LOOPBACK,
            str(port),
        ]
    if sdk == "node":
        return ["node", Path(__file__).with_name("restate_service.cjs"), LOOPBACK, str(port)]
    asgi_server = job.get_choice("asgi", "granian", "hypercorn")
    options = {
        "granian": f"--interface asginl --http 2 --loop uvloop --host {LOOPBACK} --port {port}",
        "hypercorn": f"--worker-class uvloop --workers 0 --bind {LOOPBACK}:{port}",
    }[asgi_server]
    return [sys.executable, "-B", "-m", asgi_server, *options.split(), "restate_service:app"]


def read_sdk_versions(job: Job) -> dict[str, str]:
    if job.settings["sdk"] == "rust":
        lock = tomllib.loads((Path(__file__).parent / "restate_service/Cargo.lock").read_text())
        return {p["name"]: p["version"] for p in lock["package"] if p["name"] == "restate-sdk"}
    if job.settings["sdk"] == "node":
        manifest = job.server / "node_modules/@restatedev/restate-sdk/package.json"
        sdk_version = json.loads(manifest.read_text())["version"]
        return {"restate-sdk": sdk_version, "node": output("node", "--version")}
    return {name: version(name) for name in ("restate-sdk", job.settings["asgi"])}


async def main(job: Job) -> None:
    modules, base = job.server / "node_modules", job.data / "restate"
    (binary,) = modules.glob("@restatedev/restate-server-*/bin/restate-server")
    fabric, admin_port, ingress_port, service_port = find_free_ports(4)
    config = job.data / "restate.toml"
    config.write_text(
        CONFIG.format(
            base=json.dumps(str(base)),
            host=LOOPBACK,
            fabric=fabric,
            admin=admin_port,
            ingress=ingress_port,
            partitions=int(job.settings["partitions"]),
            log=job.get_choice("log", "replicated", "local"),
            no_fsync=json.dumps(not job.fsync),
        )
    )
    # The server embeds an AWS client, which must not look for an instance metadata service.
    server_env = os.environ | {"AWS_EC2_METADATA_DISABLED": "true"}
    service_env = os.environ | {
        "NODE_PATH": str(modules),
        "NODE_ENV": "production",
        "PYTHONPATH": str(Path(__file__).parent),
        "RESTATE_LOGGING": "ERROR",
    }
    command = build_service_command(job, service_port)
    with (
        run_process(command, signal.SIGTERM, env=service_env) as service,
        run_process([binary, "--no-logo", "--config-file", config], env=server_env) as server,
    ):
        admin, ingress = Http(admin_port), Http(ingress_port)

        async def run(run_id: str, turns: int) -> str:
            payload = {"runId": run_id, "turns": turns}
            return str(await ingress.post("/agent/run", payload, f"idempotency-key: {run_id}"))

        deployment = {"uri": f"http://{LOOPBACK}:{service_port}"}
        await retry_until_ready(lambda: admin.post("/deployments", deployment), server, service)
        await retry_until_ready(lambda: run(secrets.token_hex(8), 1), server, service)
        versions = {"restate-server": output(binary, "--version").split()[-1]}
        versions |= read_sdk_versions(job)
        await measure(
            job,
            Peer(run, [server.pid, service.pid], lambda: measure_directory_bytes(base), versions),
        )


if __name__ == "__main__":
    restrict_to_loopback()  # the server checks for a newer release at start; no setting stops that
    asyncio.run(main(Job.from_argv()))
