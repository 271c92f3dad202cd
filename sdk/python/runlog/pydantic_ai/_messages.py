"""Converts between Pydantic AI's messages and runlog's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from decimal import Decimal

from pydantic_ai import messages as ai
from pydantic_ai.usage import RequestUsage

from .._adapters.messages import build_part, build_tool_call, get_arguments_text, get_part_url
from .._adapters.models import build_unsupported_error
from ..model import Message, ModelResponse, Part

_FINISH_REASONS: dict[str | None, ai.FinishReason] = {"tool_calls": "tool_call", "length": "length"}


def convert_attachment(part: Part) -> ai.UserContent:
    metadata = {"detail": part["detail"]} if "detail" in part else None
    if "data" in part:
        content = ai.BinaryContent.from_data_uri(get_part_url(part))
        content.vendor_metadata = metadata
        return content
    if part["type"] == "image":
        return ai.ImageUrl(part["url"], media_type=part["media_type"], vendor_metadata=metadata)
    url_class = ai.AudioUrl if part["type"] == "audio" else ai.DocumentUrl
    return url_class(part["url"], media_type=part["media_type"])


def _convert_file(file: object) -> Part:
    if not isinstance(file, ai.BinaryContent | ai.FileUrl):
        raise build_unsupported_error(type(file).__name__)
    detail = (file.vendor_metadata or {}).get("detail")
    if isinstance(file, ai.BinaryContent):
        return build_part(file.data_uri, detail=detail)
    if file.force_download:
        raise build_unsupported_error(f"{type(file).__name__}.force_download")
    return build_part(file.url, file.media_type, detail=detail)


def _convert_user_content(content: str | Sequence[ai.UserContent]) -> Message:
    texts, parts = [], []
    for item in [content] if isinstance(content, str) else content:
        if isinstance(item, str | ai.TextContent):
            texts.append(item if isinstance(item, str) else item.content)
        # The server sets cache breakpoints itself.
        elif not isinstance(item, ai.CachePoint):
            parts.append(_convert_file(item))
    return Message(role="user", content="\n".join(texts), parts=parts)


def _convert_request(request: ai.ModelRequest) -> Iterator[Message]:
    # Files follow all tool results, in a user message, which accepts every attachment type.
    tool_files: list[ai.UserContent] = []
    for part in request.parts:
        if isinstance(part, ai.SystemPromptPart):
            yield Message(role="system", content=part.content)
        elif isinstance(part, ai.UserPromptPart):
            yield _convert_user_content(part.content)
        elif isinstance(part, ai.ToolReturnPart):
            text, files = part.model_response_str_and_user_content(wrap_if_error=False)
            tool_files += files
            yield Message(
                role="tool",
                content=text,
                tool_call_id=part.tool_call_id,
                name=part.tool_name,
                is_error=part.outcome in ("failed", "retried"),
            )
        else:
            raise build_unsupported_error(type(part).__name__)
    if tool_files:
        yield _convert_user_content(tool_files)


def _convert_response(response: ai.ModelResponse) -> Message:
    for part in response.parts:
        if not isinstance(part, ai.TextPart | ai.ToolCallPart | ai.ThinkingPart):
            raise build_unsupported_error(type(part).__name__)
    calls = [
        build_tool_call(
            call.tool_call_id,
            call.tool_name,
            call.args if isinstance(call.args, str) else call.args_as_json_str(),
        )
        for call in response.tool_calls
    ]
    return Message(role="assistant", content=response.text, tool_calls=calls)


def convert_messages(history: Sequence[ai.ModelMessage], instructions: str | None) -> list[Message]:
    messages: list[Message] = []
    for message in history:
        if isinstance(message, ai.ModelRequest):
            messages += _convert_request(message)
        else:
            messages.append(_convert_response(message))
    if instructions:
        roles = [message["role"] for message in messages]
        index = next((i for i, role in enumerate(roles) if role != "system"), len(roles))
        messages.insert(index, Message(role="system", content=instructions))
    return messages


def build_response(reply: ModelResponse, provider: str, model_name: str) -> ai.ModelResponse:
    text, usage, cost = reply["message"].get("content"), reply["usage"], reply.get("cost")
    calls = [
        ai.ToolCallPart(call["name"], get_arguments_text(call), call["id"])
        for call in reply["message"].get("tool_calls", [])
    ]
    return ai.ModelResponse(
        parts=[ai.TextPart(text), *calls] if text else calls,
        usage=RequestUsage(
            input_tokens=usage["prompt_tokens"],
            output_tokens=usage["completion_tokens"],
            cache_read_tokens=usage.get("cached_tokens", 0),
            cache_write_tokens=usage.get("cache_write_tokens", 0),
            output_reasoning_tokens=usage.get("reasoning_tokens", 0),
            cost=None if cost is None else Decimal(str(cost)),
        ),
        model_name=model_name,
        provider_name=provider,
        finish_reason=_FINISH_REASONS.get(reply.get("finish_reason"), "stop"),
    )
