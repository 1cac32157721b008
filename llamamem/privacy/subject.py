"""Decides which texts are about a subject, and which repeat what is being forgotten."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from llamamem.recall.keywords import identifiers, keyword_ids
from llamamem.records.tokens import is_rare_word

# The relevance at which a search's hit is about the subject, with one of its words and without.
WITH_A_WORD, BY_MEANING_ALONE = 0.4, 0.5
# A text repeats a message if it has this share of its telling words, or of all its words.
TELLING_SHARE, WHOLE_SHARE = 0.33, 0.75

_FILLER = re.compile(
    r"\b(?:forget|everything|anything|said|told|mentioned|details?|information)\b", re.IGNORECASE
)
_NAME = re.compile(r"(?<=\s)[A-Z][a-z]+|^[A-Z][a-z]+(?=['’]s)")
_WORD = re.compile(r"[^\W\d_]{2,}")
_YEAR = re.compile(r"(?:19|20)\d\d")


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

    def fits(self, terms: Terms, relevance: float, is_calibrated: bool) -> bool:
        """Whether a search's hit is about the subject, though it lacks some of its words.

        To a model, CLM-48213 means much the same as CLM-48231, and Ann as Beth. So codes and names
        must be there. An uncalibrated model may rate anything highly, so it needs a shared word.
        """
        if self._number or not (self._terms.codes <= terms.codes and self._names <= terms.words):
            return False
        if self._terms.words & terms.words:
            return relevance >= WITH_A_WORD
        return bool(self._terms.words) and is_calibrated and relevance >= BY_MEANING_ALONE


class Echoes:
    """Finds what the forgotten texts alone can have taught: their codes, amounts and rare words."""

    def __init__(self, forgotten: Iterable[str], known: Iterable[Terms]) -> None:
        """`known` holds the terms of texts that stay, and that did not learn from the forgotten."""
        words: set[int] = set()
        codes: set[str] = set()
        for terms in known:
            words |= terms.words
            codes |= terms.codes
        self._codes: set[str] = set()
        # For each forgotten text: its rare words and all its words, if nothing else taught them.
        self._sources: list[tuple[frozenset[int], frozenset[int]]] = []
        for text in set(forgotten):
            terms = Terms.of(text)
            self._codes |= {code for code in terms.codes - codes if not _YEAR.fullmatch(code)}
            rare = keyword_ids(" ".join(filter(is_rare_word, set(_WORD.findall(text)))))
            if terms.words - words:
                self._sources.append((rare - words, terms.words))

    def are_in(self, terms: Terms) -> bool:
        """Whether a text with these terms repeats one of the forgotten texts."""
        return bool(self._codes & terms.codes) or any(
            (rare and len(rare & terms.words) >= TELLING_SHARE * len(rare))
            or (len(words) > 1 and len(words & terms.words) >= WHOLE_SHARE * len(words))
            for rare, words in self._sources
        )
