"""What summaries and facts share: take the batch at the cursor, ask, and commit exactly once."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from llamamem.distill.asking import Asker
from llamamem.models import Model
from llamamem.records.derived import Batch
from llamamem.records.message import Message
from llamamem.repository.lists import (
    MESSAGES,
    Change,
    ListKind,
    Span,
    Stored,
)
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog
from llamamem.runtime.loops import HOME
from llamamem.runtime.pools import QUICK
from llamamem.runtime.tracing import span
from llamamem.stores.contract import Version

log = logging.getLogger("llamamem")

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
        return self.previous.stop if self.previous else 0

    @property
    def behind(self) -> int:
        return self.messages.length - self.position

    def read(self, start: int, stop: int) -> Sequence[Message]:
        """Those messages, or none if the session has been rewritten since."""
        found = self.session.read(start, stop)
        return found.messages if found.version.epoch == self.messages.epoch else ()


# Makes the record to commit and the guards that it rests on. It is called anew after a conflict.
type Finish[B] = Callable[[], tuple[B, Sequence[Change]]]
type Wanted = Callable[[], Awaitable[bool]]


class Task[B: Batch](ABC):
    # The kind of list that it fills, and that list's records.
    kind: str
    lists: ListKind[B]

    def __init__(self, model: Model) -> None:
        self.asker = Asker(model)
        self.closed = False

    @abstractmethod
    def is_due(self, cursor: Cursor[B], finishing: bool) -> bool:
        """A cheap test. `finishing` means that no more messages are expected."""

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
        messages, results = session.repository.read_many(
            session.owner,
            [MESSAGES.of(session.session_id).head(), Span(self.lists.of(session.session_id), -1)],
        )
        previous = next(iter(results.records), None)
        return Cursor(session, messages.version, previous, results.version.length)

    def next_batch(self, cursor: Cursor[B], finishing: bool) -> Sequence[Message]:
        if cursor.behind <= 0 or not self.is_due(cursor, finishing):
            return ()
        page = cursor.read(cursor.position, cursor.position + PAGE)
        skipped = list(takewhile(lambda message: not message.distill, page))
        return skipped or page[: self.batch_length(page, finishing)]

    def is_pending(self, cursor: Cursor[B]) -> bool:
        """False where all that is left is to be skipped."""
        batch = self.next_batch(cursor, finishing=True)
        return 0 < len(batch) < cursor.behind or any(message.distill for message in batch)

    def batches(self, messages: Sequence[Message]) -> list[Sequence[Message]]:
        found, start = [], 0
        while start < len(messages) and (
            n := self.batch_length(messages[start : start + PAGE], True)
        ):
            found.append(messages[start : start + n])
            start += n
        return found

    def failed_batches(self, session: SessionLog) -> list[tuple[Cursor[B], B]]:
        """Each batch that was given up, with the cursor as it stood before it."""
        messages, results = session.repository.read_many(
            session.owner,
            [MESSAGES.of(session.session_id).head(), Span(self.lists.of(session.session_id))],
        )
        records = results.records
        return [
            (Cursor(session, messages.version, records[i - 1] if i else None, i), record)
            for i, record in enumerate(records)
            if record.failure
        ]

    def run(
        self, cursor: Cursor[B], batch: Sequence[Message], instead_of: B | None = None
    ) -> B | None:
        """Distill one batch. Returns its record, or None if the session has moved on without it."""
        session = cursor.session

        def place() -> Stored[B] | None:
            """The list from our record's place on, unless that place has gone or is taken."""
            if self.closed:
                return None
            messages, results = session.repository.read_many(
                session.owner,
                [
                    MESSAGES.of(session.session_id).head(),
                    Span(self.lists.of(session.session_id), cursor.index),
                ],
            )
            there = next(iter(results.records), None)
            is_free = messages.version.epoch == cursor.messages.epoch and there == instead_of
            return results if is_free else None

        def commit() -> B | None:
            if self.closed:
                return None
            record, guards = finish()
            if not (found := place()):
                return None
            items, keep = [record, *found.records[1:]], cursor.index if instead_of else None
            write = Change(self.lists.of(session.session_id), items, keep, found.version)
            # The epoch alone, or a session that is never quiet would never get its result.
            source = Change(MESSAGES.of(session.session_id), expect=cursor.messages.epoch)
            session.repository.commit(session.owner, write, source, *guards)
            return record

        with span(self.kind) as counts:
            finish = HOME.wait_for(
                self.distill(cursor, batch, lambda: QUICK.run(lambda: place() is not None))
            )
            record = until_committed(commit)
            counts["messages"] = len(batch)
            if record:
                counts["prompt_tokens"] = record.usage.prompt_tokens
                counts["completion_tokens"] = record.usage.completion_tokens
        if record and record.failure:
            log.warning("gave up on %s for %d messages: %s", self.kind, len(batch), record.failure)
        return record
