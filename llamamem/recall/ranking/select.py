"""From a question to the passages that its prompt holds."""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat

import numpy as np

from llamamem.recall.query import RecallQuery
from llamamem.recall.ranking.fact_choice import all_facts, best_facts
from llamamem.recall.ranking.matching import Matches, match, on_one_scale
from llamamem.recall.ranking.packing import LABEL_TOKENS, SHARES, Choice, pack
from llamamem.recall.ranking.question import Question, read_question
from llamamem.recall.ranking.recap import profile, recap
from llamamem.recall.ranking.search_hits import RERANK_DEPTH, Rerank, reranked
from llamamem.recall.ranking.signals import (
    NO_ROWS,
    candidates,
    is_among,
    score,
    signals,
    support,
)
from llamamem.recall.ranking.source import SEARCH_DEPTH, Source
from llamamem.recall.table import PassageTable, Rows
from llamamem.records.prompt_record import Recalled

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
# A memory's best match is sure of a place if it has this much of the best match of all.
CLOSE_MATCH = 0.25
# Asked when something was, a small model takes "yesterday" for the day on which it was said. So the
# dates in this many of the best messages are worked out for it.
PINNED_PASSAGES = 4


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
    choices: Iterable[Choice] = ()
    floor, shares = ANY_RELEVANCE, SHARES
    if facts or asked.is_small_talk:
        pass
    elif asked.asks_profile or asked.is_recap:
        shares = {"tool": SHARES["tool"]}
        if sources[0].search:
            choices = (recap if asked.is_recap else profile)(own, asked, hidden, limit)
    else:
        matches = _search_all(sources, asked, query.question, shown, hidden)
        floor = _relevance_floor(asked, list(matches.values()))
        choices = _by_worth(
            sources, asked, matches, hidden, floor, RERANK_DEPTH + limit // LABEL_TOKENS
        )
        if rerank:
            best = list(islice(choices, max(RERANK_DEPTH, limit // 20)))
            choices = reranked(sources, asked, query.question, best, rerank)
    facts = facts or best_facts(sources, asked, matches, hidden, floor, max_facts)
    in_prompt = set(shown.tolist())
    return pack(
        sources,
        chain(facts, choices),
        limit,
        query.now,
        words=asked.words,
        shown=in_prompt,
        shares=shares,
        pinned=PINNED_PASSAGES if asked.asks_when else 0,
    )


def _relevance_floor(asked: Question, matches: Sequence[Matches]) -> float:
    """How relevant a passage must be. The less sure that the question needs any, the higher."""
    best = max(matches, key=lambda it: it.best, default=None)
    if not (best and best.is_calibrated):
        return ANY_RELEVANCE
    low, high = PERSONAL_RAMP if asked.is_personal else GENERAL_RAMP
    return low + (LEAST_RELEVANCE - low) * min(max((best.best - low) / (high - low), 0), 1)


def _by_worth(
    sources: Sequence[Source],
    asked: Question,
    matches: dict[int, Matches],
    hidden: Rows,
    floor: float,
    depth: int,
) -> Iterator[Choice]:
    """The candidates that bear on the question, those that give most for their tokens first."""
    rankings, top = [], -math.inf
    for source, matched in matches.items():
        table, there = sources[source].table, asked.in_shared_memory() if source else asked
        if matched.best < floor and not (there.periods and there.is_personal):
            continue
        found = candidates(table, there, matched, NO_ROWS if source else hidden)
        if not len(bearing := np.flatnonzero(support(table, there, matched, found) >= floor)):
            continue
        values = signals(table, there, matched, found)
        rows, scores = found.rows[bearing], score(values)[bearing]
        worth = scores - LENGTH_POWER * np.log(found.columns["tokens"][bearing] + LABEL_TOKENS)
        # The closest match always goes in, however long it is and whoever said it.
        closeness = (matched.both[found.rows] + np.asarray(values.get("identifier", 0)))[bearing]
        if closeness.max() > CLOSE_MATCH:
            worth[closeness.argmax()] = np.inf
        order = np.argsort(-worth)[:depth]
        columns = (-worth[order]).tolist(), rows[order].tolist(), scores[order].tolist()
        rankings.append(zip(*columns, repeat(source)))
        top = max(top, float(scores.max()))
    for _, row, log_odds, source in heapq.merge(*rankings):
        value, relevance = math.exp((log_odds - top) / 4), matches[source].relevance
        yield Choice(source, row, value, relevance.item(row))
        if (request := sources[source].table.requests.get(row)) is not None:
            yield Choice(source, request, 0.99 * value, relevance.item(request))


def _search_all(
    sources: Sequence[Source], asked: Question, text: str, shown: Rows, hidden: Rows
) -> dict[int, Matches]:
    """The matches of each source that can be searched, on one scale."""
    own, matches = sources[0].table, {}
    same_question = own.lines_of(text)

    def not_in_window(rows: Rows) -> Rows:
        if not len(hidden):
            return rows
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


def _in_window(table: PassageTable, query: RecallQuery) -> Rows:
    """The rows of the window's messages, and of the summaries and facts that came from them."""
    columns, window, start = table.columns, query.window, query.window_start
    if query.session_id not in table.sessions:
        return NO_ROWS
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
