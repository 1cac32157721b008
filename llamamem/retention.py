"""Removes expired sessions, and what dead processes left, without being asked.

To know whom to visit, the bookkeeping holds for each user, under a hash, a time before which none
of their sessions was last written. Writes only move the true time later, so no writer has to keep
this up. A user who is not in it yet was created after the users were last listed.
"""

import random
import struct
import time
from itertools import batched

import msgspec

from llamamem.repository.core import Repository
from llamamem.repository.leases import Leases
from llamamem.repository.lists import Change, ListKind
from llamamem.repository.names import BOOKKEEPING, hashed
from llamamem.runtime.worker import Worker

FIRST_SWEEP_SECONDS = 5.0
LONGEST_SWEEP_SECONDS = 3600.0
FIRST_CLEARING_SECONDS = 60.0
# A long sweep saves its progress this often.
SAVE_SECONDS = 30.0
# A user's hash, and their time.
_ENTRY = struct.Struct("<8sd")
ENTRIES_PER_RECORD = 10_000


class LastSweep(msgspec.Struct, frozen=True):
    """What the last sweep for expired sessions found."""

    # When it listed the users.
    listed: float
    # No session was last written before this time.
    oldest: float


KEEPER = f"{BOOKKEEPING}retention"
THE_LAST_SWEEP = ListKind("last-sweep", LastSweep).of()
THE_OLDEST_WRITES = ListKind("oldest-writes", bytes).of()
_LEASE = ("retention",)


class Retention:
    """Sweeps in the background. One process at a time does it for all."""

    def __init__(self, repository: Repository, leases: Leases) -> None:
        self._repository, self._leases = repository, leases
        self._interval = min((repository.ttl or 0) / 2, LONGEST_SWEEP_SECONDS)
        self._expiry: Worker[None] = Worker("removing expired sessions", self._sweep)
        self._clearing: Worker[None] = Worker("clearing dead processes' leases", self._clear)

    @property
    def error(self) -> str | None:
        """Why the last sweep failed, if it did."""
        return self._expiry.last_error

    def start(self) -> None:
        """Schedule the first sweep."""
        self._clearing.schedule(None, FIRST_CLEARING_SECONDS)
        if ttl := self._repository.ttl:
            self._expiry.schedule(None, min(ttl, FIRST_SWEEP_SECONDS))

    def expire_all(self) -> None:
        """Remove every expired session now. It visits only the users who can have one."""
        ttl, started = self._repository.ttl, time.time()
        if ttl is None or self._last_sweep().oldest + ttl > started:
            return
        owners = {_key(owner): owner for owner in self._repository.stored_owners()}
        (_, sweeps), (_, records) = self._repository.read_many(
            KEEPER, [THE_LAST_SWEEP, THE_OLDEST_WRITES]
        )
        known = dict(entry for record in records for entry in _ENTRY.iter_unpack(record))
        last_listed = sweeps[0].listed if sweeps else self._repository.pending_work.origin().created
        oldest = {key: known.get(key, min(last_listed, started)) for key in owners}
        due = [key for key, written in oldest.items() if written + ttl <= started]
        random.shuffle(due)  # So that one damaged user does not always stop it before the others.
        saved = time.monotonic()
        for key in due:
            if self._expiry.closed:
                break
            oldest[key] = self._repository.expire(owners[key]) - ttl
            if time.monotonic() - saved > SAVE_SECONDS:
                self._save(started, oldest)
                saved = time.monotonic()
        self._save(started, oldest)

    def close(self) -> None:
        """Stop, and give a sweep a moment to save its progress."""
        self._clearing.close()
        self._expiry.close(wait=1)

    def _sweep(self, _: None) -> float:
        last, now = self._last_sweep(), time.time()
        is_due = last.oldest + (self._repository.ttl or 0) <= now
        was_just_done = abs(now - last.listed) < self._interval / 2  # By another process.
        if is_due and not was_just_done and self._leases.try_acquire(_LEASE):
            try:
                self.expire_all()
            finally:
                self._leases.release(_LEASE)
        return self._interval

    def _clear(self, _: None) -> float:
        self._leases.clear_dead()
        return LONGEST_SWEEP_SECONDS

    def _last_sweep(self) -> LastSweep:
        if found := self._repository.read(KEEPER, THE_LAST_SWEEP).records:
            return found[0]
        created = self._repository.pending_work.origin().created
        return LastSweep(created, created)

    def _save(self, listed: float, oldest: dict[bytes, float]) -> None:
        """Two sweeps may overwrite each other. Either one's times are safe."""
        entries = (_ENTRY.pack(*entry) for entry in oldest.items())
        records = [b"".join(some) for some in batched(entries, ENTRIES_PER_RECORD, strict=False)]
        sweep = LastSweep(listed, min([listed, *oldest.values()]))
        self._repository.commit(
            KEEPER, Change(THE_LAST_SWEEP, [sweep], 0), Change(THE_OLDEST_WRITES, records, 0)
        )


def _key(owner: str) -> bytes:
    return bytes.fromhex(hashed(owner))[:8]
