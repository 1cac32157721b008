"""What summaries and facts share: each works through a session in batches, from a cursor."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from llamamem.distill.asking import Asker
from llamamem.models import Model
from llamamem.records.derived import Batch
from llamamem.records.message import Message
from llamamem.repository.lists import MESSAGES, Change, ListKind, Span
from llamamem.repository.session_log import SessionLog
from llamamem.stores.contract import Version

# The most messages that are read at once, and so the most in a batch.
PAGE = 400


@dataclass(frozen=True)
class Cursor[B: Batch]:
    """How far one task has come in one session."""

    session: SessionLog
    messages: Version
    # The record that the next one follows, and the next one's index in its list.
    previous: B | None
    index: int

    @property
    def position(self) -> int:
        """The first message that no batch covers yet."""
        return self.previous.stop if self.previous else 0

    @property
    def behind(self) -> int:
        """How many messages lie past the cursor."""
        return self.messages.length - self.position

    def read(self, start: int, stop: int) -> Sequence[Message]:
        """Those messages, or none if the session has been rewritten since."""
        found = self.session.read(start, stop)
        return found.messages if found.version.epoch == self.messages.epoch else ()


# Makes the record, and any other changes for its commit. It is called anew after a conflict.
type Finish[B] = Callable[[], tuple[B, Sequence[Change]]]
# Whether the result could still be stored. If not, the text must not be sent again.
type Wanted = Callable[[], Awaitable[bool]]


class Task[B: Batch](ABC):
    """One kind of background work. `distill` runs on an event loop, and the rest on threads.

    `finishing` means that no more messages are expected: the session is idle, or being flushed.
    """

    # The kind of list that it fills.
    kind: ListKind[B]
    # Whether it reads the user's other sessions. If so, a user's batches run one at a time.
    one_per_user = False

    def __init__(self, model: Model) -> None:
        self.asker = Asker(model)

    @abstractmethod
    def is_due(self, cursor: Cursor[B], finishing: bool) -> bool:
        """A cheap test of whether there may be a batch."""

    @abstractmethod
    def batch_length(self, messages: Sequence[Message], finishing: bool) -> int:
        """How many of these make the next batch. 0 if it is not complete yet."""

    @abstractmethod
    async def distill(
        self, cursor: Cursor[B], batch: Sequence[Message], wanted: Wanted
    ) -> Finish[B]:
        """Call the model, unless the batch holds nothing for it."""

    @abstractmethod
    def estimate(self, messages: Sequence[Message]) -> int:
        """The prompt tokens that a session of these messages would cost."""

    def cursor(self, session: SessionLog) -> Cursor[B]:
        """Where the task stands in the session now."""
        name = session.session_id
        spans = [MESSAGES.of(name).head(), Span(self.kind.of(name), -1)]
        messages, results = session.repository.read_many(session.owner, spans)
        previous = next(iter(results.records), None)
        return Cursor(session, messages.version, previous, results.version.length)

    def next_batch(self, cursor: Cursor[B], finishing: bool) -> Sequence[Message]:
        """The messages of the batch at the cursor, or none if it is not due."""
        if cursor.behind <= 0 or not self.is_due(cursor, finishing):
            return ()
        page = cursor.read(cursor.position, cursor.position + PAGE)
        skipped = list(takewhile(lambda message: not message.distill, page))
        if skipped or not page:
            return skipped
        return page[: self.batch_length(page, finishing and len(page) >= cursor.behind)]

    def is_pending(self, cursor: Cursor[B]) -> bool:
        """Whether a flush has work here. False where all that is left is to be skipped."""
        batch = self.next_batch(cursor, finishing=True)
        return 0 < len(batch) < cursor.behind or any(message.distill for message in batch)

    def batches(self, messages: Sequence[Message]) -> list[Sequence[Message]]:
        """The batches that a finished session of these messages falls into."""
        found, start = [], 0
        while page := messages[start : start + PAGE]:
            if not (length := self.batch_length(page, start + PAGE >= len(messages))):
                break
            found.append(page[:length])
            start += length
        return found

    def failed_batches(self, session: SessionLog) -> list[tuple[Cursor[B], B]]:
        """Each batch that was given up, with the cursor as it stood before it."""
        name = session.session_id
        spans = [MESSAGES.of(name).head(), Span(self.kind.of(name))]
        messages, (_, records) = session.repository.read_many(session.owner, spans)
        return [
            (Cursor(session, messages.version, records[i - 1] if i else None, i), record)
            for i, record in enumerate(records)
            if record.failure
        ]
