"""What an app has declared."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypedDict

from ._serialization import Duration, convert_to_milliseconds, dump_json
from ._value_codec import get_adapter

if TYPE_CHECKING:
    from ._parameters import Parameters


class ToolOptions(TypedDict, total=False):
    name: str
    """The default is the function's."""
    description: str
    """The default is the function's docstring."""
    requires_approval: bool | str
    """Calls wait for a person: all of them, or those for which this expression is true."""
    at_least_once: bool
    """A lost attempt is made again, with the same idempotency key."""
    max_attempts: int
    """For `at_least_once`. The default is 3."""
    sequential: bool
    """A run's calls to sequential tools are made one at a time, in order."""
    timeout: Duration
    """For one attempt. The default is 10 minutes."""
    capacity: int
    """The most calls that this process makes at once."""


@dataclass
class _Declared:
    name: str
    function: Callable[..., Any]
    skipped_count = 0

    @cached_property
    def parameters(self) -> Parameters:
        """Built at first use, when the names in the type hints have been defined."""
        from ._parameters import Parameters

        return Parameters(self.function, skipped_count=self.skipped_count)

    def decode_result(self, value: object) -> Any:
        annotation = self.parameters.signature.return_annotation
        if annotation is inspect.Signature.empty:
            return value
        return get_adapter(annotation).validate_json(dump_json(value))


@dataclass
class Function(_Declared):
    skipped_count = 1


@dataclass
class Tool(_Declared):
    options: ToolOptions

    def build_arguments(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        bound = self.parameters.signature.bind(*args, **kwargs)
        return dict(zip(bound.signature.parameters, args, strict=False), **kwargs)

    def build_declaration(self, lease_ttl_ms: int) -> dict[str, Any]:
        """A `ToolDeclaration` in protobuf's JSON mapping."""
        options = self.options
        approval = options.get("requires_approval", False)
        declaration = {
            "name": self.name,
            "description": options.get("description", self.parameters.description),
            "parameters": dump_json(self.parameters.build_schema()),
            "delivery": "DELIVERY_AT_LEAST_ONCE" if options.get("at_least_once") else None,
            "timeout_ms": convert_to_milliseconds(options.get("timeout", 0), "timeout"),
            "lease_ttl_ms": lease_ttl_ms,
            "max_attempts": options.get("max_attempts"),
            "capacity": options.get("capacity"),
            "sequential": options.get("sequential"),
        }
        field_name = "approval_condition" if isinstance(approval, str) else "requires_approval"
        return {**declaration, field_name: approval}


def _get_origin(function: object) -> tuple[object, object]:
    return getattr(function, "__module__", None), getattr(function, "__qualname__", None)


@dataclass
class Registry:
    tools: dict[str, Tool] = field(default_factory=dict)
    functions: dict[str, Function] = field(default_factory=dict)
    providers: dict[str, Callable[..., Any]] = field(default_factory=dict)
    definitions: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Of agents and functions, in the order of their declaration."""
    aliases: list[tuple[object, str]] = field(default_factory=list)
    """The objects that stand for names. An agent of a framework may be unhashable."""
    version: int = 0

    def add_tool(self, tool: Tool) -> None:
        self._check_name_is_free("tool", self.tools.get(tool.name), tool)
        self.tools[tool.name] = tool
        self.add_alias(tool.function, tool.name)

    def add_function(self, function: Function, definition: dict[str, Any]) -> None:
        self._check_name_is_free("function", self.functions.get(function.name), function)
        self.add_definition(definition)
        self.functions[function.name] = function
        self.add_alias(function.function, function.name)

    def add_definition(self, definition: dict[str, Any]) -> None:
        self.functions.pop(definition["name"], None)
        self.definitions[definition["name"]] = definition
        self.version += 1

    def add_provider(self, name: str, function: Callable[..., Any]) -> None:
        self.providers[name] = function
        self.version += 1

    def add_alias(self, value: object, name: str) -> None:
        self.aliases.append((value, name))
        self.version += 1

    @staticmethod
    def _check_name_is_free(kind: str, existing: _Declared | None, new: _Declared) -> None:
        """A function may replace itself, as when a notebook's cell is run again."""
        if existing and _get_origin(existing.function) != _get_origin(new.function):
            raise ValueError(f"the {kind} name {new.name!r} is taken by {existing.function!r}")

    def find_name(self, value: object) -> str | None:
        if isinstance(value, str):
            return value
        for known, name in reversed(self.aliases):
            # Each access to a bound method makes a new object.
            if known is value or (inspect.ismethod(value) and value == known):
                return name
        return None

    def get_name(self, value: object) -> str:
        if (name := self.find_name(value)) is None:
            raise ValueError(f"{value!r} has not been added to this app")
        return name

    def get_tool(self, function: object) -> Tool:
        if tool := self.tools.get(self.get_name(function)):
            return tool
        raise ValueError(f"{function!r} is not a tool")

    def build_definitions(self) -> list[dict[str, Any]]:
        """A function may call every tool of the app, unless it lists its own."""
        return [
            {"tools": list(self.tools), **definition} if name in self.functions else definition
            for name, definition in self.definitions.items()
        ]
