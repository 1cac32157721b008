"""Why a passage might answer a question: one number for each signal, and their weighted sum."""

from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from llamamem.recall.dates import DAY
from llamamem.recall.keywords import identifiers
from llamamem.recall.passages import narrowed
from llamamem.recall.ranking.matching import Matches, distinct
from llamamem.recall.ranking.question import Question
from llamamem.recall.ranking.timeframe import ANY_SESSION, Period, nearness, within
from llamamem.recall.ranking.weights import WEIGHTS
from llamamem.recall.table import FACT, MESSAGE, NO_ROW, SUMMARY, Mask, PassageTable, Rows, Scores

# How many keyword matches are read for identifiers, and how many rows a named time brings in.
READ_FOR_IDENTIFIERS = 20
ROWS_OF_A_TIME = 300
NEIGHBOURS = 4
NO_ROWS = np.empty(0, np.intp)


class Candidates(NamedTuple):
    """The rows that may be recalled, with their columns and their neighbours."""

    rows: Rows
    columns: NDArray[np.void]
    # One line for each step away, from 1 to NEIGHBOURS.
    before: Rows
    after: Rows


def candidates(
    table: PassageTable, question: Question, matches: Matches, hidden: Rows = NO_ROWS
) -> Candidates:
    """The matches, two rows to each side, what was done about them, and the time asked about.

    Facts are left out, and so are the lines in `hidden`.
    """
    found, columns = matches.found, table.columns
    groups = [found, *table.walk(found, "previous", 2), *table.walk(found, "next", 2)]
    if table.requests:
        is_matched = np.zeros(len(table), bool)
        is_matched[columns["conversation"][found]] = True
        outcomes = np.flatnonzero(columns["outcome"])
        groups.append(outcomes[is_matched[columns["conversation"][outcomes]]][-ROWS_OF_A_TIME:])
    if short := [
        Period(start, stop + DAY * (session == ANY_SESSION), session)  # It may be told a day later.
        for start, stop, session in question.periods
        if stop - start <= 3.1 * DAY or question.asks_about_talk
    ]:
        groups.append(np.flatnonzero(within(table, short) & columns["current"])[:ROWS_OF_A_TIME])
    rows = distinct(np.concatenate(groups))
    rows = rows[(rows != NO_ROW) & (columns["kind"][rows] != FACT)]
    if len(hidden):
        rows = rows[~is_among(table, rows, hidden)]
    before, after = table.walk(rows, "previous", NEIGHBOURS), table.walk(rows, "next", NEIGHBOURS)
    return Candidates(rows, columns.take(rows), before, after)


def signals(
    table: PassageTable, question: Question, matches: Matches, found: Candidates
) -> dict[str, ArrayLike]:
    """Each signal's value for each row. Those that this question does not raise are left out.

    docs/recall.md says what each one means.
    """
    rows, it = found.rows, found.columns
    own, dense, keywords = matches.both[rows], matches.dense[rows], matches.keywords[rows]
    before, after = matches.both.take(found.before), matches.both.take(found.after)
    near_before = np.maximum(own, before.max(axis=0))
    previous = table.columns.take(it["previous"])
    is_message = it["kind"] == MESSAGE
    conversation = _best_of_group(own, it["conversation"])
    values: dict[str, ArrayLike] = {
        "match": np.sqrt(own),
        "overlap": dense * keywords,
        "whole_message": _best_of_group(own, it["source"]),
        "next_to_match": np.maximum(own, np.maximum(before[:2], after[:2]).max(axis=0)),
        "near_match": np.maximum(near_before, after.max(axis=0)),
        "same_conversation": conversation,
        "answers_match": before[0] * previous["asks"] * (previous["speaker"] != it["speaker"]),
        "speaker": by_speaker(table, question, rows),
        "first_person": it["first_person"],
        "second_person": it["second_person"] * 5,
        "opens_session": (it["position"] < 2) & is_message,
        "long_message": -np.log(np.maximum(it["share_of_source"], 0.1)),
        "correction": it["corrects"] * near_before,
        "summary": own * (it["kind"] == SUMMARY),
    }
    if question.periods:
        values["date"] = near = nearness(table, question.periods, rows)
        values["said_then"] = (near == 1) & question.asks_about_talk
    if question.asks_when:
        values["tells_when"] = it["tells_time"]
    if question.asks_which:
        values["tells_which"] = np.log1p(it["names"])
    if question.asks_amount:
        values["tells_amount"] = it["has_number"]
    if question.asks_advice:
        values["preference"] = it["prefers"]
    if question.asks_suggestion:
        values["meaning_over_words"] = dense - keywords
        values["about_oneself"] = it["is_user"] * it["first_person"] * (1 - it["asks"])
    if question.identifiers:
        values["identifier"] = with_identifiers(table, question, matches, rows)
    if table.requests:
        reports = (it["outcome"] & is_message) * (it["position"] + 1)
        is_last = (reports > 0) & (reports == _best_of_group(reports, it["conversation"]))
        values["outcome"] = it["outcome"] * np.where(is_message, 1, 0.5) * conversation**2
        values["last_outcome"] = is_last * conversation**2
    return values


def score(values: dict[str, ArrayLike]) -> Scores:
    """The log of each row's odds of being needed, give or take a constant."""
    weights = np.array([WEIGHTS[name] for name in values], np.float32)
    scores: Scores = np.einsum("s,sr->r", weights, np.array(list(values.values()), np.float32))
    return scores


def support(table: PassageTable, question: Question, matches: Matches, found: Candidates) -> Scores:
    """Each row's relevance, or that of the passage through which it bears on the question.

    That is another piece of its message, the message that it replies to or corrects, or the request
    of which it is the outcome.
    """
    it, relevance = found.columns, matches.relevance
    own = relevance[found.rows]
    before, earlier = relevance.take(found.before[:2])
    is_reply = table.columns["speaker"][it["previous"]] != it["speaker"]
    reasons = [
        _best_of_group(own, it["source"]),
        before * is_reply,
        np.maximum(before, earlier) * it["corrects"],
    ]
    if table.requests:
        reasons.append(_best_of_group(own, it["conversation"]) * it["outcome"])
    if question.periods and question.is_personal:
        reasons.append(nearness(table, question.periods, found.rows))
    if matches.unfound is not None:  # In a long history, what is said around a match often counts.
        around = np.maximum(
            np.maximum(before, earlier), relevance.take(found.after[:2]).max(axis=0)
        )
        reasons.append(np.maximum(around / 2, matches.unfound))
    return reduce(np.maximum, reasons)


def is_among(table: PassageTable, rows: Rows, lines: Rows) -> Mask:
    """Whether each row's `line` is one of `lines`."""
    marks = np.zeros(len(table), bool)
    marks[lines] = True
    among: Mask = marks.take(table.columns["line"][rows])
    return among


def by_speaker(table: PassageTable, question: Question, rows: Rows) -> Mask:
    """Whether each row is by the speaker whose words the question is after."""
    columns = table.columns
    mask: Mask = columns["kind"][rows] == MESSAGE
    if question.speaker in ("user", "assistant"):
        mask &= columns["is_user"][rows] == (question.speaker == "user")
    else:
        mask &= columns["speaker"][rows] == table.speakers.get(question.speaker or "", -1)
    return mask


def with_identifiers(
    table: PassageTable, question: Question, matches: Matches, rows: Rows
) -> Scores:
    """The share of the question's codes and amounts that each row holds exactly."""
    shares = np.zeros(len(rows), np.float32)
    if wanted := question.identifiers:
        for index in np.argsort(-matches.keywords[rows])[:READ_FOR_IDENTIFIERS]:
            text = narrowed(table.passages[rows[index]], question.words).text
            shares[index] = len(wanted & identifiers(text)) / len(wanted)
    return shares


def _best_of_group(values: Scores | Rows, groups: Rows) -> Scores:
    best = np.zeros(groups.max(initial=0) + 1, np.float32)
    np.maximum.at(best, groups, values.astype(np.float32, copy=False))
    return best[groups]
