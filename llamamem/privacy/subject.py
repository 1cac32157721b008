"""Decides which texts are about a subject, and which repeat what is being forgotten."""

import math
import re
from collections.abc import Iterable
from enum import Enum
from functools import cache
from typing import NamedTuple

from llamamem.recall.keywords import identifiers, keyword_ids
from llamamem.recall.languages import ENGLISH, language_of
from llamamem.records.tokens import word_rank

FAIR_RELEVANCE, GOOD_RELEVANCE = 0.5, 0.67
# A text repeats a message if it has this share of its rare words, or of all its words.
TELLING_SHARE, WHOLE_SHARE = 0.33, 0.75
RARE_RANK = 15_000

_FILLER = re.compile(
    r"\b(?:forget|everything|anything|said|told|mentioned|details?|information|much)\b",
    re.IGNORECASE,
)
_NAME = re.compile(r"(?<=\s)[A-Z][a-z]+|^[A-Z][a-z]+(?=['’]s)")
_WORD = re.compile(r"[^\W\d_]{3,}")
_YEAR = re.compile(r"(?:19|20)\d\d")


class Fit(Enum):
    """A fair match goes only if the subject also has a good one."""

    NONE, FAIR, GOOD = range(3)


class Terms(NamedTuple):
    """A text's stemmed keywords, and its codes and amounts."""

    words: frozenset[int]
    codes: frozenset[str]

    @classmethod
    def of(cls, text: str) -> Terms:
        """The terms of `text`."""
        return cls(keyword_ids(text), frozenset(identifiers(text)))


class Subject:
    """What a caller wants forgotten, in their words."""

    def __init__(self, about: str) -> None:
        self._terms = Terms.of(_FILLER.sub(" ", about))
        self._rare = _rare_words(about) & self._terms.words
        self._names = keyword_ids(" ".join(_NAME.findall(about.strip())))
        # A number is the same number however it is grouped.
        digits = re.sub(r"[\s.-]", "", about)
        is_number = digits.isdecimal() and 6 <= len(digits) <= 40
        self._number = is_number and re.compile(r"(?<!\d){}(?!\d)".format(r"[ .-]?".join(digits)))

    def is_named_in(self, text: str, terms: Terms) -> bool:
        """Whether the text has every word of the subject."""
        if self._number:
            return bool(self._number.search(text))
        return bool(self._terms.words) and self._terms.words <= terms.words

    def fit(self, terms: Terms, relevance: float, is_calibrated: bool) -> Fit:
        """How well a search's hit fits the subject, though it lacks some of its words.

        To a model, CLM-48213 means much the same as CLM-48231, Ann as Beth, and a brother as a
        sister. So those must agree. An uncalibrated model may rate anything highly.
        """
        own, relatives = self._terms, _relatives() & terms.words
        is_other_relative = relatives and own.words & _relatives() and not relatives & own.words
        has_names = own.codes <= terms.codes and self._names <= terms.words
        if self._number or is_other_relative or not (own.words and has_names):
            return Fit.NONE
        shared = own.words & terms.words
        has_key_words = shared & self._rare and 2 * len(shared) >= len(own.words)
        if not is_calibrated:
            return Fit.GOOD if has_key_words and relevance >= FAIR_RELEVANCE / 2 else Fit.NONE
        # "Car insurance" is close to "motorcycle insurance", but only by their common word.
        is_flattered = shared and self._rare and not shared & self._rare
        if relevance >= (FAIR_RELEVANCE if has_key_words else GOOD_RELEVANCE) and not is_flattered:
            return Fit.GOOD
        return Fit.FAIR if relevance >= FAIR_RELEVANCE else Fit.NONE


class _Source(NamedTuple):
    """The keywords of one forgotten text."""

    words: frozenset[int]
    # Those that no other text taught, and of them the rare ones.
    new: frozenset[int]
    rare: frozenset[int]
    # How many of the rare ones a text must have to be a repeat.
    enough: float

    def is_repeated_in(self, words: frozenset[int]) -> bool:
        if self.new.isdisjoint(words):
            return False
        is_whole = len(self.words & words) >= max(2, WHOLE_SHARE * len(self.words))
        return is_whole or len(self.rare & words) >= self.enough


class Echoes:
    """Finds what the forgotten texts alone can have taught: their codes, amounts and rare words."""

    def __init__(self, forgotten: Iterable[str], known: Iterable[Terms]) -> None:
        """`known` holds the terms of texts that stay, and that did not learn from the forgotten."""
        words: set[int] = set()
        codes: set[str] = set()
        for terms in known:
            words |= terms.words
            codes |= terms.codes
        # One of these is enough.
        self._codes: set[str] = set()
        self._odd_words: set[int] = set()
        self._sources: list[_Source] = []
        for text in set(forgotten):
            terms, rare = Terms.of(text), _rare_words(text) - words
            self._codes |= {code for code in terms.codes - codes if not _YEAR.fullmatch(code)}
            # Only English has its words ranked, so in other languages all seem rare.
            is_english = language_of(text) in (ENGLISH, None)
            self._odd_words |= _rare_words(text, math.inf) - words if is_english else set()
            enough = max(1 if is_english else 3, TELLING_SHARE * len(rare))
            self._sources.append(_Source(terms.words, terms.words - words, rare, enough))
        self._new_words = {word for source in self._sources for word in source.new}

    def are_in(self, terms: Terms) -> bool:
        """Whether a text with these terms repeats one of the forgotten texts."""
        if self._codes & terms.codes or self._odd_words & terms.words:
            return True
        sources = self._sources if self._new_words & terms.words else ()
        return any(source.is_repeated_in(terms.words) for source in sources)


def _rare_words(text: str, rank: float = RARE_RANK) -> frozenset[int]:
    words = dict.fromkeys(_WORD.findall(text))
    return keyword_ids(" ".join([word for word in words if word_rank(word) >= rank]))


@cache
def _relatives() -> frozenset[int]:
    return keyword_ids("mother father sister brother son daughter wife husband")
