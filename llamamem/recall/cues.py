"""What a passage's wording says of it, whatever the question. Most of the words are English."""

import re
from typing import NamedTuple

from llamamem.recall.dates import TIME_WORDS

# Only so much of a passage is read for its cues.
READ_CHARS = 1000
# An answer of so few words and characters, such as "No" or "8000", means nothing by itself.
BARE_WORDS, BARE_CHARS = 3, 24


def word_set(words: str) -> frozenset[str]:
    """The words of a text that lists them with spaces between."""
    return frozenset(words.split())


FIRST_PERSON = word_set("i my me we our mine us")
CONSENT = word_set("yes yep yeah sure ok okay ja sí vale oui 好的")
_TIME = (TIME_WORDS | {"recently", "just", "since"}) - {"may", "day", "days", "hour", "hours"}
_PREFERENCE = word_set(
    "prefer prefers preferred preference always never favorite favourite hate dislike avoid "
    "allergic allergy"
)
_CORRECTION = word_set("actually correction meant misspoke mistake wrong instead changed scratch")
# Words by which a speaker takes back something earlier, or says that it has ended.
_CHANGE_PHRASES = [
    "anymore",
    "instead",
    "changed",
    "switched",
    "moved",
    "quit",
    "stopped",
    "finished",
    "completed",
    "done",
    "cancelled",
    "canceled",
    "remove",
    "removed",
    "delete",
    "sold",
    "correction",
    "meant",
    "actually",
    "used to",
    "no longer",
    "gave up",
    "given up",
    "got around",
    "nicht mehr",
    "ya no",
]
_CHINESE_CHANGE = re.compile("不再|改成|搬到|戒了")
_CHANGE = re.compile(rf"\b(?:{'|'.join(_CHANGE_PHRASES)})\b|{_CHINESE_CHANGE.pattern}")
_CHANGE_HINTS = frozenset(max(phrase.split(), key=len) for phrase in _CHANGE_PHRASES)
_SENTENCE_END = re.compile(r"(?<=[.!?。！？])\s|\n")
_DIGIT = re.compile("[0-9]")
_NAME = re.compile(r" (?<=[a-z] )[A-Z][a-z]")


class Cues(NamedTuple):
    """What ranking reads from the wording of one passage."""

    first_person: bool
    # The share of its words that address the listener.
    second_person: float
    tells_time: bool
    names: int
    prefers: bool
    corrects: bool
    has_number: bool
    asks: bool


def cues_in(text: str, words: list[str]) -> Cues:
    """The cues in `text`, of which `words` are the `plain_words`."""
    distinct = set(words)
    addresses = (words.count("you") + words.count("your")) / (len(words) + 3)
    return Cues(
        not FIRST_PERSON.isdisjoint(distinct),
        addresses or (text.count("你") + text.count("您")) / (len(text) / 2 + 3),
        not _TIME.isdisjoint(distinct),
        len(_NAME.findall(text)),
        not _PREFERENCE.isdisjoint(distinct),
        not _CORRECTION.isdisjoint(distinct),
        bool(_DIGIT.search(text)),
        asks(text),
    )


def asks(text: str) -> bool:
    """Whether `text` holds a question."""
    return "?" in text or "？" in text


def is_bare_answer(text: str) -> bool:
    """Whether `text` means something only beside the question that it answers, as "Yes" does."""
    return len(text) <= BARE_CHARS and len(text.split()) <= BARE_WORDS and not asks(text)


def may_tell_of_change(text: str, words: list[str]) -> bool:
    """A quick test, which rules out most texts before `changes_in` reads them."""
    if not _CHANGE_HINTS.isdisjoint(words):
        return True
    return not text.isascii() and bool(_CHINESE_CHANGE.search(text))


def changes_in(text: str) -> str:
    """The sentences of `text` that say that something has changed or ended."""
    return " ".join(filter(_CHANGE.search, _SENTENCE_END.split(text[:READ_CHARS].lower())))
