"""Detects when the durable functions on an event loop cannot progress."""

from __future__ import annotations

import asyncio
import contextvars
import functools
import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import _native
    from ._instance import Instance

# A task that spins on `asyncio.sleep(0)` never blocks, and must not hold back its run's requests.
_MAX_BUSY_CHECKS = 1000


class IdleMonitor:
    """An instance is idle if none of its callbacks is queued behind the monitor's own.

    One callback checks all the instances that an iteration of the loop has run.
    """

    def __init__(self, native: _native.Worker) -> None:
        self._native = native
        self.loop = asyncio.get_running_loop()
        self._thread_id = threading.get_ident()
        # Bypasses the hook, which must not take the check for a callback of a function.
        self._call_soon = functools.partial(
            type(self.loop).call_soon, self.loop, context=contextvars.Context()
        )
        self._is_flush_queued = False
        # The instances that the queued check covers, if there is one, and those for the next.
        self._candidates: dict[Instance, None] = {}
        self._runnable: dict[Instance, None] = {}

    def mark_runnable(self, instance: Instance) -> None:
        """Notes that a callback of `instance` has been queued on the loop."""
        if self._candidates:
            self._runnable[instance] = None
        else:
            self._candidates[instance] = None
            self._call_soon(self._check_idle)

    def schedule_check(self, instance: Instance) -> None:
        if instance not in self._candidates and instance not in self._runnable:
            self.mark_runnable(instance)

    def schedule_check_threadsafe(self, instance: Instance) -> None:
        if threading.get_ident() == self._thread_id:
            self.schedule_check(instance)
        else:
            self.loop.call_soon_threadsafe(self.schedule_check, instance)

    def schedule_flush(self) -> None:
        """Passes the results of all the steps that end in this iteration to the SDK at once."""
        if not self._is_flush_queued:
            self._is_flush_queued = True
            self._call_soon(self._run_flush)

    def _run_flush(self) -> None:
        self._is_flush_queued = False
        self._native.flush()

    def _check_idle(self) -> None:
        candidates, runnable = self._candidates, self._runnable
        self._candidates, self._runnable = runnable, {}
        if runnable:
            self._call_soon(self._check_idle)
        for instance in candidates:
            if instance in runnable and instance.busy_check_count < _MAX_BUSY_CHECKS:
                instance.busy_check_count += 1
            elif not instance.is_stopped:
                instance.busy_check_count = 0
                self._native.report_idle(instance.id, instance.command_number)
        self._native.flush()
