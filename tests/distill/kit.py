"""Scripted replies to the prompts for summaries and facts."""

import json
import re
import threading
import time

FACTS_ONLY = {"summaries": {"enabled": False}, "recall": {"enabled": False}}
SUMMARIES_ONLY = {
    "facts": {"enabled": False},
    "recall": {"enabled": False},
    "window": {"token_limit": 400},
}


def claim(quote, fact, topic="", **more):
    return {"quote": quote, "fact": fact, "topic": topic, **more}


def claims(*found):
    return json.dumps({"facts": found})


def notes(summary="They talked.", overall="They talked."):
    return json.dumps({"summary": summary, "overall": overall})


def deductibles(prompt):
    """Finds each "deductible is $N" in the user's messages, as a good model would."""
    said = re.findall(r'^(\d+)\. user: ".*?(deductible is \$\d+)', prompt.text, re.MULTILINE)
    return claims(*[claim(q, f"The user's {q}.", "deductible", message=int(n)) for n, q in said])


class Reader:
    """A model that finds `lines` ("quote | fact | topic"), and judges just `changes` to be so."""

    def __init__(self, lines, changes=()):
        self.lines = [line.split(" | ") for line in lines]
        self.changes = [[line.split(" | ")[:2] for line in pair] for pair in changes]
        self.judged = []

    def __call__(self, prompt):
        material = prompt.messages[-1].content
        if pair := re.fullmatch(r'"(.*)", then "(.*)":', material):
            self.judged.append(pair.groups())
            is_change = any(pair[1] in old and pair[2] in new for old, new in self.changes)
            return json.dumps({"answer": "yes" if is_change else "no"})
        found = [line for line in self.lines if line[0] in material]
        return claims(*[claim(*line, person="user", kind="other") for line in found])


def turn(text, day=None, reply="OK."):
    when = {"timestamp": f"2023-05-{day:02}T10:00:00Z"} if day else {}
    return [
        {"role": "user", "content": text, **when},
        {"role": "assistant", "content": reply, **when},
    ]


def turns(count, start=0):
    texts = (f"Question {n} is about the weather on the coast." for n in range(start, count))
    return [message for text in texts for message in turn(text, 8, "It will rain all day.")]


def texts(facts):
    return [fact.text for fact in facts]


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Slow:
    """A reply whose first call waits until the test lets it go."""

    def __init__(self, reply):
        self.reply, self.entered, self.released = reply, threading.Event(), threading.Event()

    def __call__(self, prompt):
        if not self.entered.is_set():
            self.entered.set()
            assert self.released.wait(30)
        return self.reply(prompt) if callable(self.reply) else self.reply

    def during(self, work, meanwhile):
        """Run `work` in a thread, and `meanwhile` while it waits for the model."""
        errors = []

        def run():
            try:
                work()
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=run)
        thread.start()
        assert self.entered.wait(30)
        try:
            meanwhile()
        finally:
            self.released.set()
            thread.join()
        assert errors == []
