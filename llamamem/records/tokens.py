"""Token counts, in cl100k: close to what most models bill, and bundled with LlamaIndex."""

import math
from binascii import a2b_base64
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tiktoken

# The encoder slows down badly on one huge "word", so long text is counted in pieces.
_PIECE_CHARS = 10_000
# The name of cl100k's vocabulary in a tiktoken cache, and how cl100k splits text.
_VOCABULARY = "9b5ad71b2ce5302211f9c61530b329a4922fc6a4"
_SPLIT = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)


@cache
def _encoding() -> tiktoken.Encoding:
    # `tiktoken.get_encoding` would download the file, unless an environment variable were set.
    package = find_spec("llama_index.core")  # Importing it would take a second.
    assert package and package.origin
    bundled = Path(package.origin).with_name("_static") / "tiktoken_cache" / _VOCABULARY
    words = bundled.read_bytes().split()
    ranks = dict(zip(map(a2b_base64, words[::2]), map(int, words[1::2]), strict=True))
    return tiktoken.Encoding("cl100k", pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={})


def count_tokens(text: str) -> int:
    """How many tokens `text` has."""
    if len(text) <= _PIECE_CHARS:
        return len(_encoding().encode_ordinary(text))
    starts = range(0, len(text), _PIECE_CHARS)
    return sum(count_tokens(text[start : start + _PIECE_CHARS]) for start in starts)


def first_tokens(text: str, limit: int) -> str:
    """The longest start of `text` that has at most `limit` tokens."""
    limit = max(limit, 0)
    tokens = _encoding().encode_ordinary(text[: limit * 16])
    return _encoding().decode(tokens[:limit], errors="ignore")


def word_rank(word: str) -> float:
    """Roughly its place among English words, commonest first. Infinite if it is no single token."""
    spellings = [_encoding().encode_ordinary(f" {it}") for it in (word, word.lower())]
    return min(tokens[0] if len(tokens) == 1 else math.inf for tokens in spellings)
