"""Threads that never delay an exit, as an executor's do while a model is slow to answer."""

import asyncio
import contextvars
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue


def in_thread[T](work: Callable[[], T]) -> Future[T]:
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=[run], name="llamamem", daemon=True)
    if asyncio._get_running_loop():
        # Starting a thread waits until it runs, which under load would stall the event loop.
        _starter(os.getpid()).put(thread)
    else:
        thread.start()
    return outcome


def wait_for[T](awaitable: Awaitable[T], loop: asyncio.AbstractEventLoop | None = None) -> T:
    """Await on `loop`, or else on one that lasts, so that async clients keep their connections."""

    async def run() -> T:
        return await awaitable

    return asyncio.run_coroutine_threadsafe(run(), loop or _lasting_loop(os.getpid())).result()


@cache
def _starter(process_id: int) -> SimpleQueue[threading.Thread]:
    waiting: SimpleQueue[threading.Thread] = SimpleQueue()

    def start_each() -> None:
        while True:
            waiting.get().start()

    threading.Thread(target=start_each, name="llamamem starter", daemon=True).start()
    return waiting


@cache
def _lasting_loop(process_id: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="llamamem loop", daemon=True).start()
    return loop
