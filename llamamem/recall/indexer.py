"""Keeps the index equal to the store, one user at a time.

There are no cursors. A point is pending if the store has its text and the index lacks its id, and
stale the other way round. The index is listed before the store is read, and the store is read
again after each change, so races with erasure and with other processes mend themselves.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, islice
from typing import Any

from llamamem.recall.embedding import Embedder
from llamamem.recall.history import History
from llamamem.recall.index.contract import Index, Point, Points, StaleIndex, tenant_of
from llamamem.recall.keywords import document_vector
from llamamem.repository.core import Repository
from llamamem.repository.lists import (
    ListKind,
)
from llamamem.runtime.cache import Cache
from llamamem.runtime.tracing import span
from llamamem.stores.contract import Version

CACHED_PASSAGES = 200_000
# What a user weighs beside their passages, which keeps the cache to a thousand users.
USER_WEIGHT = 200
SETTLED_USERS = 50_000

# Picks the pending points that a caller is waiting for, most urgent first.
Needed = Callable[[History], Iterable[int]]
# Told how many points are done, and of how many.
Progress = Callable[[int, int], None]


def newest_first(history: History) -> Iterable[int]:
    return reversed(history.pending)


def is_waiting(history: History, needed: Needed) -> bool:
    return next(iter(needed(history)), None) is not None


class Indexer:
    def __init__(
        self,
        repository: Repository,
        index: Index,
        embedder: Embedder,
        kinds: Iterable[ListKind[Any]],
        *,
        on_open: Callable[[], None],
        on_pending: Callable[[str], None],
        on_stale: Callable[[str], None],
    ) -> None:
        """`on_pending` hears of a user with points to add, `on_stale` of one who has lost text."""
        self._repository, self._index, self._embedder, self._kinds = (
            repository,
            index,
            embedder,
            kinds,
        )
        self._on_open, self._on_pending, self._on_stale = on_open, on_pending, on_stale
        # By tenant.
        self.histories: Cache[str, History] = Cache(
            CACHED_PASSAGES, lambda history: USER_WEIGHT + len(history.table)
        )
        # Who had nothing pending, in which index and as of when. It outlasts their histories, so
        # that catching up on everyone does not read everything again.
        self._settled: Cache[str, tuple[Points, Version]] = Cache(SETTLED_USERS)

    def history(self, user_id: str) -> History:
        """The user's history, as the store has it now."""
        tenant = tenant_of(user_id)
        history = self.histories.get(tenant) or self.histories.setdefault(
            tenant, History(self._repository, user_id, self._kinds)
        )
        with history.lock:
            before, was_indexed = len(history.table), history.points is not None
            history.refresh()
            if was_indexed and not history.rows:  # Erased, maybe from another machine.
                self._on_stale(user_id)
        if len(history.table) != before:
            self.histories.put(tenant, history)  # It is weighed when it is put.
        return history

    def open(self) -> Points:
        points = self._index.open(self._embedder.fingerprint())
        self._on_open()
        return points

    def catch_up(
        self,
        history: History,
        needed: Needed = newest_first,
        should_stop: Callable[[], bool] = lambda: False,
        on_added: Callable[[int], None] = lambda count: None,
    ) -> bool:
        """Add the needed points. Returns False if it stopped before they were all there."""
        may_retry = True
        while not should_stop():
            try:
                if (added := self._add_batch(history, needed)) is None:
                    return True
                on_added(added)
            except StaleIndex:
                if not may_retry:
                    raise
                may_retry = False
        return False

    def catch_up_all(self, user_ids: Sequence[str], progress: Progress | None) -> None:
        points = self.open() if self._settled.keys() else None
        user_ids = [user_id for user_id in user_ids if not self._is_settled(user_id, points)]
        backlogs = [self._backlog(user_id) if progress else 0 for user_id in user_ids]
        done, total = 0, sum(backlogs)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(min(done, total), total)

        advance(0)
        for user_id, end in zip(user_ids, accumulate(backlogs), strict=True):
            self.catch_up(self.history(user_id), on_added=advance)
            advance(max(0, end - done))  # Other threads may have added some.

    def prune(self, points: Points, tenants: set[str]) -> None:
        """Remove the tenants' points whose text the store no longer has."""
        listed = {tenant: ids for tenant in tenants if (ids := points.ids(tenant))}
        user_ids = self._users_by_tenant() if listed else {}
        for tenant in listed.keys() & user_ids.keys():
            indexed, history = listed[tenant], self.history(user_ids[tenant])
            with history.lock:
                stale = indexed - history.rows.keys()
            if stale:
                points.remove(stale)
                with history.lock:
                    history.points = None
                    history.refresh()
                    if not stale.isdisjoint(history.rows):  # It was said again meanwhile.
                        self._on_pending(history.user_id)
        for tenant in listed.keys() - user_ids.keys():
            points.remove(listed[tenant])
        for tenant in tenants - user_ids.keys():
            self.histories.drop(tenant)

    def mark_departed(self) -> None:
        """Mark for purging whoever is in the index but no longer in the store."""
        if tenants := self._index.private_tenants():
            for tenant in tenants - self._users_by_tenant().keys():
                self._index.mark(tenant)

    def _is_settled(self, user_id: str, points: Points | None) -> bool:
        known, version = self._settled.get(tenant_of(user_id)) or (None, None)
        if version is None or known is not points:
            return False
        return self._repository.changes(user_id, version)[0] == version

    def _backlog(self, user_id: str) -> int:
        history = self.history(user_id)
        self.catch_up(history, lambda _: ())
        return len(history.pending)

    def _users_by_tenant(self) -> dict[str, str]:
        return {tenant_of(it): it for it in self._repository.owners()}

    def _add_batch(self, history: History, needed: Needed) -> int | None:
        """Returns how many points it added, or None if no more are needed."""
        with history.lock:
            if not history.rows:
                return None
        points = self.open()
        with history.lock:
            if history.points is not points:
                self._compare(history, points)
            if history.version and not history.pending:
                self._settled.put(history.tenant, (points, history.version))
            if not is_waiting(history, needed):
                return None
        # Whoever holds it may be adding the very points that are needed, so look again soon.
        if not history.indexing.acquire(timeout=0.02):
            return 0
        try:
            return self._embed_next(history, points, needed)
        finally:
            history.indexing.release()

    def _compare(self, history: History, points: Points) -> None:
        indexed = points.ids(history.tenant)
        history.refresh()
        if stale := indexed - history.rows.keys():
            # A superseded fact is still in the store, so its vector need not leave the disk.
            if stale - history.fact_ids:
                self._on_stale(history.user_id)
            points.remove(stale)
            history.refresh()
        history.compared(points, indexed - stale)

    def _embed_next(self, history: History, points: Points, needed: Needed) -> int:
        with history.lock:
            if history.points is not points:
                return 0
            removals = history.removals
            batch = list(islice(needed(history), self._embedder.batch_size))
            texts = {id_: history.text(id_) for id_ in batch}
        if not batch:
            return 0
        with span("index") as counts:
            for id_ in points.ids(history.tenant, batch):  # Another process was quicker.
                del texts[id_]
            if texts:
                vectors = self._embedder.texts(list(texts.values()))
                keywords = map(document_vector, texts.values())
                points.add(history.tenant, list(map(Point, texts, vectors, keywords, strict=False)))
            counts["passages"] = len(texts)
        with history.lock:
            history.refresh()
            if history.removals != removals:
                self._compare(history, points)  # What was just added may have been erased.
            elif history.points is points:
                for id_ in batch:
                    history.pending.pop(id_, None)
        return len(batch)
