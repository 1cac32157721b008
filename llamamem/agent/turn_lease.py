"""Makes a repeat of a running turn wait for it, in any process."""

import threading
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any

from llamamem.repository.leases import LeaseKey, Leases
from llamamem.repository.open_turn import OpenTurn
from llamamem.runtime.pools import QUICK

_held_by_caller: ContextVar[tuple[TurnLease, ...]] = ContextVar("llamamem_leases", default=())


class TurnLease:
    """Held until the turn has ended, and also all the work that it was told to wait for."""

    def __init__(self, leases: Leases, turn: OpenTurn) -> None:
        self._leases = leases
        self._key: LeaseKey = ("turn", *turn.log.key, turn.question.turn_id or turn.question.id)
        self._lock = threading.Lock()
        self._users = 1
        self.is_held = self._has_ended = False

    async def acquire(self) -> None:
        """Wait for the lease. Call it in the turn's own task."""
        outer = [it for it in _held_by_caller.get() if not it._has_ended]
        # A turn that is repeated from inside itself would wait for ever.
        if not any(it._key == self._key and it.is_held for it in (self, *outer)):
            await self._leases.acquire(self._key)
            self.is_held = True
            _held_by_caller.set((self, *outer))

    def keep_until(self, work: Future[Any]) -> None:
        """Do not let go before `work` is done."""
        with self._lock:
            self._users += 1
        work.add_done_callback(lambda _: self._let_go())

    def release(self) -> None:
        """The turn has ended. It returns at once."""
        self._has_ended = True
        self._let_go()

    def _let_go(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0 and self.is_held:
                self.is_held = False
                QUICK.submit(self._leases.release, self._key)
