"""The asynchronous client, and its handles on runs and sessions."""

from __future__ import annotations

import asyncio
import copy
import dataclasses
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, Literal, Self, Unpack

from . import v1
from ._async_rpc import AsyncRpcMethods
from ._connection import Connection, ConnectionOptions
from ._fields import EMPTY_MAP, UNSET
from ._outcome import Outcome
from ._start import BudgetOptions, StartOptions, build_budget, build_start_request
from ._tokens import Token, TokenDecoder
from .errors import FailedPreconditionError
from .model import Part

# The server answers a start as soon as its run ends, which saves a short run a second request.
_START_WAIT_MS = 1_000
_MIN_POLL_INTERVAL_S = 0.01
_MAX_POLL_INTERVAL_S = 0.5

OnBusy = Literal["reject", "enqueue", "interrupt", "steer"]


class AsyncClient(AsyncRpcMethods):
    """A client with a method for each RPC. It retries and changes servers by itself.

    `server` is one URL or several. Without it and without `RUNLOG_SERVER`, the client uses the
    embedded store.
    """

    def __init__(
        self, server: str | Sequence[str] | None = None, **options: Unpack[ConnectionOptions]
    ) -> None:
        self._connection = Connection(server, options)
        self._identity = self._connection.identity

    @classmethod
    def _from_connection(cls, connection: Connection) -> Self:
        client = cls.__new__(cls)
        client._connection, client._identity = connection, connection.identity
        return client

    def _replace_identity(self, **changes: Any) -> Self:
        for name, value in changes.items():
            # A missing user would give the copy access to the whole tenant.
            if not value:
                raise ValueError(f"{name} must be a non-empty string, and is {value!r}")
        client = copy.copy(self)
        client._identity = dataclasses.replace(self._identity, **changes)
        return client

    def for_tenant(self, tenant: str) -> Self:
        """A copy of this client that acts in `tenant`."""
        return self._replace_identity(tenant=tenant)

    def for_user(self, user: str) -> Self:
        """A copy of this client that acts as `user`, and reaches only that user's runs."""
        return self._replace_identity(user=user)

    def with_token(self, token: str) -> Self:
        """A copy of this client with another bearer token."""
        return self._replace_identity(token=token)

    def with_trace(self, traceparent: str, tracestate: str = "") -> Self:
        """A copy of this client whose runs join a W3C trace."""
        return self._replace_identity(trace=(traceparent, tracestate))

    async def start(
        self, agent: str, input: object = None, **options: Unpack[StartOptions]
    ) -> AsyncRun:
        """Starts a run. A string as `input` stands for `{"task": input}`."""
        response = await self.start_run(**build_start_request(agent, input, options))
        assert response.run
        return AsyncRun(self, response.run.run_id)

    async def run(
        self, agent: str, input: object = None, **options: Unpack[StartOptions]
    ) -> Outcome:
        """Starts a run and waits for its outcome."""
        state = await self._start_and_wait(agent, input, options)
        if state.outcome:
            return Outcome._from_run(state)
        return await self.attach(state.run_id).result()

    async def _start_and_wait(self, agent: str, input: object, options: StartOptions) -> v1.Run:
        """Returns when the run has ended, or after `_START_WAIT_MS`."""
        request = build_start_request(agent, input, options)
        state = (await self.start_run(**request, wait_ms=_START_WAIT_MS)).run
        assert state
        return state

    def attach(self, run_id: str) -> AsyncRun:
        """A handle on an existing run. This makes no call."""
        return AsyncRun(self, run_id)

    async def open_session(
        self,
        agent: str,
        *,
        session_id: str = "",
        user: str = "",
        title: str = "",
        priority: Literal["high", "normal", "low"] | None = None,
        labels: Mapping[str, str] = EMPTY_MAP,
        **budget: Unpack[BudgetOptions],
    ) -> AsyncSession:
        """Creates a conversation, or returns the one that has `session_id` and these settings."""
        response = await self.create_session(
            session_id,
            agent=agent,
            user=user,
            title=title,
            priority=priority or "unspecified",
            labels=labels,
            budget=build_budget(budget),
        )
        assert response.session
        assert response.session.run
        return AsyncSession(self, response.session.run.run_id)

    async def bulk_operations(self) -> AsyncGenerator[v1.BulkOperation, None]:
        """Lists the operations that are in progress, or have ended within a day."""
        async for page in self._call_paged("ListBulkOperations", {}):
            for operation in v1.ListBulkOperationsResponse._decode(page).operations:
                yield operation

    async def wait_for_bulk_operation(self, operation_id: str) -> v1.BulkOperation:
        """Waits for the operation to end, and returns its final state."""
        interval_s = _MIN_POLL_INTERVAL_S
        while True:
            operation = (await self.get_bulk_operation(operation_id)).operation
            assert operation
            if operation.ended_at:
                return operation
            await asyncio.sleep(interval_s)
            interval_s = min(2 * interval_s, _MAX_POLL_INTERVAL_S)

    def close(self) -> None:
        """Disconnects this client and its copies, and releases the embedded store."""
        self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()


@dataclasses.dataclass(frozen=True)
class AsyncRun:
    """A handle on a run. It holds no state."""

    client: AsyncClient = dataclasses.field(repr=False)
    id: str

    async def get_state(self) -> v1.Run:
        state = (await self.client.get_run(self.id)).run
        assert state
        return state

    async def result(self) -> Outcome:
        """Waits for the run to end. An outcome other than `success` raises nothing."""
        state = (await self.client.wait_run(self.id)).run
        assert state
        return Outcome._from_run(state)

    async def events(self, from_seq: int = 0) -> AsyncGenerator[v1.Event, None]:
        """Follows the log until the run ends: each event once, across broken connections."""
        async with aclosing(self.client.watch_run(self.id, from_seq=from_seq)) as responses:
            async for response in responses:
                for event in response.events:
                    yield event

    async def history(
        self, from_seq: int = 0, *, types: Sequence[str] = ()
    ) -> AsyncGenerator[v1.Event, None]:
        """Reads the log as far as it is written. In `types`, `*` matches any text."""
        while True:
            page = await self.client.read_events(self.id, from_seq=from_seq, types=types)
            for event in page.events:
                yield event
            if not page.more:
                return
            from_seq = page.next_seq

    async def tokens(self) -> AsyncGenerator[Token, None]:
        """Follows the replies of the run's models as they are written, from the first."""
        decoder = TokenDecoder()
        async with aclosing(self.client.watch_run(self.id, previews=True)) as responses:
            async for response in responses:
                for event in response.events:
                    for token in decoder.decode_event(event):
                        yield token
                for preview in response.previews:
                    for token in decoder.decode_preview(preview):
                        yield token

    async def signal(self, event_type: str, data: object = UNSET) -> None:
        """Sends the run an event of your own type. `data` must serialize to a JSON object."""
        await self.client.signal(self.id, type=event_type, data=data)

    def approvals(self, *, include_descendants: bool = False) -> AsyncGenerator[v1.Approval, None]:
        """Lists the calls of this run that wait for approval, oldest first."""
        return self.client.list_approvals(self.id, include_descendants=include_descendants)

    async def approve(self, call_id: str, arguments: object = UNSET) -> None:
        """Lets a waiting call run, with `arguments` instead of its own if they are given."""
        await self.client.resolve_approval(
            self.id, call_id=call_id, granted=True, arguments=arguments
        )

    def questions(self) -> AsyncGenerator[v1.Question, None]:
        """Lists the pending questions of this run and its descendants, oldest first."""
        return self.client.list_questions(self.id)

    async def answer(self, call_id: str, text: str) -> None:
        """Answers a question of this run."""
        await self.client.answer_question(self.id, call_id=call_id, text=text)

    async def deny(self, call_id: str, reason: str = "") -> None:
        """Refuses a waiting call. The model is shown `reason`."""
        await self.client.resolve_approval(self.id, call_id=call_id, reason=reason)

    async def cancel(self, reason: str = "") -> None:
        """Ends the run and its descendants."""
        await self.client.cancel_run(self.id, reason=reason)

    async def pause(self) -> None:
        """Stops the run and its descendants from starting calls. Attempts in flight finish."""
        await self.client.pause_run(self.id)

    async def resume(self) -> None:
        """Continues a paused run."""
        await self.client.resume_run(self.id)

    async def update_budget(self, **changes: Unpack[BudgetOptions]) -> None:
        """Replaces the given limits, and resumes the run if its budget has paused it."""
        await self.client.update_budget(self.id, budget=build_budget(changes))

    async def retry(self, *, model: str = "", **budget: Unpack[BudgetOptions]) -> AsyncRun:
        """Starts a run that keeps this one's finished calls and children, and repeats the rest.

        A run has one retry, so a second call returns the same one.
        """
        response = await self.client.retry_run(self.id, model=model, budget=build_budget(budget))
        assert response.run
        return AsyncRun(self.client, response.run.run_id)

    async def fork(
        self, at_seq: int, *, run_id: str = "", model: str = "", **budget: Unpack[BudgetOptions]
    ) -> AsyncRun:
        """Starts a run that begins with this one's events up to and including `at_seq`."""
        response = await self.client.fork_run(
            self.id,
            at_seq=at_seq,
            fork_id=run_id,
            model=model,
            budget=build_budget(budget) if budget else None,
        )
        assert response.run
        return AsyncRun(self.client, response.run.run_id)


@dataclasses.dataclass(frozen=True)
class AsyncSession:
    """A conversation with one agent."""

    client: AsyncClient = dataclasses.field(repr=False)
    id: str

    async def send(
        self,
        text: str,
        *,
        attachments: Sequence[Part] = (),
        nonce: str = "",
        on_busy: OnBusy | None = None,
    ) -> AsyncRun:
        """Sends a message, and returns the turn that it starts, joins or answers.

        Messages with the same `nonce` are one message. `on_busy` overrides the agent's.
        """
        message = await self.submit(text, attachments=attachments, nonce=nonce, on_busy=on_busy)
        return await message.turn()

    async def submit(
        self,
        text: str,
        *,
        attachments: Sequence[Part] = (),
        nonce: str = "",
        on_busy: OnBusy | None = None,
    ) -> AsyncSentMessage:
        """As `send`, but returns once the message is stored, even if it must wait for its turn."""
        responses = self.client.send_message(
            self.id,
            text=text,
            attachments=attachments,
            nonce=nonce,
            on_busy=on_busy or "unspecified",
            from_seq=2**64 - 1,
        )
        async with aclosing(responses):
            response = await anext(responses)
        return AsyncSentMessage(self, response.status, response.message_seq, response.run_id)

    def approvals(self) -> AsyncGenerator[v1.Approval, None]:
        """Lists the calls of its turns and their descendants that wait for approval."""
        return self.client.list_approvals(self.id)

    def questions(self) -> AsyncGenerator[v1.Question, None]:
        """Lists the pending questions, oldest first. The next message answers the first."""
        return self.client.list_questions(self.id)

    async def close(self) -> None:
        """Ends the session, and cancels a running turn."""
        await self.client.close_session(self.id)


@dataclasses.dataclass(frozen=True)
class AsyncSentMessage:
    """A message that a session has stored."""

    session: AsyncSession
    status: v1.MessageStatus
    """What it had done when it was acknowledged: `started`, `queued`, `steered` or `answered`."""
    seq: int
    """In the session's log."""
    _run_id: str = dataclasses.field(repr=False)

    async def turn(self) -> AsyncRun:
        """Waits until the message has started a turn or joined one, and returns that turn."""
        client, session_id = self.session.client, self.session.id
        if self._run_id:
            return client.attach(self._run_id)
        async with aclosing(client.attach(session_id).events(self.seq)) as events:
            async for event in events:
                is_delivery = event.type in ("aaa.session.message", "runlog.session.steered")
                if is_delivery and event.data.get("queued_seq") == self.seq:
                    return client.attach(f"{session_id}:t{event.data['turn']}")
        message = f"session {session_id!r} ended before this message had a turn"
        raise FailedPreconditionError(message, "FailedPrecondition", "RUN_ENDED")
