"""Running totals of what background work has cost, for the whole store and for each tenant."""

import threading
from collections import Counter, defaultdict, deque
from functools import partial
from itertools import accumulate

from llamamem.records.derived import Batch, FactBatch
from llamamem.repository.core import Repository
from llamamem.repository.lists import Change, ListKind
from llamamem.repository.names import BOOKKEEPING, hashed
from llamamem.repository.retrying import until_committed
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.worker import Worker

SAVE_SECONDS = 5.0

# One list for each scope, with one record: counts by names such as "facts.calls".
TOTALS: ListKind[dict[str, int]] = ListKind("totals", dict)
KEEPER = f"{BOOKKEEPING}spending"


def counts_of(kind: str, batch: Batch) -> Counter[str]:
    """What one batch adds to the totals."""
    counts = {
        "calls": batch.usage.calls,
        "prompt_tokens": batch.usage.prompt_tokens,
        "completion_tokens": batch.usage.completion_tokens,
        "dropped": batch.dropped if isinstance(batch, FactBatch) else 0,
    }
    return Counter({f"{kind}.{name}": count for name, count in counts.items() if count})


class Spending:
    """Counts in memory, and adds to the store's totals every few seconds."""

    def __init__(self, repository: Repository) -> None:
        self._repository = repository
        self._saver: Worker[None] = Worker("saving usage totals", lambda _: self.save())
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """The parent saves its own counts."""
        # Held during store calls, so `add` goes through a queue and never waits for it.
        self._lock = threading.Lock()
        self._added: deque[tuple[str, Counter[str]]] = deque()
        self._unsaved: defaultdict[str, Counter[str]] = defaultdict(Counter)

    def add(self, owner: str, kind: str, batch: Batch) -> None:
        """Count a stored batch for the whole store, and for each tenant that its user is in."""
        if counts := counts_of(kind, batch):
            scopes = accumulate((f"{tenant}/" for tenant in owner.split("/")[:-1]), initial="")
            self._added.extend((scope, counts) for scope in scopes)
            self._saver.schedule(None, SAVE_SECONDS)

    def totals(self, scope: str) -> Counter[str]:
        """The stored totals, with what this process has yet to save."""
        with self._lock:
            self._collect()
            stored = self._repository.read(KEEPER, TOTALS.of(hashed(scope))).records
            return Counter(*stored) + self._unsaved.get(scope, Counter())

    def save(self) -> None:
        """Add this process's counts to the store's."""
        with self._lock:
            self._collect()
            for scope in list(self._unsaved):
                until_committed(partial(self._save, scope))
                del self._unsaved[scope]

    def close(self) -> None:
        """Save what is left."""
        self._saver.close()
        self.save()

    def _collect(self) -> None:
        while self._added:
            scope, counts = self._added.popleft()
            self._unsaved[scope] += counts

    def _save(self, scope: str) -> None:
        list_id = TOTALS.of(hashed(scope))
        version, stored = self._repository.read(KEEPER, list_id)
        totals = dict(Counter(*stored) + self._unsaved[scope])
        self._repository.commit(KEEPER, Change(list_id, [totals], 0, version))
