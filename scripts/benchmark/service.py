"""What the HTTP service adds to a call of `engine.context`, and how fast it finds a user."""

import http.client
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

from scripts.benchmark.bench import ROOT, USER, WINDOW_ONLY, Bench
from scripts.benchmark.report import Table
from scripts.benchmark.timing import Case, seconds_for

MESSAGES = 2000
USERS = 100_000
TOKEN = "benchmark"

type Ask = Callable[..., Any]


def context(bench: Bench) -> Iterator[Table]:
    size, engine = bench.size(MESSAGES, least=40), bench.engine("service")
    bench.fill(engine, size, sessions=10)
    engine.flush()
    path = f"/v1/users/{USER}/sessions/past-0/context"

    def question() -> str:
        return str(bench.chatter.messages(2)[0]["content"])

    def served(name: str, workers: int) -> Case:
        ask = _serve(bench, bench.config("service"), workers)
        return Case(name, lambda text: ask("POST", path, {"question": text}), question)

    cases = [
        Case("Python", lambda text: engine.context(text, USER, "past-0").messages, question),
        served("HTTP, one worker", 1),
        served("HTTP, two workers", 2),
    ]
    bench.race(cases)
    yield Table(
        "Context over HTTP",
        ["Call", "Median, ms", "More than Python, ms"],
        [[case.name, case.ms, case.ms - cases[0].ms] for case in cases],
        f"File store, {size:,} messages, a full window, and a new question each time. The client"
        " keeps its loopback connection open, and parses the JSON.",
    )


def finding_users(bench: Bench) -> Iterator[Table]:
    count, engine = bench.size(USERS), bench.engine("customers", **WINDOW_ONLY)
    for number in range(count):
        engine.add([{"role": "user", "content": "Hello"}], f"customer-{number}")
    ask = _serve(bench, bench.config("customers", **WINDOW_ONLY), 1)
    first = seconds_for(ask, "GET", "/v1/users") * 1000
    later = Case("Later searches", lambda _: ask("GET", "/v1/users?q=r-1"))
    bench.race([later], rounds=3)
    yield Table(
        f"Finding one of {count:,} users",
        ["Request", "ms"],
        [["The first, which lists them all", first], [later.name, later.ms]],
        "File store. The listing is kept for 30 seconds.",
    )


def _serve(bench: Bench, config: dict[str, Any], workers: int) -> Ask:
    """Starts `llamamem serve`, and returns a function that sends it a request."""
    from tests.servers import free_port, wait_until

    port = free_port()
    settings, log = bench.folder / f"{port}.yaml", bench.folder / f"{port}.log"
    settings.write_text(json.dumps(config))
    options = ["--config", str(settings), "--port", str(port), "--workers", str(workers)]
    output = bench.enter_context(log.open("w"))
    server = subprocess.Popen(
        [sys.executable, "-m", "llamamem", "serve", *options],
        cwd=ROOT,
        env={**os.environ, "LLAMAMEM_TOKEN": TOKEN},
        stdout=output,
        stderr=output,
    )
    bench.enter_context(server)
    bench.callback(server.terminate)
    wait_until(lambda: log.read_text().count("startup complete") == workers, 300)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    bench.callback(connection.close)
    headers = {"authorization": f"Bearer {TOKEN}", "content-type": "application/json"}

    def send(method: str, path: str, body: object = None) -> Any:
        connection.request(method, path, body and json.dumps(body).encode(), headers)
        response = connection.getresponse()
        assert response.status == 200, response.read()
        return json.loads(response.read())

    def ask(*request: Any) -> Any:
        try:
            return send(*request)
        except ConnectionError:  # The server closes a connection that has been idle.
            connection.close()
            return send(*request)

    return ask
