"""Everything besides a turn, at a usual size and at ten times that."""

import itertools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from llamamem import replay
from scripts.benchmark.bench import USER, Bench
from scripts.benchmark.report import Table
from scripts.benchmark.timing import Case, seconds_for

MESSAGES = 500
SHORT_SESSION = 10
MESSAGES_PER_OTHER_USER = 20


def at_two_sizes(bench: Bench) -> Iterator[Table]:
    usual = bench.size(MESSAGES, least=20)
    _Store(bench, "warm-up", 20).load()
    stores = [_Store(bench, f"size-{size}", size) for size in (usual, usual * 10)]
    figures = [store.load() for store in stores]
    cases = [store.repeatable() for store in stores]
    bench.race([case for pair in zip(*cases, strict=True) for case in pair], rounds=5, calls=1)
    for found, store, timed in zip(figures, stores, cases, strict=True):
        found |= {case.name: case.ms for case in timed} | store.rebuild_and_erase()
    small, large = figures
    yield Table(
        "Other features",
        ["Work", f"{usual:,} messages, ms", f"{usual * 10:,} messages, ms", "Ratio"],
        [[name, small[name], large[name], large[name] / small[name]] for name in small],
        "File store. Half of the user's messages are in one long session, and half in sessions of"
        f" {SHORT_SESSION}. For every {MESSAGES_PER_OTHER_USER} of them there is one other user."
        " Rows marked * are timed once, and the rest are medians. A ratio of 10 is linear.",
    )


class _Store:
    def __init__(self, bench: Bench, name: str, size: int) -> None:
        self._bench, self._engine = bench, bench.engine(name)
        self._transcript = _write_transcript(bench, bench.folder / f"{name}.jsonl", size)
        for number in range(size // MESSAGES_PER_OTHER_USER):
            bench.fill(self._engine, 2, user_id=f"other-{number}")
        self._engine.flush()

    def load(self) -> dict[str, float]:
        return _once({"Replay": self._replay, "Index what was replayed": self._engine.flush})

    def repeatable(self) -> list[Case]:
        engine, long = self._engine, self._engine.session(USER, "long")
        fork_ids = map("fork-{}".format, itertools.count())
        forks: list[Any] = []

        def drop_forks() -> None:
            while forks:
                forks.pop().reset()
            engine.flush()

        def add_turn() -> None:
            engine.add(self._bench.chatter.messages(2), USER, "long")
            engine.flush()

        def add_secret() -> str:
            engine.add([{"role": "user", "content": "My ferret has diabetes."}], USER, "pets")
            engine.flush()
            return "my ferret"

        def forget(about: str) -> None:
            if not engine.forget(USER, about).messages:
                raise RuntimeError("nothing was forgotten")

        return [
            Case("Forget a subject", forget, add_secret, engine.flush),
            Case("Replay again, adding nothing", lambda _: self._replay()),
            Case("Export", lambda _: engine.export(USER)),
            Case("List sessions", lambda _: engine.sessions(USER)),
            Case("List users", lambda _: engine.users()),
            Case("Read the long session", lambda _: long.chat_history),
            Case("Fork it", lambda it: forks.append(long.fork(it)), fork_ids.__next__, drop_forks),
            Case("Rewind it by a turn", lambda _: long.rewind(), add_turn, engine.flush),
            Case("Flush with nothing to do", lambda _: engine.flush()),
        ]

    def rebuild_and_erase(self) -> dict[str, float]:
        engine = self._engine
        return _once(
            {
                "Reindex": engine.reindex,
                "Erase a short session": lambda: engine.erase(USER, "short-0"),
                "Purge it from the index": engine.recall.purge,
                "Erase the user": lambda: engine.erase(USER),
                "Purge the user from the index": engine.recall.purge,
            }
        )

    def _replay(self) -> None:
        report = replay(self._engine, self._transcript)
        if report.problem_count:
            raise RuntimeError(f"replay met problems: {report.problems}")


def _once(steps: dict[str, Callable[[], object]]) -> dict[str, float]:
    return {f"{name} *": seconds_for(step) * 1000 for name, step in steps.items()}


def _write_transcript(bench: Bench, path: Path, size: int) -> Path:
    lengths = {f"short-{number}": SHORT_SESSION for number in range(size // 2 // SHORT_SESSION)}
    with path.open("w", encoding="utf-8") as file:
        for session_id, length in {**lengths, "long": size - sum(lengths.values())}.items():
            line = {"user_id": USER, "session_id": session_id}
            print(json.dumps({**line, "messages": bench.chatter.messages(length)}), file=file)
    return path
