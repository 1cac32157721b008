"""Keeps work that read a user's data before an erasure from storing anything after it.

Every removal gives the user's journal a new epoch, and a fenced commit expects the epoch that its
work began under. When that fails, the cause may be harmless, such as another session's expiry. So
an erasure first announces itself in the bookkeeping, under a hash of the user's name, and the fence
looks there before it moves on to the new epoch.
"""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from llamamem.errors import ErasedError
from llamamem.repository.lists import JOURNAL, Change, ListId, ListKind
from llamamem.repository.names import hashed, shard
from llamamem.repository.retrying import until_committed
from llamamem.stores.contract import ABSENT, Conflict, Version

if TYPE_CHECKING:
    from llamamem.repository.core import Repository


class Erasure(msgspec.Struct, frozen=True, array_like=True):
    """The announcement of an erasure."""

    # The journal's epoch that it ends.
    epoch: int
    # A hash of the session, or None for anything of the user's.
    session: str | None


class FenceMark(NamedTuple):
    """Where a fence stands. It holds no id, so it can go in a dump."""

    epoch: int
    erasures: int


ERASURES = ListKind("erasures", Erasure)
_active: ContextVar[tuple[list[Fence], ...]] = ContextVar("llamamem_fences", default=())


class Fence:
    """Make one before reading, and pass it to each commit that depends on what was read."""

    def __init__(
        self,
        repository: Repository,
        owner: str,
        sessions: Iterable[str] | None = None,
        mark: FenceMark | None = None,
    ) -> None:
        """Erasing one of `sessions` crosses it, as does erasing the user. None means any."""
        self.repository, self.owner = repository, owner
        self.mark = mark or mark_now(repository, owner)
        self._sessions: set[str | None] | None = None if sessions is None else set(sessions)
        self._others: dict[str, Fence] = {}
        self._lock = threading.Lock()

    def note_read(self, session_ids: Iterable[str | None]) -> None:
        """The work has also read these sessions. None stands for what is in no session."""
        if self._sessions is not None:
            self._sessions.update(session_ids)

    def also(self, owner: str) -> Fence:
        """The fence on another owner whose memory the work is about to read."""
        if owner not in self._others:
            self._others[owner] = Fence(self.repository, owner, ())
        return self._others[owner]

    def shared_marks(self) -> dict[str, FenceMark]:
        """Where it stands for each other owner whose memory the work has read."""
        return {other.owner: other.mark for other in self._others_read()}

    def add_shared(self, owner: str, mark: FenceMark) -> None:
        """Take back one of `shared_marks`. Erasing any of that owner's sessions crosses it."""
        self._others[owner] = Fence(self.repository, owner, None, mark)

    @contextmanager
    def own_removal(self) -> Iterator[None]:
        """Let the block's removal pass. The work must then drop what it had read."""
        with self._lock:  # The work's other threads must not take it for somebody else's.
            yield
            self.mark = mark_now(self.repository, self.owner)

    def check(self) -> None:
        """Raise `ErasedError` if what was read has been erased since."""
        with self._lock:
            # In this order, so that whatever ended the old epoch is among the announcements.
            epoch = _journal_epoch(self.repository, self.owner)
            announced = self.repository.read(*_announcements(self.owner)).records
            for number, erasure in enumerate(announced):
                is_since = number >= self.mark.erasures or erasure.epoch == self.mark.epoch != 0
                if is_since and self._is_crossed_by(erasure):
                    raise ErasedError(
                        "the memory that this turn had read was erased, so the turn was not stored"
                    )
            # The count stays, since the work may yet note a session that was erased meanwhile.
            self.mark = self.mark._replace(epoch=epoch)

    def guard(self, write: Callable[[int], list[Version]]) -> list[Version]:
        """Commit through `write`, which expects the journal's epoch and puts its version last."""
        for other in self._others_read():
            other.check()
        while True:
            if self.mark.epoch == ABSENT.epoch:  # A user with no data has no epoch to lose.
                self.check()
            expected = self.mark.epoch
            try:
                versions = write(expected)
            except Conflict:
                self.check()
                if self.mark.epoch == expected:
                    raise
            else:
                if expected == ABSENT.epoch:
                    self.mark = self.mark._replace(epoch=versions[-1].epoch)
                return versions

    @contextmanager
    def around(self) -> Iterator[None]:
        """Fence every commit for this owner that the block makes, also from a tool's own code."""
        cell = [self]
        token = _active.set((*_active.get(), cell))
        try:
            yield
        finally:
            cell.clear()  # Background jobs may have inherited the context, and outlive the work.
            _active.reset(token)

    def _others_read(self) -> list[Fence]:
        return [other for other in list(self._others.values()) if other._sessions != set()]

    def _is_crossed_by(self, erasure: Erasure) -> bool:
        if erasure.session is None or self._sessions is None:
            return True
        return erasure.session in [
            hashed(self.owner, it) for it in list(self._sessions) if it is not None
        ]


def current_fence(repository: Repository, owner: str) -> Fence | None:
    """The fence that the calling work has put around this owner, if it has."""
    for fence in chain.from_iterable(reversed(_active.get())):
        if fence.owner == owner and fence.repository is repository:
            return fence
    return None


def mark_now(repository: Repository, owner: str, epoch: int | None = None) -> FenceMark:
    """Where a new fence stands. Pass the journal's `epoch` if it was read with the data.

    That raises `Conflict` if the epoch has ended since, and the data must be read again.
    """
    if epoch is None:
        return until_committed(
            lambda: mark_now(repository, owner, _journal_epoch(repository, owner))
        )
    if (erasures := repository.erasures_at.get(epoch)) is None:
        erasures = repository.read(*_announcements(owner), 0, 0).version.length
        if epoch != ABSENT.epoch:
            if _journal_epoch(repository, owner) != epoch:
                raise Conflict
            repository.erasures_at.put(epoch, erasures)
    return FenceMark(epoch, erasures)


def announce_erasure(
    repository: Repository, owner: str, session_id: str | None, epoch: int
) -> None:
    """Call this before the commit that removes the data and ends the journal's `epoch`."""
    keeper, announcements = _announcements(owner)
    erasure = Erasure(epoch, None if session_id is None else hashed(owner, session_id))
    # A full Redis must still erase, and it refuses a commit only if that starts by adding.
    repository.commit(keeper, Change(ERASURES.of(), keep=0), Change(announcements, [erasure]))


def _announcements(owner: str) -> tuple[str, ListId[Erasure]]:
    name = hashed(owner)
    return shard("erasures", name), ERASURES.of(name)


def _journal_epoch(repository: Repository, owner: str) -> int:
    return repository.read(owner, JOURNAL.of(), 0, 0).version.epoch
