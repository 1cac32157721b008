"""Turns the messages that callers give to `add` into records."""

import base64
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from llama_index.core.base.llms.types import ChatMessage
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from llamamem.dialects import (
    anthropic_messages,
    gemini_contents,
    langchain_messages,
    openai_items,
    pydantic_ai_messages,
)
from llamamem.dialects.chat_dicts import CALL_KEYS, Json, Skipped, joined_calls
from llamamem.errors import InputError
from llamamem.records.codec import storable_json
from llamamem.records.convert import to_message
from llamamem.records.message import Message

# In the order in which they are tried. What none of them recognises is an OpenAI chat message.
CLIENT_DIALECTS = {
    "langchain": langchain_messages,
    "pydantic-ai": pydantic_ai_messages,
    "gemini": gemini_contents,
    "anthropic": anthropic_messages,
    "openai": openai_items,
}


def to_messages(given: Iterable[object], *, untrusted: bool = False) -> list[Message]:
    """Records for a list of messages, or an `InputError` that names the first bad one.

    A message is a `ChatMessage`, or an object or dict of OpenAI's client, Anthropic's, Gemini's,
    LangChain or pydantic-ai. One may give several records, or none if it holds only thoughts.
    With `untrusted`, only dicts are taken, and an attachment must hold its own bytes, so that
    nothing in them can make this process read a file or fetch a URL, now or in a later turn.
    """
    if isinstance(given, str | bytes | Mapping | BaseModel) or not isinstance(given, Iterable):
        raise InputError("`add` takes a list of messages, such as [{'role': …, 'content': …}]")
    records: list[Message] = []
    for number, item in enumerate(given, 1):
        try:
            if untrusted and not isinstance(item, dict):
                raise InputError(f"a message is a JSON object, not {type(item).__name__}")
            converted = _convert(item)
            if untrusted:
                _refuse_links(converted)
        except InputError as error:
            raise InputError(f"message {number}: {error}") from None
        is_call = records and converted and _is_call_item(item)
        if is_call and (both := joined_calls(records[-1], converted[0])):
            records[-1], converted = both, converted[1:]
        records += converted
    return records


def _convert(item: Any) -> list[Message]:
    if isinstance(item, dict) and isinstance(item.get("content"), str):
        is_plain = "role" in item and "tool_calls" not in item
    else:
        is_plain = isinstance(item, ChatMessage | Message)
    if is_plain:
        return [to_message(item)]
    data = _as_data(item)
    dialect = next((it for it in CLIENT_DIALECTS.values() if it.recognises(data)), None)
    if dialect is None and ("blocks" in data or not data.keys() & {"content", *CALL_KEYS}):
        return [to_message(data)]  # It says what is wrong.
    shared = {key: data[key] for key in ("metadata", "timestamp") if data.get(key) is not None}
    skipped = Skipped()
    messages = [
        to_message({"content": None, **shared, **_filled(chat)})
        for chat in (dialect or openai_items).translate(data, skipped)
    ]
    return [it for it in messages if it.blocks or it.role == "tool" or not skipped]


def _filled(chat: Json) -> Json:
    """Without nulls. Providers refuse empty text beside a call, so that goes too."""
    is_blank = chat.get("content") == "" and chat.get("tool_calls")
    return {k: v for k, v in chat.items() if v is not None and not (is_blank and k == "content")}


def _as_data(item: object) -> Json:
    """A library's object as JSON data. A dict may hold such objects as its content and calls."""
    if isinstance(item, Mapping):
        return {
            key: [_as_data(it) if _is_model(it) else it for it in value]
            if isinstance(value, list)
            else value
            for key, value in item.items()
        }
    if _is_model(item) and isinstance(data := storable_json(item, default=_fields), dict):
        return data
    raise InputError(f"a message is a dict or a library's message, not {type(item).__name__}")


def _is_model(value: object) -> bool:
    is_dataclass = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return is_dataclass or isinstance(value, BaseModel)


def _fields(value: Any) -> object:
    if isinstance(value, BaseModel):
        return value.model_dump(warnings=False)
    if _is_model(value):
        return {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return to_jsonable_python(value, fallback=str)


def _is_call_item(item: Any) -> bool:
    """The Responses API lists parallel calls as an item each."""
    kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", None)
    return kind in ("function_call", "custom_tool_call")


def _refuse_links(messages: list[Message]) -> None:
    for message in messages:
        for block in message.blocks:
            if block.get("path") or not block.get("url", "data:").startswith("data:"):
                raise InputError("an attachment must hold its own bytes, as in a data: URL")
