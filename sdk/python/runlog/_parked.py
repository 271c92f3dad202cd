"""Tells the callers that wait for a run when this process has parked it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future, InvalidStateError

from .errors import RunParkedError


class ParkedRuns:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._errors: dict[str, RunParkedError] = {}
        self._waiters: dict[Future[RunParkedError], str] = {}

    def add_error(self, run_id: str, error: RunParkedError) -> None:
        """`error` is of the run `run_id` or of a descendant."""
        with self._lock:
            self._errors[run_id] = error
            for waiter, awaited_id in self._waiters.items():
                if awaited_id == run_id:
                    with contextlib.suppress(InvalidStateError):
                        waiter.set_result(error)

    def clear_errors(self, parked_id: str) -> None:
        """For a run that is being tried again."""
        with self._lock:
            if parked_id in self._errors:
                items = self._errors.items()
                self._errors = {key: error for key, error in items if error.run_id != parked_id}

    @contextlib.contextmanager
    def watch_run(self, run_id: str) -> Iterator[Future[RunParkedError]]:
        waiter = Future[RunParkedError]()
        with self._lock:
            self._waiters[waiter] = run_id
            if error := self._errors.get(run_id):
                waiter.set_result(error)
        try:
            yield waiter
        finally:
            with self._lock:
                del self._waiters[waiter]
