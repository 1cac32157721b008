"""Runs one task's batches: claims each, asks the model, and commits the result exactly once."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

from llamamem.distill.spending import Spending
from llamamem.distill.store_calls import StoreCalls
from llamamem.distill.task import Cursor, Finish, Task
from llamamem.distill.throttle import Throttle
from llamamem.errors import ErasedError, ModelError
from llamamem.records.derived import Batch
from llamamem.records.message import Message
from llamamem.repository.fence import Fence
from llamamem.repository.leases import LeaseKey, Leases
from llamamem.repository.lists import MESSAGES, Change, Span, Stored
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.loops import HOME
from llamamem.runtime.pools import QUICK
from llamamem.runtime.tracing import span
from llamamem.runtime.worker import describe

log = logging.getLogger("llamamem")

BACKLOG_CHECKS_AT_ONCE = 8
FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.02, 1.0
# Too many requests, unavailable, and Anthropic's "overloaded".
OVERLOADED = (429, 503, 529)
# An overload is waited out, until this many pauses in a row have brought no success.
MAX_PAUSES = 3


@dataclass(frozen=True)
class _Job[B: Batch]:
    cursor: Cursor[B]
    batch: Sequence[Message]
    # The record of a batch that was given up, which this one replaces.
    instead_of: B | None = None


# Reads the store, and returns the batch to do, if there still is one.
type _Choose[B: Batch] = Callable[[], _Job[B] | None]


class TaskRunner[B: Batch]:
    """Its coroutines run on the `HOME` loop, and its store calls on the `QUICK` pool."""

    def __init__(self, task: Task[B], concurrency: int, leases: Leases, spending: Spending) -> None:
        self.task, self.concurrency = task, concurrency
        self._leases, self._spending = leases, spending
        self._backlog_checks = StoreCalls(BACKLOG_CHECKS_AT_ONCE)
        self._is_closed = False
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Forget what belongs to the parent's event loop."""
        self.throttle = Throttle(self.concurrency)
        self._queues: WeakValueDictionary[LeaseKey, asyncio.Lock] = WeakValueDictionary()
        self._calls: set[asyncio.Task[bool]] = set()
        # What is holding the work up, until a batch next succeeds.
        self.delayed_by: str | None = None

    async def catch_up(self, session: SessionLog, finishing: bool) -> None:
        """Do the batches that are due. If another process has claimed one, wait for its result."""
        stop = None

        def choose() -> _Job[B] | None:
            nonlocal stop
            cursor = self.task.cursor(session)
            # No further than the first look, or a busy session would keep a flush going for ever.
            stop = cursor.messages.length if stop is None else stop
            batch = self.task.next_batch(cursor, finishing) if cursor.position < stop else ()
            return _Job(cursor, batch) if batch else None

        async with self._queue(session):
            while await self._do(session, choose, is_urgent=not finishing):
                pass

    async def retry_failed(self, session: SessionLog) -> None:
        """Try each batch that was given up once more."""

        def choose(batch_id: str) -> _Job[B] | None:
            for cursor, failed in self.task.failed_batches(session):
                if failed.id == batch_id and (batch := cursor.read(failed.start, failed.stop)):
                    return _Job(cursor, batch, failed)
            return None

        async with self._queue(session):
            failures = await self._backlog_checks.run(self.task.failed_batches, session)
            for _, failed in failures:
                await self._do(session, partial(choose, failed.id), is_urgent=False)

    def close(self) -> None:
        """Cancel the calls in flight. The next start makes them again."""

        def cancel() -> None:
            self.throttle.open()
            for call in self._calls:
                call.cancel()

        self._is_closed = True
        HOME.loop.call_soon_threadsafe(cancel)

    def _key(self, session: SessionLog) -> LeaseKey:
        key = (self.task.kind.name, session.owner)
        return key if self.task.one_per_user else (*key, session.session_id)

    def _queue(self, session: SessionLog) -> asyncio.Lock:
        """Keeps this process's callers in order, so that only one of them polls for the lease."""
        return self._queues.setdefault(self._key(session), asyncio.Lock())

    async def _do(self, session: SessionLog, choose: _Choose[B], is_urgent: bool) -> bool:
        """Do the chosen batch, or return False if there is none."""
        # A busy session queues on equal terms with replies, or under load it would fall behind.
        checks = QUICK if is_urgent else self._backlog_checks
        poll = FIRST_POLL_SECONDS
        while not self._is_closed:
            if await checks.run(choose) is None:
                return False
            await self.throttle.enter()
            # In a task of its own, so that a call that is paid for outlives a flush that fails.
            call = asyncio.create_task(self._claim_and_do(session, choose))
            self._calls.add(call)
            call.add_done_callback(self._end_call)
            await asyncio.wait([call])
            if call.cancelled():
                break
            try:
                if call.result():
                    return True
            except ModelError as error:
                if error.status not in OVERLOADED or self.throttle.pauses >= MAX_PAUSES:
                    raise
            await asyncio.sleep(poll)
            poll = min(poll * 2, LAST_POLL_SECONDS)
        return False

    def _end_call(self, call: asyncio.Task[bool]) -> None:
        self._calls.remove(call)
        self.throttle.leave()
        if not call.cancelled() and (error := call.exception()):
            self.delayed_by = describe(error)

    async def _claim_and_do(self, session: SessionLog, choose: _Choose[B]) -> bool:
        """False if the lease is taken."""
        key, started = self._key(session), time.monotonic()
        if self._is_closed or not await QUICK.run(self._leases.try_acquire, key):
            return False
        try:
            with suppress(ErasedError):
                await self._distill(session, choose)
        except ModelError as error:
            self.throttle.failed(started, error.retry_after)
            raise
        finally:
            await QUICK.run(self._leases.release, key)
        self.delayed_by = None
        return True

    async def _distill(self, session: SessionLog, choose: _Choose[B]) -> None:
        sessions_read = None if self.task.one_per_user else [session.session_id]
        # Chosen again, since the lease's last holder may have done it.
        fence, job = await QUICK.run(
            lambda: (Fence(session.repository, session.owner, sessions_read), choose())
        )
        if job is None:
            return

        def is_wanted() -> bool:
            fence.check()
            return self._place_for(job) is not None

        with span(self.task.kind.name) as counts:
            finish = await self.task.distill(job.cursor, job.batch, partial(QUICK.run, is_wanted))
            record = await QUICK.run(until_committed, partial(self._commit, job, finish, fence))
            counts["messages"] = len(job.batch)
            if record:
                counts["prompt_tokens"] = record.usage.prompt_tokens
                counts["completion_tokens"] = record.usage.completion_tokens
        if record and record.usage.calls:
            self.throttle.succeeded()
        if record and record.failure:
            kind, length = self.task.kind.name, len(job.batch)
            log.warning("gave up on %s for %d messages: %s", kind, length, record.failure)

    def _place_for(self, job: _Job[B]) -> Stored[B] | None:
        """The list from our record's place on, unless that place has gone or is taken."""
        cursor, session = job.cursor, job.cursor.session
        name = session.session_id
        spans = [MESSAGES.of(name).head(), Span(self.task.kind.of(name), cursor.index)]
        messages, results = session.repository.read_many(session.owner, spans)
        is_unchanged = messages.version.epoch == cursor.messages.epoch
        is_free = next(iter(results.records), None) == job.instead_of
        return results if is_unchanged and is_free else None

    def _commit(self, job: _Job[B], finish: Finish[B], fence: Fence) -> B | None:
        """Returns the record, or None if the session has moved on without it."""
        if self._is_closed or (place := self._place_for(job)) is None:
            return None
        cursor, session, kind = job.cursor, job.cursor.session, self.task.kind
        record, also = finish()
        records, keep = [record, *place.records[1:]], cursor.index if job.instead_of else None
        result = Change(kind.of(session.session_id), records, keep, place.version)
        # The epoch alone, or a session that is never quiet would never get its result.
        source = Change(MESSAGES.of(session.session_id), expect=cursor.messages.epoch)
        session.repository.commit(session.owner, result, source, *also, fence=fence)
        self._spending.add(session.owner, kind.name, record)
        return record
