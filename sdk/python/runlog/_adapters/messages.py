"""Converts between runlog's messages and the formats that several frameworks use."""

from __future__ import annotations

import json
import mimetypes
from collections.abc import Mapping
from typing import Any, cast
from urllib.parse import urlsplit

from .._serialization import dump_json
from ..model import Message, Part, ToolCall, ToolSpec
from .models import build_unsupported_error


def parse_arguments(text: str) -> dict[str, Any] | None:
    """Returns `None` unless `text` is a JSON object."""
    try:
        arguments = json.loads(text or "{}")
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def build_tool_call(call_id: str, name: str, arguments_text: str) -> ToolCall:
    if (arguments := parse_arguments(arguments_text)) is None:
        return ToolCall(id=call_id, name=name, arguments={}, raw_arguments=arguments_text)
    return ToolCall(id=call_id, name=name, arguments=arguments)


def get_arguments_text(call: ToolCall) -> str:
    raw_arguments = call.get("raw_arguments")
    return dump_json(call["arguments"]) if raw_arguments is None else raw_arguments


def build_part(url: str, media_type: str = "", **fields: str | None) -> Part:
    """`url` is an HTTPS URL or a base64 data URL. `fields` are `name` and `detail`."""
    source = {"url": url}
    if url.startswith("data:"):
        header, _, data = url.removeprefix("data:").partition(",")
        media_type, source = header.removesuffix(";base64"), {"data": data}
    category = media_type.partition("/")[0]
    if category == "video":
        raise build_unsupported_error(f"an attachment of type {media_type}")
    kind = category if category in ("image", "audio") else "file"
    optional_fields = {name: value for name, value in fields.items() if value}
    return cast(Part, {"type": kind, "media_type": media_type, **source, **optional_fields})


def get_part_url(part: Part) -> str:
    return part.get("url") or f"data:{part['media_type']};base64,{part['data']}"


def _guess_media_type(url: str, default: str) -> str:
    return mimetypes.guess_type(urlsplit(url).path)[0] or default


def _convert_chat_attachment(block: Mapping[str, Any]) -> Part:
    match block:
        case {"type": "image_url", "image_url": {"url": url} as image}:
            media_type = _guess_media_type(url, "image/jpeg")
            is_image = media_type.startswith("image/")
            detail = image.get("detail")
            return build_part(url, media_type if is_image else "image/jpeg", detail=detail)
        case {"type": "input_audio", "input_audio": {"data": data, "format": audio_format}}:
            subtype = "mpeg" if audio_format == "mp3" else audio_format
            return build_part(f"data:audio/{subtype};base64,{data}")
        case {"type": "file", "file": {"file_data": url} as file}:
            name = file.get("filename")
            if not url.startswith("data:"):
                url = f"data:{_guess_media_type(name or '', 'application/pdf')};base64,{url}"
            return build_part(url, name=name)
        case {"type": "file", "file": {"file_id": _}}:
            raise build_unsupported_error("a provider's `file_id`")
    raise build_unsupported_error(f"a content block of type {block.get('type')!r}")


def convert_chat_message(chat_message: Mapping[str, Any]) -> Message:
    """Converts a message of the Chat Completions API."""
    role, content = chat_message["role"], chat_message.get("content")
    message = Message(role="system" if role == "developer" else role, content=content)
    if isinstance(content, list):
        texts = [block["text"] for block in content if block["type"] == "text"]
        message["content"] = "\n".join(texts)
        if attachments := [block for block in content if block["type"] != "text"]:
            message["parts"] = [_convert_chat_attachment(block) for block in attachments]
    if calls := chat_message.get("tool_calls"):
        message["tool_calls"] = [
            build_tool_call(call["id"], call["function"]["name"], call["function"]["arguments"])
            for call in calls
        ]
    if role == "tool":
        message["tool_call_id"] = chat_message["tool_call_id"]
    return message


def build_tool_spec(name: str, description: str | None, parameters: dict[str, Any]) -> ToolSpec:
    # The server reads a spec with neither a description nor parameters as a declared tool's name.
    return ToolSpec(name=name, description=description or name, parameters=parameters)
