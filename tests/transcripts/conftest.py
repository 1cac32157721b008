import itertools
import json
import re
import shlex

import pytest

from llamamem import replay


def chat(*texts, **fields):
    """An OpenAI-style conversation in which the user and the assistant take turns."""
    roles = itertools.cycle(["user", "assistant"])
    return {**fields, "messages": [{"role": next(roles), "content": text} for text in texts]}


def jsonl(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def sessions(engine, user_id="u"):
    ids = [info.session_id for info in engine.sessions(user_id)]
    return {it: engine.session(user_id, it).messages() for it in ids}


def texts(engine, user_id="u"):
    return sorted([m.text for m in messages] for messages in sessions(engine, user_id).values())


def only_session(engine, user_id="u"):
    (messages,) = sessions(engine, user_id).values()
    return messages


def said(messages):
    return [(message.role, message.text) for message in messages]


def hinted(text, **answers):
    """The options that a note or an error suggests first, as `replay` takes them."""
    options = {"columns": {}, "roles": {}}
    words = shlex.split(re.search(r"(--(role|column) ('[^']*'|[^\s,]+) ?)+", text)[0])
    for option, pair in itertools.batched(words, 2, strict=True):
        name, _, value = pair.partition("=")
        options[f"{option[2:]}s"][name] = answers.get(name, value)
    return options


@pytest.fixture
def engine(make_memory_engine):
    return make_memory_engine({"recall": {"enabled": False}})


@pytest.fixture
def write(tmp_path):
    """Writes bytes, text or JSON data to a new file whose name says nothing of its format."""
    numbers = itertools.count()

    def write(content, name=None):
        path = tmp_path / "input" / (name or f"file{next(numbers)}")
        path.parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def load(engine, write):
    def load(content, user_id="u", **options):
        return replay(engine, write(content), user_id=user_id, **options)

    return load
