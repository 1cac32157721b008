"""Mem0's memories, as its `get_all` returns them. They are facts, not messages."""

from llamamem.dialects.chat_dicts import Json
from llamamem.transcripts.recorded import ConversationFormat, FileContext, RecordedFact

_SPEECH_KEYS = {"content", "text", "message", "messages", "response", "answer"}


def _recognises(record: Json) -> bool:
    return isinstance(record.get("memory"), str) and not record.keys() & _SPEECH_KEYS


def _read(record: Json, place: str, context: FileContext) -> RecordedFact:
    time = record.get("updated_at") or record.get("created_at")
    return RecordedFact(place, record["memory"], context.fields.id(record, "user"), time)


FORMAT = ConversationFormat(_recognises, _read)
