"""Observes what a durable function schedules on an ordinary event loop.

Functions run on the caller's loop, so that objects which belong to it keep working. The hooks wrap
three of its public methods, and pass on unchanged whatever no durable function has scheduled.
"""

from __future__ import annotations

import asyncio
import contextvars
import math
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ._task import current_task

if TYPE_CHECKING:
    from ._instance import Instance

current_instance: ContextVar[Instance | None] = ContextVar("runlog_instance", default=None)
"""A step inherits this, but its callbacks and timers do not belong to the function."""
has_local_timers = ContextVar("runlog_has_local_timers", default=False)

# The modules that define the callbacks of `asyncio.sleep`, `timeout`, `wait` and `wait_for`.
# Other timers, such as anyio's, compare their deadline with the loop's clock when they fire.
_DURABLE_CALLBACK_MODULES = {"asyncio.futures", "asyncio.tasks", "asyncio.timeouts"}
_hooked_loops = weakref.WeakSet[asyncio.AbstractEventLoop]()


class _DurableTimer:
    """Has the interface of `asyncio.TimerHandle` that asyncio uses, over a timer in the server."""

    def __init__(
        self, instance: Instance, delay_s: float, callback: Callable[..., object], args: Any
    ) -> None:
        self._instance, self._callback, self._args = instance, callback, args
        # A delay that comes from a deadline differs slightly in a replay.
        request = {"type": "sleep", "delay_ms": round(delay_s * 1000), "ignore_changes": True}
        self._handle, self._future = instance.start_request(request)
        self._future.add_done_callback(self._run_callback)

    def _run_callback(self, future: asyncio.Future[Any]) -> None:
        if not future.cancelled():
            self._callback(*self._args)

    def cancel(self) -> None:
        if self._future.cancel():
            self._instance.cancel_request(self._handle)


def _find_timer_owner(delay_s: float, callback: object) -> Instance | None:
    instance = current_instance.get()
    is_durable = (
        instance is not None
        and not instance.is_stopped
        and current_task.get() is None
        and not has_local_timers.get()
        and getattr(callback, "__module__", None) in _DURABLE_CALLBACK_MODULES
        and math.isfinite(delay_s)
    )
    return instance if is_durable else None


def install_hooks(loop: asyncio.AbstractEventLoop) -> None:
    if loop in _hooked_loops:
        return
    _hooked_loops.add(loop)
    original_call_soon, original_call_later = loop.call_soon, loop.call_later
    original_call_at = loop.call_at

    def call_soon(callback: Any, *args: Any, context: contextvars.Context | None = None) -> Any:
        if context is None:
            context = contextvars.copy_context()
        handle = original_call_soon(callback, *args, context=context)
        instance = context.get(current_instance)
        if instance is not None and current_task not in context:
            instance.monitor.mark_runnable(instance)
        return handle

    def call_later(delay: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if instance := _find_timer_owner(delay, callback):
            return _DurableTimer(instance, max(delay, 0), callback, args)
        return original_call_later(delay, callback, *args, context=context)

    def call_at(when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        if instance := _find_timer_owner(when, callback):
            return _DurableTimer(instance, max(when - loop.time(), 0), callback, args)
        return original_call_at(when, callback, *args, context=context)

    vars(loop).update(call_soon=call_soon, call_later=call_later, call_at=call_at)
