"""Turns a run's events and previews into a stream of tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from . import v1

TokenKind = Literal["text", "reasoning", "arguments", "reset"]
_DELTA_TYPES = ("aaa.llm.delta", "runlog.llm.reasoning_delta", "runlog.llm.arguments_delta")


@dataclass(frozen=True)
class Token:
    """A fragment of a model's reply."""

    kind: TokenKind
    """`reset` retracts the earlier tokens of `request`, whose attempt has failed."""
    request: str
    """The id of the model request."""
    text: str = ""
    call_index: int | None = None
    """For `arguments`: the index of the tool call in the reply."""
    tool: str | None = None


@dataclass
class _Part:
    """The text, the reasoning or one call's arguments, as far as they have been yielded."""

    first_token: Token
    data: bytearray = field(default_factory=bytearray)
    """In UTF-8, which is the unit of a preview's offset."""
    logged_length: int = 0
    """The length of the prefix of `data` that delta events contain."""


@dataclass
class _Reply:
    attempt: int
    parts: dict[tuple[TokenKind, int | None], _Part] = field(default_factory=dict)


class TokenDecoder:
    def __init__(self) -> None:
        self._replies: dict[str, _Reply] = {}

    def decode_event(self, event: v1.Event) -> Iterator[Token]:
        if event.data.get("$erased"):
            return
        if event.type in _DELTA_TYPES:
            for token in _list_delta_tokens(event):
                yield from self._merge_token(token, event.data["attempt"], None)
        elif event.type == "runlog.llm.attempt_failed":
            yield from self._reset_reply(event.data["request"])
        elif event.type == "aaa.llm.failed":
            yield from self._reset_reply(event.id.removesuffix(":result"))
        elif event.type == "aaa.llm.completed":
            text = event.data["response"]["message"].get("content") or ""
            yield from self._complete_text(event.id.removesuffix(":result"), text)

    def decode_preview(self, preview: v1.Preview) -> Iterator[Token]:
        if preview.kind == "arguments":
            token = Token(
                "arguments", preview.request, preview.text, preview.call_index, preview.tool
            )
        elif preview.kind == "text" or preview.kind == "reasoning":
            token = Token(preview.kind, preview.request, preview.text)
        else:
            return
        yield from self._merge_token(token, preview.attempt, preview.offset)

    def _merge_token(self, token: Token, attempt: int, offset: int | None) -> Iterator[Token]:
        """Yields the new text of `token`. `offset` is a preview's, or `None` for a delta event."""
        request = token.request
        if request in self._replies and self._replies[request].attempt != attempt:
            yield from self._reset_reply(request)
        parts = self._replies.setdefault(request, _Reply(attempt)).parts
        part = parts.setdefault((token.kind, token.call_index), _Part(token))
        data, start = token.text.encode(), part.logged_length + (offset or 0)
        if offset is None:
            part.logged_length += len(data)
        known_data = part.data[start : start + len(data)]
        if not data.startswith(known_data):
            # A server was killed, and the worker did not send the previewed deltas again.
            part.data[start:] = data
            yield Token("reset", request)
            yield from (replace(p.first_token, text=p.data.decode()) for p in parts.values())
        elif new_data := data[len(known_data) :]:
            part.data += new_data
            yield replace(token, text=new_data.decode())

    def _reset_reply(self, request: str) -> Iterator[Token]:
        if self._replies.pop(request, None):
            yield Token("reset", request)

    def _complete_text(self, request: str, text: str) -> Iterator[Token]:
        """Deltas may cover none or only the start of `text`, or differ from it after redaction."""
        reply = self._replies.pop(request, None)
        part = reply.parts.get(("text", None)) if reply else None
        streamed_text = part.data.decode() if part else ""
        if not text.startswith(streamed_text):
            yield Token("reset", request)
            streamed_text = ""
        if remainder := text[len(streamed_text) :]:
            yield Token("text", request, remainder)


def _list_delta_tokens(event: v1.Event) -> list[Token]:
    request = event.data["request"]
    if event.type == "aaa.llm.delta":
        return [Token("text", request, event.data["text"])]
    if event.type == "runlog.llm.reasoning_delta":
        return [Token("reasoning", request, event.data["text"])]
    calls = event.data["calls"]
    return [
        Token("arguments", request, call["text"], call["index"], call["name"]) for call in calls
    ]
