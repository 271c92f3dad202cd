"""Values and exceptions survive the log, and schemas come from type hints."""

import dataclasses
import enum
import functools
import json
import math
import socket
import subprocess
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Annotated, Generic, Literal, NamedTuple, TypeVar

import pydantic
import pydantic_core
import pytest

from runlog import _value_codec
from runlog._exception_codec import decode_exception, encode_exception
from runlog._parameters import Parameters
from runlog._serialization import convert_to_milliseconds, dump_json
from runlog._step_arguments import apply_corrections, describe_arguments, is_corrected

T = TypeVar("T")


class Color(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int


@dataclasses.dataclass
class Account:
    email: str
    created_at: datetime
    password: str = dataclasses.field(default="", repr=False)


class Page(pydantic.BaseModel, Generic[T]):
    items: list[T] = pydantic.Field(alias="Items")


class QuotaError(Exception):
    def __init__(self, *, limit, connection):
        super().__init__()
        self.limit, self.connection = limit, connection

    def __str__(self):
        return f"over {self.limit} on {type(self.connection).__name__}"


def pass_through_log(encoded):
    logged = json.loads(dump_json(encoded))
    # Another process would not have these.
    _value_codec._encoded_classes.clear()
    return logged


@pytest.mark.parametrize(
    "value",
    [
        None,
        {"a": [1, 2.0, "é", True, 10**30]},
        {"$python": "os:system", "value": "x"},
        {1: "a", (2, 3): {4}},
        (b"\xff", frozenset({1}), -math.inf),
        [Color.RED, Point(1), Decimal("1.10"), timedelta(seconds=1.5)],
        Account("a@example.com", datetime(2027, 1, 2, tzinfo=UTC)),
        Page[Point](Items=[Point(2)]),
    ],
    ids=repr,
)
def test_a_step_result_keeps_its_type(value):
    restored = _value_codec.decode_value(pass_through_log(_value_codec.encode_value(value)))
    assert (type(restored), restored) == (type(value), value)
    if isinstance(value, list | tuple):
        assert list(map(type, restored)) == list(map(type, value))


def test_plain_json_is_logged_unchanged():
    assert _value_codec.encode_value({"a": [1, None]}) == {"a": [1, None]}


@pytest.mark.parametrize(
    "value", [object(), iter([1]), [print]], ids=["object", "iterator", "list"]
)
def test_a_value_that_cannot_be_restored_is_refused(value):
    with pytest.raises(TypeError, match="cannot be restored from the log"):
        _value_codec.encode_value(value)


def restore_exception(error):
    try:
        raise error
    except Exception as raised:  # noqa: BLE001
        encoded = pass_through_log(encode_exception(raised))
    return decode_exception(encoded, RuntimeError("fallback"))


@pytest.mark.parametrize(
    "error",
    [
        KeyError("a"),
        ValueError(1, Color.RED),
        FileNotFoundError(2, "No such file", "a.txt"),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte"),
        json.JSONDecodeError("Expecting value", "x", 0),
        subprocess.CalledProcessError(3, ["make"]),
        ExceptionGroup("several", [KeyError("a"), ExceptionGroup("nested", [OSError("b")])]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type_and_traceback(error):
    restored = restore_exception(error)
    assert (type(restored), str(restored), vars(restored)) == (type(error), str(error), vars(error))
    assert "in restore_exception" in str(restored.__cause__)


def test_an_exception_keeps_its_message_without_an_attribute_that_cannot_be_logged():
    with socket.socket() as connection:
        restored = restore_exception(QuotaError(limit=3, connection=connection))
    assert isinstance(restored, QuotaError)
    assert (restored.limit, str(restored)) == (3, "over 3 on socket")


def test_a_validation_error_keeps_its_locations():
    with pytest.raises(pydantic.ValidationError) as raised:
        Page[int](Items=["x"])
    restored = restore_exception(raised.value)
    assert [(e["type"], e["loc"]) for e in restored.errors()] == [("int_parsing", ("Items", 0))]


def test_a_logged_class_that_is_no_exception_is_not_constructed():
    fallback = RuntimeError()
    encoded = {"message": "", "details": {"class": "subprocess:Popen", "args": ["false"]}}
    assert decode_exception(encoded, fallback) is fallback


@pytest.mark.parametrize(
    "value",
    [
        {"a": [1, -(2**63), True, None, 'é\x00\x7f"\\\n\u2028😀'], "": {}},
        {1: "integer key", False: "boolean key"},
        {None: "null key"},
        [2**64, 1e16, (1, 2), Color.RED],
        functools.reduce(lambda inner, _: [inner], range(50), []),
    ],
)
def test_the_native_encoder_gives_the_same_json_as_pydantic(value):
    assert dump_json(value) == pydantic_core.to_json(value).decode()


def test_a_value_that_is_not_json_is_rejected():
    cycle = []
    cycle.append(cycle)
    for value in (cycle, "\ud800", [object()]):
        with pytest.raises(TypeError):
            dump_json(value)


def test_step_arguments_show_data_but_not_connections_or_hidden_fields():
    def send(account, connection, *rest):
        pass

    account = Account("a@example.com", datetime(2027, 1, 2, tzinfo=UTC), "secret")
    assert describe_arguments(send, [account, iter([]), {"b", "a"}]) == {
        "account": {"email": "a@example.com", "created_at": "2027-01-02T00:00:00Z"},
        "connection": "<list_iterator>",
        "2": ["a", "b"],
    }


def test_step_arguments_have_the_names_in_the_signature_of_any_callable():
    def send(order, /, amount, *, key=None):
        local_variable = key
        return local_variable

    @functools.wraps(send)
    def wrapper(*args):
        pass

    class Shop:
        def send(self, order, amount):
            pass

        __call__ = send

    for function in (send, wrapper, Shop().send, Shop(), functools.partial(Shop.send, None)):
        assert describe_arguments(function, ["A1", 5, None]) == {
            "order": "A1",
            "amount": 5,
            "2": None,
        }
        assert describe_arguments(function, ["A1"]) == {"order": "A1"}


def test_a_correction_may_contain_a_redaction_marker():
    requested, approved = {"text": "pin 1234"}, {"text": "pin [REDACTED]"}
    assert apply_corrections(["pin 1234"], requested, approved) == ["pin [REDACTED]"]
    assert is_corrected(requested, approved)
    assert not is_corrected(approved, approved)


def test_a_schema_comes_from_type_hints_and_the_docstring():
    def search(
        title: str,
        origin: Point | None = None,
        *,
        schema: Annotated[int, pydantic.Field(gt=0, description="A version.")] = 1,
        order: Literal["asc", "desc"] = "asc",
        color: Color = Color.RED,
    ):
        """Finds books.

        Args:
            title: Part of
                the title.
            order (str): The direction.
        """

    parameters = Parameters(search)
    schema = parameters.build_schema()
    assert parameters.description == "Finds books."
    assert (schema["required"], schema["additionalProperties"]) == (["title"], False)
    assert schema["properties"]["title"] == {"type": "string", "description": "Part of the title."}
    assert schema["properties"]["schema"]["description"] == "A version."
    assert schema["properties"]["order"]["description"] == "The direction."
    assert schema["properties"]["color"] == {"enum": ["red"], "type": "string", "default": "red"}
    assert "$ref" not in json.dumps(schema)
    bound = parameters.bind_arguments({"title": "a", "origin": [1], "schema": 2})
    assert (bound.args, bound.kwargs["schema"]) == (("a", Point(1)), 2)


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def test_a_recursive_type_keeps_its_definition():
    def count_nodes(tree: Tree):
        pass

    schema = Parameters(count_nodes).build_schema()
    assert schema["properties"]["tree"]["properties"]["children"]["items"] == {
        "$ref": "#/$defs/Tree"
    }
    assert "Tree" in schema["$defs"]


@pytest.mark.parametrize("duration", [-1, math.nan, math.inf, timedelta(seconds=-1)])
def test_a_bad_duration_names_its_parameter(duration):
    with pytest.raises(ValueError, match="`delay` must be finite and not negative"):
        convert_to_milliseconds(duration, "delay")
