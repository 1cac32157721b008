"""Reads and commits typed records. Nothing else calls the store, so nothing expired is seen."""

import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from llamamem.errors import LlamaMemError
from llamamem.privacy.redaction import Redactor
from llamamem.repository.fence import Fence, announce_erasure, current_fence
from llamamem.repository.lists import (
    DETAILS,
    JOURNAL,
    MESSAGES,
    STATE,
    Change,
    ListId,
    Span,
    Stored,
    parse_list_name,
    stale_note_vectors,
)
from llamamem.repository.names import BOOKKEEPING
from llamamem.repository.pending_work import THE_PROGRESS, PendingWork, brings_work
from llamamem.repository.retrying import until_committed
from llamamem.runtime.cache import Cache
from llamamem.stores.contract import ABSENT, Head, Lists, Read, Version, Write

type Heads = dict[ListId[Any], Head]

THE_JOURNAL = JOURNAL.of()
CACHED_OWNERS = 10_000


class Written(NamedTuple):
    """What one commit of this process did."""

    owner: str
    lists: Collection[ListId[Any]]
    # Text was erased, rewound, edited out or expired.
    is_removal: bool


def last_activity(heads: Heads) -> dict[str, float]:
    """When each session was last written to. Background work and new titles do not count."""
    active: dict[str, float] = {}
    described: dict[str, float] = {}
    for (_, kind, session_id), head in heads.items():
        if session_id is not None and kind in (MESSAGES, STATE):
            active[session_id] = max(head.written, active.get(session_id, 0))
        elif session_id is not None and kind is DETAILS:
            described[session_id] = head.written
    return described | active


class Repository:
    """Every owner's lists. Each user also has a journal, which names the lists as they change."""

    def __init__(
        self, store: Lists, ttl: float | None = None, redactor: Redactor | None = None
    ) -> None:
        self._store, self.ttl, self.redactor = store, ttl, redactor or Redactor()
        self.is_closed = False
        self._listeners: list[Callable[[Written], None]] = []
        self._next_expiry: Cache[str, float] = Cache(CACHED_OWNERS)
        # For each journal epoch: how many erasures had been announced when it was first seen.
        self.erasures_at: Cache[int, int] = Cache(CACHED_OWNERS)
        self.pending_work = PendingWork(self)

    def read[R](
        self, owner: str, list_id: ListId[R], start: int = 0, stop: int | None = None
    ) -> Stored[R]:
        """`records[start:stop]` of one list."""
        return self.read_many(owner, [Span(list_id, start, stop)])[0]

    def read_many(self, owner: str, spans: Iterable[Span | ListId[Any]]) -> list[Stored[Any]]:
        """Several lists or parts of lists, as of one moment."""
        self._prepare(owner)
        wanted = [it if isinstance(it, Span) else Span(it) for it in spans]
        found = self._store.read(owner, [Read(it.name, start, stop) for it, start, stop in wanted])
        return [
            Stored(version, span.list_id.kind.decode(items))
            for span, (version, items) in zip(wanted, found, strict=True)
        ]

    def lists(self, owner: str) -> Heads:
        """The version and the time of the last write of each of an owner's lists."""
        self._prepare(owner)
        return self._heads(owner)

    def owners(self, scope: str = "") -> list[str]:
        """Every user whose owner name starts with `scope`. With a `ttl`, it visits them all."""
        users = sorted(it for it in self.stored_owners() if it.startswith(scope))
        return [owner for owner in users if self.ttl is None or self.lists(owner)]

    def stored_owners(self) -> list[str]:
        """Every user, in one call and in no order. Some may have only expired sessions."""
        self._check_open()
        return [it for it in self._store.users() if not it.startswith(BOOKKEEPING)]

    def commit(
        self,
        owner: str,
        *changes: Change,
        fence: Fence | None = None,
        is_removal: bool = False,
        is_quiet: bool = False,
        journal_epoch: int | None = None,
    ) -> list[Version]:
        """Apply all the changes or none, and return the lists' new versions.

        It raises `Conflict` if a list is not as expected, and `ErasedError` if `fence`, or the
        fence of the turn that is calling, has been crossed. `is_quiet` tells no listener.
        With no fence, `journal_epoch` makes any removal since that epoch a `Conflict`.
        """
        self._prepare(owner)
        asked, changes = len(changes), (*changes, *stale_note_vectors(changes))
        if owner.startswith(BOOKKEEPING):
            return self._store.commit(owner, list(map(_as_write, changes)))
        writes = [_as_write(self._redacted(change)) for change in changes]
        self.pending_work.origin()
        changed = [it.list_id for it in changes if it.records or it.keep is not None]
        now = time.time()
        entries = [b"%b %.6f" % (it.name.encode(), now) for it in changed if it.kind.is_journalled]

        callers_fence = current_fence(self, owner)
        if fence and callers_fence and fence is not callers_fence:
            callers_fence.check()  # A tool has begun a turn of its own, with a newer fence.
        fence = fence or callers_fence

        def commit_with(*more: Change) -> list[Version]:
            def write(epoch: int | None) -> list[Version]:
                journal = Write(JOURNAL.name, entries, expect=epoch)
                return self._store.commit(owner, [*writes, *map(_as_write, more), journal])

            return (fence.guard(write) if fence else write(journal_epoch))[:-1]

        if brings_work(changes):
            versions = self.pending_work.commit_as_pending(owner, fence, commit_with)
        else:
            versions = commit_with()
        if not is_quiet:
            self._tell(Written(owner, changed, is_removal))
        return versions[:asked]

    def changes(
        self, owner: str, since: Version | None
    ) -> tuple[Version, dict[ListId[Any], float] | None]:
        """The lists written since the last call, and when, however many others there are.

        Pass the version that the last call returned. None for the lists means that any of them may
        have changed or gone.
        """
        span = Span(THE_JOURNAL, since.length) if since else THE_JOURNAL.head()
        (journal,) = self.read_many(owner, [span])
        if since is None or journal.version.epoch != since.epoch:
            return journal.version, None
        entries = (entry.decode().partition(" ") for entry in journal.records)
        times = {name: written for name, _, written in entries}
        return journal.version, {parse_list_name(n): float(at or 0) for n, at in times.items()}

    def erase(self, owner: str, session_id: str | None = None) -> Heads:
        """Remove a session's lists, or all of a user's, in one commit. Returns what they were."""
        self._prepare(owner)

        def choose(heads: Heads, journal: Version) -> Heads:
            announce_erasure(self, owner, session_id, journal.epoch)
            return {it: head for it, head in heads.items() if session_id in (None, it.session_id)}

        return self._remove(owner, choose, always=True)

    def erase_parts(
        self, owner: str, changes: Sequence[Change], heads: Heads, journal: Version
    ) -> None:
        """Cut lists in one commit, behind the fence of an erasure. That is no activity of theirs.

        `heads` and `journal` are as the caller found them. Any commit since raises `Conflict`.
        """
        self._prepare(owner)
        cuts = {
            it.list_id: it for it in (*changes, *stale_note_vectors(changes)) if it.list_id in heads
        }
        writes = [
            Write(it.name, it.kind.encode(records), keep, expect, heads[it].written)
            for it, records, keep, expect in cuts.values()
        ]
        emptied = {it for it, cut in cuts.items() if not (cut.keep or cut.records)}
        is_gone = heads.keys() <= {*emptied, THE_JOURNAL, THE_PROGRESS}
        restart = Write(JOURNAL.name, [] if is_gone else [JOURNAL.name.encode()], 0, journal)

        def commit_with(progress: Change) -> list[Version]:
            return self._store.commit(owner, [*writes, _as_write(progress), restart])[:-1]

        announce_erasure(self, owner, None, journal.epoch)
        if is_gone:
            commit_with(Change(THE_PROGRESS, keep=0))
            self.pending_work.forget(owner)
        else:  # Summaries of what was cut are made again.
            self.pending_work.commit_as_pending(owner, None, commit_with)
        self._tell(Written(owner, cuts.keys(), is_removal=True))

    def tidy(self, owner: str) -> None:
        """After a session was emptied: drop its name, and the user if nothing else is left."""
        self._remove(owner, lambda heads, journal: {}, always=True)

    def expire(self, owner: str) -> float:
        """Remove idle sessions. Returns when the next can expire, and costs nothing until then."""
        if (ttl := self.ttl) is None:
            return math.inf
        if (now := time.time()) < (next_expiry := self._next_expiry.get(owner) or 0):
            return next_expiry
        oldest_kept = now

        def choose(heads: Heads, journal: Version) -> Heads:
            nonlocal oldest_kept
            times = last_activity(heads)
            oldest_kept = min((at for at in times.values() if at + ttl > now), default=now)
            return {
                it: head
                for it, head in heads.items()
                if it.session_id is not None and times.get(it.session_id, math.inf) + ttl <= now
            }

        self._remove(owner, choose, always=False)
        self._next_expiry.put(owner, oldest_kept + ttl)
        return oldest_kept + ttl

    def secret(self, owner: str) -> bytes | None:
        """A key for what is kept of this owner outside the store. None without encryption."""
        return self._store.secret(owner)

    def scrub(self) -> None:
        """Clear what is left of removed records from the store's own files, where it can."""
        self._store.scrub()

    def watch(self, listener: Callable[[Written], None]) -> None:
        """Tell `listener` of this process's commits. It runs on the reply path, so it does no I/O.

        This is only a hint: other processes write too, so caches still compare versions.
        """
        self._listeners.append(listener)

    def close(self) -> None:
        """Refuse every later call. Whoever opened the store closes it."""
        self.is_closed = True

    def _check_open(self) -> None:
        if self.is_closed:
            raise LlamaMemError("the engine is closed")

    def _prepare(self, owner: str) -> None:
        self._check_open()
        if self.ttl is not None and not owner.startswith(BOOKKEEPING):
            self.expire(owner)

    def _redacted(self, change: Change) -> Change:
        # Masking changes a message's tokens, so messages are masked before they are placed.
        if not self.redactor or change.list_id.kind is MESSAGES:
            return change
        return change._replace(records=self.redactor.records(change.records))

    def _heads(self, owner: str) -> Heads:
        return {parse_list_name(name): head for name, head in self._store.lists(owner).items()}

    def _tell(self, written: Written) -> None:
        for listener in self._listeners:
            listener(written)

    def _remove(self, owner: str, choose: Callable[[Heads, Version], Heads], always: bool) -> Heads:
        """Remove the chosen lists. With `always`, the journal starts anew even if none is."""

        def attempt() -> tuple[Heads, bool]:
            heads = self._heads(owner)
            journal = heads.pop(THE_JOURNAL, Head(ABSENT, 0)).version
            heads.pop(THE_PROGRESS, None)
            doomed = choose(heads, journal)
            is_gone = len(doomed) == len(heads)
            if doomed or (always and journal.length):
                # The journal names sessions, so it starts anew. Every commit moves it, so its
                # version also proves that no list appeared meanwhile.
                restart = [] if is_gone else [JOURNAL.name.encode()]
                lists = [*doomed, THE_PROGRESS] if is_gone else doomed
                writes = [Write(it.name, keep=0) for it in lists]
                self._store.commit(owner, [*writes, Write(JOURNAL.name, restart, 0, journal)])
            return doomed, is_gone

        removed, is_gone = until_committed(attempt)
        try:
            if is_gone and (removed or always):
                self.pending_work.forget(owner)
        finally:
            if removed:
                self._tell(Written(owner, removed.keys(), is_removal=True))
        return removed


def _as_write(change: Change) -> Write:
    list_id, records, keep, expect = change
    return Write(list_id.name, list_id.kind.encode(records), keep, expect)
