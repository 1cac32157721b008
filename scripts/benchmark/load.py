"""Many async sessions at once against a slow model, checked afterwards for losses and leaks."""

import asyncio
import json
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from urllib.request import urlopen

import numpy as np

from llamamem import Engine
from scripts.benchmark.bench import Bench
from scripts.benchmark.chatter import Chatter
from scripts.benchmark.model_server import tag
from scripts.benchmark.report import Cell, Table
from scripts.benchmark.timing import longest_stall

SESSIONS = 200
SECONDS = 15
MODEL_SECONDS = 0.2
TURN_TIMEOUT_SECONDS = 120
# Enough that every turn has something to recall, and that summaries fall due within the run.
SEEDED = {"earlier": 4, "default": 20}


@dataclass
class Load:
    chatter: Chatter
    # For each owner, the texts that their live session must hold.
    said: dict[int, list[str]] = field(default_factory=dict)
    latencies: list[float] = field(default_factory=list)
    errors: Counter[str] = field(default_factory=Counter)
    wrong_replies: int = 0
    with_warnings: int = 0
    longest_stall: float = 0

    def seed(self, engine: Engine, owner: int) -> None:
        for session_id, count in SEEDED.items():
            messages = self.chatter.messages(count)
            for message in messages:
                message["content"] += f" {tag(owner, 0)}"
            engine.add(messages, str(owner), session_id)
        self.said[owner] = [message["content"] for message in messages]

    async def run(self, engine: Engine, seconds: float) -> None:
        end = time.monotonic() + seconds
        talks = asyncio.gather(*(self._talk(engine, owner, end) for owner in self.said))
        self.longest_stall = await longest_stall(talks)

    def damaged_sessions(self, engine: Engine) -> int:
        return sum(
            [message.text for message in engine.session(str(owner)).messages()] != said
            for owner, said in self.said.items()
        )

    async def _talk(self, engine: Engine, owner: int, end: float) -> None:
        session, said = engine.session(str(owner)), self.said[owner]
        while (started := time.monotonic()) < end:
            mark = tag(owner, len(said))
            question = f"{self.chatter.question()} {mark}"
            try:
                reply = await asyncio.wait_for(session.achat(question), TURN_TIMEOUT_SECONDS)
            except Exception as error:
                self.errors[f"{type(error).__name__}: {error}"] += 1
                await asyncio.sleep(MODEL_SECONDS)
                continue
            self.latencies.append(time.monotonic() - started)
            said += [question, reply.response]
            self.wrong_replies += not reply.response.endswith(mark)
            self.with_warnings += bool(reply.warnings)


def on_file(bench: Bench) -> Iterator[Table]:
    yield _load(bench, "a file", {})


def on_redis(bench: Bench) -> Iterator[Table]:
    yield _load(bench, "Redis", {"type": "redis", "url": bench.redis_server()})


def on_postgres(bench: Bench) -> Iterator[Table]:
    yield _load(bench, "Postgres", {"type": "postgres", "url": bench.postgres_server()})


def _load(bench: Bench, name: str, store: dict[str, str]) -> Table:
    url, load = bench.model_server(MODEL_SECONDS), Load(bench.chatter)
    sessions, seconds = bench.size(SESSIONS), bench.size(SECONDS, least=1)
    with bench.engine("load", store=store) as engine:
        for owner in range(sessions):
            load.seed(engine, owner)
        engine.flush()

    with bench.engine("load", url, store=store) as engine:
        engine.session("warm-up").chat(bench.chatter.question())
        started, cpu_started = time.monotonic(), time.process_time()
        bench.loop.run(load.run(engine, seconds))
        elapsed, cpu = time.monotonic() - started, time.process_time() - cpu_started
        status = engine.status()
    with bench.engine("load", store=store) as engine:
        damaged = load.damaged_sessions(engine)
    with urlopen(url, timeout=10) as response:
        crossed = json.load(response)["crossed"]

    turns = len(load.latencies)
    if not turns:
        raise RuntimeError(f"no turn succeeded: {load.errors}")
    p50, p99 = map(float, np.percentile(load.latencies, [50, 99]) * 1000)
    wrong = {
        "Errors": load.errors.total(),
        "Sessions with a lost, extra or changed message": damaged,
        "Prompts with two users' words": crossed,
        "Replies to another question": load.wrong_replies,
        "Failed batches of summaries and facts": len(
            status.summaries.failures + status.facts.failures
        ),
    }
    figures: dict[str, Cell] = {
        "Turns": turns,
        "Turns a second": turns / elapsed,
        "p50, ms": p50,
        "p99, ms": p99,
        "Longest stall of the event loop, ms": load.longest_stall * 1000,
        "CPU per turn, background work included, ms": cpu / turns * 1000,
        "Turns whose recall gave a warning": load.with_warnings,
        "Model calls for summaries": status.summaries.calls,
        "Model calls for facts": status.facts.calls,
        "Sessions still waiting for a summary": status.summaries.pending,
        **wrong,
    }
    return Table(
        f"Load on {name}: {sessions} async sessions for {seconds} s",
        ["Figure", "Value"],
        [list(row) for row in figures.items()],
        f"The default config, and a model that takes {MODEL_SECONDS * 1000:.0f} ms. Each session"
        " asks again as soon as it is answered, so latency includes the wait for a core. The model"
        " checks every prompt for other users' tags, and a new engine reads every session back.",
        [f"{what}: {count}" for what, count in [*wrong.items(), *load.errors.items()] if count],
    )
