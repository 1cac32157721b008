"""From a question to the passages that its prompt holds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llamamem.recall.query import RecallQuery
from llamamem.recall.ranking.facts import all_facts, best_facts
from llamamem.recall.ranking.matching import Matches, match, on_one_scale
from llamamem.recall.ranking.packing import LABEL_TOKENS, SHARES, Choice, pack
from llamamem.recall.ranking.question import Question, read_question
from llamamem.recall.ranking.recap import profile, recap
from llamamem.recall.ranking.search import RERANK_DEPTH, Rerank, reranked
from llamamem.recall.ranking.signals import (
    candidates,
    is_among,
    score,
    signals,
    support,
    with_identifiers,
)
from llamamem.recall.ranking.source import SEARCH_DEPTH, Source
from llamamem.recall.table import FACT, PassageTable, Rows, Scores
from llamamem.records.prompt import Recalled

# Leaving the window out of a search has a cost, which pays once it could fill the top lists.
MAX_UNFILTERED_WINDOW = SEARCH_DEPTH // 2
# A passage is worth its odds over its tokens to this power. Long ones hold more, so it is under 1.
LENGTH_POWER = 0.8
# A question starts to recall passages when its best match has the first of these relevances, and
# recalls all that bear on it when that has the second.
PERSONAL_RAMP = 0.1, 0.25
GENERAL_RAMP = 0.4, 0.6
# Under this, a passage does not bear on any question.
LEAST_RELEVANCE = 0.08
# The same, where the relevance is not calibrated: any similarity or shared keyword will do.
ANY_RELEVANCE = 1e-9

_NO_ROWS = np.empty(0, np.intp)


class Scored(NamedTuple):
    """The candidates of one source."""

    source: int
    matches: Matches
    rows: Rows
    # By candidate: the log of its odds of being needed.
    scores: Scores


def select(
    sources: Sequence[Source], query: RecallQuery, *, max_facts: int, rerank: Rerank | None = None
) -> Recalled:
    """The block of recalled text for one question. The first source is the user's own."""
    if not any(source.search or source.table.facts for source in sources):
        return Recalled()
    own, limit = sources[0].table, query.token_limit
    asked = read_question(query.question, own, query.now, query.session_id, query.window)
    shown = _in_window(own, query)
    hidden = np.append(own.columns["line"][shown], own.lines_of(query.question))
    facts = all_facts(sources, hidden) if asked.asks_profile and max_facts else []
    matches: dict[int, Matches] = {}
    choices: list[Choice] = []
    floor, shares = ANY_RELEVANCE, SHARES
    if facts or asked.is_small_talk:
        pass
    elif asked.asks_profile or asked.is_recap:
        shares = {"tool": SHARES["tool"]}
        if sources[0].search:
            choices = (recap if asked.is_recap else profile)(own, asked, hidden, limit)
    else:
        matches = _search_all(sources, asked, query.question, shown, hidden)
        floor = relevance_floor(asked, list(matches.values()))
        scored = [
            _scored(index, sources[index].table, asked, found, _NO_ROWS if index else hidden)
            for index, found in matches.items()
            if found.best >= floor or (asked.periods and asked.is_personal)
        ]
        choices = by_worth(sources, asked, scored, floor, limit)
        if rerank:
            depth = max(RERANK_DEPTH, limit // 20)
            choices = reranked(sources, asked, query.question, choices[:depth], rerank)
    facts = facts or best_facts(sources, asked, matches, hidden, floor, max_facts)
    in_prompt = set(shown.tolist())
    return pack(
        sources,
        facts + choices,
        limit,
        query.now,
        words=asked.words,
        shown=in_prompt,
        shares=shares,
    )


def relevance_floor(asked: Question, matches: Sequence[Matches]) -> float:
    """How relevant a passage must be. The less sure that the question needs any, the higher."""
    best = max(matches, key=lambda it: it.best, default=None)
    if not (best and best.is_calibrated):
        return ANY_RELEVANCE
    low, high = PERSONAL_RAMP if asked.is_personal else GENERAL_RAMP
    return float(np.interp(best.best, [low, high], [low, LEAST_RELEVANCE]))


def by_worth(
    sources: Sequence[Source],
    asked: Question,
    scored: Sequence[Scored],
    floor: float,
    token_limit: int,
) -> list[Choice]:
    """The candidates that bear on the question, those that give most for their tokens first."""
    depth = RERANK_DEPTH + token_limit // LABEL_TOKENS
    top = max([it.scores.max(initial=-np.inf) for it in scored], default=0)
    ranked: list[tuple[float, Choice]] = []
    for source, matches, rows, scores in scored:
        table, there = sources[source].table, asked.in_shared_memory() if source else asked
        bears = support(table, there, matches, rows) >= floor
        rows, scores = rows[bears], scores[bears]
        if not len(rows):
            continue
        worth = scores - LENGTH_POWER * np.log(table.columns["tokens"][rows] + LABEL_TOKENS)
        # The closest match always goes in, however long it is and whoever said it.
        closeness = matches.both[rows] + with_identifiers(table, asked, matches, rows)
        if closeness.max() > 0.25:
            worth[np.argmax(closeness)] = np.inf
        order = np.argsort(-worth)[:depth]
        values = np.exp((scores[order] - top) / 4), matches.relevance[rows[order]]
        columns = worth[order], rows[order], *values
        for value, row, *rest in zip(*[it.tolist() for it in columns], strict=True):
            ranked.append((value, Choice(source, row, *rest)))
            if (request := table.requests.get(row)) is not None:
                ranked.append(
                    (value, Choice(source, request, rest[0], float(matches.relevance[request])))
                )
    ranked.sort(key=lambda it: -it[0])
    return [choice for _, choice in ranked[:depth]]


def _search_all(
    sources: Sequence[Source], asked: Question, text: str, shown: Rows, hidden: Rows
) -> dict[int, Matches]:
    """The matches of each source that can be searched, on one scale."""
    own, matches = sources[0].table, {}
    same_question = own.lines_of(text)

    def not_in_window(rows: Rows) -> Rows:
        keep = ~is_among(own, rows, hidden)
        if len(same_question):  # Asked before, it is not shown again, but it leads to its answer.
            keep |= is_among(own, rows, same_question) & ~np.isin(rows, shown)
        return rows[keep]

    if search := sources[0].search:
        among = None
        if len(shown) > MAX_UNFILTERED_WINDOW:
            among = own.mask()
            among[shown] = False
        matches[0] = match(sources[0], search, asked, among, not_in_window)
    for index, source in enumerate(sources[1:], 1):
        if source.search:
            matches[index] = match(source, source.search, asked)
    return on_one_scale(matches)


def _scored(
    source: int, table: PassageTable, asked: Question, matches: Matches, hidden: Rows
) -> Scored:
    asked = asked.in_shared_memory() if source else asked
    rows = candidates(table, asked, matches)
    rows = rows[(table.columns["kind"][rows] != FACT) & ~is_among(table, rows, hidden)]
    return Scored(source, matches, rows, score(signals(table, asked, matches, rows)))


def _in_window(table: PassageTable, query: RecallQuery) -> Rows:
    """The rows of the window's messages, and of the summaries and facts that came from them."""
    columns, window, start = table.columns, query.window, query.window_start
    if query.session_id not in table.sessions:
        return _NO_ROWS
    rows = np.flatnonzero(columns["session"] == table.sessions[query.session_id])
    rows = rows[columns["position"][rows] >= start]
    if query.shortened:
        rows = rows[[table.passages[row].source_id not in query.shortened for row in rows]]
    if not (window and table.facts):
        return rows
    # A fork's facts may be filed under the session that it was forked from.
    facts = np.fromiter(table.facts.values(), np.intp)
    at = columns["position"][facts] - start
    is_near = (at >= 0) & (at < len(window))
    times = np.array([message.timestamp.timestamp() for message in window])
    return np.append(rows, facts[is_near][columns["time"][facts[is_near]] == times[at[is_near]]])
