"""What a model derived from a session. Each record covers the messages [start, stop).

The newest record's `stop` is the cursor: work is pending when the session is longer than that.
"""

import hashlib
import re
from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec
from msgspec.structs import replace


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    """The model calls that a batch took, and their tokens."""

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
    """What every record of background work holds."""

    id: str
    start: int
    stop: int
    usage: Usage = Usage()
    # Why the batch was given up, in words that quote no message.
    failure: str | None = None


class Summary(Batch, frozen=True, omit_defaults=True, kw_only=True):
    """A model's notes on some messages of a session."""

    # When the batch's last message was said.
    timestamp: datetime
    # This batch alone, for recall. Empty if the batch was skipped or given up.
    text: str = ""
    # The session up to `stop`, to lead the window.
    rolling: str = ""


class Fact(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One thing that the user stated, with the words that show it."""

    id: str
    text: str
    quote: str
    # What it is about. A later fact on the same topic supersedes it.
    topic: str
    timestamp: datetime
    # Who it is about: a name, or a relation such as "wife". Empty for a user with no name.
    subject: str = ""
    # The name on the quoted message, where several people share a user id.
    speaker: str = ""
    # True if it matters whatever the question is: an allergy, an instruction on how to answer.
    standing: bool = False
    # Further topics whose facts it supersedes, where one change ended several.
    also_replaces: tuple[str, ...] = ()
    # A digest of what it states, which its repeats share.
    gist: str = ""
    # The quoted message, unless the fact was added by hand.
    message_id: str | None = None
    position: int | None = None
    # These two are not stored; `resolve_facts` fills them in.
    session_id: str | None = None
    superseded_by: str | None = None

    @property
    def statement(self) -> str:
        """The text, led by a name if it does not say whose fact it is."""
        person = self.speaker or (self.subject if self.subject[:1].isupper() else "")
        return self.text if self.names(person) else f"{person}: {self.text}"

    def names(self, person: str) -> bool:
        """Whether the text holds that name as a whole word."""
        pattern = rf"(?<![a-z]){re.escape(person.casefold())}(?![a-z])"
        return not person or bool(re.search(pattern, self.text.casefold()))


class FactBatch(Batch, frozen=True, omit_defaults=True, kw_only=True):
    """What one reading of some messages for facts gave."""

    facts: tuple[Fact, ...] = ()
    # How many of the model's claims the user's words did not bear out.
    dropped: int = 0
    # A digest of the session that it was made in, which tells it from a fork's copy.
    origin: str = ""
    # What was done in the session so far, and what is still open.
    recap: Summary | None = None

    def up_to(self, keep: int) -> FactBatch:
        """What is left of this batch when its session is cut to `keep` messages."""
        facts = tuple(fact for fact in self.facts if (fact.position or 0) < keep)
        if self.recap and self.stop > keep:
            # Its facts stay, but its messages count as unread, so that the recap is made again.
            return replace(self, stop=self.start, facts=facts, recap=None)
        return replace(self, stop=min(self.stop, keep), facts=facts)


class FactEdit(msgspec.Struct, frozen=True, omit_defaults=True):
    """A change made by hand. It belongs to the user, not to a session."""

    added: Fact | None = None
    # Ids and digests of removed facts, which keep them from coming back and hold no text.
    removed: tuple[str, ...] = ()
    # True if `added` was wrongly superseded. Its earlier statements then move to its new topic.
    restores: bool = False


def digest(text: str) -> str:
    """A short hash, to know a text by without keeping it."""
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=9).hexdigest()


def recap_of(batches: Sequence[FactBatch]) -> Summary | None:
    """The newest recap among one session's batches."""
    return next((batch.recap for batch in reversed(batches) if batch.recap), None)


def resolve_facts(
    batches: Mapping[str, Sequence[FactBatch]], edits: Sequence[FactEdit]
) -> list[Fact]:
    """A user's facts, oldest first, from each session's batches. History is included.

    A replaced fact is not changed in the store, so taking a correction away leaves nothing to undo.
    """
    return [first for first, *_ in _with_repeats(stated_facts(batches, edits))]


def outdated_statements(
    batches: Mapping[str, Sequence[FactBatch]], edits: Sequence[FactEdit]
) -> list[Fact]:
    """Each replaced fact and its repeats, with `superseded_by` set to the fact that holds now."""
    holds_now: dict[str, str] = {}
    outdated = []
    for first, *repeats in reversed(_with_repeats(stated_facts(batches, edits))):
        if first.superseded_by:
            holds_now[first.id] = current = holds_now.get(first.superseded_by, first.superseded_by)
            outdated += [replace(fact, superseded_by=current) for fact in (first, *repeats)]
    return outdated


def stated_facts(
    batches: Mapping[str, Sequence[FactBatch]], edits: Sequence[FactEdit]
) -> list[Fact]:
    """Every statement that was not removed, repeats too, in the order in which they were said."""
    removed = removal_marks(edits)
    found = {edit.added.id: edit.added for edit in edits if edit.added}
    times = {fact.id: fact.timestamp for fact in found.values()}
    restored = {edit.added.gist: edit.added.topic for edit in edits if edit.added and edit.restores}
    for session_id in sorted(batches):
        origin, latest = digest(session_id), None
        for batch in batches[session_id]:
            for fact in batch.facts:
                # Within a session, position decides: the clocks of its writers may differ.
                latest = max(latest or fact.timestamp, fact.timestamp)
                if fact.gist not in removed and (fact.id not in found or batch.origin == origin):
                    found[fact.id], times[fact.id] = replace(fact, session_id=session_id), latest
    kept = [
        replace(fact, topic=restored[fact.gist]) if fact.gist in restored else fact
        for fact in found.values()
        if fact.id not in removed
    ]
    return sorted(kept, key=lambda fact: (times[fact.id], fact.position or 0))


def removal_marks(edits: Sequence[FactEdit]) -> set[str]:
    """The ids and digests of all the facts that were removed by hand."""
    return {mark for edit in edits for mark in edit.removed}


def _with_repeats(stated: Sequence[Fact]) -> list[list[Fact]]:
    """Each fact, with `superseded_by` filled in, followed by the statements that repeat it."""
    groups: list[list[Fact]] = []
    current: dict[str, list[Fact]] = {}
    for fact in stated:
        if (group := current.get(fact.topic)) and _repeats(fact, group[0]):
            group.append(fact)
            continue
        for topic in (fact.topic, *fact.also_replaces):
            if group := current.pop(topic, None):
                group[0] = replace(group[0], superseded_by=fact.id)
        current[fact.topic] = [fact]
        groups.append(current[fact.topic])
    return groups


def _repeats(fact: Fact, current: Fact) -> bool:
    if fact.message_id is None and fact.standing != current.standing:
        return False  # Adding it by hand is how a user changes this.
    return fact.statement == current.statement or fact.gist == current.gist != ""
