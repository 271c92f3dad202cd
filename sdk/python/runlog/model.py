"""Model requests and replies, in the one shape that every provider is translated to."""

from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, Required, TypeVar, cast

# Before Python 3.12, pydantic validates only this `TypedDict`.
from typing_extensions import TypedDict

from ._value_codec import get_adapter

T = TypeVar("T")


class Part(TypedDict, total=False):
    """An attachment, with either `data` in base64 or an https `url`."""

    type: Required[Literal["image", "audio", "file"]]
    media_type: Required[str]
    data: str
    url: str
    name: str
    detail: str


class ToolCall(TypedDict):
    name: str
    arguments: dict[str, Any]
    id: NotRequired[str]
    """Assigned by the server."""
    raw_arguments: NotRequired[str | None]
    """The model's text, if that was not a JSON object."""
    provider_id: NotRequired[str]


class Message(TypedDict, total=False):
    role: Required[Literal["system", "user", "assistant", "tool"]]
    content: str | None
    tool_calls: list[ToolCall]
    tool_call_id: str | None
    name: str | None
    parts: list[Part]
    is_error: bool
    opaque: dict[str, Any]
    """What the provider expects back unchanged, such as signed reasoning."""


class ToolSpec(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]


class Usage(TypedDict, total=False):
    prompt_tokens: Required[int]
    completion_tokens: Required[int]
    total_tokens: int
    cached_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    prompt_audio_tokens: int
    completion_audio_tokens: int
    estimated: bool


class ModelRequest(TypedDict):
    model: str | None
    messages: list[Message]
    tools: list[ToolSpec]
    response_schema: dict[str, Any] | None
    params: dict[str, Any]
    stream: bool


class ModelResponse(TypedDict, total=False):
    message: Required[Message]
    usage: Usage
    cost: float | None
    """In dollars. Set by the server."""
    model: str
    finish_reason: str | None
    """`stop`, `tool_calls`, or `length` for a reply that a limit cut short."""


@dataclass(frozen=True)
class Reply:
    """A model's reply. Pass it as `after` to continue its conversation."""

    response: ModelResponse
    messages: list[Message] = field(repr=False)
    """The whole conversation, which ends with this reply."""

    @property
    def message(self) -> Message:
        return self.response["message"]

    @property
    def text(self) -> str:
        return self.message.get("content") or ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.message.get("tool_calls", [])

    def parse(self, result_type: type[T]) -> T:
        """Validates the text as JSON of `result_type`, as asked for with `response_schema`."""
        return cast(T, get_adapter(result_type).validate_json(self.text))
