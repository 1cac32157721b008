"""Claude's data export. Newer ones link each message to its parent, and hold every branch."""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from llamamem.dialects import anthropic_messages
from llamamem.dialects.chat_dicts import Json
from llamamem.transcripts.field_names import to_id
from llamamem.transcripts.recorded import (
    ConversationFormat,
    FileContext,
    Placed,
    Recorded,
    count_attachments,
    numbered,
)
from llamamem.transcripts.shapes.trees import linked, visible_branch


def _read(record: Json, place: str, context: FileContext) -> Recorded:
    messages = _in_time_order(numbered(place, record["chat_messages"]), context)
    nodes = linked(messages, id="uuid", parent="parent_message_uuid", time="created_at")
    return Recorded(
        place,
        visible_branch(nodes, record.get("current_leaf_message_uuid"), context),
        _translate,
        user_id=to_id(record.get("account")) or context.fields.id(record, "user"),
        session_id=to_id(record.get("uuid")),
        started=record.get("created_at"),
    )


def _translate(message: Json, context: FileContext) -> Iterator[Json]:
    count_attachments(message, context, "attachments", "files")
    # Where there are blocks, `text` is empty or repeats them with placeholders for the tools.
    blocks = message["content"] if isinstance(message.get("content"), list) else []
    if message.get("text") and not any(isinstance(it, dict) and it.get("text") for it in blocks):
        blocks = [*blocks, message["text"]]
    given = {"role": message.get("sender"), "content": blocks}
    for chat in anthropic_messages.translate(given, context.report.skipped):
        yield {**chat, "timestamp": message.get("created_at")}


def _in_time_order(messages: Placed, context: FileContext) -> Placed:
    """Among messages of one time, each question comes before its answer."""
    seen, ranks = Counter[object](), []
    for _, message in messages:
        if not (
            time := isinstance(message, dict) and context.clock.peek(message.get("created_at"))
        ):
            return messages
        is_answer = message.get("sender") != "human"
        seen[time, is_answer] += 1
        ranks.append((time, seen[time, is_answer], is_answer))
    alternates = all(is_answer == index % 2 for index, (*_, is_answer) in enumerate(ranks))
    if alternates and all(first[0] <= second[0] for first, second in pairwise(ranks)):
        return messages
    return [messages[index] for index in sorted(range(len(ranks)), key=ranks.__getitem__)]


FORMAT = ConversationFormat(lambda record: "chat_messages" in record, _read)
