"""Converts the fields of protocol messages to and from the JSON mapping of protobuf."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, TypeVar

from ._serialization import dump_json

if TYPE_CHECKING:
    from .events import Payload

T = TypeVar("T")

UNSET: Any = type("Unset", (), {"__repr__": lambda _: "UNSET"})()
"""The default of a JSON field, in which `None` means `null`."""
EMPTY_MAP: Mapping[str, Any] = MappingProxyType({})


def encode_json(value: object) -> str | None:
    return None if value is UNSET else dump_json(value)


def decode_json(text: str) -> Any:
    return json.loads(text) if text else None


def encode_time(time: datetime) -> str:
    return time.astimezone(UTC).isoformat()


def encode_bytes(data: bytes) -> str:
    return base64.b64encode(data).decode()


def decode_bytes(text: str) -> bytes:
    return base64.b64decode(text)


def decode_enum(value: str | int, prefix: str) -> Any:
    """A value that only a newer server knows arrives as a number."""
    return str(value).removeprefix(prefix).lower()


def check_sequence(items: Sequence[T]) -> Sequence[T]:
    if isinstance(items, str):
        raise TypeError(f"expected a sequence of items, not the string {items!r}")
    return items


class Message:
    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class EventMessage(Message):
    type: str
    data: Any

    @property
    def payload(self) -> Payload:
        """`data` as the class of `runlog.events` for `type`, to use in a `match` statement."""
        from .events import decode_payload

        return decode_payload(self.type, self.data)
