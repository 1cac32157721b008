"""What the shapes and formats find in a file, and what they are given to read it with."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from llamamem.dialects.chat_dicts import Json
from llamamem.errors import InputError
from llamamem.transcripts.field_names import FieldNames
from llamamem.transcripts.run_report import Report
from llamamem.transcripts.speaker_roles import SpeakerRoles
from llamamem.transcripts.timestamps import Clock

# Messages as their file has them, each with its place in the file.
Placed = list[tuple[str, Any]]


@dataclass
class FileContext:
    """The caller's options as they apply to one file, and the report to write to."""

    name: str
    format: str | None
    fields: FieldNames
    roles: SpeakerRoles
    clock: Clock
    report: Report
    _noted: set[str] = field(default_factory=set)

    def note_once(self, text: str) -> None:
        """Add a note about the whole file, unless it has that note already."""
        if text not in self._noted:
            self._noted.add(text)
            self.report.note(self.name, text)


# Turns one message of a file into any number of OpenAI chat dicts.
MessageReader = Callable[[Json, FileContext], Iterable[Json]]


class Recorded(NamedTuple):
    """A conversation as its file has it."""

    place: str
    messages: Iterable[tuple[str, Any]]
    # None if the messages are chat dicts already.
    translate: MessageReader | None = None
    user_id: str | None = None
    session_id: str | None = None
    started: object = None
    tools: object = None
    # It was gathered from single rows, whose order is less sure than a list's.
    is_log: bool = False


class RecordedFact(NamedTuple):
    """Something that another memory library knew about a user."""

    place: str
    text: str
    user_id: str | None
    time: Any


class Export(NamedTuple):
    """What `engine.export` wrote."""

    place: str
    data: Json
    user_id: str | None


Found = Recorded | RecordedFact | Export


class ConversationFormat(NamedTuple):
    """A format in which one JSON record is a whole conversation, or a fact."""

    recognises: Callable[[Json], bool]
    read: Callable[[Json, str, FileContext], Found]


class MessageFormat(NamedTuple):
    """A format in which one JSON record is a message, whether in a list or a line of a log."""

    recognises: Callable[[Json], bool]
    translate: MessageReader
    # Chooses and orders the messages of one conversation.
    arrange: Callable[[Placed, FileContext], Placed]


def numbered(place: str, messages: object) -> Placed:
    """Give each message of a list its place."""
    if not isinstance(messages, list):
        raise InputError(f"the messages are a {type(messages).__name__}, not a list")
    return [(f"{place}, message {number}", it) for number, it in enumerate(messages, 1)]


def count_attachments(message: Json, context: FileContext, *keys: str) -> None:
    """Count the files that a message lists under `keys`. Exports do not hold their bytes."""
    for key in keys:
        if isinstance(files := message.get(key), list) and files:
            context.report.skipped["attachment"] += len(files)
