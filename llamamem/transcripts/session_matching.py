"""Finds the session that a conversation belongs in, from nothing but what sessions hold.

A conversation may be in the session of its own id, or in one named by a hash of its first k
messages, where k is the first point at which it differed from those already stored. So its
possible sessions are as many as its messages, however many sessions there are.
"""

import hashlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from llamamem.records.message import Message
from llamamem.transcripts.conversations import Conversation, Entry

# The ids of imported messages start with one of these, and no other id does. The second says
# that the message before could not be read, so that a mended file can fill the gap.
IMPORTED, AFTER_GAP = MARKS = "~", "+"
_MINUTE = timedelta(minutes=1)  # Spreadsheets drop the seconds.
_encoder = msgspec.json.Encoder(order="sorted")


class Match(NamedTuple):
    """How a conversation relates to what one session holds."""

    # False if they are different conversations.
    fits: bool
    # For each stored message: its index in the conversation, or None.
    indices: list[int | None]
    # The session has nothing imported beyond the conversation's end.
    is_whole: bool = True

    @property
    def shared(self) -> int:
        """How many messages the two have in common."""
        return len(self.indices) - self.indices.count(None)


def session_names(conversation: Conversation) -> list[str]:
    """The names for its first 1, 2, 3… messages."""
    stem = "imported-" if conversation.session_id is None else f"{conversation.session_id[:200]}~"
    salt = ascii((conversation.user_id, conversation.session_id))
    digest, names = hashlib.blake2b(salt.encode(), digest_size=10), []
    for message, is_timed, _, _ in conversation.entries:
        minute = message.timestamp.timestamp() // 60 if is_timed else None
        digest.update(_encoder.encode((_said(message), minute)))
        names.append(stem + digest.hexdigest())
    return names


def match(entries: Sequence[Entry], stored: Sequence[Message]) -> Match:
    """Turns held live since an earlier import make no difference."""
    indices: list[int | None] = []
    at, is_whole, was_imported = 0, True, False
    # Stored messages may stand in a gap, but only if the two agree again after it.
    in_gap = False
    for message in stored:
        was_imported |= (is_imported := message.id.startswith(MARKS))
        found = _find(entries, at, message)
        if found is not None:
            at, in_gap = found + 1, False
        elif at == len(entries):
            is_whole &= not is_imported
        elif not was_imported or (is_imported and not entries[at].after_gap):
            return Match(False, indices)
        else:
            in_gap |= is_imported
        indices.append(found)
    return Match(at > 0 and not in_gap, indices, is_whole)


def merge(
    entries: Sequence[Entry], stored: Sequence[Message], found: Match, distill: bool
) -> list[Message]:
    """What the session should hold: all that it does, with gaps filled and the rest added."""
    merged: list[Message] = []
    at = 0
    for message, index in zip(stored, found.indices, strict=True):
        if index is not None:
            merged += _marked(entries[at:index], distill)
            at, message = index + 1, replace(message, distill=message.distill or distill)
        merged.append(message)
    return [*merged, *_marked(entries[at:], distill)]


def _find(entries: Sequence[Entry], at: int, stored: Message) -> int | None:
    """Where `stored` is in `entries`: at `at`, or later if it came after a gap."""
    stop = len(entries) if stored.id.startswith(AFTER_GAP) else min(at + 1, len(entries))
    return next((index for index in range(at, stop) if _same(entries[index], stored)), None)


def _same(entry: Entry, stored: Message) -> bool:
    if entry.is_timed and abs(entry.message.timestamp - stored.timestamp) >= _MINUTE:
        return False
    return _said(entry.message) == _said(stored)


def _said(message: Message) -> tuple[object, ...]:
    """Without the ids of calls, which some programs draw anew for each export."""
    blocks = [
        (block["tool_name"], block.get("tool_kwargs")) if "tool_name" in block else block
        for block in message.blocks
    ]
    return message.role, None if message.role == "tool" else message.name, blocks


def _marked(entries: Sequence[Entry], distill: bool) -> Iterator[Message]:
    for message, _, after_gap, _ in entries:
        mark = AFTER_GAP if after_gap else IMPORTED
        yield replace(message, id=mark + message.id, distill=distill)
