"""A user's facts across all sessions: reading them, and adding or removing one by hand."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from llamamem.distill.claims import MAX_FACT_CHARS, topic_name
from llamamem.distill.gist import gist
from llamamem.errors import InputError
from llamamem.recall.keywords import keyword_ids
from llamamem.records.codec import new_id, storable_text
from llamamem.records.derived import (
    Fact,
    FactBatch,
    FactEdit,
    digest,
    removal_marks,
    resolve_facts,
    stated_facts,
)
from llamamem.repository.core import Repository
from llamamem.repository.lists import FACT_EDITS, FACTS, Change, ListId
from llamamem.repository.retrying import until_committed
from llamamem.runtime.cache import Cache
from llamamem.stores.contract import Version

CACHED_RECORDS = 20_000
EDITS = FACT_EDITS.of()


@dataclass(frozen=True)
class FactLog:
    """All that is stored of a user's facts, as of one version of their journal."""

    batches: dict[str, list[FactBatch]] = field(default_factory=dict)
    edits: list[FactEdit] = field(default_factory=list)
    versions: dict[ListId[Any], Version] = field(default_factory=dict)
    journal: Version | None = None
    # By fact id. It is handed on from one version of the log to the next.
    keyword_cache: dict[str, frozenset[int]] = field(default_factory=dict)

    @cached_property
    def resolved(self) -> list[Fact]:
        """Current and superseded facts, oldest first."""
        return resolve_facts(self.batches, self.edits)

    @property
    def current(self) -> list[Fact]:
        """The facts that nothing has superseded, oldest first."""
        return [fact for fact in self.resolved if fact.superseded_by is None]

    def keywords(self, fact: Fact) -> frozenset[int]:
        """The words by which a fact is matched with others."""
        if fact.id not in self.keyword_cache:
            self.keyword_cache[fact.id] = keywords_of(fact.text)
        return self.keyword_cache[fact.id]

    def without(self, session_id: str, index: int) -> FactLog:
        """The log without one batch, if it has it."""
        batches = self.batches.get(session_id, [])
        kept = {session_id: batches[:index] + batches[index + 1 :]}
        return FactLog(self.batches | kept, self.edits, keyword_cache=self.keyword_cache)


class FactBook:
    """Reads and edits users' facts. After a first reading, it reads only the lists that changed."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._logs: Cache[str, FactLog] = Cache(CACHED_RECORDS, _weight)
        repository.watch(lambda it: self._logs.drop(it.owner) if it.is_removal else None)

    def log(self, owner: str) -> FactLog:
        """The owner's facts as they are now."""
        known = self._logs.get(owner) or FactLog()
        journal, changed = self._repository.changes(owner, known.journal)
        if changed is None:
            known = FactLog()
        written = self._repository.lists(owner) if changed is None else changed
        names: list[ListId[Any]] = [EDITS, *(it for it in written if it.kind is FACTS)]
        edits, *found = stored = self._repository.read_many(owner, names)
        log = FactLog(
            known.batches
            | {
                it.session_id or "": part.records for it, part in zip(names[1:], found, strict=True)
            },
            edits.records,
            known.versions | {it: part.version for it, part in zip(names, stored, strict=True)},
            journal,
            known.keyword_cache,
        )
        self._logs.put(owner, log)
        return log

    def list(self, owner: str, history: bool = False) -> list[Fact]:
        """Current facts, oldest first. `history` adds those that were superseded."""
        log = self.log(owner)
        return log.resolved[:] if history else log.current

    def add(self, owner: str, text: str, topic: str | None = None, standing: bool = False) -> Fact:
        """Add a fact, dated now. It supersedes the current one on `topic`, if there is one.

        With no topic it supersedes nothing, and a superseded fact of that wording holds again.
        """
        fact, log = _by_hand(text, datetime.now(UTC), bool(standing)), self.log(owner)
        same = [old for old in log.resolved if old.gist == fact.gist]
        restores = False
        if topic is not None:
            given, topics = checked_fact(topic, "a topic"), {old.topic for old in log.current}
            fact = replace(fact, topic=given if given in topics else topic_name(given))
        elif current := next((old for old in same if old.superseded_by is None), None):
            fact = replace(fact, topic=current.topic)
        elif same:
            fact = replace(fact, topic=same[-1].topic, standing=fact.standing or same[-1].standing)
            fact, restores = replace(fact, topic=own_topic(fact)), True
        self._repository.commit(owner, Change(EDITS, [FactEdit(fact, restores=restores)]))
        # A repeat is logged but not listed, so the caller gets the fact that is.
        listed = (it for it in reversed(self.log(owner).resolved) if it.topic == fact.topic)
        return next((it for it in listed if it.gist == fact.gist), fact)

    def add_all(self, owner: str, facts: Iterable[tuple[str, datetime | None]]) -> int:
        """Add texts, each with when it was learnt or None for now. Returns how many were new.

        Those that are listed, were superseded or were removed are skipped.
        """
        now, log = datetime.now(UTC), self.log(owner)
        known = removal_marks(log.edits) | {fact.gist for fact in log.resolved}
        given = [_by_hand(text, learnt or now, False) for text, learnt in facts]
        new = {fact.gist: fact for fact in reversed(given) if fact.gist not in known}
        if new:
            edits = [FactEdit(fact) for fact in reversed(new.values())]
            self._repository.commit(owner, Change(EDITS, edits))
        return len(new)

    def remove(self, owner: str, fact_id: str) -> None:
        """Delete a fact with its history and repeats, for good. The messages stay."""

        def attempt() -> None:
            log = self.log(owner)
            stated = stated_facts(log.batches, log.edits)
            topics = {fact.topic for fact in stated if fact.id == fact_id}
            if not topics:
                raise InputError("this user has no fact with that id")
            doomed = _with_history(stated, topics)
            self._repository.commit(owner, *_removal(log, doomed), is_removal=True)

        until_committed(attempt)
        self._repository.scrub()


def checked_fact(text: object, what: str = "a fact") -> str:
    """`text` on one line, or an `InputError` if it cannot be a fact."""
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{what} must be a string that is not blank")
    if len(text) > MAX_FACT_CHARS:
        raise InputError(f"{what} is longer than {MAX_FACT_CHARS} characters")
    return " ".join(storable_text(text).split())


def keywords_of(text: str) -> frozenset[int]:
    """The keywords of a fact, without those that nearly every fact has."""
    return keyword_ids(text) - keyword_ids("the user's said")


def marks(fact: Fact) -> set[str]:
    """What a removed fact is known by, should a model find it again in other words."""
    found = {fact.id, fact.gist, fact.message_id or ""}
    if len(fact.quote.split()) > 2:  # A bare "yes" must not bar every later one.
        found.add(digest(gist(fact.quote)))
    return found - {""}


def own_topic(fact: Fact) -> str:
    """A topic that no other fact has: this one's, with a mark after it."""
    return f"{family_of(fact.topic) or 'other'} ({digest(fact.id)[:8]})"


def family_of(topic: str) -> str:
    """A topic without the mark that `own_topic` adds."""
    return topic.partition(" (")[0]


def _by_hand(text: str, time: datetime, standing: bool) -> Fact:
    text = checked_fact(text)
    fact = Fact(id=new_id(), text=text, quote=text, topic="", timestamp=time, standing=standing)
    return replace(fact, topic=own_topic(fact), gist=gist(text))


def _with_history(stated: Sequence[Fact], topics: set[str]) -> Sequence[Fact]:
    """The statements on these topics, and those that any of them replaced."""
    doomed = []
    for fact in reversed(stated):  # Newest first, so a topic is known before its statements.
        if fact.topic in topics:
            topics = topics.union(fact.also_replaces)
            doomed.append(fact)
    return doomed


def _removal(log: FactLog, doomed: Sequence[Fact]) -> list[Change]:
    ids = {fact.id for fact in doomed}
    edits = [edit for edit in log.edits if not (edit.added and edit.added.id in ids)]
    edits.append(FactEdit(removed=tuple(sorted(set().union(*map(marks, doomed))))))
    changes = [Change(EDITS, edits, 0, log.versions[EDITS])]
    for session_id, batches in log.batches.items():
        name = FACTS.of(session_id)
        kept = [replace(b, facts=tuple(f for f in b.facts if f.id not in ids)) for b in batches]
        if kept != batches:
            changes.append(Change(name, kept, 0, log.versions[name]))
    return changes


def _weight(log: FactLog) -> int:
    return 10 + len(log.edits) + sum(map(len, log.batches.values()))
