"""Waits for native operations, from a thread or from an event loop.

Native threads never take the GIL. They queue messages on a channel, whose file descriptor wakes
the event loop.
"""

from __future__ import annotations

import asyncio
import itertools
import json
import os
import weakref
from typing import Any

from . import _native
from .errors import build_rpc_error


def decode_result(text: str) -> Any:
    result = json.loads(text)
    if "error" in result:
        raise build_rpc_error(**result["error"])
    return result["value"]


def run_blocking(operation: _native.Operation) -> Any:
    return decode_result(operation.wait())


class _Dispatcher:
    """Completes the futures of one event loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.channel = _native.Channel()
        self.futures: dict[int, asyncio.Future[str]] = {}
        self.tokens = itertools.count()
        loop.add_reader(self.channel.fileno(), self.dispatch_results)

    def dispatch_results(self) -> None:
        for token, text in self.channel.take_messages():
            future = self.futures.get(token)
            if future and not future.done():
                future.set_result(text)


_dispatchers = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Dispatcher]()
os.register_at_fork(after_in_child=_dispatchers.clear)


async def run_async(operation: _native.Operation) -> Any:
    loop = asyncio.get_running_loop()
    dispatcher = _dispatchers.get(loop) or _dispatchers.setdefault(loop, _Dispatcher(loop))
    token = next(dispatcher.tokens)
    future = dispatcher.futures[token] = loop.create_future()
    operation.spawn(dispatcher.channel, token)
    try:
        return decode_result(await future)
    finally:
        del dispatcher.futures[token]
        operation.cancel()
