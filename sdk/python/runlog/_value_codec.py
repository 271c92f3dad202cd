"""The logged form of a step's result, from which a replay restores a value of the same type.

Plain JSON is logged as it is. Any other value is `{"$python": "module:Class", "value": ...}`.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import functools
import importlib
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import TypeAdapter

TYPE_KEY = "$python"
_COLLECTION_TYPES = (tuple, set, frozenset)
# Of several classes with one name, the latest that this process has encoded.
_encoded_classes = weakref.WeakValueDictionary[str, type]()


def get_class_path(cls: type) -> str:
    path = f"{cls.__module__}:{cls.__qualname__}"
    _encoded_classes[path] = cls
    return path


def find_class(path: str, *, may_import: bool) -> type | None:
    if cls := _encoded_classes.get(path):
        return cls
    module_name, _, qualified_name = path.partition(":")
    if may_import:
        with contextlib.suppress(ImportError, ValueError, TypeError):
            importlib.import_module(module_name)
    with contextlib.suppress(KeyError, AttributeError):
        found = functools.reduce(getattr, qualified_name.split("."), sys.modules[module_name])
        if isinstance(found, type):
            return found
    # A local class or a parametrized generic model is not an attribute of its module.
    for cls in iterate_subclasses(object):
        if (cls.__qualname__, cls.__module__) == (qualified_name, module_name):
            return cls
    return None


def iterate_subclasses(base: type) -> Iterator[type]:
    """Yields `base` and its descendants, breadth first."""
    classes = [base]
    for cls in classes:
        yield cls
        classes += type.__subclasses__(cls)


def list_visible_fields(cls: type) -> list[str] | None:
    """The fields of a pydantic model or a dataclass, or `None` for any other class.

    It omits those with `repr=False`, which their class keeps out of logs.
    """
    fields = getattr(cls, "__pydantic_fields__", None)
    if fields is None and dataclasses.is_dataclass(cls):
        fields = {field.name: field for field in dataclasses.fields(cls)}
    return None if fields is None else [name for name, field in fields.items() if field.repr]


def _build_adapter(annotation: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)


get_adapter: Callable[[Any], TypeAdapter[Any]] = functools.lru_cache(maxsize=1024)(_build_adapter)


def encode_value(value: Any) -> Any:
    """Raises `TypeError` for a value that could not be restored."""
    cls = type(value)
    if value is None or cls in (str, int, bool) or (cls is float and math.isfinite(value)):
        return value
    if cls is list:
        return [encode_value(item) for item in value]
    if cls is dict and TYPE_KEY not in value and all(type(key) is str for key in value):
        return {key: encode_value(item) for key, item in value.items()}
    return {TYPE_KEY: get_class_path(cls), "value": _encode_content(value)}


def _encode_content(value: Any) -> Any:
    cls = type(value)
    if cls is float:
        return repr(value)
    if cls is bytes:
        return base64.b64encode(value).decode()
    if cls is dict:
        return [[encode_value(key), encode_value(item)] for key, item in value.items()]
    if cls in _COLLECTION_TYPES:
        return [encode_value(item) for item in value]
    try:
        adapter = get_adapter(cls)
        content = adapter.dump_json(value, round_trip=True, by_alias=False)
        adapter.validate_json(content, by_alias=False, by_name=True)
    except Exception as error:
        raise TypeError(
            f"a value of type {cls.__qualname__} cannot be restored from the log: use JSON types, "
            "dataclasses or pydantic models"
        ) from error
    return get_adapter(Any).validate_json(content)


def decode_value(encoded: Any, *, may_import: bool = True) -> Any:
    """Raises `LookupError` or `ValueError` if a class is gone or no longer fits its data."""
    if type(encoded) not in (list, dict):
        return encoded
    decode = functools.partial(decode_value, may_import=may_import)
    if isinstance(encoded, list):
        return [decode(item) for item in encoded]
    if TYPE_KEY not in encoded:
        return {key: decode(item) for key, item in encoded.items()}
    cls, content = find_class(encoded[TYPE_KEY], may_import=may_import), encoded["value"]
    if cls is None:
        raise LookupError(f"the class {encoded[TYPE_KEY]} does not exist")
    if cls is float:
        return float(content)
    if cls is bytes:
        return base64.b64decode(content)
    if cls is dict or cls in _COLLECTION_TYPES:
        return cls(decode(content))
    content_json = get_adapter(Any).dump_json(content)
    return get_adapter(cls).validate_json(content_json, by_alias=False, by_name=True)
