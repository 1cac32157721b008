"""How fast transcripts load into the file store, and in how much memory."""

import csv
import json
import random
import resource
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import Any

from llamamem import replay
from scripts.benchmark.bench import USER, Bench
from scripts.benchmark.report import Cell, Table
from scripts.benchmark.timing import seconds_for

ROLES = ("user", "assistant")
WORDS = "my the a claim policy is was for car repair, when will you pay deductible? thanks. it on"
# The format, the megabytes, and the messages in each conversation.
type Input = tuple[str, int, int]


def short_and_long(bench: Bench) -> Iterator[Table]:
    yield _load_all(
        bench, [("JSONL", 20, 2), ("JSONL", 10, 20), ("ChatGPT", 10, 20), ("CSV", 10, 20)]
    )


def large_files(bench: Bench) -> Iterator[Table]:
    yield _load_all(bench, [("JSONL", 500, 20), ("ChatGPT", 200, 20)])


def _load_all(bench: Bench, inputs: list[Input]) -> Table:
    return Table(
        "Replay",
        ["Format", "MB", "Messages a conversation", "Messages", "A second", "Peak memory, MB"],
        [_load(bench, f"replay-{number}", given) for number, given in enumerate(inputs)],
        "Messages of 50 words on average, into the file store, with recall off. Each is timed once."
        " Peak memory is the whole process's so far.",
    )


def _load(bench: Bench, name: str, given: Input) -> list[Cell]:
    kind, megabytes, length = given
    path, size, added = bench.folder / f"{name}.txt", bench.size(megabytes * 10**6), []
    _generate(path, kind, size, length)
    with bench.engine(name, recall={"enabled": False}) as engine:
        bench.fill(engine, 2, user_id="warm-up")
        seconds = seconds_for(lambda: added.append(replay(engine, path, user_id=USER).added))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    return [kind, size / 1e6, length, added[0], added[0] / seconds, peak]


def _generate(path: Path, kind: str, size: int, length: int) -> None:
    choose, words, number = random.Random(0).choices, WORDS.split(), 0
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < size:
            texts = [" ".join(choose(words, k=(20, 80)[index % 2])) for index in range(length)]
            if kind == "ChatGPT":
                file.write(("," if number else "[") + json.dumps(_as_chatgpt(texts, number)))
            elif kind == "CSV":
                file.write("" if number else "session_id,question,answer\n")
                csv.writer(file).writerows((number, *it) for it in batched(texts, 2, strict=True))
            else:
                messages = [{"role": ROLES[at % 2], "content": it} for at, it in enumerate(texts)]
                file.write(json.dumps({"messages": messages}) + "\n")
            number += 1
        file.write("]" if kind == "ChatGPT" else "")


def _as_chatgpt(texts: list[str], number: int) -> dict[str, Any]:
    def node(index: int, text: str) -> dict[str, Any]:
        message = {
            "author": {"role": ROLES[index % 2], "name": None, "metadata": {}},
            "create_time": 1.7e9 + number * 100 + index,
            "content": {"content_type": "text", "parts": [text]},
            "status": "finished_successfully",
            "metadata": {"model_slug": "gpt-4o"},
            "recipient": "all",
        }
        return {"parent": str(index - 1) if index else None, "message": message}

    mapping = {str(index): node(index, text) for index, text in enumerate(texts)}
    return {"id": f"c{number}", "mapping": mapping, "current_node": str(len(texts) - 1)}
