"""Streams turns in many sessions at once, with whichever llamamem is in the working folder.

Arguments: a config as JSON, and the number of sessions. For each line on standard input it runs
one round, and prints its figures as JSON. It uses only what every release has.
"""

import asyncio
import gc
import json
import sys
import threading
import time

from llamamem import Engine, create_engine
from scripts.benchmark.chatter import Chatter
from scripts.benchmark.model_server import GO_ON, LONG_REPLY_WORDS
from scripts.benchmark.timing import longest_stall

TURNS = 2
# A line that asks for `gc.freeze()` before its round.
FREEZE = "freeze"
EARLIER_MESSAGES = 4


async def run_round(engine: Engine, chatter: Chatter, users: list[str]) -> dict[str, float]:
    """Every user takes a few turns. The CPU includes the background work that they cause."""
    threads = 0

    async def converse(user_id: str) -> None:
        nonlocal threads
        for _ in range(TURNS):
            reply = await engine.session(user_id).astream_chat(f"{chatter.question()} {GO_ON}")
            text = "".join([delta async for delta in reply.async_response_gen()])
            if len(text.split()) != LONG_REPLY_WORDS or reply.warnings:
                raise RuntimeError(f"a turn fell short: {reply.warnings or text}")
            threads = max(threads, threading.active_count())

    started = time.process_time()
    stall = await longest_stall(asyncio.gather(*map(converse, users)))
    if engine.config.recall.enabled:
        await asyncio.to_thread(engine.recall.flush)
    cpu = (time.process_time() - started) / (len(users) * TURNS)
    return {"cpu": cpu, "stall": stall, "threads": threads}


def main(config: str, sessions: str) -> None:
    chatter, users = Chatter(), [f"user-{number}" for number in range(int(sessions))]
    with create_engine(json.loads(config)) as engine, asyncio.Runner() as loop:
        for user_id in users:
            engine.add(chatter.messages(EARLIER_MESSAGES), user_id, "earlier")
        engine.flush()
        loop.run(run_round(engine, chatter, users[:1]))
        print("ready", flush=True)
        for line in sys.stdin:
            if line.strip() == FREEZE:
                gc.collect()
                gc.freeze()
            print(json.dumps(loop.run(run_round(engine, chatter, users))), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
