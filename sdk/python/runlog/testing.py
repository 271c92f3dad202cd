"""Tests an app against a real server, with a scripted model and virtual time.

As a pytest plugin, this module provides the fixture `runlog_kit`.
"""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import tempfile
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack, cast

import pytest

from . import v1
from ._app import App
from ._connection import Connection
from ._outcome import Outcome
from ._serialization import Duration, convert_to_milliseconds, dump_json
from ._start import StartOptions
from ._sync_client import Run
from ._task import ModelCall
from ._threads import call_function
from .errors import ModelError
from .model import Message, ModelRequest, ModelResponse, ToolCall

ScriptedReply = str | ToolCall | Sequence[ToolCall] | ModelResponse | ModelError
Script = (
    Sequence[ScriptedReply] | Callable[[ModelRequest], ScriptedReply | Awaitable[ScriptedReply]]
)

_BUILT_IN_PROVIDERS = ("openai", "anthropic", "gemini", "openrouter")
_POLL_INTERVAL_MS = 10
_MAX_POLL_INTERVAL_MS = 80
# The kit never kills its worker, so a lease could expire only because the machine is loaded.
_LEASE_TTL_MS = 30_000
_CHARACTERS_PER_TOKEN = 4


class ScriptedModel:
    """Answers each call with the next reply of a list, or with what a function returns."""

    def __init__(self, script: Script) -> None:
        if isinstance(script, str):
            raise TypeError(f"`replies` must be a list, not the string {script!r}")
        self.requests: list[ModelRequest] = []
        """Each request that it has received, with its whole transcript."""
        self._replies = deque(() if callable(script) else script)
        self._choose_reply = script if callable(script) else self._pop_reply

    async def _pop_reply(self, request: ModelRequest) -> ScriptedReply:
        if not self._replies:
            raise ModelError(f"the script has no reply for request {len(self.requests)}")
        return self._replies.popleft()

    async def answer_call(self, call: ModelCall) -> ModelResponse:
        self.requests.append(call.request)
        reply = await call_function(self._choose_reply, call.request)
        if isinstance(reply, ModelError):
            raise reply
        if isinstance(reply, dict) and "message" in reply:
            response = cast(ModelResponse, dict(reply))
        elif isinstance(reply, str):
            response = {"message": Message(role="assistant", content=reply)}
        else:
            calls: Any = [reply] if isinstance(reply, dict) else list(reply)
            response = {"message": Message(role="assistant", tool_calls=calls)}
        call.push_text(response["message"].get("content") or "")
        prompt_tokens, completion_tokens = (
            len(dump_json(content)) // _CHARACTERS_PER_TOKEN
            for content in (call.request["messages"], response["message"])
        )
        response.setdefault(
            "usage", {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
        )
        return response


class Kit:
    """Points `app` at a temporary store until the kit is closed. No real model is reached.

    Args:
        replies: The script of `model`, which answers for the built-in providers, for `test`, and
            for those in `config`.
        config: The content of a `runlog.yaml`. Its paths resolve against a temporary directory.
            Its webhooks are ignored, so that a test contacts no receiver.
        replay: Replays each durable function before each of its events, so that code which is not
            deterministic fails its test.
        timeout: How long to wait for a run or an event, in real time.
    """

    def __init__(
        self,
        app: App,
        *,
        replies: Script = (),
        config: Mapping[str, Any] | None = None,
        replay: bool = True,
        timeout: Duration = 60,
    ) -> None:
        self.app = app
        self.model = ScriptedModel(replies)
        self._timeout_s = convert_to_milliseconds(timeout, "timeout") / 1000
        app.close()
        self._original_state = app._connection, app._settings, dict(app._registry.providers)
        self._directory = tempfile.TemporaryDirectory(prefix="runlog-kit-")
        directory = Path(self._directory.name)
        config = {**(config or {}), "webhooks": {}}
        providers = {name: {"price_catalog": name} for name in _BUILT_IN_PROVIDERS}
        providers["gemini"] = {"price_catalog": "google"}
        for name, entry in {"test": {}, **config.get("providers", {})}.items():
            providers[name] = providers.get(name, {}) | entry
        for name, entry in providers.items():
            entry["api"] = "worker"
            app._registry.providers.setdefault(name, self.model.answer_call)
        config_path = directory / "runlog.yaml"
        config_path.write_text(dump_json({**config, "providers": providers}), encoding="utf-8")
        app._connection = Connection(None, {"data": directory / "data", "config": config_path})
        app._settings = dataclasses.replace(
            app._settings, force_replay=replay, lease_ttl_ms=_LEASE_TTL_MS
        )
        self.client = app.client

    def close(self) -> None:
        """Stops the calls in flight, deletes the store and restores the app."""
        app = self.app
        for worker in app._workers:
            worker.request_drain(grace_ms=0)
        app.close()
        app._connection, app._settings, app._registry.providers = self._original_state
        self._directory.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    def start(self, agent: object, input: object = None, **options: Unpack[StartOptions]) -> Run:
        return self.app.start_sync(agent, input, **options)

    def run(self, agent: object, input: object = None, **options: Unpack[StartOptions]) -> Outcome:
        """Starts a run and waits for it, as `wait` does."""
        return self.wait(self.start(agent, input, **options))

    async def run_async(
        self, agent: object, input: object = None, **options: Unpack[StartOptions]
    ) -> Outcome:
        """As `run`, with the app's functions on the running loop."""
        run = await self.app.start(agent, input, **options)
        return await asyncio.to_thread(self.wait, self.client.attach(run.id))

    def wait(self, run: Run) -> Outcome:
        """Waits for the outcome. Whenever nothing is running, time skips to the next timer."""
        wait_ms = _POLL_INTERVAL_MS
        for _ in self._poll_run(run, "has not ended"):
            state = self.client.wait_run(run.id, wait_ms=wait_ms).run
            if state and state.outcome:
                return Outcome._from_run(state)
            # The run may have ended since, and then the timers of other runs must not fire.
            is_blocked = self._skip_time(0) is None and not run.get_state().outcome
            has_skipped = is_blocked and self._skip_time()
            wait_ms = _POLL_INTERVAL_MS if has_skipped else min(2 * wait_ms, _MAX_POLL_INTERVAL_MS)
        raise AssertionError("unreachable")

    def wait_for_event(self, run: Run, event_type: str, count: int = 1) -> v1.Event:
        """Returns the run's `count`th event of this type once it is logged. No time is skipped."""
        interval_ms = _POLL_INTERVAL_MS
        for _ in self._poll_run(run, f"has no {event_type} number {count}"):
            events = list(run.history(types=[event_type]))
            if len(events) >= count:
                return events[count - 1]
            time.sleep(interval_ms / 1000)
            interval_ms = min(2 * interval_ms, _MAX_POLL_INTERVAL_MS)
        raise AssertionError("unreachable")

    def advance_time(self, duration: Duration) -> None:
        """Moves the server's clock forward, and lets each timer on the way fire and be handled."""
        remaining_ms = convert_to_milliseconds(duration, "duration")
        deadline = time.monotonic() + self._timeout_s
        while (skipped_ms := self._skip_time(remaining_ms)) is not None:
            remaining_ms -= skipped_ms
            if time.monotonic() > deadline:
                raise TimeoutError(f"calls are still running after {self._timeout_s} s")
            time.sleep(_POLL_INTERVAL_MS / 1000)

    def _skip_time(self, max_ms: int | None = None) -> int | None:
        # This starts the server, if no call has.
        self.client._get_native_client()
        server = self.client._connection.embedded_server
        assert server
        return server.skip_time(max_ms)

    def _poll_run(self, run: Run, problem: str) -> Iterator[None]:
        deadline = time.monotonic() + self._timeout_s
        while time.monotonic() < deadline:
            yield
            for worker in self.app._workers:
                with worker.parked_runs.watch_run(run.id) as parked:
                    if parked.done():
                        raise parked.result()
        last_event = deque(run.history(), maxlen=1)[0]
        raise TimeoutError(
            f"run {run.id!r} {problem} after {self._timeout_s} s: "
            f"its last event is {last_event.type}"
        )


@pytest.fixture
def runlog_kit() -> Iterator[Callable[..., Kit]]:
    """A function with the parameters of `Kit`. Its kits are closed after the test."""
    with contextlib.ExitStack() as kits:
        yield lambda app, **options: kits.enter_context(Kit(app, **options))
