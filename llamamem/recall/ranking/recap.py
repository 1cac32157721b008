"""Passages for questions that have no subject to search for: "What did we discuss last time?"."""

import numpy as np

from llamamem.recall.ranking.packing import LABEL_TOKENS, Choice
from llamamem.recall.ranking.question import Question
from llamamem.recall.ranking.signals import is_among
from llamamem.recall.ranking.timeframe import within
from llamamem.recall.table import FACT, MESSAGE, SUMMARY, TOOL, PassageTable, Rows

# If not all fits, each conversation first gets this many of its most telling passages.
LEADING_PASSAGES = 3


def recap(table: PassageTable, asked: Question, hidden: Rows, token_limit: int) -> list[Choice]:
    """All that was said in the periods asked about, in the order in which to keep it.

    Summaries lead, then what was done and what was first asked for, then the shortest lines.
    """
    rows = np.flatnonzero(within(table, asked.periods) & table.mask())
    rows = rows[(table.columns["kind"][rows] != FACT) & ~is_among(table, rows, hidden)]
    it = table.columns.take(rows)
    is_message = it["kind"] == MESSAGE
    requests = np.flatnonzero(it["is_user"] & (it["tokens"] > LABEL_TOKENS))
    opens = np.zeros(len(rows), bool)
    opens[requests[np.unique(it["conversation"][requests], return_index=True)[1]]] = True
    importance = 3 * (it["kind"] == SUMMARY) + 2 * (it["outcome"] & is_message) + opens
    length = it["tokens"] / it["share_of_source"]
    order = np.lexsort((length, it["kind"] == TOOL, -importance, it["conversation"]))
    conversations = it["conversation"][order]
    place = np.empty(len(rows), np.intp)
    place[order] = np.arange(len(rows)) - np.searchsorted(conversations, conversations)
    turn = np.where((importance > 0) & (place < LEADING_PASSAGES), place, LEADING_PASSAGES)
    newest = np.where(turn < LEADING_PASSAGES, -it["time"], 0)
    order = np.lexsort((length, it["kind"] == TOOL, -importance, newest, turn))
    return _choices(rows[order], token_limit)


def profile(table: PassageTable, asked: Question, hidden: Rows, token_limit: int) -> list[Choice]:
    """What the user has said about themselves, for "What do you know about me?" without facts."""
    rows = np.flatnonzero(table.columns["is_user"])
    rows = rows[~is_among(table, rows, hidden)]
    it = table.columns.take(rows)
    tells = 2 * it["first_person"] + it["prefers"] - it["asks"] - np.log1p(it["tokens"]) / 4
    return _choices(rows[np.lexsort((-it["time"], -tells.round(1)))], token_limit)


def _choices(rows: Rows, token_limit: int) -> list[Choice]:
    return [Choice(0, row, 1, 1) for row in rows[:token_limit].tolist()]
