"""Kill processes with SIGKILL in the middle of whole turns, and count the harm.

Three workers at a time answer the same queue of requests, each with its `turn_id`, so they overlap
and take over from each other. Every turn calls a tool that pays. Meanwhile they also chat with a
second user, whose secrets the model repeats, and whom an eraser erases over and over.

Needs Redis and Postgres installed, and the `dev` extra.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import re
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from multiprocessing.synchronize import Semaphore
from pathlib import Path

from llamamem import Engine, ErasedError, create_engine
from llamamem.agent.call_runner import UNKNOWN_OUTCOME
from llamamem.records.message import split_turns
from llamamem.repository import leases
from llamamem.testing import ScriptedLLM, call

WORKERS = 3
SESSIONS = 5
FORK = multiprocessing.get_context("fork")
WINDOW_ONLY = {name: {"enabled": False} for name in ("recall", "summaries", "facts")}


def note(file: Path, line: object) -> None:
    with file.open("ab", buffering=0) as output:
        output.write(f"{line}\n".encode())


def notes(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []


def padding(request: str) -> str:
    """From a few bytes to several pages, so that kills land in all kinds of write."""
    return " word" * random.Random(request).choice([1, 30, 30, 1000])


async def model(prompt):
    last = prompt.messages[-1]
    if last.role == "tool":
        return f"Told: {last.content}"
    if request := re.search(r"Pay (\d+)", last.content):
        return call("pay", request=request[1])
    return " ".join(["Known:", *sorted(set(re.findall(r"secret\d+", prompt.text)))])


def open_engine(store: dict, folder: Path) -> Engine:
    def pay(request: str) -> str:
        time.sleep(0.003)
        note(folder / "payments", request)
        time.sleep(0.003)
        return f"paid {request}"

    return create_engine(
        {**WINDOW_ONLY, "store": store}, llm=ScriptedLLM(default=model), tools=[pay]
    )


def ask(engine: Engine, request: int) -> None:
    session = engine.session("payer", str(request % SESSIONS))
    session.chat(f"Pay {request}{padding(str(request))}", turn_id=f"r{request}")


def work(store: dict, folder: Path, offset: int, working: Semaphore) -> None:
    """Two workers ask for the same requests, and the third for others in the same sessions."""

    def gossip() -> None:
        while True:
            with suppress(ErasedError):
                engine.session("leaver").chat("What do you know?")
            time.sleep(0.005)

    engine = open_engine(store, folder)
    threading.Thread(target=gossip, daemon=True).start()
    done = set(map(int, notes(folder / "acknowledged")))
    requests = (it for it in itertools.count(offset, 2) if it not in done)
    for number, request in enumerate(requests):
        note(folder / "asked", request)
        ask(engine, request)
        note(folder / "acknowledged", request)
        if number == 0:
            working.release()


def erase(store: dict, folder: Path) -> None:
    """Each secret is told once, so any that is found after its erasure has come back."""
    engine, rng = open_engine(store, folder), random.Random(0)
    for number in itertools.count():
        engine.add([{"role": "user", "content": f"secret{number}"}], "leaver")
        time.sleep(rng.uniform(0, 0.03))
        engine.erase("leaver")
        engine.add([{"role": "user", "content": "Hello again"}], "leaver", "later")
        time.sleep(0.03)
        note(
            folder / "erasures", len(re.findall(r"secret\d+", json.dumps(engine.export("leaver"))))
        )


def kill_workers(store: dict, kills: int, folder: Path) -> None:
    rng = random.Random(0)
    for first in range(0, kills, WORKERS):
        working = FORK.Semaphore(0)
        offsets = [0, 0, 1][: kills - first]
        workers = [FORK.Process(target=work, args=(store, folder, it, working)) for it in offsets]
        for worker in workers:
            worker.start()
        all_working = all(working.acquire(timeout=120) for _ in workers)
        for worker in rng.sample(workers, len(workers)):
            time.sleep(rng.uniform(0, 0.04))
            worker.kill()
        for worker in workers:
            worker.join()
            if not all_working or worker.exitcode != -signal.SIGKILL:
                sys.exit("a worker failed before it was killed")


def audit(engine: Engine, folder: Path) -> tuple[dict[str, int], dict[str, int]]:
    """What happened, and the harm. Requests that got no answer are asked once more first."""
    acknowledged, asked = set(notes(folder / "acknowledged")), set(notes(folder / "asked"))
    for request in asked - acknowledged:
        ask(engine, int(request))
    payments, stored, torn, unknown = Counter(notes(folder / "payments")), Counter(), 0, 0
    for number in range(SESSIONS):
        for turn in split_turns(engine.session("payer", str(number)).messages()):
            request, said = turn[0].text.split()[1], [message.text for message in turn]
            stored[request] += 1
            replies = [it for it in said if it.startswith("Told: ")]
            results, paid = [it for it in said[2:] if it not in replies], f"paid {request}"
            unknown += UNKNOWN_OUTCOME in results
            # A worker that was taken for dead may still add the real result.
            torn += not (
                said[:2] == [f"Pay {request}{padding(request)}", ""]
                and sorted(results) in ([paid], [UNKNOWN_OUTCOME], [UNKNOWN_OUTCOME, paid])
                and len(replies) == 1
                and (paid not in results or payments[request])
            )
    erasures = list(map(int, notes(folder / "erasures")))
    happened = {"turns": len(asked), "unknown_outcomes": unknown, "erasures": len(erasures)}
    return happened, {
        "lost": len(asked - stored.keys()),
        "torn": torn + sum(copies > 1 for copies in stored.values()),
        "double_payments": sum(times > 1 for times in payments.values()),
        "erased_words_found": sum(erasures),
    }


def survives(store: dict, kills: int) -> bool:
    with tempfile.TemporaryDirectory() as name:
        folder, store = Path(name), {**store, "path": f"{name}/store"}
        with open_engine(store, folder) as engine:  # Children inherit the loaded libraries.
            engine.session("warm-up").chat("Hello", tools=[])
        eraser = FORK.Process(target=erase, args=(store, folder))
        eraser.start()
        try:
            kill_workers(store, kills, folder)
            if not eraser.is_alive():
                sys.exit("the eraser failed")
        finally:
            eraser.kill()
        with open_engine(store, folder) as engine:
            happened, harm = audit(engine, folder)
    counts = {"kills": kills, **happened, **harm}
    print(f"{store['type']:9}", *(f"{name}={n}" for name, n in counts.items()), flush=True)
    return not any(harm.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000, help="for each store")
    kills = parser.parse_args().kills
    # With the real waits a run would take hours. Short ones also take live workers for dead.
    leases.BEAT_SECONDS, leases.SILENCE_SECONDS = 0.03, 0.15

    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.servers import PostgresServer, RedisServer

    with RedisServer("appendonly yes", "appendfsync always") as redis, PostgresServer() as postgres:
        servers = {"redis": redis, "postgres": postgres}
        stores = [{"type": kind, "url": server.url} for kind, server in servers.items()]
        results = [survives(store, kills) for store in [{"type": "file"}, *stores]]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
