"""What a model derived from a session. Each record covers the messages [start, stop).

The newest record's `stop` is the cursor: work is pending when the session is longer than that.
"""

import hashlib
from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec
from msgspec.structs import replace


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.calls + other.calls,
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
        )


class Batch(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    id: str
    start: int
    stop: int
    usage: Usage = Usage()
    # Why the batch was given up, in words that quote no message.
    failure: str | None = None


class Summary(Batch, frozen=True, omit_defaults=True, kw_only=True):
    # When the batch's last message was said.
    timestamp: datetime
    # This batch alone, for recall. Empty if the batch was skipped or given up.
    text: str = ""
    # The session up to `stop`, to lead the window.
    rolling: str = ""


class Fact(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    id: str
    text: str
    quote: str
    # What it is about. A later fact on the same topic supersedes it.
    topic: str
    timestamp: datetime
    # True if it matters whatever the question is: an allergy, a preferred language.
    standing: bool = False
    # A digest of what it states, which its repeats share.
    gist: str = ""
    # The quoted message, unless the fact was added by hand.
    message_id: str | None = None
    position: int | None = None
    # These two are not stored; `resolve_facts` fills them in.
    session_id: str | None = None
    superseded_by: str | None = None


class FactBatch(Batch, frozen=True, omit_defaults=True, kw_only=True):
    facts: tuple[Fact, ...] = ()
    # How many of the model's claims the user's words did not bear out.
    dropped: int = 0
    # A digest of the session that it was made in, which tells it from a fork's copy.
    origin: str = ""


class FactEdit(msgspec.Struct, frozen=True, omit_defaults=True):
    """A change made by hand. It belongs to the user, not to a session."""

    added: Fact | None = None
    # Ids and digests of removed facts, which keep them from coming back and hold no text.
    removed: tuple[str, ...] = ()


def digest(text: str) -> str:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=9).hexdigest()


def resolve_facts(
    batches: Mapping[str, Sequence[FactBatch]], edits: Sequence[FactEdit]
) -> list[Fact]:
    """A user's facts, oldest first, from each session's batches. History is included.

    Nothing about superseding is stored, so taking a correction away leaves nothing to undo.
    """
    facts: list[Fact] = []
    newest: dict[str, int] = {}
    for fact in stated_facts(batches, edits):
        if (index := newest.get(fact.topic)) is not None:
            if _repeats(fact, facts[index]):
                continue
            facts[index] = replace(facts[index], superseded_by=fact.id)
        newest[fact.topic] = len(facts)
        facts.append(fact)
    return facts


def stated_facts(
    batches: Mapping[str, Sequence[FactBatch]], edits: Sequence[FactEdit]
) -> list[Fact]:
    """Every statement that was not removed, repeats too, in the order in which they were said."""
    removed = removal_marks(edits)
    found = {edit.added.id: edit.added for edit in edits if edit.added}
    for session_id in sorted(batches):
        origin = digest(session_id)
        for batch in batches[session_id]:
            for fact in batch.facts:
                if fact.gist not in removed and (fact.id not in found or batch.origin == origin):
                    found[fact.id] = replace(fact, session_id=session_id)
    return sorted((fact for fact in found.values() if fact.id not in removed), key=when_said)


def removal_marks(edits: Sequence[FactEdit]) -> set[str]:
    return {mark for edit in edits for mark in edit.removed}


def when_said(fact: Fact) -> tuple[datetime, int]:
    return fact.timestamp, fact.position or 0


def _repeats(fact: Fact, current: Fact) -> bool:
    if fact.message_id is None and fact.standing != current.standing:
        return False  # Adding it by hand is how a user changes this.
    return fact.text == current.text or fact.gist == current.gist != ""
