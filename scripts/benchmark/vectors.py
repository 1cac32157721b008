"""What stored vectors cost and save: a new worker's first prompt, removals, memory and bytes."""

import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from llamamem import Engine, create_engine
from llamamem.testing import KeywordEmbedding
from scripts.benchmark import users
from scripts.benchmark.bench import USER, Bench
from scripts.benchmark.recall import recalled_hits
from scripts.benchmark.report import Cell, Table
from scripts.benchmark.timing import Case, seconds_for

MESSAGES, SESSION_MESSAGES = 5000, 100
STARTS = 5
OTHER_POINTS, POINTS_PER_USER, REMOVALS = (2000, 100_000), 500, 9
USERS = 20_000
GIANT = 200_000


def first_prompt(bench: Bench) -> Iterator[Table]:
    """A worker that has never seen the user, against embedding their history."""
    store = {"type": "redis", "url": bench.redis_server()}
    size = bench.size(MESSAGES, SESSION_MESSAGES)
    writer = bench.engine("writer", store=store)
    bench.fill(writer, 2, user_id="warm-up")
    writer.search("anything", "warm-up")  # Loads the model.
    history = [bench.chatter.messages(SESSION_MESSAGES) for _ in range(size // SESSION_MESSAGES)]

    def index() -> None:
        for number, messages in enumerate(history):
            writer.add(messages, USER, f"past-{number}")
        writer.flush()

    def sources(engine: Engine, question: str) -> list[str]:
        prompt = engine.session(USER, "new").preview(question)
        recalled_hits(prompt)
        return [hit.source_id for hit in prompt.recalled.hits]

    indexing, seconds, faults = seconds_for(index), [], []
    for number in range(STARTS):
        question, found = bench.chatter.question(), []
        with create_engine(bench.config(f"worker-{number}", store=store)) as worker:
            seconds.append(seconds_for(lambda: found.extend(sources(worker, question))))  # noqa: B023
        if found != sources(writer, question):
            faults.append("a new worker recalled other passages than the one that embedded them")
    first = statistics.median(seconds)
    yield Table(
        f"A new worker's first prompt, for a user of {size:,} messages on Redis",
        ["Store and embed them, ms", "First prompt, ms", "Times as fast"],
        [[indexing * 1000, first * 1000, indexing / first]],
        f"The median of {STARTS} new engines, each with an empty index folder. The embedding model"
        " is loaded already. Each must recall exactly what the engine that embedded them does.",
        faults,
    )


def removal(bench: Bench) -> Iterator[Table]:
    """A rewind and an erasure in a small index and in a large one."""
    rows: list[list[Cell]] = []
    for points in (bench.size(it, POINTS_PER_USER) for it in OTHER_POINTS):
        config = bench.config(f"beside-{len(rows)}")
        with create_engine(config, embed_model=KeywordEmbedding(size=384)) as engine:
            rows.append([points, *_removal_costs(bench, engine, points // POINTS_PER_USER)])
    yield Table(
        f"A removal by a user of {POINTS_PER_USER} messages",
        ["Other users' points", "Rewind, CPU ms", "Erasure, CPU ms"],
        rows,
        f"Medians of {REMOVALS}. Each counts the removal, the purge of the index, and what it then"
        " costs to copy in again the users who shared a shard. The vectors are made from hashed"
        " words, and are as large as the default model's.",
    )


def _removal_costs(bench: Bench, engine: Engine, count: int) -> list[float]:
    def load(user_id: str) -> None:
        bench.fill(engine, POINTS_PER_USER, user_id=user_id)
        engine.flush()
        engine.search("boat", user_id)

    def cpu_ms(work: Callable[[], object]) -> float:
        started = time.process_time()
        work()
        return (time.process_time() - started) * 1000

    def search_all() -> float:
        """How much longer each user's next search takes than the one after it, noise aside."""
        spent = [[cpu_ms(lambda: engine.search("x", it)) for _ in "12"] for it in everyone]  # noqa: B023
        return sum(first - second for first, second in spent if first > 2 * second)

    # The user comes first, and so shares a shard with others in both indexes.
    everyone = [USER, *(f"other-{number}" for number in range(count))]
    for user_id in everyone:
        load(user_id)
    rewinds, erasures = [], []
    for _ in range(bench.size(REMOVALS, 1)):
        session = engine.session(USER, "past-0")
        rewinds.append(cpu_ms(lambda: (session.rewind(), engine.flush())) + search_all())  # noqa: B023
        erasures.append(cpu_ms(lambda: (engine.erase(USER), engine.flush())) + search_all())
        load(USER)
    return [statistics.median(rewinds), statistics.median(erasures)]


def memory(bench: Bench) -> Iterator[Table]:
    """Memory must level off, since every cache is bounded."""
    yield users.memory(bench, bench.size(USERS, users.CHECKPOINTS))


def giant(bench: Bench) -> Iterator[Table]:
    """A user who alone is as large as the cache must not be evicted by the others."""
    size = bench.size(GIANT, SESSION_MESSAGES)
    config = bench.config("giant")
    engine = bench.enter_context(create_engine(config, embed_model=KeywordEmbedding(size=384)))
    bench.fill(engine, size, size // SESSION_MESSAGES)
    engine.flush()
    session, others = engine.session(USER, "new"), iter(range(10**9))

    def after_another_user() -> str:
        bench.fill(engine, 2, user_id=(user_id := f"other-{next(others)}"))
        engine.session(user_id).preview(bench.chatter.question())
        return bench.chatter.question()

    cases = [
        Case("Alone", session.preview, bench.chatter.question, keep=recalled_hits),
        Case("After another user's turn", session.preview, after_another_user, keep=recalled_hits),
    ]
    bench.race(cases, rounds=3, calls=10)
    yield Table(
        f"A prompt for a user of {size:,} messages",
        ["Situation", "ms"],
        [[case.name, case.ms] for case in cases],
        "Medians, with vectors made from hashed words.",
    )


def stored_bytes(bench: Bench) -> Iterator[Table]:
    """The same messages in a file store, with recall and without it."""
    size, rows = bench.size(2000, SESSION_MESSAGES), []
    for name, batch in (
        ("A turn at a time", 2),
        (f"{SESSION_MESSAGES} at a time", SESSION_MESSAGES),
    ):
        batches = [bench.chatter.messages(batch) for _ in range(size // batch)]
        sizes = []
        for enabled in (False, True):
            config = bench.config(f"bytes-{batch}-{enabled}", recall={"enabled": enabled})
            with create_engine(config) as engine:
                for number, messages in enumerate(batches):
                    engine.add(messages, USER, f"past-{number * batch // SESSION_MESSAGES}")
                    engine.recall.flush()
            files = Path(config["store"]["path"]).glob("*.sqlite3*")
            sizes.append(sum(file.stat().st_size for file in files))
        rows.append([name, (sizes[1] - sizes[0]) / size])
    yield Table(
        f"What vectors add to a file store of {size:,} messages",
        ["Embedded", "Bytes a passage"],
        rows,
        "With the default model, whose vectors have 384 dimensions. It counts whole files, so"
        " SQLite's own overhead is included.",
    )
