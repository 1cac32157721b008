"""Loads a generated transcript into a file store, with recall off, and prints speed and memory.

python scripts/replay_speed.py jsonl|chatgpt|csv MEGABYTES [MESSAGES_PER_CONVERSATION]
"""

import csv
import json
import random
import resource
import sys
import tempfile
import time
from itertools import batched
from pathlib import Path

from llamamem import create_engine, replay

ROLES = ("user", "assistant")
WORDS = "my the a claim policy is was for car repair, when will you pay deductible? thanks. it on"


def as_chatgpt(texts, number):
    def node(index, text):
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


def generate(path, kind, size, length):
    choose, words, number = random.Random(0).choices, WORDS.split(), 0
    with path.open("w") as file:
        while file.tell() < size:
            texts = [" ".join(choose(words, k=(20, 80)[index % 2])) for index in range(length)]
            if kind == "chatgpt":
                file.write(("," if number else "[") + json.dumps(as_chatgpt(texts, number)))
            elif kind == "csv":
                file.write("" if number else "session_id,question,answer\n")
                csv.writer(file).writerows((number, *it) for it in batched(texts, 2, strict=True))
            else:
                messages = [{"role": ROLES[at % 2], "content": it} for at, it in enumerate(texts)]
                file.write(json.dumps({"messages": messages}) + "\n")
            number += 1
        file.write("]" if kind == "chatgpt" else "")


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main(kind, megabytes, length="20"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "transcript")
        generate(path, kind, float(megabytes) * 1e6, int(length))
        with create_engine({"store": {"path": folder}, "recall": {"enabled": False}}) as engine:
            engine.add([{"role": "user", "content": "This loads the tokenizer."}], "other")
            before, wall, cpu = peak_megabytes(), time.perf_counter(), time.process_time()
            added = replay(engine, path, user_id="u").added
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{added:,} messages, {added / wall:,.0f} a second, {added / cpu:,.0f} a CPU second")
    print(f"peak memory: {before} MB before, {peak_megabytes()} MB after")


if __name__ == "__main__":
    main(*sys.argv[1:])
