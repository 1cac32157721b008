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
# In a kept item: [the start of a data: URL, or nothing; the number of the block with the rest].
_REFERENCE = "$block"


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
    return plain_items(message)


def plain_items(message: Message) -> list[Item]:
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
    if items == [{"role": message.role, "content": message.text}] and message.text:
        return message
    kept = _without_text(items, list(map(_content, message.blocks)))
    return replace(message, metadata={**message.metadata, ITEMS_KEY: kept})


def _content(block: Block) -> object:
    keys = ("text", "url", "data", "tool_kwargs")
    return next((block[key] for key in keys if key in block), None)


def _without_text(value: Any, contents: list[object], key: str = "") -> Any:
    match value:
        case dict():
            return {name: _without_text(it, contents, name) for name, it in value.items()}
        case list():
            return [_without_text(it, contents, key) for it in value]
        case str() if key not in ("type", "role", "status", "name", "id", "call_id"):
            if value in contents:
                return {_REFERENCE: ["", contents.index(value)]}
            head, comma, data = value.rpartition(",")
            if head.startswith("data:") and data in contents:
                return {_REFERENCE: [head + comma, contents.index(data)]}
    return value


def _with_text(value: Any, contents: list[object]) -> Any:
    match value:
        case dict() if _REFERENCE in value:
            head, number = value[_REFERENCE]
            return f"{head}{contents[number]}" if number < len(contents) else ""
        case dict():
            return {name: _with_text(it, contents) for name, it in value.items()}
        case list():
            return [_with_text(it, contents) for it in value]
    return value
