"""Times a turn with recall on the file store, with and without `privacy.key`, turn about.

python scripts/measure_encryption.py [TURNS]
"""

import random
import sys
import time
from contextlib import ExitStack
from statistics import median
from tempfile import TemporaryDirectory

from llamamem import create_engine, new_key
from llamamem.testing import ScriptedLLM

HISTORY = 1000
THINGS = ["claim", "roof", "premium", "car", "holiday", "pension", "dentist", "mortgage", "garden"]
DOINGS = ["ask about", "pay for", "cancel", "plan", "compare offers for", "complain about"]


def line(chance: random.Random) -> str:
    """Something that a customer might say."""
    doing, thing, other = chance.choice(DOINGS), *chance.sample(THINGS, 2)
    return f"I want to {doing} my {thing} before the {other}, for about ${chance.randrange(9000)}."


def main(turns: int = 300) -> None:
    chance = random.Random(1)
    history = [
        {"role": ("user", "assistant")[n % 2], "content": line(chance)} for n in range(HISTORY)
    ]
    with ExitStack() as stack:
        engines = {}
        for name, key in (("plain", None), ("encrypted", new_key())):
            config = {name: {"enabled": False} for name in ("summaries", "facts")}
            config |= {"store": {"path": stack.enter_context(TemporaryDirectory())}}
            config |= {"privacy": {"key": key}}
            engines[name] = stack.enter_context(create_engine(config, llm=ScriptedLLM()))
            engines[name].add(history, "dana", "earlier")
            engines[name].flush()
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in engines}
        for _ in range(turns):
            question = line(chance)
            for name in chance.sample(sorted(engines), 2):
                wall, cpu = time.perf_counter(), time.process_time()
                reply = engines[name].session("dana", "now").chat(question)
                times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
                assert reply.explanation.recalled.hits
    for index, clock in enumerate(("wall", "CPU")):
        plain, encrypted = (median(it[index] for it in times[name]) * 1000 for name in times)
        print(
            f"{clock}: {plain:.2f} ms, encrypted {encrypted:.2f} ms, {encrypted / plain - 1:+.1%}"
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
