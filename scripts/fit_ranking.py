"""Fit the ranking weights, and measure recall with each conversation left out of the fit.

Reads the files that `llamamem eval` reads, and prints `FITTED` for the ranking's weights.py. The
model is a softmax over each question's candidates, fitted to the labelled evidence.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from llamamem.config import load_config
from llamamem.evaluation.dataset import Probe, read_sets
from llamamem.evaluation.measures import evidence_recall, is_shown_alone
from llamamem.evaluation.scratch import NEW_SESSION, StoredUser, scratch
from llamamem.recall.query import RecallQuery
from llamamem.recall.ranking.matching import match
from llamamem.recall.ranking.question import read_question
from llamamem.recall.ranking.select import select
from llamamem.recall.ranking.signals import candidates, score, signals
from llamamem.recall.ranking.source import Source
from llamamem.recall.ranking.weights import CHOSEN, FITTED, WEIGHTS
from llamamem.recall.table import Scores
from llamamem.records.codec import to_timestamp

BUDGET = 1000
RIDGE = 1e-3
Floats = NDArray[np.float64]


@dataclass
class Case:
    """One question, with its search done and its signals read."""

    user: StoredUser
    probe: Probe
    source: Source
    query: RecallQuery
    # By candidate: the fitted signals, the chosen ones' sum, and its share of the evidence.
    values: Scores
    chosen: Scores
    shares: Floats

    def block(self, weights: Floats) -> str:
        """What a prompt would recall with these weights."""
        with patch.dict(WEIGHTS, zip(FITTED, weights.tolist(), strict=True)):
            return select([self.source], self.query, max_facts=0).text


def cases_of(user: StoredUser, source: Source) -> list[Case]:
    """The user's questions. They keep their search's results, and so outlive the engine."""
    table, sessions = source.table, user.conversation.sessions
    ids = np.array(
        [str(sessions[int(it.session_id or 0)].messages[it.position].id) for it in table.passages]
    )

    def case(probe: Probe) -> Case:
        now = to_timestamp(probe.asked_at or datetime.now(UTC))
        asked = read_question(probe.question, table, now, NEW_SESSION)
        assert source.search
        found = source.search(asked.text, None)
        searched = source._replace(search=lambda text, among: found)
        matches = match(source, lambda text, among: found, asked)
        candidate = candidates(table, asked, matches)
        rows = candidate.rows
        values = defaultdict(lambda: np.zeros(len(rows)), signals(table, asked, matches, candidate))
        # A recap is not ranked by these weights, so it teaches nothing about them.
        is_evidence = np.isin(ids[rows], list(map(str, probe.evidence))) & (not asked.is_recap)
        return Case(
            user,
            probe,
            searched,
            RecallQuery(
                owner=user.id,
                session_id=NEW_SESSION,
                question=probe.question,
                now=now,
                token_limit=BUDGET,
            ),
            np.array([values[name] for name in FITTED], np.float32).T.copy(),
            score({name: values[name] for name in CHOSEN}),
            is_evidence * table.columns["share_of_source"][rows] / len(set(probe.evidence)),
        )

    return [case(probe) for probe in user.conversation.questions]


def fit(
    cases: Sequence[Case], emphasis: Mapping[str, float], start: Floats, used: NDArray[np.bool_]
) -> Floats:
    """Newton's method. A set counts by its `emphasis`, however many questions it has."""
    cases = [case for case in cases if emphasis[case.user.set_name] and case.shares.any()]
    sizes = Counter(case.user.set_name for case in cases)
    total_emphasis = sum(emphasis[name] for name in sizes)
    weights = start * used
    while True:
        gradient, curvature = RIDGE * weights, RIDGE * np.eye(len(weights))
        for case in cases:
            scores = case.values @ weights.astype(np.float32) + case.chosen
            odds = np.exp(scores - scores.max(), dtype=np.float32)
            chances, total = odds / odds.sum(), case.shares.sum()
            mean, name = chances @ case.values, case.user.set_name
            importance = emphasis[name] / total_emphasis / sizes[name]
            gradient += importance * (total * mean - case.shares @ case.values)
            spread = (case.values.T * chances) @ case.values - np.outer(mean, mean)
            curvature += importance * total * spread
        step = np.linalg.solve(curvature[np.ix_(used, used)], gradient[used])
        size = float(step @ gradient[used]) ** 0.5
        weights[used] -= step / max(1, size)
        if size < 0.02:
            return weights


def left_out(
    cases: Sequence[Case], emphasis: Mapping[str, float], start: Floats, used: NDArray[np.bool_]
) -> Iterator[tuple[Case, str]]:
    """Each case and its block, with weights fitted without its conversation.

    The first conversations of all sets are left out together, then the second ones, and so on. That
    keeps a translation out of the fit along with its original.
    """
    start = fit(cases, emphasis, start, used)
    users = list({case.user.id: case.user for case in cases}.values())
    folds = {
        user.id: sum(it.set_name == user.set_name for it in users[:index])
        for index, user in enumerate(users)
    }
    for fold in set(folds.values()):
        weights = fit([it for it in cases if folds[it.user.id] != fold], emphasis, start, used)
        yield from ((it, it.block(weights)) for it in cases if folds[it.user.id] == fold)


def measured(blocks: Iterator[tuple[Case, str]], names: Sequence[str]) -> tuple[Floats, list[int]]:
    """By set: the evidence recall, and how many overruled statements were shown alone."""
    recalls, alone = defaultdict(list), Counter[str]()
    for case, block in blocks:
        texts, probe, name = case.user.conversation.texts(), case.probe, case.user.set_name
        recalls[name].append(evidence_recall([texts[id_] for id_ in probe.evidence], block))
        alone[name] += sum(is_shown_alone(texts[a], texts[b], block) for a, b in probe.outdated)
    return np.array([fmean(recalls[it]) for it in names]), [alone[it] for it in names]


def report(cases: Sequence[Case], emphasis: Mapping[str, float], each_signal: bool) -> None:
    """Print the weights and the table."""

    def row(title: str, cells: Sequence[str]) -> None:
        print(f"{title:32}", *[f"{cell:>11}" for cell in cells], flush=True)

    names, everything = list(emphasis), np.ones(len(FITTED), bool)
    weights = fit(cases, emphasis, np.zeros(len(FITTED)), everything)
    print("FITTED =", dict(zip(FITTED, weights.round(2).tolist(), strict=True)))
    row(f"Evidence recall, {BUDGET} tokens", names)
    on_all, _ = measured(((case, case.block(weights)) for case in cases), names)
    row("fitted on all", [f"{it:.3f}" for it in on_all])
    full, alone = measured(left_out(cases, emphasis, weights, everything), names)
    row("each conversation left out", [f"{it:.3f}" for it in full])
    row("  overruled, shown alone", list(map(str, alone)))
    for signal in FITTED if each_signal else ():
        others = np.array([it != signal for it in FITTED])
        without, _ = measured(left_out(cases, emphasis, weights, others), names)
        row(f"  {signal} adds", [f"{it:+.3f}" for it in full - without])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--minor", nargs="+", type=Path, default=[], help="count a twelfth as much")
    parser.add_argument("--unfitted", nargs="+", type=Path, default=[], help="are only measured")
    parser.add_argument("--each-signal", action="store_true", help="show what each signal adds")
    parser.add_argument("--config", type=Path, help="names the embedding models")
    options = parser.parse_args()
    sets = read_sets(options.files + options.minor + options.unfitted)
    counts = [12] * len(options.files) + [1] * len(options.minor) + [0] * len(options.unfitted)
    config = load_config(options.config)
    cases: list[Case] = []
    with scratch(sets, config, lambda *_: None) as (users, opened), opened(BUDGET) as engine:
        for user in users:
            cases += engine.recall.inspect(engine.owner(user.id), partial(cases_of, user))
    report(cases, dict(zip(sets, counts, strict=True)), options.each_signal)


if __name__ == "__main__":
    main()
