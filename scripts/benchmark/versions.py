"""This checkout beside the previous release, each in processes of its own."""

import io
import json
import os
import statistics
import subprocess
import sys
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from scripts.benchmark.bench import ROOT, USER, WINDOW_ONLY, Bench
from scripts.benchmark.model_server import LONG_REPLY_WORDS
from scripts.benchmark.report import Cell, Table
from scripts.benchmark.streaming_worker import FREEZE, TURNS
from scripts.benchmark.timing import Case

RELEASE = "671f6f3"
SESSIONS = 200
# The line that starts each round.
ROUNDS = ["", "", FREEZE]
WORD_SECONDS = 0.02
MESSAGES, SESSION_MESSAGES = 500, 50


@dataclass
class Version:
    """A copy of llamamem that new processes can run."""

    name: str
    folder: Path
    environment: dict[str, str]

    def start(self, *arguments: str) -> subprocess.Popen[str]:
        """Start Python in the folder, which puts this copy first on its path."""
        return subprocess.Popen(
            [sys.executable, *arguments],
            cwd=self.folder,
            env=self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, arguments: list[str]) -> str:
        """Run Python to its end, and return what it printed."""
        process = self.start(*arguments)
        output, _ = process.communicate(timeout=600)
        if process.returncode or "Nothing" in output:
            raise RuntimeError(f"{arguments} failed in {self.name}: {output}")
        return output


def streaming(bench: Bench) -> Iterator[Table]:
    url, sessions = bench.model_server(word_delay=WORD_SECONDS), bench.size(SESSIONS)
    versions, rows = _versions(bench), list[list[Cell]]()
    for title, sections in {"Default": {}, "Window only": WINDOW_ONLY}.items():
        configs = [bench.config(f"{title}-{it.name}", url, **sections) for it in versions]
        rounds = _stream_in_turn(versions, configs, sessions)
        cpu = [statistics.median(it["cpu"] for it in figures) * 1000 for figures in rounds]
        for version, figures, ms in zip(versions, rounds, cpu, strict=True):
            *stalls, frozen = (it["stall"] * 1000 for it in figures)
            threads = int(max(it["threads"] for it in figures))
            rows.append([title, version.name, ms, ms / cpu[0], max(stalls), frozen, threads])
    stall_columns = "Longest stall, ms", "After `gc.freeze()`, ms"
    yield Table(
        f"{sessions} sessions streaming at once",
        ["Config", "Version", "CPU for a turn, ms", "Times ours", *stall_columns, "Threads"],
        rows,
        f"`astream_chat` on a file. Each reply has {LONG_REPLY_WORDS} words,"
        f" {WORD_SECONDS * 1000:.0f} ms apart. In a round, all sessions start at the same moment"
        f" and take {TURNS} turns. CPU is the median of the rounds, and includes embedding the"
        " turns. The stall is that of the caller's event loop, in the worse of two rounds, and"
        " then in a third that follows `gc.freeze()`.",
    )


def _stream_in_turn(
    versions: list[Version], configs: list[dict[str, Any]], sessions: int
) -> list[list[dict[str, float]]]:
    """For each version, the figures of each round."""
    workers = [
        it.start("-m", "scripts.benchmark.streaming_worker", json.dumps(config), str(sessions))
        for it, config in zip(versions, configs, strict=True)
    ]
    figures: list[list[dict[str, float]]] = [[] for _ in workers]
    try:
        for worker in workers:
            _next_line(worker)
        for line in ROUNDS:
            for worker, found in zip(workers, figures, strict=True):
                print(line, file=worker.stdin, flush=True)
                found.append(json.loads(_next_line(worker)))
    finally:
        for worker in workers:
            worker.communicate()
    return figures


def _next_line(worker: subprocess.Popen[str]) -> str:
    if not (line := worker.stdout and worker.stdout.readline()):
        raise RuntimeError("a streaming worker failed")
    return line


def commands(bench: Bench) -> Iterator[Table]:
    url, versions, size = bench.model_server(), _versions(bench), bench.size(MESSAGES, least=100)
    transcript = bench.folder / "history.jsonl"
    with transcript.open("w", encoding="utf-8") as file:
        for number in range(size // SESSION_MESSAGES):
            messages = bench.chatter.messages(SESSION_MESSAGES)
            line = {"user_id": USER, "session_id": f"past-{number}", "messages": messages}
            print(json.dumps(line), file=file)
    arguments: dict[str, Callable[[], list[str]]] = {
        "`llamamem search`": lambda: ["search", bench.chatter.question(), "--user", USER],
        "`llamamem show`, a user": lambda: ["show", "--user", USER],
        "`llamamem show`, a session": lambda: ["show", "--user", USER, "--session", "past-0"],
        "`llamamem chat`, one turn": lambda: ["chat", bench.chatter.question(), "--user", USER],
    }

    def command(config: Path, make: Callable[[], list[str]]) -> list[str]:
        return ["-m", "llamamem", *make(), "--config", str(config)]

    cases: dict[str, list[Case]] = {name: [] for name in arguments}
    for version in versions:
        config = bench.folder / f"{version.name}.yaml"
        config.write_text(json.dumps(bench.config(f"store-{version.name}", url)), encoding="utf-8")
        version.run(command(config, lambda: ["replay", str(transcript)]))
        version.run(command(config, lambda: ["reindex"]))
        for name, make in arguments.items():
            cases[name].append(Case(name, version.run, partial(command, config, make)))
    bench.race([case for row in cases.values() for case in row], rounds=3, calls=1)
    yield Table(
        f"Commands, as whole processes, for a user of {size:,} messages",
        ["Command", *(f"{it.name}, ms" for it in versions), "Times ours"],
        [[name, *(it.ms for it in row), row[-1].ms / row[0].ms] for name, row in cases.items()],
        "Medians, with the default config, an instant model, and bytecode compiled beforehand.",
    )


def _versions(bench: Bench) -> list[Version]:
    """This checkout and, with peers, the release, which is unpacked from git."""
    environment = {
        **os.environ,
        "PYTHONPATH": str(ROOT),
        # Both get cached bytecode, as an installed package has, however this one was installed.
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(bench.folder / "bytecode"),
    }
    versions = [Version("llamamem", ROOT, environment)]
    if bench.with_peers:
        packed = subprocess.check_output(["git", "archive", RELEASE, "llamamem"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
            archive.extractall(folder := bench.folder / RELEASE)
        versions.append(Version(RELEASE, folder, environment))
    return versions
