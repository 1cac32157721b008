"""BM25 vectors. The index adds each user's own IDF."""

import re
from itertools import filterfalse

from qdrant_edge import Bm25, Bm25Config, Language, StopwordsSet

# Part of the index's fingerprint: change it with anything that changes a vector.
KEYWORDS_VERSION = "4"

Sparse = tuple[list[int], list[float]]

# Not Qdrant's German and Spanish lists, which hold English words such as "war" and "son".
_COMMON = "der das ein eine ist sind und ich mein meine wie wo el la los las una es que de en mi"
_STOPWORDS = StopwordsSet({Language.English}, set(_COMMON.split()))
_BM25 = Bm25(Bm25Config(b=0.5, avg_len=20, ascii_folding=True, stopwords=_STOPWORDS))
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
    vector = _BM25.embed_document(with_terms(text))
    return vector.indices, vector.values


def query_vector(text: str) -> Sparse:
    vector = _BM25.embed_query(with_terms(text))
    return vector.indices, vector.values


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
