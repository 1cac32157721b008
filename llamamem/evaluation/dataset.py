"""Conversations with labelled questions: one user a line, as docs/measuring-recall.md says."""

import gzip
import zlib
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec

from llamamem.errors import InputError

MAX_LINE_BYTES = 256 * 2**20


class LabelledMessage(msgspec.Struct, omit_defaults=True):
    """One message of a labelled conversation."""

    id: str | int
    role: str
    content: str
    name: str | None = None
    timestamp: str | None = None

    def as_message(self) -> dict[str, Any]:
        """The message as `engine.add` takes it."""
        fields = msgspec.structs.asdict(self)
        return {key: value for key, value in fields.items() if key != "id" and value is not None}


class LabelledSession(msgspec.Struct):
    """One session of a labelled conversation."""

    session_id: str
    messages: list[LabelledMessage]


class Probe(msgspec.Struct):
    """A question, with the ids of the messages that answer it."""

    question: str
    evidence: list[str | int]
    answer: str | int | float | None = None
    kind: str = "other"
    # The moment that "last Friday" counts from. By default it is the present.
    asked_at: datetime | None = None
    # Pairs of ids: a message, and the later one that overrules it.
    outdated: list[tuple[str | int, str | int]] = []


class LabelledUser(msgspec.Struct):
    """All the sessions of one user, and the questions to ask afterwards."""

    user_id: str
    sessions: list[LabelledSession]
    questions: list[Probe]

    def __post_init__(self) -> None:
        texts = self.texts()
        if len(texts) < sum(len(session.messages) for session in self.sessions):
            raise ValueError("two messages have the same id")
        for number, probe in enumerate(self.questions, 1):
            if not probe.question.strip():
                raise ValueError(f"question {number} is empty")
            if not probe.evidence:
                raise ValueError(f"question {number} has no evidence")
            cited = [*probe.evidence, *[id_ for pair in probe.outdated for id_ in pair]]
            if unknown := [id_ for id_ in cited if id_ not in texts]:
                raise ValueError(
                    f"question {number} cites {unknown[0]!r}, which is no message's id"
                )

    def texts(self) -> dict[str | int, str]:
        """The text of each message, by its id."""
        return {said.id: said.content for session in self.sessions for said in session.messages}


def read_sets(paths: list[Path]) -> dict[str, list[LabelledUser]]:
    """Each file is a set, named after the file."""
    names = [path.name.removesuffix(".gz").removesuffix(".jsonl") for path in paths]
    if len(set(names)) < len(names):
        names = list(map(str, paths))
    return {name: _read(path) for name, path in zip(names, paths, strict=True)}


def read_questions(path: Path) -> list[str]:
    """The questions of a text file that has one on each line."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not (questions := [line.strip() for line in lines if line.strip()]):
        raise InputError(f"{path} holds no questions")
    return questions


def sampled(users: list[LabelledUser], count: int) -> list[LabelledUser]:
    """The same users with `count` of their questions in all, evenly spaced."""
    places = [(user, probe) for user in users for probe in user.questions]
    count = min(count, len(places))
    kept = [places[number * len(places) // count] for number in range(count)]
    return [
        msgspec.structs.replace(user, questions=questions)
        for user in users
        if (questions := [probe for asked, probe in kept if asked is user])
    ]


def _read(path: Path) -> list[LabelledUser]:
    conversations = []
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                if line.strip():
                    conversations.append(_decode(line, f"{path}, line {number}"))
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not any(conversation.questions for conversation in conversations):
        raise InputError(f"{path} holds no questions")
    return conversations


def _decode(line: bytes, place: str) -> LabelledUser:
    if len(line) >= MAX_LINE_BYTES:
        raise InputError(f"{place} is over {MAX_LINE_BYTES // 2**20} MiB")
    try:
        return msgspec.json.decode(line.decode("utf-8-sig"), type=LabelledUser)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{place}: {error}") from None
