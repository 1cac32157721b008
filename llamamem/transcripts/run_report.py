"""The options and limits of a replay, and what it reports."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import TypedDict

from llamamem.dialects.chat_dicts import Skipped
from llamamem.errors import InputError
from llamamem.records.codec import MAX_NESTING
from llamamem.records.message import Message

MAX_CONVERSATION_CHARS = 100_000_000
TOO_LONG = f"a conversation is at most {MAX_CONVERSATION_CHARS:,} characters"
TOO_DEEP = f"a value is nested more than {MAX_NESTING} deep"
MAX_LISTED = 1000
BAD_INPUT = (InputError, RecursionError)


class ReadOptions(TypedDict, total=False):
    """How to read the input. docs/replay.md describes each."""

    user_id: str | None
    user_per_conversation: bool
    format: str | None
    encoding: str | None
    columns: Mapping[str, str]
    roles: Mapping[str, str]
    date_order: str | None
    timezone: str | None
    # Called with the bytes read so far, and their total.
    progress: Callable[[int, int], None] | None


@dataclass
class Report:
    """What the input holds, and what came of it."""

    conversations: int = 0
    # These two count the messages that have text.
    user_messages: int = 0
    assistant_messages: int = 0
    tool_calls: int = 0
    tool_results: int = 0
    # The memories in Mem0's export.
    facts: int = 0
    # What was left out on purpose, by kind.
    skipped: Skipped = field(default_factory=Counter)
    # What could not be read, and what was not done as the file says. Each starts with its place.
    problem_count: int = 0
    problems: list[str] = field(default_factory=list)
    note_count: int = 0
    notes: list[str] = field(default_factory=list)
    # Whose conversations they are. Like the two lists above, it stops at MAX_LISTED.
    users: list[str] = field(default_factory=list)

    def problem(self, place: str, cause: object) -> None:
        """Record something that could not be read."""
        if isinstance(cause, RecursionError):
            cause = TOO_DEEP
        self.problem_count += 1
        if self.problem_count <= MAX_LISTED:
            self.problems.append(f"{place}: {cause}")

    def note(self, place: str, text: str) -> None:
        """Record something that was read, but might have been read another way."""
        self.note_count += 1
        if self.note_count <= MAX_LISTED:
            self.notes.append(f"{place}: {text}")

    def skip_file(self, name: str) -> None:
        """Count a file that holds no transcript, by its suffix."""
        self.skipped[f"other file *{PurePath(name).suffix.lower()[:10]}"] += 1

    def count(self, user_id: str, messages: Iterable[Message]) -> None:
        """Count one conversation."""
        self.conversations += 1
        for message in messages:
            kinds = [block["block_type"] for block in message.blocks]
            self.user_messages += message.role == "user" and "text" in kinds
            self.assistant_messages += message.role == "assistant" and "text" in kinds
            self.tool_calls += kinds.count("tool_call")
            self.tool_results += message.role == "tool"
        self.list_user(user_id)

    def list_user(self, user_id: str) -> None:
        """Add to `users`, if there is room."""
        if len(self.users) < MAX_LISTED and user_id not in self.users:
            self.users.append(user_id)

    @contextmanager
    def reporting(self, place: str) -> Iterator[None]:
        """Note bad input as a problem, and go on."""
        try:
            yield
        except BAD_INPUT as error:
            self.problem(place, error)


def check_length(chars: int) -> None:
    """Refuse a conversation that has grown past the limit."""
    if chars > MAX_CONVERSATION_CHARS:
        raise InputError(TOO_LONG)
