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
from llama_index.core.base.llms.types import ChatMessage

from llamamem.config import Config
from llamamem.engine import Engine
from llamamem.errors import InputError, ModelError, RecallError
from llamamem.evaluation.baselines import DENSE, baselines
from llamamem.evaluation.dataset import LabelledUser, Probe
from llamamem.evaluation.measures import answer_f1, answer_found, evidence_recall, is_shown_alone
from llamamem.evaluation.scratch import NEW_SESSION, StageProgress, StoredUser, scratch
from llamamem.memory.explanation import Explanation
from llamamem.records.codec import to_timestamp
from llamamem.records.prompt_record import Recalled
from llamamem.runtime.loops import HOME

OURS = "llamamem"


@dataclass(frozen=True)
class Answered:
    """The model's reply to a question, beside the labelled answer."""

    question: str
    answer: str
    reply: str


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
    # The statements labelled as overruled, and how many were shown without what overruled them.
    overruled: int
    overruled_alone: int
    # The next three are not measured for baselines. Times are from question to prompt.
    unrelated_tokens: float | None
    p50_ms: float | None
    p95_ms: float | None
    answer_f1: float | None
    answer_found: float | None
    replies: list[Answered]


class _Trial(NamedTuple):
    kind: str
    recall: float
    tokens: int
    # For each overruled statement, whether it was shown alone.
    alone: list[bool]
    milliseconds: float | None
    answered: Answered | None


class _Case(NamedTuple):
    user: StoredUser
    probe: Probe
    texts: dict[str | int, str]
    now: datetime

    def trial(self, recalled: Recalled, ms: float | None, answered: Answered | None) -> _Trial:
        texts, block = self.texts, recalled.text
        recall = evidence_recall([texts[id_] for id_ in self.probe.evidence], block)
        alone = [is_shown_alone(texts[old], texts[new], block) for old, new in self.probe.outdated]
        return _Trial(self.probe.kind, recall, recalled.tokens, alone, ms, answered)


def evaluate(
    sets: Mapping[str, list[LabelledUser]],
    config: Config,
    budgets: Sequence[int],
    *,
    answers: bool = False,
    unrelated: Sequence[str] = (),
    progress: StageProgress = lambda *_: None,
    **objects: Any,
) -> list[Result]:
    """Measure each system on each set at each budget. `objects` go to `create_engine`.

    With `answers`, the model replies to our prompt and to that of embedding search alone.
    `unrelated` are questions that need no memory, which every user is asked.
    """
    if not budgets or min(budgets) < 1:
        raise InputError("budgets must be positive numbers of tokens")
    if answers and config.llm is None and "llm" not in objects:
        raise ModelError("answers need a language model, and the config has `llm: null`")
    budgets = sorted(set(budgets))
    trials: dict[tuple[str, str, int], list[_Trial]] = defaultdict(list)
    wasted: dict[tuple[str, str, int], list[int]] = defaultdict(list)
    with scratch(sets, config, progress, **objects) as (users, open_engine):
        cases = list(_cases(users))
        for budget in budgets:
            with open_engine(budget) as engine:
                for done, case in enumerate(cases, 1):
                    for system, trial in _ask(engine, case, budget, answers):
                        trials[case.user.set_name, system, budget].append(trial)
                    progress(f"Asking, at {budget:,} tokens", done, len(cases))
                for user in users:
                    prompts = [_preview(engine, user, question, None) for question in unrelated]
                    wasted[user.set_name, OURS, budget] += [it.recalled.tokens for it in prompts]
    systems = list(dict.fromkeys(system for _, system, _ in trials))
    keys = [(name, system, budget) for name in sets for system in systems for budget in budgets]
    return [_result(*key, trials[key], wasted[key]) for key in keys if trials[key]]


def _cases(users: list[StoredUser]) -> Iterator[_Case]:
    for user in users:
        texts = user.conversation.texts()
        for probe in user.conversation.questions:
            yield _Case(user, probe, texts, to_timestamp(probe.asked_at or datetime.now(UTC)))


def _ask(engine: Engine, case: _Case, budget: int, answers: bool) -> Iterator[tuple[str, _Trial]]:
    question = case.probe.question
    started = time.perf_counter()
    prompt = _preview(engine, case.user, question, case.now)
    milliseconds = 1000 * (time.perf_counter() - started)
    answered = _answer(engine, case.probe, prompt.messages) if answers else None
    yield OURS, case.trial(prompt.recalled, milliseconds, answered)
    look = partial(baselines, question, case.now, budget)
    for system, recalled in engine.recall.inspect(engine.owner(case.user.id), look).items():
        answered = None
        if answers and system == DENSE:
            asked = ChatMessage(role="user", content=f"{recalled.text}\n\n{question}".lstrip())
            answered = _answer(engine, case.probe, [*prompt.messages[:-1], asked])
        yield system, case.trial(recalled, None, answered)


def _preview(engine: Engine, user: StoredUser, question: str, now: datetime | None) -> Explanation:
    prompt = engine.session(user.id, NEW_SESSION).preview(question, now=now)
    if prompt.warnings:  # The figure would measure a fault, not the ranking.
        raise RecallError(prompt.warnings[0])
    return prompt


def _answer(engine: Engine, probe: Probe, messages: list[ChatMessage]) -> Answered | None:
    if probe.answer in (None, ""):
        return None
    reply = HOME.wait_for(engine.model.reply(messages))
    return Answered(probe.question, str(probe.answer), reply.message.text)


def _result(
    set_name: str, system: str, budget: int, trials: list[_Trial], wasted: list[int]
) -> Result:
    kinds = sorted({trial.kind for trial in trials})
    times = [trial.milliseconds for trial in trials if trial.milliseconds is not None]
    replies = [trial.answered for trial in trials if trial.answered]
    return Result(
        set=set_name,
        system=system,
        budget=budget,
        questions=len(trials),
        evidence_recall=fmean(trial.recall for trial in trials),
        by_kind={kind: fmean(it.recall for it in trials if it.kind == kind) for kind in kinds},
        tokens=fmean(trial.tokens for trial in trials),
        max_tokens=max(trial.tokens for trial in trials),
        overruled=sum(len(trial.alone) for trial in trials),
        overruled_alone=sum(sum(trial.alone) for trial in trials),
        unrelated_tokens=fmean(wasted) if wasted else None,
        p50_ms=float(np.percentile(times, 50)) if times else None,
        p95_ms=float(np.percentile(times, 95)) if times else None,
        answer_f1=fmean(answer_f1(it.reply, it.answer) for it in replies) if replies else None,
        answer_found=fmean(answer_found(it.reply, it.answer) for it in replies)
        if replies
        else None,
        replies=replies,
    )
