"""What background work costs: on an idle store, in a flush, and under load."""

import asyncio
import json
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from pydantic import PrivateAttr

from llamamem import Engine, create_engine, replay
from llamamem.stores.contract import Head, Read, Slice, Version, Write
from llamamem.stores.sqlite import FileStore
from llamamem.testing import ScriptedLLM
from llamamem.testing.llm import SentPrompt
from scripts.benchmark.bench import Bench
from scripts.benchmark.report import Cell, Table

USERS = 100_000
IDLE_SECONDS = 600
FLUSHED_SESSIONS = (100, 400, 800, 20_000)
# Each fact is compared with the user's others, so one user's flush stops at this size.
MAX_SESSIONS_OF_ONE_USER = 800
BUSY_SESSIONS = 300
BUSY_SECONDS = 90
MODEL_SECONDS = 2.0
# Long replies, so that each session outgrows its window early in the run.
RESPONSES_PER_REPLY = 10
NO_RECALL = {"enabled": False}


class CountingStore(FileStore):
    """Counts calls to the four methods."""

    _calls: list[None] = PrivateAttr(default_factory=list)

    @property
    def calls(self) -> int:
        return len(self._calls)

    def read(self, user: str, reads: Sequence[Read]) -> list[Slice]:
        self._calls.append(None)
        return super().read(user, reads)

    def commit(self, user: str, writes: Sequence[Write]) -> list[Version]:
        self._calls.append(None)
        return super().commit(user, writes)

    def lists(self, user: str) -> dict[str, Head]:
        self._calls.append(None)
        return super().lists(user)

    def users(self) -> list[str]:
        self._calls.append(None)
        return super().users()


def idle(bench: Bench) -> Iterator[Table]:
    users, seconds = bench.size(USERS), bench.size(IDLE_SECONDS, least=1)
    config = bench.config("idle", store={"ttl": "30d"})
    transcript = bench.folder / "users.jsonl"
    with transcript.open("w", encoding="utf-8") as file:
        for number in range(users):
            line = {"user_id": f"user-{number}", "messages": bench.chatter.messages(2)}
            print(json.dumps(line), file=file)
    with create_engine({**config, "recall": NO_RECALL}) as engine:
        replay(engine, transcript)

    store = CountingStore(Path(config["store"]["path"]))
    bench.callback(store.close)
    with create_engine(config, llm=ScriptedLLM(), store=store) as engine:
        time.sleep(seconds)
        rows: list[list[Cell]] = [[f"Idle for its first {seconds} s", store.calls, ""]]
        calls, started = store.calls, time.perf_counter()
        engine.status()
        rows.append(["`status()`", store.calls - calls, (time.perf_counter() - started) * 1000])
    yield Table(
        f"A new engine on {users:,} users",
        ["Work", "Store calls", "ms"],
        rows,
        "The file store, a model and a `ttl` of 30 days. Each user has one replayed turn, and"
        " nothing is pending.",
    )


def flush(bench: Bench) -> Iterator[Table]:
    rows: list[list[Cell]] = []
    faults = []
    for full in FLUSHED_SESSIONS:
        sessions = bench.size(full)
        row: list[Cell] = [sessions]
        for users in (sessions, 1):
            if users == 1 and full > MAX_SESSIONS_OF_ONE_USER:
                row.append("")
                continue
            seconds, facts = _flush(bench, f"flush-{full}-{users}", sessions, users)
            row.append(seconds / sessions * 1000)
            if facts != sessions:
                faults.append(f"{sessions} sessions of {users} users gave {facts} facts")
        rows.append(row)
    yield Table(
        "Flushing sessions that hold a fact each",
        ["Sessions", "CPU for each, a user each, ms", "CPU for each, all of one user, ms"],
        rows,
        "The file store, an instant model in the same process, and no recall.",
        faults,
    )


def _flush(bench: Bench, name: str, sessions: int, users: int) -> tuple[float, int]:
    async def note_the_policy(prompt: SentPrompt) -> dict[str, object]:
        number = re.findall(r"I hold policy (\d+)", prompt.text)[-1]
        fact = {"fact": f"The user holds policy {number}.", "topic": f"policy {number}"}
        claim = {"message": 1, "quote": f"I hold policy {number}", **fact}
        return {"facts": [claim], "summary": "They talked.", "overall": "They talked."}

    config = bench.config(name, recall=NO_RECALL)
    with create_engine(config) as engine:
        for number in range(sessions):
            said = {"role": "user", "content": f"I hold policy {10_000 + number}"}
            engine.add([said], f"user-{number % users}", f"session-{number}")
    with create_engine(config, llm=ScriptedLLM(background=note_the_policy)) as engine:
        started = time.process_time()
        engine.flush()
        seconds = time.process_time() - started
        return seconds, sum(len(engine.facts(user_id, history=True)) for user_id in engine.users())


def keeping_up(bench: Bench) -> Iterator[Table]:
    sessions, seconds = bench.size(BUSY_SESSIONS), bench.size(BUSY_SECONDS, least=30)
    past_the_window: list[bool] = []  # For each such prompt: whether it had a summary.
    running, peak = 0, 0

    async def reply(prompt: SentPrompt) -> str:
        if "Turn 0." not in prompt:
            past_the_window.append("<conversation_summary>" in prompt)
        await asyncio.sleep(MODEL_SECONDS)
        return " ".join(bench.chatter.response() for _ in range(RESPONSES_PER_REPLY))

    async def distill(prompt: SentPrompt) -> dict[str, object]:
        nonlocal running, peak
        running += 1
        peak = max(peak, running)
        await asyncio.sleep(MODEL_SECONDS)
        running -= 1
        return {"facts": [], "summary": "They talked.", "overall": "They talked."}

    async def talk(engine: Engine, user_id: str, end: float) -> int:
        session, turns = engine.session(user_id), 0
        while time.monotonic() < end:
            await session.achat(f"Turn {turns}. {bench.chatter.question()}")
            turns += 1
        return turns

    async def talk_at_once(engine: Engine) -> list[int]:
        end = time.monotonic() + seconds
        return await asyncio.gather(*(talk(engine, f"user-{n}", end) for n in range(sessions)))

    llm = ScriptedLLM(default=reply, background=distill)
    with create_engine(bench.config("busy", recall=NO_RECALL), llm=llm) as engine:
        turns = sum(bench.loop.run(talk_at_once(engine)))
        status = engine.status()
    yield Table(
        f"{sessions} busy sessions for {seconds} s, on a model that takes {MODEL_SECONDS:g} s",
        ["Figure", "Value"],
        [
            ["Turns", turns],
            ["Prompts whose first turn had left the window", len(past_the_window)],
            ["Of those, with no summary", past_the_window.count(False)],
            ["Calls for summaries", status.summaries.calls],
            ["Calls for facts", status.facts.calls],
            ["Most background calls at once", peak],
        ],
        "The file store, the default window and concurrency, and no recall. Each session asks again"
        " as soon as it is answered.",
        [] if past_the_window else ["no session outgrew its window, so the run shows nothing"],
    )
