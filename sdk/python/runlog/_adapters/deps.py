"""Logs the fields of a run's dependencies that a tool changes, since a replay skips the tool."""

from __future__ import annotations

import contextlib
from typing import Any

from .._value_codec import encode_value, list_visible_fields


def _get_fields(deps: object) -> dict[str, Any]:
    """Omits private fields, and fields with `repr=False`."""
    if (names := list_visible_fields(type(deps))) is not None:
        fields = {name: getattr(deps, name, None) for name in names}
    else:
        fields = deps if isinstance(deps, dict) else getattr(deps, "__dict__", {})
    return {
        name: value
        for name, value in list(fields.items())
        if isinstance(name, str) and not name.startswith("_")
    }


def take_snapshot(deps: object) -> dict[str, Any]:
    """Returns the encoded value of each field that can be logged."""
    snapshot = {}
    for name, value in _get_fields(deps).items():
        with contextlib.suppress(TypeError, RecursionError):
            snapshot[name] = encode_value(value)
    return snapshot


def find_changes(deps: object, before: dict[str, Any]) -> dict[str, Any]:
    """Returns an empty dict if `deps` equals the snapshot `before`."""
    fields = _get_fields(deps)
    assigned = {
        name: fields[name]
        for name, encoded in take_snapshot(deps).items()
        if name not in before or before[name] != encoded
    }
    deleted = [name for name in before if name not in fields]
    return {"assigned": assigned, "deleted": deleted} if assigned or deleted else {}


def apply_changes(deps: object, changes: dict[str, Any]) -> None:
    for name in changes["deleted"]:
        (deps if isinstance(deps, dict) else vars(deps)).pop(name, None)
    for name, value in changes["assigned"].items():
        if isinstance(deps, dict):
            deps[name] = value
        else:
            # A tool can mutate a list in a frozen dataclass, whose `__setattr__` raises.
            object.__setattr__(deps, name, value)
