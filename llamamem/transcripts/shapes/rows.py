"""One record of a list or table: a message in any dialect, or a question with its answer."""

from collections.abc import Iterator
from typing import Any

from llamamem.dialects import llamaindex_json, openai_items, sharegpt_turns
from llamamem.dialects.chat_dicts import CALL_KEYS, Json, chat_content, kind_of
from llamamem.dialects.intake import CLIENT_DIALECTS
from llamamem.errors import InputError
from llamamem.transcripts.field_names import Layout, first_id, first_value, missing_columns
from llamamem.transcripts.recorded import FileContext

DIALECTS = {"llamaindex": llamaindex_json, "sharegpt": sharegpt_turns, **CLIENT_DIALECTS}
_CHAT_KEYS = {"role", "content", "name", "timestamp"}
_IDS = ("user", "session", "id", "reply_to")
_FLAGS = {"false": 0, "0": 0, "no": 0, "f": 0, "true": 1, "1": 1, "yes": 1, "t": 1}


def read_fields(record: Json, context: FileContext) -> Json:
    """The values of a JSON record, under our own names for its fields."""
    layout = context.fields.layout(tuple(record))
    row = {
        field: first_id(record, keys) if field in _IDS else first_value(record, keys)
        for field, keys in layout.keys.items()
    }
    if isinstance(metadata := record.get("metadata"), dict):
        row |= {it: row.get(it) or context.fields.id(metadata, it) for it in ("user", "session")}
    if isinstance(role := row.get("role"), dict):  # As in `"author": {"role": "user"}`.
        row["role"] = context.fields.get(role, "role") or role.get("name")
    return with_role(row, layout, context)


def with_role(row: Json, layout: Layout, context: FileContext) -> Json:
    """Turn a role that is given as true or false, or as a number, into a name."""
    if isinstance(row.get("role"), int):
        row["role"] = str(row["role"])
    if layout.flag_roles and not context.roles.find(role := row.get("role")):
        flag = _FLAGS.get(str(role).lower())
        row["role"] = role if flag is None else layout.flag_roles[flag]
    return row


def asks(row: Json, context: FileContext) -> bool:
    """Whether the user speaks in a row that `read_fields` gave."""
    return "question" in row or context.roles.find(row.get("role")) == "user"


def is_message(value: object, context: FileContext) -> bool:
    """Whether `value` is a message or an exchange."""
    if not isinstance(value, dict):
        return False
    layout = context.fields.layout(tuple(value))
    if layout.keys.get("role") == ["type"]:  # The parts of a message have a type and text too.
        if context.roles.find(value["type"]) and layout.has_speech:
            return True
    elif layout.has_speech or ("role" in value and value.keys() & {*CALL_KEYS, "parts"}):
        return True
    return any(dialect.recognises(value) for dialect in DIALECTS.values())


def as_record(value: Any, context: FileContext) -> Any:
    """Spell out short forms: a speaker with their words, or a question with its answer."""
    if isinstance(value, dict):
        for name in context.fields.given.values():  # A name like `payload.body` is a path.
            if "." in name and name not in value:
                value = value | _at_path(value, name)
        if len(value) == 1:  # As in `{"bot": "Hello"}`.
            ((speaker, text),) = value.items()
            if isinstance(text, str) and context.roles.find(speaker):
                return {"role": speaker, "content": text}
        return value
    match value:
        case [str(speaker), str(text)] if context.roles.find(speaker):
            return {"role": speaker, "content": text}
        case [str() | None as question, str() | None as answer]:
            context.note_once(
                "each list of two strings was read as a question and its answer; "
                "if the first is a speaker, pass --role NAME=user or NAME=assistant"
            )
            return {"question": question, "answer": answer}
    return value


def translate_record(record: Json, context: FileContext) -> Iterator[Json]:
    """The chat dicts in a JSON record, which is recognised by its own keys."""
    is_simple = record.keys() <= _CHAT_KEYS and isinstance(record.get("content"), str)
    if is_simple and not context.fields.given and record.get("role") != "function_call":
        yield record
        return
    row, skipped = read_fields(record, context), context.report.skipped
    for key, doubt in context.fields.layout(tuple(record)).doubts.items():
        if isinstance(record[key], str) and record[key]:
            context.note_once(doubt)
    dialects = [DIALECTS[context.format]] if context.format in DIALECTS else DIALECTS.values()
    dialect = next((it for it in dialects if it.recognises(record)), None)
    is_exchange = isinstance(row.get("question"), str | list) or ("question" in row and not dialect)
    if is_exchange:
        if isinstance(system := record.get("instructions") or record.get("system"), str):
            skipped["system prompt"] += bool(system)
        chats = translate_row(row, context)
    elif dialect:
        chats = dialect.translate(record, skipped)
    elif is_message(row.get("text"), context):  # As in `{"type": "user", "message": {…}}`.
        chats = translate_record(row["text"], context)
    elif (
        "text" in row or record.keys() & CALL_KEYS or record.keys() <= {*_CHAT_KEYS, "tool_call_id"}
    ):
        chat = {key: record.get(key) for key in (*CALL_KEYS, "tool_call_id", "reasoning_content")}
        name = row.get("name") if "name" in context.fields.given else record.get("name")
        chat |= {"role": row.get("role"), "content": row.get("text"), "name": name}
        is_result = context.roles.find(chat["role"]) == "tool"
        chats = iter([chat]) if is_result else openai_items.translate(chat, skipped)
    elif kind_of(record) and not context.roles.find(row.get("role")):
        skipped[kind_of(record)] += 1
        return
    else:
        raise InputError(missing_columns(list(record), context.fields))
    for chat in chats:
        yield {**chat, "timestamp": chat.get("timestamp") or row.get("time")}


def translate_row(row: Json, context: FileContext) -> Iterator[Json]:
    """The chat dicts in a row whose fields have our own names."""
    time = {"timestamp": row.get("time")}
    if "question" not in row:
        yield {"role": row.get("role"), "content": row.get("text"), "name": row.get("name"), **time}
        return
    question = row["question"]
    if isinstance(question, str) and isinstance(row.get("details"), str):
        question = f"{question}\n\n{row['details']}"
    yield from (time | it for it in translate_side("question", question, context))
    if "answer" in row:
        yield from (time | it for it in translate_side("answer", row["answer"], context))


def translate_side(field: str, value: Any, context: FileContext) -> Iterator[Json]:
    """A question or an answer: text, parts, messages, or an object that holds one of these."""
    if is_message(value, context) and not isinstance(
        read_fields(value, context).get("question"), str
    ):
        yield from translate_record(value, context)
    elif isinstance(value, list) and any(is_message(it, context) for it in value):
        for item in value:
            if not isinstance(item, dict):
                raise InputError(f"a message is an object, not a {type(item).__name__}")
            yield from translate_record(item, context)
    elif isinstance(value, dict) and value:
        if (inner := context.fields.get(value, field) or context.fields.get(value, "text")) is None:
            raise InputError(f"its {field} holds no text; name it with --column {field}=KEY.KEY")
        yield from translate_side(field, inner, context)
    elif value != []:
        role = "user" if field == "question" else "assistant"
        content = None if value == {} else chat_content(value, context.report.skipped)
        yield {"role": role, "content": content}


def _at_path(record: Json, path: str) -> Json:
    value: Any = record
    for key in path.split("."):
        if not isinstance(value, dict) or key not in value:
            return {}
        value = value[key]
    return {path: value}
