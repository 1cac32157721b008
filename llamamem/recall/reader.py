"""Answers questions from one user's history, after bringing the index up to date for them."""

import logging
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from llamamem.errors import RecallError
from llamamem.recall.embedding import Embedder, TooSlow, within
from llamamem.recall.history import History
from llamamem.recall.index.contract import StaleIndex
from llamamem.recall.indexer import Indexer, Needed, is_waiting
from llamamem.recall.ranking.search import Rerank, find
from llamamem.recall.ranking.source import SEARCH_DEPTH, Search, Source
from llamamem.recall.scoring import searcher
from llamamem.recall.table import Mask, PassageTable, Scores, SearchFilter
from llamamem.records.prompt import Hit, Recalled

log = logging.getLogger("llamamem")

# A failure that held up a reply is not tried again by the replies right after it.
PAUSE_SECONDS = 20.0
BACKLOG = "older messages are still being indexed, so recall may have missed some"

type Look[T] = Callable[[Source], T]
Select = Callable[[PassageTable, Search | None, Rerank | None], Recalled]


class InWindow(NamedTuple):
    """The messages that a prompt holds anyway. A reply need not wait for their points."""

    session_id: str
    start: int
    shortened: Collection[str]

    def holds(self, history: History, id_: int) -> bool:
        for row in history.rows[id_]:
            it = history.table.passages[row]
            is_inside = it.role and it.session_id == self.session_id and it.position >= self.start
            if not is_inside or it.source_id in self.shortened:
                return False
        return True

    def holds_all(self, history: History) -> bool:
        return all(self.holds(history, id_) for id_ in history.rows)

    def needed(self, history: History) -> Iterator[int]:
        return (id_ for id_ in reversed(history.pending) if not self.holds(history, id_))


class Reader:
    def __init__(
        self, indexer: Indexer, embedder: Embedder, rerank: Rerank | None, timeout: float
    ) -> None:
        self._indexer, self._embedder = indexer, embedder
        self._rerank, self._timeout = rerank, timeout
        self._paused_until, self._failure = 0.0, ""

    def recall(self, history: History, window: InWindow, select: Select) -> Recalled:
        """A failing index, embedder or postprocessor costs passages and a warning, no more."""
        with history.lock:
            if window.holds_all(history):
                return select(history.table, None, None)
        started = time.monotonic()
        if started < self._paused_until:
            failure = self._failure
        else:
            try:
                try:
                    return self._recall(history, window, select)
                except StaleIndex:
                    return self._recall(history, window, select)
            except RecallError as error:
                failure = self._failure = f"earlier messages were not recalled: {error}"
                if time.monotonic() > started + self._timeout / 2:
                    self._paused_until = time.monotonic() + PAUSE_SECONDS
        log.warning("%s", failure)
        with history.lock:
            return _warned(select(history.table, None, None), failure)

    def search(self, history: History, query: str, limit: int, only: SearchFilter) -> list[Hit]:
        def look(source: Source) -> list[Hit]:
            return find(
                [source], query, limit, now=datetime.now(UTC), only=only, rerank=self._rerank
            )

        return self.inspect(history, look, max(limit, SEARCH_DEPTH))

    def inspect[T](self, history: History, look: Look[T], depth: int = SEARCH_DEPTH) -> T:
        def attempt() -> T:
            while True:
                self._indexer.catch_up(history)
                with history.lock:
                    if not history.rows:
                        return look(Source(history.table, _search_nothing))
                    if points := history.points:  # Else a removal came in between.
                        search = searcher(history, points, self._embedder, depth=depth)
                        return look(Source(history.table, search, self._embedder.name))

        try:
            return attempt()
        except StaleIndex:
            return attempt()

    def resume(self) -> None:
        """The index and the embedder were just seen to work."""
        self._paused_until = 0

    def _recall(self, history: History, window: InWindow, select: Select) -> Recalled:
        warnings: list[str] = []
        self._embedder.load()
        deadline = time.monotonic() + self._timeout
        while True:
            is_late = time.monotonic() >= deadline
            points = history.points and self._indexer.open()
            with history.lock:
                if not history.rows:
                    return select(history.table, None, None)
                if points and points is history.points:
                    if not (is_behind := is_waiting(history, window.needed)) or is_late:
                        search = searcher(history, points, self._embedder, timeout=self._timeout)
                        rerank = self._rerank and partial(_try_rerank, self._rerank, warnings)
                        recalled = select(history.table, search, rerank)
                        return _warned(recalled, *warnings, *[BACKLOG] * is_behind)
                elif is_late:
                    raise RecallError(f"indexing took over {self._timeout:g} s (recall.timeout)")
            self._catch_up(history, window.needed, deadline)

    def _catch_up(self, history: History, needed: Needed, deadline: float) -> None:
        work = partial(self._indexer.catch_up, history, needed, lambda: time.monotonic() > deadline)
        with suppress(TooSlow):
            within(deadline - time.monotonic(), work, "indexing")


def _search_nothing(text: str, among: Mask | None) -> tuple[Scores, Scores]:
    return np.empty(0, np.float32), np.empty(0, np.float32)


def _try_rerank(rerank: Rerank, warnings: list[str], question: str, hits: list[Hit]) -> list[Hit]:
    try:
        return rerank(question, hits)
    except RecallError as error:
        log.warning("%s", error)
        warnings.append(str(error))
        return hits


def _warned(recalled: Recalled, *warnings: str) -> Recalled:
    return replace(recalled, warnings=(*recalled.warnings, *warnings)) if warnings else recalled
