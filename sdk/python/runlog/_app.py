"""An application: its tools, agents and durable functions, and the worker that serves them."""

from __future__ import annotations

import asyncio
import atexit
import importlib
import inspect
import os
import signal
import socket
import threading
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from typing import Any, Self, TypeVar, Unpack, overload

from ._async_client import AsyncClient, AsyncRun
from ._background import background_loop
from ._connection import Connection, ConnectionOptions
from ._outcome import Outcome
from ._registry import Function, Registry, Tool, ToolOptions
from ._serialization import Duration, convert_to_milliseconds
from ._start import StartOptions
from ._sync_client import Client, Run
from ._task import ModelCall
from ._worker import Worker, WorkerSettings
from .errors import RunlogError
from .model import ModelResponse

T = TypeVar("T")
ToolT = TypeVar("ToolT", bound=Callable[..., Any])
FunctionT = TypeVar("FunctionT", bound=Callable[..., Awaitable[Any]])
ProviderT = TypeVar(
    "ProviderT", bound=Callable[[ModelCall], ModelResponse | str | Awaitable[ModelResponse | str]]
)

# By the top-level package of an agent's class.
_ADAPTER_MODULES = {
    "pydantic_ai": "runlog.pydantic_ai",
    "agents": "runlog.openai_agents",
    "langchain": "runlog.langchain",
    "langgraph": "runlog.langchain",
}
_CLUSTER_LEASE_TTL_S = 15
# No network lies between a worker and the embedded server, and a restart waits for old leases.
_EMBEDDED_LEASE_TTL_S = 3


class App:
    """Declares tools, agents and durable functions, and runs them.

    `server` is one URL or several. Without it and without `RUNLOG_SERVER`, the app uses the
    embedded store. Nothing is started before the first run.

    Args:
        name: Logged with each call that this process makes. The default is the host's name.
        capacity: The most calls and function events to handle at once.
        cached_runs: How many waiting functions to keep in memory. Others are replayed.
        transcript_cache_bytes: The size of the transcript cache of providers; by default 64 MiB.
        lease_ttl: How long this process may be unreachable before its calls count as lost.
        grace: How long the calls in flight may take to finish when the app closes.
    """

    def __init__(
        self,
        server: str | Sequence[str] | None = None,
        *,
        name: str | None = None,
        capacity: int = 256,
        cached_runs: int = 10_000,
        transcript_cache_bytes: int | None = None,
        lease_ttl: Duration | None = None,
        grace: Duration = 25,
        **options: Unpack[ConnectionOptions],
    ) -> None:
        self._connection = Connection(server, options)
        if lease_ttl is None:
            is_embedded = self._connection.is_embedded
            lease_ttl = _EMBEDDED_LEASE_TTL_S if is_embedded else _CLUSTER_LEASE_TTL_S
        self._settings = WorkerSettings(
            name=name or socket.gethostname(),
            capacity=capacity,
            cached_runs=cached_runs,
            transcript_cache_bytes=transcript_cache_bytes,
            lease_ttl_ms=convert_to_milliseconds(lease_ttl, "lease_ttl"),
            grace_ms=convert_to_milliseconds(grace, "grace"),
        )
        self._registry = Registry()
        self._lock = threading.Lock()
        self._active_close_count = 0
        self._workers: list[Worker] = []

    @property
    def client(self) -> Client:
        return Client._from_connection(self._connection)

    @property
    def async_client(self) -> AsyncClient:
        return AsyncClient._from_connection(self._connection)

    @overload
    def tool(self, function: ToolT, /, **options: Unpack[ToolOptions]) -> ToolT: ...

    @overload
    def tool(self, /, **options: Unpack[ToolOptions]) -> Callable[[ToolT], ToolT]: ...

    def tool(self, function: Any = None, /, **options: Unpack[ToolOptions]) -> Any:
        """Declares a function as a tool, whose schema comes from its type hints and docstring."""
        if unknown := options.keys() - ToolOptions.__optional_keys__:
            raise TypeError(f"tool() has no option {min(unknown)!r}")
        if function is None:
            return lambda function: self.tool(function, **options)
        self._registry.add_tool(
            Tool(_choose_name(function, options.get("name")), function, options)
        )
        return function

    @overload
    def function(
        self,
        function: FunctionT,
        /,
        *,
        name: str | None = None,
        tools: Sequence[Callable[..., Any] | str] | None = None,
        agents: Sequence[object] = (),
        **fields: Any,
    ) -> FunctionT: ...

    @overload
    def function(
        self,
        /,
        *,
        name: str | None = None,
        tools: Sequence[Callable[..., Any] | str] | None = None,
        agents: Sequence[object] = (),
        **fields: Any,
    ) -> Callable[[FunctionT], FunctionT]: ...

    def function(
        self,
        function: Any = None,
        /,
        *,
        name: str | None = None,
        tools: Sequence[Callable[..., Any] | str] | None = None,
        agents: Sequence[object] = (),
        **fields: Any,
    ) -> Any:
        """Declares a durable function: `async def`, with a `Context` as its first parameter.

        `tools` are those that it may call, by default all of the app's. `agents` are the agents and
        functions that it may run as children. `fields` are those of an agent file, such as `model`.
        """
        if function is None:
            return lambda body: self.function(body, name=name, tools=tools, agents=agents, **fields)
        name = _choose_name(function, name)
        if not (inspect.iscoroutinefunction(function) and inspect.signature(function).parameters):
            raise TypeError(f"the durable function {name} must be `async def {name}(ctx, ...)`")
        definition = {"name": name, "algorithm": "external", "models": ["*"], **fields}
        definition["agents"] = [self._registry.get_name(agent) for agent in agents]
        if tools is not None:
            definition["tools"] = self._declare_tools(tools)
        self._registry.add_function(Function(name, function), definition)
        return function

    def agent(
        self, name: str, *, tools: Sequence[Callable[..., Any] | str] = (), **fields: Any
    ) -> str:
        """Declares an agent that the server runs, from the fields of an agent file.

        A function in `tools` that is not a tool yet becomes one. `output_schema` may be a class,
        such as a dataclass or a Pydantic model. Returns `name`.
        """
        if isinstance(fields.get("output_schema"), type):
            from ._parameters import build_type_schema

            fields["output_schema"] = build_type_schema(fields["output_schema"])
        if tools:
            fields["tools"] = self._declare_tools(tools)
        self._registry.add_definition({"name": name, **fields})
        return name

    def add_agent(self, agent: object, **options: Any) -> str:
        """Makes an agent of Pydantic AI, the OpenAI Agents SDK or LangChain durable.

        Returns its name.
        """
        for cls in type(agent).__mro__:
            if module_name := _ADAPTER_MODULES.get(cls.__module__.partition(".")[0]):
                adapter = importlib.import_module(module_name)
                name: str = adapter.register_agent(self, agent, **options)
                self._registry.add_alias(agent, name)
                return name
        raise TypeError(
            f"{type(agent).__qualname__} is not an agent of Pydantic AI, the OpenAI Agents SDK or "
            "LangChain"
        )

    def provider(self, name: str) -> Callable[[ProviderT], ProviderT]:
        """Declares a function that serves the models `<name>/*`."""

        def declare_provider(function: ProviderT) -> ProviderT:
            self._registry.add_provider(name, function)
            return function

        return declare_provider

    def _declare_tools(self, tools: Sequence[Callable[..., Any] | str]) -> list[str]:
        if isinstance(tools, str):
            raise TypeError(f"`tools` must be a list, not the string {tools!r}")
        for tool in tools:
            if callable(tool) and self._registry.find_name(tool) is None:
                self.tool(tool)
        return [self._registry.get_name(tool) for tool in tools]

    async def run(
        self, agent: object, input: object = None, **options: Unpack[StartOptions]
    ) -> Outcome:
        """Starts a run, or continues the one with `run_id`, and waits for its outcome.

        `agent` is a name, or what was declared. A string as `input` stands for `{"task": input}`.
        On the embedded store, a run that is parked raises `RunParkedError`.
        """
        name = self._registry.get_name(agent)
        worker, client = await self._start_worker(), self.async_client
        state = await client._start_and_wait(name, input, options)
        if state.outcome:
            return Outcome._from_run(state)
        with worker.parked_runs.watch_run(state.run_id) as waiter:
            parked = asyncio.wrap_future(waiter)
            outcome = asyncio.ensure_future(client.attach(state.run_id).result())
            futures: list[asyncio.Future[Any]] = [outcome, parked]
            try:
                await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
                if outcome.done():
                    return outcome.result()
                raise parked.result()
            finally:
                outcome.cancel()

    def run_sync(
        self, agent: object, input: object = None, **options: Unpack[StartOptions]
    ) -> Outcome:
        """As `run`, for synchronous code. Ctrl-c drains the app, and leaves the run open."""
        return self._run_in_background(self.run(agent, input, **options))

    async def start(
        self, agent: object, input: object = None, **options: Unpack[StartOptions]
    ) -> AsyncRun:
        """Starts a run, and returns a handle on it."""
        name = self._registry.get_name(agent)
        await self._start_worker()
        return await self.async_client.start(name, input, **options)

    def start_sync(
        self, agent: object, input: object = None, **options: Unpack[StartOptions]
    ) -> Run:
        """As `start`, for synchronous code."""
        return self.client.attach(self._run_in_background(self.start(agent, input, **options)).id)

    def serve(self) -> None:
        """Serves until SIGTERM or ctrl-c, and then drains. Call it on the main thread."""

        async def serve_forever() -> None:
            # A new declaration replaces the worker, and `close` ends it.
            await self._start_worker()
            while self in _open_apps:
                await asyncio.wrap_future((await self._start_worker()).stopped)

        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self._run_in_background(serve_forever())
        except KeyboardInterrupt:
            pass
        finally:
            signal.signal(signal.SIGTERM, previous_handler)
            self.close()

    def close(self) -> None:
        """Lets the calls in flight finish, and releases the store. A later run starts it again."""
        self._check_not_on_worker_loop()
        _open_apps.discard(self)
        with self._lock:
            workers, self._workers = self._workers, []
            self._active_close_count += 1
        try:
            self._drain_and_disconnect(workers)
        finally:
            with self._lock:
                self._active_close_count -= 1

    def _drain_and_disconnect(self, workers: list[Worker]) -> None:
        for worker in workers:
            worker.request_drain()
        has_drained = False
        try:
            has_drained = all(worker.wait_until_drained() for worker in workers)
        finally:
            self._connection.close(drain=has_drained)

    def __enter__(self) -> Self:
        self._run_in_background(self._start_worker())
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        """Serves on the running loop, as in the lifespan of a web application."""
        await self._start_worker()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await asyncio.to_thread(self.close)

    async def _start_worker(self) -> Worker:
        """Returns a worker that serves the present declarations."""
        with self._lock:
            # A new worker and the embedded server that is stopping would wait for each other.
            if self._active_close_count:
                raise RunlogError("the app is closing")
            self._workers = [worker for worker in self._workers if not worker.stopped.done()]
            worker = self._workers[-1] if self._workers else None
            if not (worker and worker.is_current(self._registry)):
                if worker:
                    worker.request_drain()
                parked_runs = worker.parked_runs if worker else None
                worker = Worker(self.async_client, self._registry, self._settings, parked_runs)
                self._workers.append(worker)
                _open_apps.add(self)
        if not worker.started.done():
            await asyncio.wrap_future(worker.started)
        worker.started.result()
        return worker

    def _run_in_background(self, coroutine: Coroutine[Any, Any, T]) -> T:
        try:
            self._check_not_on_worker_loop()
        except RuntimeError:
            coroutine.close()
            raise
        try:
            return background_loop.run_coroutine(coroutine)
        except KeyboardInterrupt:
            self.close()
            raise

    def _check_not_on_worker_loop(self) -> None:
        if any(worker.is_on_current_thread() for worker in self._workers):
            raise RuntimeError(
                "this call would block the event loop that runs the app's tools: use "
                "`await app.run(...)`, `await app.start(...)` or `async with app`"
            )


def _choose_name(function: object, name: str | None) -> str:
    if not callable(function):
        raise TypeError(f"expected a function, not {function!r}: pass a name as `name=`")
    name = name or getattr(function, "__name__", None)
    if not name or name == "<lambda>":
        raise ValueError(f"{function!r} has no name: pass one as `name=`")
    return name


def _close_apps() -> None:
    for app in list(_open_apps):
        app.close()


def _reset_after_fork() -> None:
    for app in _open_apps:
        # Dropping a worker would use threads that were not forked.
        _inherited_workers.extend(app._workers)
        app._lock, app._workers = threading.Lock(), []


_open_apps: set[App] = set()
_inherited_workers: list[Worker] = []
atexit.register(_close_apps)
os.register_at_fork(after_in_child=_reset_after_fork)
