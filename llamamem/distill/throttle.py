"""Limits how many background model calls run at once, and backs off when they fail."""

import asyncio
import random
import time
from collections import deque

from llamamem.runtime.worker import LAST_RETRY_SECONDS, back_off

# After a failure, each success allows this many more calls at once.
GROWTH = 0.2


class Throttle:
    """A first-come, first-served semaphore whose size follows what the provider accepts.

    Each failure takes a place away, so a burst that is partly refused leaves about as many places
    as were accepted, and an outage leaves one. Use it on one event loop.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._allowed, self._running = limit, float(limit), 0
        self._waiting: deque[asyncio.Future[None]] = deque()
        self._timer: asyncio.TimerHandle | None = None
        self._paused_at = self._paused_until = self._retry_after_until = 0.0
        # How many pauses there have been since the last success.
        self.pauses = 0

    async def enter(self) -> None:
        """Wait for a place. Call `leave` afterwards."""
        turn = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # The place had just been given.
                self.leave()
            raise

    def leave(self) -> None:
        """Give a place back."""
        self._running -= 1
        self._admit()

    def succeeded(self) -> None:
        """Report that the model answered a call."""
        self.pauses, self._allowed = 0, min(self._allowed + GROWTH, self._limit)

    def failed(self, started: float, retry_after: float | None) -> None:
        """Report that a call, which began at that monotonic time and holds a place, has failed."""
        now = time.monotonic()
        self._allowed = max(min(self._allowed, self._running - 1), 1)
        if started >= self._paused_at:  # Calls that were under way together count as one failure.
            self.pauses += 1
            # The spread keeps processes from all trying again at one moment.
            pause = back_off(self.pauses) * random.uniform(1, 1.25)
            self._paused_at, self._paused_until = now, now + pause
        if retry_after:
            until = now + min(retry_after, LAST_RETRY_SECONDS)
            self._retry_after_until = max(self._retry_after_until, until)

    def resume(self) -> None:
        """End our own pause. One that the provider asked for runs on."""
        self._paused_until = 0
        self._admit()

    def open(self) -> None:
        """Let every caller through from now on, so that none waits for an engine that closed."""
        self._allowed, self._retry_after_until = float("inf"), 0
        self.resume()

    def _admit(self) -> None:
        if self._timer:
            self._timer.cancel()
        pause = max(self._paused_until, self._retry_after_until) - time.monotonic()
        if pause > 0 and self._waiting:
            self._timer = asyncio.get_running_loop().call_later(pause, self._admit)
            return
        while self._waiting and self._running + 1 <= self._allowed:
            if not (turn := self._waiting.popleft()).cancelled():
                self._running += 1
                turn.set_result(None)
