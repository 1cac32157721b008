"""One session's messages. Appends and tail reads cost the same at any length."""

from collections.abc import Callable, Sequence
from itertools import groupby

from msgspec.structs import replace

from llamamem.errors import InputError
from llamamem.records.calls import StoredCall, unanswered_marked_calls
from llamamem.records.derived import Summary, recap_of
from llamamem.records.message import Message
from llamamem.records.session_extras import Approval
from llamamem.repository.core import THE_JOURNAL, Repository, Written
from llamamem.repository.fence import Fence, mark_now
from llamamem.repository.lists import (
    APPROVALS,
    FACTS,
    MESSAGES,
    SUMMARIES,
    Change,
    Span,
    Stored,
    shared_start,
)
from llamamem.repository.names import check_id
from llamamem.repository.outline import Outline
from llamamem.repository.retrying import until_committed
from llamamem.repository.survivors import Removal, derived_changes
from llamamem.repository.tail import Tail, first_needed, place, with_whole_turns
from llamamem.runtime.cache import Cache
from llamamem.stores.contract import Conflict

OVERTAKEN = "the user sent a new message instead of approving it."
FIRST_READ = 128
CACHED_TOKENS = 1_000_000
CACHED_POSITIONS = 200_000


class SessionLogs:
    """Opens session logs, and caches their tails and outlines. Every use checks the version."""

    def __init__(self, repository: Repository, tail_tokens: int = 0) -> None:
        self.repository, self.tail_tokens = repository, tail_tokens
        self.tails: Cache[tuple[str, str], Tail] = Cache(CACHED_TOKENS, _weight)
        self.outlines: Cache[tuple[str, str], Outline] = Cache(
            CACHED_POSITIONS, lambda outline: outline.version.length + 10
        )
        repository.watch(self._drop_removed)

    def log(self, owner: str, session_id: str) -> SessionLog:
        """One session's log. Opening it reads nothing."""
        check_id(session_id, "session_id")
        return SessionLog(self, owner, session_id)

    def _drop_removed(self, written: Written) -> None:
        """Let go of removed text at once. A read would notice the removal in any case."""
        if written.is_removal:
            for _, kind, session_id in written.lists:
                if kind is MESSAGES and session_id is not None:
                    self.tails.drop((written.owner, session_id))
                    self.outlines.drop((written.owner, session_id))


class SessionLog:
    """A handle on one session's list of messages."""

    def __init__(self, logs: SessionLogs, owner: str, session_id: str) -> None:
        self.logs, self.repository = logs, logs.repository
        self.owner, self.session_id = self.key = owner, session_id
        self._messages = MESSAGES.of(session_id)

    def read(self, start: int = 0, stop: int | None = None) -> Tail:
        """The stored messages [start:stop]. With a `stop`, the result's `start` means nothing."""
        return Tail(*self.repository.read(self.owner, self._messages, start, stop))

    def read_back(self, is_enough: Callable[[Sequence[Message]], bool]) -> Tail:
        """Ever longer tails, until one is enough or is the whole session."""
        count = FIRST_READ
        while (tail := self.read(-count)).start > 0 and not is_enough(tail.messages):
            count *= 4
        return tail

    def tail(self, tokens: int = 0) -> Tail:
        """The current tail: at least the last `tokens` tokens, and the two newest turns."""
        known = self.logs.tails.get(self.key)
        return self._caught_up(known, self.read(_unread(known)), tokens)

    def fenced_tail(self, tokens: int = 0) -> tuple[Tail, Fence]:
        """The tail, and a fence for work that starts from it."""

        def attempt() -> tuple[Tail, Fence]:
            known = self.logs.tails.get(self.key)
            spans = [Span(self._messages, _unread(known)), THE_JOURNAL.head()]
            new, journal = self.repository.read_many(self.owner, spans)
            mark = mark_now(self.repository, self.owner, journal.version.epoch)
            fence = Fence(self.repository, self.owner, [self.session_id], mark)
            return self._caught_up(known, Tail(*new), tokens), fence

        return until_committed(attempt)

    def page(self, limit: int | None = None, before: str | None = None) -> list[Message]:
        """The newest `limit` messages before the one with that id, each turn in one piece."""
        if before is not None:
            if (found := self._look_up(lambda it: it.before(before, limit))) is None:
                raise InputError(f"the session has no message with the id {before[:40]!r}")
            return found
        if limit is None:
            return list(self.read().history)

        def is_enough(messages: Sequence[Message]) -> bool:
            in_order = [index for index, it in enumerate(messages) if not it.in_place]
            if len(in_order) < limit:
                return False
            first = with_whole_turns(messages, in_order[-limit])
            return first is not None and any(it.role == "user" for it in messages[: first + 1])

        return list(self.read_back(is_enough).history[-limit:])

    def turn(self, question_id: str) -> list[Message]:
        """The stored messages of the turn that this question opened."""
        return self._look_up(lambda outline: outline.turn(question_id)) or []

    def turn_named(self, turn_id: str) -> list[Message]:
        """The stored messages of the turn that the caller gave this `turn_id`."""
        return self._look_up(lambda it: it.turn(it.questions.get(turn_id, ""))) or []

    def summaries(self, start: int = 0) -> list[Summary]:
        """The session's summary records from `start` on."""
        return self.repository.read(self.owner, SUMMARIES.of(self.session_id), start).records

    def shown_summaries(self) -> list[Summary]:
        """The summaries of the session's older parts, and last that of the whole, if it has one."""
        batches = self.repository.read(self.owner, FACTS.of(self.session_id)).records
        return [it for it in (*self.summaries(), recap_of(batches)) if it and it.text]

    def approvals(self) -> Stored[Approval]:
        """The decisions on the session's calls."""
        return self.repository.read(self.owner, APPROVALS.of(self.session_id))

    def waiting(self, tail: Tail) -> tuple[list[StoredCall], list[Change]]:
        """The calls that wait for a decision, and a guard for a commit that makes one."""
        if not (calls := unanswered_marked_calls(tail.messages)):
            return [], []
        version, approvals = self.approvals()
        decided = {approval.call for approval in approvals}
        guard = Change(APPROVALS.of(self.session_id), expect=version)
        return [call for call in calls if call.key not in decided], [guard]

    def refusals(self, tail: Tail, reason: str = OVERTAKEN) -> tuple[list[Message], list[Change]]:
        """Results that refuse every waiting call, and the guard to commit them with."""
        calls, guard = self.waiting(tail)
        return [call.refusal(reason, tail.messages) for call in calls], guard

    def append(self, messages: Sequence[Message], fence: Fence | None = None) -> None:
        """Add messages at the end, in one commit."""
        self.update(lambda tail: self.commit(tail, messages, fence=fence))

    def update(self, attempt: Callable[[Tail], object], seen_length: int = 0) -> None:
        """Call `attempt` until its commit holds. The first try trusts the cached tail.

        A slow thread may have cached a shorter tail than the `seen_length` that the caller knows.
        """
        tail = self.logs.tails.get(self.key)
        guesses = [tail] if tail and tail.version.length >= seen_length else []
        until_committed(lambda: attempt(guesses.pop() if guesses else self.tail()))

    def commit(
        self, tail: Tail, messages: Sequence[Message], *also: Change, fence: Fence | None = None
    ) -> Tail:
        """Append to the session as `tail` saw it, or raise `Conflict`. Returns the longer tail.

        A new user message refuses the calls that wait.
        """
        if any(message.role == "user" for message in messages):
            refusals, guard = self.refusals(tail)
            messages, also = [*refusals, *messages], (*also, *guard)
        placed = place(self.repository.redactor.records(messages), tail.end_offset)
        change = Change(self._messages, placed, expect=tail.version)
        version, *_ = self.repository.commit(self.owner, change, *also, fence=fence)
        longer = Tail(version, [*tail.messages, *placed])
        return self._remember(longer, first_needed(longer.messages, self.logs.tail_tokens))

    def set_history(
        self, old: Tail, history: Sequence[Message], fence: Fence | None = None
    ) -> None:
        """Make `history` the whole session, by appending if that is enough, or raise `Conflict`."""
        if shared_start(old.history, history) < len(old.messages):
            same = shared_start(old.messages, history)
            self.rewrite(old, [*history[:same], *map(without_turn, history[same:])], fence)
        elif new := history[len(old.messages) :]:
            self.commit(old, list(map(without_turn, new)), fence=fence)

    def rewrite(self, old: Tail, new: Sequence[Message], fence: Fence | None = None) -> None:
        """Put `new` in the place of `old.messages`, or raise `Conflict`.

        What was derived from the changed part goes with it, in the same commit.
        """
        changes = self.rewriting(old, new)
        self.repository.commit(self.owner, *changes, fence=fence, is_removal=True)
        if not old.start and not new:
            self.repository.tidy(self.owner)

    def rewriting(self, old: Tail, new: Sequence[Message]) -> list[Change]:
        """The changes that `rewrite` commits."""
        same = shared_start(old.messages, new)
        new = [*new[:same], *self.repository.redactor.records(new[same:])]
        offset = old.messages[same].offset if same < len(old.messages) else old.end_offset
        gone = {message.id for message in old.messages} - {message.id for message in new}
        staying = {message.id: message.remembered_text for message in new[same:]}
        others = [it for it in old.messages[same:] if it.id in staying]
        edited = {it.id for it in others if it.remembered_text != staying[it.id]}
        removal = Removal(old.start + same, gone, edited)
        return [
            Change(self._messages, place(new[same:], offset), removal.keep, old.version),
            *derived_changes(self.repository, self.owner, self.session_id, removal),
        ]

    def _caught_up(self, known: Tail | None, new: Tail, tokens: int) -> Tail:
        tokens = max(tokens, self.logs.tail_tokens)
        if known and new.version == known.version and tokens == self.logs.tail_tokens:
            return known
        if known is None or new.version.epoch == known.version.epoch:
            tail = Tail(new.version, [*known.messages, *new.messages]) if known else new
            first = first_needed(tail.messages, tokens)
            if first is not None or tail.start == 0:
                return self._remember(tail, first)
        tail = self.read_back(lambda messages: first_needed(messages, tokens) is not None)
        return self._remember(tail, first_needed(tail.messages, tokens))

    def _remember(self, tail: Tail, first: int | None) -> Tail:
        tail = Tail(tail.version, tail.messages[first:])
        if tail.messages and (first is not None or tail.start == 0):
            self.logs.tails.put(self.key, tail)
        else:
            self.logs.tails.drop(self.key)
        return tail

    def _look_up(self, find: Callable[[Outline], list[int] | None]) -> list[Message] | None:
        """The messages at the positions that `find` takes from the current outline."""
        outline = self.logs.outlines.get(self.key) or Outline()

        def attempt() -> list[Message] | None:
            with outline.lock:
                new = self.read(outline.version.length)
                if outline.version.length and new.version.epoch != outline.version.epoch:
                    outline.clear()
                    raise Conflict
                outline.extend(new.version, list(new.messages))
                positions = find(outline)
            self.logs.outlines.put(self.key, outline)
            if not positions:
                return None if positions is None else []
            runs = [list(run) for _, run in groupby(enumerate(positions), lambda it: it[1] - it[0])]
            spans = [Span(self._messages, run[0][1], run[-1][1] + 1) for run in runs]
            found = self.repository.read_many(self.owner, spans)
            if found[0].version.epoch != new.version.epoch:
                raise Conflict
            return [message for part in found for message in part.records]

        return until_committed(attempt)


def without_turn(message: Message) -> Message:
    """`message`, for a place right after the rest of its turn."""
    return replace(message, turn=None, in_place=False) if message.turn else message


def _unread(known: Tail | None) -> int:
    return known.version.length if known else -FIRST_READ


def _weight(tail: Tail) -> int:
    """In tokens. Each object around the text costs about as much memory as fifty of them."""
    return tail.end_offset - tail.messages[0].offset + 50 * (len(tail.messages) + 2)
