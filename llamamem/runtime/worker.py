"""Runs a job for each key that falls due, off the reply path."""

import asyncio
import contextvars
import heapq
import inspect
import itertools
import logging
import math
import threading
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import cast

from llamamem.errors import LlamaMemError, ModelError
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.loops import HOME
from llamamem.runtime.pools import SLOW

log = logging.getLogger("llamamem")

FIRST_RETRY_SECONDS = 1.0
LAST_RETRY_SECONDS = 300.0

type Job[K] = Callable[[K], float | None] | Callable[[K], Awaitable[float | None]]


def describe(error: BaseException) -> str:
    """An error in words fit for a log. Other libraries' errors may quote messages or secrets."""
    if isinstance(error, ModelError):
        return error.summary
    return str(error) if isinstance(error, LlamaMemError) else type(error).__name__


def back_off(failures: int) -> float:
    """The seconds to wait after this many failures in a row."""
    return min(FIRST_RETRY_SECONDS * 2.0 ** min(failures - 1, 20), LAST_RETRY_SECONDS)


class Worker[K: Hashable]:
    """Runs `job(key)` for each scheduled key, up to `concurrency` at once. It owns no thread.

    An async job runs on the `HOME` loop, and a plain one on the `SLOW` pool. A job may return the
    seconds after which to run it again. If it raises, it is retried with back-off. One key never
    runs twice at once. The schedule is only a hint: what is pending is in the store.
    """

    def __init__(self, name: str, job: Job[K], concurrency: int = 1) -> None:
        self._name, self._job, self._concurrency = name, job, concurrency
        self.closed = False
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's schedule."""
        self._changed = threading.Condition()
        self._due: dict[K, float] = {}
        self._queue: list[tuple[float, int, K]] = []
        self._order = itertools.count()
        self._running: dict[K, asyncio.Task[None]] = {}
        self._failures: dict[K, int] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._wakes_at = math.inf
        # Why the job that ended last failed, if it did.
        self.last_error: str | None = None

    @property
    def backlog(self) -> int:
        """How many keys are scheduled or running."""
        with self._changed:
            return len(self._due) + sum(key not in self._due for key in self._running)

    def schedule(self, key: K, delay: float = 0) -> None:
        """Run the job for `key` after `delay` seconds, unless it is already due sooner."""
        due = time.monotonic() + delay
        with self._changed:
            if self.closed or due >= self._due.get(key, math.inf):
                return
            if key in self._failures and key in self._due:
                return  # New work must not cut a back-off short.
            self._due[key] = due
            if key not in self._running:
                heapq.heappush(self._queue, (due, next(self._order), key))
                if due < self._wakes_at:
                    self._wakes_at = due
                    self._call_on_loop(self._start_due_jobs)

    def close(self, wait: float = 0) -> None:
        """Start no more jobs, give running ones `wait` seconds to end, then cancel async ones."""
        with self._changed:
            self.closed = True
            self._due.clear()
            self._queue.clear()
            self._changed.wait_for(lambda: not self._running, wait)
            for running in self._running.values():
                self._call_on_loop(running.cancel)
            if self._timer:
                self._call_on_loop(self._timer.cancel)

    def _call_on_loop(self, callback: Callable[[], object]) -> None:
        # In an empty context, or jobs would inherit the trace of the turn that scheduled them.
        HOME.loop.call_soon_threadsafe(callback, context=contextvars.Context())

    def _start_due_jobs(self) -> None:
        with self._changed:
            if self._timer:
                self._timer.cancel()
            self._timer, self._wakes_at = None, math.inf
            while self._queue and len(self._running) < self._concurrency:
                due, _, key = self._queue[0]
                if (wait := due - time.monotonic()) > 0:
                    self._timer = HOME.loop.call_later(wait, self._start_due_jobs)
                    self._wakes_at = due
                    return
                heapq.heappop(self._queue)
                if self._due.get(key) == due and key not in self._running:
                    del self._due[key]
                    self._running[key] = asyncio.create_task(self._run(key))

    async def _run(self, key: K) -> None:
        again, failures = None, 0
        try:
            if inspect.iscoroutinefunction(self._job):
                again = await self._job(key)
            else:
                again = await SLOW.run(self._run_plain, key)
            self.last_error = None
        except Exception as error:
            failures = self._failures.get(key, 0) + 1
            again, self.last_error = back_off(failures), describe(error)
            if not self.closed:
                log.warning("%s failed, next try in %g s: %s", self._name, again, self.last_error)
        finally:
            self._finish(key, again, failures)

    def _run_plain(self, key: K) -> float | None:
        return None if self.closed else cast("float | None", self._job(key))

    def _finish(self, key: K, again: float | None, failures: int) -> None:
        with self._changed:
            del self._running[key]
            self._failures.pop(key, None)
            if self.closed:
                self._changed.notify_all()
                return
            if failures:
                self._failures[key] = failures
                self._due.pop(key, None)
            if again is not None:
                self._due[key] = min(time.monotonic() + again, self._due.get(key, math.inf))
            if key in self._due:
                heapq.heappush(self._queue, (self._due[key], next(self._order), key))
            self._start_due_jobs()
