"""Which of a session's turns are sent. Pure functions of the messages' token offsets."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from llamamem.records.message import Message

# The window's start moves in steps of this share, not on every turn, so that the prompt's
# prefix stays the same and providers' caches keep hitting.
STEP_SHARE = 0.45


@dataclass(frozen=True)
class Window:
    """The limits on how much of a session is sent as it was said."""

    token_limit: int
    max_turns: int | None = None
    # The part of `token_limit` that is kept for the summary, once turns have left.
    summary_tokens: int = 0

    @property
    def step(self) -> int:
        """The window starts on the first turn at or past a multiple of this token offset.

        Summaries are batched on the same marks, so each one ends where a window will start.
        """
        return max(1, int((self.token_limit - self.summary_tokens) * STEP_SHARE))

    def first_kept(self, messages: Sequence[Message], other_tokens: int = 0) -> int:
        """The index in `messages`, a session's tail, at which the window starts.

        The newest turn is always kept, even if it alone is over the limit.
        """
        if not messages:
            return 0
        excess = messages[-1].end_offset + other_tokens - self.token_limit
        first = 0
        if excess > 0 or self.max_turns:
            first = self._turn_from(messages, excess + self.summary_tokens)
        if excess > 0:
            mark = -(-(excess + self.summary_tokens) // self.step) * self.step
            stepped = self._turn_from(messages, mark)
            # With turns as long as a step, stepping could drop the one before the question.
            if any(message.role == "user" for message in messages[stepped + 1 :]):
                first = stepped
            else:
                first = max(first, last_turns(messages, 2))
        return max(first, last_turns(messages, self.max_turns)) if self.max_turns else first

    @staticmethod
    def _turn_from(messages: Sequence[Message], offset: int) -> int:
        """The first turn that starts at or past `offset`, or else the newest."""
        first = bisect_left(messages, offset, key=attrgetter("offset"))
        if offset <= 0:
            return first
        starts = (i for i in range(first, len(messages)) if messages[i].role == "user")
        return next(starts, last_turns(messages, 1))


def last_turns(messages: Sequence[Message], count: int) -> int:
    """Where the last `count` turns start."""
    for index in range(len(messages) - 1, -1, -1):
        count -= messages[index].role == "user"
        if count == 0:
            return index
    return 0
