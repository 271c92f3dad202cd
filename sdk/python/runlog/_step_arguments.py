"""The arguments of a step, as the log shows them and as an approver may correct them."""

from __future__ import annotations

import inspect
import json
import types
from collections.abc import Callable, Mapping, Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from inspect import Parameter
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic_core import to_jsonable_python

from ._serialization import dump_json
from ._value_codec import get_adapter, list_visible_fields

_PLAIN_TYPES = frozenset({str, int, bool, type(None)})
_SCALAR_TYPES = (str, int, float, Enum, Decimal, UUID, PurePath, date, time, timedelta)
_MAX_DEPTH = 16


def _describe_value(value: Any, depth: int = 0) -> Any:
    """Data as JSON, and any other object, such as a connection, as its type's name."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, _SCALAR_TYPES):
        return to_jsonable_python(value, inf_nan_mode="strings", serialize_unknown=True)
    if depth < _MAX_DEPTH:
        if isinstance(value, list | tuple):
            return [_describe_value(item, depth + 1) for item in value]
        if isinstance(value, set | frozenset):
            return sorted((_describe_value(item, depth + 1) for item in value), key=dump_json)
        if isinstance(value, dict):
            return {
                str(_describe_value(k)): _describe_value(v, depth + 1) for k, v in value.items()
            }
        if (names := list_visible_fields(type(value))) is not None:
            return {name: _describe_value(getattr(value, name), depth + 1) for name in names}
    return f"<{type(value).__name__}>"


def _get_parameter_names(function: Any) -> Sequence[str]:
    """The names of the positional parameters."""
    bound_count = int(type(function) is types.MethodType)
    body = function.__func__ if bound_count else function
    # `inspect.signature` takes longer than the rest of a step. Only attributes such as
    # `__wrapped__` make its result differ from the code object's.
    if type(body) is types.FunctionType and not body.__dict__:
        return body.__code__.co_varnames[bound_count : body.__code__.co_argcount]
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:
        return ()
    positional_kinds = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return [parameter.name for parameter in parameters if parameter.kind in positional_kinds]


def describe_arguments(function: Callable[..., object], args: Sequence[object]) -> dict[str, Any]:
    if not args:
        return {}
    names = _get_parameter_names(function)
    if len(names) < len(args):
        names = [*names, *map(str, range(len(names), len(args)))]
    if not _PLAIN_TYPES.issuperset(map(type, args)):
        args = [_describe_value(value) for value in args]
    return dict(zip(names, args))  # noqa: B905 (a parameter may have a default)


def is_corrected(requested: Mapping[str, Any], approved: Mapping[str, Any]) -> bool:
    logged: dict[str, Any] = json.loads(dump_json(requested))
    return logged != approved


def apply_corrections(
    args: Sequence[object], requested: Mapping[str, Any], approved: Mapping[str, Any]
) -> list[object]:
    """`args`, of which `requested` is the description, with the values that an approver changed."""
    if unknown := approved.keys() - requested.keys():
        raise ValueError(f"the step has no argument {min(unknown)!r}")
    corrected = list(args)
    for index, (name, description) in enumerate(requested.items()):
        value = approved.get(name, description)
        if value == description:
            continue
        is_plain = args[index] == description
        corrected[index] = (
            value if is_plain else get_adapter(type(args[index])).validate_python(value)
        )
    return corrected
