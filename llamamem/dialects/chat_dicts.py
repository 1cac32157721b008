"""The form that every dialect is translated into: OpenAI's chat dicts."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from llamamem.records.message import Message, with_blocks

Json = dict[str, Any]
# Counts what was left out on purpose, by kind.
Skipped = Counter[str]
# One message of a dialect gives any number of chat dicts.
Translate = Callable[[Json, Skipped], Iterable[Json]]

CALL_KEYS = ("tool_calls", "function_call", "refusal")
_THOUGHTS = ("thinking", "redacted_thinking", "think", "reasoning", "reasoning_text", "compaction")
_PROVIDER_TOOLS = ("_tool_use", "_tool_result", "_tool_call", "_search_call", "interpreter_call")
_RESULT_PARTS = {"text", "input_text", "output_text", "document", "input_file"}
_RESULT_PARTS |= {"image", "image_url", "input_image"}


def tool_call(name: object, arguments: object, call_id: object = None) -> Json:
    """One entry of a message's `tool_calls`."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def tool_result(content: object, call_id: object, name: object, skipped: Skipped) -> Json:
    """A tool message. `content` is a list of parts, or else any JSON value."""
    is_parts = isinstance(content, list) and any(
        kind_of(it) in _RESULT_PARTS or (kind_of(it) == "file" and "file" in it) for it in content
    )
    content = chat_content(content, skipped) if is_parts else as_text(content)
    return {"role": "tool", "content": content, "tool_call_id": call_id, "name": name}


def as_text(value: object) -> str:
    """A string as it is, nothing for null, and any other value as JSON."""
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def kind_of(part: object) -> str:
    """The `type` of a message or of a part of its content. Empty if it has none."""
    kind = part.get("type") if isinstance(part, dict) else None
    return kind if isinstance(kind, str) else ""


def is_unspoken(kind: str) -> bool:
    """Whether parts of this type are a model's thoughts, or the work of its provider's tools."""
    return kind in _THOUGHTS or kind.endswith(_PROVIDER_TOOLS)


def chat_content(content: object, skipped: Skipped) -> object:
    """`content` with attachments as chat parts, and without what was never said aloud."""
    return list(_chat_parts(content, skipped)) if isinstance(content, list) else content


def attachment(media_type: str, data: str, name: object = None) -> Json:
    """The chat part for a file that is given in base64."""
    data = data.replace("-", "+").replace("_", "/")  # Some libraries use the alphabet for URLs.
    family, _, subtype = media_type.partition("/")
    if family == "image":
        return {"type": "image_url", "image_url": f"data:{media_type};base64,{data}"}
    if family == "audio":
        return {"input_audio": {"data": data, "format": "mp3" if subtype == "mpeg" else subtype}}
    return _file(data, name or f"attachment.{subtype}")


def _file(data: str, name: object) -> Json:
    return {"type": "file", "file": {"file_data": data, "filename": name}}


def _chat_parts(parts: list[Any], skipped: Skipped) -> Iterator[object]:
    for part in parts:
        match part:
            case {"type": str(kind)} if is_unspoken(kind):
                skipped[kind] += 1
            case {"text": {"value": str(text)}} | {"source": {"type": "text", "data": str(text)}}:
                yield {"type": "text", "text": text}
            case {"type": "image", "url": str(url)} | {
                "type": "image",
                "source": {"url": str(url)},
            }:
                yield {"type": "image_url", "image_url": url}
            case (
                {"source": {"media_type": str(media_type), "data": str(data)}}
                | {"mime_type": str(media_type), "base64": str(data)}
                | {"mime_type": str(media_type), "data": str(data)}
            ):
                yield attachment(media_type, data, part.get("title") or part.get("filename"))
            case {"type": "input_file", "file_data": str(data)}:
                yield _file(data, part.get("filename") or "attachment")
            case _:
                yield part


def joined_calls(first: Message, second: Message) -> Message | None:
    """One message for two that only list parallel calls one by one, or else None.

    Chat APIs refuse a message with calls unless their results come right after it.
    """
    if first.tool_calls and second.role == "assistant" and second.tool_calls == second.blocks != []:
        return with_blocks(first, first.blocks + second.blocks)
    return None
