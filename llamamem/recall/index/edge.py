"""One Qdrant Edge shard, in our terms. Every call holds the GIL, so each is kept short."""

import ctypes
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import qdrant_edge as q

from llamamem.recall.index.contract import DENSE, KEYWORDS, TENANT, Point, Query, Scored
from llamamem.runtime.forking import restart_after_fork

COPY_CHUNK = 256
_NO_LIMIT = 2**31


class Edge:
    """Not safe for threads. Raises plain exceptions, and Rust's panics."""

    def __init__(self, path: Path, new_size: int | None = None) -> None:
        """Load the shard at `path`, or create one for vectors of `new_size`."""
        self.path = path
        self._shard = _create(path, new_size) if new_size else q.EdgeShard.load(str(path))
        restart_after_fork(self)

    def after_fork(self) -> None:
        # Freeing a shard saves it, which in a child would write over the parent's files.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._shard))

    def tenants(self) -> set[str]:
        hits = self._shard.facet(q.FacetRequest(TENANT, _NO_LIMIT, exact=True)).hits
        return {str(hit.value) for hit in hits if hit.count}

    def ids(self, tenant: str, among: Collection[int] | None) -> set[int]:
        request = q.ScrollRequest(None, _NO_LIMIT, _filter(tenant, among), False, False)
        records: list[Any] = self._shard.scroll(request)[0]
        return {record.id for record in records}

    def add(self, tenant: str, points: Sequence[Point]) -> None:
        self._upsert(
            [
                q.Point(id_, {DENSE: dense, KEYWORDS: q.SparseVector(*keywords)}, {TENANT: tenant})
                for id_, dense, keywords in points
            ]
        )

    def remove(self, ids: Collection[int]) -> None:
        self._shard.update(q.UpdateOperation.delete_points(list(ids)))

    def search(self, tenant: str, query: Query) -> tuple[Scored, Scored]:
        # Fetching more and dropping the unwanted is quicker than a filter that excludes them.
        allowed, without = _filter(tenant, query.only), set(query.without)
        limit = query.limit + len(without)

        def best(vector: Any, using: str, params: q.SearchParams | None = None) -> Scored:
            nearest = q.Query.Nearest(vector, using)
            request = q.QueryRequest(limit, query=nearest, filter=allowed, params=params)
            points: list[Any] = self._shard.query(request)
            return [(it.id, it.score) for it in points if it.id not in without][: query.limit]

        own_idf = q.SearchParams(idf=q.IdfParams(_filter(tenant)))
        return best(query.dense, DENSE), best(q.SparseVector(*query.keywords), KEYWORDS, own_idf)

    def copy_chunk(self, target: Edge, start: Any) -> Any:
        """Copy a few points, from the id `start` on. Returns the next id, or None at the end."""
        request = q.ScrollRequest(start, COPY_CHUNK, with_payload=True, with_vector=True)
        page: tuple[list[Any], Any] = self._shard.scroll(request)
        target._upsert([q.Point(record.id, record.vector, record.payload) for record in page[0]])
        return page[1]

    def write_back(self) -> None:
        """Wait for the disk without the GIL, so that `save` has little left to wait for."""
        for path in self.path.rglob("*"):
            if path.suffix in (".dat", ".mmap"):
                with path.open("r+b") as file:
                    os.fsync(file)

    def save(self) -> None:
        self._shard.flush()

    def close(self) -> None:
        self._shard.close()

    def _upsert(self, points: list[q.Point]) -> None:
        self._shard.update(q.UpdateOperation.upsert_points(points))


def _create(path: Path, size: int) -> q.EdgeShard:
    half = q.VectorStorageDatatype.Float16
    config = q.EdgeConfig(
        vectors={DENSE: q.EdgeVectorParams(size, q.Distance.Dot, datatype=half)},
        sparse_vectors={KEYWORDS: q.EdgeSparseVectorParams(modifier=q.Modifier.Idf)},
        max_search_threads=1,
        # The chat store is the log. A second one would triple the files.
        wal_enabled=False,
    )
    shard = q.EdgeShard.create(str(path), config)
    shard.update(q.UpdateOperation.create_field_index(TENANT, q.KeywordIndexParams(is_tenant=True)))
    return shard


def _filter(tenant: str, only: Collection[int] | None = None) -> q.Filter:
    must: list[Any] = [q.FieldCondition(TENANT, match=q.MatchValue(tenant))]
    if only is not None:
        must.append(q.HasIdCondition(set(only)))
    return q.Filter(must)
