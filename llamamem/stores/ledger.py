"""Users' lists by their real ids, with a journal of what changed, erasure and expiry."""

import math
import random
import time
from collections.abc import Callable

from llamamem.errors import LlamaMemError
from llamamem.runtime.cache import Cache
from llamamem.stores.contract import Conflict, Head, Lists, Read, Slice, Version, Write
from llamamem.stores.names import (
    JOURNAL,
    MESSAGES,
    PROMPTS,
    STATE,
    decode_id,
    encode_id,
    parse_list_name,
)

Heads = dict[str, Head]


def until_committed[T](attempt: Callable[[], T]) -> T:
    """Repeat a read-then-commit. Each conflict means that another writer succeeded."""
    pause = 0.0
    while True:
        try:
            return attempt()
        except Conflict:
            time.sleep(random.uniform(0, pause))
            pause = min(pause * 2 + 0.001, 0.05)


def last_activity(heads: Heads) -> dict[str, float]:
    """When each session was last written to. Background work does not count."""
    times: dict[str, float] = {}
    for name, head in heads.items():
        kind, session_id = parse_list_name(name)
        if session_id is not None and kind in (MESSAGES, STATE):
            times[session_id] = max(head.written, times.get(session_id, 0))
    return times


class Ledger:
    """Everything above the store reads and writes through here, so nothing expired is seen."""

    def __init__(self, store: Lists, ttl: float | None = None) -> None:
        self.store, self.ttl = store, ttl
        # The engine sets these. They are told of new messages, and of any removal.
        self.on_messages: Callable[[str, str], None] = lambda user_id, session_id: None
        self.on_removal: Callable[[str], None] = lambda user_id: None
        self.closed = False
        # By a hash, so that an erased id is not kept.
        self._removals: Cache[int, float] = Cache(10_000)
        self._next_expiry: Cache[str, float] = Cache(10_000)

    def read(self, user_id: str, *reads: Read) -> list[Slice]:
        self._prepare(user_id)
        return self.store.read(encode_id(user_id), reads)

    def lists(self, user_id: str) -> Heads:
        self._prepare(user_id)
        return self.store.lists(encode_id(user_id))

    def users(self) -> list[str]:
        user_ids = sorted(map(decode_id, self.store.users()))
        return [user_id for user_id in user_ids if self.ttl is None or self.lists(user_id)]

    def commit(self, user_id: str, *writes: Write) -> list[Version]:
        self._prepare(user_id)
        changed = [write.name for write in writes if write.items or write.keep is not None]
        entries = [name.encode() for name in changed if not name.startswith(PROMPTS)]
        versions = self.store.commit(encode_id(user_id), [*writes, Write(JOURNAL, entries)])
        for kind, session_id in map(parse_list_name, changed):
            if kind == MESSAGES and session_id is not None:
                self.on_messages(user_id, session_id)
        return versions[:-1]

    def changes(self, user_id: str, since: Version | None) -> tuple[Version, set[str] | None]:
        """The lists written since the last call, at a cost that ignores how many there are.

        Pass the version that the last call returned. None for the names means that any list may
        have changed or gone.
        """
        read = Read(JOURNAL, since.length) if since else Read(JOURNAL, 0, 0)
        (journal,) = self.read(user_id, read)
        if since is None or journal.version.epoch != since.epoch:
            return journal.version, None
        return journal.version, {name.decode() for name in journal.items}

    def erase(self, user_id: str, session_id: str | None = None) -> Heads:
        """Remove a session's lists, or all of a user's, in one commit. Returns what they were."""
        self._prepare(user_id)
        self._removals.put(hash((user_id, session_id)), time.monotonic())
        sessions = None if session_id is None else {session_id}
        return self._remove(user_id, lambda _: sessions, restarts_journal=True)

    def tidy(self, user_id: str) -> None:
        """After a session was emptied: drop its name, and the user if nothing else is left."""
        self._remove(user_id, lambda _: set(), restarts_journal=True)

    def was_erased(self, user_id: str, session_id: str, since: float) -> bool:
        """Whether this engine has erased the session or its user since that monotonic time."""
        keys = [hash((user_id, scope)) for scope in (None, session_id)]
        return any((self._removals.get(key) or -math.inf) >= since for key in keys)

    def has_removed(self, user_id: str, since: float) -> bool:
        """Whether this engine has removed any of the user's lists since then."""
        return (self._removals.get(hash(user_id)) or -math.inf) >= since

    def next_expiry(self, user_id: str) -> float:
        """No session of the user expires before this time."""
        return math.inf if self.ttl is None else self._next_expiry.get(user_id) or 0

    def expire(self, user_id: str) -> None:
        """Remove the user's idle sessions. Free until the oldest one can have expired."""
        ttl, now = self.ttl, time.time()
        if ttl is None or now < self.next_expiry(user_id):
            return
        kept: list[float] = []

        def idle_sessions(heads: Heads) -> set[str]:
            times = last_activity(heads)
            kept[:] = [written for written in times.values() if written + ttl > now]
            return {session_id for session_id, written in times.items() if written + ttl <= now}

        self._remove(user_id, idle_sessions)
        self._next_expiry.put(user_id, min(kept, default=now) + ttl)

    def _prepare(self, user_id: str) -> None:
        if self.closed:
            raise LlamaMemError("the engine is closed")
        self.expire(user_id)

    def _remove(
        self,
        user_id: str,
        choose: Callable[[Heads], set[str] | None],
        restarts_journal: bool = False,
    ) -> Heads:
        user = encode_id(user_id)

        def attempt() -> Heads:
            heads = self.store.lists(user)
            journal = heads.pop(JOURNAL, None)
            sessions = choose(heads)
            doomed = {
                name: head
                for name, head in heads.items()
                if sessions is None or parse_list_name(name)[1] in sessions
            }
            if journal and (doomed or restarts_journal):
                self._removals.put(hash(user_id), time.monotonic())
                # The journal names sessions, so it starts anew. Every commit moves it, so its
                # version also proves that no list appeared meanwhile.
                restart = [JOURNAL.encode()] if len(doomed) < len(heads) else []
                writes = [Write(name, keep=0) for name in doomed]
                self.store.commit(user, [*writes, Write(JOURNAL, restart, 0, journal.version)])
            return doomed

        removed = until_committed(attempt)
        if removed:
            self.on_removal(user_id)
        return removed
