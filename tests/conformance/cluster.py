"""A server, and the workers of one SDK, as real processes in a temporary directory."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import runlog

BIN_DIRECTORY = Path(sys.executable).parent
WORKER_COMMANDS: dict[str, list[str | Path]] = {
    "python": [sys.executable, Path(__file__).with_name("worker.py")],
    "rust": [BIN_DIRECTORY / "conformance_worker"],
    "typescript": ["node", Path(__file__).with_name("worker.mts")],
}
TYPESCRIPT_BUILD = Path(__file__).parents[2] / "sdk/typescript/dist"
CONFIG = "providers: {test: {api: scripted, script: replies.yaml}}"
TIMEOUT_S = 60


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline, f"the condition is still false after {TIMEOUT_S} s"
        time.sleep(0.02)


class Cluster:
    def __init__(self, directory: Path, worker_command: list[str | Path]) -> None:
        self.directory, self._worker_command = directory, worker_command
        self._processes: list[subprocess.Popen[str]] = []
        (directory / "runlog.yaml").write_text(CONFIG)
        (directory / "replies.yaml").write_text("replies: [{text: done}]")
        (directory / "effects").touch()
        self.url = "http://127.0.0.1:0"
        self.start_server()
        self.client = runlog.Client(self.url)

    def _start_process(self, command: list[str | Path], log_name: str) -> subprocess.Popen[str]:
        environment = {"PATH": os.environ["PATH"], "TMPDIR": str(self.directory)}
        with (self.directory / log_name).open("w") as log:
            process = subprocess.Popen(
                command, cwd=self.directory, env=environment, stdout=log, stderr=log, text=True
            )
        self._processes.append(process)
        return process

    def start_server(self) -> None:
        """A restart uses the same address."""
        address = self.url.removeprefix("http://")
        command = [BIN_DIRECTORY / "runlog", "serve", "--listen", address]
        self.server = self._start_process(command, "server.log")
        log = self.directory / "server.log"
        wait_until(lambda: "listening on " in log.read_text() or self.server.poll() is not None)
        self.url = log.read_text().partition("listening on ")[2].split()[0]

    def start_worker(self, version: str = "original") -> subprocess.Popen[str]:
        log = self.directory / f"worker-{len(self._processes)}.log"
        worker = self._start_process([*self._worker_command, self.url, version], log.name)
        wait_until(lambda: "ready" in log.read_text() or worker.poll() is not None)
        return worker

    def read_effects(self) -> list[str]:
        return (self.directory / "effects").read_text().split()

    def check_store(self) -> None:
        assert [problem for page in self.client.verify() for problem in page.problems] == []

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        for log in sorted(self.directory.glob("*.log")):
            print(f"{log.name}:\n{log.read_text()}")
