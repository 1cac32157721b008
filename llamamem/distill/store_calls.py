"""Keeps a long backlog from filling the store's queue, which replies share."""

import asyncio
from collections.abc import Callable

from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.pools import QUICK


class StoreCalls:
    """Runs blocking calls on the `QUICK` pool, no more than `limit` at once. Use it on one loop."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's calls."""
        self._places = asyncio.Semaphore(self._limit)

    async def run[**P, T](self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Await `work`, after the calls that came before it."""
        async with self._places:
            return await QUICK.run(work, *args, **kwargs)
