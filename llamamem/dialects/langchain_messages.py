"""LangChain's messages, as `messages_to_dict`, `dumpd` and `model_dump` write them."""

from collections.abc import Iterator

from llamamem.dialects.chat_dicts import Json, Skipped, chat_content, kind_of, tool_result
from llamamem.errors import InputError

_ROLES = {"human": "user", "ai": "assistant", "system": "system", "chat": None}
_ROLES |= {"tool": "tool", "function": "tool"}
# Models repeat each of a message's calls as a block of its content.
_CALL_BLOCKS = ("tool_use", "tool_call", "function_call", "custom_tool_call", "invalid_tool_call")


def recognises(message: Json) -> bool:
    """Whether it has one of LangChain's types, in any of the three layouts."""
    return _unwrap(message) is not None


def translate(message: Json, skipped: Skipped) -> Iterator[Json]:
    """Calls whose arguments could not be parsed are kept too, since results answer them."""
    if (unwrapped := _unwrap(message)) is None:
        raise InputError("a LangChain message needs `type` and `data.content`")
    kind, data = unwrapped
    extras = data["additional_kwargs"] if isinstance(data.get("additional_kwargs"), dict) else {}
    content, time = data["content"], extras.get("timestamp") or extras.get("created_at")
    if _ROLES[kind] == "tool":
        result = tool_result(content, data.get("tool_call_id"), data.get("name"), skipped)
        yield {**result, "timestamp": time}
        return
    lists = (data.get(key) for key in ("tool_calls", "invalid_tool_calls"))
    calls = [call for it in lists if isinstance(it, list) for call in it] or extras.get(
        "tool_calls"
    )
    if calls and isinstance(content, list):
        content = [block for block in content if kind_of(block) not in _CALL_BLOCKS]
    yield {
        "role": _ROLES[kind] or data.get("role"),
        "content": chat_content(content or extras.get("refusal"), skipped),
        "name": data.get("name"),
        "tool_calls": calls,
        "function_call": None if calls else extras.get("function_call"),
        "timestamp": time,
    }


def _unwrap(message: Json) -> tuple[str, Json] | None:
    match message:
        case {"lc": _, "id": [*_, str(kind)], "kwargs": dict(data)}:
            data = {"content": "", **data}
        case {"type": str(kind), "data": {"content": _} as data}:
            pass
        case {"type": str(kind), "content": _} as data if not message.get("role"):
            pass
        case _:
            return None
    kind = kind.removesuffix("Chunk").removesuffix("Message").lower()
    return (kind, data) if kind in _ROLES else None
