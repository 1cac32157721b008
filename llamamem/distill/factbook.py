"""A user's facts across all sessions: listing them, and adding or removing one by hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from llamamem.distill.claims import MAX_FACT_CHARS, topic_name
from llamamem.distill.topics import own_topic
from llamamem.distill.wording import gist
from llamamem.errors import InputError
from llamamem.records.codec import decode, encode, new_id, storable_text
from llamamem.records.derived import Fact, FactBatch, FactEdit, digest, resolve_facts, stated_facts
from llamamem.stores.contract import Read, Version, Write
from llamamem.stores.ledger import Ledger, until_committed
from llamamem.stores.names import FACT_EDITS, FACTS, check_id, list_name, parse_list_name


@dataclass(frozen=True)
class FactLog:
    """All that is stored of a user's facts, as of one moment."""

    batches: dict[str, list[FactBatch]]
    edits: list[FactEdit]
    versions: dict[str, Version]

    @classmethod
    def read(cls, ledger: Ledger, user_id: str) -> FactLog:
        check_id(user_id, "user_id")
        parsed = map(parse_list_name, ledger.lists(user_id))
        sessions = [session for kind, session in parsed if kind == FACTS and session is not None]
        names = [FACT_EDITS, *(list_name(FACTS, session) for session in sessions)]
        edits, *found = slices = ledger.read(user_id, *map(Read, names))
        return cls(
            {s: decode(part.items, FactBatch) for s, part in zip(sessions, found, strict=True)},
            decode(edits.items, FactEdit),
            {name: part.version for name, part in zip(names, slices, strict=True)},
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
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def list(self, user_id: str, history: bool = False) -> list[Fact]:
        """Current facts, oldest first. `history` adds those that were superseded."""
        log = FactLog.read(self._ledger, user_id)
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
        self._ledger.commit(user_id, Write(FACT_EDITS, [encode(FactEdit(added=fact))]))
        # A repeat is logged but not listed, so the caller gets the fact that is.
        listed = (f for f in reversed(self.list(user_id, True)) if f.topic == topic)
        return next((f for f in listed if f.gist == fact.gist), fact)

    def remove(self, user_id: str, fact_id: str) -> None:
        """Delete a fact with its history and repeats, for good. The messages stay."""

        def attempt() -> None:
            log = FactLog.read(self._ledger, user_id)
            stated = log.stated()
            topic = next((fact.topic for fact in stated if fact.id == fact_id), None)
            if topic is None:
                raise InputError("this user has no fact with that id")
            self._ledger.commit(user_id, *_removal(log, [f for f in stated if f.topic == topic]))

        until_committed(attempt)
        self._ledger.on_removal(user_id)
        self._ledger.store.scrub()


def _removal(log: FactLog, doomed: Sequence[Fact]) -> list[Write]:
    ids = {fact.id for fact in doomed}
    edits = [edit for edit in log.edits if not (edit.added and edit.added.id in ids)]
    edits.append(FactEdit(removed=tuple(sorted(set().union(*map(marks, doomed))))))
    writes = [Write(FACT_EDITS, list(map(encode, edits)), 0, log.versions[FACT_EDITS])]
    for session_id, batches in log.batches.items():
        name = list_name(FACTS, session_id)
        kept = [replace(b, facts=tuple(f for f in b.facts if f.id not in ids)) for b in batches]
        if kept != batches:
            writes.append(Write(name, list(map(encode, kept)), 0, log.versions[name]))
    return writes


def _checked(text: object, what: str) -> str:
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{what} must be a string that is not blank")
    if len(text) > MAX_FACT_CHARS:
        raise InputError(f"{what} is longer than {MAX_FACT_CHARS} characters")
    return " ".join(storable_text(text).split())
