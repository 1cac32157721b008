"""Claude's data export."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from llamamem.records.convert import to_timestamp
from llamamem.transcripts.fields import get_id, to_id
from llamamem.transcripts.formats import anthropic
from llamamem.transcripts.records import Json, Recorded, Skipped, numbered


def conversation(record: Json, place: str) -> Recorded:
    return Recorded(
        place,
        _in_order(list(numbered(place, record.get("chat_messages")))),
        translate,
        user_id=to_id(record.get("account")) or get_id(record, "user"),
        session_id=to_id(record.get("uuid")),
        started=record.get("created_at"),
    )


def translate(message: Json, skipped: Skipped) -> Iterator[Json]:
    for key in ("attachments", "files"):
        if isinstance(files := message.get(key), list) and files:
            skipped["attachment"] += len(files)
    # Where there are blocks, `text` is empty or repeats them with placeholders for the tools.
    blocks = message["content"] if isinstance(message.get("content"), list) else []
    if message.get("text") and not any(isinstance(it, dict) and it.get("text") for it in blocks):
        blocks = [*blocks, message["text"]]
    return anthropic.translate({"role": message.get("sender"), "content": blocks}, skipped)


def _in_order(messages: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """By time. Among messages of one time, each question comes before its answer."""
    try:
        keys = [(to_timestamp(it["created_at"]), it["sender"] != "human") for _, it in messages]
    except KeyError, TypeError, ValueError:  # Reported when the message itself is read.
        return messages
    alternates = all(is_answer == index % 2 for index, (_, is_answer) in enumerate(keys))
    if alternates and all(first[0] <= second[0] for first, second in pairwise(keys)):
        return messages
    seen: Counter[object] = Counter()
    ranks = []
    for time, is_answer in keys:
        seen[time, is_answer] += 1
        ranks.append((time, seen[time, is_answer], is_answer))
    return [messages[index] for index in sorted(range(len(ranks)), key=ranks.__getitem__)]
