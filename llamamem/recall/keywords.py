"""The keywords of a text, as BM25 vectors. The index adds each user's own IDF."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import filterfalse

from py_rust_stemmers import SnowballStemmer
from qdrant_edge import Bm25, Bm25Config, Language, StopwordsSet

from llamamem.recall.languages import ENGLISH, OTHER, common_words, language_of

# Part of the index's fingerprint: change it with anything that changes a vector.
KEYWORDS_VERSION = "5"

Sparse = tuple[list[int], list[float]]

# Qdrant drops stop words and applies Snowball's English stemmer. Its lists for other languages in
# Latin letters hold English words such as "war" and "son", so those are left to `_stemmed`.
_STOPWORDS = StopwordsSet(
    {Language.English, Language.Chinese, Language.Russian, Language.Greek, Language.Arabic}
)
_BM25 = Bm25(Bm25Config(b=0.5, avg_len=20, ascii_folding=True, stopwords=_STOPWORDS))
_WORD = re.compile(r"\b[^\W\d_]+\b")
# Thai, Japanese and Chinese have no spaces, and Korean joins particles to its words.
_UNSPACED = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af]+")
# A comma joins digits only, so that the cells of a CSV row stay apart.
_PART = r"(?:(?:[-./]|(?<=\d),(?=\d))\w++)"
_COMPOUND = re.compile(rf"\b\w++{_PART}+")
_TERM = re.compile(rf"\w++{_PART}*")
_DECIMAL = re.compile(r"([\d.,]+)[.,](\d\d?)")
_DIGIT = re.compile(r"\d")
_SEPARATORS = str.maketrans("", "", "-.,/")


def document_vector(text: str) -> Sparse:
    """The weighted keywords of a stored text."""
    vector = _BM25.embed_document(_stemmed(with_terms(text), language_of(text), ()))
    return vector.indices, vector.values


def query_vector(text: str, languages: Iterable[str] = ()) -> Sparse:
    """The keywords of a question.

    One that is too short to tell its language is stemmed in each of `languages`, the user's.
    """
    language = language_of(text)
    vector = _BM25.embed_query(_stemmed(with_terms(text), language, () if language else languages))
    return vector.indices, vector.values


def keyword_ids(text: str) -> frozenset[int]:
    """A number for each word that carries meaning. Forms of one word get the same number."""
    return frozenset(query_vector(text)[0])


def identifiers(text: str) -> set[str]:
    """The codes and amounts in `text`, without their separators."""
    others = " ".join(filterfalse(str.isalpha, text.lower().split()))  # Most words need no pattern.
    terms = _TERM.findall(_UNSPACED.sub(" ", others))
    return {code for code in _joined(terms) if len(code) >= 3}


def with_terms(text: str) -> str:
    """`text`, with the terms that splitting at spaces and punctuation would miss.

    Qdrant's multilingual tokenizer is no help here, because it drops numbers.
    """
    # As one term, AB-12-34 differs from AB-34-12, and 1,250 equals 1250.
    spaced = _UNSPACED.sub(_characters_and_pairs, text)
    return " ".join([spaced, *_joined(_COMPOUND.findall(spaced))])


def _stemmed(text: str, language: str | None, guesses: Iterable[str]) -> str:
    """`text` without its language's commonest words, and with the stems of the others.

    The words stay beside their stems, so that they still match text of an unknown language.
    """
    names = [name for name in (language, *guesses) if name and name not in (ENGLISH, OTHER)]
    if not names:
        return text
    common = {word for name in names for word in common_words(name)}
    text = _WORD.sub(lambda match: "" if match[0] in common else match[0], text.lower())
    words = _WORD.findall(text)
    stems = {stem for name in names for stem in _stemmer(name).stem_words(words)}
    return " ".join([text, *stems.difference(words)])


@cache
def _stemmer(language: str) -> SnowballStemmer:
    return SnowballStemmer(language)


def _joined(terms: list[str]) -> list[str]:
    return [_as_one_word(term) for term in terms if _DIGIT.search(term)]


def _as_one_word(term: str) -> str:
    """A decimal point is kept, as a letter: 12.50 is not 1,250, but 1,250.00 is."""
    if decimal := _DECIMAL.fullmatch(term):
        term = f"{decimal[1]}p{decimal[2]}".rstrip("0").rstrip("p")
    return term.translate(_SEPARATORS)


def _characters_and_pairs(match: re.Match[str]) -> str:
    run = match[0]
    return " ".join(["", *run, *map(str.__add__, run, run[1:], strict=False), ""])
