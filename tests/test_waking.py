"""Waits that other threads end are all ended, in batches."""

import asyncio
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

from llamamem.runtime.waking import Waker


def test_no_wait_is_lost_when_many_threads_wake_at_once():
    waker = Waker(batch=3)

    async def wait_often(threads):
        for _ in range(50):
            wait = asyncio.get_running_loop().create_future()
            threads.submit(waker.wake, wait)
            await wait

    async def main():
        with ThreadPoolExecutor(4) as threads:
            await asyncio.wait_for(asyncio.gather(*(wait_often(threads) for _ in range(20))), 100)

    asyncio.run(main())


def test_a_burst_is_spread_over_passes_of_the_loop_and_skips_cancelled_waits():
    async def main():
        waker, waits = Waker(batch=2), [asyncio.Future() for _ in range(5)]
        waits[0].cancel()
        for wait in waits:
            waker.wake(wait)
        done = []
        for _ in range(3):
            await asyncio.sleep(0)
            done.append(sum(wait.done() for wait in waits))
        return done

    assert asyncio.run(main()) == [2, 4, 5]


def test_a_loop_that_closes_before_it_is_woken_is_freed():
    waker, loop = Waker(batch=2), asyncio.new_event_loop()
    waker.wake(loop.create_future())
    loop.close()
    waker.wake(loop.create_future())
    alive = weakref.ref(loop)
    del loop
    gc.collect()
    assert alive() is None
