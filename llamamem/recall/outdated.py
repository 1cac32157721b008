"""Finds what has overruled a statement, so that the statement is never recalled alone.

There are two sources. A replaced fact says for certain that its quote is outdated. Without facts, a
later message that speaks of a change in the same words probably overrules the statement.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from llamamem.recall.cues import changes_in
from llamamem.recall.keywords import keyword_ids
from llamamem.recall.passages import Passage, Replaced

OUTDATED, PARTLY_OUTDATED = "outdated", "partly outdated"
# A passage repeats a replaced fact if it has this share of the fact's keywords.
REPEATED_SHARE = 0.6
# A change is about a statement if their keywords overlap this much, as a cosine. A keyword that is
# in no other change weighs 1. A single shared keyword must make up twice as much.
LEAST_OVERLAP = 0.19
# A keyword that is in more changes than this is too common to lead to any of them.
MAX_CHANGES_PER_KEYWORD = 30


class Overruled(NamedTuple):
    """The row that overrules a statement, and the mark that the statement gets, if any."""

    by: int
    mark: str = ""


class _OldFact(NamedTuple):
    current: int
    replaced: Replaced
    keywords: frozenset[int]
    # Those that the current fact lacks, such as the old amount.
    old_keywords: frozenset[int]


class Revisions:
    """Knows which of a table's passages were overruled. It reads them only when it is asked."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        self._passages = passages
        self._unread: list[int] = []
        # The keywords of each row that tells of a change, and those rows by keyword.
        self._changes: dict[int, frozenset[int]] = {}
        self._changes_with: dict[int, list[int]] = {}
        self._old_facts: list[_OldFact] = []
        self._keywords: dict[int, frozenset[int]] = {}
        self._known: dict[int, tuple[Overruled, ...]] = {}

    def note(self, row: int) -> None:
        """This row of the user's may tell of a change."""
        self._unread.append(row)

    def set_facts(self, rows: Iterable[int]) -> None:
        """Take note of what the current facts, in these rows, have replaced."""
        known = {(it.current, it.replaced): it for it in self._old_facts}
        old_facts = [
            known.get((row, replaced)) or self._old_fact(row, replaced)
            for row in rows
            for replaced in self._passages[row].replaces
        ]
        if old_facts != self._old_facts:
            self._old_facts = old_facts
            self._known.clear()

    def overruling(self, row: int) -> tuple[Overruled, ...]:
        """What must be shown beside `row`. Mostly nothing."""
        if self._unread:
            self._read_changes()
        if (found := self._known.get(row)) is None:
            found = self._known[row] = self._by_facts(row) or self._by_wording(row)
        return found

    def mark(self, row: int) -> str:
        """What to write beside `row` if a fact that was read from it has been replaced."""
        return max((it.mark for it in self.overruling(row)), default="") if self._old_facts else ""

    def _old_fact(self, row: int, replaced: Replaced) -> _OldFact:
        keywords = keyword_ids(replaced.text)
        return _OldFact(row, replaced, keywords, keywords - self.keywords_of(row))

    def _read_changes(self) -> None:
        for row in self._unread:
            if change := changes_in(self._passages[row].text):
                self._changes[row] = keyword_ids(change)
                for keyword in self._changes[row]:
                    self._changes_with.setdefault(keyword, []).append(row)
                self._known.clear()
        self._unread.clear()

    def _by_facts(self, row: int) -> tuple[Overruled, ...]:
        passage, marks = self._passages[row], dict[int, str]()
        for current, replaced, keywords, old_keywords in self._old_facts:
            if passage.source_id == replaced.message_id and self._holds(row, replaced.quote):
                is_whole = 2 * len(replaced.quote) > len(passage.text)
                marks[current] = OUTDATED if is_whole else PARTLY_OUTDATED
            elif passage.kind != "fact" and passage.timestamp < self._passages[current].timestamp:
                shared = keywords & self.keywords_of(row)  # A reply or a summary may repeat it.
                if shared & old_keywords and len(shared) >= REPEATED_SHARE * len(keywords):
                    marks.setdefault(current, "")
        return tuple(map(Overruled, marks, marks.values(), strict=True))

    def _holds(self, row: int, quote: str) -> bool:
        """Whether this piece of the quoted message has the quote, or part of it."""
        passage, wanted = self._passages[row], keyword_ids(quote)
        is_whole = len(passage.text) == passage.source_length
        return is_whole or 3 * len(wanted & self.keywords_of(row)) >= len(wanted)

    def _by_wording(self, row: int) -> tuple[Overruled, ...]:
        passage = self._passages[row]
        if not self._changes or passage.role != "user":
            return ()
        keywords = self.keywords_of(row)
        weights: dict[int, float] = {}
        counts: Counter[int] = Counter()
        scale = math.log(len(self._changes) + 1)
        for keyword in keywords:
            changes = self._changes_with.get(keyword, ())
            if 0 < len(changes) <= MAX_CHANGES_PER_KEYWORD:
                weight = 1 - math.log(len(changes)) / scale
                counts.update(changes)
                for change in changes:
                    weights[change] = weights.get(change, 0) + weight
        best = 0.0, row
        for change, weight in weights.items():
            overlap = weight / math.sqrt(len(keywords) * len(self._changes[change]))
            is_close = overlap >= LEAST_OVERLAP * (1 if counts[change] > 1 else 2)
            if is_close and _follows(self._passages[change], passage):
                best = max(best, (overlap, change))
        return (Overruled(best[1]),) if best[0] else ()

    def keywords_of(self, row: int) -> frozenset[int]:
        """The keywords of a passage, which are worked out once."""
        if (keywords := self._keywords.get(row)) is None:
            keywords = self._keywords[row] = keyword_ids(self._passages[row].text)
        return keywords


def _follows(later: Passage, earlier: Passage) -> bool:
    if later.speaker != earlier.speaker or later.text == earlier.text:
        return False
    if later.session_id == earlier.session_id:
        return later.position > earlier.position
    return later.timestamp > earlier.timestamp
