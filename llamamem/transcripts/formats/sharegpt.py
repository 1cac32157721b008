"""ShareGPT messages: `from` and `value`, with calls as JSON inside the value."""

import json
from collections.abc import Iterator

from llamamem.errors import InputError
from llamamem.transcripts.fields import get_field, tool_call
from llamamem.transcripts.records import Json, Skipped


def is_message(message: Json) -> bool:
    return message.keys() >= {"from", "value"} or message.get("role") == "function_call"


def translate(message: Json, skipped: Skipped) -> Iterator[Json]:
    role, value = get_field(message, "role"), get_field(message, "text")
    if role not in ("function_call", "tool_call"):
        yield {"role": role, "content": value, "name": message.get("name")}
        return
    try:
        given = json.loads(value) if isinstance(value, str) else value
        calls = given if isinstance(given, list) else [given]
        tool_calls = [tool_call(call["name"], call.get("arguments")) for call in calls]
    except ValueError, TypeError, KeyError:
        raise InputError("a function_call's value must be JSON with a `name`") from None
    yield {"role": "assistant", "tool_calls": tool_calls}
