"""Which users may have summaries or facts waiting, so that finding them visits no other user.

A commit cannot span a user and the shared bookkeeping. So a writer first adds the user to the
`pending` set, and then commits the messages together with a flag in the user's own `progress` list.
Later commits only expect that the flag has not changed, which costs no further call. Whoever
finishes the work lowers the flag, and takes the user out of the set unless more was written.
"""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from llamamem.errors import ErasedError
from llamamem.repository.fence import Fence
from llamamem.repository.lists import FACTS, JOURNAL, MESSAGES, SUMMARIES, Change, ListKind, Stored
from llamamem.repository.names import BOOKKEEPING
from llamamem.repository.owner_set import Member, OwnerSet
from llamamem.repository.retrying import until_committed
from llamamem.runtime.cache import Cache
from llamamem.stores.contract import ABSENT, Conflict, Version

if TYPE_CHECKING:
    from llamamem.repository.core import Repository

CACHED_OWNERS = 50_000
# A user who is in the set and has no data may be a new one, whose first commit is on its way.
FIRST_COMMIT_SECONDS = 300.0


class WorkProgress(msgspec.Struct, frozen=True, omit_defaults=True):
    """How far one user's background work has come."""

    # The user is in the `pending` set.
    is_pending: bool = False
    # The journal's version up to which all work is done.
    done: Version | None = None


class Origin(msgspec.Struct, frozen=True):
    """How a store began."""

    # Nothing in it was written before this time. 0 for a store that began in format 1.
    created: float
    # False until the users from format 1 have been added to the `pending` set.
    is_tracked: bool


THE_PROGRESS = ListKind("progress", WorkProgress, is_journalled=False).of()
THE_ORIGIN = ListKind("origin", Origin).of()
THE_STORE = f"{BOOKKEEPING}store"


@dataclass
class Visit:
    """One look at a user's unfinished work."""

    owner: str
    entries: dict[OwnerSet, Stored[Member]]
    progress: Stored[WorkProgress]
    journal: Version
    # The sessions that may have work, and when each was last written to.
    sessions: dict[str, float]


def brings_work(changes: Iterable[Change]) -> bool:
    """Whether a commit can leave a session with a summary or facts to make."""
    return any(
        it.keep is not None or any(message.distill for message in it.records)
        for it in changes
        if it.list_id.kind is MESSAGES
    )


class PendingWork:
    """The sets of users who need a visit, and the steps that keep them complete."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self.pending = OwnerSet(repository, "pending")
        # Users with a batch that was given up.
        self.failed = OwnerSet(repository, "failed")
        # Users whose text has waited a while for its vectors. Recall keeps this set up.
        self.unembedded = OwnerSet(repository, "unembedded")
        # Users whose work was finished by an engine that does not make this kind.
        self._skipped: dict[ListKind[Any], OwnerSet] = {
            kind: OwnerSet(repository, f"skipped-{kind.name}") for kind in (SUMMARIES, FACTS)
        }
        # The epoch of each raised flag.
        self._flags: Cache[str, int] = Cache(CACHED_OWNERS)
        self._origin: Origin | None = None

    def origin(self) -> Origin:
        """How the store began. It is recorded before the first write of a user's data."""

        def attempt() -> Origin:
            if found := self._repository.read(THE_STORE, THE_ORIGIN).records:
                return found[0]
            is_new = not self._repository.stored_owners()
            origin = Origin(time.time() if is_new else 0, is_tracked=is_new)
            self._repository.commit(THE_STORE, Change(THE_ORIGIN, [origin], expect=ABSENT))
            return origin

        self._origin = self._origin or until_committed(attempt)
        return self._origin

    def commit_as_pending(
        self, owner: str, fence: Fence | None, commit: Callable[[Change], list[Version]]
    ) -> list[Version]:
        """Commit messages through `commit`, which adds one change and puts its version last."""
        while True:
            flag = self._raised_flag(owner, fence)
            try:
                with self._adding(owner, [self.pending] if flag.records else []):
                    *versions, raised = commit(flag)
            except Conflict:
                if self._repository.read(owner, THE_PROGRESS).version.epoch == flag.expect:
                    raise
                self._flags.drop(owner)
            else:
                self._flags.put(owner, raised.epoch)
                return versions

    def owners(
        self, kinds: Collection[ListKind[Any]], scope: str = "", limit: int | None = None
    ) -> tuple[list[str], int]:
        """Up to about `limit` users who may have work of these kinds, and how many there are."""
        self._track_old_users()
        found = [each.members(scope, limit) for each in self._sets(kinds)]
        owners = list(dict.fromkeys(owner for named, _ in found for owner in named))
        return owners, len(owners) + sum(count - len(named) for named, count in found)

    def visit(
        self, owner: str, kinds: Collection[ListKind[Any]], earlier: Visit | None = None
    ) -> Visit:
        """Find the user's sessions that may have work. After `earlier`, it reads only the news."""
        entries = {each: each.entry(owner) for each in self._sets(kinds)}
        progress = self._repository.read(owner, THE_PROGRESS)
        was_skipped = any(it.records for each, it in entries.items() if each is not self.pending)
        done = progress.records[0].done if progress.records and not was_skipped else None
        journal, written = self._repository.changes(owner, earlier.journal if earlier else done)
        sessions = dict(earlier.sessions) if earlier and written is not None else {}
        if written is None:
            written = {it: head.written for it, head in self._repository.lists(owner).items()}
        now = time.time()  # Another writer's clock may be ahead.
        for (_, kind, session_id), at in written.items():
            if kind is MESSAGES and session_id is not None:
                sessions[session_id] = min(at, now)
        return Visit(owner, entries, progress, journal, sessions)

    def finish(self, visit: Visit, kinds: Collection[ListKind[Any]]) -> bool:
        """Record that all work of these kinds is done. False if the user needs another visit."""
        owner, (flag, found) = visit.owner, visit.progress
        if visit.journal == ABSENT:
            added = [member.added for it in visit.entries.values() for member in it.records]
            if added and time.time() - max(added) >= FIRST_COMMIT_SECONDS:
                self.forget(owner, scrub=True)
                return True
            return not added
        if visit.entries[self.pending].records or not found or found[0].is_pending:
            skipped = [each for kind, each in self._skipped.items() if kind not in kinds]
            lowered = Change(THE_PROGRESS, [WorkProgress(False, visit.journal)], 0, flag)
            try:
                with self._adding(owner, skipped):
                    self._repository.commit(
                        owner, lowered, journal_epoch=visit.journal.epoch, is_quiet=True
                    )
            except Conflict:
                return False
            self._flags.drop(owner)
            # From here on a writer adds the user again. Before, it trusted the flag.
            _, written = self._repository.changes(owner, visit.journal)
            if written is None or any(list_id.kind is MESSAGES for list_id in written):
                return False
        for each, entry in visit.entries.items():
            each.remove(owner, entry.version)
        return True

    def note_failure(self, owner: str) -> None:
        """Add the user to the `failed` set, unless they have just been erased."""
        self.failed.add(owner)
        self.forget(owner, scrub=True)

    def forget(self, owner: str, scrub: bool = False) -> None:
        """Take a user who has no data left out of every set, since the entries hold their id."""
        self._flags.drop(owner)
        sets = [self.pending, self.failed, self.unembedded, *self._skipped.values()]
        entries = {each: each.entry(owner).version for each in sets}
        if self._repository.read(owner, JOURNAL.of(), 0, 0).version == ABSENT:
            for each, version in entries.items():
                each.remove(owner, version)
            if scrub:
                self._repository.scrub()

    def _raised_flag(self, owner: str, fence: Fence | None) -> Change:
        """The change that raises the user's flag or, if it is up, checks that it still is."""
        if epoch := self._flags.get(owner):
            return Change(THE_PROGRESS, expect=epoch)
        (epoch, _), found = self._repository.read(owner, THE_PROGRESS)
        progress = found[0] if found else WorkProgress()
        if progress.is_pending and self.pending.entry(owner).records:
            return Change(THE_PROGRESS, expect=epoch)
        if fence and fence.mark.epoch and not found:
            fence.check()  # An erased id must not come back in the set.
        return Change(THE_PROGRESS, [WorkProgress(True, progress.done)], 0, epoch)

    def _sets(self, kinds: Collection[ListKind[Any]]) -> list[OwnerSet]:
        return [self.pending, *(self._skipped[kind] for kind in kinds)]

    @contextmanager
    def _adding(self, owner: str, sets: Collection[OwnerSet]) -> Iterator[None]:
        """Add the user ahead of a commit, and undo that if an erasure got in between."""
        for each in sets:
            each.add(owner)
        try:
            yield
        except Conflict, ErasedError:
            if sets:
                self.forget(owner, scrub=True)
            raise

    def _track_old_users(self) -> None:
        """Once in a store's life: count every user from format 1 as pending."""
        if not self.origin().is_tracked:
            self._origin = None  # Another process may have done it since.
        if (origin := self.origin()).is_tracked:
            return
        owners = self._repository.stored_owners()
        self.pending.add(*owners)
        for erased in set(owners) - set(self._repository.stored_owners()):
            self.forget(erased, scrub=True)
        self._origin = Origin(origin.created, is_tracked=True)
        self._repository.commit(THE_STORE, Change(THE_ORIGIN, [self._origin], keep=0))
