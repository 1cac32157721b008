"""Stored text as it stands in our own prompts: bounded, and unable to pose as anything else."""

import json
from collections.abc import Iterable, Sequence
from datetime import datetime, tzinfo
from typing import NamedTuple

from llamamem.privacy.masking import without_secrets
from llamamem.records.message import Message, Role, arguments_text
from llamamem.records.tokens import count_tokens, first_tokens

_NAME_CHARS = 40


class Said(NamedTuple):
    """A message, as far as summaries and facts may know it."""

    id: str
    position: int
    role: Role
    # The speaker's own name, or the tool's. Empty if there is none.
    name: str
    # In the user's zone.
    time: datetime
    text: str
    # Each tool call's name, and its arguments as JSON.
    calls: tuple[tuple[str, str], ...]

    @property
    def speaker(self) -> str:
        """The role, and the name if there is one."""
        return f"{self.role} {quoted(self.name)}" if self.name else self.role


def read_messages(messages: Sequence[Message], first_position: int, zone: tzinfo) -> list[Said]:
    """All that a background prompt may take from these messages. Nothing else reads their text.

    A message that is stamped in UTC is dated in `zone`. Any other stamp is the user's own.
    """
    found = []
    for position, message in enumerate(messages, first_position):
        text = message.remembered_text.strip()
        calls = tuple(
            (call["tool_name"], without_secrets(arguments_text(call)))
            for call in message.tool_calls
        )
        if message.distill and message.role != "system" and (text or calls):
            name, time = (message.name or "")[:_NAME_CHARS], _local(message.timestamp, zone)
            found.append(Said(message.id, position, message.role, name, time, text, calls))
    return found


def quoted(text: str) -> str:
    """One JSON string on one line. Local servers would read `<|…|>` as a change of speaker."""
    text = without_secrets(text)  # Facts that were added by hand, and old summaries, may hold some.
    return json.dumps(" ".join(text.split()).replace("<|", "< |"), ensure_ascii=False)


def shorten(text: str, limit: int) -> str:
    """The start and end of `text`, in about `limit` tokens."""
    if len(text) <= limit * 16 and count_tokens(text) <= limit:
        return text
    head = first_tokens(text, limit // 2)
    # Cut at spaces, since half a number would pass for a whole one.
    tail = first_tokens(text[-limit * 8 :], limit * 8)
    tail = tail[len(first_tokens(tail, count_tokens(tail) - limit // 2)) :]
    return f"{head.rsplit(' ', 1)[0]} [cut] {tail.split(' ', 1)[-1]}"


def dated(lines: Iterable[tuple[Said, str]]) -> str:
    """The lines, under a heading for each day."""
    result, day = [], None
    for said, line in lines:
        if said.time.date() != day:
            day = said.time.date()
            result.append(f"[{day}]")
        result.append(line)
    return "\n".join(result)


def _local(time: datetime, zone: tzinfo) -> datetime:
    try:
        return time if time.utcoffset() else time.astimezone(zone)
    except OverflowError:  # Off the end of the calendar.
        return time
