"""The embedded index: a bounded cache of the users whom this process has searched lately."""

import tempfile
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from llamamem.errors import LlamaMemError, RecallError
from llamamem.recall import history as histories
from llamamem.recall.history import History
from llamamem.recall.index.cache_folder import CacheFolder, clear_abandoned
from llamamem.recall.index.edge import Resident, Shard
from llamamem.recall.index.interface import Index, IndexMatches, IndexQuery
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.tracing import span
from llamamem.runtime.worker import Worker

# Small users share a shard, since making one takes 30 ms. When one of them loses text the others
# have to be copied in again, so shards stay small too.
SHARED_POINTS = 2000
SHARED_USERS = 200
# Each takes a thread and some memory maps. Beyond this many, they grow instead.
MAX_SHARDS = 100
# How often it looks for text that other processes have removed.
SWEEP_SECONDS = 15.0
IDLE_SECONDS = 300.0


class EmbeddedIndex(Index):
    """Qdrant Edge shards in a folder that is private to this process, and ends with it."""

    def __init__(self, parent: Path | None) -> None:
        """With no `parent`, the folder is made in the system's temporary folder."""
        self._parent, self._is_temporary = parent or Path(tempfile.gettempdir()), parent is None
        # Its keys are the owners who have lost text, and None for the sweep.
        self._worker: Worker[str | None] = Worker("purging the index", self._work)
        self.after_fork()
        restart_after_fork(self)
        self._clear_abandoned()

    def after_fork(self) -> None:
        """A child starts a cache of its own."""
        self._lock = threading.Lock()
        self._folder: CacheFolder | None = None
        self._shards: list[Shard] = []
        self._residents: dict[str, Resident] = {}
        self._unpurged: set[Resident] = set()

    def search(self, history: History, query: IndexQuery) -> IndexMatches:
        """Copy in what is new in the history, then search it. Hold the history's lock."""
        may_retry = True
        while True:
            resident = None
            try:
                resident = self._resident(history)
                with resident.shard.lock:
                    if not resident.shard.is_deleted:
                        return resident.shard.search(resident, query)
            except BaseException as error:
                # A Rust panic is not an `Exception`, and its class cannot be imported.
                is_fault = isinstance(error, Exception) or type(error).__name__ == "PanicException"
                if isinstance(error, LlamaMemError) or not is_fault:
                    raise
                self._drop([resident.shard] if resident else [])
                if not may_retry:
                    raise RecallError(f"the index in {self._parent} failed: {error}") from None
                may_retry = False  # Once, since its files may merely have been deleted.

    def after_removal(self, owner: str) -> None:
        """The owner has lost text: drop their shard soon."""
        if resident := self._residents.get(owner):
            self._unpurged.add(resident)
            self._worker.schedule(owner)

    @property
    def purge_pending(self) -> bool:
        """Whether text that this process removed may still be in its own folder."""
        return bool(self._unpurged)

    def purge(self) -> None:
        """Drop the shards of text that this process removed, and dead processes' folders."""
        self._drop_outdated(self._unpurged.copy())
        self._clear_abandoned()

    def clear(self) -> None:
        """Drop all shards."""
        self._drop(self._shards.copy())

    def close(self) -> None:
        """Delete the cache."""
        self._worker.close()
        with self._lock:
            folder, self._folder = self._folder, None
        self.clear()
        self._unpurged.clear()
        if folder:
            folder.delete()

    def _resident(self, history: History) -> Resident:
        known = self._residents.get(history.owner)
        if known and known.history is history and known.generation == history.generation:
            if len(history.texts) - known.texts > SHARED_POINTS:
                self._drop(self._overflow(known.shard))
            return known
        self._drop([known.shard] if known else [])
        with self._lock:
            shard = self._shard_for(len(history.texts))
            resident = Resident(history, history.generation, shard, len(shard.residents))
            shard.residents.append(resident)
            shard.last_use = time.monotonic()
            self._residents[history.owner] = resident
        self._worker.schedule(None, SWEEP_SECONDS)
        self._drop(self._overflow(shard))
        return resident

    def _shard_for(self, points: int) -> Shard:
        if self._worker.closed:
            raise RecallError("the index is closed")
        if newest := self._shards[-1:]:
            has_room = _points(newest[0]) + points <= SHARED_POINTS
            if has_room and len(newest[0].residents) < SHARED_USERS:
                return newest[0]
        if len(self._shards) >= MAX_SHARDS:
            return min(self._shards, key=_points)
        if not (self._folder and self._folder.is_held()):
            if self._folder:
                self._folder.delete()
            self._folder = None
            self._folder = CacheFolder(self._parent)
        self._shards.append(Shard(self._folder.path))
        return self._shards[-1]

    def _overflow(self, needed: Shard) -> list[Shard]:
        """The shards that have to go for the cache to fit its bound, least recently used first."""
        shards = sorted(self._shards.copy(), key=lambda it: (it is needed, it.last_use))
        weights = [sum(it.history.weight for it in shard.residents) for shard in shards]
        total, count = sum(weights), 0
        while total > histories.CACHED_PASSAGES and count < len(shards) - 1:
            total, count = total - weights[count], count + 1
        return shards[:count]

    def _drop(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            with self._lock:
                self._shards = [it for it in self._shards if it is not shard]
                for resident in shard.residents:
                    if self._residents.get(resident.history.owner) is resident:
                        del self._residents[resident.history.owner]
            shard.delete()
            self._unpurged.difference_update(shard.residents)
            shard.residents = []  # They refer to it in turn, and hold their users' text.

    def _drop_outdated(self, residents: Iterable[Resident]) -> None:
        for resident in residents:
            history, is_marked = resident.history, resident in self._unpurged
            try:
                with history.lock:
                    history.refresh()
                is_outdated = history.generation != resident.generation
            except LlamaMemError:  # It cannot be shown to hold no erased text.
                is_outdated = True
            if is_outdated or is_marked:
                with span("purge"):
                    self._drop([resident.shard])
                self._unpurged.discard(resident)

    def _work(self, owner: str | None) -> float | None:
        if owner is not None:
            self._drop_outdated([it for it in self._unpurged.copy() if it.history.owner == owner])
            return None
        idle_since = time.monotonic() - IDLE_SECONDS
        self._drop([shard for shard in self._shards.copy() if shard.last_use < idle_since])
        self._drop_outdated(self._residents.copy().values())
        self.purge()
        return SWEEP_SECONDS if self._shards else None

    def _clear_abandoned(self) -> None:
        clear_abandoned(self._parent, is_shared=self._is_temporary)


def _points(shard: Shard) -> int:
    return sum(len(resident.history.texts) for resident in shard.residents)
