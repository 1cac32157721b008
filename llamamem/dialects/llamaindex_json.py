"""LlamaIndex's `ChatMessage` as JSON, with `blocks` or the older `content`."""

from collections.abc import Iterator

from llamamem.dialects.chat_dicts import Json, Skipped, tool_call


def recognises(message: Json) -> bool:
    """Whether it has a role, and a key that only `ChatMessage` has."""
    return "role" in message and ("blocks" in message or "additional_kwargs" in message)


def translate(message: Json, skipped: Skipped) -> Iterator[Json]:
    """A block's `path` is never opened."""
    extras = message.get("additional_kwargs")
    extras = extras if isinstance(extras, dict) else {}
    blocks = message.get("blocks")
    parts: list[object] = []
    calls = []
    for block in blocks if isinstance(blocks, list) else []:
        match block:
            case {"text": str(text)}:
                parts.append({"type": "text", "text": text})
            case {"block_type": "tool_call", "tool_name": name}:
                calls.append(tool_call(name, block.get("tool_kwargs"), block.get("tool_call_id")))
            case {"block_type": "image", "url": str(url)}:
                parts.append({"type": "image_url", "image_url": url})
            case {"block_type": str(kind)}:
                skipped[kind] += 1
            case _:
                parts.append(block)
    yield {
        "role": message.get("role"),
        "content": parts or message.get("content"),
        "tool_calls": calls or extras.get("tool_calls"),
        **{key: extras.get(key) for key in ("name", "tool_call_id", "function_call")},
        "timestamp": extras.get("timestamp") or extras.get("created_at"),
    }
