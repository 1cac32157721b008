"""The threads on which blocking work runs, so that it holds up no event loop.

There are two pools, so that slow tools cannot starve the store. Work past a pool's size queues.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.waking import Waker

RESERVE_THREADS = 3

# The pooled jobs on whose behalf the current code runs. They may be waiting for it.
_outer_jobs: ContextVar[tuple[tuple[ThreadPool, Future[Any]], ...]] = ContextVar(
    "llamamem_jobs", default=()
)
# What a turn does after a job may take a millisecond, so a burst of turns is spread out.
_callers = Waker(batch=4)


class ThreadPool:
    """Unlike the standard library's, its threads never delay the process's exit."""

    def __init__(self, name: str, size: int) -> None:
        self._name, self._size = name, size
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's threads and their work."""
        self._has_work = threading.Condition(threading.Lock())
        self._jobs: deque[Callable[[], None]] = deque()
        self._threads = self._idle = 0
        self._reserve: ThreadPool | None = None

    def submit[**P, T](self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run `work` with the caller's context variables. Cancelling drops it if not yet begun."""
        outer = tuple(job for job in _outer_jobs.get() if not job[1].done())
        outcome: Future[Any] = Future()
        context = copy_context()
        context.run(_outer_jobs.set, (*outer, (self, outcome)))
        job = partial(_settle, outcome, partial(context.run, work, *args, **kwargs))
        with self._has_work:
            is_full = len(self._jobs) >= self._idle + self._size - self._threads
            if not (is_full and any(pool is self for pool, _ in outer)):
                self._enqueue(job)
                return outcome
            # Every thread may be waiting for work like this, as tools that ask other agents do.
            reserve = self._reserve = self._reserve or ThreadPool(self._name, RESERVE_THREADS)
        return reserve.submit(work, *args, **kwargs)

    async def run[**P, T](self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Await `work` on one of the pool's threads."""
        outcome = self.submit(work, *args, **kwargs)
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        outcome.add_done_callback(lambda _: _callers.wake(ended))
        try:
            await ended
        finally:
            outcome.cancel()
        return outcome.result()

    def _enqueue(self, job: Callable[[], None]) -> None:
        if len(self._jobs) >= self._idle and self._threads < self._size:
            thread = threading.Thread(
                target=self._serve, name=f"llamamem {self._name}", daemon=True
            )
            try:
                thread.start()
            except RuntimeError:  # The system has no thread to spare.
                if not self._threads:
                    raise
            else:
                self._threads += 1
                self._idle += 1
        self._jobs.append(job)
        self._has_work.notify()

    def _serve(self) -> None:
        while True:
            with self._has_work:
                self._has_work.wait_for(lambda: self._jobs)
                self._idle -= 1
                job = self._jobs.popleft()
            job()
            del job  # It may hold a user's text.
            with self._has_work:
                self._idle += 1


def _settle[T](outcome: Future[T], work: Callable[[], T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)


# With the embedder's threads and the loops', these keep a process under 64.
# For the store and local recall, which are done in milliseconds.
QUICK = ThreadPool("store", 6)
# For what may wait on others for long: plain tools, and models that have only sync methods.
SLOW = ThreadPool("calls", 40)
