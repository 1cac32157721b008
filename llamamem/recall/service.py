"""Recall as the engine sees it: what to put in a prompt, searches, and the upkeep of vectors."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from llamamem.config.schema import RecallConfig
from llamamem.errors import InputError, RecallError
from llamamem.recall.backlog import Backlog, IndexStatus, Progress
from llamamem.recall.history import Histories, History
from llamamem.recall.index.interface import Index
from llamamem.recall.indexer import Indexer, newest_first
from llamamem.recall.passages import Passage
from llamamem.recall.query import RecallQuery
from llamamem.recall.ranking.search_hits import find
from llamamem.recall.ranking.select import select
from llamamem.recall.ranking.source import SEARCH_DEPTH, Source
from llamamem.recall.reader import Reading, ReadingTools
from llamamem.recall.rerank import reranker
from llamamem.recall.table import KINDS, SearchFilter
from llamamem.records.prompt_record import Hit, Kind, Recalled
from llamamem.repository.core import Repository, Written
from llamamem.repository.fence import Fence, current_fence
from llamamem.repository.leases import Leases
from llamamem.repository.lists import FACT_EDITS, FACTS, MESSAGES, SUMMARIES, VECTOR_KINDS, ListKind
from llamamem.repository.names import user_id_of
from llamamem.runtime.tracing import span

if TYPE_CHECKING:
    from llama_index.core.base.embeddings.base import BaseEmbedding
    from llama_index.core.postprocessor.types import BaseNodePostprocessor

log = logging.getLogger("llamamem")

# A reply does not wait for the vectors of under this share of a history. They follow in a moment.
NEGLIGIBLE_SHARE = 0.02


class Recall:
    """Finds what bears on a question in a user's memory. It is safe to call from many threads."""

    def __init__(
        self,
        repository: Repository,
        leases: Leases,
        config: RecallConfig,
        *,
        folder: Path | None,
        max_facts: int,
        embed_model: BaseEmbedding | None = None,
        postprocessors: Sequence[BaseNodePostprocessor] = (),
    ) -> None:
        """Opens nothing. With no `folder`, the embedded index goes in the temporary folder."""
        self._repository, self._config, self._max_facts = repository, config, max_facts
        self.token_limit = config.token_limit
        # Whether recall is sure to be all work and no waiting for a server.
        self.is_local = config.enabled and not (embed_model or config.url or postprocessors)
        self._kinds: set[ListKind[Any]] = {FACTS, FACT_EDITS} if max_facts else set()
        if config.enabled:
            self._kinds |= {MESSAGES, SUMMARIES, *VECTOR_KINDS}
        self._histories = Histories(repository, self._kinds)
        self._index = _index_for(config, folder, repository, self._histories)
        indexer = Indexer(repository, leases, config.embedding, embed_model)
        self._reader = ReadingTools(indexer, self._index, config)
        self._backlog = Backlog(repository, self._histories, indexer, self._index)
        self._rerank = reranker(postprocessors)
        # Why the last search fell short, if it did.
        self._search_error: str | None = None
        repository.watch(self._on_written)

    def recall(self, query: RecallQuery) -> Recalled:
        """What to send with the question. Only a failure of the store raises."""
        if not self._kinds:
            return Recalled()
        with span("recall") as counts:
            recalled = self._recall(self._histories_of(query.owner, query.shared), query)
            counts.update(hits=len(recalled.hits), tokens=recalled.tokens)
        return recalled

    def search(
        self,
        query: str,
        owner: str,
        limit: int = 5,
        *,
        session_id: str | None = None,
        kind: Kind | Collection[Kind] | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        where: Mapping[str, Any] | None = None,
        min_relevance: float = 0.0,
        now: datetime | None = None,
        shared: Sequence[str] = (),
    ) -> list[Hit]:
        """The best hits. Text that has no vector after a brief wait is searched by keyword."""
        self._check_enabled()
        kinds = [kind] if isinstance(kind, str) else kind
        if unknown := [kind for kind in kinds or () if kind not in KINDS]:
            raise InputError(f"kind must be one of {', '.join(KINDS)}, not {unknown[0]!r}")
        only = SearchFilter(
            session_id=session_id, kinds=kinds, since=since, until=until, where=where
        )
        look = partial(
            find,
            text=query,
            limit=limit,
            now=now or datetime.now(UTC),
            only=only,
            min_relevance=min_relevance,
        )
        # A tool may be searching, whose turn must not be stored if what it found is erased.
        fences: dict[str | None, Fence] = {}
        if fence := current_fence(self._repository, owner):
            fences = {user_id_of(it): fence.also(it) for it in shared} | {None: fence}
        with span("search") as counts:
            histories = self._histories_of(owner, shared)
            reading = Reading(self._reader, histories, newest_first, max(limit, SEARCH_DEPTH))
            hits = self._run(reading, partial(look, rerank=self._rerank), look)
            counts["hits"] = len(hits)
        for user_id, fence in fences.items():
            fence.note_read(hit.session_id for hit in hits if hit.owner == user_id)
        return hits

    def similar_facts(self, owner: str, text: str, limit: int) -> list[str]:
        """The ids of the current facts that are closest to `text`, in order. Empty on failure."""
        if not (self._config.enabled and self._max_facts):
            return []

        def look(sources: list[Source]) -> list[str]:
            only = SearchFilter(kinds=["fact"])
            hits = find(sources, text, limit, now=datetime.now(UTC), only=only)
            return [hit.source_id for hit in hits]

        def facts(history: History) -> Iterator[int]:
            passages = history.table.passages
            return (key for key, row in history.pending.items() if passages[row].kind == "fact")

        reading = Reading(self._reader, self._histories_of(owner), facts, max(limit, SEARCH_DEPTH))
        try:
            return self._run(reading, look, look)
        except RecallError:
            return []

    def inspect[T](self, owner: str, look: Callable[[Source], T]) -> T:
        """Call `look` with the owner's passages and their raw search, once all are embedded."""
        self._check_enabled()
        self._backlog.finish([owner])
        reading = Reading(self._reader, self._histories_of(owner), newest_first, SEARCH_DEPTH)
        return self._run(reading, lambda sources: look(sources[0]), None)

    def notice(self, owner: str) -> None:
        """The owner has new text: embed it in the background."""
        if self._config.enabled:
            self._backlog.add(owner)

    def before_removal(self, owner: str) -> None:
        """Leave word of an erasure, in case the process dies before `after_removal`."""
        self._index.before_removal(owner)

    def after_removal(self, owner: str) -> None:
        """The owner has lost text: clear it from the index and from memory. This does no I/O."""
        self._index.after_removal(owner)
        if not self._config.enabled:
            self._histories.forget(owner)
        elif owner in self._histories:
            self._backlog.add(owner)

    @property
    def purge_pending(self) -> bool:
        """Whether text that this process removed may still have points in its index."""
        return self._index.purge_pending

    def purge(self) -> None:
        """Get the points of removed text out of the index now."""
        self._index.purge()

    def status(self) -> IndexStatus:
        """The backlog, and what is failing. It makes no request."""
        status = self._backlog.status()
        error = status.error or self._index.purge_error or self._search_error
        return replace(status, error=error, purge_pending=self.purge_pending)

    def flush(
        self, progress: Progress | None = None, owners: Callable[[str], bool] | None = None
    ) -> None:
        """Finish all purging and embedding, or raise what prevents it. `owners` picks whose."""
        self.purge()
        if self._config.enabled:
            self._backlog.flush(owners, progress)
        self._search_error = None

    def reindex(self, progress: Progress | None = None, scope: str = "") -> int:
        """Embed the text of all users in `scope` anew, and return the number of passages."""
        self._check_enabled()
        return self._backlog.redo(scope, progress)

    def clear_index(self) -> None:
        """Drop every user's points. The index fills again from the store, with no embedding."""
        self._index.clear()

    def close(self) -> None:
        """Stop promptly. What has no vector yet is embedded by whoever next needs it."""
        self._backlog.close()
        self._index.close()

    def _histories_of(self, owner: str, shared: Sequence[str] = ()) -> list[History]:
        return [self._histories.get(it) for it in dict.fromkeys([owner, *shared])]

    def _recall(self, histories: list[History], query: RecallQuery) -> Recalled:
        def wanted(history: History) -> Iterator[int]:
            if len(history.pending) > NEGLIGIBLE_SHARE * len(history.texts):
                for key, row in reversed(history.pending.items()):
                    if history is not own or not _is_in_window(history.table.passages[row], query):
                        yield key

        def try_rerank(question: str, hits: list[Hit]) -> list[Hit]:
            try:
                return self._rerank(question, hits) if self._rerank else hits
            except RecallError as error:
                reading.fail(str(error))
                return hits

        own, look = histories[0], partial(select, query=query, max_facts=self._max_facts)
        reading = Reading(self._reader, histories, wanted, SEARCH_DEPTH)
        with own.lock:
            has_more = not all(_is_in_window(passage, query) for passage in own.table.passages)
        if self._config.enabled and (has_more or len(histories) > 1):
            try:
                reranked = partial(look, rerank=self._rerank and try_rerank)
                recalled = self._run(reading, reranked, look)
            except RecallError as error:
                reading.warnings[f"earlier messages were not recalled: {error}"] = None
                recalled = reading.without_search(look)
        else:
            recalled = reading.without_search(look)
        if reading.warnings:
            recalled = replace(recalled, warnings=(*recalled.warnings, *reading.warnings))
        return recalled

    def _run[T](
        self,
        reading: Reading,
        look: Callable[[list[Source]], T],
        rehearse: Callable[[list[Source]], object] | None,
    ) -> T:
        try:
            return reading.run(look, rehearse)
        except RecallError as error:
            reading.error = str(error)
            raise
        finally:
            if reading.error and reading.error != self._search_error:
                log.warning("recall fell short: %s", reading.error)
            self._search_error = reading.error
            for history in reading.histories:
                if history.pending:
                    self._backlog.add(history.owner)

    def _on_written(self, written: Written) -> None:
        if written.is_removal:
            self.after_removal(written.owner)
        elif any(list_id.kind in self._kinds for list_id in written.lists):
            self.notice(written.owner)

    def _check_enabled(self) -> None:
        if not self._config.enabled:
            raise RecallError("recall is switched off (recall.enabled is false)")


def _is_in_window(passage: Passage, query: RecallQuery) -> bool:
    return (
        bool(passage.role)
        and passage.session_id == query.session_id
        and passage.position >= query.window_start
        and passage.source_id not in query.shortened
    )


def _index_for(
    config: RecallConfig, folder: Path | None, repository: Repository, histories: Histories
) -> Index:
    if config.url:
        from llamamem.recall.index.qdrant_server import ServerIndex

        return ServerIndex(config, repository, histories)
    from llamamem.recall.index.embedded import EmbeddedIndex

    return EmbeddedIndex(folder)
