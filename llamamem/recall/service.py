"""Recall as the engine sees it: what to put in a prompt, searches, and keeping the index fit."""

import time
from collections.abc import Collection, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llama_index.core.base.embeddings.base import BaseEmbedding

from llamamem.config.schema import RecallConfig
from llamamem.errors import InputError, RecallError
from llamamem.recall.embedding import LlamaIndexEmbedder
from llamamem.recall.index.contract import Index, tenant_of
from llamamem.recall.indexer import Indexer, Progress
from llamamem.recall.local_model import LocalEmbedder
from llamamem.recall.query import RecallQuery
from llamamem.recall.ranking.search import Rerank
from llamamem.recall.ranking.select import select
from llamamem.recall.ranking.source import Search, Source
from llamamem.recall.reader import InWindow, Look, Reader
from llamamem.recall.rerank import reranker
from llamamem.recall.table import KINDS, PassageTable, SearchFilter
from llamamem.recall.upkeep import CLOSE_SECONDS, Upkeep
from llamamem.records.prompt import Hit, Kind, Recalled
from llamamem.repository.core import Repository, Written
from llamamem.repository.lists import (
    FACT_EDITS,
    FACTS,
    MESSAGES,
    SUMMARIES,
)
from llamamem.runtime.tracing import span
from llamamem.runtime.worker import Worker

if TYPE_CHECKING:
    from llama_index.core.postprocessor.types import BaseNodePostprocessor

# New text waits a moment, so that a busy user's turns are embedded together.
INDEX_DELAY_SECONDS = 0.5
# After this long on one user, the background turns to the others.
SLICE_SECONDS = 1.0
# By then an erasure has ended, one way or the other.
ERASE_SECONDS = 10.0


class Recall:
    def __init__(
        self,
        repository: Repository,
        config: RecallConfig,
        *,
        folder: Path | None,
        max_facts: int,
        embed_model: BaseEmbedding | None = None,
        postprocessors: Sequence[BaseNodePostprocessor] = (),
    ) -> None:
        """Opens nothing. With no `folder`, the embedded index is temporary."""
        self._repository, self._config, self._max_facts = repository, config, max_facts
        embedder = (
            LlamaIndexEmbedder(embed_model) if embed_model else LocalEmbedder(config.embedding)
        )
        self._model_name = embedder.name
        self.token_limit = config.token_limit
        self._index = _index_for(config, folder)
        # Whether recall is sure to be all work and no waiting for a server.
        self.is_local = config.enabled and not (embed_model or config.url or postprocessors)
        kinds: list[Any] = [MESSAGES, SUMMARIES] * config.enabled + [FACTS, FACT_EDITS] * bool(
            max_facts
        )
        self._indexer = Indexer(
            repository,
            self._index,
            embedder,
            kinds,
            on_open=lambda: self._upkeep.watch(),
            on_pending=self.notice,
            on_stale=self.after_removal,
        )
        self._reader = Reader(self._indexer, embedder, reranker(postprocessors), config.timeout)
        self._upkeep: Upkeep = Upkeep(self._index, self._indexer.prune)
        self._worker: Worker[str] = Worker("indexing", self._index_slice)
        self._noticed: set[str] = set()
        repository.watch(self._on_written)
        if self.purge_pending:
            self._upkeep.watch()

    def recall(self, query: RecallQuery) -> Recalled:
        """What to send with the question. Only a failure of the store raises."""
        user_id, session_id, shortened = query.owner, query.session_id, query.shortened
        if not (self._config.enabled or self._max_facts):
            return Recalled()

        def choose(table: PassageTable, search: Search | None, rerank: Rerank | None) -> Recalled:
            source = Source(table, search, self._model_name)
            return select([source], query, max_facts=self._max_facts, rerank=rerank)

        with span("recall") as counts:
            history = self._indexer.history(user_id)
            if self._config.enabled:
                in_window = InWindow(session_id, query.window_start, shortened)
                recalled = self._reader.recall(history, in_window, choose)
            else:
                with history.lock:
                    recalled = choose(history.table, None, None)
            if recalled.warnings:
                self.notice(user_id)
            counts.update(hits=len(recalled.hits), tokens=recalled.tokens)
        return recalled

    def search(
        self,
        query: str,
        user_id: str,
        limit: int = 5,
        *,
        session_id: str | None = None,
        kind: Kind | Collection[Kind] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> list[Hit]:
        """The best hits, after waiting until all of the user's text is indexed."""
        self._check_enabled()
        kinds = [kind] if isinstance(kind, str) else kind
        if unknown := [kind for kind in kinds or () if kind not in KINDS]:
            raise InputError(f"kind must be one of {', '.join(KINDS)}, not {unknown[0]!r}")
        with span("search") as counts:
            hits = self._reader.search(
                self._indexer.history(user_id),
                query,
                limit,
                SearchFilter(session_id=session_id, kinds=kinds, since=since, until=until),
            )
            counts["hits"] = len(hits)
        return hits

    def inspect[T](self, user_id: str, look: Look[T]) -> T:
        """Call `look` with the user's passages and their raw search, once all are indexed."""
        self._check_enabled()
        return self._reader.inspect(self._indexer.history(user_id), look)

    def notice(self, user_id: str) -> None:
        """The user has new text: index it in the background."""
        if self._config.enabled:
            self._noticed.add(user_id)
            self._worker.schedule(user_id, INDEX_DELAY_SECONDS)

    def before_removal(self, user_id: str) -> None:
        """Leave word of an erasure, in case the process dies before `after_removal`."""
        self._upkeep.mark(user_id, ERASE_SECONDS)

    def after_removal(self, user_id: str) -> None:
        """Quick, and takes no user's lock, so it is safe from inside a read of the store."""
        self._upkeep.mark(user_id)

    @property
    def purge_pending(self) -> bool:
        """Whether removed vectors may still be in the index."""
        return bool(self._index.markers())

    def purge(self) -> None:
        """Get removed vectors out now. Other processes get `recall.timeout` to do the same."""
        self._upkeep.purge(self._config.timeout)

    def flush(self, progress: Progress | None = None) -> None:
        """Finish all purging and indexing, or raise what prevents it."""
        self.purge()
        if self._config.enabled:
            user_ids = self._repository.owners()
            if user_ids and self._index.is_spare():
                served = set(self._indexer.histories.keys())
                user_ids = [it for it in user_ids if it in self._noticed or tenant_of(it) in served]
            self._indexer.catch_up_all(user_ids, progress)
            self._indexer.mark_departed()
            self._reader.resume()
        self._upkeep.purge()  # Catching up may have found more that has gone.
        self._index.save()

    def reindex(self, progress: Progress | None = None) -> int:
        """Embed everything anew, and return the number of points."""
        self._check_enabled()
        self._indexer.open().discard()
        user_ids = self._repository.owners()
        self._indexer.catch_up_all(user_ids, progress)
        self._index.save()
        return sum(len(self._indexer.history(user_id).rows) for user_id in user_ids)

    def close(self) -> None:
        """Prompt: what is not yet indexed is indexed when it is next needed."""
        if not self._worker.closed:
            self._worker.close(CLOSE_SECONDS)
            self._upkeep.close()
            self._index.close()

    def _on_written(self, written: Written) -> None:
        if written.is_removal:
            self.after_removal(written.owner)
        self.notice(written.owner)

    def _index_slice(self, user_id: str) -> float | None:
        self._noticed.discard(user_id)
        end = time.monotonic() + SLICE_SECONDS
        is_done = False
        try:
            is_done = self._indexer.catch_up(
                self._indexer.history(user_id),
                should_stop=lambda: self._worker.closed or time.monotonic() > end,
                on_added=lambda _: self._reader.resume(),
            )
        finally:
            if not is_done:
                self._noticed.add(user_id)
        return None if is_done else 0

    def _check_enabled(self) -> None:
        if not self._config.enabled:
            raise RecallError("recall is switched off (recall.enabled is false)")


def _index_for(config: RecallConfig, folder: Path | None) -> Index:
    if config.url:
        from llamamem.recall.index.server import ServerIndex

        return ServerIndex(config, folder)
    from llamamem.recall.index.embedded import EmbeddedIndex

    return EmbeddedIndex(folder)
