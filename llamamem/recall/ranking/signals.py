"""Why a passage might answer a question: one number for each signal, and their weighted sum."""

import numpy as np
from numpy.typing import ArrayLike

from llamamem.recall.dates import DAY
from llamamem.recall.keywords import identifiers
from llamamem.recall.passages import narrowed
from llamamem.recall.ranking.matching import Matches, distinct
from llamamem.recall.ranking.question import Question
from llamamem.recall.ranking.timeframe import ANY_SESSION, Period, nearness, within
from llamamem.recall.ranking.weights import WEIGHTS
from llamamem.recall.table import MESSAGE, NO_ROW, SUMMARY, Mask, PassageTable, Rows, Scores

# How many keyword matches are read for identifiers, and how many rows a named time brings in.
READ_FOR_IDENTIFIERS = 20
ROWS_OF_A_TIME = 300


def candidates(table: PassageTable, question: Question, matches: Matches) -> Rows:
    """The matches, two rows to each side, what was done about them, and the time asked about."""
    found, columns = matches.found, table.columns
    groups = [found, *_walk(table, found, "previous", 2), *_walk(table, found, "next", 2)]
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
    return np.extract(rows != NO_ROW, rows)


def signals(
    table: PassageTable, question: Question, matches: Matches, rows: Rows
) -> dict[str, ArrayLike]:
    """docs/recall.md says what each one means."""
    it = table.columns.take(rows)
    own, dense = matches.at(rows), matches.dense[rows]
    before = [matches.at(step) for step in _walk(table, rows, "previous", 4)]
    after = [matches.at(step) for step in _walk(table, rows, "next", 4)]
    previous = table.columns.take(it["previous"])
    is_reply = (previous["speaker"] != it["speaker"]) & (it["previous"] != NO_ROW)
    is_message = it["kind"] == MESSAGE
    conversation = _best_of_group(own, it["conversation"])
    near = nearness(table, question.periods, rows)
    speaker = by_speaker(table, question, rows)
    reports = it["outcome"] & is_message
    is_last_report = (
        _best_of_group(reports * (it["position"] + 1), it["conversation"]) == it["position"] + 1
    )
    whole = _best_of_group(own, it["source"])
    return {
        "match": np.sqrt(own),
        "overlap": dense * matches.keywords[rows],
        "whole_message": whole,
        "next_to_match": np.max([own, *before[:2], *after[:2]], axis=0),
        "near_match": np.max([own, *before, *after], axis=0),
        "same_conversation": conversation,
        "answers_match": before[0] * previous["asks"] * is_reply,
        "speaker": speaker,
        "date": near,
        "said_then": (near == 1) * question.asks_about_talk,
        "tells_when": it["tells_time"] * question.asks_when,
        "tells_which": np.log1p(it["names"]) * question.asks_which,
        "preference": it["prefers"] * question.asks_advice,
        "first_person": it["first_person"],
        "second_person": it["second_person"] * 5,
        "opens_session": (it["position"] < 2) & is_message,
        "long_message": -np.log(np.maximum(it["share_of_source"], 0.1)),
        "outcome": reports,
        "last_outcome": is_last_report * conversation,
        "identifier": with_identifiers(table, question, matches, rows),
        "correction": it["corrects"] * np.max([own, *before], axis=0),
        "summary": own * (it["kind"] == SUMMARY),
    }


def score(values: dict[str, ArrayLike]) -> Scores:
    """The log of each row's odds of being needed, give or take a constant."""
    weights = np.array([WEIGHTS[name] for name in values], np.float32)
    scores: Scores = np.einsum("s,sr->r", weights, np.array(list(values.values()), np.float32))
    return scores


def support(table: PassageTable, question: Question, matches: Matches, rows: Rows) -> Scores:
    """Each row's relevance, or that of the passage through which it bears on the question.

    That is another piece of its message, the message that it replies to or corrects, or the request
    of which it is the outcome.
    """
    it, relevance = table.columns.take(rows), matches.relevance
    own = relevance[rows]
    before, earlier = (relevance[step] for step in _walk(table, rows, "previous", 2))
    is_reply = table.columns["speaker"][it["previous"]] != it["speaker"]
    borrowed = [
        own,
        _best_of_group(own, it["source"]),
        before * is_reply,
        np.maximum(before, earlier) * it["corrects"],
        _best_of_group(own, it["conversation"]) * it["outcome"],
        nearness(table, question.periods, rows) * question.is_personal,
    ]
    supported: Scores = np.max(borrowed, axis=0)
    return supported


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


def _walk(table: PassageTable, rows: Rows, direction: str, steps: int) -> list[Rows]:
    links, path = table.columns[direction], []
    for _ in range(steps):
        rows = np.where(rows == NO_ROW, rows, links[rows])
        path.append(rows)
    return path


def _best_of_group(values: Scores, groups: Rows) -> Scores:
    best = np.zeros(groups.max(initial=0) + 1, np.float32)
    np.maximum.at(best, groups, values.astype(np.float32, copy=False))
    return best[groups]
