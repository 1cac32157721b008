"""One session's messages. Appends and tail reads cost the same at any length."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import islice
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from llamamem.records.codec import decode, encode
from llamamem.records.derived import FactBatch, Summary
from llamamem.records.message import Message
from llamamem.records.prompt import PromptRecord
from llamamem.runtime.cache import Cache
from llamamem.stores.contract import ABSENT, Read, Slice, Version, Write
from llamamem.stores.ledger import Ledger, until_committed
from llamamem.stores.names import FACTS, MESSAGES, PROMPTS, SUMMARIES, check_id, list_name

FIRST_READ = 128
# How far back to look for the questions that opened the newest turns.
MAX_TURN_MESSAGES = 2000
CACHED_TOKENS = 1_000_000


class Tail(NamedTuple):
    """The newest messages of a session at one version."""

    version: Version = ABSENT
    messages: Sequence[Message] = ()

    @property
    def start(self) -> int:
        """The position of `messages[0]` in the session."""
        return self.version.length - len(self.messages)

    @property
    def end_offset(self) -> int:
        return self.messages[-1].end_offset if self.messages else 0


class Sessions:
    """Opens session logs, and keeps their tails. A kept tail is checked on every read."""

    def __init__(self, ledger: Ledger, tail_tokens: int = 0) -> None:
        self.ledger, self.tail_tokens = ledger, tail_tokens
        self.tails: Cache[tuple[str, str], Tail] = Cache(CACHED_TOKENS, _weight)

    def forget(self, user_id: str) -> None:
        """Let go of a user's text. Reads would notice its removal in any case."""
        self.tails.drop_where(lambda key: key[0] == user_id)

    def log(self, user_id: str, session_id: str) -> SessionLog:
        check_id(user_id, "user_id")
        check_id(session_id, "session_id")
        return SessionLog(self, user_id, session_id)


class SessionLog:
    def __init__(self, sessions: Sessions, user_id: str, session_id: str) -> None:
        self.sessions, self.ledger = sessions, sessions.ledger
        self.user_id, self.session_id = self.key = user_id, session_id
        self._messages = self.name(MESSAGES)

    def name(self, kind: str) -> str:
        return list_name(kind, self.session_id)

    def read(self, start: int = 0, stop: int | None = None) -> Tail:
        """The messages [start:stop]. With a `stop`, the result's `start` means nothing."""
        (found,) = self.ledger.read(self.user_id, Read(self._messages, start, stop))
        return Tail(found.version, decode(found.items, Message))

    def read_back(self, is_enough: Callable[[Sequence[Message]], bool]) -> Tail:
        """Ever longer tails, until one is enough or is the whole session."""
        count = FIRST_READ
        while (tail := self.read(-count)).start > 0 and not is_enough(tail.messages):
            count *= 4
        return tail

    def tail(self, tokens: int = 0) -> Tail:
        """The current tail: at least the last `tokens` tokens, and the two newest turns."""
        tokens = max(tokens, self.sessions.tail_tokens)
        if known := self.sessions.tails.get(self.key):
            new = self.read(known.version.length)
            if new.version == known.version and tokens == self.sessions.tail_tokens:
                return known
            tail = Tail(new.version, [*known.messages, *new.messages])
            if new.version.epoch == known.version.epoch:
                first = _first_needed(tail.messages, tokens)
                if first is not None or tail.start == 0:
                    return self._remember(tail, first)
        tail = self.read_back(lambda messages: _first_needed(messages, tokens) is not None)
        return self._remember(tail, _first_needed(tail.messages, tokens))

    def summaries(self, start: int = 0) -> list[Summary]:
        (found,) = self.ledger.read(self.user_id, Read(self.name(SUMMARIES), start))
        return decode(found.items, Summary)

    def append(self, messages: Sequence[Message]) -> None:
        self.update(lambda tail: self.commit(tail, messages))

    def update(self, attempt: Callable[[Tail], object]) -> None:
        """Call `attempt` until its commit holds. The first try trusts the kept tail."""
        guesses = [tail] if (tail := self.sessions.tails.get(self.key)) else []
        until_committed(lambda: attempt(guesses.pop() if guesses else self.tail()))

    def commit(self, tail: Tail, messages: Sequence[Message], *also: Write) -> None:
        """Append to the session as `tail` saw it, or raise `Conflict`."""
        placed = place(messages, tail.end_offset)
        write = Write(self._messages, [encode(m) for m in placed], expect=tail.version)
        version, *_ = self.ledger.commit(self.user_id, write, *also)
        longer = Tail(version, [*tail.messages, *placed])
        self._remember(longer, _first_needed(longer.messages, self.sessions.tail_tokens))

    def rewrite(
        self, old: Tail, new: Sequence[Message], prompt: PromptRecord | None = None
    ) -> None:
        """Put `new` in the place of `old.messages`, or raise `Conflict`.

        What was derived from the changed part goes with it, in the same commit.
        """
        same = shared_start(old.messages, new)
        keep = old.start + same
        offset = old.messages[same].offset if same < len(old.messages) else old.end_offset
        items = [encode(message) for message in place(new[same:], offset)]
        gone = {message.id for message in old.messages} - {message.id for message in new}

        names = [self.name(kind) for kind in (SUMMARIES, FACTS, PROMPTS)]
        summaries, facts, prompts = self.ledger.read(self.user_id, *map(Read, names))
        records = decode(prompts.items, PromptRecord) + ([prompt] if prompt else [])
        kept: list[Sequence[object]] = [
            [summary for summary in decode(summaries.items, Summary) if summary.stop <= keep],
            [_clip(batch, keep) for batch in decode(facts.items, FactBatch) if batch.start < keep],
            [record for record in records if not {record.question_id, record.reply_id} & gone],
        ]
        derived = [
            replacement(name, found, list(map(encode, remaining)))
            for name, found, remaining in zip(names, (summaries, facts, prompts), kept, strict=True)
        ]
        self.ledger.commit(self.user_id, Write(self._messages, items, keep, old.version), *derived)
        self.sessions.tails.drop(self.key)
        if not keep and not items:
            self.ledger.tidy(self.user_id)
        if gone:
            self.ledger.on_removal(self.user_id)

    def _remember(self, tail: Tail, first_needed: int | None) -> Tail:
        tail = tail._replace(messages=tail.messages[first_needed:])
        if tail.messages and (first_needed is not None or tail.start == 0):
            self.sessions.tails.put(self.key, tail)
        else:
            self.sessions.tails.drop(self.key)
        return tail


def place(messages: Sequence[Message], offset: int) -> list[Message]:
    """`messages` with their offsets set, for a session that has `offset` tokens before them."""
    placed = []
    for message in messages:
        placed.append(replace(message, offset=offset))
        offset += message.tokens
    return placed


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items the two have in common, counting from the start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def replacement(name: str, old: Slice, new: list[bytes]) -> Write:
    """The smallest write that turns `old` into `new`."""
    same = shared_start(old.items, new)
    return Write(name, new[same:], same if same < len(old.items) else None, old.version)


def _first_needed(messages: Sequence[Message], tokens: int) -> int | None:
    """Where a tail of `tokens` tokens starts in `messages`, or None if they are too few."""
    if not messages:
        return None
    first = bisect_left(messages, messages[-1].end_offset - tokens, key=attrgetter("offset")) - 1
    newest_first = range(len(messages) - 1, -1, -1)[:MAX_TURN_MESSAGES]
    questions = (i for i in newest_first if messages[i].role == "user")
    question = next(islice(questions, 1, None), None)
    if first < 0 or (question is None and len(messages) < MAX_TURN_MESSAGES):
        return None
    return min(first, newest_first[-1] if question is None else question)


def _weight(tail: Tail) -> int:
    """In tokens. Each object around the text costs about as much memory as fifty of them."""
    return tail.end_offset - tail.messages[0].offset + 50 * (len(tail.messages) + 2)


def _clip(batch: FactBatch, keep: int) -> FactBatch:
    facts = tuple(fact for fact in batch.facts if (fact.position or 0) < keep)
    return replace(batch, stop=min(batch.stop, keep), facts=facts)
