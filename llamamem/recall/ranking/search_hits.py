"""From a search's text to its hits, and reranking for searches and prompts."""

from collections.abc import Callable, Sequence
from datetime import datetime

import numpy as np

from llamamem.recall.passages import narrowed
from llamamem.recall.ranking.matching import match, on_one_scale
from llamamem.recall.ranking.packing import Choice
from llamamem.recall.ranking.question import Question, read_question
from llamamem.recall.ranking.signals import by_speaker, with_identifiers
from llamamem.recall.ranking.source import Source
from llamamem.recall.ranking.timeframe import nearness
from llamamem.recall.table import SearchFilter
from llamamem.records.prompt_record import Hit

Rerank = Callable[[str, list[Hit]], list[Hit]]

RERANK_DEPTH = 50


def find(
    sources: Sequence[Source],
    text: str,
    limit: int,
    *,
    now: datetime,
    only: SearchFilter | None = None,
    min_relevance: float = 0.0,
    rerank: Rerank | None = None,
) -> list[Hit]:
    """The best `limit` passages, best first. Each is judged alone, without its neighbours."""
    asked = read_question(text, sources[0].table, now)
    found = {
        index: match(source, source.search, asked, source.table.mask(only))
        for index, source in enumerate(sources)
        if source.search and source.table
    }
    depth = max(limit, RERANK_DEPTH) if rerank else limit
    choices: list[Choice] = []
    for index, matches in on_one_scale(found).items():
        table, there = sources[index].table, asked.in_shared_memory() if index else asked
        rows = matches.found[matches.relevance[matches.found].astype(float) >= min_relevance]
        # A search for "invoice" is after nobody's words in particular.
        speaker = by_speaker(table, there, rows) * (there.speaker != "user")
        scores = matches.both[rows] * (1 + speaker / 2 + nearness(table, there.periods, rows))
        scores += 2 * with_identifiers(table, there, matches, rows)
        order = np.lexsort((-table.columns["time"][rows], -scores))[:depth]
        columns = rows[order], scores[order], matches.relevance[rows[order]]
        choices += [Choice(index, *it) for it in zip(*[it.tolist() for it in columns], strict=True)]
    choices = sorted(choices, key=lambda it: -it.score)[:depth]
    top = choices[0].score or 1 if choices else 1
    hits = _hits(sources, asked, [it._replace(score=it.score / top) for it in choices])
    return (rerank(text, hits) if rerank else hits)[:limit]


def reranked(
    sources: Sequence[Source], asked: Question, text: str, choices: list[Choice], rerank: Rerank
) -> list[Choice]:
    """Those of `choices` that `rerank` keeps, in its order and with its scores."""

    def key(hit: Hit) -> tuple[object, ...]:
        return hit.owner, hit.session_id, hit.source_id, hit.start

    hits = _hits(sources, asked, choices)
    by_key = dict(zip(map(key, hits), choices, strict=True))
    return [by_key[key(hit)]._replace(score=hit.score) for hit in rerank(text, hits)]


def _hits(sources: Sequence[Source], asked: Question, choices: list[Choice]) -> list[Hit]:
    hits = []
    for source, row, score, relevance in choices:
        table, _, _, owner = sources[source]
        passage, is_outdated = narrowed(table.passages[row], asked.words), table.revisions.mark(row)
        hits.append(passage.hit(score, passage.tokens, relevance, owner, bool(is_outdated)))
    return hits
