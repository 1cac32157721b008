"""Decides which known facts a new one replaces. The model judges; code picks and orders the pairs.

Facts that replace one another share a topic, and the one said last is current. So a verdict is
stored as the new fact's topic, and is undone when that fact goes.
"""

import re
from collections.abc import Callable, Sequence
from functools import partial
from heapq import nlargest

import msgspec
from msgspec.structs import replace

from llamamem.distill.asking import Asker, BackgroundPrompt, object_schema
from llamamem.distill.claims import ALLERGY
from llamamem.distill.factbook import FactLog, family_of, keywords_of, own_topic
from llamamem.distill.json_replies import BadReply, read_reply
from llamamem.distill.task import Wanted
from llamamem.distill.transcript import quoted
from llamamem.models import ModelReply
from llamamem.records.derived import Fact, Usage
from llamamem.runtime.pools import QUICK, SLOW

# Given a text and a limit: the ids of the facts that are closest in meaning, if recall can tell.
type Neighbours = Callable[[str, int], Sequence[str]]

# A small model needs the examples, and one pair at a time: its answers to a list are guesses.
_INSTRUCTIONS = """\
Does the new statement contradict or end the old one? Reply with JSON only: {"answer": "yes"} or \
{"answer": "no"}.
"I study law", then "I dropped out": yes
"I own gold", then "I own bonds": no
"I am in Oslo", then "I moved to Rome": yes
"I have asthma", then "I have gout": no"""
_SCHEMA = object_schema(answer={"type": "string", "enum": ["yes", "no"]})

# A new fact is held against the closest known ones, until this many of them are found to stand.
ENOUGH_STANDING = 2
MAX_RIVALS = 6


class _Verdict(msgspec.Struct, frozen=True):
    answer: str | bool | None = None
    facts: list[object] | None = None


class ChangeFinder:
    """Places one batch's facts among a user's known ones, in the order in which they were said."""

    def __init__(self, asker: Asker, log: FactLog, neighbours: Neighbours, wanted: Wanted) -> None:
        self._asker, self._log, self._neighbours, self._wanted = asker, log, neighbours, wanted
        self._current = {fact.topic: fact for fact in log.current}
        self._topics = {fact.topic for fact in log.resolved}
        self.usage = Usage()
        # Why a pair could not be judged. Both facts then stand, as do those after them.
        self.failure: str | None = None

    async def place(self, new: Fact, on_topic_only: bool = False) -> Fact:
        """`new`, under the topic of the fact that it repeats or replaces, or one of its own."""
        if repeated := next((it for it in self._current.values() if it.gist == new.gist), None):
            return replace(new, topic=repeated.topic)
        changed = await self._changed(new, await self._rivals(new, on_topic_only))
        # Sessions may be read in any order, so the correction may be the known fact.
        if later := next((old for old in changed if not _precedes(old, new)), None):
            return replace(new, topic=later.topic)
        is_free = new.topic and new.topic not in self._topics
        topic, *others = [old.topic for old in changed] or [
            new.topic if is_free else own_topic(new)
        ]
        for other in others:
            del self._current[other]
        self._topics.add(topic)
        self._current[topic] = replace(new, topic=topic, also_replaces=tuple(others))
        return self._current[topic]

    async def _rivals(self, new: Fact, on_topic_only: bool) -> list[Fact]:
        """The facts that `new` is likeliest to replace: by meaning, words and topic, then age."""
        known = list(self._current.values())
        similar: Sequence[str] = ()
        if on_topic_only:
            known = [old for old in known if family_of(old.topic) == new.topic]
        elif len(known) > ENOUGH_STANDING:
            similar = await SLOW.run(self._neighbours, new.statement, MAX_RIVALS)
        nearness = {fact_id: 1 / (2 + rank) for rank, fact_id in enumerate(similar)}
        words = self._log.keywords(new)

        def closeness(old: Fact) -> float:
            own = self._log.keywords(old)
            by_words = len(own & words) / (min(len(own), len(words)) + 1)
            return nearness.get(old.id, 0) + by_words + 0.25 * (family_of(old.topic) == new.topic)

        newest_first = (old for old in reversed(known) if _can_conflict(old, new))
        return await QUICK.run(lambda: nlargest(MAX_RIVALS, newest_first, key=closeness))

    async def _changed(self, new: Fact, rivals: Sequence[Fact]) -> list[Fact]:
        changed: list[Fact] = []
        for asked, old in enumerate(rivals):
            if self.failure or asked - len(changed) == ENOUGH_STANDING or not await self._wanted():
                break
            if await self._is_change(old, new):
                changed.append(old)
        return changed

    async def _is_change(self, old: Fact, new: Fact) -> bool:
        wordings = _wordings(old, new) if _precedes(old, new) else _wordings(new, old)
        # A "yes" for facts with no word or topic in common must hold in each wording.
        if family_of(old.topic) == new.topic or self._log.keywords(old) & self._log.keywords(new):
            wordings = wordings[:1]
        for earlier, later in wordings:
            question = BackgroundPrompt(
                _INSTRUCTIONS, f"{quoted(earlier)}, then {quoted(later)}:", _SCHEMA
            )
            answer = await self._asker.ask(question, partial(_read, old, new), self._wanted)
            self.usage, self.failure = self.usage + answer.usage, answer.failure
            if not answer.value:
                return False
        return True


def _wordings(earlier: Fact, later: Fact) -> list[tuple[str, str]]:
    """The pair in the user's own words, which a model judges best, then in the third person."""
    # Words such as "also" and "these days" are welcome in the later quote. The earlier fact may be
    # retired, so its quote must say no more than it does.
    can_quote = _quote_serves(earlier, spare_words=0) and _quote_serves(later, spare_words=4)
    quotes = (
        [(earlier.quote, later.quote)] if can_quote and earlier.speaker == later.speaker else []
    )
    return [*quotes, (earlier.statement, later.statement)]


def _quote_serves(fact: Fact, spare_words: int) -> bool:
    """Whether the quote has at least half of the fact's words, and is not much longer."""
    said, stated = (keywords_of(re.sub(r"\d+", " ", it)) for it in (fact.quote, fact.text))
    return 2 * len(said & stated) >= len(stated) and len(said) <= len(stated) + spare_words


def _read(old: Fact, new: Fact, reply: ModelReply) -> bool:
    verdict = read_reply(reply, _Verdict)
    if verdict.answer is None and verdict.facts is not None:
        # A scripted model gives every prompt its list of facts, so its topics are its verdict.
        is_same_matter = (family_of(old.topic), old.subject) == (new.topic, new.subject)
        return is_same_matter and not ALLERGY.search(old.text)
    if (answer := str(verdict.answer).casefold()) not in ("yes", "true", "no", "false"):
        raise BadReply("the model did not say whether a fact had changed")
    return answer in ("yes", "true")


def _can_conflict(old: Fact, new: Fact) -> bool:
    """Not the items of one list, nor what two people said of themselves."""
    if (old.message_id, old.quote) == (new.message_id, new.quote):
        return False
    if not (old.speaker and new.speaker) or old.speaker == new.speaker:
        return True
    return old.subject == new.subject or new.names(old.speaker) or old.names(new.speaker)


def _precedes(old: Fact, new: Fact) -> bool:
    if old.session_id == new.session_id:
        return (old.position or 0) <= (new.position or 0)
    return old.timestamp <= new.timestamp
