"""The scheduler that all background work runs on."""

import asyncio
import threading

from llamamem.errors import StoreError
from llamamem.runtime import worker
from llamamem.runtime.worker import Worker
from tests.servers import wait_until


def test_async_jobs_run_side_by_side_up_to_the_limit_with_no_thread_each():
    running, done, go = set(), [], threading.Event()

    async def job(key):
        running.add(key)
        while not go.is_set():
            await asyncio.sleep(0.01)
        done.append(len(running))
        running.remove(key)

    threads = threading.active_count()
    jobs = Worker("testing", job, concurrency=100)
    for key in range(250):
        jobs.schedule(key)
    wait_until(lambda: len(running) == 100)
    assert jobs.backlog == 250
    assert threading.active_count() <= threads + 1
    go.set()
    wait_until(lambda: jobs.backlog == 0)
    assert (len(done), max(done)) == (250, 100)


def test_a_key_that_is_scheduled_while_it_runs_runs_once_more_afterwards():
    events, entered, go = [], threading.Event(), threading.Event()

    def job(key):
        events.append("start")
        entered.set()
        assert go.wait(30)
        events.append("end")

    jobs = Worker("testing", job, concurrency=4)
    jobs.schedule("a")
    assert entered.wait(30)
    for _ in range(3):
        jobs.schedule("a")
    go.set()
    wait_until(lambda: jobs.backlog == 0)
    assert events == ["start", "end"] * 2


def test_an_earlier_key_overtakes_a_waiting_one():
    done = []
    jobs = Worker("testing", done.append)
    jobs.schedule("late", 3600)
    jobs.schedule("soon", 0.01)
    wait_until(lambda: done == ["soon"])
    jobs.schedule("late")
    wait_until(lambda: done == ["soon", "late"])


def test_a_failure_shows_until_a_retry_succeeds(monkeypatch):
    monkeypatch.setattr(worker, "FIRST_RETRY_SECONDS", 0.001)
    mended = threading.Event()

    def job(key):
        if not mended.is_set():
            raise StoreError("the store is down")

    jobs = Worker("testing", job)
    jobs.schedule("a")
    wait_until(lambda: jobs.last_error == "the store is down")
    mended.set()
    wait_until(lambda: (jobs.backlog, jobs.last_error) == (0, None))


def test_closing_cancels_async_jobs_and_starts_no_more():
    started = []

    async def job(key):
        started.append(key)
        await asyncio.sleep(3600)

    jobs = Worker("testing", job)
    jobs.schedule("a")
    jobs.schedule("b")
    wait_until(lambda: started)
    jobs.close()
    wait_until(lambda: jobs.backlog == 0)
    assert started == ["a"]
