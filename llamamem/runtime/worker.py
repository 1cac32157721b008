"""Runs a job for each key that falls due, off the reply path."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable, Hashable

from llamamem.errors import LlamaMemError, ModelError
from llamamem.runtime.forking import restart_after_fork

log = logging.getLogger("llamamem")

FIRST_RETRY_SECONDS = 1.0
LAST_RETRY_SECONDS = 300.0


def describe(error: BaseException) -> str:
    """An error in words fit for a log. Other libraries' errors may quote messages or secrets."""
    if isinstance(error, ModelError):
        return error.summary
    return str(error) if isinstance(error, LlamaMemError) else type(error).__name__


class Worker[K: Hashable]:
    """The schedule is only a hint: what is pending is in the store, so dropping it loses nothing.

    `job` may return the seconds after which to run it again. If it raises, it is retried with
    back-off. One key never runs twice at once. Threads start on the first `schedule`.
    """

    def __init__(self, name: str, job: Callable[[K], float | None], threads: int = 1) -> None:
        self._name, self._job, self._thread_count = name, job, threads
        self.closed = False
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        self._changed = threading.Condition()
        self._threads: list[threading.Thread] = []
        self._due: dict[K, float] = {}
        self._queue: list[tuple[float, int, K]] = []
        self._order = itertools.count()
        self._running: set[K] = set()
        self._failures: dict[K, int] = {}

    def schedule(self, key: K, delay: float = 0) -> None:
        """Run the job for `key` after `delay` seconds, unless it is already due sooner."""
        due = time.monotonic() + delay
        with self._changed:
            if self.closed or due >= self._due.get(key, float("inf")):
                return
            if key in self._failures and key in self._due:
                return  # New work must not cut a back-off short.
            self._due[key] = due
            if key not in self._running:
                self._enqueue(key)

    def close(self, wait: float = 0) -> None:
        """Start no more jobs, and give running ones `wait` seconds to end."""
        with self._changed:
            self.closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._running, wait)

    def _enqueue(self, key: K) -> None:
        heapq.heappush(self._queue, (self._due[key], next(self._order), key))
        while len(self._threads) < self._thread_count:
            thread = threading.Thread(target=self._work, name=f"llamamem {self._name}", daemon=True)
            self._threads.append(thread)
            thread.start()
        if self._queue[0][2] == key:
            self._changed.notify_all()

    def _take(self) -> tuple[K] | None:
        with self._changed:
            while not self.closed:
                wait = self._queue[0][0] - time.monotonic() if self._queue else None
                if wait is None or wait > 0:
                    self._changed.wait(wait)
                    continue
                due, _, key = heapq.heappop(self._queue)
                if self._due.get(key) == due and key not in self._running:
                    del self._due[key]
                    self._running.add(key)
                    return (key,)
        return None

    def _work(self) -> None:
        while taken := self._take():
            (key,) = taken
            failures = 0
            try:
                again = self._job(key)
            except Exception as error:  # The thread must outlive any one job.
                failures = self._failures.get(key, 0) + 1
                again = min(FIRST_RETRY_SECONDS * 2 ** min(failures - 1, 20), LAST_RETRY_SECONDS)
                if not self.closed:
                    log.warning(
                        "%s failed, next try in %g s: %s", self._name, again, describe(error)
                    )
            self._finish(key, again, failures)

    def _finish(self, key: K, again: float | None, failures: int) -> None:
        with self._changed:
            self._running.remove(key)
            self._failures.pop(key, None)
            if failures:
                self._failures[key] = failures
                self._due.pop(key, None)
            if again is not None:
                self._due[key] = min(time.monotonic() + again, self._due.get(key, float("inf")))
            if self.closed:
                self._changed.notify_all()
            elif key in self._due:
                self._enqueue(key)
