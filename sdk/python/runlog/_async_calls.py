"""The four shapes of an asynchronous call. Messages are in protobuf's JSON mapping."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from . import _native
from ._bridge import run_async
from ._connection import Connection, Identity
from ._serialization import dump_json


class AsyncCalls:
    _connection: Connection
    _identity: Identity

    def _get_native_client(self) -> _native.Client:
        return self._connection.get_client(self._identity)

    async def _call_unary(self, method: str, request: dict[str, Any]) -> Any:
        return await run_async(self._get_native_client().call(method, dump_json(request)))

    async def _call_paged(self, method: str, request: dict[str, Any]) -> AsyncGenerator[Any, None]:
        while True:
            page = await self._call_unary(method, request)
            yield page
            request["page_token"] = page["next_page_token"]
            if not request["page_token"]:
                return

    async def _call_streamed(self, method: str, requests: Iterable[dict[str, Any]]) -> Any:
        async with aclosing(self._stream_responses(method, requests)) as responses:
            return await anext(responses)

    async def _stream_responses(
        self, method: str, requests: Iterable[dict[str, Any]]
    ) -> AsyncGenerator[Any, None]:
        stream = self._get_native_client().open_stream(method)
        for request in requests:
            if not await run_async(stream.send(dump_json(request))):
                break
        stream.end_requests()
        while (response := await run_async(stream.receive())) is not None:
            yield response
