"""Lets one process at a time work on something, and another take over when that one has died.

A lease only saves work and waiting. Safety never rests on it, but on versioned commits.
"""

import asyncio
import threading
import time
from contextlib import suppress

import msgspec

from llamamem.errors import LlamaMemError
from llamamem.records.codec import new_id
from llamamem.repository.core import Repository
from llamamem.repository.lists import Change, ListId, ListKind
from llamamem.repository.names import BOOKKEEPING, hashed, shard
from llamamem.runtime.cache import Cache
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.pools import QUICK
from llamamem.stores.contract import ABSENT, Conflict, Version

BEAT_SECONDS = 2.0
# A holder is dead once it has been watched this long without a beat. No clocks are compared.
SILENCE_SECONDS = 10.0
# Or at once, if its last sign of life is older than any two clocks differ.
LONG_DEAD_SECONDS = 300.0
LONGEST_POLL_SECONDS = 0.25


class SignOfLife(msgspec.Struct, frozen=True):
    """A lease, or a heartbeat."""

    process: str
    time: float


LEASES = ListKind("lease", SignOfLife)
HEARTBEATS = ListKind("heartbeat", SignOfLife)
PROCESSES = f"{BOOKKEEPING}processes"

type LeaseKey = tuple[str, ...]


class Leases:
    """This process's leases. One heartbeat serves them all, and only runs while any is held."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        # Others' leases: what was last seen of each, and since when.
        self._watched: Cache[str, tuple[tuple[Version, Version], float]] = Cache(10_000)
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """A child holds none of its parent's leases."""
        self._process = new_id()
        self._lock = threading.Lock()
        # None while a lease is being taken.
        self._held: dict[str, Version | None] = {}
        # Those that the store was too unwell to release.
        self._unreleased: dict[str, Version] = {}
        self._is_beating = False

    def try_acquire(self, key: LeaseKey) -> bool:
        """Take the lease unless a live process, this one included, holds it."""
        name = hashed(*key)
        with self._lock:
            if name in self._held:
                return False
            self._held[name] = None
        version = None
        try:
            version = self._take(name)
        finally:
            with self._lock:
                if version is None:
                    del self._held[name]
                else:
                    self._held[name] = version
                    self._start_beating()
        return version is not None

    async def acquire(self, key: LeaseKey) -> None:
        """Wait for the lease, without holding a thread."""
        pause = 0.005
        while True:
            attempt = QUICK.submit(self.try_acquire, key)
            try:
                if await asyncio.wrap_future(attempt):
                    return
            except asyncio.CancelledError:
                attempt.add_done_callback(
                    lambda done: (
                        not (done.cancelled() or done.exception())
                        and done.result()
                        and QUICK.submit(self.release, key)
                    )
                )
                raise
            await asyncio.sleep(pause)
            pause = min(pause * 2, LONGEST_POLL_SECONDS)

    def release(self, key: LeaseKey) -> None:
        """Give the lease up. If the store is down, that is done once it is back."""
        self._release(hashed(*key))

    def close(self) -> None:
        """Give up all leases, so that nobody waits for this process."""
        for name in list(self._held):
            self._release(name)

    def clear_dead(self) -> None:
        """Remove the leases and heartbeats of processes that have been silent for long."""
        long_ago = time.time() - LONG_DEAD_SECONDS
        beats = self._repository.lists(PROCESSES)
        alive = {it.session_id for it, head in beats.items() if head.written > long_ago}
        for keeper in [PROCESSES, *(shard("leases", digit) for digit in "0123456789abcdef")]:
            for list_id, head in self._repository.lists(keeper).items():
                if head.written <= long_ago:
                    signs = self._repository.read(keeper, list_id).records
                    if not any(sign.process in alive for sign in signs):
                        with suppress(Conflict):
                            self._repository.commit(keeper, Change(list_id, (), 0, head.version))

    def _take(self, name: str) -> Version | None:
        keeper, lease = _place(name)
        found = self._repository.read(keeper, lease)
        if found.records and not self._is_free(name, found.version, found.records[0]):
            return None
        with suppress(Conflict):
            change = Change(lease, [SignOfLife(self._process, time.time())], 0, found.version)
            return self._repository.commit(keeper, change)[0]
        return None

    def _is_free(self, name: str, version: Version, holder: SignOfLife) -> bool:
        if holder.process == self._process:  # Its release failed.
            return True
        beat = self._repository.read(PROCESSES, HEARTBEATS.of(holder.process))
        if time.time() - max(it.time for it in (holder, *beat.records)) > LONG_DEAD_SECONDS:
            return True
        seen, watched = (version, beat.version), self._watched.get(name)
        if watched is None or watched[0] != seen:
            self._watched.put(name, (seen, time.monotonic()))
            return False
        return time.monotonic() - watched[1] >= SILENCE_SECONDS

    def _release(self, name: str) -> None:
        if version := self._held.get(name):
            is_released = self._remove(name, version)
            with self._lock:
                self._held.pop(name, None)
                if not is_released:
                    self._unreleased[name] = version

    def _remove(self, name: str, version: Version) -> bool:
        keeper, lease = _place(name)
        try:
            with suppress(Conflict):  # Another process has taken over.
                self._repository.commit(keeper, Change(lease, keep=0, expect=version))
        except LlamaMemError:
            return False
        return True

    def _start_beating(self) -> None:
        if not self._is_beating:
            # A thread of its own, since a busy process must not be taken for a dead one.
            threading.Thread(target=self._beat, name="llamamem heartbeat", daemon=True).start()
            self._is_beating = True

    def _beat(self) -> None:
        heartbeat, version = HEARTBEATS.of(self._process), ABSENT
        while True:
            time.sleep(BEAT_SECONDS)
            for name, unreleased in list(self._unreleased.items()):
                if self._remove(name, unreleased):
                    self._unreleased.pop(name, None)
            beat = [SignOfLife(self._process, time.time())] if self._held else []
            if beat or version != ABSENT:
                with suppress(LlamaMemError):
                    (version,) = self._repository.commit(PROCESSES, Change(heartbeat, beat, 0))
            with self._lock:
                if self._repository.is_closed or not (self._held or self._unreleased or beat):
                    self._is_beating = False
                    return


def _place(name: str) -> tuple[str, ListId[SignOfLife]]:
    return shard("leases", name), LEASES.of(name)
