"""The users whose text is waiting to be embedded, and the background work on it."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from llamamem.errors import LlamaMemError
from llamamem.recall.embedding import Embedder, ModelMissing
from llamamem.recall.history import Histories, History
from llamamem.recall.index.interface import Index
from llamamem.recall.indexer import Indexer
from llamamem.repository.core import Repository
from llamamem.repository.lists import VECTOR_KINDS, Change
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.worker import Worker, describe

log = logging.getLogger("llamamem")

# New text waits a moment, so that a busy user's turns are embedded together.
DELAY_SECONDS = 0.5
# After this long on one user, the background turns to the others.
SLICE_SECONDS = 1.0
# How many users a remote model embeds for at once. A local one uses all cores for one.
REMOTE_CONCURRENCY = 4
CLOSE_SECONDS = 2.0
# How often it looks whether the multilingual model has arrived.
MODEL_POLL_SECONDS = 30.0

# Told how many passages are done, and of how many.
type Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class IndexStatus:
    """The health of embedding and of the vector index, as this process knows it."""

    # How many users have text that is found only by keyword so far.
    pending: int = 0
    # What is failing, or None if nothing is.
    error: str | None = None
    # Removed text cannot be recalled, but still has points in the index.
    purge_pending: bool = False


class Backlog:
    """Embeds each user's new text in the background, and all of it on request."""

    def __init__(
        self, repository: Repository, histories: Histories, indexer: Indexer, index: Index
    ) -> None:
        self._repository, self._histories = repository, histories
        self._indexer, self._index = indexer, index
        concurrency = 1 if indexer.is_local else REMOTE_CONCURRENCY
        self._worker: Worker[str] = Worker("embedding", self._work, concurrency)
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """The parent's backlog stays the parent's."""
        # By owner. Each notice is a new token, so that work in progress does not settle it.
        self._waiting: dict[str, object] = {}
        self._errors: dict[str, str] = {}

    def add(self, owner: str) -> None:
        """The owner may have text without a vector. This does no I/O."""
        self._waiting[owner] = object()
        self._worker.schedule(owner, DELAY_SECONDS)

    def owners(self) -> list[str]:
        """Everyone who may have text without a vector."""
        return self._repository.owners()

    def status(self) -> IndexStatus:
        """How many are waiting, and why the work for one of them fails."""
        return IndexStatus(len(self._waiting), next(iter(self._errors.copy().values()), None))

    def finish(self, owners: Sequence[str], progress: Progress | None = None) -> None:
        """Embed all of these owners' text now, or raise what prevents it.

        Users whose language needs a model that cannot be downloaded are left to keywords.
        """
        done, total = 0, sum(map(self._count_pending, owners)) if progress else 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if progress:
                progress(min(done, total), total)

        advance(0)
        for owner in owners:
            self._catch_up(owner, math.inf, advance)
        if done < total:  # Other threads did the rest.
            advance(total)

    def redo(self, scope: str, progress: Progress | None) -> int:
        """Delete the vectors of all users in `scope`, and embed anew. Returns how many it made."""
        owners = self._repository.owners(scope)
        for owner in owners:
            vectors = [it for it in self._repository.lists(owner) if it.kind in VECTOR_KINDS]
            if vectors:
                self._repository.commit(owner, *(Change(it, keep=0) for it in vectors))
            self._histories.forget(owner)
        if not scope:
            self._index.clear()
        self.finish(owners, progress)
        return sum(len(self._histories.get(owner).texts) for owner in owners)

    def close(self) -> None:
        """Give the batch in progress a moment to be stored."""
        self._indexer.is_closed = True
        self._worker.close(CLOSE_SECONDS)

    def _work(self, owner: str) -> float | None:
        if owner not in self._waiting:
            return None
        return self._catch_up(owner, SLICE_SECONDS, lambda count: None)

    def _catch_up(
        self, owner: str, seconds: float, on_stored: Callable[[int], None]
    ) -> float | None:
        """Returns the seconds after which to go on, or None if nothing is left."""
        token = self._waiting.get(owner)
        try:
            history, is_done = self._histories.get(owner), True
            if history.texts:
                embedder = self._loaded_embedder(history, None if math.isinf(seconds) else seconds)
                is_done = self._indexer.catch_up(
                    history, embedder, seconds=seconds, on_stored=on_stored
                )
                self._index.fill(history)
        except LlamaMemError as error:
            is_new = describe(error) not in self._errors.copy().values()
            self._errors[owner] = describe(error)
            self._waiting.setdefault(owner, object())
            if not (isinstance(error, ModelMissing) and error.name != self._indexer.main.name):
                raise
            if is_new:
                log.warning("text that is not in English is found by keyword only: %s", error)
            return MODEL_POLL_SECONDS
        self._errors.pop(owner, None)
        if is_done and self._waiting.get(owner) is token:
            self._waiting.pop(owner, None)
        return None if is_done else 0

    def _loaded_embedder(self, history: History, patience: float | None) -> Embedder:
        with history.lock:
            embedder = self._indexer.embedder_for(history)
        embedder.load(None if embedder is self._indexer.main else patience)
        return embedder

    def _count_pending(self, owner: str) -> int:
        history = self._histories.get(owner)
        if not history.texts:
            return 0
        try:
            model = self._loaded_embedder(history, None).fingerprint()
        except ModelMissing:
            return 0
        with history.lock:
            history.use_model(model)
            return len(history.pending)
