"""Gemini's contents: a `role` and `parts`, with keys in camel case or snake case."""

from collections.abc import Iterator

from llamamem.dialects.chat_dicts import (
    Json,
    Skipped,
    attachment,
    chat_content,
    tool_call,
    tool_result,
)
from llamamem.errors import InputError


def recognises(message: Json) -> bool:
    """Whether it has a role and parts, or is a whole reply."""
    has_parts = bool(message.get("parts")) and "role" in message and not message.get("content")
    return has_parts or ("candidates" in message and "role" not in message)


def translate(message: Json, skipped: Skipped) -> Iterator[Json]:
    """Results sit in a user message, but are not the user's speech, so they come apart."""
    match message:
        case {"candidates": [{"content": dict(reply)}, *_]}:
            message = {"role": "model", **reply}
    if not (parts := message.get("parts")):
        raise InputError("a Gemini message needs `parts`")
    content: list[object] = []
    calls = []
    for part in parts if isinstance(parts, list) else [parts]:
        match part:
            case {"thought": True}:
                skipped["thinking"] += 1
            case {"functionCall": dict(call)} | {"function_call": dict(call)}:
                calls.append(tool_call(call.get("name"), call.get("args"), call.get("id")))
            case {"functionResponse": dict(it)} | {"function_response": dict(it)}:
                yield tool_result(it.get("response"), it.get("id"), it.get("name"), skipped)
            case {"inlineData": {"mimeType": str(media_type), "data": str(data)}} | {
                "inline_data": {"mime_type": str(media_type), "data": str(data)}
            }:
                content.append(attachment(media_type, data))
            case dict() if not isinstance(part.get("text"), str) and "type" not in part:
                # It cannot be stored, and is reported under the name of what it holds.
                content.append({"type": next((key for key in part if part[key]), "empty part")})
            case _:
                content.append(part)
    if content or calls:
        role = message.get("role")
        yield {"role": role, "content": chat_content(content, skipped), "tool_calls": calls}
