"""What a durable function can do and wait for."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, ParamSpec, TypedDict, TypeVar, TypeVarTuple, Unpack, cast, overload

from ._exception_codec import decode_exception, find_details
from ._instance import Instance, build_stopped_error
from ._loop_hooks import has_local_timers
from ._outcome import build_run_error
from ._registry import Registry
from ._serialization import Duration, convert_to_milliseconds, dump_json, load_json
from ._start import build_input
from ._step import Step
from ._step_arguments import describe_arguments
from ._task import current_task
from ._value_codec import decode_value, encode_value, get_adapter
from .errors import ModelError, Park, ToolError, build_tool_error
from .model import Message, Reply, ToolCall, ToolSpec

T = TypeVar("T")
P = ParamSpec("P")
Ts = TypeVarTuple("Ts")

current_context: contextvars.ContextVar[Context | None] = contextvars.ContextVar(
    "runlog_context", default=None
)


def get_context() -> Context | None:
    """The context of the durable function that is running. `None` outside one, and in a step."""
    return None if current_task.get() else current_context.get()


class StepOptions(TypedDict, total=False):
    at_least_once: bool
    """A lost attempt, or an exception with `retryable = True`, is followed by another."""
    max_attempts: int | None
    """For `at_least_once`. The default is 3."""
    requires_approval: bool
    timeout: Duration | None
    """For one attempt. The default is 10 minutes."""
    key: str | None
    """Logged as the call's id."""
    arguments: Mapping[str, Any] | None
    """Logged, and compared in a replay, instead of the positional arguments."""
    reads_arguments: bool
    """With `arguments`: the function uses `get_task().arguments`, which an approver may correct."""
    ignore_changes: bool
    """A replay matches the step by its name and `key` alone."""


def _raise_tool_error(error: dict[str, Any]) -> None:
    fallback = build_tool_error(error["type"], error["message"])
    if type(fallback) is ToolError and not error.get("details"):
        error["details"] = find_details(error["type"])
    raise decode_exception(error, fallback, may_import=True)


def _convert_step_options(name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Returns the fields of the step's request."""
    if unknown := options.keys() - StepOptions.__optional_keys__:
        raise TypeError(
            f"step() has no option {min(unknown)!r}: use functools.partial to pass keyword "
            f"arguments to the function of step {name!r}"
        )
    fields = {key: value for key, value in options.items() if value is not None}
    fields.pop("reads_arguments", None)
    if "timeout" in fields:
        fields["timeout_ms"] = convert_to_milliseconds(fields.pop("timeout"), "timeout")
    return fields


def _decode_logged_value(encoded: object, kind: str, name: str) -> Any:
    try:
        return decode_value(encoded)
    except Exception as error:
        raise Park(f"the logged result of {kind} {name!r} cannot be restored: {error}") from error


class Context:
    """A durable function's only way to cause effects and to observe time.

    Each result is logged, and a replay gives the logged result without repeating the work.
    """

    def __init__(self, instance: Instance, registry: Registry) -> None:
        self._instance, self._registry = instance, registry
        self.run_id: str = instance.start["run_id"]
        self.tenant: str = instance.start["tenant"]
        self.meta: Mapping[str, Any] = instance.start["meta"]
        """The run's `meta`, with its `user` if it has one."""

    @property
    def is_replaying(self) -> bool:
        """Whether this code has run before, for suppressing logs. Do not branch on it."""
        return self._instance.is_replaying

    def now(self) -> datetime:
        """The time of the latest result that the function has received."""
        return datetime.fromtimestamp(self._instance.time_ms / 1000, UTC)

    def _get_instance(self) -> Instance:
        if current_task.get():
            raise RuntimeError("a step cannot use its function's Context: return a value instead")
        if self._instance.is_stopped:
            raise build_stopped_error()
        return self._instance

    def _make_request(self, **request: object) -> Awaitable[dict[str, Any]]:
        return self._get_instance().make_request(request)

    @overload
    async def step(
        self,
        name: str,
        function: Callable[[*Ts], Awaitable[T]],
        /,
        *args: *Ts,
        **options: Unpack[StepOptions],
    ) -> T: ...

    @overload
    async def step(
        self, name: str, function: Callable[[*Ts], T], /, *args: *Ts, **options: Unpack[StepOptions]
    ) -> T: ...

    # mypy cannot match an implementation with overloads that take `*Ts` and `Unpack`.
    async def step(  # type: ignore[misc]
        self, name: str, function: Any, /, *args: Any, **options: Any
    ) -> Any:
        """Calls `function(*args)` in this process, at most once by default, and logs the result.

        A synchronous function runs in a thread. If the caller is cancelled, the step continues
        until it or the run ends.
        """
        if not callable(function):
            raise TypeError(
                f"step {name!r} needs a function to call, not {type(function).__name__}"
            )
        request: dict[str, Any] = {"type": "step", "name": name}
        if options:
            request |= _convert_step_options(name, options)
        if "arguments" in request:
            fixed_arguments = None if options.get("reads_arguments") else request["arguments"]
            step = Step(function, args, None, fixed_arguments)
        else:
            request["arguments"] = described = describe_arguments(function, args)
            step = Step(function, args, described, None)
        instance = self._get_instance()
        handle, future = instance.start_request(request)
        instance.steps[handle] = step
        try:
            kind, text = await future
        except asyncio.CancelledError:
            instance.cancel_request(handle)
            raise
        result = load_json(text)
        if kind == "error":
            # The original has the attributes that could not be logged.
            if step.error is not None and result.get("traceback"):
                raise step.error
            _raise_tool_error(result)
        return _decode_logged_value(result, "step", name)

    @overload
    async def call(
        self, tool: Callable[P, Awaitable[T]], /, *args: P.args, **kwargs: P.kwargs
    ) -> T: ...

    @overload
    async def call(self, tool: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T: ...

    @overload
    async def call(self, tool: str, /, **kwargs: object) -> Any: ...

    async def call(self, tool: Callable[..., Any] | str, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a tool, on whichever worker serves it, under the tool's own policy."""
        declared = None if isinstance(tool, str) else self._registry.get_tool(tool)
        if args and not declared:
            raise TypeError(f"the arguments of the tool {tool!r} must be given by keyword")
        arguments = declared.build_arguments(args, kwargs) if declared else kwargs
        name = declared.name if declared else tool
        result = await self._make_request(type="tool", name=name, arguments=arguments)
        if error := result.get("error"):
            _raise_tool_error(error)
        return declared.decode_result(result["value"]) if declared else result["value"]

    async def ask_user(
        self, question: str, *, choices: Sequence[str] = (), expiry: Duration | None = None
    ) -> str:
        """Asks a person, and returns the answer. The function must set `ask_user=True`.

        No worker is held meanwhile. After `expiry` it raises `QuestionExpiredError`.
        """
        if isinstance(choices, str):
            raise TypeError(f"`choices` must be a list, not the string {choices!r}")
        arguments: dict[str, object] = {"question": question, "choices": list(choices)}
        if expiry is not None:
            arguments["expiry_s"] = convert_to_milliseconds(expiry, "expiry") / 1000
        return cast(str, await self.call("ask_user", **arguments))

    async def call_for_model(self, call: ToolCall) -> Message:
        """Makes a call in a model's reply, and returns the message that reports its result."""
        message = Message(role="tool", tool_call_id=call.get("id"), name=call["name"])
        if call.get("raw_arguments") is not None:
            text = "InvalidArguments: the arguments are not a JSON object"
            return {**message, "content": text, "is_error": True}
        result = await self._make_request(
            type="tool", name=call["name"], arguments=call["arguments"], key=call.get("id")
        )
        if error := result.get("error"):
            return {**message, "content": f"{error['type']}: {error['message']}", "is_error": True}
        value = result["value"]
        return {**message, "content": value if isinstance(value, str) else dump_json(value)}

    async def ask(
        self,
        prompt: str | Sequence[Message],
        *,
        model: str | None = None,
        system: str | None = None,
        after: Reply | None = None,
        tools: Sequence[Callable[..., Any] | str | ToolSpec] = (),
        response_schema: type | Mapping[str, Any] | None = None,
        params: Mapping[str, Any] | None = None,
        stream: bool = False,
        key: str | None = None,
        ignore_changes: bool = False,
    ) -> Reply:
        """Calls a model through the server, which budgets, guards and retries the call.

        `prompt` continues the conversation of `after`. Only new messages are logged.
        """
        messages = [*after.messages] if after else []
        if system is not None:
            messages.append({"role": "system", "content": system})
        messages += [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if isinstance(response_schema, type):
            from ._parameters import build_type_schema

            response_schema = build_type_schema(response_schema)
        get_name = self._registry.get_name
        result = await self._make_request(
            type="model",
            model=model,
            messages=messages,
            tools=[tool if isinstance(tool, dict) else {"name": get_name(tool)} for tool in tools],
            response_schema=response_schema,
            params=params,
            stream=stream,
            key=key,
            ignore_changes=ignore_changes,
        )
        if error := result.get("error"):
            raise ModelError(error["message"], type=error["type"])
        return Reply(result["value"], [*messages, result["value"]["message"]])

    @overload
    async def child(
        self, agent: Callable[..., Awaitable[T]], input: object = None, *, key: str | None = None
    ) -> T: ...

    @overload
    async def child(
        self, agent: object, input: object = None, *, key: str | None = None
    ) -> Any: ...

    async def child(self, agent: object, input: object = None, *, key: str | None = None) -> Any:
        """Runs one of the function's `agents` as a child run, and returns its value.

        Any outcome but `success` raises the child's exception, or else `RunFailedError`.
        """
        name = self._registry.get_name(agent)
        result = await self._make_request(
            type="child", agent=name, input=build_input(input), key=key
        )
        if error := result.get("error"):
            _raise_tool_error(error)
        outcome = result["value"]
        if outcome["kind"] != "success":
            raise build_run_error(name, outcome["kind"], outcome["reason"], outcome["value"])
        function = None if isinstance(agent, str) else self._registry.functions.get(name)
        return function.decode_result(outcome["value"]) if function else outcome["value"]

    async def sleep(self, delay: Duration) -> None:
        """Waits on a timer in the server, which holds no worker and outlasts restarts."""
        await self._make_request(type="sleep", delay_ms=convert_to_milliseconds(delay, "delay"))

    @overload
    async def signal(self, event_type: str) -> dict[str, Any]: ...

    @overload
    async def signal(self, event_type: str, data_type: type[T]) -> T: ...

    async def signal(self, event_type: str, data_type: Any = None) -> Any:
        """Returns the data of the oldest unconsumed signal of this type, whenever it was sent."""
        data = (await self._make_request(type="signal", event_type=event_type))["value"]
        return data if data_type is None else get_adapter(data_type).validate_json(dump_json(data))

    def emit(self, event_type: str, data: object = None) -> None:
        """Logs an event of your own type. `data` must serialize to a JSON object."""
        request = {"type": "emit", "event_type": event_type, "data": {} if data is None else data}
        self._get_instance().send_request(request)

    def record(self, name: str, make_value: Callable[[], T]) -> T:
        """Logs a value such as a random number, and returns the logged one in a replay.

        `make_value` is called in a replay too, so it must have no effect.
        """
        instance = self._get_instance()
        logged = instance.native.record(instance.id, name, dump_json(encode_value(make_value())))
        instance.monitor.schedule_check_threadsafe(instance)
        return cast(T, _decode_logged_value(json.loads(logged), "record", name))

    def changed(self, label: str) -> bool:
        """False in a run that passed this point under older code, and true in any other."""
        instance = self._get_instance()
        is_changed = instance.native.changed(instance.id, label)
        instance.monitor.schedule_check_threadsafe(instance)
        return is_changed

    @contextlib.contextmanager
    def use_local_timers(self) -> Iterator[None]:
        """Gives asyncio's timers the loop's clock again, for a library that polls or debounces."""
        token = has_local_timers.set(True)
        try:
            yield
        finally:
            has_local_timers.reset(token)
