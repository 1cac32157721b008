"""The state of an engine's store, index and background work, cheap enough for a health check."""

import time
from dataclasses import dataclass, field

from llamamem.distill.distiller import Distiller
from llamamem.distill.status import TaskStatus
from llamamem.recall.backlog import IndexStatus
from llamamem.recall.service import Recall
from llamamem.repository.core import Repository
from llamamem.repository.lists import Change, ListKind
from llamamem.repository.pending_work import THE_STORE
from llamamem.retention import Retention
from llamamem.runtime.worker import describe

THE_PROBE = ListKind("probe", float).of()
MAX_PROBES = 100


@dataclass(frozen=True)
class StoreStatus:
    """Whether the store can be used."""

    # Why it could not be read or written just now.
    error: str | None = None
    # Why this process's last sweep for expired sessions failed.
    expiry_error: str | None = None


@dataclass
class Status:
    """What `engine.status()` returns. No error in it holds a secret or a message's text."""

    summaries: TaskStatus = field(default_factory=TaskStatus)
    facts: TaskStatus = field(default_factory=TaskStatus)
    store: StoreStatus = field(default_factory=StoreStatus)
    index: IndexStatus = field(default_factory=IndexStatus)
    # Nothing is failing now. A backlog does not count, nor does a batch that was given up.
    ok: bool = field(init=False)

    def __post_init__(self) -> None:
        errors = (self.store.error, self.store.expiry_error, self.index.error)
        self.ok = not any((*errors, self.summaries.delayed_by, self.facts.delayed_by))


@dataclass(frozen=True)
class Monitor:
    """Gathers the status from the engine's parts."""

    repository: Repository
    distiller: Distiller
    recall: Recall
    retention: Retention

    def status(self, scope: str, owner: str | None) -> Status:
        """The status of a tenant or a user. If the store fails, it says so and does not raise."""
        tasks, error = self.distiller.delays(), None
        try:
            tasks = self.distiller.status(scope, owner)
            self._probe()
        except Exception as failure:  # A store of the user's own may raise anything.
            error = describe(failure)
        store = StoreStatus(error, self.retention.error)
        return Status(**tasks, store=store, index=self.recall.status())

    def _probe(self) -> None:
        """Append a record, since a store that is full or read-only still reads and cuts lists."""
        (version,) = self.repository.commit(THE_STORE, Change(THE_PROBE, [time.time()]))
        if version.length >= MAX_PROBES:
            self.repository.commit(THE_STORE, Change(THE_PROBE, keep=0))
