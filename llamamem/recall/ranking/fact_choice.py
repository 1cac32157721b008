"""Chooses the facts for a prompt."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from llamamem.recall.ranking.matching import Matches
from llamamem.recall.ranking.packing import Choice
from llamamem.recall.ranking.question import Question
from llamamem.recall.ranking.signals import is_among
from llamamem.recall.ranking.source import Source
from llamamem.recall.table import PassageTable, Rows, Scores

# A fact that matches this well, against the best match's 1, comes before further standing ones.
ANSWERING_FACT = 0.5


class _Candidate(NamedTuple):
    """Its fields are in the order in which facts are ranked."""

    is_standing: bool
    score: float
    time: float
    choice: Choice


def all_facts(sources: Sequence[Source], hidden: Rows) -> list[Choice]:
    """Every fact: the user's own before shared ones, then standing ones, then the newest."""
    choices = []
    for index, (table, *_) in enumerate(sources):
        rows = _fact_rows(table, None if index else hidden)
        order = np.lexsort((rows, table.columns["time"][rows], table.columns["standing"][rows]))
        choices += [Choice(index, row, 1, 1) for row in rows[order[::-1]].tolist()]
    return choices


def best_facts(
    sources: Sequence[Source],
    asked: Question,
    matches: Mapping[int, Matches],
    hidden: Rows,
    floor: float,
    limit: int,
) -> list[Choice]:
    """Standing facts lead, but leave the last place open to one that answers the question.

    Other facts must have a relevance of `floor`, unless any fact about the user might matter.
    """
    found: list[_Candidate] = []
    for index, (table, *_) in enumerate(sources):
        if not (table.facts and limit):
            continue
        rows, searched = _fact_rows(table, None if index else hidden), matches.get(index)
        scores = searched.both[rows] if searched else _shared_words(table, asked, rows)
        relevance = searched.relevance[rows] if searched else scores / 2
        is_sure = searched and searched.is_calibrated
        any_may_matter = asked.asks_suggestion or (asked.is_personal and not is_sure)
        standing, time = table.columns["standing"][rows], table.columns["time"][rows]
        wanted = standing | (relevance >= floor) | (any_may_matter and not asked.is_recap)
        order = np.lexsort((rows, time, scores))[::-1]
        for kind in standing, wanted & ~standing:
            for at in order[kind[order]][:limit].tolist():
                choice = Choice(index, int(rows[at]), float(scores[at]), float(relevance[at]))
                found.append(_Candidate(bool(standing[at]), choice.score, time[at], choice))
    found.sort(reverse=True)
    leading = [it for it in found[: max(1, limit - 1)] if it.is_standing]
    others = sorted(found[len(leading) :], key=lambda it: it.score < ANSWERING_FACT)
    return [it.choice for it in leading + others][:limit]


def _fact_rows(table: PassageTable, hidden: Rows | None) -> Rows:
    rows = np.fromiter(table.facts.values(), np.intp)
    return rows if hidden is None else rows[~is_among(table, rows, hidden)]


def _shared_words(table: PassageTable, asked: Question, rows: Rows) -> Scores:
    """Stands in for a search, where there is none."""
    if asked.is_small_talk or asked.is_recap:
        return np.zeros(len(rows), np.float32)
    counts = [len(asked.keywords & table.revisions.keywords_of(row)) for row in rows.tolist()]
    shared = np.array(counts, np.float32)
    shared /= shared.max(initial=1)
    return shared
