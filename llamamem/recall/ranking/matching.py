"""Searches one memory for a question, and says how well each passage matches it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from llamamem.recall.keywords import keyword_ids
from llamamem.recall.ranking.question import Question
from llamamem.recall.ranking.source import SEARCH_DEPTH, Search, Source
from llamamem.recall.table import Mask, PassageTable, Rows, Scores


class Calibration(NamedTuple):
    """What an embedding model's cosines mean."""

    # The cosine of two texts that have nothing to do with each other, and of two that say the same.
    unrelated: float
    same: float
    english_only: bool = False

    def relevance[T: (float, Scores)](self, cosine: T) -> T:
        """0 for unrelated texts and 1 for the same meaning. It is not clipped."""
        return (cosine - self.unrelated) / (self.same - self.unrelated)


# By a part of the model's name, in lower case.
CALIBRATIONS = {
    "all-minilm-l6-v2": Calibration(0.1, 0.8, english_only=True),
    "paraphrase-multilingual-minilm-l12-v2": Calibration(0.15, 0.9),
}
# Any other model's cosines count as they are, apart from the noise around 0.
UNCALIBRATED = Calibration(0.02, 1)
# The relevance of a passage that has all of the question's keywords, if they are rare ones.
ALL_KEYWORDS = 0.8
# Of a long question, to share this many rare keywords is as good as to share all.
ENOUGH_KEYWORDS = 5


class Matches(NamedTuple):
    """Scores by row, from 0 to 1. One more 0 at the end of each stands for NO_ROW."""

    # These are relative: the best row of each search has 1. `both` is the mean of the two.
    dense: Scores
    keywords: Scores
    both: Scores
    # This is absolute, so it compares between questions and between memories.
    relevance: Scores
    found: Rows
    # The highest relevance.
    best: float
    # The highest relevance that a row can have if it was not found. None if the history is short.
    unfound: float | None
    # Whether a low relevance can be trusted to mean that a passage is beside the point.
    is_calibrated: bool


def match(
    source: Source,
    search: Search,
    question: Question,
    among: Mask | None = None,
    keep: Callable[[Rows], Rows] = lambda rows: rows,
) -> Matches:
    """Search `among` some rows or all, and score those of the results that `keep` returns."""
    table, calibration = source.table, _calibration_of(source.model)
    texts = [(question.text, question.keywords)]
    if question.context:
        texts.append((both := f"{question.context} {question.text}", keyword_ids(both)))
    dense, keywords, mean, relevance = np.zeros((4, len(table) + 1), np.float32)
    found, unfound, has_cosines = [], None, False
    for text, terms in texts:
        rows, cosines, bm25 = _results(table, search(text, among), question, calibration, keep)
        lowest = float(np.fmin.reduce(cosines, initial=np.inf))
        has_cosines = lowest < np.inf
        by_keywords = _scaled(bm25, 0) / len(texts)
        by_meaning = _scaled(cosines, lowest) / len(texts) if has_cosines else by_keywords
        keywords[rows] += by_keywords
        dense[rows] += by_meaning
        mean[rows] += (by_meaning + by_keywords) / 2
        absolute = _relevance(cosines, calibration, bm25 / _best_bm25(table, len(terms)))
        relevance[rows] = np.maximum(relevance[rows], absolute)
        found.append(rows)
        if has_cosines and len(table) > SEARCH_DEPTH and calibration is not UNCALIBRATED:
            unfound = max(unfound or 0, calibration.relevance(lowest))
    rows = distinct(np.concatenate(found))
    best = float(relevance[rows].max(initial=0))
    is_calibrated = has_cosines and calibration is not UNCALIBRATED
    return Matches(dense, keywords, mean, relevance, rows, best, unfound, is_calibrated)


def on_one_scale(matches: dict[int, Matches]) -> dict[int, Matches]:
    """Scale down each memory's relative scores by how far its best match is behind the best."""
    if len(matches) > 1 and (best := max(it.best for it in matches.values())):
        for it in matches.values():
            for scores in it.dense, it.keywords, it.both:
                scores *= it.best / best
    return matches


def distinct(rows: Rows) -> Rows:
    """Sorted, and each once. Several times faster than np.unique, which hashes."""
    rows = np.sort(rows)
    return np.concatenate([rows[:1], rows[1:][rows[1:] != rows[:-1]]])


def _calibration_of(model: str | None) -> Calibration:
    name = (model or "").lower()
    return next((it for part, it in CALIBRATIONS.items() if part in name), UNCALIBRATED)


def _results(
    table: PassageTable,
    scores: tuple[Scores, Scores],
    question: Question,
    calibration: Calibration,
    keep: Callable[[Rows], Rows],
) -> tuple[Rows, Scores, Scores]:
    """The rows that a search found, with their cosines and BM25 scores."""
    cosines, bm25 = scores
    # To a model for English, all that it cannot read looks alike.
    if calibration.english_only and (question.is_foreign or table.has_foreign_text):
        is_unread = question.is_foreign or table.columns["foreign"]
        cosines = np.where(is_unread, np.float32(np.nan), cosines)
    rows = _newest_copies(table, keep(np.flatnonzero(~np.isnan(np.fmax(cosines, bm25)))))
    return rows, cosines[rows], bm25[rows]


def _relevance(cosines: Scores, calibration: Calibration, keyword_shares: Scores) -> Scores:
    """Meaning and keywords count as two independent chances that a passage is on the subject."""
    by_meaning = np.fmin(np.fmax(calibration.relevance(cosines), 0), 1)
    by_keywords = ALL_KEYWORDS * np.fmin(np.fmax(keyword_shares, 0), 1) ** 2
    relevance: Scores = 1 - (1 - by_meaning) * (1 - by_keywords)
    return relevance


def _best_bm25(table: PassageTable, keyword_count: int) -> float:
    """The score of a passage of usual length that is the only one with the question's keywords."""
    rarest = math.log(1 + (max(len(table), 1) - 0.5) / 1.5)
    return rarest * min(max(keyword_count, 1), ENOUGH_KEYWORDS)


def _scaled(scores: Scores, floor: float) -> Scores:
    """From `floor` to the best as 0 to 1. A row that is not in the list gets 0."""
    span = np.fmax.reduce(scores, initial=-np.inf) - floor
    scaled: Scores = np.fmax(
        (scores - floor) / span if span > 0 else ~np.isnan(scores), 0, dtype=np.float32
    )
    return scaled


def _newest_copies(table: PassageTable, rows: Rows) -> Rows:
    """One row of each repeated line, so that it is shown once and lifts its neighbours once."""
    if np.array_equal(table.columns["line"][rows], rows):  # Each is the first of its kind.
        return rows
    newest_first = rows[np.argsort(table.columns["time"][rows], kind="stable")[::-1]]
    first = np.unique(table.columns["line"][newest_first], return_index=True)[1]
    newest: Rows = newest_first[first]
    return newest
