"""One user's passages, with what ranking needs to know of each as numpy columns."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import count
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from llamamem.recall.cues import (
    CONSENT,
    READ_CHARS,
    Cues,
    asks,
    cues_in,
    is_bare_answer,
    may_tell_of_change,
)
from llamamem.recall.languages import ENGLISH, language_of, plain_words
from llamamem.recall.outdated import Revisions
from llamamem.recall.passages import PASSAGE_TOKENS, Passage
from llamamem.records.prompt_record import Kind

Mask = NDArray[np.bool_]
Rows = NDArray[np.intp]
Scores = NDArray[np.float32]

KINDS: tuple[Kind, ...] = get_args(Kind)
MESSAGE, TOOL, SUMMARY, FACT = range(len(KINDS))
NO_ROW = -1
# After a silence of this length, a session's next message starts a new conversation.
PAUSE_SECONDS = 8 * 3600
# A user writes English unless more than this share of their passages are in other languages.
FOREIGN_SHARE = 0.25
# So many answers such as "Yes, please" may come between a request and its outcome.
MAX_CONFIRMATIONS = 5

_ONLY_READS = re.compile(
    r"(?i:get|list|search|find|look|read|fetch|query|check|calculate|think|retrieve)"
)
_FAILED = re.compile(r"\W*error\b", re.IGNORECASE)
_FIRST_WORD = re.compile(r"\W*(\w*)")

_COLUMNS = np.dtype(
    [
        ("kind", "i1"),
        ("current", "?"),
        ("standing", "?"),
        ("session", "i4"),
        ("position", "i4"),
        ("time", "f8"),
        ("tokens", "i4"),
        # The message rows before and after it in its session.
        ("previous", "i4"),
        ("next", "i4"),
        # Each of these is a number that a group of rows shares: those with the same speaker, the
        # same speaker and text, the same source, and the same conversation.
        ("speaker", "i4"),
        ("line", "i4"),
        ("source", "i4"),
        ("conversation", "i4"),
        ("is_user", "?"),
        # It is known to be in a language other than English.
        ("foreign", "?"),
        # It is the result of a tool that changes something, or the reply after that result.
        ("outcome", "?"),
        ("share_of_source", "f4"),
        *[(cue, "f4") for cue in Cues._fields],
    ],
    align=True,
)


@dataclass(frozen=True, kw_only=True)
class SearchFilter:
    """Which passages a search may return. `since` is inclusive, and `until` is not."""

    session_id: str | None = None
    kinds: Collection[Kind] | None = None
    since: datetime | None = None
    until: datetime | None = None
    # The message's metadata must hold each of these keys, with an equal value.
    where: Mapping[str, Any] | None = None


@dataclass(slots=True)
class Sitting:
    """The messages of one session that follow each other without a long pause."""

    session: int
    first_row: int
    # POSIX times of its earliest and latest messages.
    start: float
    end: float


@dataclass(slots=True)
class _SessionEnd:
    """What is remembered of a session so far, to describe its next rows."""

    conversations: list[Sitting] = field(default_factory=list)
    last_message: int = NO_ROW
    # The first row of each of the user's messages.
    requests: list[int] = field(default_factory=list)
    # Whether a tool has acted since the last message.
    has_acted: bool = False
    # The id of the last message or tool result that was an outcome.
    outcome_id: str = ""


class PassageTable:
    """Rows are only ever added, so a row's number stays. Do not change it while it is read."""

    def __init__(self, passages: Iterable[Passage] = ()) -> None:
        self.passages: list[Passage] = []
        self.sessions: dict[str | None, int] = {}
        self.conversations: list[Sitting] = []
        self.facts: dict[Passage, int] = {}
        self._recaps: dict[Passage, int] = {}
        # From a bare answer's row to its question's, and back.
        self.partners: dict[int, int] = {}
        # From an outcome's row to the row of the request that led to it.
        self.requests: dict[int, int] = {}
        self.revisions = Revisions(self.passages)
        self.speakers: dict[str, int] = {}
        # The speakers who have names, by their first names in lower case.
        self.first_names: dict[str, str] = {}
        self.years: set[int] = set()
        # How many message passages are in each language, where that can be told.
        self.languages: Counter[str] = Counter()
        # The tokens of each line that a prompt has held. Kept here, so that erasure drops it too.
        self.counted: dict[str, int] = {}
        self._lines: dict[tuple[str, str], int] = {}
        self._sources: dict[tuple[int, str], int] = {}
        self._ends: list[_SessionEnd] = []
        self._spare = self.columns = np.empty(0, _COLUMNS)
        self.extend(passages)

    def __len__(self) -> int:
        return len(self.passages)

    @property
    def is_english(self) -> bool:
        """Whether an embedding model for English will do for this user."""
        return self.languages[ENGLISH] >= (1 - FOREIGN_SHARE) * self.languages.total()

    @property
    def has_foreign_text(self) -> bool:
        """Whether any message is known to be in another language than English."""
        return self.languages.total() > self.languages[ENGLISH]

    def extend(self, passages: Iterable[Passage]) -> None:
        """Add passages. Sessions may interleave, but each one's messages must come in order."""
        first = len(self)
        self.passages += passages
        added = [self._describe(row) for row in range(first, len(self))]
        if len(self) >= len(self._spare):
            self._spare = np.resize(self._spare, len(self) * 5 // 4 + 16)
            self._spare[["previous", "next"]][NO_ROW] = (
                NO_ROW,
                NO_ROW,
            )  # So that a walk stays there.
        self.columns = self._spare[: len(self)]
        self.columns[first:] = added
        previous = self.columns["previous"][first:]
        (linked,) = np.nonzero(previous != NO_ROW)
        self.columns["next"][previous[linked]] = linked + first

    def set_facts(self, facts: Sequence[Passage]) -> None:
        """Make these the only facts. Rows of other facts stay, but are never found."""
        self._replace(self.facts, facts)
        self.revisions.set_facts(self.facts.values())

    def set_recaps(self, recaps: Sequence[Passage]) -> None:
        """Make these the only summaries of whole sessions, which change as the sessions grow."""
        self._replace(self._recaps, recaps)

    def mask(self, only: SearchFilter | None = None) -> Mask:
        """The current rows that pass the filter."""
        columns = self.columns
        mask: Mask = columns["current"].copy()
        if only is None:
            return mask
        if only.session_id is not None:
            mask &= columns["session"] == self.sessions.get(only.session_id, -1)
        if only.kinds is not None:
            mask &= np.array([kind in only.kinds for kind in KINDS])[columns["kind"]]
        if only.since:
            mask &= columns["time"] >= only.since.timestamp()
        if only.until:
            mask &= columns["time"] < only.until.timestamp()
        if only.where:
            wanted = only.where.items()
            held = (it.metadata and wanted <= it.metadata.items() for it in self.passages)
            mask &= np.fromiter(map(bool, held), bool, len(self))
        return mask

    def walk(self, rows: Rows, direction: Literal["previous", "next"], steps: int) -> Rows:
        """The message rows 1 to `steps` steps away from each of `rows`, one line for each step."""
        links, path = self._spare[direction], np.empty((steps, len(rows)), np.intp)
        for step in range(steps):
            path[step] = links[rows]
            rows = path[step]
        return path

    def lines_of(self, text: str) -> Rows:
        """The `line` of each speaker who has said exactly `text`."""
        lines = (self._lines.get((speaker, text)) for speaker in self.speakers)
        return np.array([line for line in lines if line is not None], np.intp)

    def _replace(self, rows: dict[Passage, int], passages: Sequence[Passage]) -> None:
        for gone in rows.keys() - set(passages):
            self.columns["current"][rows.pop(gone)] = False
        new = [passage for passage in passages if passage not in rows]
        rows.update(zip(new, count(len(self)), strict=False))
        self.extend(new)

    def _describe(self, row: int) -> tuple[object, ...]:
        passage = self.passages[row]
        session = self.sessions.setdefault(passage.session_id, len(self.sessions))
        if session == len(self._ends):
            self._ends.append(_SessionEnd())
        end, speaker, time = self._ends[session], passage.speaker, passage.timestamp.timestamp()
        self.years.add(passage.timestamp.year)
        text = passage.text[:READ_CHARS]
        words = plain_words(text)
        language = None if passage.kind == "tool" else language_of(text, words)
        previous = NO_ROW
        if passage.kind == "message":
            previous, end.last_message = end.last_message, row
            self._note_message(row, previous, language)
            if passage.role == "user" and may_tell_of_change(text, words):
                self.revisions.note(row)
        is_cut = passage.source_length > len(passage.text)
        return (
            KINDS.index(passage.kind),
            True,
            passage.standing,
            session,
            passage.position,
            time,
            min(passage.tokens, 2 * PASSAGE_TOKENS),
            previous,
            NO_ROW,
            self.speakers.setdefault(speaker, len(self.speakers)),
            self._lines.setdefault((speaker or passage.kind, passage.text), row),
            self._sources.setdefault((session, passage.source_id), row) if is_cut else row,
            self._conversation_of(row, session, time),
            passage.role == "user",
            language not in (None, ENGLISH),
            self._follow_actions(row, end),
            len(passage.text) / passage.source_length if is_cut else 1,
            *cues_in(text, words),
        )

    def _note_message(self, row: int, previous: int, language: str | None) -> None:
        passage = self.passages[row]
        if language:
            self.languages[language] += 1
        if passage.name:
            self.first_names[passage.name.partition(" ")[0].lower()] = passage.name
        if previous != NO_ROW and _answers_barely(passage, self.passages[previous]):
            self.partners |= {row: previous, previous: row}

    def _conversation_of(self, row: int, session: int, time: float) -> int:
        """The first row of the conversation that `row` belongs to, which it may start."""
        earlier = self._ends[session].conversations
        if not self.passages[row].role:  # A summary or fact joins the conversation that it is from.
            return next((it.first_row for it in reversed(earlier) if it.start <= time), row)
        if not earlier or time > earlier[-1].end + PAUSE_SECONDS:
            earlier.append(Sitting(session, row, time, time))
            self.conversations.append(earlier[-1])
        last = earlier[-1]
        last.start, last.end = min(last.start, time), max(last.end, time)
        return last.first_row

    def _follow_actions(self, row: int, end: _SessionEnd) -> bool:
        """Keep track of the user's request and what was done about it. Is `row` an outcome?"""
        passage = self.passages[row]
        if passage.role == "user":
            end.has_acted = False
            if not passage.start:
                end.requests.append(row)
        elif passage.role == "tool" and not passage.start:
            if not (_ONLY_READS.match(passage.name or "") or _FAILED.match(passage.text)):
                end.has_acted, end.outcome_id = True, passage.source_id
        elif passage.role == "assistant" and end.has_acted:
            end.has_acted, end.outcome_id = False, passage.source_id
        is_outcome = passage.source_id == end.outcome_id
        if is_outcome and end.requests:
            recent = end.requests[: -MAX_CONFIRMATIONS - 2 : -1]
            asking = (it for it in recent if not _only_agrees(self.passages[it].text))
            self.requests[row] = next(asking, recent[0])
        return is_outcome


def _answers_barely(passage: Passage, before: Passage) -> bool:
    return (
        len(passage.text) == passage.source_length
        and is_bare_answer(passage.text)
        and passage.speaker != before.speaker
        and asks(before.text)
    )


def _only_agrees(text: str) -> bool:
    first_word = _FIRST_WORD.match(text)
    return is_bare_answer(text) or bool(first_word and first_word[1].lower() in CONSENT)
