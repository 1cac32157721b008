"""What one prompt held: as items with their text, and as the pointers that are stored."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import msgspec

Kind = Literal["message", "tool", "summary", "fact"]


@dataclass(slots=True, unsafe_hash=True)  # Not frozen: each turn makes a hundred, and that is slow.
class Hit:
    """A piece of a user's memory, as found by a search or placed in a prompt."""

    text: str
    # Its rank among the hits of one search, from 0 to 1. A postprocessor may set another.
    score: float
    kind: Kind
    timestamp: datetime
    session_id: str | None
    # The speaker's name, or else the role. Empty for summaries and facts.
    speaker: str
    # The id of its message, summary or fact, and where `text` starts in that record's text.
    source_id: str
    start: int = 0
    # What it takes in a prompt, with its label.
    tokens: int = 0
    # How well it matches the question, from 0 to 1. Unlike `score`, it compares between searches.
    relevance: float = 0.0
    # The user id of the shared memory that it is from. None if it is the user's own.
    owner: str | None = None
    # True if a fact that was read from it has since been replaced.
    outdated: bool = False
    # Its message's metadata. Do not change it.
    metadata: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, slots=True)
class Recalled:
    """What recall found for one question."""

    # The whole delimited block, ready to send. Empty if nothing was recalled.
    text: str = ""
    tokens: int = 0
    hits: tuple[Hit, ...] = ()
    # The best ones that did not fit.
    missed: tuple[Hit, ...] = ()
    # Why this may be less than the store holds.
    warnings: tuple[str, ...] = ()


class Pointer(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A hit as it is stored: where its text is, without the text."""

    kind: Kind
    source_id: str
    start: int
    stop: int
    score: float
    tokens: int
    relevance: float = 0.0
    owner: str | None = None
    outdated: bool = False


class PromptRecord(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The last prompt of one turn. It holds no text, so erasing a source leaves none here."""

    question_id: str
    reply_id: str
    # Tokens spent on each part of the prompt, and the limits that applied.
    tokens: dict[str, int]
    limits: dict[str, int]
    # The id of each turn's first message, with the turn's tokens.
    turns: tuple[tuple[str, int], ...] = ()
    summary_id: str | None = None
    recalled: tuple[Pointer, ...] = ()
    missed: tuple[Pointer, ...] = ()
    warnings: tuple[str, ...] = ()
