"""A user's facts across all sessions: listing them, and adding or removing one by hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from llamamem.distill.claims import MAX_FACT_CHARS, topic_name
from llamamem.distill.topics import own_topic
from llamamem.distill.wording import gist
from llamamem.errors import InputError
from llamamem.records.codec import new_id, storable_text
from llamamem.records.derived import Fact, FactBatch, FactEdit, digest, resolve_facts, stated_facts
from llamamem.repository.core import Repository
from llamamem.repository.lists import (
    FACT_EDITS,
    FACTS,
    Change,
    ListId,
)
from llamamem.repository.retrying import until_committed
from llamamem.stores.contract import Version


@dataclass(frozen=True)
class FactLog:
    """All that is stored of a user's facts, as of one moment."""

    batches: dict[str, list[FactBatch]]
    edits: list[FactEdit]
    versions: dict[ListId[Any], Version]

    @classmethod
    def read(cls, repository: Repository, user_id: str) -> FactLog:
        lists = [it for it in repository.lists(user_id) if it.kind is FACTS]
        names: list[ListId[Any]] = [FACT_EDITS.of(), *lists]
        edits, *found = stored = repository.read_many(user_id, names)
        return cls(
            {it.session_id or "": part.records for it, part in zip(lists, found, strict=True)},
            edits.records,
            {name: part.version for name, part in zip(names, stored, strict=True)},
        )

    def resolved(self) -> list[Fact]:
        return resolve_facts(self.batches, self.edits)

    def current(self) -> list[Fact]:
        return [fact for fact in self.resolved() if fact.superseded_by is None]

    def stated(self) -> list[Fact]:
        return stated_facts(self.batches, self.edits)


def marks(fact: Fact) -> set[str]:
    """What a removed fact is known by, should a model find it again in other words."""
    found = {fact.id, fact.gist, fact.message_id or ""}
    if len(fact.quote.split()) > 2:  # A bare "yes" must not bar every later one.
        found.add(digest(gist(fact.quote)))
    return found - {""}


class FactBook:
    def __init__(self, repository: Repository) -> None:
        self._repository = repository

    def list(self, user_id: str, history: bool = False) -> list[Fact]:
        """Current facts, oldest first. `history` adds those that were superseded."""
        log = FactLog.read(self._repository, user_id)
        return log.resolved() if history else log.current()

    def add(
        self, user_id: str, text: str, topic: str | None = None, standing: bool = False
    ) -> Fact:
        """Add a fact, dated now. It supersedes the current one on `topic`, if there is one."""
        text = _checked(text, "a fact")
        if topic is None:
            same = (fact.topic for fact in self.list(user_id, True) if fact.gist == gist(text))
            topic = next(same, None) or own_topic(text)
        else:
            given, topics = _checked(topic, "a topic"), {fact.topic for fact in self.list(user_id)}
            topic = given if given in topics else topic_name(given)
        fact = Fact(
            id=new_id(),
            text=text,
            quote=text,
            topic=topic,
            timestamp=datetime.now(UTC),
            standing=bool(standing),
            gist=gist(text),
        )
        self._repository.commit(user_id, Change(FACT_EDITS.of(), [FactEdit(added=fact)]))
        # A repeat is logged but not listed, so the caller gets the fact that is.
        listed = (f for f in reversed(self.list(user_id, True)) if f.topic == topic)
        return next((f for f in listed if f.gist == fact.gist), fact)

    def remove(self, user_id: str, fact_id: str) -> None:
        """Delete a fact with its history and repeats, for good. The messages stay."""

        def attempt() -> None:
            log = FactLog.read(self._repository, user_id)
            stated = log.stated()
            topic = next((fact.topic for fact in stated if fact.id == fact_id), None)
            if topic is None:
                raise InputError("this user has no fact with that id")
            self._repository.commit(
                user_id, *_removal(log, [f for f in stated if f.topic == topic]), is_removal=True
            )

        until_committed(attempt)
        self._repository.scrub()


def _removal(log: FactLog, doomed: Sequence[Fact]) -> list[Change]:
    ids = {fact.id for fact in doomed}
    edits = [edit for edit in log.edits if not (edit.added and edit.added.id in ids)]
    edits.append(FactEdit(removed=tuple(sorted(set().union(*map(marks, doomed))))))
    writes = [Change(FACT_EDITS.of(), edits, 0, log.versions[FACT_EDITS.of()])]
    for session_id, batches in log.batches.items():
        name = FACTS.of(session_id)
        kept = [replace(b, facts=tuple(f for f in b.facts if f.id not in ids)) for b in batches]
        if kept != batches:
            writes.append(Change(name, kept, 0, log.versions[name]))
    return writes


def _checked(text: object, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{what} must be a string that is not blank")
    if len(text) > MAX_FACT_CHARS:
        raise InputError(f"{what} is longer than {MAX_FACT_CHARS} characters")
    return " ".join(storable_text(text).split())
