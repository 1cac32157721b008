"""Between our `Message`, LlamaIndex's `ChatMessage` and OpenAI-style dicts."""

import base64
import json
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, MessageRole, TextBlock
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from llamamem.errors import InputError
from llamamem.records.codec import storable_json, storable_text
from llamamem.records.message import Block, Message, Role, call_block, new_message, text_block

MessageLike = ChatMessage | Mapping[str, Any] | Message

_ROLES: dict[str, Role] = {
    "user": "user",
    "assistant": "assistant",
    "model": "assistant",
    "chatbot": "assistant",
    "tool": "tool",
    "function": "tool",
    "system": "system",
    "developer": "system",
}
_LLAMA_ROLES = {role.value: role for role in MessageRole}


def to_message(given: MessageLike, **fields: Any) -> Message:
    """`fields` are further fields of `Message`."""
    if isinstance(given, Message):
        return given
    if isinstance(given, ChatMessage):
        blocks = [_from_llama_block(block) for block in given.blocks]
        return _build(given.role.value, blocks, dict(given.additional_kwargs), fields)
    if not isinstance(given, Mapping):
        raise InputError(f"a message is a ChatMessage or a dict, not {type(given).__name__}")
    if "blocks" in given:
        raise InputError("a dict with `blocks` is not OpenAI-style; pass ChatMessage(**it)")
    if not given.keys() & {"content", "tool_calls", "function_call", "refusal"}:
        raise InputError(f"a message needs `content`; its keys are {', '.join(map(str, given))}")
    keys = ("name", "tool_call_id", "tool_calls", "function_call", "timestamp")
    extras = {key: given[key] for key in keys if given.get(key) is not None}
    blocks = _from_openai_content(given.get("refusal") or given.get("content"))
    return _build(given.get("role"), blocks, extras, fields)


def to_timestamp(value: object, zone: tzinfo = UTC) -> datetime:
    """An ISO string, a datetime or Unix seconds. One without a zone is taken to be in `zone`."""
    try:
        if isinstance(value, int | float):
            return datetime.fromtimestamp(value, UTC)
        parsed = value if isinstance(value, datetime) else datetime.fromisoformat(str(value))
    except ValueError, OverflowError, OSError:
        raise InputError(f"the timestamp {str(value)[:40]!r} is not an ISO 8601 time") from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=zone)


def _build(
    role: object, blocks: list[Block], extras: dict[str, Any], fields: dict[str, Any]
) -> Message:
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"the role {str(role)[:40]!r} is not user, assistant, tool or system")
    if extras:
        if (timestamp := extras.pop("timestamp", None)) is not None:
            fields = {"timestamp": to_timestamp(timestamp), **fields}
        if extras.pop("cut", False):
            fields = {"cut": True, **fields}
        extras = _plain_data(extras)
        # Calls are kept as blocks only: beside these two keys, LlamaIndex sends all the others.
        calls = extras.pop("tool_calls", None) or []
        if function := extras.pop("function_call", None):
            calls = [{"function": function}]
        if not any(block["block_type"] == "tool_call" for block in blocks):
            blocks += map(_from_openai_call, calls if isinstance(calls, list) else [calls])
    return new_message(_ROLES[role], blocks, additional_kwargs=extras, **fields)


def _plain_data(data: dict[str, Any]) -> dict[str, Any]:
    """Providers leave objects and bytes of their own in messages, which pydantic can convert."""

    def convert(value: object) -> object:
        # OpenAI's models are built on first use, which `model_dump` sees to and the other does not.
        if isinstance(value, BaseModel):
            return value.model_dump()
        return to_jsonable_python(value, fallback=str)

    return dict(storable_json(data, default=convert))


def _from_llama_block(block: BaseModel) -> Block:
    if isinstance(block, TextBlock):
        return text_block(storable_text(block.text))
    data = block.model_dump(exclude_none=True)
    if path := data.pop("path", None):  # The file may be gone by the next turn.
        field = "data" if data["block_type"] == "document" else data["block_type"]
        data[field] = base64.b64encode(Path(path).read_bytes())
    return _plain_data(data)


def _from_openai_content(content: object) -> list[Block]:
    if content is None:
        return []
    if isinstance(content, str):
        return [text_block(storable_text(content))]
    if not isinstance(content, list):
        raise InputError(f"`content` is a string or a list of parts, not {type(content).__name__}")
    blocks = [_from_openai_part(part) for part in storable_json(content)]
    try:
        ChatMessage(blocks=[block for block in blocks if block["block_type"] != "text"])
    except ValidationError as error:
        raise InputError(f"a content part is not valid: {error.errors()[0]['msg']}") from None
    return blocks


def _from_openai_part(part: object) -> Block:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text_block(text)
        case {"image_url": {"url": str(url)} | str(url)}:
            return {"block_type": "image", "url": url}
        case {"input_audio": {"data": str(audio), "format": str(audio_format)}}:
            return {"block_type": "audio", "audio": audio, "format": audio_format}
        case {"file": {"file_data": str(data), "filename": str(title)}}:
            return {"block_type": "document", "data": data.rpartition(",")[2], "title": title}
        case {"type": str(kind)}:
            raise InputError(f"a content part of type {kind[:40]!r} cannot be stored")
    raise InputError("a content part needs a `type`")


def _from_openai_call(call: Any) -> Block:
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = function.get("arguments") or {}
        case {"name": str(name)}:  # As LlamaIndex's Anthropic and Gemini models write it.
            arguments = call.get("input") or call.get("args") or {}
        case _:
            raise InputError("a tool call needs `function.name`")
    call_id = None if call.get("id") is None else str(call["id"])
    is_storable = isinstance(arguments, dict | str)
    return call_block(call_id, name, arguments if is_storable else json.dumps(arguments))


def to_chat_message(message: Message) -> ChatMessage:
    """A new object each time, since runners edit what they are given."""
    blocks = message.blocks
    if len(blocks) == 1 and blocks[0]["block_type"] == "text" and not message.additional_kwargs:
        return _text_message(_LLAMA_ROLES[message.role], blocks[0]["text"])
    blocks, extras = json.loads(json.dumps([blocks, message.additional_kwargs]))
    return ChatMessage(role=message.role, blocks=blocks, additional_kwargs=extras)


def to_history(messages: Sequence[Message]) -> list[ChatMessage]:
    """As `to_chat_message`, with `cut: True` on replies that broke off. Not for prompts."""
    history = [to_chat_message(message) for message in messages]
    for message, shown in zip(messages, history, strict=True):
        if message.cut:
            shown.additional_kwargs["cut"] = True
    return history


# Assigning a field adds its name to such a set. These hold every name, so they can be shared.
_TEXT_FIELDS, _MESSAGE_FIELDS = set(TextBlock.model_fields), set(ChatMessage.model_fields)
_set_fields, _set_names, _set_extra, _set_private = (
    vars(BaseModel)[slot].__set__
    for slot in (
        "__dict__",
        "__pydantic_fields_set__",
        "__pydantic_extra__",
        "__pydantic_private__",
    )
)


def _text_message(role: MessageRole, text: str) -> ChatMessage:
    """Built as unpickling builds it: validating a window would cost more than reading it."""
    block, message = object.__new__(TextBlock), object.__new__(ChatMessage)
    _set_fields(block, {"block_type": "text", "text": text})
    _set_names(block, _TEXT_FIELDS)
    _set_extra(block, None)
    _set_private(block, None)
    _set_fields(message, {"role": role, "additional_kwargs": {}, "blocks": [block]})
    _set_names(message, _MESSAGE_FIELDS)
    _set_extra(message, None)
    _set_private(message, None)
    return message
