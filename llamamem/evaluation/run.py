"""Asks every question as a real turn would, and sums up what reached the prompt."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from llamamem.config import Config
from llamamem.engine import Engine
from llamamem.errors import InputError, ModelError, RecallError
from llamamem.evaluation.baselines import baselines
from llamamem.evaluation.dataset import Conversation, Probe
from llamamem.evaluation.measures import answer_f1, evidence_recall
from llamamem.evaluation.scratch import NEW_SESSION, Progress, User, scratch
from llamamem.records.prompt import Recalled

OURS = "llamamem"


@dataclass(frozen=True)
class Result:
    """One system on one set at one budget. Figures are means over the questions."""

    set: str
    system: str
    budget: int
    questions: int
    evidence_recall: float
    by_kind: dict[str, float]
    tokens: float
    max_tokens: int
    # From question to prompt. Not measured for baselines.
    p50_ms: float | None
    p95_ms: float | None
    answer_f1: float | None


class _Trial(NamedTuple):
    kind: str
    recall: float
    tokens: int
    milliseconds: float | None
    f1: float | None


class _Case(NamedTuple):
    user: User
    probe: Probe
    evidence: list[str]

    def trial(self, recalled: Recalled, ms: float | None = None, f1: float | None = None) -> _Trial:
        recall = evidence_recall(self.evidence, recalled.text)
        return _Trial(self.probe.kind, recall, recalled.tokens, ms, f1)


def evaluate(
    sets: Mapping[str, list[Conversation]],
    config: Config,
    budgets: Sequence[int],
    *,
    answers: bool = False,
    progress: Progress = lambda *_: None,
    **objects: Any,
) -> list[Result]:
    """With `answers`, the model replies at every budget. `objects` go to `create_engine`."""
    if not budgets or min(budgets) < 1:
        raise InputError("budgets must be positive numbers of tokens")
    if answers and config.llm is None and "llm" not in objects:
        raise ModelError("answers need a language model, and the config has `llm: null`")
    budgets = sorted(set(budgets))
    trials: dict[tuple[str, str, int], list[_Trial]] = defaultdict(list)
    with scratch(sets, config, progress, **objects) as (users, open_engine):
        cases = list(_cases(users))
        for budget in budgets:
            with open_engine(budget) as engine:
                engine.flush()
                for done, case in enumerate(cases, 1):
                    trials[case.user.set_name, OURS, budget].append(_ask(engine, case, answers))
                    progress(f"Asking, at {budget:,} tokens", done, len(cases))
        with open_engine(budgets[0]) as engine:
            for done, case in enumerate(cases, 1):
                look = partial(baselines, case.probe.question, datetime.now(UTC), budgets)
                for (system, budget), recalled in engine.recall.inspect(case.user.id, look).items():
                    trials[case.user.set_name, system, budget].append(case.trial(recalled))
                progress("Baselines", done, len(cases))
    return [
        _result(*key, found) for name in sets for key, found in trials.items() if key[0] == name
    ]


def _cases(users: list[User]) -> Iterator[_Case]:
    for user in users:
        texts = user.conversation.texts()
        for probe in user.conversation.questions:
            yield _Case(user, probe, [texts[id_] for id_ in probe.evidence])


def _ask(engine: Engine, case: _Case, answers: bool) -> _Trial:
    session = engine.session(case.user.id, NEW_SESSION)
    started = time.perf_counter()
    prompt = session.preview(case.probe.question)
    milliseconds = 1000 * (time.perf_counter() - started)
    if prompt.warnings:  # The figure would measure a fault, not the ranking.
        raise RecallError(prompt.warnings[0])
    f1 = None
    if answers and case.probe.answer is not None:
        with engine.model.calling():
            reply = engine.model.llm.chat(prompt.messages).message.content or ""
        f1 = answer_f1(reply, str(case.probe.answer))
    return case.trial(prompt.recalled, milliseconds, f1)


def _result(set_name: str, system: str, budget: int, trials: list[_Trial]) -> Result:
    kinds = sorted({trial.kind for trial in trials})
    times = [trial.milliseconds for trial in trials if trial.milliseconds is not None]
    f1s = [trial.f1 for trial in trials if trial.f1 is not None]
    return Result(
        set=set_name,
        system=system,
        budget=budget,
        questions=len(trials),
        evidence_recall=fmean(trial.recall for trial in trials),
        by_kind={kind: fmean(it.recall for it in trials if it.kind == kind) for kind in kinds},
        tokens=fmean(trial.tokens for trial in trials),
        max_tokens=max(trial.tokens for trial in trials),
        p50_ms=float(np.percentile(times, 50)) if times else None,
        p95_ms=float(np.percentile(times, 95)) if times else None,
        answer_f1=fmean(f1s) if f1s else None,
    )
