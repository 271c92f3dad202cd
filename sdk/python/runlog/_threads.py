"""Calls a function that is either synchronous or asynchronous."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import inspect
import os
import queue
import threading
import types
from collections.abc import Callable, Coroutine
from typing import Any

_IDLE_TIMEOUT_S = 60


class _ThreadPool:
    """Daemon threads, as many as there are calls.

    `ThreadPoolExecutor` refuses work before `atexit` handlers run, which is when an app drains. It
    also keeps a process from exiting while a tool hangs.
    """

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        self._jobs = queue.SimpleQueue[Callable[[], None]]()
        self._idle_threads = threading.Semaphore(0)

    def submit_job(self, job: Callable[[], None]) -> None:
        if not self._idle_threads.acquire(blocking=False):
            threading.Thread(target=self._run_jobs, name="runlog-tool", daemon=True).start()
        self._jobs.put(job)

    def _run_jobs(self) -> None:
        while True:
            try:
                self._jobs.get(timeout=_IDLE_TIMEOUT_S)()
            except queue.Empty:
                if self._idle_threads.acquire(blocking=False):
                    return
            else:
                self._idle_threads.release()


_pool = _ThreadPool()
os.register_at_fork(after_in_child=_pool.reset_state)


def call_function(
    function: Callable[..., Any], /, *args: object, **kwargs: object
) -> Coroutine[Any, Any, Any]:
    """Calls a synchronous function in a thread, and awaits a result that is awaitable."""
    # The flag of a plain function is several times quicker to read.
    is_plain = type(function) is types.FunctionType
    if (is_plain and function.__code__.co_flags & inspect.CO_COROUTINE) or (
        inspect.iscoroutinefunction(function)
    ):
        return function(*args, **kwargs)  # type: ignore[no-any-return]
    return _call_in_thread(function, args, kwargs)


async def _call_in_thread(
    function: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]
) -> Any:
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    future: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

    def set_result(value: object, error: BaseException | None) -> None:
        if not future.cancelled():
            future.set_result((value, error))

    def run_job() -> None:
        value, error = None, None
        try:
            value = context.run(function, *args, **kwargs)
        except BaseException as raised:  # noqa: BLE001 (it is raised again on the loop)
            error = raised
        # The loop closes after a call has outlived its drain.
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(set_result, value, error)

    _pool.submit_job(run_job)
    value, error = await future
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value
