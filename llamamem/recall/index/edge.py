"""A Qdrant Edge shard that holds a few users' points. Its calls hold the GIL, so each is short."""

import ctypes
import secrets
import shutil
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import qdrant_edge as q

from llamamem.recall.embedding import as_floats
from llamamem.recall.history import History
from llamamem.recall.index.disguise import Disguise
from llamamem.recall.index.interface import (
    DENSE,
    KEYWORDS,
    TENANT,
    IndexMatches,
    IndexQuery,
    Scored,
)
from llamamem.recall.keywords import document_vector
from llamamem.runtime.forking import restart_after_fork

POINTS_PER_UPDATE = 128
MIN_FREE_BYTES = 16_000_000
# A point's id is its user's number in the shard, and below that its row.
ROW_BITS = 32
# Edge cuts its list anywhere among equal scores, and their last digits differ between shards. So
# that workers agree, this many more are fetched, and of equal ones the newest are kept.
SPARE_FOR_TIES = 32
SCORE_DIGITS = 4


@dataclass(eq=False)
class Resident:
    """One generation of a history in a shard, and how much of it has been copied in."""

    history: History
    generation: int
    shard: Shard
    number: int
    texts: int = 0
    embedded: int = 0

    def __post_init__(self) -> None:
        self.disguise = Disguise(self.history.owner, self.history.secret)
        self.first_id = self.number << ROW_BITS
        self.is_theirs = q.FieldCondition(TENANT, match=q.MatchValue(str(self.number)))


class Shard:
    """Edge keeps deleted points in its files, so none is ever deleted: the whole shard is.

    Hold `lock` to search it. It raises plain exceptions, and Rust's panics.
    """

    def __init__(self, folder: Path) -> None:
        """Its files are made by the first search."""
        self.path = folder / f"shard-{secrets.token_hex(6)}"
        self.lock = threading.Lock()
        self.residents: list[Resident] = []
        self.last_use = time.monotonic()
        self.is_deleted = False
        self._edge: q.EdgeShard | None = None
        # Of the dense vectors that it has a place for.
        self._sizes: set[int] = set()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Freeing a shard saves it, which in a child would write over the parent's files."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._edge))

    def search(self, resident: Resident, query: IndexQuery) -> IndexMatches:
        """Copy in what is new in the resident's history, then search it."""
        edge = self._edge = self._edge or self._create()
        self._fill(edge, resident)
        self.last_use, first_id = time.monotonic(), resident.first_id
        # A user who has the shard to themselves needs no filter, which is quicker.
        theirs: list[Any] = [resident.is_theirs] if len(self.residents) > 1 else []
        own_idf = q.SearchParams(idf=q.IdfParams(q.Filter(theirs))) if theirs else None
        if query.only is not None:
            theirs = [*theirs, q.HasIdCondition({first_id + row for row in query.only})]
        allowed = q.Filter(theirs) if theirs else None
        # Fetching more and dropping the unwanted is quicker than a filter that excludes them.
        without = set(query.without)

        def best(vector: Any, using: str, params: q.SearchParams | None = None) -> Scored:
            nearest = q.Query.Nearest(vector, using)
            limit = query.limit + len(without) + SPARE_FOR_TIES
            request = q.QueryRequest(limit, query=nearest, filter=allowed, params=params)
            points: list[Any] = edge.query(request)
            scored = [(point.id - first_id, point.score) for point in points]
            scored.sort(key=lambda it: (round(it[1], SCORE_DIGITS), it[0]), reverse=True)
            return [it for it in scored if it[0] not in without][: query.limit]

        dense: Scored = []
        if query.dense is not None and resident.embedded:
            vector = resident.disguise.dense(query.dense).tolist()
            dense = best(vector, _dense_name(len(vector)))
        words = q.SparseVector(*resident.disguise.keywords(query.keywords))
        return IndexMatches(dense, best(words, KEYWORDS, own_idf))

    def delete(self) -> None:
        """Remove its files, once the search in progress has ended."""
        with self.lock:
            self.is_deleted = True
            # Closing saves the shard, and has nothing to wait for once the files are gone.
            shutil.rmtree(self.path, ignore_errors=True)
            self._edge = None
            shutil.rmtree(self.path, ignore_errors=True)  # Windows deletes no open file.

    def _create(self) -> q.EdgeShard:
        self._check_space()
        self.path.mkdir()
        config = q.EdgeConfig(
            sparse_vectors={KEYWORDS: q.EdgeSparseVectorParams(modifier=q.Modifier.Idf)},
            max_search_threads=1,
            wal_enabled=False,
        )
        edge = q.EdgeShard.create(str(self.path), config)
        by_tenant = q.KeywordIndexParams(is_tenant=True)
        edge.update(q.UpdateOperation.create_field_index(TENANT, by_tenant))
        return edge

    def _fill(self, edge: q.EdgeShard, resident: Resident) -> None:
        history, first_id = resident.history, resident.first_id
        new_texts = history.texts[resident.texts :]
        first_new = new_texts[0] if new_texts else len(history.table)
        late_vectors = [row for row in history.embedded[resident.embedded :] if row < first_new]
        if new_texts or late_vectors:
            self._check_space()
        payload = {TENANT: str(resident.number)}
        for rows in batched(new_texts, POINTS_PER_UPDATE, strict=False):
            dense = self._dense_vectors(edge, resident, rows)
            points = []
            for row in rows:
                words = resident.disguise.keywords(document_vector(history.text(row)))
                vectors: Any = {KEYWORDS: q.SparseVector(*words), **dense.get(row, {})}
                points.append(q.Point(first_id + row, vectors, payload))
            edge.update(q.UpdateOperation.upsert_points(points))
        for rows in batched(late_vectors, POINTS_PER_UPDATE, strict=False):
            dense = self._dense_vectors(edge, resident, rows)
            updates = [q.PointVectors(first_id + row, it) for row, it in dense.items()]
            edge.update(q.UpdateOperation.update_vectors(updates))
        resident.texts, resident.embedded = len(history.texts), len(history.embedded)

    def _dense_vectors(
        self, edge: q.EdgeShard, resident: Resident, rows: Iterable[int]
    ) -> dict[int, dict[str, Any]]:
        """By row, for the rows that have one."""
        stored = {row: it for row in rows if (it := resident.history.vector(row))}
        if not stored:
            return {}
        matrix: Sequence[Any] = list(resident.disguise.dense(as_floats(list(stored.values()))))
        name, size = _dense_name(len(matrix[0])), len(matrix[0])
        if size not in self._sizes:
            half, cosine = q.VectorStorageDatatype.Float16, q.Distance.Cosine
            edge.update(q.UpdateOperation.create_dense_vector(name, size, cosine, datatype=half))
            self._sizes.add(size)
        # Edge reads a memory view twice as fast as an array, or as making a list of it.
        return {row: {name: memoryview(it)} for row, it in zip(stored, matrix, strict=True)}

    def _check_space(self) -> None:
        """Edge writes through memory maps, where a full disk kills the process."""
        if shutil.disk_usage(self.path.parent).free < MIN_FREE_BYTES:
            raise OSError("its disk is almost full")


def _dense_name(size: int) -> str:
    return f"{DENSE}-{size}"
