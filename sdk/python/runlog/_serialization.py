"""Plain JSON, and durations."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import pydantic_core

from ._native import dump_plain_json

Duration = float | timedelta
"""Seconds, or a `timedelta`."""


def _convert_mapping(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a value of type {type(value).__qualname__} cannot be serialized as JSON")


def dump_json(value: object) -> str:
    """Serializes whatever pydantic can. JSON has no NaN or infinity, so those become strings."""
    if text := dump_plain_json(value):
        return text
    try:
        encoded = pydantic_core.to_json(value, inf_nan_mode="strings", fallback=_convert_mapping)
    except pydantic_core.PydanticSerializationError as error:
        raise TypeError(str(error)) from None
    return encoded.decode()


def load_json(text: str) -> Any:
    try:
        return pydantic_core.from_json(text)
    except ValueError:
        # It rejects valid JSON that has an unpaired surrogate.
        return json.loads(text)


def convert_to_milliseconds(duration: Duration, parameter: str) -> int:
    """Rounds up, since the protocol takes 0 for "not set"."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if not 0 <= seconds < 2**53 / 1000:
        raise ValueError(f"`{parameter}` must be finite and not negative, but is {duration!r}")
    return math.ceil(round(seconds * 1000, 6))
