"""The units of recall: stored text, cut into pieces small enough to rank and to pack."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from llamamem.privacy.masking import without_secrets
from llamamem.records.derived import Fact, Summary
from llamamem.records.message import MESSAGE_TOKENS, Message
from llamamem.records.prompt_record import Hit, Kind

PASSAGE_TOKENS = 120
# A huge message gets longer passages instead of more, which bounds the cost of embedding it.
MAX_PASSAGES = 100
CHARS_PER_TOKEN = 4

# Each matches up to the last place of its sort, best sort first.
_BREAKS = [re.compile(rf".*(?:{end})", re.DOTALL) for end in (r"[.!?]\s|[\n。！？]", r"\s", r"\W")]


class Replaced(NamedTuple):
    """A fact that is no longer true, and the words that it was read from."""

    text: str
    quote: str
    message_id: str | None


class Passage(msgspec.Struct, frozen=True, gc=False):
    """A piece of a message, or a whole summary or fact."""

    kind: Kind
    session_id: str | None
    source_id: str
    # Of its message in the session; for a summary, of the first message covered. -1 if none.
    position: int
    timestamp: datetime
    text: str
    # An estimate. Counting is left to the few passages that are packed.
    tokens: int
    # Where `text` starts in its source's text.
    start: int = 0
    role: str = ""
    name: str | None = None
    standing: bool = False
    # Of its whole source, in characters.
    source_length: int = 0
    metadata: dict[str, Any] | None = None
    # Of a fact: the earlier facts that it replaced, directly or by way of others.
    replaces: tuple[Replaced, ...] = ()

    @property
    def speaker(self) -> str:
        """The name of who said it, or else their role."""
        return self.name or self.role

    @property
    def indexed_text(self) -> str:
        """Without the speaker's name, which would make all that they said look alike."""
        return f"{self.name}: {self.text}" if self.name and self.kind == "tool" else self.text

    def hit(
        self, score: float, tokens: int, relevance: float, owner: str | None, outdated: bool
    ) -> Hit:
        """This passage as users see it."""
        source = self.kind, self.timestamp, self.session_id, self.speaker, self.source_id
        metadata = self.metadata or {}
        return Hit(
            self.text, score, *source, self.start, tokens, relevance, owner, outdated, metadata
        )


def message_passages(
    messages: Sequence[Message], session_id: str, first_position: int
) -> list[Passage]:
    """The passages of consecutive messages. System messages and blank ones have none."""
    passages = []
    for position, message in enumerate(messages, first_position):
        text, role, name = message.remembered_text, message.role, message.name
        if role == "system" or not text or text.isspace():
            continue
        kind: Kind = "tool" if role == "tool" else "message"
        only_text = len(message.blocks) == 1 and message.blocks[0]["block_type"] == "text"
        tokens = max(1, message.tokens - MESSAGE_TOKENS) if only_text else _estimate(text)
        source = kind, session_id, message.id, position, message.timestamp
        metadata = message.metadata or None
        longest = max(len(text) * PASSAGE_TOKENS // tokens, len(text) // MAX_PASSAGES, 1)
        for start, piece in cut(text, longest):
            share = 1 + tokens * len(piece) // len(text)
            passages.append(
                Passage(*source, piece, share, start, role, name, False, len(text), metadata)
            )
    return passages


def summary_passages(summaries: Iterable[Summary], session_id: str) -> list[Passage]:
    """One passage for each summary that has text."""
    return [
        Passage("summary", session_id, s.id, s.start, s.timestamp, text, _estimate(text))
        for s in summaries
        if (text := without_secrets(s.text))
    ]


def fact_passages(facts: Iterable[Fact], outdated: Iterable[Fact] = ()) -> list[Passage]:
    """One passage for each current fact among `facts`. `outdated` is from `outdated_statements`."""
    replaced: dict[str | None, list[Replaced]] = {}
    for fact in outdated:
        old = Replaced(
            without_secrets(fact.statement), without_secrets(fact.quote), fact.message_id
        )
        replaced.setdefault(fact.superseded_by, []).append(old)
    return [
        Passage(
            "fact",
            fact.session_id,
            fact.id,
            -1 if fact.position is None else fact.position,
            fact.timestamp,
            without_secrets(fact.statement),
            _estimate(fact.statement),
            standing=fact.standing,
            replaces=tuple(replaced.get(fact.id, ())),
        )
        for fact in facts
        if fact.superseded_by is None
    ]


def cut(text: str, longest: int) -> Iterator[tuple[int, str]]:
    """The pieces of `text` that are not blank, with their starts. Cuts prefer sentence ends."""
    start = 0
    while start < len(text):
        stop = start + longest
        if stop < len(text):
            ends = (pattern.match(text, start + longest // 2, stop) for pattern in _BREAKS)
            stop = next((end.end() for end in ends if end), stop)
        if not (piece := text[start:stop]).isspace():
            yield start, piece
        start = stop


def narrowed(passage: Passage, words: Collection[str]) -> Passage:
    """Of a huge message's long passage, the piece that holds the most of `words`."""
    if not passage.role or passage.tokens <= 2 * PASSAGE_TOKENS:
        return passage

    def held(piece: tuple[int, str]) -> int:
        text = piece[1].lower()
        return sum(len(word) for word in words if word in text)

    longest = max(1, len(passage.text) * PASSAGE_TOKENS // passage.tokens)
    start, text = max(cut(passage.text, longest), key=held)
    return replace(passage, text=text, start=passage.start + start, tokens=PASSAGE_TOKENS)


def _estimate(text: str) -> int:
    return 1 + len(text.encode()) // CHARS_PER_TOKEN
