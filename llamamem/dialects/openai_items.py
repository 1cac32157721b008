"""OpenAI's chat messages, the items of its Responses API, and whole replies of either API."""

from collections.abc import Iterator
from typing import Any

from llamamem.dialects.chat_dicts import (
    CALL_KEYS,
    Json,
    Skipped,
    chat_content,
    kind_of,
    tool_call,
    tool_result,
)
from llamamem.errors import InputError

# The endings of the types of Responses items, other than messages.
_ITEMS = ("_call", "_call_output", "_search_output", "reasoning", "compaction", "item_reference")
_MCP_ITEMS = ("mcp_list_tools", "mcp_approval_request", "mcp_approval_response")


def recognises(message: Json) -> bool:
    """Whether it is a Responses item or a whole reply. Chat messages need no recognising."""
    match message:
        case {"object": "response"} | {"choices": [{"message": dict()}, *_]}:
            return True
    return kind_of(message).endswith(_ITEMS + _MCP_ITEMS) and not message.get("role")


def translate(message: Json, skipped: Skipped) -> Iterator[Json]:
    """Items for thoughts, and for the tools that OpenAI runs itself, give no message."""
    call_id = message.get("call_id") or message.get("id")
    match message:
        case {"choices": [{"message": dict(reply)}, *_]}:
            yield from translate(reply, skipped)
        case {"output": list(items)} if not message.keys() & {"type", "role"}:
            for item in items:
                if not isinstance(item, dict):
                    raise InputError("a response's `output` is a list of items")
                yield from translate(item, skipped)
        case {"type": "function_call" | "mcp_call" | "custom_tool_call" as kind, "name": name}:
            arguments = message.get("arguments", {"input": message.get("input")})
            yield {"role": "assistant", "tool_calls": [tool_call(name, arguments, call_id)]}
            if kind == "mcp_call":
                yield tool_result(
                    message.get("output") or message.get("error"), call_id, name, skipped
                )
        case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
            yield tool_result(output, message.get("call_id"), None, skipped)
        case {"type": "function_call" | "function_call_output" as kind} if "role" not in message:
            raise InputError(f"a {kind} needs `{'name' if kind == 'function_call' else 'output'}`")
        case {"type": str(kind)} if recognises(message):
            skipped[kind] += 1
        case _:
            yield _chat_message(message, skipped)


def _chat_message(message: Json, skipped: Skipped) -> Json:
    if message.get("reasoning_content"):
        skipped["thinking"] += 1
    chat = {key: message[key] for key in (*CALL_KEYS, "name", "tool_call_id") if key in message}
    match message:
        case {"content": None, "audio": {"transcript": str(spoken)}}:
            chat["content"] = spoken
        case {"content": content}:
            chat["content"] = chat_content(content, skipped)
    if isinstance(calls := chat.get("tool_calls"), list):
        chat["tool_calls"] = list(map(_as_function_call, calls))
    return {"role": message.get("role"), **chat}


def _as_function_call(call: Any) -> object:
    """A custom tool takes free text, but providers accept only an object as arguments."""
    match call:
        case {"custom": {"name": name, "input": text}}:
            return tool_call(name, {"input": text}, call.get("id"))
    return call
