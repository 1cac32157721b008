"""Measure summaries and facts. docs/summaries-and-facts.md has the figures.

python scripts/measure_background.py cost DATASET    prompt tokens a turn, with a scripted model
python scripts/measure_background.py sample CONFIG   what a real model makes of insurance_call.txt

DATASET is a gzipped file in the form that `llamamem eval` reads.
"""

import gzip
import json
import re
import sys
from itertools import count
from pathlib import Path
from typing import Any

from llamamem import create_engine
from llamamem.config import load_config
from llamamem.records.convert import to_message
from llamamem.records.message import split_turns
from llamamem.testing import ScriptedLLM, SentPrompt

TURNS = 200
SCRATCH: dict[str, Any] = {"store": {"type": "simple", "url": None}, "recall": {"enabled": False}}
WAYS = ("in bulk", "as its own sessions", "idle after every turn")
_OPENING_WORDS = re.compile(r'^\d+\. user.*?: "([A-Za-z ,!.]{20,80})[ ,!.]', re.MULTILINE)


class Wordy:
    """A model that fills every summary, and finds a new fact in one of `every` user messages.

    It finds none in a message that does not start with a few plain words.
    """

    def __init__(self, every: int) -> None:
        self._every, self._seen = every, count()

    def __call__(self, prompt: SentPrompt) -> str:
        """One reply that fits all three prompts."""
        said = _OPENING_WORDS.findall(prompt.messages[-1].content or "")
        facts = [
            {"quote": words, "fact": f"The user said: {words}", "person": "user", "kind": "other"}
            for words in said
            if self._every and next(self._seen) % self._every == 0
        ]
        sentence = "They talked about many things. "
        notes = {"summary": sentence * 6, "overall": sentence * 200, "title": "Many things"}
        return json.dumps({"facts": facts, "answer": "no", **notes})


def cost(dataset: str) -> None:
    """Print the lowest and highest cost among the conversations, for each way and rate of facts."""
    with gzip.open(dataset, "rt", encoding="utf-8") as lines:
        users = [json.loads(line) for line in lines]
    for way in WAYS:
        for every in (0, 5, 1):
            tokens, facts = zip(*(a_turn(user, way, every) for user in users), strict=True)
            rate = sum(facts) / len(facts)
            print(f"{way:22} {rate:.2f} facts a turn: {min(tokens):.0f} to {max(tokens):.0f}")


def a_turn(user: dict[str, Any], way: str, every: int) -> tuple[float, float]:
    """The prompt tokens and the facts for each turn of one conversation."""
    turns = [
        (session["session_id"] if way == "as its own sessions" else "one", turn)
        for session in user["sessions"]
        for turn in split_turns([to_message(message) for message in session["messages"]])
    ][:TURNS]
    config = SCRATCH | {"facts": {"idle": 3600}}
    with create_engine(config, llm=ScriptedLLM(background=Wordy(every))) as engine:
        for session_id, turn in turns:
            engine.add(turn, "user", session_id)
            if way == "idle after every turn":
                engine.flush()
        engine.flush()
        status, facts = engine.status(), engine.facts("user")
    tokens = status.summaries.prompt_tokens + status.facts.prompt_tokens
    return tokens / len(turns), len(facts) / len(turns)


def sample(config: str) -> None:
    """Print the title, summaries and facts that the config's model writes for one call."""
    path = Path(__file__).with_name("insurance_call.txt")
    lines = path.read_text(encoding="utf-8").splitlines()
    roles, when = {"U": "user", "A": "assistant"}, "2024-03-12T10:00:00Z"
    messages = [{"role": roles[line[0]], "content": line[3:], "timestamp": when} for line in lines]
    with create_engine(load_config(config).with_changes(**SCRATCH)) as engine:
        engine.add(messages, "priya")
        engine.flush()
        print(f"title: {engine.sessions('priya')[0].title}")
        for summary in engine.session("priya").summaries():
            print(f"summary: {summary.text}")
        for fact in engine.facts("priya", history=True):
            state = "superseded" if fact.superseded_by else "standing" if fact.standing else ""
            print(f"{state:10} [{fact.topic}] {fact.statement}")
        print(engine.status())


if __name__ == "__main__":
    {"cost": cost, "sample": sample}[sys.argv[1]](sys.argv[2])
