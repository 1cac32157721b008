"""What a section works with: sizes, text, engines and servers, all closed at its end."""

import asyncio
import math
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from llamamem import Engine, create_engine
from scripts.benchmark.chatter import Chatter
from scripts.benchmark.timing import Case, race

ROOT = Path(__file__).parents[2]
USER = "alex"
WINDOW_ONLY = {name: {"enabled": False} for name in ("recall", "summaries", "facts")}


class Bench(ExitStack):
    def __init__(self, folder: Path, divisor: int, with_peers: bool) -> None:
        super().__init__()
        self.folder, self.with_peers, self._divisor = folder, with_peers, divisor
        self.chatter = Chatter()
        self.loop = self.enter_context(asyncio.Runner())

    def size(self, full: int, least: int = 2) -> int:
        return max(least, full // self._divisor)

    def race(
        self, cases: Sequence[Case], rounds: int = 10, calls: int = 20, budget: float = math.inf
    ) -> None:
        """A smaller run shrinks both the rounds and the calls."""
        shrink = math.sqrt(self._divisor)
        race(cases, math.ceil(rounds / shrink), math.ceil(calls / shrink), budget, self.loop)

    def config(self, name: str, model_url: str | None = None, **sections: Any) -> dict[str, Any]:
        """The defaults, in the folder `name`. With no `model_url` there is no language model."""
        llm = {"base_url": model_url, "api_key": "none"} if model_url else None
        store = {"path": str(self.folder / name), **sections.pop("store", {})}
        return {"llm": llm, "store": store, **sections}

    def engine(self, name: str, model_url: str | None = None, **sections: Any) -> Engine:
        return self.enter_context(create_engine(self.config(name, model_url, **sections)))

    def fill(self, engine: Engine, messages: int, sessions: int = 1, user_id: str = USER) -> None:
        for number in range(sessions):
            engine.add(self.chatter.messages(messages // sessions), user_id, f"past-{number}")

    def model_server(self, delay: float = 0, word_delay: float = 0) -> str:
        """The URL of a model in a process of its own, which ends when its input closes."""
        command = [sys.executable, "-m", "scripts.benchmark.model_server"]
        command += [str(delay), str(word_delay)]
        pipe = subprocess.PIPE
        server = self.enter_context(subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe))
        assert server.stdout
        return f"http://127.0.0.1:{int(server.stdout.readline())}/v1"

    def redis_server(self) -> str:
        from tests.servers import RedisServer

        return str(self.enter_context(RedisServer()).url)

    def postgres_server(self) -> str:
        from tests.servers import PostgresServer

        return str(self.enter_context(PostgresServer()).url)
