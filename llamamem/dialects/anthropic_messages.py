"""Anthropic's messages, where calls and results are blocks of the content."""

from collections.abc import Iterator
from itertools import groupby

from llamamem.dialects.chat_dicts import (
    Json,
    Skipped,
    chat_content,
    kind_of,
    tool_call,
    tool_result,
)


def recognises(message: Json) -> bool:
    """Whether it has calls or results. Without them, it reads as an OpenAI message."""
    content = message.get("content")
    return isinstance(content, list) and any(
        kind_of(block) in ("tool_use", "tool_result") for block in content
    )


def translate(message: Json, skipped: Skipped) -> Iterator[Json]:
    """Results sit in a user message, but are not the user's speech, so they come apart."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(content, list):
        yield {"role": role, "content": content}
        return
    for are_results, run in groupby(content, lambda block: kind_of(block) == "tool_result"):
        blocks = list(run)
        if are_results:
            for it in blocks:
                yield tool_result(it.get("content"), it.get("tool_use_id"), it.get("name"), skipped)
            continue
        uses = [block for block in blocks if kind_of(block) == "tool_use"]
        yield {
            "role": role,
            "content": chat_content([it for it in blocks if kind_of(it) != "tool_use"], skipped),
            "tool_calls": [tool_call(it.get("name"), it.get("input"), it.get("id")) for it in uses],
        }
