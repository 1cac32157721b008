"""Turns a conversation of any format into messages that can be stored."""

import re
from collections.abc import Iterator
from datetime import datetime
from itertools import islice, pairwise
from typing import Any, NamedTuple

from msgspec.structs import replace

from llamamem.dialects.chat_dicts import (
    CALL_KEYS,
    Json,
    Skipped,
    as_text,
    joined_calls,
    tool_result,
)
from llamamem.errors import InputError
from llamamem.records.codec import encode, storable_text
from llamamem.records.convert import to_message
from llamamem.records.message import Message, new_message, text_block, with_blocks
from llamamem.transcripts.field_names import to_id
from llamamem.transcripts.recorded import FileContext, Recorded
from llamamem.transcripts.run_report import BAD_INPUT

# Open models start a reply with their thoughts, and many programs log it whole.
_THOUGHT = re.compile(r"\s*<think>.*?</think>\s*", re.DOTALL)


class Entry(NamedTuple):
    """A message, with what is needed to compare it with stored ones."""

    message: Message
    # The file gives this very message a time. Otherwise it has a neighbour's, or the present.
    is_timed: bool
    # The message before it could not be read.
    after_gap: bool
    size: int


class Conversation(NamedTuple):
    """A conversation that is ready to store."""

    place: str
    # Counts the files of one run.
    file: int
    user_id: str
    session_id: str | None
    entries: list[Entry]
    # The tools' definitions, in whatever form the file has them.
    tools: object
    # Its own id stands for its user, who is otherwise unknown.
    is_own_user: bool


def build_entries(recorded: Recorded, context: FileContext) -> list[Entry]:
    """A message that cannot be read is reported, and the rest are kept."""
    clock, report = context.clock, context.report
    chats = list(_translated(recorded, context))
    clock.observe(recorded.started)
    for _, chat in chats:
        if isinstance(chat, dict) and "timestamp" in chat:
            clock.observe(chat["timestamp"])
    entries: list[Entry] = []
    after_gap = False
    for place, chat in chats:
        try:
            if isinstance(chat, Exception):
                raise chat
            timestamp = clock.read(written, place) if (written := chat.get("timestamp")) else None
            if written and not timestamp:
                report.skipped["time without a date"] += 1
            if message := _message(chat, timestamp, context):
                size = len(encode(message))  # Refuses a huge one while its place is known.
                _append(entries, Entry(message, timestamp is not None, after_gap, size))
                after_gap = False
        except BAD_INPUT as error:
            report.problem(place, error)
            after_gap = True
    if recorded.is_log and not _is_in_time_order(entries):
        report.note(recorded.place, "its rows are not in the order of their times, and stay so")
    started = None
    if recorded.started:
        with report.reporting(recorded.place):
            started = clock.read(recorded.started, recorded.place)
    return list(_paired(_dated(entries, started)))


def _translated(recorded: Recorded, context: FileContext) -> Iterator[tuple[str, Json | Exception]]:
    """Each chat dict with its place, or the error that stands in for a bad message."""
    for place, raw in recorded.messages:
        try:
            if not isinstance(raw, dict):
                raise InputError(f"a message is an object, not a {type(raw).__name__}")
            chats = list(recorded.translate(raw, context)) if recorded.translate else [raw]
        except BAD_INPUT as error:
            yield place, error
        else:
            for chat in chats:
                yield place, chat


def _append(entries: list[Entry], entry: Entry) -> None:
    is_call = entries and entry.message.blocks[0]["block_type"] == "tool_call"
    if (
        is_call
        and not entry.after_gap
        and (both := joined_calls(entries[-1].message, entry.message))
    ):
        entries[-1] = entries[-1]._replace(message=both, size=len(encode(both)))
    else:
        entries.append(entry)


def _message(chat: Json, timestamp: datetime | None, context: FileContext) -> Message | None:
    label, name, content = chat.get("role"), chat.get("name"), chat.get("content")
    skipped = context.report.skipped
    if (role := context.roles.of(label)) is None:
        skipped[f"speaker {str(label)[:40]}"] += 1
        return None
    if not name and context.roles.is_own_name(label):
        name = label
    if role == "assistant" and isinstance(content, str) and (thought := _THOUGHT.match(content)):
        skipped["thinking"] += 1
        content = content[thought.end() :]
    named = {"name": storable_text(name)} if name and isinstance(name, str) else {}
    calls = {key: chat[key] for key in CALL_KEYS if chat.get(key)}
    if isinstance(content, str) and role != "tool" and not calls:  # Most are, so it is kept quick.
        blocks = [] if _is_blank(content) else [text_block(storable_text(content))]
        message = new_message(role, blocks, timestamp, additional_kwargs=named)
    else:
        if role == "tool":
            content = tool_result(content, None, None, skipped)["content"]
        parts = list(_storable_parts(content, skipped))
        # Providers refuse blank text beside a call, and a result that has no text at all.
        parts = (parts or [""]) if role == "tool" else [it for it in parts if not _is_blank(it)]
        fields = {"role": role, "content": parts, "tool_call_id": to_id(chat.get("tool_call_id"))}
        message = to_message(fields | named | calls, timestamp=timestamp)
    if not message.blocks:
        skipped["empty message"] += 1
        return None
    return message


def _storable_parts(content: Any, skipped: Skipped) -> Iterator[object]:
    """The parts of `content`, without those that cannot be stored, which are counted."""
    for part in content if isinstance(content, list) else [content]:
        match part:
            case None:
                pass
            case int() | float():
                yield as_text(part)
            case (
                str()
                | {"text": str()}
                | {"refusal": str()}
                | {"image_url": str() | {"url": str()}}
                | {"input_audio": {"data": str(), "format": str()}}
                | {"file": {"file_data": str(), "filename": str()}}
            ):
                yield part
            case {"type": str(kind)}:
                skipped[kind] += 1
            case _:
                raise InputError("a part of the content is neither text nor has a `type`")


def _is_blank(part: object) -> bool:
    text = part.get("text") if isinstance(part, dict) else part
    return isinstance(text, str) and (not text or text.isspace())


def _is_in_time_order(entries: list[Entry]) -> bool:
    times = [entry.message.timestamp for entry in entries if entry.is_timed]
    return all(first <= second for first, second in pairwise(times))


def _dated(entries: list[Entry], started: datetime | None) -> Iterator[Entry]:
    time = next((entry.message.timestamp for entry in entries if entry.is_timed), started)
    for entry in entries:
        if entry.is_timed:
            time = entry.message.timestamp
        elif time:
            entry = entry._replace(message=replace(entry.message, timestamp=time))
        yield entry


def _paired(entries: Iterator[Entry]) -> Iterator[Entry]:
    """Gives an id to each call and result that has none. Results answer calls in order."""
    waiting: dict[str, str] = {}  # The name of each unanswered call, by its id.
    last_id = None
    for position, entry in enumerate(entries):
        message = entry.message
        if message.role == "user":
            waiting, last_id = {}, None
        elif message.role == "tool":
            named = (key for key, name in islice(waiting.items(), 100) if name == message.name)
            fallback = next(iter(waiting), last_id or f"imported_{position}")
            last_id = message.tool_call_id or next(named, fallback)
            waiting.pop(last_id, None)
            extras = {**message.additional_kwargs, "tool_call_id": last_id}
            message = replace(message, additional_kwargs=extras)
        elif message.tool_calls:
            blocks = [
                {**block, "tool_call_id": f"imported_{position}_{index}"}
                if block["block_type"] == "tool_call" and not block["tool_call_id"]
                else block
                for index, block in enumerate(message.blocks)
            ]
            message = message if blocks == message.blocks else with_blocks(message, blocks)
            waiting |= {call["tool_call_id"]: call["tool_name"] for call in message.tool_calls}
        yield entry if message is entry.message else entry._replace(message=message)
