"""The users whose text is waiting to be embedded, and the background work on it."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from llamamem.errors import LlamaMemError
from llamamem.recall.embedding import Embedder, ModelMissing
from llamamem.recall.history import Histories, History
from llamamem.recall.index.interface import Index
from llamamem.recall.indexer import Indexer
from llamamem.repository.core import Repository
from llamamem.repository.lists import VECTOR_KINDS, Change, ListKind
from llamamem.repository.names import BOOKKEEPING
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.worker import Worker, describe
from llamamem.stores.contract import ABSENT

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

# A user who has waited this long is noted in the store, in case this process dies.
NOTE_SECONDS = 2.0

# The names of the models under which a flush last went through every user.
THE_MODELS = ListKind("embedding-models", str).of()
KEEPER = f"{BOOKKEEPING}vectors"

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
        self._noter: Worker[None] = Worker("noting the backlog", self._note_overdue)
        self._in_store = repository.pending_work.unembedded
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """The parent's backlog stays the parent's."""
        # By owner. Each notice is a new token, so that work in progress does not settle it.
        self._waiting: dict[str, object] = {}
        # Since when each has waited, until they are noted in the store.
        self._unnoted: dict[str, float] = {}
        self._noted: set[str] = set()
        self._errors: dict[str, str] = {}

    def add(self, owner: str) -> None:
        """The owner may have text without a vector. This does no I/O."""
        self._waiting[owner] = object()
        self._worker.schedule(owner, DELAY_SECONDS)
        if owner not in self._noted:
            self._unnoted.setdefault(owner, time.monotonic())
            self._noter.schedule(None, NOTE_SECONDS)

    def flush(self, chosen: Callable[[str], bool] | None, progress: Progress | None) -> None:
        """Finish for the chosen owners who are waiting, in any process.

        Only after an upgrade or a change of model does it go through every user.
        """
        models = self._indexer.model_names
        is_new = self._repository.read(KEEPER, THE_MODELS).records != models
        noted = self._in_store.members()[0]
        self._noted.update(noted)
        owners = [*self._waiting.copy(), *noted, *(self._repository.owners() if is_new else ())]
        self.finish(list(filter(chosen, dict.fromkeys(owners))), progress)
        if is_new and (chosen is None or all(map(chosen, owners))):
            self._repository.commit(KEEPER, Change(THE_MODELS, models, keep=0))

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
        """Give the batch in progress a moment, and note who is left."""
        self._indexer.is_closed = True
        self._worker.close(CLOSE_SECONDS)
        self._noter.close(CLOSE_SECONDS)
        with suppress(LlamaMemError):  # They are then embedded when they are next served.
            self._note(list(self._unnoted.copy()))

    def _note_overdue(self, _: None) -> float | None:
        long_ago = time.monotonic() - NOTE_SECONDS
        self._note([owner for owner, since in self._unnoted.copy().items() if since <= long_ago])
        return NOTE_SECONDS if self._unnoted else None

    def _note(self, owners: list[str]) -> None:
        # The set holds ids, so an erased user must stay out of it.
        alive = [it for it in owners if self._repository.changes(it, None)[0] != ABSENT]
        self._in_store.add(*alive)
        self._noted.update(alive)
        for owner in owners:
            self._unnoted.pop(owner, None)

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
            note = self._in_store.entry(owner).version if owner in self._noted else ABSENT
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
            self._unnoted.pop(owner, None)
            self._noted.discard(owner)
            self._in_store.remove(owner, note)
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
