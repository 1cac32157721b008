"""Scores that need no language model."""

import re
from collections import Counter
from collections.abc import Iterable
from statistics import fmean

RUN_WORDS = 5


def evidence_recall(evidence: Iterable[str], prompt: str) -> float:
    """The share of each evidence message's five-word runs that `prompt` holds, averaged."""
    sent = f" {' '.join(_words(prompt))} "
    messages = [words for words in map(_words, evidence) if words]
    return fmean([fmean(run in sent for run in _runs(words)) for words in messages] or [0])


def answer_f1(answer: str, reference: str) -> float:
    """The harmonic mean of the precision and recall of `answer`'s words."""
    given, wanted = Counter(_words(answer)), Counter(_words(reference))
    return 2 * (given & wanted).total() / (given.total() + wanted.total() or 1)


def answer_found(answer: str, reference: str) -> float:
    """The share of the words of `reference` that `answer` has. A long answer loses nothing."""
    wanted = set(_words(reference))
    return len(wanted.intersection(_words(answer))) / (len(wanted) or 1)


def is_shown_alone(overruled: str, overruling: str, prompt: str) -> bool:
    """Whether `prompt` holds half of a statement or more, and less of what overrules it."""
    return evidence_recall([overruled], prompt) >= 0.5 > evidence_recall([overruling], prompt)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def _runs(words: list[str]) -> list[str]:
    length = min(RUN_WORDS, len(words))
    return [f" {' '.join(words[stop - length : stop])} " for stop in range(length, len(words) + 1)]
