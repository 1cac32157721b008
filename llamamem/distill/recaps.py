"""A session's title, and its recap: a few lines on what was done and what is still open."""

import re
from collections.abc import Sequence
from textwrap import shorten as first_words

from llamamem.distill.claims import shares_a_term
from llamamem.distill.figures import unsupported
from llamamem.distill.transcript import Said
from llamamem.recall.dates import pin_dates
from llamamem.records.tokens import first_tokens

RECAP_TOKENS = 100
OPEN_TOKENS = 40
TITLE_CHARS = 60
_SENTENCE_BREAK = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])")


def recap_text(done: str, still_open: str, earlier: str, shown: Sequence[Said]) -> str:
    """The model's two texts as one, without any sentence that invents a number or identifier."""
    source = "\n".join([earlier, *(pin_dates(it.text, it.time.date()) for it in shown)])
    days = {it.time.date() for it in shown}

    def borne_out(text: str, limit: int) -> str:
        sentences = _SENTENCE_BREAK.split(fit(text, limit))
        return " ".join(it for it in sentences if it and not unsupported(it, source, days))

    done, still_open = borne_out(done, RECAP_TOKENS), borne_out(still_open, OPEN_TOKENS)
    # Where nothing is open, a model says so in words of its own: "No further action needed."
    if done and shares_a_term(still_open, source):
        return f"{done} Still open: {still_open}"
    return done


def title_text(proposed: str, shown: Sequence[Said]) -> str:
    """The model's title if it gave one that holds up, and else the user's first words."""
    if not proposed.strip() or unsupported(proposed, "\n".join(it.text for it in shown)):
        proposed = next((it.text for it in shown if it.role == "user"), "")
    proposed = proposed[: 4 * TITLE_CHARS]
    # A script with no spaces is one long word.
    title = first_words(proposed, TITLE_CHARS, placeholder="…")
    return title if title != "…" else proposed.split()[0][:TITLE_CHARS]


def fit(text: str, limit: int) -> str:
    """`text` in `limit` tokens, cut at a sentence or a space, so no number is left in part."""
    text = " ".join(text.split())
    head = first_tokens(text, limit)
    if head == text:
        return text
    end = max(head.rfind(". "), head.rfind("。")) + 1
    return head[:end] if end > len(head) // 2 else head.rsplit(" ", 1)[0]
