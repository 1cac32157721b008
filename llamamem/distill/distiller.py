"""Decides when summaries and facts are made. What is pending is always read from the store."""

import asyncio
import logging
import random
import time
from collections.abc import Coroutine, Iterable, Iterator, Mapping, Sequence
from itertools import batched
from typing import Any

from msgspec.structs import replace

from llamamem.distill.spending import Spending
from llamamem.distill.status import StatusReader, TaskStatus, all_sessions
from llamamem.distill.store_calls import StoreCalls
from llamamem.distill.task import Task
from llamamem.distill.task_runner import TaskRunner
from llamamem.errors import LlamaMemError, StoreError
from llamamem.records.message import Message
from llamamem.repository.core import Written
from llamamem.repository.leases import Leases
from llamamem.repository.lists import FACTS, MESSAGES, SUMMARIES
from llamamem.repository.owner_set import LISTS_PER_CALL
from llamamem.repository.pending_work import Visit
from llamamem.repository.session_log import SessionLog, SessionLogs
from llamamem.repository.tail import place
from llamamem.runtime.loops import HOME
from llamamem.runtime.worker import Worker

log = logging.getLogger("llamamem")

# A burst of turns is looked at once, after this long.
NOTICE_SECONDS = 0.5
FIRST_SWEEP_SECONDS = 3.0
SWEEP_SECONDS = 120.0
# Most of these only wait for a place in their task's throttle.
SESSIONS_AT_ONCE = 10_000
# A user's quiet sessions are finished together, at most this many times in `facts.idle`.
VISITS_PER_IDLE = 10
# Visits are not urgent, so they leave most of the store's threads to replies.
STORE_CALLS_AT_ONCE = 2


class Distiller:
    """Makes summaries and facts in the background.

    After a write, the session's due batches are done. Once a user's sessions have gone quiet, a
    visit does the rest and takes the user out of the backlog. Sweeps and `flush` visit the users
    that other processes have left there.
    """

    def __init__(
        self, logs: SessionLogs, leases: Leases, tasks: Mapping[Task[Any], int], idle_seconds: float
    ) -> None:
        """`tasks` gives each enabled task its concurrency. One that has no model is never run."""
        self._logs, self._pending_work = logs, logs.repository.pending_work
        self._enabled, self._idle_seconds = tasks, idle_seconds
        self._spending = Spending(logs.repository)
        self._store = StoreCalls(STORE_CALLS_AT_ONCE)
        self._runners = [
            TaskRunner(task, concurrency, leases, self._spending)
            for task, concurrency in tasks.items()
            if task.asker.model.is_set
        ]
        self._tasks = [runner.task for runner in self._runners]
        self._kinds = [task.kind for task in self._tasks]
        # With room for users whose batches another process has claimed.
        self._users_at_once = 2 * sum(runner.concurrency for runner in self._runners)
        self._sessions: Worker[tuple[TaskRunner[Any], str, str]] = Worker(
            "distilling", self._do_due_batches, SESSIONS_AT_ONCE
        )
        self._visitor: Worker[str] = Worker("distilling", self._visit, self._users_at_once)
        self._sweeper: Worker[None] = Worker("looking for pending work", self._sweep)
        # The last visit to each user who has a session that is not quiet yet.
        self._visits: dict[str, Visit] = {}

    def start(self) -> None:
        """Follow this process's writes, and carry on with what other processes have left."""
        if self._runners:
            self._logs.repository.watch(self._notice)
            self._sweeper.schedule(None, FIRST_SWEEP_SECONDS)

    def flush(
        self, retry_failed: bool = False, *, scope: str = "", owner: str | None = None
    ) -> None:
        """Finish the pending work of a tenant or a user. An outage raises; a bad batch does not."""
        if not self._runners:
            return
        owners = self._pending_work.owners(self._kinds, scope)[0] if owner is None else [owner]
        if retry_failed and owner is None:
            owners = list(dict.fromkeys([*owners, *self._pending_work.failed.members(scope)[0]]))
        # Processes that flush together then seldom wait for each other's claims.
        random.shuffle(owners)
        try:
            HOME.wait_for(self._flush(owners, retry_failed))
            self._spending.save()
        except LlamaMemError:
            if not self._visitor.closed:
                raise

    def status(self, scope: str = "", owner: str | None = None) -> dict[str, TaskStatus]:
        """Each task's status by its name, for a tenant or a user."""
        found = self.delays()
        if self._runners:
            reader = StatusReader(self._logs, self._tasks, found)
            if owner is None:
                reader.count_scope(scope, self._spending.totals(scope))
            else:
                reader.count_user(owner)
        return found

    def delays(self) -> dict[str, TaskStatus]:
        """The part of `status` that needs no store."""
        return {it.task.kind.name: TaskStatus(delayed_by=it.delayed_by) for it in self._runners}

    def estimate(self, messages: Sequence[Message]) -> int:
        """About how many prompt tokens it would cost to distill these, with any model."""
        placed = place([replace(message, distill=True) for message in messages], 0)
        return sum(task.estimate(placed) for task in self._enabled)

    def close(self) -> None:
        """Returns at once. A call in flight is cancelled, and made again after the next start."""
        for worker in (self._sweeper, self._visitor, self._sessions):
            worker.close()
        for runner in self._runners:
            runner.close()
        try:
            self._spending.close()
        except StoreError as error:
            log.warning("the newest usage counts were not saved: %s", error)

    def _notice(self, written: Written) -> None:
        owner = written.owner
        if written.is_removal:
            self._visits.pop(owner, None)
        for _, kind, session_id in written.lists:
            if kind is MESSAGES and session_id is not None:
                self._visitor.schedule(owner, max(self._idle_seconds, NOTICE_SECONDS))
                for runner in self._runners:
                    self._sessions.schedule((runner, owner, session_id), NOTICE_SECONDS)

    def _sweep(self, _: None) -> float:
        owners, _count = self._pending_work.owners(self._kinds)
        random.shuffle(owners)
        for owner in owners:
            if owner not in self._visits:
                self._visitor.schedule(owner)
        # Listing a long backlog takes a while, and finds mostly the same users.
        return SWEEP_SECONDS * (1 + len(owners) / 10_000)

    async def _do_due_batches(self, key: tuple[TaskRunner[Any], str, str]) -> None:
        runner, owner, session_id = key
        await runner.catch_up(self._logs.log(owner, session_id), finishing=False)

    async def _visit(self, owner: str) -> float | None:
        earlier = self._visits.pop(owner, None)
        visit = await self._store.run(self._pending_work.visit, owner, self._kinds, earlier)
        quiet_since = time.time() - self._idle_seconds
        active = {name: at for name, at in visit.sessions.items() if at > quiet_since}
        if earlier is None:  # Their writer may have died.
            for name in active:
                for runner in self._runners:
                    self._sessions.schedule((runner, owner, name))
        await self._finish_sessions(visit, visit.sessions.keys() - active.keys())
        if not active:
            is_done = await self._store.run(self._pending_work.finish, visit, self._kinds)
            return None if is_done else self._idle_seconds
        visit.sessions = active
        self._visits[owner] = visit
        wait = min(active.values()) + self._idle_seconds - time.time()
        return max(wait, self._idle_seconds / VISITS_PER_IDLE)

    async def _flush(self, owners: Sequence[str], retry_failed: bool) -> None:
        async def flush_each(remaining: Iterator[str]) -> None:
            for owner in remaining:
                if retry_failed:
                    await self._retry_failed(owner)
                visit = await self._store.run(self._pending_work.visit, owner, self._kinds)
                await self._finish_sessions(visit, visit.sessions)
                await self._store.run(self._pending_work.finish, visit, self._kinds)

        for runner in self._runners:
            runner.throttle.resume()
        remaining = iter(owners)
        await _together(flush_each(remaining) for _ in owners[: self._users_at_once])

    async def _finish_sessions(self, visit: Visit, names: Iterable[str]) -> None:
        # Oldest first, so that a correction finds the fact that it corrects.
        in_order = sorted(names, key=visit.sessions.__getitem__)
        sessions = [self._logs.log(visit.owner, name) for name in in_order]
        await _together(
            runner.catch_up(session, finishing=True)
            for runner in self._runners
            for session in sessions
        )
        has_failures = await self._store.run(self._has_failures, sessions)
        if has_failures:
            await self._store.run(self._pending_work.note_failure, visit.owner)

    async def _retry_failed(self, owner: str) -> None:
        entry = await self._store.run(self._pending_work.failed.entry, owner)
        sessions = await self._store.run(all_sessions, self._logs, owner)
        await _together(
            runner.retry_failed(session) for runner in self._runners for session in sessions
        )
        if not await self._store.run(self._has_failures, sessions):
            await self._store.run(self._pending_work.failed.remove, owner, entry.version)

    def _has_failures(self, sessions: Sequence[SessionLog]) -> bool:
        """Of either kind, since another engine may make the one that this engine does not."""
        lists = (kind.of(it.session_id) for it in sessions for kind in (SUMMARIES, FACTS))
        return any(
            record.failure
            for some in batched(lists, LISTS_PER_CALL, strict=False)
            for stored in self._logs.repository.read_many(sessions[0].owner, some)
            for record in stored.records
        )


async def _together(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run all of `work` side by side. The first failure cancels the rest, and is raised."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
