"""The logged form of an exception, from which another process restores its type and traceback."""

from __future__ import annotations

import contextlib
import traceback
from typing import Any

from pydantic_core import InitErrorDetails, PydanticCustomError, ValidationError

from ._serialization import dump_json
from ._value_codec import decode_value, encode_value, find_class, get_class_path, iterate_subclasses
from .errors import CallError

# The server's limit. Attributes, and then arguments, are left out to stay within it.
_MAX_DETAILS_BYTES = 8 << 10


class RemoteTraceback(Exception):
    """The `__cause__` of a restored exception: the traceback from where it was first raised."""


def _escape_surrogates(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _format_message(error: BaseException) -> str:
    try:
        return _escape_surrogates(str(error))
    except Exception:  # noqa: BLE001 (a broken __str__ must not hide the failure)
        return f"<unprintable {type(error).__name__}>"


def _set_field(details: dict[str, Any], fields: dict[str, Any], name: str, value: object) -> None:
    """Sets `fields[name]`, which is a part of `details`, unless `value` cannot be logged."""
    with contextlib.suppress(TypeError, ValueError, RecursionError):
        fields[name] = encode_value(value)
        if len(dump_json(details).encode()) <= _MAX_DETAILS_BYTES:
            return
    fields.pop(name, None)


def _encode_details(error: BaseException) -> dict[str, Any]:
    details: dict[str, Any] = {"class": get_class_path(type(error)), "attributes": {}}
    arguments: Any = error.args
    if isinstance(error, BaseExceptionGroup):
        arguments = [error.message]
        members: list[object] = []
        for member in error.exceptions:
            members.append({"message": _format_message(member), "details": _encode_details(member)})
            if len(dump_json(members).encode()) > _MAX_DETAILS_BYTES // 2:
                members.pop()
        details["exceptions"] = members
    elif isinstance(error, ValidationError):
        errors = error.errors(include_url=False, include_context=False, include_input=False)
        arguments = [error.title, errors]
    elif isinstance(error, OSError) and error.filename is not None:
        arguments = [error.errno, error.strerror, error.filename, None, error.filename2]
    _set_field(details, details, "args", list(arguments))
    for name, value in vars(error).items():
        _set_field(details, details["attributes"], name, value)
    return details


def encode_exception(error: BaseException) -> dict[str, Any]:
    return {
        "type": error.type if isinstance(error, CallError) else type(error).__name__,
        "message": _format_message(error),
        "traceback": _escape_surrogates("".join(traceback.format_exception(error))),
        "details": _encode_details(error),
        "retryable": getattr(error, "retryable", False) is True,
        "no_effect": getattr(error, "no_effect", False) is True,
    }


def _restore_exception(message: str, details: Any, may_import: bool) -> Exception:
    cls = find_class(details["class"], may_import=may_import)
    if not (cls and issubclass(cls, Exception)):
        raise LookupError(f"{details['class']} is not an exception class")
    arguments = decode_value(details.get("args", [message]), may_import=may_import)
    if issubclass(cls, ValidationError):
        title, errors = arguments
        line_errors = [
            InitErrorDetails(
                type=PydanticCustomError(error["type"], error["msg"]), loc=error["loc"], input=None
            )
            for error in errors
        ]
        return cls.from_exception_data(title, line_errors)
    if "exceptions" in details:
        members = details["exceptions"]
        arguments.append(
            [_restore_exception(m["message"], m["details"], may_import) for m in members]
        )
    attributes = decode_value(details["attributes"], may_import=may_import)

    def construct_instance(cls: type[Exception]) -> Exception:
        # The parameters of a subclass's own `__init__` need not match `args`.
        builtin_base = next(base for base in cls.__mro__ if base.__module__ == "builtins")
        error = cls.__new__(cls, *arguments)
        builtin_base.__init__(error, *arguments)  # type: ignore[misc]
        vars(error).update(attributes)
        return error

    error = construct_instance(cls)
    if _format_message(error).startswith(message):
        return error
    # Its `__str__` needs an attribute that could not be logged.
    namespace = {"__str__": lambda _: message, "__module__": cls.__module__}
    return construct_instance(type(cls.__name__, (cls,), namespace))


def find_details(error_type: str) -> dict[str, Any] | None:
    """For an error whose details a guard has dropped: those of the one class with its name."""
    classes = list(iterate_subclasses(Exception))
    paths = {get_class_path(cls) for cls in classes[::-1] if cls.__name__ == error_type}
    builtin_path = f"builtins:{error_type}"
    paths = {builtin_path} if builtin_path in paths else paths
    return {"class": paths.pop(), "attributes": {}} if len(paths) == 1 else None


def decode_exception(encoded: Any, fallback: Exception, *, may_import: bool = False) -> Exception:
    """Returns `fallback` for an error that is not a Python exception, or whose class is missing."""
    error = fallback
    if isinstance(encoded, dict):
        with contextlib.suppress(Exception):
            error = _restore_exception(encoded["message"], encoded["details"], may_import)
            if isinstance(error, CallError):
                error.type = encoded["type"]
        if text := encoded.get("traceback"):
            error.__cause__ = RemoteTraceback(f"\n{text}")
    return error
