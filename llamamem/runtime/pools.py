"""The threads on which blocking work runs, so that it holds up no event loop.

There are two pools, so that slow tools cannot starve the store. Work past a pool's size queues.
"""

import asyncio
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from llamamem.runtime.forking import restart_after_fork

_current = threading.local()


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
        self._threads = self._idle = self._stand_ins = 0

    def submit[**P, T](self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        """Run `work` with the caller's context variables. Cancelling drops it if not yet begun."""
        outcome: Future[T] = Future()
        in_context = partial(contextvars.copy_context().run, work, *args, **kwargs)
        job = partial(_settle, outcome, in_context)
        with self._has_work:
            self._jobs.append(job)
            self._has_work.notify()
            try:
                self._grow()
            except RuntimeError:  # The system has no thread to spare.
                if not self._threads:
                    self._jobs.remove(job)
                    raise
        return outcome

    async def run[**P, T](self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Await `work` on one of the pool's threads."""
        return await asyncio.wrap_future(self.submit(work, *args, **kwargs))

    @contextmanager
    def _with_stand_in(self) -> Iterator[None]:
        with self._has_work:
            self._stand_ins += 1
        try:
            with self._has_work:
                self._grow()
            yield
        finally:
            with self._has_work:
                self._stand_ins -= 1

    def _grow(self) -> None:
        if len(self._jobs) > self._idle and self._threads < self._size + self._stand_ins:
            threading.Thread(target=self._serve, name=f"llamamem {self._name}", daemon=True).start()
            self._threads += 1
            self._idle += 1

    def _serve(self) -> None:
        _current.pool = self
        while True:
            with self._has_work:
                self._has_work.wait_for(lambda: self._jobs)
                self._idle -= 1
                job = self._jobs.popleft()
            job()
            del job  # It may hold a user's text.
            with self._has_work:
                if self._threads > self._size + self._stand_ins:
                    self._threads -= 1
                    return
                self._idle += 1


def _settle[T](outcome: Future[T], work: Callable[[], T]) -> None:
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)


@contextmanager
def waiting_on_others() -> Iterator[None]:
    """Wrap a wait for other pooled work. Without it, a pool full of such waits would hang."""
    if (pool := getattr(_current, "pool", None)) is None:
        yield
    else:
        with pool._with_stand_in():
            yield


# With the embedder's threads and the loops', these keep a process under 64.
# For the store and local recall, which are done in milliseconds.
QUICK = ThreadPool("store", 6)
# For what may wait on others for long: plain tools, and models that have only sync methods.
SLOW = ThreadPool("calls", 42)
