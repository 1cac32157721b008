"""Searches the index for one user, and turns its points into scores for that user's rows."""

import numpy as np

from llamamem.recall.embedding import Embedder
from llamamem.recall.history import History
from llamamem.recall.index.contract import Points, Query, Scored, StaleIndex
from llamamem.recall.keywords import query_vector
from llamamem.recall.ranking.source import SEARCH_DEPTH, Search
from llamamem.recall.table import Mask, Scores
from llamamem.records.codec import storable_text

MAX_QUERY_CHARS = 20_000
# Stored vectors are rounded, so a cosine can be a little over one.
MAX_COSINE = 1.01


def searcher(
    history: History,
    points: Points,
    embedder: Embedder,
    *,
    depth: int = SEARCH_DEPTH,
    timeout: float | None = None,
) -> Search:
    """Hold the history's lock for as long as the result is used."""

    def search(text: str, among: Mask | None) -> tuple[Scores, Scores]:
        mask = history.table.mask() if among is None else among
        only, without = _id_filter(history, mask)
        allowed = len(history.rows) - len(without) if only is None else len(only)
        text = storable_text(text[:MAX_QUERY_CHARS])
        if not (allowed and text.strip()):
            return _by_row(history, [], mask), _by_row(history, [], mask)
        limit = min(depth, allowed)
        terms = query_vector(text, history.table.languages)
        query = Query(embedder.query(text, timeout), terms, limit, only, without)
        dense, keywords = points.search(history.tenant, query)
        if not all(abs(score) <= MAX_COSINE for _, score in dense):
            points.suspect("impossible scores")
        if len(dense) < limit:
            _check_complete(history, points, query, len(dense))
        return _by_row(history, dense, mask), _by_row(history, keywords, mask)

    return search


def _id_filter(history: History, mask: Mask) -> tuple[set[int] | None, set[int]]:
    """The points to search, or else those to leave out: whichever are fewer."""
    ids = history.ids
    if np.count_nonzero(mask) * 2 < len(mask):
        return {ids[row] for row in np.flatnonzero(mask).tolist()}, set()
    hidden = set(np.flatnonzero(~mask).tolist())
    candidates = {ids[row] for row in hidden}
    return None, {id_ for id_ in candidates if hidden.issuperset(history.rows[id_])}


def _check_complete(history: History, points: Points, query: Query, found: int) -> None:
    """A dense search has no threshold, so too few hits suggest that points were lost."""
    allowed = history.rows.keys() - query.without if query.only is None else set(query.only)
    expected = allowed.difference(history.pending)
    if found >= len(expected):
        return
    if not expected <= points.ids(history.tenant):
        history.points = None
        raise StaleIndex("the index has lost points")
    points.suspect("points that cannot be found")


def _by_row(history: History, scored: Scored, mask: Mask) -> Scores:
    by_id = history.rows
    found = {row: score for id_, score in scored if id_ in by_id for row in by_id[id_]}
    rows = np.fromiter(found, np.intp)
    scores = np.full(len(mask), np.nan, np.float32)
    scores[rows] = np.where(mask[rows], np.fromiter(found.values(), np.float32), np.nan)
    return scores
