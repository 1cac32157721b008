"""The newest records of a session: how many a window needs, and the order in which they read."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from llamamem.records.message import Message
from llamamem.records.turns import in_turn_order
from llamamem.stores.contract import ABSENT, Version

# How far back to look for the questions that opened the newest turns.
MAX_TURN_MESSAGES = 2000


class Tail(NamedTuple):
    """The newest messages of a session at one version, in the order in which they were stored."""

    version: Version = ABSENT
    messages: Sequence[Message] = ()

    @property
    def start(self) -> int:
        """The position of `messages[0]` in the session."""
        return self.version.length - len(self.messages)

    @property
    def end_offset(self) -> int:
        """The tokens in the whole session."""
        return self.messages[-1].end_offset if self.messages else 0

    @property
    def history(self) -> Sequence[Message]:
        """The messages with each turn in one piece."""
        return in_turn_order(self.messages)


def place(messages: Sequence[Message], offset: int) -> list[Message]:
    """`messages` with their offsets set, for a session that has `offset` tokens before them."""
    placed = []
    for message in messages:
        placed.append(replace(message, offset=offset))
        offset += message.tokens
    return placed


def first_needed(messages: Sequence[Message], tokens: int) -> int | None:
    """Where the last `tokens` tokens and the two newest turns start. None if that is earlier."""
    if not messages:
        return None
    first = bisect_left(messages, messages[-1].end_offset - tokens, key=attrgetter("offset")) - 1
    newest_first = range(len(messages) - 1, -1, -1)[:MAX_TURN_MESSAGES]
    questions = (i for i in newest_first if messages[i].role == "user")
    question = next(islice(questions, 1, None), None)
    if first < 0 or (question is None and len(messages) < MAX_TURN_MESSAGES):
        return None
    return with_whole_turns(
        messages, min(first, newest_first[-1] if question is None else question)
    )


def with_whole_turns(messages: Sequence[Message], first: int) -> int | None:
    """`first`, moved back to the question of each turn that was taken up again after it."""
    wanted = {it.turn for it in messages[first:] if it.turn and not it.in_place}
    if not wanted:
        return first
    found = {it.id: index for index, it in enumerate(messages) if it.id in wanted}
    return min(first, *found.values()) if len(found) == len(wanted) else None
