import gc
import os
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

import runlog
from runlog.testing import Kit


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    """The frameworks create many objects at import, which no garbage collection needs to visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    """No test reaches a developer's server or a real provider."""
    for name in list(os.environ):
        if name.startswith("RUNLOG_") or name.endswith(("_API_KEY", "_BASE_URL")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def app() -> Iterator[runlog.App]:
    app = runlog.App()
    yield app
    app.close()


@pytest.fixture
def runlog_kit(runlog_kit: Callable[..., Kit]) -> Callable[..., Kit]:
    """Models have prices only with `has_prices`: a debug build takes 0.3 s to load the catalog."""

    def create_kit(app: runlog.App, *, has_prices: bool = False, **options: Any) -> Kit:
        if not has_prices:
            config = options.get("config", {})
            names = ("openai", "anthropic", "gemini", "openrouter")
            providers = {name: {"price_catalog": "none"} for name in names}
            options["config"] = {**config, "providers": providers | config.get("providers", {})}
        return runlog_kit(app, **options)

    return create_kit


class Scripts:
    """Python programs in the test's directory. Each has `app` and `log_effect`."""

    PRELUDE = """
        import asyncio, os, signal, sys, time
        # A shell that starts the tests in the background makes them inherit an ignored SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        import runlog

        app = runlog.App()

        def log_effect(name):
            with open("effects", "a") as file:
                print(name, file=file)
    """

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[str]] = []

    def start(self, source: str, *arguments: str) -> subprocess.Popen[str]:
        Path("main.py").write_text(textwrap.dedent(self.PRELUDE) + textwrap.dedent(source))
        process = subprocess.Popen(
            [sys.executable, "main.py", *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        self.processes.append(process)
        return process

    def run(self, source: str, *arguments: str, returncode: int = 0) -> tuple[str, str]:
        process = self.start(source, *arguments)
        stdout, stderr = process.communicate(timeout=60)
        assert process.returncode == returncode, stderr
        return stdout.strip(), stderr

    @staticmethod
    def read_effects() -> list[str]:
        return Path("effects").read_text().split() if Path("effects").exists() else []

    @staticmethod
    def wait_until(condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def wait_for_effect(self, name: str) -> None:
        self.wait_until(lambda: name in self.read_effects())


@pytest.fixture
def scripts() -> Iterator[Scripts]:
    scripts = Scripts()
    yield scripts
    for process in scripts.processes:
        with process:
            process.kill()
