"""Runs the examples in this directory as workers that a test can kill.

Each example restates one from its framework's documentation. Its tools call `record_effect`.

    python harness.py SERVER_URL MODULE...

It imports the modules once, since that takes seconds, and forks a worker for each input line.
"""

import gc
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

import runlog

app: runlog.App
job: dict


class RenamingApp(runlog.App):
    """Gives each job its own agent name, so that one server can host all jobs at once."""

    def add_agent(self, agent, **options):
        return super().add_agent(agent, **{**options, "name": job["run_id"]})


def record_effect(effect: str) -> None:
    with open(job["effects_path"], "a") as file:
        print(effect, file=file)
    if effect == job["kill_at_effect"]:
        os.kill(os.getpid(), signal.SIGKILL)


def reject_connection(*args, **kwargs):
    raise AssertionError(f"an example tried to resolve {args[0]!r}")


def run_worker(server_url: str) -> None:
    global app
    app = RenamingApp(server_url, lease_ttl=2)
    runpy.run_path(str(Path(__file__).with_name(f"{job['example']}.py")))
    app.start_sync(job["run_id"], job["task"], run_id=job["run_id"])
    # The test kills the worker. If the test has died, the worker exits after this timeout.
    time.sleep(300)


def main(server_url: str, *module_names: str) -> None:
    global job
    socket.getaddrinfo = reject_connection
    gc.disable()
    for name in ("runlog._parameters", *module_names):
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    for line in sys.stdin:
        job = json.loads(line)
        if pid := os.fork():
            print(pid, flush=True)
            continue
        try:
            run_worker(server_url)
        finally:
            traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    # The examples import `app` from this module by its name.
    importlib.import_module("harness").main(*sys.argv[1:])
