"""Read a 3,000-token window and store a turn."""

import statistics
from collections.abc import Iterator, Sequence

from llamamem import Engine
from scripts.benchmark.bench import USER, WINDOW_ONLY, Bench
from scripts.benchmark.report import Table
from scripts.benchmark.timing import Case
from scripts.benchmark.window_case import memory_case

MESSAGES = 2000
_SAME_WORK = (
    "Medians. Each session starts at that size and grows by its turns. llamamem has recall,"
    " summaries and facts off. The Agents SDK and the raw client count no tokens and build no"
    " `ChatMessage`: they read as many messages as llamamem's window holds on average."
)


def _our_cases(bench: Bench, engine: Engine, messages: int) -> list[Case]:
    """Through the sync and the async methods, each on a session of its own."""
    bench.fill(engine, messages * 2, sessions=2)
    memories = [engine.session(USER, f"past-{number}").memory for number in range(2)]
    return [memory_case(bench, "llamamem", it, is_async=it is memories[1]) for it in memories]


def on_file(bench: Bench) -> Iterator[Table]:
    size = bench.size(MESSAGES, least=100)
    cases = _our_cases(bench, bench.engine("ours", **WINDOW_ONLY), size)
    if bench.with_peers:
        from scripts.benchmark.peers.windows import file_cases

        cases += file_cases(bench, size, _mean_window(bench, cases))
    note = (
        " All keep their default durability: WAL with a sync for each commit, except LlamaIndex"
        " `Memory` (a rollback journal) and `ChatMemoryBuffer`, which is timed in memory and saves"
        " nothing. LangGraph runs a one-node graph, and estimates tokens from characters."
    )
    yield _compare(bench, f"Window turn on a file, {size:,} messages", cases, note)


def on_redis(bench: Bench) -> Iterator[Table]:
    size, url = bench.size(MESSAGES, least=100), bench.redis_server()
    engine = bench.engine("ours", store={"type": "redis", "url": url}, **WINDOW_ONLY)
    cases = _our_cases(bench, engine, size)
    if bench.with_peers:
        from scripts.benchmark.peers.windows import redis_cases

        cases += redis_cases(bench, url, size, _mean_window(bench, cases))
    note = " All share one Redis on loopback, which saves nothing to disk."
    yield _compare(bench, f"Window turn on Redis, {size:,} messages", cases, note)


def _mean_window(bench: Bench, ours: Sequence[Case]) -> int:
    """The window's start moves in steps, so its length varies from turn to turn."""
    bench.race(ours, rounds=2)
    return round(statistics.mean(ours[0].kept))


def _compare(bench: Bench, title: str, cases: Sequence[Case], note: str) -> Table:
    bench.race(cases, budget=1)
    columns = ["Memory", "ms", "Times llamamem's", "Messages read", "Turns timed"]
    rows = [
        [it.name, it.ms, it.ms / cases[0].ms, round(statistics.mean(it.kept)), len(it.seconds)]
        for it in cases
    ]
    return Table(title, columns, rows, _SAME_WORK + note)
