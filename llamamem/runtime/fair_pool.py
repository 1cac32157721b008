"""A first-come, first-served pool of reusable objects."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue


class FairPool[T]:
    """With a plain lock or queue, a busy thread takes back what it gave, and the others starve.

    Time-outs count from the last success, so that a long queue that moves is no failure.
    """

    def __init__(self, things: Iterable[T], timeout: float) -> None:
        self._idle, self._timeout = list(things), timeout
        self._lock = threading.Lock()
        self._waiting: deque[SimpleQueue[T]] = deque()
        self._last_success = float("-inf")

    @property
    def has_idle(self) -> bool:
        """Whether an object can be had without waiting."""
        return bool(self._idle)

    @contextmanager
    def borrow(self) -> Iterator[tuple[T, Callable[[], float]]]:
        """A thing, and a function that tells how many seconds of the time-out are left."""
        started = time.monotonic()
        thing = self.take(started)
        try:
            yield thing, lambda: self._time_left(started)
            self._last_success = time.monotonic()
        finally:
            self.give(thing)

    def _time_left(self, started: float) -> float:
        return max(started, self._last_success) + self._timeout - time.monotonic()

    def take(self, started: float) -> T:
        """Wait in line for an object. The time-out counts from the monotonic time `started`."""
        with self._lock:
            if self._idle:
                return self._idle.pop()
            hand: SimpleQueue[T] = SimpleQueue()
            self._waiting.append(hand)
        try:
            while (left := self._time_left(started)) > 0:
                with suppress(Empty):
                    return hand.get(timeout=left)
            raise TimeoutError(f"no answer within {self._timeout:g} s")
        except BaseException:
            self._leave(hand)
            raise

    def give(self, thing: T) -> None:
        """Return an object, to whoever has waited longest."""
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(thing)
            else:
                self._idle.append(thing)

    def _leave(self, hand: SimpleQueue[T]) -> None:
        with self._lock, suppress(ValueError):
            self._waiting.remove(hand)
        if not hand.empty():
            self.give(hand.get())
