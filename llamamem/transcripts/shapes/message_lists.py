"""Finds the lists of messages in JSON: one object, an array, or one value a line."""

import re
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import count
from typing import Any

from llamamem.dialects.chat_dicts import Json
from llamamem.errors import InputError
from llamamem.transcripts.field_names import missing_columns, simplify, to_id
from llamamem.transcripts.formats import all_formats
from llamamem.transcripts.json_stream import BrokenJson, JsonStream
from llamamem.transcripts.recorded import (
    ConversationFormat,
    Export,
    FileContext,
    Found,
    MessageFormat,
    Placed,
    Recorded,
    numbered,
)
from llamamem.transcripts.shapes.logs import RowLog
from llamamem.transcripts.shapes.rows import (
    as_record,
    asks,
    is_message,
    read_fields,
    translate_record,
)

_ARRAY = re.compile(r"\[")
_REMARK = re.compile(r"(```\w*|//.*)(\n|\Z)")  # Around what was pasted or typed.
_STORE = re.compile(r'\{\s*"store"\s*:\s*\{')
_LIST_KEYS = (
    "messages",
    "conversations",
    "conversation",
    "history",
    "chat_history",
    "turns",
    "contents",
)
_OTHER_LIST_KEYS = ("items", "messagesTree", "dialog", "dialogue", "transcript", "chat")
_ROW_KEYS = ("log", "logs", "data", "results", "records", "rows")
_COLLECTIONS = ("sessions", "conversations", "chats", "threads", "memories", *_ROW_KEYS)
# Logs of API calls and LangGraph's threads keep what matters one or two levels down.
_ENVELOPES = ("request", "body", "inputs", "outputs", "values", "checkpoint", "channel_values")


class JsonRecords:
    """Reads the JSON records of one file."""

    def __init__(self, context: FileContext, *, restores: bool) -> None:
        """Unless it `restores` them, llamamem's own exports are read as conversations."""
        self._context, self._report, self._restores = context, context.report, restores
        formats = [it for name, it in all_formats().items() if context.format in (None, name)]
        self._of_conversations = [it for it in formats if isinstance(it, ConversationFormat)]
        self._of_messages = [it for it in formats if isinstance(it, MessageFormat)]
        self._log, self._runs = RowLog(context), count(1)
        self._unseen_columns = {simplify(it): it for it in context.fields.given.values() if it}

    def read_text(self, chunks: Iterator[str]) -> Iterator[Found]:
        """Read JSON text."""
        return self._with_log(self._stream(JsonStream(chunks)))

    def read_values(self, records: Iterable[Json]) -> Iterator[Found]:
        """Read records that are decoded already."""
        return self._with_log(self._items(records, f"{self._context.name}, row", 0))

    def _with_log(self, found: Iterator[Found]) -> Iterator[Found]:
        """Single rows wait in the log until the file ends."""
        with closing(self._log):
            yield from found
            for conversation in self._log.conversations():
                with self._report.reporting(conversation.place):
                    yield from self._arranged(conversation, list(conversation.messages))
        for name in self._unseen_columns.values():
            self._context.note_once(f"no record has the key {name!r}, which --column names")

    def _stream(self, stream: JsonStream) -> Iterator[Found]:
        while token := stream.peek():
            place = f"{self._context.name}, line {stream.line}"
            try:
                if token in "`/" and stream.take(_REMARK):
                    continue
                if token == "[" and stream.take(_ARRAY):
                    run = next(self._runs)
                    for number in stream.until("]"):
                        place = f"{self._context.name}, line {stream.line}, item {number}"
                        yield from self._next(stream, place, run)
                elif stream.take(_STORE):
                    for key in stream.keys():  # noqa: SIM118
                        with self._report.reporting(place):
                            yield from self._keyed(key, stream.value(), place)
                    for _ in stream.keys():  # noqa: SIM118
                        stream.value()
                else:
                    yield from self._next(stream, place, 0)
            except BrokenJson as error:
                first_line = stream.line
                stream.recover()
                rest = f"; all up to line {stream.line} is unread" * (stream.line > first_line + 1)
                self._report.problem(place, f"{error}{rest}")

    def _next(self, stream: JsonStream, place: str, run: int) -> Iterator[Found]:
        with self._report.reporting(place):
            value = stream.value()
            if isinstance(value, str) and value.startswith(("{", "[")):  # JSON encoded twice.
                yield from self._stream(JsonStream(iter([value])))
            else:
                yield from self._value(value, place, run)

    def _items(self, items: Iterable[Any], label: str, run: int) -> Iterator[Found]:
        for number, item in enumerate(items, 1):
            with self._report.reporting(place := f"{label} {number}"):
                yield from self._value(item, place, run)

    def _value(self, value: Any, place: str, run: int) -> Iterator[Found]:
        context, value = self._context, self._record(value)
        if isinstance(value, list):
            yield from self._items(value, f"{place}, item", next(self._runs))
        elif not isinstance(value, dict):
            raise InputError("it is neither a conversation nor a message")
        elif "llamamem_export" in value and self._restores:
            yield Export(place, value, to_id(value.get("user_id")))
        elif format := next((it for it in self._of_conversations if it.recognises(value)), None):
            yield format.read(value, place, context)
        elif members := self._members(value):
            yield from self._collection(value, members, place)
        elif key := next((it for it in _LIST_KEYS if isinstance(value.get(it), list)), None):
            yield from self._wrapper(value, key, place)
        elif (opened := self._opened(value)) is not None:
            yield from self._value(opened, place, run)
        elif self._is_row(value):
            yield from self._row(value, place, run)
        elif key := self._other_list(value):
            yield from self._wrapper(value, key, place)
        elif isinstance(store := value.get("store", value), dict) and self._is_keyed(store):
            for key, messages in store.items():
                with self._report.reporting(place):
                    yield from self._keyed(key, messages, place)
        elif any(value.get(it, 0) in ([], {}, None) for it in (*_COLLECTIONS, "values")):
            self._report.skipped["empty conversation"] += 1
        else:
            cause = missing_columns(list(value), context.fields)
            raise InputError(f"it is neither a conversation nor a message: {cause}")

    def _record(self, value: Any) -> Any:
        value = as_record(value, self._context)
        if self._unseen_columns and isinstance(value, dict):
            for key in value:
                self._unseen_columns.pop(simplify(key), None)
        return value

    def _is_row(self, value: object) -> bool:
        return is_message(value, self._context) or self._message_format(value) is not None

    def _message_format(self, value: object) -> MessageFormat | None:
        if not isinstance(value, dict):
            return None
        return next((it for it in self._of_messages if it.recognises(value)), None)

    def _opened(self, record: Json) -> Json | None:
        """The record with what its envelopes hold beside its own keys, if it has any."""
        keys = [key for key in _ENVELOPES if isinstance(record.get(key), dict) and record[key]]
        if not keys or "role" in record:
            return None
        opened = {name: it for key in keys for name, it in record[key].items()}
        opened |= {key: it for key, it in record.items() if key not in keys}
        match record.get("config"):
            case {"configurable": dict(ids)}:
                opened = ids | opened
        match opened.get("response"):
            case {"body": dict(reply)} | dict(reply):
                ids = {it: reply[it] for it in ("id", "created", "created_at") if it in reply}
                opened = ids | opened | {"response": reply}
        return opened

    def _row(self, record: Json, place: str, run: int) -> Iterator[Found]:
        row = read_fields(record, self._context)
        question, answer = row.get("question"), row.get("answer")
        if isinstance(question, list) and any(map(self._is_reply, question)):
            # A call that repeats the history is a whole conversation.
            ids = row.get("user"), row.get("session")
            yield Recorded(place, [(place, record)], translate_record, *ids)
            return
        if isinstance(question, list) or _is_api_reply(answer):
            run = next(self._runs)  # A call stands alone, unless it names the one before it.
            row["id"] = row.get("id") or to_id(answer if isinstance(answer, dict) else None)
        elif "question" in row and run == 1:
            run = 0  # The exchanges in a file's array are a log, which may run newest first.
        self._log.add(place, record, row, run)

    def _is_reply(self, message: object) -> bool:
        fields = read_fields(message, self._context) if isinstance(message, dict) else {}
        return self._context.roles.find(fields.get("role")) == "assistant"

    def _other_list(self, record: Json) -> str | None:
        """The key of the messages, where it has an unusual name."""
        keys = [key for key, it in record.items() if self._is_message_list(it)]
        usual = next((key for key in (*_OTHER_LIST_KEYS, *_ROW_KEYS) if key in keys), None)
        has_details = not all(isinstance(it, list) for it in record.values())
        return usual or (keys[0] if len(keys) == 1 and has_details else None)

    def _is_message_list(self, value: object) -> bool:
        match value:
            case [[str(), str() | None], *_]:
                return True
            case [first, *_]:
                return self._is_row(self._record(first))
        return False

    def _is_conversation(self, value: object) -> bool:
        if not isinstance(value, dict):
            return False
        if any(format.recognises(value) for format in self._of_conversations):
            return True
        is_wrapper = any(isinstance(value.get(key), list) for key in _LIST_KEYS)
        return not self._is_row(value) and bool(
            is_wrapper or self._opened(value) or self._other_list(value)
        )

    def _is_keyed(self, record: Json) -> bool:
        return any(self._is_message_list(it) or self._is_conversation(it) for it in record.values())

    def _members(self, record: Json) -> list[Any] | None:
        """The conversations in `record`, if it holds several."""
        for key in _COLLECTIONS:
            if (
                key in record
                and isinstance(it := record[key], list)
                and it
                and self._is_conversation(it[0])
            ):
                return None if self._is_row(record) else it
        return None

    def _collection(self, record: Json, members: list[Any], place: str) -> Iterator[Found]:
        """One user's `sessions`, as `llamamem eval` reads them, and wrappers like it."""
        fields = self._context.fields
        if isinstance(questions := record.get("questions"), list) and questions:
            self._report.skipped["evaluation question"] += len(questions)
        if user_id := fields.id(record, "user"):
            members = [
                {**it, "user_id": fields.id(it, "user") or user_id} if isinstance(it, dict) else it
                for it in members
            ]
        yield from self._value(members, place, 0)

    def _keyed(self, key: str, value: object, place: str) -> Iterator[Found]:
        """A key may stand for a person or a thread, so it is taken as the session alone."""
        place = f"{place}, key {key[:40]!r}"
        if isinstance(value, dict) and self._is_conversation(value):
            session_id = self._context.fields.id(value, "session") or key
            return self._value({**value, "session_id": session_id}, place, 0)
        return self._listed(Recorded(place, numbered(place, value), session_id=key))

    def _wrapper(self, record: Json, key: str, place: str) -> Iterator[Found]:
        """An object with a list of messages. It may be a request, logged with its reply."""
        fields, messages = self._context.fields, numbered(place, record[key])
        if len(record) == 1:
            return self._listed(Recorded(place, messages))
        match record:
            case {"systemInstruction": {"parts": system}} | {"system": system} if system:
                messages.insert(0, (place, {"role": "system", "content": system}))
        session_id = fields.id(record, "session") or to_id(record.get("id"))
        tools = record.get("tools") or record.get("functions")
        messages += self._reply_beside(record, key, place)
        ids = fields.id(record, "user"), session_id
        return self._listed(
            Recorded(place, messages, None, *ids, fields.get(record, "time"), tools)
        )

    def _reply_beside(self, record: Json, key: str, place: str) -> Placed:
        fields, last = self._context.fields, record[key][-1:]
        question, answer = fields.get(record, "question"), fields.get(record, "answer")
        self._report.skipped.update(f"field {it}" for it in record.keys() & {"chosen", "rejected"})
        if whole_reply := {it: record[it] for it in ("choices", "candidates") if record.get(it)}:
            return [(place, whole_reply)]
        if answer is None:
            return []
        if isinstance(question, str) and key.endswith("history"):
            return [(place, {"question": question, "answer": answer})]
        if isinstance(answer, str) and any(map(self._is_reply, last)):
            self._report.skipped["reply beside the messages"] += 1
            return []
        return [(place, {"question": [], "answer": answer})]

    def _listed(self, conversation: Recorded) -> Iterator[Recorded]:
        """A list may hold a log, whose rows name their own users or sessions."""
        context = self._context
        messages = [(place, self._record(it)) for place, it in conversation.messages]
        rows = [read_fields(it, context) for _, it in messages if self._has_ids(it)]
        sessions = {row.get("session") for row in rows} - {None}
        # Beside a wrapper's user, an id on a reply is its author's.
        asked = [row for row in rows if not conversation.user_id or asks(row, context)]
        users = {row.get("user") for row in asked} - {None}
        # A wrapper that names a user or session has room for one.
        has_own_users = len(users) > bool(conversation.user_id)
        if not has_own_users and len(sessions) <= bool(conversation.session_id):
            yield from self._arranged(conversation, messages)
            return
        run = next(self._runs)
        for place, message in messages:
            row = read_fields(message, context) if isinstance(message, dict) else {}
            row["user"] = row.get("user") if has_own_users else conversation.user_id
            row["session"] = row.get("session") or conversation.session_id
            self._log.add(place, message, row, run)

    def _has_ids(self, message: object) -> bool:
        if not isinstance(message, dict):
            return False
        keys = self._context.fields.layout(tuple(message)).keys
        return "user" in keys or "session" in keys or "metadata" in message

    def _arranged(self, conversation: Recorded, messages: Placed) -> Iterator[Recorded]:
        """A conversation's first message tells whether it is in a program's own format."""
        format = self._message_format(messages[0][1]) if messages else None
        if format is None:
            yield conversation._replace(messages=messages, translate=translate_record)
        elif arranged := format.arrange(messages, self._context):
            yield conversation._replace(messages=arranged, translate=format.translate, is_log=False)


def _is_api_reply(answer: object) -> bool:
    match answer:
        case [{"type": _}, *_] | {"output": _} | {"choices": _}:
            return True
    return False
