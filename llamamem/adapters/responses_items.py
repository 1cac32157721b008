"""Items of OpenAI's Responses API as stored messages, and back again unchanged.

The Agents SDK compares the items that it reads with those that it wrote, and the API needs each
reasoning item before the call that it led to. So a message keeps the items that it came from in
its metadata, with references in place of the text that its own blocks hold.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from llamamem.client_context import openai_dicts
from llamamem.dialects.intake import to_messages
from llamamem.errors import InputError
from llamamem.records.codec import storable_json
from llamamem.records.convert import to_chat_message
from llamamem.records.message import Block, Message, new_message

type Item = dict[str, Any]

ITEMS_KEY = "responses_items"
# Forgetting and redaction take every value in metadata for somebody's words, and leave keys alone.
# So the API's own labels are kept in keys: {"type": "message"} becomes {"$type=message": null}.
_LABELS = {"type", "role", "status", "phase", "detail", "name", "model"}
_LABELS |= {"id", "call_id", "response_id", "encrypted_content"}
# {"$block=0": start} stands for the first block's content, after the start of any data: URL.
_BLOCK = "$block="


def to_records(items: Sequence[Item]) -> list[Message]:
    """Messages for these items. One that is no message, such as reasoning, rides on the next."""
    records: list[Message] = []
    riding: list[Item] = []
    for item in storable_json(list(items)):
        if not isinstance(item, dict):
            raise InputError(f"an item is a dict, not {type(item).__name__}")
        riding.append(item)
        if messages := to_messages([item]):
            first, *others = messages
            records += [_keeping(first, riding), *(_keeping(it, []) for it in others)]
            riding = []
    # Stored system messages are never sent or recalled.
    return [*records, _keeping(new_message("system", []), riding)] if riding else records


def to_items(message: Message) -> list[Item]:
    """The items that a message came from, or else items that say the same."""
    if (kept := message.metadata.get(ITEMS_KEY)) is not None:
        return list(_with_text(kept, list(map(_content, message.blocks))))
    # A system message from elsewhere is never sent, as in `chat`.
    return [] if message.role == "system" else _plain_items(message)


def _plain_items(message: Message) -> list[Item]:
    """Items that say what `message` says, with no provider's ids."""
    if len(message.blocks) == 1 and message.role != "tool" and message.text:
        return [{"role": message.role, "content": message.text}]
    return list(from_chat_dict(openai_dicts([to_chat_message(message)])[0]))


def from_chat_dict(chat: Item) -> Iterator[Item]:
    """The items for one Chat Completions message."""
    role, content = chat["role"], chat.get("content") or ""
    if role == "tool":
        call_id = chat.get("tool_call_id") or ""
        yield {"type": "function_call_output", "call_id": call_id, "output": content}
    elif content or role == "user":
        parts = content if isinstance(content, str) else list(map(_input_part, content))
        yield {"role": role, "content": parts}
    for call in chat.get("tool_calls", ()):
        yield {"type": "function_call", "call_id": call["id"] or "", **call["function"]}


def _input_part(part: Item) -> Item:
    match part:
        case {"image_url": {"url": url}}:
            return {"type": "input_image", "image_url": url, "detail": "auto"}
        case {"file": file}:
            return {"type": "input_file", **file}
        case {"text": text}:
            return {"type": "input_text", "text": text}
    return {"type": "input_text", "text": "[audio]"}  # The Responses API takes none.


def _keeping(message: Message, items: list[Item]) -> Message:
    is_plain = items == [{"role": message.role, "content": message.text}]
    if is_plain and message.text and message.role != "system":
        return message
    kept = _without_text(items, list(map(_content, message.blocks)))
    return replace(message, metadata={**message.metadata, ITEMS_KEY: kept})


def _content(block: Block) -> object:
    keys = ("text", "url", "data", "tool_kwargs")
    return next((block[key] for key in keys if key in block), None)


def _without_text(value: Any, contents: list[object]) -> Any:
    match value:
        case dict():
            return dict(
                (f"${key}={it}", None)
                if key in _LABELS and isinstance(it, str)
                else (key, _without_text(it, contents))
                for key, it in value.items()
            )
        case list():
            return [_without_text(it, contents) for it in value]
        case str() if value in contents:
            return {f"{_BLOCK}{contents.index(value)}": ""}
        case str() if value.startswith("data:"):
            start, comma, data = value.rpartition(",")
            if data in contents:
                return {f"{_BLOCK}{contents.index(data)}": start + comma}
    return value


def _with_text(value: Any, contents: list[object]) -> Any:
    if isinstance(value, list):
        return [_with_text(it, contents) for it in value]
    if not isinstance(value, dict):
        return value
    restored = {}
    for key, it in value.items():
        name, is_marked, label = key[1:].partition("=")
        if key.startswith(_BLOCK):
            return f"{it}{contents[int(label)]}"
        if key.startswith("$") and is_marked:
            restored[name] = label
        else:
            restored[key] = _with_text(it, contents)
    return restored
