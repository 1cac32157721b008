"""Times several ways of doing a job in alternating rounds, so that noise hits all alike."""

import asyncio
import inspect
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

IDLE_CHECK_SECONDS = 0.01
MAX_IDLE_CHECKS = 50
TICK_SECONDS = 0.005


@dataclass
class Case:
    name: str
    # What is timed, sync or async. It is given what `prepare` returns.
    work: Callable[[Any], Any]
    prepare: Callable[[], Any] = lambda: None
    # Ends the case's background work after its round, so that the next case does not pay for it.
    settle: Callable[[], object] = lambda: None
    # What to keep of each result. Results that pile up would slow the garbage collector.
    keep: Callable[[Any], Any] = lambda result: None
    seconds: list[float] = field(default_factory=list)
    kept: list[Any] = field(default_factory=list)

    @property
    def ms(self) -> float:
        return statistics.median(self.seconds) * 1000

    def run(self, calls: int, budget: float, loop: asyncio.Runner) -> None:
        """Make `calls` calls, but start none once the case has spent `budget` seconds in all."""
        if inspect.iscoroutinefunction(self.work):
            loop.run(self._run_async(calls, budget))
        else:
            for _ in range(calls):
                if sum(self.seconds) < budget:
                    given, started = self.prepare(), time.perf_counter()
                    self._record(self.work(given), started)
        self.settle()
        wait_for_idle()

    async def _run_async(self, calls: int, budget: float) -> None:
        for _ in range(calls):
            if sum(self.seconds) < budget:
                given, started = self.prepare(), time.perf_counter()
                self._record(await self.work(given), started)

    def _record(self, result: object, started: float) -> None:
        self.seconds.append(time.perf_counter() - started)
        self.kept.append(self.keep(result))


def race(
    cases: Sequence[Case], rounds: int, calls: int, budget: float, loop: asyncio.Runner
) -> None:
    """The first round warms up. A slow case makes fewer calls: it has `budget` seconds a round."""
    for case in cases:
        case.run(calls, budget, loop)
    for case in cases:
        case.seconds.clear()
        case.kept.clear()
    for number in range(1, rounds + 1):
        for case in cases:
            case.run(calls, budget * number, loop)


def wait_for_idle() -> None:
    """Native thread pools spin for a while after a call, which would slow whatever comes next."""
    for _ in range(MAX_IDLE_CHECKS):
        used = time.process_time()
        time.sleep(IDLE_CHECK_SECONDS)
        if time.process_time() - used < IDLE_CHECK_SECONDS / 4:
            return


def seconds_for(work: Callable[..., object], *arguments: object) -> float:
    wait_for_idle()
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


async def longest_stall(work: asyncio.Future[Any]) -> float:
    """Await `work`, and return the most seconds by which the event loop was late meanwhile."""
    longest = 0.0
    while not work.done():
        due = time.monotonic() + TICK_SECONDS
        await asyncio.sleep(TICK_SECONDS)
        longest = max(longest, time.monotonic() - due)
    work.result()
    return longest
