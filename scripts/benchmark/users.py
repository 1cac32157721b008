"""Memory while serving many users in turn, and start-up on a store of many users."""

import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

from llamamem import create_engine
from scripts.benchmark.bench import Bench
from scripts.benchmark.footprint import private_bytes, resident_bytes
from scripts.benchmark.recall import recalled_hits
from scripts.benchmark.report import Cell, Table
from scripts.benchmark.timing import Case

USERS = 10_000
FEW_USERS = 2
CHECKPOINTS = 10
QUESTION = "What is my policy number?"
HEAVY = {"llama_index", "openai", "qdrant_client", "qdrant_edge", "fastembed", "numpy", "redis"}
LIGHT_COMMANDS = {
    "`import llamamem`": ["-c", "import llamamem"],
    "`llamamem --help`": ["-m", "llamamem", "--help"],
}


def start_up(bench: Bench) -> Iterator[Table]:
    users = bench.size(USERS, least=CHECKPOINTS)
    _serve(bench, users)
    yield _start_up(bench, [FEW_USERS, users])


def memory(bench: Bench, users: int) -> Table:
    return Table(
        f"Memory while serving {users:,} users in turn",
        ["Users served", "Resident, MB", "Of that, not mapped files, MB"],
        _serve(bench, users),
        "Each user stores a turn, and then asks a question in a new session, which recalls it."
        " There is no language model.",
    )


def _serve(bench: Bench, users: int) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    with create_engine(bench.config(f"users-{users}")) as engine:
        for served in range(1, users + 1):
            user_id = f"user-{served}"
            turn = bench.chatter.messages(2)
            turn[0]["content"] = f"My policy number is P-{served}. {turn[0]['content']}"
            engine.add(turn, user_id, "past")
            recalled_hits(engine.session(user_id).preview(QUESTION))
            if served % max(1, users // CHECKPOINTS) == 0:
                rows.append([served, resident_bytes() / 1e6, private_bytes() / 1e6])
    return rows


def _start_up(bench: Bench, sizes: list[int]) -> Table:
    _serve(bench, FEW_USERS)
    url, ask = bench.model_server(), lambda: QUESTION

    def python(arguments: list[str]) -> str:
        done = subprocess.run(
            [sys.executable, *arguments], cwd=bench.folder, capture_output=True, timeout=300
        )
        if done.returncode:
            raise RuntimeError(f"{arguments} failed: {done.stderr.decode()}")
        return done.stderr.decode()

    def first_prompt(users: int, question: str) -> None:
        with create_engine(bench.config(f"users-{users}")) as engine:
            recalled_hits(engine.session("user-1", "new").preview(question))

    def command(name: str, users: int) -> list[str]:
        config = bench.folder / f"users-{users}.yaml"
        config.write_text(json.dumps(bench.config(f"users-{users}", url)), encoding="utf-8")
        return ["-m", "llamamem", name, ask(), "--user", "user-1", "--config", str(config)]

    cases = [Case(name, python, arguments.copy) for name, arguments in LIGHT_COMMANDS.items()]
    for name in ("chat", "search"):
        cases += [
            Case(f"`llamamem {name}`, {n:,} users", python, partial(command, name, n))
            for n in sizes
        ]
    cases += [
        Case(f"Open, first prompt and close, {n:,} users", partial(first_prompt, n), ask)
        for n in sizes
    ]
    bench.race(cases, rounds=3, calls=1)

    faults = []
    for name, arguments in LIGHT_COMMANDS.items():
        lines = python(["-X", "importtime", *arguments]).splitlines()
        if loaded := HEAVY & {line.rpartition("|")[2].strip() for line in lines}:
            faults.append(f"{name} loads {', '.join(sorted(loaded))}")
    return Table(
        "Start-up",
        ["Work", "ms"],
        [[case.name, case.ms] for case in cases],
        "Medians. Commands are whole processes, with the default config and an instant model. The"
        " last two rows are in a process that has its libraries and the embedding model loaded.",
        faults,
    )
