"""One execution of a durable function from its start: the Python half of the SDK's `Bridge`."""

from __future__ import annotations

import asyncio
import weakref
from typing import TYPE_CHECKING, Any

from . import _native
from ._idle_monitor import IdleMonitor
from ._serialization import dump_json, load_json

if TYPE_CHECKING:
    from ._step import Step

Resolution = tuple[str, str]
"""`value` or `error`, and its JSON text."""


class Instance:
    def __init__(self, native: _native.Worker, monitor: IdleMonitor, start: dict[str, Any]) -> None:
        self.native, self.monitor = native, monitor
        self.id: int = start["instance"]
        self.start = start
        # These are of the latest `start` or `resolve` command.
        self.command_number: int = start["number"]
        self.time_ms: int = start["time_ms"]
        self.is_replaying: bool = start["replaying"]
        self.steps: dict[int, Step] = {}
        self.is_stopped = False
        self.busy_check_count = 0
        self.root_task: asyncio.Task[None] | None = None
        self._other_tasks = weakref.WeakSet[asyncio.Task[Any]]()
        """The other tasks that have made requests. They are cancelled when the instance stops."""
        self._futures: dict[int, asyncio.Future[Resolution]] = {}

    def send_request(self, request: dict[str, Any]) -> None:
        """For a request that has no result. It may come from any thread."""
        self.native.request(self.id, dump_json(request))
        self.monitor.schedule_check_threadsafe(self)

    def start_request(self, request: dict[str, Any]) -> tuple[int, asyncio.Future[Resolution]]:
        """Returns the request's handle, and a future for its result."""
        loop = self.monitor.loop
        if asyncio.get_running_loop() is not loop:
            raise RuntimeError("a Context can be awaited only on the event loop of its function")
        if self.is_stopped:
            raise build_stopped_error()
        handle = self.native.request(self.id, dump_json(request))
        self.monitor.schedule_check(self)
        future = self._futures[handle] = loop.create_future()
        task = asyncio.current_task(loop)
        if task is not self.root_task and task:
            self._other_tasks.add(task)
        return handle, future

    async def make_request(self, request: dict[str, Any]) -> dict[str, Any]:
        """Returns `{"value": ...}` or `{"error": ...}`."""
        handle, future = self.start_request(request)
        try:
            kind, text = await future
        except asyncio.CancelledError:
            self.cancel_request(handle)
            raise
        return {kind: load_json(text)}

    def cancel_request(self, handle: int) -> None:
        self._futures.pop(handle, None)
        if not self.is_stopped:
            self.native.cancel_request(self.id, handle)
            self.monitor.schedule_check_threadsafe(self)

    def resolve_request(self, handle: int, resolution: Resolution) -> None:
        self.steps.pop(handle, None)
        future = self._futures.pop(handle, None)
        if future is not None and not future.done():
            future.set_result(resolution)
        self.monitor.schedule_check(self)

    def stop(self) -> None:
        self.is_stopped = True
        for task in [self.root_task, *self._other_tasks]:
            if task:
                task.cancel()
        if self.root_task and self.root_task.done():
            # Its context refers to this instance, and only the garbage collector frees a cycle.
            self.root_task = None


def build_stopped_error() -> asyncio.CancelledError:
    return asyncio.CancelledError("this instance of the durable function has been stopped")
