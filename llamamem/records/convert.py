"""Between our `Message`, LlamaIndex's `ChatMessage` and OpenAI-style dicts."""

import base64
import json
import mimetypes
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, TextBlock
from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from llamamem.errors import InputError
from llamamem.records.codec import storable_json, storable_text, to_timestamp
from llamamem.records.message import (
    Block,
    Message,
    Role,
    call_block,
    count_blocks,
    new_message,
    text_block,
)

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
_TEXT_KEYS = {"block_type", "text"}
# For each type of attachment, the field that holds its content.
MEDIA_FIELDS = {"image": "image", "audio": "audio", "video": "video", "document": "data"}
# Keys of `additional_kwargs`. The first two hold a value for each block, and are stored in the
# blocks, so that they stay in line when a prompt leaves a block out.
SIGNATURES = "thought_signatures"  # Gemini's own API; bytes.
CALL_EXTRAS = "extra_contents"  # A call's `extra_content` in Chat Completions.
ORIGIN = "origin"  # Which endpoint wrote the reply's reasoning or extras.


def to_message(given: MessageLike, **fields: Any) -> Message:
    """`fields` are further fields of `Message`."""
    if isinstance(given, Message):
        return given
    if isinstance(given, ChatMessage):
        blocks = [_from_llama_block(block) for block in given.blocks]
        extras = dict(given.additional_kwargs)
        if extras:
            _move_into_blocks(extras, blocks)
        return _build(given.role.value, blocks, extras, fields)
    if not isinstance(given, Mapping):
        raise InputError(f"a message is a ChatMessage or a dict, not {type(given).__name__}")
    if "blocks" in given:
        raise InputError("a dict with `blocks` is not OpenAI-style; pass ChatMessage(**it)")
    if not given.keys() & {"content", "tool_calls", "function_call", "refusal"}:
        raise InputError(f"a message needs `content`; its keys are {', '.join(map(str, given))}")
    keys = ("name", "tool_call_id", "tool_calls", "function_call", "timestamp", "metadata")
    extras = {key: given[key] for key in keys if given.get(key) is not None}
    blocks = _from_openai_content(given.get("refusal") or given.get("content"))
    return _build(given.get("role"), blocks, extras, fields)


def _build(
    role: object, blocks: list[Block], extras: dict[str, Any], fields: dict[str, Any]
) -> Message:
    if not isinstance(role, str) or role not in _ROLES:
        raise InputError(f"the role {str(role)[:40]!r} is not user, assistant, tool or system")
    for block in blocks:
        if block["block_type"] in MEDIA_FIELDS and is_empty_attachment(block):
            raise InputError(f"an attached {block['block_type']} is empty")
    if extras:
        if (timestamp := extras.pop("timestamp", None)) is not None:
            fields = {"timestamp": to_timestamp(timestamp), **fields}
        if extras.pop("cut", False):
            fields = {"cut": True, **fields}
        if (metadata := extras.pop("metadata", None)) is not None:
            if not isinstance(metadata, dict):
                raise InputError(f"`metadata` is a dict, not {type(metadata).__name__}")
            fields = {"metadata": storable_json(metadata), **fields}
        if isinstance(extras.get("tool_call_id"), list):  # Bedrock puts one on each reply.
            del extras["tool_call_id"]
        extras = _plain_data(extras)
        # Calls are kept as blocks only: beside these two keys, LlamaIndex sends all the others.
        calls = extras.pop("tool_calls", None) or []
        if function := extras.pop("function_call", None):
            calls = [{"function": function}]
        if not any(block["block_type"] == "tool_call" for block in blocks):
            blocks += map(_from_openai_call, calls if isinstance(calls, list) else [calls])
    return new_message(_ROLES[role], blocks, additional_kwargs=extras, **fields)


def _move_into_blocks(extras: dict[str, Any], blocks: list[Block]) -> None:
    for block, signature in zip(blocks, extras.pop(SIGNATURES, None) or (), strict=False):
        if isinstance(signature, bytes):
            block["thought_signature"] = base64.b64encode(signature).decode()
    for block, extra in zip(blocks, extras.pop(CALL_EXTRAS, None) or (), strict=False):
        if extra:
            block["extra_content"] = storable_json(extra)


def _plain_data(data: dict[str, Any]) -> dict[str, Any]:
    """Providers leave objects and bytes of their own in messages, which pydantic can convert."""

    def convert(value: object) -> object:
        # OpenAI's models are built on first use, which `model_dump` sees to and the other does not.
        if isinstance(value, BaseModel):
            return value.model_dump()
        if isinstance(value, bytes) and not value.isascii():
            return base64.b64encode(value).decode()
        return to_jsonable_python(value, fallback=str)

    return dict(storable_json(data, default=convert))


def _from_llama_block(block: BaseModel) -> Block:
    if isinstance(block, TextBlock):
        return text_block(storable_text(block.text))
    data = block.model_dump(exclude_none=True)
    if path := data.pop("path", None):  # The file may be gone by the next turn.
        data[MEDIA_FIELDS[data["block_type"]]] = base64.b64encode(Path(path).read_bytes())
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
        case {"file": {"file_data": str(url)} as file}:
            head, _, data = url.rpartition(",")
            block = {"block_type": "document", "data": data, "title": file.get("filename", "file")}
            media_type = head.removeprefix("data:").partition(";")[0]
            return block | {"document_mimetype": media_type} if media_type else block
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
    if len(blocks) == 1 and blocks[0].keys() == _TEXT_KEYS and not message.additional_kwargs:
        return ChatMessage(role=message.role, blocks=blocks)
    blocks, extras = json.loads(json.dumps([blocks, message.additional_kwargs]))
    signatures = [block.pop("thought_signature", None) for block in blocks]
    if any(signatures):
        extras[SIGNATURES] = [it and base64.b64decode(it) for it in signatures]
    if any(call_extras := [block.pop("extra_content", None) for block in blocks]):
        extras[CALL_EXTRAS] = call_extras
    for block in blocks:
        if block["block_type"] == "document" and block.get("data"):
            block["document_mimetype"] = block.get("document_mimetype") or _document_type(block)
    return ChatMessage(role=message.role, blocks=blocks, additional_kwargs=extras)


def _document_type(document: Block) -> str:
    """LlamaIndex would guess from the base64 text, find nothing, and send `data:None`."""
    if document["data"].startswith("JVBER"):  # "%PDF"
        return "application/pdf"
    return mimetypes.guess_file_type(document.get("title") or "")[0] or "application/octet-stream"


def is_empty_attachment(block: Block) -> bool:
    """Whether an image, audio, video or document block has neither content nor an address."""
    url = block.get("url") or ""
    has_url = url.partition(",")[2] if url.startswith("data:") else url
    return not (has_url or block.get(MEDIA_FIELDS[block["block_type"]]))


def count_chat_message(message: ChatMessage) -> int:
    """The tokens that `message` takes in a prompt."""
    blocks = [
        text_block(b.text) if isinstance(b, TextBlock) else b.model_dump() for b in message.blocks
    ]
    return count_blocks(blocks)


def plain_tool_name(name: str | None) -> str:
    """`name` as providers take it: up to 64 letters, digits, - and _."""
    return re.sub(r"[^\w-]", "_", name or "tool", flags=re.ASCII)[:64]


def to_history(messages: Sequence[Message]) -> list[ChatMessage]:
    """As `to_chat_message`, with `cut: True` on replies that broke off. Not for prompts."""
    history = [to_chat_message(message) for message in messages]
    for message, shown in zip(messages, history, strict=True):
        if message.cut:
            shown.additional_kwargs["cut"] = True
    return history
