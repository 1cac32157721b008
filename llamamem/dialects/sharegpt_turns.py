"""ShareGPT's turns: `from` and `value`, with calls as JSON inside the value."""

import json
from collections.abc import Iterator
from typing import Any

from llamamem.dialects.chat_dicts import Json, Skipped, tool_call
from llamamem.errors import InputError


def recognises(message: Json) -> bool:
    """Whether it has ShareGPT's keys, or its role for a call."""
    return message.keys() >= {"from", "value"} or message.get("role") == "function_call"


def translate(message: Json, skipped: Skipped) -> Iterator[Json]:
    """The role keeps its name, such as `human` or `gpt`."""
    role = message.get("from") or message.get("role")
    value = message.get("value", message.get("content"))
    if role not in ("function_call", "tool_call"):
        yield {"role": role, "content": value, "name": message.get("name")}
        return
    try:
        given = json.loads(value) if isinstance(value, str) else value
        calls: list[Any] = given if isinstance(given, list) else [given]
        tool_calls = [tool_call(call["name"], call.get("arguments")) for call in calls]
    except ValueError, TypeError, KeyError:
        raise InputError("a function_call's value must be JSON with a `name`") from None
    yield {"role": "assistant", "tool_calls": tool_calls}
