"""Event loops that last as long as the process, so that async clients keep their connections."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from llamamem.errors import LlamaMemError
from llamamem.runtime.forking import restart_after_fork


class LastingLoop:
    """An event loop on a thread of its own, which starts on first use."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's loop, whose thread did not come along."""
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._inner: LastingLoop | None = None

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        """The running loop."""
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=_run_for_ever, args=[loop], name=f"llamamem {self._name}", daemon=True
                )
                self._thread.start()
                self._loop = loop
            return self._loop

    def apart_from_caller(self) -> LastingLoop:
        """This loop, or an inner one if the caller runs on it and so would block it by waiting."""
        outer: LastingLoop | None = self
        while outer and not outer._is_callers():
            outer = outer._inner
        if outer is None:
            return self
        outer._inner = outer._inner or LastingLoop(self._name)
        return outer._inner

    def start[T](self, work: Coroutine[Any, Any, T]) -> Future[T]:
        """Begin `work` with the caller's context variables. Cancelling the future cancels it."""
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def wait_for[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` to its end, from synchronous code. Ctrl-C cancels it."""
        if self._is_callers():
            work.close()
            raise LlamaMemError("this call would block its own event loop; await its async twin")
        outcome = self.start(work)
        try:
            return outcome.result()
        finally:
            outcome.cancel()

    async def run[T](self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work` on this loop, from any loop."""
        return await run_on(self.loop, work)

    def _is_callers(self) -> bool:
        return self._loop is not None and threading.current_thread() is self._thread


def _run_for_ever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # These stop a loop when a task raises them. Whoever awaits that task still gets them.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()


async def run_on[T](loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on `loop`, from any loop. Cancelling reaches it."""
    if loop is asyncio.get_running_loop():
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


# Runs the turns of synchronous callers, and background model calls. Nothing may block it.
HOME = LastingLoop("loop")
# Runs the async tools of synchronous callers, so that one that blocks holds up no other turn.
TOOLS = LastingLoop("tool loop")
