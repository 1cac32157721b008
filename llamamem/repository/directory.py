"""A user's sessions as a chat sidebar lists them, with their titles and metadata."""

import threading
from bisect import bisect_left, insort
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import batched, islice
from typing import Any

from msgspec.structs import replace

from llamamem.errors import InputError
from llamamem.records.session_extras import SessionDetails
from llamamem.repository.core import Repository, last_activity
from llamamem.repository.lists import DETAILS, MESSAGES, STATE, Change
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog
from llamamem.runtime.cache import Cache
from llamamem.stores.contract import Version

CACHED_SESSIONS = 100_000
SESSIONS_PER_READ = 200


@dataclass(frozen=True)
class SessionInfo:
    """One session in a listing."""

    session_id: str
    messages: int
    last_active: datetime
    title: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class _Entry:
    active: float
    messages: int = 0
    details: SessionDetails = field(default_factory=SessionDetails)


class _Listing:
    """One user's sessions, as of one version of their journal."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.version: Version | None = None
        self.entries: dict[str, _Entry] = {}
        # (last active, session id), sorted.
        self.order: list[tuple[float, str]] = []

    def put(self, session_id: str, entry: _Entry | None) -> None:
        if old := self.entries.pop(session_id, None):
            del self.order[bisect_left(self.order, (old.active, session_id))]
        if entry:
            self.entries[session_id] = entry
            insort(self.order, (entry.active, session_id))


class SessionDirectory:
    """Lists a user's sessions once, and from then on reads only what their journal names."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._listings: Cache[str, _Listing] = Cache(CACHED_SESSIONS, lambda it: len(it.order) + 10)
        repository.watch(lambda it: self._listings.drop(it.owner) if it.is_removal else None)

    def page(
        self, owner: str, limit: int | None, before: str | None, where: Mapping[str, Any]
    ) -> list[SessionInfo]:
        """The newest `limit` sessions before that one whose metadata match, the newest last."""
        listing = self._listings.get(owner) or _Listing()
        with listing.lock:
            self._refresh(owner, listing)
            stop = len(listing.order)
            if before is not None:
                if before not in listing.entries:
                    raise InputError(f"the user has no session {before[:40]!r}")
                stop = bisect_left(listing.order, (listing.entries[before].active, before))
            newest_first = (listing.order[index][1] for index in reversed(range(stop)))
            entries = ((name, listing.entries[name]) for name in newest_first)
            matching = (it for it in entries if where.items() <= it[1].details.metadata.items())
            found = [_info(*it) for it in islice(matching, limit)]
        self._listings.put(owner, listing)
        return found[::-1]

    def _refresh(self, owner: str, listing: _Listing) -> None:
        version, changed = self._repository.changes(owner, listing.version)
        listing.version = None  # Until it is whole again, since a read may fail.
        if changed is None:
            heads = self._repository.lists(owner)
            listing.entries, listing.order = {}, []
            for session_id, active in sorted(last_activity(heads).items(), key=lambda it: it[1]):
                head = heads.get(MESSAGES.of(session_id))
                listing.put(session_id, _Entry(active, head.version.length if head else 0))
            changed = {it: head.written for it, head in heads.items() if it.kind is DETAILS}
        times: dict[str, float] = {}
        for (_, kind, name), written in changed.items():
            if name is not None and kind in (MESSAGES, STATE, DETAILS):
                known = listing.entries.get(name)
                active = known.active if known and kind is DETAILS else written
                times[name] = max(active, times.get(name, 0))
        for names in batched(times, SESSIONS_PER_READ, strict=False):
            spans = [(MESSAGES.of(it).head(), STATE.of(it).head(), DETAILS.of(it)) for it in names]
            found = self._repository.read_many(owner, [span for row in spans for span in row])
            for name, row in zip(names, batched(found, 3, strict=True), strict=True):
                entry = _Entry(times[name], row[0].version.length, *row[2].records)
                listing.put(name, entry if any(it.version.length for it in row) else None)
        listing.version = version


def _info(session_id: str, entry: _Entry) -> SessionInfo:
    active, details = datetime.fromtimestamp(entry.active, UTC), entry.details
    return SessionInfo(
        session_id, entry.messages, active, details.title, deepcopy(details.metadata)
    )


def details_change(log: SessionLog, edit: Callable[[SessionDetails], SessionDetails]) -> Change:
    """The change that applies `edit` to the session's details as they are now."""
    list_id = DETAILS.of(log.session_id)
    version, records = log.repository.read(log.owner, list_id)
    old = next(iter(records), SessionDetails())
    if (new := edit(old)) == old:
        return Change(list_id, expect=version)
    return Change(list_id, [new] if new != SessionDetails() else [], 0, version)


def derived_title(log: SessionLog, title: str) -> Change:
    """The change that gives the session a title written by a model, unless it has one."""
    return details_change(
        log, lambda old: old if old.title else replace(old, title=title, is_title_derived=True)
    )


def describe(log: SessionLog, title: str | None, metadata: dict[str, Any] | None) -> None:
    """Set the title, and the given keys of the metadata. An empty title or a None removes one."""

    def edit(old: SessionDetails) -> SessionDetails:
        if title is not None:
            old = SessionDetails(title or None, old.metadata)
        merged = old.metadata | (metadata or {})
        return replace(old, metadata={k: v for k, v in merged.items() if v is not None})

    def attempt() -> None:
        change = details_change(log, edit)
        log.repository.commit(log.owner, change)
        if change.keep is not None and not change.records:
            log.repository.tidy(log.owner)

    until_committed(attempt)
