"""The digest by which a fact's repeats are known, and a removed fact is kept from coming back.

Gists are stored, so this is part of the format: a change here would undo earlier removals.
"""

import re

from llamamem.distill.figures import figures, with_digits
from llamamem.records.derived import digest

# Scripts that put no spaces between words are compared character by character.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]{{2,}}|\b[A-HJ-Z]\b")
_FILLER = re.compile(
    "user|the|an|is|am|are|be|has|have|do|does|of|to|in|on|at|for|with|and|that|this|it|its|as"
    "|my|me|we|our|he|his|she|her|they|their|them|ve|re|ll|now|currently|actually|also|still"
    "|hundred|thousand|million|billion"
)
_ENDING = re.compile(r"(?<=....)(?:ies|ic|y|s)$")
_SIGN = re.compile(r"[€£¥₹%+]|(?<!\w)-(?=\S)")
_ORDER_MATTERS = re.compile(r"\b(?:than|over|from|prefers?|not|before|after|but)\b", re.IGNORECASE)


def gist(text: str) -> str:
    """Equal for "has a peanut allergy" and "is allergic to peanuts"."""
    words = map(str.casefold, _WORD.findall(with_digits(re.sub("n['’]t", " not", text))))
    kept = [_ENDING.sub("", word) for word in words if not _FILLER.fullmatch(word)]
    if not _ORDER_MATTERS.search(text):
        kept.sort()
    return digest(" ".join([*kept, *figures(text), *_SIGN.findall(text)]) or text)
