"""Runs the commands of one native worker on one event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any

from . import _native
from ._async_client import AsyncClient
from ._bridge import run_async
from ._exception_codec import encode_exception
from ._handlers import call_provider, call_tool, logger, run_instance
from ._idle_monitor import IdleMonitor
from ._instance import Instance
from ._loop_hooks import install_hooks
from ._parked import ParkedRuns
from ._registry import Registry, Tool
from ._serialization import dump_json, load_json
from ._task import ModelCall, TaskContext, current_task
from ._threads import call_function
from .errors import NotFoundError, RunParkedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    name: str
    capacity: int
    cached_runs: int
    transcript_cache_bytes: int | None
    lease_ttl_ms: int
    grace_ms: int
    force_replay: bool = False


class _DrainingTask(asyncio.Task[None]):
    """When `asyncio.run` ends, it cancels every task and waits for them. These drain instead."""

    __slots__ = ("worker",)
    worker: Worker

    def cancel(self, msg: Any = None) -> bool:
        if self.get_loop().is_running():
            return super().cancel(msg)
        self.worker.handle_loop_shutdown()
        return False


class Worker:
    """Serves from its construction, on the running loop, until `request_drain`."""

    def __init__(
        self,
        client: AsyncClient,
        registry: Registry,
        settings: WorkerSettings,
        parked_runs: ParkedRuns | None,
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self._registry_version = registry.version
        self._thread_id = threading.get_ident()
        self.parked_runs = parked_runs or ParkedRuns()
        self.started, self.stopped = Future[None](), Future[None]()
        # A waiter that is cancelled must not cancel these.
        self.started.set_running_or_notify_cancel()
        self.stopped.set_running_or_notify_cancel()
        self._is_draining = False
        self._client, self._registry, self._settings = client, registry, settings
        self._functions = dict(registry.functions)
        self._handlers: list[Tool | Callable[..., Any]] = []
        self._native = _native.Worker()
        self._monitor = IdleMonitor(self._native)
        self._instances: dict[int, Instance] = {}
        self._calls: dict[tuple[str, int], tuple[asyncio.Task[None], TaskContext]] = {}
        self._park_reports: set[asyncio.Task[None]] = set()
        self._drain_requested = asyncio.Event()
        self._is_loop_closing = False
        self._has_drained = False
        self._grace_ms = settings.grace_ms
        # A worker outlives the call that started it, and must not carry that call's variables.
        self._context = contextvars.Context()
        install_hooks(self.loop)
        self._serve_task = self._spawn_task(self._serve_commands())

    def is_current(self, registry: Registry) -> bool:
        is_serving = self.loop.is_running() and not self._is_draining
        return is_serving and self._registry_version == registry.version

    def is_on_current_thread(self) -> bool:
        return self.loop.is_running() and self._thread_id == threading.get_ident()

    def request_drain(self, grace_ms: int | None = None) -> None:
        """From any thread. It takes effect even if the loop has stopped."""
        if grace_ms is not None or self.loop.is_closed():
            self._grace_ms = grace_ms or 0
        self._is_draining = True
        self._native.drain(self._grace_ms).spawn(_native.Channel(), 0)
        with contextlib.suppress(RuntimeError):
            self.loop.call_soon_threadsafe(self._drain_requested.set)

    def wait_until_drained(self) -> bool:
        """From any thread but the loop's. Returns false if the loop has closed too early."""
        if self.loop.is_running():
            self.stopped.exception()
        elif not self.loop.is_closed() and not self.stopped.done():
            self.loop.run_until_complete(self._serve_task)
        return self._has_drained

    def handle_loop_shutdown(self) -> None:
        """The functions' own tasks are being cancelled, which their runs must not record."""
        if not self._is_loop_closing:
            self._is_loop_closing = True
            for instance in self._instances.values():
                instance.is_stopped = True
                self._native.abandon(instance.id)
            self.request_drain()

    def _spawn_task(
        self, coroutine: Coroutine[Any, Any, None], context: contextvars.Context | None = None
    ) -> asyncio.Task[None]:
        task = _DrainingTask(coroutine, loop=self.loop, context=context or self._context.copy())
        task.worker = self
        return task

    def _build_declarations(self) -> str:
        settings, registry = self._settings, self._registry
        tools, providers = [], []
        for tool in registry.tools.values():
            declaration = tool.build_declaration(settings.lease_ttl_ms)
            tools.append({"handler": len(self._handlers), "declaration": declaration})
            self._handlers.append(tool)
        for name, provider in registry.providers.items():
            providers.append({"handler": len(self._handlers), "name": name})
            self._handlers.append(provider)
        for function in self._functions.values():
            # A bad type hint fails the start, and not a run.
            _ = function.parameters
        agents, functions = registry.build_definitions(), list(self._functions)
        declared = {
            "tools": tools,
            "providers": providers,
            "functions": functions,
            "agents": agents,
        }
        return dump_json({**vars(settings), **declared})

    async def _start_worker(self) -> None:
        # The embedded server starts while pydantic builds the schemas.
        connecting = asyncio.ensure_future(call_function(self._client._get_native_client))
        await asyncio.sleep(0)
        try:
            declarations = self._build_declarations()
        finally:
            client = await connecting
        await run_async(self._native.start(client, declarations))

    async def _serve_commands(self) -> None:
        self.loop.add_reader(self._native.fileno(), self._run_commands)
        try:
            if await self._run_unless_drained(self._start_worker()):
                self.started.set_result(None)
                await self._run_unless_drained(run_async(self._native.wait_until_stopped()))
            if self._calls:
                logger.warning(
                    "waiting for %d calls in flight; ctrl-c stops them", len(self._calls)
                )
            await run_async(self._native.drain(self._grace_ms))
            self._has_drained = True
            self.stopped.set_result(None)
        except Exception as error:  # noqa: BLE001 (the callers of `App` raise it)
            self.stopped.set_exception(error)
        finally:
            self._is_draining = True
            self.loop.remove_reader(self._native.fileno())
            for instance in self._instances.values():
                instance.stop()
            for call_key in list(self._calls):
                self._cancel_call(call_key)
            if not self.stopped.done():
                self.stopped.set_result(None)
            if not self.started.done():
                closed = RuntimeError("the app was closed while it started")
                self.started.set_exception(self.stopped.exception() or closed)

    async def _run_unless_drained(self, work: Coroutine[Any, Any, object]) -> bool:
        tasks = [asyncio.create_task(work), asyncio.create_task(self._drain_requested.wait())]
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        is_finished = tasks[0].done() and not tasks[0].cancelled()
        for task in tasks:
            task.cancel()
        if is_finished:
            tasks[0].result()
        return is_finished

    def _run_commands(self) -> None:
        has_steps = False
        for name, arguments in self._native.take_commands():
            if name == "resolve":
                instance_id, handle, resolution, number, time_ms, is_replaying = arguments
                instance = self._instances[instance_id]
                instance.command_number, instance.time_ms = number, time_ms
                instance.is_replaying = is_replaying
                instance.resolve_request(handle, resolution)
            elif name == "run_step":
                self._start_step(*arguments)
                has_steps = True
            else:
                self._run_json_command(load_json(*arguments))
        if has_steps:
            self._monitor.schedule_flush()

    def _run_json_command(self, command: dict[str, Any]) -> None:
        match command["type"]:
            case "start":
                self._start_instance(command)
            case "stop":
                if instance := self._instances.pop(command["instance"], None):
                    instance.stop()
            case "run_task":
                self._start_task(command)
            case "cancel_step":
                self._cancel_call(("step", command["task"]))
            case "cancel_task":
                self._cancel_call(("task", command["task"]))
            case "log":
                self._log_event(command)

    def _start_instance(self, command: dict[str, Any]) -> None:
        instance = self._instances[command["instance"]] = Instance(
            self._native, self._monitor, command
        )
        if self._is_loop_closing:
            instance.is_stopped = True
            self._native.abandon(instance.id)
            return
        self.parked_runs.clear_errors(command["run_id"])
        work = run_instance(instance, self._functions[command["agent"]], self._registry)
        # The loop holds only a weak reference, and the function may await a future of its own.
        instance.root_task = self.loop.create_task(work, context=self._context.copy())
        self._monitor.mark_runnable(instance)

    def _start_step(
        self,
        instance_id: int,
        handle: int,
        task_id: int,
        has_changed_arguments: bool,
        fields: tuple[Any, ...],
    ) -> None:
        """`fields` are those of `TaskContext`, from `user` on."""
        instance = self._instances[instance_id]
        step, run = instance.steps[handle], instance.start
        task = TaskContext(self._client, run["run_id"], run["tenant"], run["meta"], *fields)
        work = functools.partial(step.run, task, has_changed_arguments)
        self._start_call(("step", task_id), task, work, step.context.copy())

    def _start_task(self, command: dict[str, Any]) -> None:
        handler, input = self._handlers[command["handler"]], command["input"]
        task = TaskContext(
            self._client,
            run_id=command["run_id"],
            tenant=command["tenant"],
            meta=command["meta"],
            user=command["user"],
            attempt=command["attempt"],
            idempotency_key=command["idempotency_key"],
            traceparent=command.get("traceparent", ""),
            tracestate=command.get("tracestate", ""),
        )
        if isinstance(handler, Tool):
            task.arguments = input
            work = functools.partial(call_tool, handler, input)
        else:
            push_delta = functools.partial(self._native.push_delta, command["task"])
            work = functools.partial(
                call_provider, handler, ModelCall(**input, _push_delta=push_delta)
            )
        self._start_call(("task", command["task"]), task, work, self._context.copy())

    def _start_call(
        self,
        call_key: tuple[str, int],
        task: TaskContext,
        work: Callable[[], Awaitable[object]],
        context: contextvars.Context,
    ) -> None:
        context.run(current_task.set, task)
        self._calls[call_key] = (self._spawn_task(self._run_call(call_key, work), context), task)

    async def _run_call(
        self, call_key: tuple[str, int], work: Callable[[], Awaitable[object]]
    ) -> None:
        kind, task_id = call_key
        finish = self._native.finish_step if kind == "step" else self._native.finish_task
        try:
            finish(task_id, f'{{"value":{dump_json(await work())}}}')
            if kind == "step":
                self._monitor.schedule_flush()
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # noqa: BLE001 (any exception is the result of its call)
            # The SDK ignores the result of a call that it has cancelled.
            finish(task_id, dump_json({"error": encode_exception(error)}))
            self._native.flush()
        finally:
            self._calls.pop(call_key, None)

    def _cancel_call(self, call_key: tuple[str, int]) -> None:
        if call := self._calls.pop(call_key, None):
            call[0].cancel()
            call[1].cancelled.set()

    def _log_event(self, command: dict[str, Any]) -> None:
        fields = command["fields"]
        message = fields.pop("message", "")
        if not command["is_copy"]:
            level = logging.ERROR if command["level"] == "ERROR" else logging.WARNING
            logger.log(level, "%s: %s", message, ", ".join(f"{k}={v}" for k, v in fields.items()))
        # In a cluster, a deploy may still resume the run, so its callers keep waiting.
        if message == "a run is parked" and self._client._connection.is_embedded:
            error = RunParkedError(fields["run_id"], fields["failure"])
            task = self._spawn_task(self._report_park(error))
            self._park_reports.add(task)
            task.add_done_callback(self._park_reports.discard)

    async def _report_park(self, error: RunParkedError) -> None:
        run_id = error.run_id
        # The event may be from the worker of another app, with another store.
        with contextlib.suppress(NotFoundError):
            while run_id:
                state = await self._client.attach(run_id).get_state()
                self.parked_runs.add_error(run_id, error)
                run_id = state.parent_run_id
