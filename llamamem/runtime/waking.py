"""Wakes an event loop's tasks from other threads, in batches."""

import asyncio
import threading
from collections import deque
from contextlib import suppress
from contextvars import Context
from weakref import WeakValueDictionary

from llamamem.runtime.forking import restart_after_fork

type Waits = deque[asyncio.Future[None]]


class Waker:
    """Ends waits on any loop, at most `batch` in one pass of that loop.

    Waits that end close together share one signal, since signalling a loop is a system call that
    hands the GIL over. The limit lets the loop's other work run between the batches of a burst.
    """

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's loops."""
        self._lock = threading.RLock()
        # For each loop that has been signalled. Only its callback holds the waits, so that they
        # go with a loop that closes first.
        self._queues: WeakValueDictionary[asyncio.AbstractEventLoop, Waits] = WeakValueDictionary()

    def wake(self, wait: asyncio.Future[None]) -> None:
        """Complete `wait`. Call it from any thread."""
        loop = wait.get_loop()
        with self._lock:
            if (waits := self._queues.get(loop)) is not None:
                waits.append(wait)
                return
            waits = self._queues[loop] = deque([wait])
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(self._wake_batch, loop, waits, context=Context())

    def _wake_batch(self, loop: asyncio.AbstractEventLoop, waits: Waits) -> None:
        with self._lock:
            batch = [waits.popleft() for _ in range(min(self._batch, len(waits)))]
            if waits:
                loop.call_soon(self._wake_batch, loop, waits)
            else:
                del self._queues[loop]
        for wait in batch:
            if not wait.done():
                wait.set_result(None)
