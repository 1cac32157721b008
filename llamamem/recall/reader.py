"""Gives ranking its sources: each history with a search of it, after a brief wait for vectors."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import islice

import numpy as np

from llamamem.config.schema import RecallConfig
from llamamem.errors import RecallError, StoreError
from llamamem.privacy.masking import without_secrets
from llamamem.recall.embedding import Embedder, TimedCalls, Vectors
from llamamem.recall.history import History
from llamamem.recall.index.interface import Index, IndexMatches, IndexQuery, Scored
from llamamem.recall.indexer import SMALL_BACKLOG, Indexer, WantedTexts
from llamamem.recall.keywords import query_vector
from llamamem.recall.ranking.source import Source
from llamamem.recall.table import Mask, Scores
from llamamem.records.codec import storable_text
from llamamem.repository.names import user_id_of

MAX_QUERY_CHARS = 20_000
BACKLOG = "some messages are still being embedded, so they were searched by keyword only"

type Look[T] = Callable[[list[Source]], T]
# A question's vector, or None if it cannot be had.
type Embed = Callable[[str], Vectors | None]


class Reading:
    """One search of one or more histories, of which the first is the user's own.

    A slow or failing embedder costs the search by meaning and adds a warning, and no more.
    """

    def __init__(
        self, reader: ReadingTools, histories: Sequence[History], wanted: WantedTexts, depth: int
    ) -> None:
        """`wanted` picks the passages whose vectors are worth a brief wait."""
        self._reader, self.histories, self._wanted, self._depth = reader, histories, wanted, depth
        # For the reply, without repeats.
        self.warnings: dict[str, None] = {}
        # The last failure that it had to work around.
        self.error: str | None = None

    def run[T](self, look: Look[T], rehearse: Look[object] | None) -> T:
        """Call `look` under the histories' locks.

        `rehearse` must search for the same texts as `look`, with no side effect. That lets a
        remote model embed them beforehand, so that no lock is held while it answers.
        """
        indexer = self._reader.indexer
        if indexer.is_local or rehearse is None:
            embedders = [self._attempt(partial(self._prepare, it)) for it in self.histories]
            embeds = [self._embed_on_demand(embedder) for embedder in embedders]
        else:
            embedders = [None for _ in self.histories]
            embeds = [self._embed_ahead(indexer.main, rehearse)] * len(self.histories)
        with self._locked():
            names = [it.name if it and indexer.is_local else None for it in embedders]
            return look(self._sources([partial(self._search, it) for it in embeds], names))

    def without_search[T](self, look: Look[T]) -> T:
        """Call `look` with sources that cannot be searched, and so give only facts."""
        with self._locked():
            return look(self._sources([None] * len(self.histories)))

    def fail(self, warning: str) -> None:
        """Note a failure that the search goes on without."""
        self.warnings[warning], self.error = None, warning

    def _prepare(self, history: History) -> Embedder:
        """Find the user's model and its vectors, and embed a small backlog."""
        indexer, config = self._reader.indexer, self._reader.config
        with history.lock:
            embedder = indexer.embedder_for(history)
            if not history.texts:
                return embedder
        embedder.load(config.timeout if embedder is indexer.main else config.wait)
        model = embedder.fingerprint()
        with history.lock:
            history.use_model(model)
            backlog = len(list(islice(self._wanted(history), SMALL_BACKLOG + 1)))
        seconds = config.timeout if indexer.is_local else config.wait
        catch_up = partial(indexer.catch_up, history, embedder, self._wanted, seconds=seconds)
        if backlog > SMALL_BACKLOG or (backlog and self._attempt(catch_up) is False):
            self.warnings[BACKLOG] = None
        return embedder

    def _embed_on_demand(self, embedder: Embedder | None) -> Embed:
        return cache(
            lambda text: self._attempt(partial(embedder.query, text)) if embedder else None
        )

    def _embed_ahead(self, embedder: Embedder, rehearse: Look[object]) -> Embed:
        texts: dict[str, None] = {}

        def note(history: History, text: str, among: Mask | None) -> tuple[Scores, Scores]:
            texts[_as_query(text)] = None
            return _no_scores(history), _no_scores(history)

        with self._locked():
            rehearse(self._sources([note] * len(self.histories)))
            behind = [it for it in self.histories if any(True for _ in self._wanted(it))]
            behind += [it for it in self.histories if not (it.model or it in behind)]
        if not (questions := list(filter(None, texts))):
            return lambda text: None
        start = self._reader.timed_calls.start
        vectors = {text: start(partial(embedder.query, text)) for text in questions}
        for prepared in [start(partial(self._prepare, history)) for history in behind]:
            self._attempt(prepared)
        return {text: self._attempt(vector) for text, vector in vectors.items()}.get

    def _attempt[T](self, work: Callable[[], T]) -> T | None:
        try:
            return work()
        except (RecallError, StoreError) as error:  # The store may refuse the vectors.
            self.fail(f"some messages were searched by keyword only: {error}")
            return None

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as locks:
            for history in sorted(self.histories, key=lambda it: it.owner):
                locks.enter_context(history.lock)
            yield

    def _sources(
        self,
        searches: Sequence[Callable[..., tuple[Scores, Scores]] | None],
        models: Sequence[str | None] = (),
    ) -> list[Source]:
        sources = []
        for index, (history, search) in enumerate(zip(self.histories, searches, strict=True)):
            model = models[index] if models else None
            shared_by = user_id_of(history.owner) if index else None
            bound = partial(search, history) if search else None
            sources.append(Source(history.table, bound, model, shared_by))
        return sources

    def _search(
        self, embed: Embed, history: History, text: str, among: Mask | None
    ) -> tuple[Scores, Scores]:
        mask, text = history.table.mask() if among is None else among, _as_query(text)
        if not (text and mask.any()):
            return _no_scores(history), _no_scores(history)
        first_rows = np.array(history.first_rows, np.intp)
        keywords = query_vector(text, history.table.languages)
        query = IndexQuery(embed(text), keywords, self._depth, *_row_filter(first_rows, mask))
        found = self._reader.index.search(history, query)
        if found.warning:
            self.fail(found.warning)
        dense = found.dense + _estimated_cosines(history, found)
        return _by_row(dense, first_rows, mask), _by_row(found.keywords, first_rows, mask)


class ReadingTools:
    """What all readings share."""

    def __init__(self, indexer: Indexer, index: Index, config: RecallConfig) -> None:
        self.indexer, self.index, self.config = indexer, index, config
        self.timed_calls = TimedCalls(config.wait, config.timeout)


def _as_query(text: str) -> str:
    return "" if text.isspace() else storable_text(without_secrets(text)[:MAX_QUERY_CHARS])


def _row_filter(first_rows: np.ndarray, mask: Mask) -> tuple[list[int] | None, list[int]]:
    """The first rows to search, or else those to leave out: whichever are fewer."""
    if mask.all():
        return None, []
    allowed = np.zeros(len(mask), bool)
    allowed[first_rows[mask]] = True
    hidden = np.flatnonzero(~allowed & (first_rows == np.arange(len(mask))))
    if np.count_nonzero(allowed) < len(hidden):
        return np.flatnonzero(allowed).tolist(), []
    return None, hidden.tolist()


def _estimated_cosines(history: History, found: IndexMatches) -> Scored:
    """For keyword matches that have no vector yet, or embedded text would always outrank them.

    Each is placed between the lowest and the highest cosine found, by how well its words match.
    """
    if not (history.pending and found.dense and found.keywords):
        return []
    highest, lowest, best_match = found.dense[0][1], found.dense[-1][1], found.keywords[0][1]
    return [
        (row, lowest + (highest - lowest) * match / best_match)
        for row, match in found.keywords
        if history.keys[row] in history.pending
    ]


def _no_scores(history: History) -> Scores:
    return np.full(len(history.table), np.nan, np.float32)


def _by_row(scored: Scored, first_rows: np.ndarray, mask: Mask) -> Scores:
    scores = np.full(len(mask), np.nan, np.float32)
    if scored:
        rows, values = zip(*scored, strict=True)
        scores[list(rows)] = values
    return np.where(mask, scores[first_rows], np.float32(np.nan))
