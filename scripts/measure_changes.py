"""Measure how a real model keeps facts true: python scripts/measure_changes.py CONFIG PAIRS

PAIRS is JSON Lines, each with what a user said `earlier`, what they said `later`, and whether the
later statement `replaces` the earlier. Each statement is stored in its own session of a new user,
months apart. A pair is right if the earlier statement gave a fact, and its facts are still current
exactly when they should be. Nothing is written to the config's store.
"""

import json
import sys
from collections import Counter
from pathlib import Path

from llamamem import Engine, create_engine
from llamamem.config import load_config

DATES = {"earlier": "2024-01-15T10:00:00Z", "later": "2024-06-15T10:00:00Z"}


def outcome(engine: Engine, user_id: str, pair: dict[str, str]) -> str:
    """What became of the earlier statement's facts."""
    for session_id, date in DATES.items():
        message = {"role": "user", "content": pair[session_id], "timestamp": date}
        engine.add([message], user_id, session_id)
        engine.flush()
    facts = [fact for fact in engine.facts(user_id, history=True) if fact.session_id == "earlier"]
    retired = [fact.superseded_by is not None for fact in facts]
    if not facts:
        return "no fact"
    return "retired" if all(retired) else "partly retired" if any(retired) else "kept"


def main(config: str, pairs_path: str) -> None:
    """Print each pair that went wrong, then the totals."""
    lines = Path(pairs_path).read_text(encoding="utf-8").splitlines()
    scratch = load_config(config).with_changes(
        store={"type": "simple", "url": None}, recall={"enabled": False}
    )
    changes: Counter[str] = Counter()
    additions: Counter[str] = Counter()
    with create_engine(scratch) as engine:
        for number, pair in enumerate(map(json.loads, lines)):
            found = outcome(engine, f"user-{number}", pair)
            (changes if pair["replaces"] else additions)[found] += 1
            if found != ("retired" if pair["replaces"] else "kept"):
                print(f"{found}: {pair['earlier']} / {pair['later']}", flush=True)
    lost = additions["retired"] + additions["partly retired"]
    print(f"Changes applied: {changes['retired']} of {changes.total()}")
    print(f"True facts retired: {lost} of {additions.total()}")
    print(f"Earlier statements that gave no fact: {(changes + additions)['no fact']}")


if __name__ == "__main__":
    main(*sys.argv[1:])
