"""Decides when summaries and facts are made. What is pending is always read from the store."""

import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import tzinfo
from typing import Any
from weakref import WeakValueDictionary

from msgspec.structs import replace

from llamamem.config.schema import FactsConfig, SummariesConfig
from llamamem.distill.factbook import FactBook
from llamamem.distill.facts import Facts, Similar
from llamamem.distill.status import Status, TaskStatus
from llamamem.distill.summaries import Summaries
from llamamem.distill.task import Cursor, Task
from llamamem.errors import StoreError
from llamamem.memory.window import Window
from llamamem.models import Model
from llamamem.records.derived import Batch
from llamamem.records.message import Message
from llamamem.repository.core import Written
from llamamem.repository.lists import (
    FACTS,
    MESSAGES,
)
from llamamem.repository.names import user_id_of
from llamamem.repository.session_log import SessionLog, SessionLogs
from llamamem.repository.tail import place
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.worker import Worker, describe
from llamamem.stores.contract import Head

__all__ = ["Distiller", "Status"]

THREADS = 3
# A burst of turns is looked at once, after this long.
NOTICE_SECONDS = 0.5
FIRST_SWEEP_SECONDS = 3.0
SWEEP_SECONDS = 600.0
# A sweep rests this many times as long as it works.
SWEEP_REST = 4


class Distiller:
    def __init__(
        self,
        logs: SessionLogs,
        window: Window,
        summaries: SummariesConfig,
        facts: FactsConfig,
        *,
        summary_model: Model,
        fact_model: Model,
        zone: tzinfo,
        book: FactBook,
        similar: Similar,
    ) -> None:
        self._logs, self._repository = logs, logs.repository
        logs.repository.watch(self._on_written)
        self._idle_seconds = facts.idle
        self._enabled: list[Task[Any]] = []
        if summaries.enabled:
            self._enabled.append(
                Summaries(
                    summary_model, summaries, window, zone=zone, closes_sessions=not facts.enabled
                )
            )
        if facts.enabled:
            self._enabled.append(
                Facts(
                    fact_model,
                    facts,
                    zone=zone,
                    book=book,
                    similar=similar,
                    writes_recaps=summaries.enabled,
                )
            )
        self._tasks = {task.kind: task for task in self._enabled if task.asker.model.is_set}
        self._worker: Worker[tuple[str, str, str]] = Worker("distilling", self._work, THREADS)
        self._sweeper: Worker[None] = Worker("looking for pending work", self._sweep)
        self._swept_until = 0.0
        # For each session that waits to go idle: its version, and when that was written.
        self._waiting: dict[tuple[str, str], Head] = {}
        self._delayed_by: dict[str, str] = {}
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        self._guard = threading.Lock()
        self._locks: WeakValueDictionary[tuple[str, str], threading.Lock] = WeakValueDictionary()

    def notice(self, user_id: str, session_id: str) -> None:
        """The session has new messages. This is on the reply path, so it does no I/O."""
        for kind in self._tasks:
            self._worker.schedule((kind, user_id, session_id), NOTICE_SECONDS)

    def _on_written(self, written: Written) -> None:
        for _, kind, session_id in written.lists:
            if kind is MESSAGES and session_id is not None:
                self.notice(written.owner, session_id)

    def start(self) -> None:
        """Carry on, in the background, with what earlier runs and other processes left."""
        if self._tasks:
            self._sweeper.schedule(None, FIRST_SWEEP_SECONDS)

    def flush(self, retry_failed: bool = False, *, user_id: str | None = None) -> None:
        """Finish all pending work. An outage raises; a bad batch is logged and is in `status`."""
        for user in self._users(user_id):
            for session, head in self._sessions(user):
                for task in self._tasks.values():
                    with self._lock(task, user):
                        if retry_failed:
                            self._retry(task, session)
                        self._catch_up(task, session, head.version.length)

    def status(self, user_id: str | None = None) -> Status:
        """For one user or for all. Usage is that of the batches in the store."""
        found = {kind: TaskStatus(delayed_by=self._delayed_by.get(kind)) for kind in self._tasks}
        seen: set[tuple[str, str]] = set()  # Forks hold copies of batches.
        for user in self._users(user_id):
            for session, _ in self._sessions(user):
                for kind, task in self._tasks.items():
                    found[kind].pending += task.is_pending(task.cursor(session))
                    for batch in self._repository.read(
                        user, task.lists.of(session.session_id)
                    ).records:
                        if (user, batch.id) not in seen:
                            seen.add((user, batch.id))
                            found[kind].count(user_id_of(user), session.session_id, batch)
        return Status(**found)

    def estimate(self, messages: Sequence[Message]) -> int:
        """About how many prompt tokens it would cost to distill these, with any model."""
        placed = place([replace(message, distill=True) for message in messages], 0)
        return sum(task.estimate(placed) for task in self._enabled)

    def close(self) -> None:
        """Returns at once. The result of a call in flight is dropped, and made again next time."""
        for task in self._tasks.values():
            task.closed = True
        self._sweeper.close()
        self._worker.close()

    def _work(self, key: tuple[str, str, str]) -> float | None:
        """One batch at most, so that a long import does not hold other sessions up."""
        kind, user_id, session_id = key
        task, session = self._tasks[kind], self._logs.log(user_id, session_id)
        lock = self._lock(task, user_id)
        if not lock.acquire(blocking=False):
            return NOTICE_SECONDS
        try:
            cursor = task.cursor(session)
            wait = self._until_idle(cursor) if kind == FACTS.name else None
            return 0 if self._advance(task, cursor, finishing=wait == 0) else wait
        finally:
            lock.release()

    def _catch_up(self, task: Task[Any], session: SessionLog, length: int) -> None:
        """No further than `length`, or a busy session would keep a flush going for ever."""
        cursor = task.cursor(session)
        while cursor.position < length and self._advance(task, cursor, finishing=True):
            cursor = task.cursor(session)

    def _retry(self, task: Task[Any], session: SessionLog) -> None:
        for cursor, failed in task.failed_batches(session):
            if batch := cursor.read(failed.start, failed.stop):
                self._run(task, cursor, batch, failed)

    def _advance(self, task: Task[Any], cursor: Cursor[Any], finishing: bool) -> bool:
        """Do the next batch, if one is due. The worker and `flush()` both come through here."""
        if task.closed or not (batch := task.next_batch(cursor, finishing)):
            return False
        self._run(task, cursor, batch)
        return not task.closed

    def _run(
        self,
        task: Task[Any],
        cursor: Cursor[Any],
        batch: Sequence[Message],
        instead_of: Batch | None = None,
    ) -> None:
        try:
            task.run(cursor, batch, instead_of)
        except Exception as error:
            self._delayed_by[task.kind] = describe(error)
            raise
        self._delayed_by.pop(task.kind, None)

    def _until_idle(self, cursor: Cursor[Any]) -> float | None:
        """None if nothing waits. A version that is new to us was written just now."""
        head = self._waiting.pop(cursor.session.key, None)
        if cursor.behind <= 0:
            return None
        if head is None or head.version != cursor.messages:
            head = Head(cursor.messages, time.time())
        self._waiting[cursor.session.key] = head
        return max(head.written + self._idle_seconds - time.time(), 0)

    def _sweep(self, _: None) -> float:
        began = time.time()
        for user_id in self._repository.owners():
            resumed = time.monotonic()
            for session, head in self._sessions(user_id):
                if self._sweeper.closed:
                    return SWEEP_SECONDS
                if head.written >= self._swept_until:
                    self._take_up(session, head)
                time.sleep(SWEEP_REST * (time.monotonic() - resumed))
                resumed = time.monotonic()
        self._swept_until = began - SWEEP_SECONDS  # Other writers' clocks may lag.
        return SWEEP_SECONDS

    def _take_up(self, session: SessionLog, head: Head) -> None:
        for kind, task in self._tasks.items():
            with suppress(StoreError):  # Its own job will report a damaged session.
                if not task.is_pending(task.cursor(session)):
                    continue
            if kind == FACTS.name:
                self._waiting[session.key] = head
            self._worker.schedule((kind, *session.key))

    def _users(self, user_id: str | None) -> list[str]:
        if not self._tasks:
            return []
        return self._repository.owners() if user_id is None else [user_id]

    def _sessions(self, user_id: str) -> list[tuple[SessionLog, Head]]:
        """Oldest first, so that a correction finds the fact that it corrects."""
        found = []
        for name, head in self._repository.lists(user_id).items():
            _, kind, session_id = name
            if kind == MESSAGES and session_id is not None:
                found.append((self._logs.log(user_id, session_id), head))
        return sorted(found, key=lambda entry: entry[1].written)

    def _lock(self, task: Task[Any], user_id: str) -> threading.Lock:
        """One batch at a time for each user, so that none is paid for twice."""
        with self._guard:
            return self._locks.setdefault((task.kind, user_id), threading.Lock())
