"""The requests that go to a Qdrant server: one collection for keywords, and one for each model."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from itertools import batched
from typing import Any

from llama_index.core.schema import BaseNode, TextNode
from llama_index.core.vector_stores.types import VectorStoreQuery
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import QdrantClient, models
from qdrant_client.http.exceptions import ResponseHandlingException, UnexpectedResponse

from llamamem.config.schema import RecallConfig
from llamamem.errors import LlamaMemError, RecallError
from llamamem.recall.embedding import Vectors
from llamamem.recall.index.interface import KEYWORDS, TENANT
from llamamem.recall.keywords import Sparse

# Earlier servers ignore the request for a user's own IDF, so others' words would move the ranking.
OLDEST_SERVER = (1, 19)
# Strict mode may lower these.
IDS_PER_REQUEST, POINTS_PER_REQUEST = 10_000, 128

_SERVER = "the Qdrant server at recall.url"
_TENANT_INDEX: dict[str, Any] = {
    "field_name": TENANT,
    "field_schema": models.KeywordIndexParams(type=models.KeywordIndexType.KEYWORD, is_tenant=True),
}


class CollectionGone(RecallError):
    """Someone has deleted a collection."""


def connect(config: RecallConfig) -> QdrantClient:
    """A client. It sends nothing yet."""
    url = config.url.get_secret_value() if config.url else ""
    return QdrantClient(
        url=url,
        port=443 if url.lower().startswith("https:") else 6333,  # Unless the URL has one.
        api_key=config.api_key.get_secret_value() if config.api_key else None,
        timeout=math.ceil(config.timeout),
        check_compatibility=False,
    )


def check_version(client: QdrantClient) -> None:
    """Refuse a server that is too old."""
    version = client.info().version
    if tuple(map(int, version.split(".")[:2])) < OLDEST_SERVER:
        needed = ".".join(map(str, OLDEST_SERVER))
        raise RecallError(f"{_SERVER} is version {version}; upgrade it to {needed} or later")


@contextmanager
def reporting() -> Iterator[None]:
    """Raises `RecallError` with the server's own reason. The client's errors may quote the URL."""
    try:
        yield
    except LlamaMemError:
        raise
    except UnexpectedResponse as error:
        answer = f"{_SERVER} answered {error.status_code} {error.reason_phrase}"
        with suppress(ValueError, KeyError, TypeError):
            answer += f": {error.structured()['status']['error'][:300]}"
        kind = CollectionGone if error.status_code == HTTPStatus.NOT_FOUND else RecallError
        raise kind(answer) from None
    except Exception as error:
        cause = error.source if isinstance(error, ResponseHandlingException) else error
        raise RecallError(f"{_SERVER} failed: {type(cause).__name__}") from None


class TenantCollection:
    """One collection, which is created by the first point added to it.

    Opening, searching and deleting create nothing, so they work on a server that is at its quota.
    """

    def __init__(self, client: QdrantClient, name: str, config: RecallConfig) -> None:
        self.name, self._client, self._config = name, client, config
        self._store = QdrantVectorStore(name, client)
        self._is_indexed = self.exists = False
        self.max_results = self._max_ids = IDS_PER_REQUEST
        self._batch_size = POINTS_PER_REQUEST
        self._inspect()

    def ids(self, tenant: str) -> set[Any]:
        """The ids of the tenant's points."""
        found: set[Any] = set()
        offset = None
        while self.exists or self._inspect():
            records, offset = self._client.scroll(
                self.name, _filter(tenant), self.max_results, offset=offset, with_payload=False
            )
            found.update(record.id for record in records)
            if offset is None:
                break
        return found

    def remove(self, ids: Collection[Any]) -> None:
        """Delete points."""
        for some in batched(ids, self._max_ids, strict=False):
            self._store.delete_nodes(list(some))

    def delete(self) -> None:
        """Delete the whole collection."""
        self._store.clear()

    def add_dense(self, tenant: str, vectors: Mapping[str, Vectors]) -> None:
        """Add points, by their ids. The nodes have no text."""
        nodes: list[BaseNode] = [
            TextNode(id_=id_, embedding=vector.tolist(), metadata={TENANT: tenant})
            for id_, vector in vectors.items()
        ]
        if not self._is_indexed:
            # The first point goes alone, since strict mode's limits are not known before it.
            self._creating_store(len(nodes[0].get_embedding())).add(nodes[:1])
            self._inspect()
        self._store.batch_size, self._store.max_retries = self._batch_size, 0
        self._store.add(nodes)

    def add_keywords(self, tenant: str, vectors: Mapping[str, Sparse]) -> None:
        """As `add_dense`. `QdrantVectorStore` cannot hold points that have no dense vector."""
        if not (self.exists or self._inspect()):
            try:
                self._client.create_collection(
                    self.name,
                    vectors_config={},
                    sparse_vectors_config={
                        KEYWORDS: models.SparseVectorParams(modifier=models.Modifier.IDF)
                    },
                    shard_number=self._config.shards,
                    replication_factor=self._config.replicas,
                )
            except UnexpectedResponse, ValueError:
                if not self._client.collection_exists(self.name):  # Else another was quicker.
                    raise
        if not self._is_indexed:
            self._client.create_payload_index(self.name, **_TENANT_INDEX)
            self._inspect()
        points = [
            models.PointStruct(id=id_, vector={KEYWORDS: _sparse(it)}, payload={TENANT: tenant})
            for id_, it in vectors.items()
        ]
        for some in batched(points, self._batch_size, strict=False):
            self._client.upsert(self.name, list(some), wait=True)

    def search(
        self,
        tenant: str,
        vector: Vectors | Sparse,
        limit: int,
        only: list[Any] | None,
        without: list[Any],
    ) -> list[tuple[str, float]]:
        """The best points. If the server allows no list of ids that long, others come too."""
        if len(only or without) > self._max_ids:
            only, without, limit = None, [], self.max_results
        allowed, limit = _filter(tenant, only, without), min(limit, self.max_results)
        if isinstance(vector, tuple):
            reply = self._client.query_points(
                self.name,
                _sparse(vector),
                using=KEYWORDS,
                query_filter=allowed,
                search_params=models.SearchParams(
                    idf=models.IdfCorpusParams(corpus=_filter(tenant))
                ),
                limit=limit,
                with_payload=False,
            )
            return [(str(point.id), point.score) for point in reply.points]
        query = VectorStoreQuery(query_embedding=vector.tolist(), similarity_top_k=limit)
        found = self._store.query(query, qdrant_filters=allowed)
        return list(zip(found.ids or (), found.similarities or (), strict=True))

    def _creating_store(self, size: int) -> QdrantVectorStore:
        """A store that creates the collection and its tenant index, whichever is missing."""
        dense = models.VectorParams(
            size=size,
            distance=models.Distance.COSINE,
            datatype=models.Datatype.FLOAT16,
            # A graph for each tenant, and none across them: no search crosses users.
            hnsw_config=models.HnswConfigDiff(m=0, payload_m=16),
        )
        return QdrantVectorStore(
            self.name,
            self._client,
            dense_config=dense,
            shard_number=self._config.shards,
            replication_factor=self._config.replicas,
            max_retries=0,
            index_doc_id=False,
            payload_indexes=[_TENANT_INDEX],
        )

    def _inspect(self) -> bool:
        """Learn whether the collection is ready for points, and what its strict mode allows."""
        if not self._client.collection_exists(self.name):
            return False
        info = self._client.get_collection(self.name)
        self._is_indexed = TENANT in info.payload_schema
        if (strict := info.config.strict_mode_config) and strict.enabled:
            self.max_results = min(strict.max_query_limit or IDS_PER_REQUEST, IDS_PER_REQUEST)
            self._max_ids = min(strict.condition_max_size or IDS_PER_REQUEST, IDS_PER_REQUEST)
            self._batch_size = min(
                strict.upsert_max_batchsize or self._batch_size, self._batch_size
            )
        if not self.exists:  # A store looks at the collection's vectors only when it is made.
            self._store = QdrantVectorStore(self.name, self._client)
        self.exists = self._is_indexed or bool(info.points_count)
        return self.exists


def _sparse(vector: Sparse) -> models.SparseVector:
    return models.SparseVector(indices=vector[0], values=vector[1])


def _filter(tenant: str, only: list[Any] | None = None, without: Any = None) -> models.Filter:
    must: list[Any] = [models.FieldCondition(key=TENANT, match=models.MatchValue(value=tenant))]
    if only is not None:
        must.append(models.HasIdCondition(has_id=only))
    must_not: list[Any] | None = [models.HasIdCondition(has_id=without)] if without else None
    return models.Filter(must=must, must_not=must_not)
