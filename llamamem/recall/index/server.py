"""A Qdrant server, shared by every process. Each embedding model has a collection of its own."""

import itertools
import math
import re
import shutil
import tempfile
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from http import HTTPStatus
from pathlib import Path
from typing import Any

import msgspec
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import QdrantClient, models
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from llamamem.config.schema import RecallConfig
from llamamem.errors import LlamaMemError, RecallError
from llamamem.recall.index.contract import (
    DENSE,
    KEYWORDS,
    TENANT,
    Fingerprint,
    Index,
    Point,
    Points,
    Purge,
    Query,
    Scored,
    StaleIndex,
)
from llamamem.recall.index.markers import delete_markers, due_markers
from llamamem.runtime.forking import restart_after_fork

PAGE = 10_000
_TENANT_INDEX: dict[str, Any] = {
    "field_name": TENANT,
    "field_schema": models.KeywordIndexParams(type=models.KeywordIndexType.KEYWORD, is_tenant=True),
}


def connect(config: RecallConfig) -> QdrantClient:
    return QdrantClient(
        url=config.url.get_secret_value() if config.url else None,
        api_key=config.api_key.get_secret_value() if config.api_key else None,
        timeout=math.ceil(config.timeout),
        check_compatibility=False,
    )


@contextmanager
def _reporting() -> Iterator[None]:
    """The client's own errors may quote the URL or the request, so only their kind is kept."""
    try:
        yield
    except LlamaMemError:
        raise
    except UnexpectedResponse as error:
        kind = StaleIndex if error.status_code == HTTPStatus.NOT_FOUND else RecallError
        status = f"{error.status_code} {error.reason_phrase}"
        raise kind(f"the Qdrant server at recall.url answered {status}") from None
    except Exception as error:
        cause = error.source if isinstance(error, ResponseHandlingException) else error
        raise RecallError(
            f"the Qdrant server at recall.url failed: {type(cause).__name__}"
        ) from None


class ServerPoints(Points):
    """`QdrantVectorStore` sets up the tenant index and deletes. Adds and searches use its client:
    its own `add` would store the text, and its `query` would fuse the two lists of scores."""

    def __init__(self, client: QdrantClient, name: str) -> None:
        self._store = QdrantVectorStore(name, client, payload_indexes=[_TENANT_INDEX])
        self._client, self._name = client, name
        self.is_open = True

    def ids(self, tenant: str, among: Collection[int] | None = None) -> set[int]:
        found: set[Any] = set()
        offset = None
        with self._using():
            while True:
                records, offset = self._client.scroll(
                    self._name, _filter(tenant, among), PAGE, offset=offset, with_payload=False
                )
                found.update(record.id for record in records)
                if offset is None:
                    return found

    def add(self, tenant: str, points: Sequence[Point]) -> None:
        structs = [
            models.PointStruct(
                id=id_, vector={DENSE: dense, KEYWORDS: _sparse(*words)}, payload={TENANT: tenant}
            )
            for id_, dense, words in points
        ]
        with self._using():
            self._client.upsert(self._name, structs, wait=True)

    def remove(self, ids: Collection[int]) -> None:
        numbers: list[Any] = list(ids)
        with self._using():
            self._store.delete_nodes(numbers)

    def search(self, tenant: str, query: Query) -> tuple[Scored, Scored]:
        allowed = _filter(tenant, query.only, query.without)
        shared: dict[str, Any] = {"filter": allowed, "limit": query.limit, "with_payload": False}
        own_idf = models.SearchParams(idf=models.IdfCorpusParams(corpus=_filter(tenant)))
        words = _sparse(*query.keywords)
        requests = [
            models.QueryRequest(query=query.dense, using=DENSE, **shared),
            models.QueryRequest(query=words, using=KEYWORDS, params=own_idf, **shared),
        ]
        with self._using():
            replies = self._client.query_batch_points(self._name, requests)
        dense, keywords = ([(int(p.id), p.score) for p in reply.points] for reply in replies)
        return dense, keywords

    def discard(self) -> None:
        with self._using():
            self._store.clear()
        self.is_open = False

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with _reporting():
                yield
        except StaleIndex:
            self.is_open = False
            raise


class ServerIndex(Index):
    def __init__(self, config: RecallConfig, folder: Path | None) -> None:
        """`folder` keeps the removals that the server has yet to hear of."""
        self._config, self._is_temporary = config, folder is None
        self._folder = (folder or Path(tempfile.mkdtemp(prefix="llamamem-"))).expanduser()
        address = config.url and config.url.get_secret_value(), config.collection
        self._markers = self._folder.absolute() / f"server-{_digest(address)}"
        self._reset()
        restart_after_fork(self)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._client: QdrantClient | None = None
        self._points: ServerPoints | None = None

    def after_fork(self) -> None:
        self._is_temporary = False  # The parent deletes it.
        self._reset()

    def open(self, fingerprint: Fingerprint) -> Points:
        # No lock is held over a request, or each caller would wait out the others' time-outs.
        if not (self._points and self._points.is_open):
            with _reporting():
                points = ServerPoints(self._connected(), self._collection_for(fingerprint))
            with self._lock:
                if not (self._points and self._points.is_open):
                    self._points = points
        return self._points

    def marker_folders(self) -> list[Path]:
        return [self._markers]

    def purge(self, purge: Purge) -> None:
        if not (markers := due_markers(self._markers, purge.due_by)):
            return
        ours = re.compile(rf"{self._config.collection}\.[0-9a-f]+\.\d+")
        with _reporting():
            client = self._connected()
            for collection in client.get_collections().collections:
                if purge.should_stop():
                    return
                if ours.fullmatch(collection.name):
                    points = ServerPoints(client, collection.name)
                    purge.prune(points, {marker.tenant for marker in markers})
        delete_markers(markers)

    def close(self) -> None:
        if self._client:
            self._client.close()
        if self._is_temporary:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _connected(self) -> QdrantClient:
        with self._lock:
            self._client = self._client or connect(self._config)
            return self._client

    def _collection_for(self, fingerprint: Fingerprint) -> str:
        stem = f"{self._config.collection}.{_digest((fingerprint.name, fingerprint.size))}"
        names = (f"{stem}.{number}" for number in itertools.count())
        return next(name for name in names if self._claim(name, fingerprint).matches(fingerprint))

    def _claim(self, name: str, fingerprint: Fingerprint) -> Fingerprint:
        """Create the collection if there is none, and return the fingerprint that it has."""
        client = self._connected()
        if not client.collection_exists(name):
            dense = models.VectorParams(size=fingerprint.size, distance=models.Distance.DOT)
            keywords = models.SparseVectorParams(modifier=models.Modifier.IDF)
            try:
                client.create_collection(
                    name,
                    {DENSE: dense},
                    {KEYWORDS: keywords},
                    # A graph for each tenant, and none across them: no search crosses users.
                    hnsw_config=models.HnswConfigDiff(m=0, payload_m=16),
                    metadata=msgspec.to_builtins(fingerprint),
                )
            except UnexpectedResponse, ValueError:
                if not client.collection_exists(name):  # Else another process was quicker.
                    raise
        return msgspec.convert(client.get_collection(name).config.metadata, Fingerprint)


def _digest(value: object) -> str:
    return blake2b(repr(value).encode(), digest_size=6).hexdigest()


def _sparse(indices: list[int], values: list[float]) -> models.SparseVector:
    return models.SparseVector(indices=indices, values=values)


def _filter(
    tenant: str, only: Collection[int] | None = None, without: Collection[int] = ()
) -> models.Filter:
    must: list[Any] = [models.FieldCondition(key=TENANT, match=models.MatchValue(value=tenant))]
    if only is not None:
        must.append(models.HasIdCondition(has_id=list(only)))
    must_not: list[Any] | None = [models.HasIdCondition(has_id=list(without))] if without else None
    return models.Filter(must=must, must_not=must_not)
