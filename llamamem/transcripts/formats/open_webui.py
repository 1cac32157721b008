"""Open WebUI's export: a tree of messages under `chat.history`."""

import re
from collections.abc import Iterator

from llamamem.dialects import openai_items
from llamamem.dialects.chat_dicts import Json
from llamamem.transcripts.field_names import to_id
from llamamem.transcripts.recorded import (
    ConversationFormat,
    FileContext,
    Recorded,
    count_attachments,
    numbered,
)
from llamamem.transcripts.shapes.trees import linked, visible_branch

# The page folds these away, but they are stored in the reply's text.
_FOLDED = re.compile(
    r'<details type="(reasoning|tool_calls|code_interpreter)".*?(?:</details>|\Z)\s*', re.DOTALL
)


def _recognises(record: Json) -> bool:
    match record:
        case {"chat": {"history": dict()} | {"messages": list()}} | {
            "history": {"messages": dict()}
        }:
            return True
    return False


def _read(record: Json, place: str, context: FileContext) -> Recorded:
    chat = record["chat"] if isinstance(record.get("chat"), dict) else record
    match history := chat.get("history", {}):
        case {"messages": dict(by_id)} if by_id:
            items = [{"id": key, **it} if isinstance(it, dict) else it for key, it in by_id.items()]
            current = history.get("currentId")
        case _:
            items, current = chat.get("messages", []), None
    nodes = linked(numbered(place, items), id="id", parent="parentId", time="timestamp")
    return Recorded(
        place,
        visible_branch(nodes, current, context),
        _translate,
        user_id=context.fields.id(record, "user"),
        session_id=to_id(record.get("id")) or to_id(chat.get("id")),
        started=context.fields.get(record, "time"),
    )


def _translate(message: Json, context: FileContext) -> Iterator[Json]:
    count_attachments(message, context, "files")
    role, content, skipped = message.get("role"), message.get("content"), context.report.skipped
    if role == "assistant" and isinstance(content, str):
        skipped.update(_FOLDED.findall(content))
        content = _FOLDED.sub("", content)
    given = {"role": role, "content": content}
    if not content and message.get("output"):  # Newer versions keep Responses items.
        given = {"output": message["output"]}
    for chat in openai_items.translate(given, skipped):
        yield {**chat, "timestamp": message.get("timestamp")}


FORMAT = ConversationFormat(_recognises, _read)
