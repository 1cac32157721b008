"""Fills a token budget with passages, paying for every label and date."""

from collections.abc import Collection, Iterable, Sequence
from datetime import date, datetime
from itertools import islice
from typing import NamedTuple

import msgspec

from llamamem.recall.dates import local_date, relative_dates
from llamamem.recall.passages import PASSAGE_TOKENS, narrowed
from llamamem.recall.ranking.rendering import GOES_ON, ShownPassage, is_run, label, render, written
from llamamem.recall.ranking.source import Source
from llamamem.recall.table import KINDS, PassageTable
from llamamem.records.prompt_record import Hit, Recalled
from llamamem.records.tokens import count_tokens

DAY_LINE_TOKENS = 8
# About what a line costs besides its text.
LABEL_TOKENS = 6
# After the first of its kind, these may take only so much of the budget.
SHARES = {"tool": 0.4, "summary": 0.2}
MISSED = 5
# A passage is counted only if its estimate is at most this many times the room that is left.
MAY_FIT = 1.2
# So many passages that do not fit mean that the budget is spent.
MAX_MISFITS = 20
# The most passages that one passage brings with it, itself included.
MAX_GROUP = 6
# The most dates that one label works out.
MAX_PINS = 2
# Longer text is counted in pieces by count_tokens, whose figure is the one that binds.
_COUNTED_BY_LINE = 10_000


class Choice(NamedTuple):
    """A row that ranking wants in the prompt."""

    # The index of its source.
    source: int
    row: int
    score: float = 0.0
    relevance: float = 0.0


class _Item(msgspec.Struct, frozen=True, gc=False):
    choice: Choice
    entry: ShownPassage
    is_outdated: bool
    tokens: int


def pack(
    sources: Sequence[Source],
    choices: Iterable[Choice],
    token_limit: int,
    now: datetime,
    *,
    words: Collection[str] = (),
    shown: Collection[int] = (),
    shares: dict[str, float] = SHARES,
    alone: bool = False,
    pinned: int = 0,
) -> Recalled:
    """Take `choices` in order, each if it fits together with what it must not be shown without.

    `words` are the question's, and `shown` are the first source's rows that the prompt has already.
    With `alone`, a passage brings nothing with it. In the labels of the first `pinned` messages,
    words such as "yesterday" are worked out as dates.
    """
    packer = _Packer(sources, token_limit, now, words, shares, pinned)
    for choice in choices:
        source, row, _, _ = choice
        if (source, row) not in packer.chosen:
            others = (
                [] if alone else _companions(sources[source].table, row, () if source else shown)
            )
            packer.offer(choice, others)
            if packer.misfits >= MAX_MISFITS:
                break
    return packer.finish()


def _companions(table: PassageTable, row: int, shown: Collection[int]) -> list[int]:
    """The rows without which `row` would mislead.

    Beside another question, a lone "Yes" would say what nobody said. A statement without the one
    that overruled it would pass for true.
    """
    if not (row in table.partners or table.revisions.overruling(row)):
        return []
    rows = [row]
    for member in rows:
        others = [it.by for it in table.revisions.overruling(member)]
        if member in table.partners:
            others.insert(0, table.partners[member])
        if others and len(rows) < MAX_GROUP:
            rows += [other for other in others if other not in rows and other not in shown]
    return rows[1:]


class _Packer:
    def __init__(
        self,
        sources: Sequence[Source],
        token_limit: int,
        now: datetime,
        words: Collection[str],
        shares: dict[str, float],
        pinned: int,
    ) -> None:
        self._pinned = pinned
        self._sources, self._now, self._words = sources, now, words
        self._limit, self._shares = token_limit, shares
        self._room = token_limit - _count(sources[0].table, render([], now))
        self.chosen: dict[tuple[int, int], _Item] = {}
        self.missed: list[_Item] = []
        self.misfits = 0
        self._groups: list[list[_Item]] = []
        self._seen: set[tuple[int, str, str, str]] = set()
        self._days: set[date] = set()
        self._spent = dict.fromkeys(KINDS, 0)

    def offer(self, choice: Choice, companions: list[int]) -> None:
        """Take `choice` together with its companions, or none of them."""
        source, row, _, _ = choice
        table = self._sources[source].table
        passage, partner = table.passages[row], table.partners.get(row)
        beside = "" if partner is None else table.passages[partner].text
        if (line := (source, passage.speaker, passage.text, beside)) in self._seen:
            return
        self._seen.add(line)
        kind, room = passage.kind, self._room
        if kind in self._shares and (spent := self._spent[kind]):
            room = min(room, int(self._shares[kind] * self._limit) - spent)
        if self.misfits >= MISSED and min(passage.tokens, PASSAGE_TOKENS) > MAY_FIT * room:
            self.misfits += 1
            return
        items = [self._item(choice, room)]
        total = items[0].tokens
        for other in companions:
            if (source, other) not in self.chosen:
                companion = choice._replace(row=other)
                items.append(self._item(companion, room, items[0].entry.day))
                total += items[-1].tokens
        if total > room:
            self.missed.append(items[0])
            self.misfits += 1
            return
        self._groups.append(items)
        self._room -= total
        self._spent[kind] += total
        for item in items:
            self.chosen[source, item.choice.row] = item
            self._days.add(item.entry.day)

    def finish(self) -> Recalled:
        """Joined text can count a little more than its parts, so the whole has the last word."""
        groups = self._groups
        while groups:
            items = sorted([item for group in groups for item in group], key=_when_said)
            text = render([item.entry for item in items], self._now)
            if (tokens := self._count_block(text)) <= self._limit:
                return Recalled(text, tokens, self._hits(items), self._hits(self.missed[:MISSED]))
            excess = tokens - self._limit
            while groups and excess > 0:
                self.missed.append(groups[-1][0])
                excess -= sum([item.tokens for item in groups.pop()])
        return Recalled(missed=self._hits(self.missed[:MISSED]))

    def _item(self, choice: Choice, room: int, paid_day: date | None = None) -> _Item:
        source, row, _, _ = choice
        table, _, _, owner = self._sources[source]
        passage, mark = narrowed(table.passages[row], self._words), table.revisions.mark(row)
        day = local_date(passage.timestamp, self._now.tzinfo)
        notes = [mark] if mark else []
        if self._pinned and passage.kind == "message":
            self._pinned -= 1
            dates = islice(relative_dates(passage.text, day).items(), MAX_PINS)
            notes += [f"{phrase} = {meant}" for phrase, meant in dates]
        entry, tokens = ShownPassage(passage, day, label(passage, owner, notes)), passage.tokens
        if tokens <= MAY_FIT * room:
            before, after = self.chosen.get((source, row - 1)), self.chosen.get((source, row + 1))
            joins = (before and is_run(before.entry, entry)) or (
                after and is_run(entry, after.entry)
            )
            tokens = _count(table, written(GOES_ON if joins else entry.label, passage.text))
            tokens += DAY_LINE_TOKENS * (day not in self._days and day != paid_day)
        return _Item(choice, entry, bool(mark), tokens)

    def _count_block(self, text: str) -> int:
        # One owner's lines must not stay in another's cache, where erasure would miss them.
        return (
            _count(self._sources[0].table, text) if len(self._sources) == 1 else count_tokens(text)
        )

    def _hits(self, items: list[_Item]) -> tuple[Hit, ...]:
        hits = []
        for item in items:
            source, _, score, relevance = item.choice
            owner = self._sources[source].owner
            hits.append(
                item.entry.passage.hit(score, item.tokens, relevance, owner, item.is_outdated)
            )
        return tuple(hits)


def _count(table: PassageTable, text: str) -> int:
    """No token runs from a line into the next one here, as no line is blank."""
    if tokens := table.counted.get(text):
        return tokens
    if len(text) > _COUNTED_BY_LINE:
        return count_tokens(text)
    counted, tokens = table.counted, 0
    for line in text.splitlines(keepends=True):
        tokens += counted.get(line) or counted.setdefault(line, count_tokens(line))
    return tokens


def _when_said(item: _Item) -> tuple[datetime, int, str, int, bool, int]:
    it = item.entry.passage
    return it.timestamp, item.choice.source, it.session_id or "", it.position, not it.role, it.start
