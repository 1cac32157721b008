"""The index on a Qdrant server, which every process shares and fills from the store."""

import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from qdrant_client import QdrantClient

from llamamem.config.schema import RecallConfig
from llamamem.errors import LlamaMemError, RecallError
from llamamem.recall.embedding import as_floats, is_same_model
from llamamem.recall.history import Histories, History
from llamamem.recall.index import qdrant_collections
from llamamem.recall.index.disguise import Disguise
from llamamem.recall.index.interface import DENSE, KEYWORDS, Index, IndexMatches, IndexQuery, Scored
from llamamem.recall.index.qdrant_collections import CollectionGone, TenantCollection, reporting
from llamamem.recall.keywords import KEYWORDS_VERSION, document_vector
from llamamem.repository.core import Repository
from llamamem.repository.lists import Change, ListKind
from llamamem.repository.names import BOOKKEEPING
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.tracing import span
from llamamem.runtime.worker import Worker, describe
from llamamem.stores.contract import Conflict

POINTS_PER_STEP = 256
# What a process believes the server holds of a user is checked again after this long.
TRUST_SECONDS = 300.0
# After a failure that held up a reply, the next replies do not wait for the server.
PAUSE_SECONDS = 10.0
# How often it looks for removals that a dead process left unfinished.
SWEEP_SECONDS = 60.0

# A list named after a tenant's hash says that the server may hold removed text of theirs.
REMOVALS = ListKind("removal", bytes)
KEEPER = f"{BOOKKEEPING}index"


class _Upload:
    """Which of one history's texts the server has, for one generation and model."""

    def __init__(self, history: History) -> None:
        self.stamp, self.began = (history.generation, history.model), time.monotonic()
        self.disguise = Disguise(history.owner, history.secret)
        self.rows: dict[str, int] = {}
        self.ids: dict[int, str] = {}
        # For keywords and for dense vectors: the ids that the server has.
        self.held: dict[str, set[Any]] = {KEYWORDS: set(), DENSE: set()}
        self._missing: dict[str, list[int]] = {KEYWORDS: [], DENSE: []}
        self._seen = {KEYWORDS: 0, DENSE: 0}

    def missing(self, history: History, kind: str) -> list[int]:
        """The rows that the server lacks, newest last. The caller removes those that it adds."""
        for row in history.texts[len(self.ids) :]:
            self.ids[row] = self.disguise.point_id(history.keys[row])
            self.rows[self.ids[row]] = row
        rows = history.texts if kind == KEYWORDS else history.embedded
        new = rows[self._seen[kind] :]
        self._missing[kind] += [row for row in new if self.ids[row] not in self.held[kind]]
        self._seen[kind] = len(rows)
        return self._missing[kind]


class ServerIndex(Index):
    """Removals are noted in the store until the server has carried them out."""

    def __init__(self, config: RecallConfig, repository: Repository, histories: Histories) -> None:
        self._config, self._repository, self._histories = config, repository, histories
        # Its keys are the owners who have lost text, and None for the sweep.
        self._worker: Worker[str | None] = Worker("purging the index", self._work)
        self.after_fork()
        restart_after_fork(self)
        self._worker.schedule(None, 1)

    def after_fork(self) -> None:
        """A child makes connections of its own."""
        self._lock = threading.Lock()
        self._client: QdrantClient | None = None
        # By a model's fingerprint, and None for keywords.
        self._collections: dict[bytes | None, TenantCollection] = {}
        self._uploads: WeakKeyDictionary[History, _Upload] = WeakKeyDictionary()
        # A new token for each removal, so that a purge in progress does not settle a later one.
        self._unpurged: dict[str, object] = {}
        self._paused: tuple[float, str] = (0, "")

    def search(self, history: History, query: IndexQuery) -> IndexMatches:
        """Upload what the server lacks, for a while, then search. Hold the history's lock."""
        started = time.monotonic()
        if started < self._paused[0]:
            raise RecallError(self._paused[1])
        try:
            return self._healing(lambda: self._search(history, query))
        except RecallError as error:
            if time.monotonic() > started + self._config.timeout / 2:
                self._paused = time.monotonic() + PAUSE_SECONDS, str(error)
            raise

    def fill(self, history: History) -> None:
        """Upload all that the server lacks."""
        has_more = True
        while has_more and not self._worker.closed:
            with history.lock:
                has_more = self._healing(lambda: self._upload_some(history))
        self._paused = (0, "")

    def before_removal(self, owner: str) -> None:
        """Note the removal in the store, so that any process can finish it."""
        note = Change(REMOVALS.of(self._tenant(owner)), [b"1"], keep=0)
        # A Redis that is out of memory still takes a commit that starts with a removal.
        self._repository.commit(KEEPER, Change(REMOVALS.of(), keep=0), note)

    def after_removal(self, owner: str) -> None:
        """Delete the points of what the owner has lost, soon."""
        self._unpurged[owner] = object()
        self._worker.schedule(owner)

    @property
    def purge_pending(self) -> bool:
        """Whether the server has yet to confirm one of this process's removals."""
        return bool(self._unpurged)

    def purge(self) -> None:
        """Finish this process's removals, and those that others have left."""
        for owner in list(self._unpurged):
            self._work(owner)
        self._work(None)

    def clear(self) -> None:
        """Delete all our collections, those of other models and versions too."""
        with reporting():
            for collection in self._all_collections():
                collection.delete()
        self._forget()

    def close(self) -> None:
        """Give removals a moment to finish. The rest are noted for any other process."""
        self._worker.close(wait=2)
        with suppress(LlamaMemError):
            for owner in list(self._unpurged):
                self.before_removal(owner)
        if self._client:
            self._client.close()

    def _search(self, history: History, query: IndexQuery) -> IndexMatches:
        is_trusted = history in self._uploads
        upload, warning = self._upload_of(history), None
        deadline = time.monotonic() + self._config.timeout / 2
        try:
            with reporting():
                while self._upload_some(history) and not warning:
                    if time.monotonic() > deadline:
                        warning = "some messages are still being copied to the Qdrant server"
        except CollectionGone:
            raise
        except RecallError as error:  # At its quota, a server still searches what it has.
            warning = f"some messages could not be searched: {error}"
        only = None if query.only is None else [upload.ids[row] for row in query.only]
        without = [upload.ids[row] for row in query.without]

        def best(kind: str, vector: Any) -> Scored:
            if not upload.held[kind]:
                return []
            collection = self._collection(history.model if kind == DENSE else None)
            found = collection.search(upload.disguise.tenant, vector, query.limit, only, without)
            expected = min(
                query.limit, collection.max_results, len(upload.held[kind]) - len(without)
            )
            if kind == DENSE and is_trusted and only is None and len(found) < expected:
                raise CollectionGone("the Qdrant server at recall.url has lost points")
            return [(upload.rows[id_], score) for id_, score in found if id_ in upload.rows]

        dense = [] if query.dense is None else best(DENSE, upload.disguise.dense(query.dense))
        return IndexMatches(
            dense, best(KEYWORDS, upload.disguise.keywords(query.keywords)), warning
        )

    def _upload_of(self, history: History) -> _Upload:
        upload = self._uploads.get(history)
        is_current = upload and upload.stamp == (history.generation, history.model)
        if upload and is_current and time.monotonic() < upload.began + TRUST_SECONDS:
            return upload
        upload = _Upload(history)
        upload.held[KEYWORDS] = self._collection(None).ids(upload.disguise.tenant)
        if history.model:
            upload.held[DENSE] = self._collection(history.model).ids(upload.disguise.tenant)
        upload.missing(history, KEYWORDS)
        if not upload.held[KEYWORDS] <= upload.rows.keys():
            self.after_removal(history.owner)  # Or they are newer than the history: a purge tells.
        self._uploads[history] = upload
        return upload

    def _upload_some(self, history: History) -> bool:
        """Returns False if nothing was missing."""
        upload = self._upload_of(history)
        kind = KEYWORDS if upload.missing(history, KEYWORDS) else DENSE
        missing, disguise = upload.missing(history, kind), upload.disguise
        if not (rows := list(islice(reversed(missing), POINTS_PER_STEP))):
            return False
        ids = [upload.ids[row] for row in rows]
        if kind == KEYWORDS:
            words = [disguise.keywords(document_vector(history.text(row))) for row in rows]
            self._collection(None).add_keywords(disguise.tenant, dict(zip(ids, words, strict=True)))
        else:
            dense = disguise.dense(as_floats([history.vector(row) or b"" for row in rows]))
            by_id = dict(zip(ids, dense, strict=True))
            self._collection(history.model).add_dense(disguise.tenant, by_id)
        del missing[-len(rows) :]
        upload.held[kind].update(ids)
        if history.is_behind():  # What was just added may have been erased meanwhile.
            self.after_removal(history.owner)
        return True

    def _work(self, owner: str | None) -> float | None:
        try:
            with reporting():
                if owner is None:
                    self._finish_abandoned()
                elif token := self._unpurged.get(owner):
                    self.before_removal(owner)
                    self._prune(self._tenant(owner), lambda: self._ids_in_store(owner))
                    if self._unpurged.get(owner) is token:
                        self._unpurged.pop(owner, None)
        except LlamaMemError as error:
            self.purge_error = describe(error)
            raise
        if not self._unpurged:
            self.purge_error = None
        return SWEEP_SECONDS if owner is None else None

    def _finish_abandoned(self) -> None:
        """A hash does not say whose points they are, so all go. The store refills them."""
        own = {self._tenant(owner) for owner in list(self._unpurged)}
        for list_id in self._repository.lists(KEEPER):
            if list_id.session_id and list_id.session_id not in own:
                self._prune(list_id.session_id, set)
                self._uploads.clear()

    def _prune(self, tenant: str, wanted: Callable[[], set[str]]) -> None:
        """Delete the tenant's other points. They are listed first, so that no new one is hit."""
        with span("purge"):
            note = REMOVALS.of(tenant)
            version = self._repository.read(KEEPER, note).version
            listed = {collection: collection.ids(tenant) for collection in self._all_collections()}
            kept = wanted()
            for collection, ids in listed.items():
                collection.remove(ids - kept)
            with suppress(Conflict):  # There has been another removal since.
                self._repository.commit(KEEPER, Change(note, keep=0, expect=version))

    def _ids_in_store(self, owner: str) -> set[str]:
        history = self._histories.get(owner)
        with history.lock:
            return set(map(Disguise(owner, history.secret).point_id, history.keys.values()))

    def _tenant(self, owner: str) -> str:
        return Disguise(owner, self._repository.secret(owner)).tenant

    def _healing[T](self, work: Callable[[], T]) -> T:
        """If points or a collection have been deleted, try once more, which refills them."""
        with suppress(CollectionGone), reporting():
            return work()
        self._forget()
        with reporting():
            return work()

    def _forget(self) -> None:
        self._collections = {}
        self._uploads.clear()

    def _connected(self) -> QdrantClient:
        with self._lock:
            self._client = self._client or qdrant_collections.connect(self._config)
            return self._client

    def _names(self) -> list[str]:
        ours = re.compile(rf"{self._config.collection}\.\w+\.\w+")
        names = [it.name for it in self._connected().get_collections().collections]
        return sorted(filter(ours.fullmatch, names))

    def _all_collections(self) -> list[TenantCollection]:
        return [TenantCollection(self._connected(), it, self._config) for it in self._names()]

    def _collection(self, model: bytes | None) -> TenantCollection:
        # No lock is held over a request, or each caller would wait out the others' time-outs.
        if collection := self._collections.get(model):
            return collection
        qdrant_collections.check_version(self._connected())
        name = f"{self._config.collection}.{KEYWORDS}.{KEYWORDS_VERSION}"
        if model:
            stem = f"{self._config.collection}.{DENSE}."
            known = [it.removeprefix(stem) for it in self._names() if it.startswith(stem)]
            same = (it for it in known if is_same_model(bytes.fromhex(it), model))
            name = stem + next(same, model.hex())
        collection = TenantCollection(self._connected(), name, self._config)
        return self._collections.setdefault(model, collection)
