"""ChatGPT's data export: a tree of nodes, of which the user sees one branch."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from llamamem.dialects.chat_dicts import Json, Skipped, tool_call
from llamamem.errors import InputError
from llamamem.transcripts.field_names import to_id
from llamamem.transcripts.recorded import (
    ConversationFormat,
    FileContext,
    Recorded,
    count_attachments,
)
from llamamem.transcripts.shapes.trees import TreeNode, visible_branch

_SPEECH = ("text", "multimodal_text", "code")
# The app draws citations and links from marks: U+E200, a kind and values split by U+E202, U+E201.
_MARK = re.compile(
    r"( ?)\ue200([^\ue200\ue201]{0,10000})\ue201|[\ue200-\ue206]| ?【\d+(?::\d+)?†[^【】]{0,200}】"
)


def _read(record: Json, place: str, context: FileContext) -> Recorded:
    mapping = record.get("mapping")
    if not isinstance(mapping, dict) or not all(isinstance(it, dict) for it in mapping.values()):
        raise InputError("it has no `mapping` of nodes")
    nodes = []
    for key, node in mapping.items():
        message = node.get("message") or None
        time = message.get("create_time") if isinstance(message, dict) else None
        nodes.append(TreeNode(f"{place}, node {key[:40]}", message, key, node.get("parent"), time))
    return Recorded(
        place,
        visible_branch(nodes, record.get("current_node"), context),
        _translate,
        user_id=context.fields.id(record, "user"),
        session_id=context.fields.id(record, "session") or to_id(record.get("id")),
        started=record.get("create_time"),
    )


def _translate(message: Json, context: FileContext) -> Iterator[Json]:
    match message:
        case {"author": {"role": role} as author, "content": dict(content)}:
            kind = str(content.get("content_type", "text"))
        case _:
            raise InputError("a message needs `author.role` and `content`")
    metadata = message["metadata"] if isinstance(message.get("metadata"), dict) else {}
    recipient, skipped = message.get("recipient") or "all", context.report.skipped
    chat = {"role": role, "timestamp": message.get("create_time")}
    if role == "tool":
        yield {**chat, "name": author.get("name"), "content": _text(content, skipped)}
    elif role == "assistant" and recipient != "all":
        yield {**chat, "tool_calls": [tool_call(recipient, _arguments(content, skipped))]}
    elif metadata.get("is_visually_hidden_from_conversation"):
        skipped["hidden message"] += 1
    elif kind not in _SPEECH:
        skipped[kind] += 1
    else:
        count_attachments(metadata, context, "attachments")
        yield {**chat, "content": _text(content, skipped)}


def _arguments(content: Json, skipped: Skipped) -> Json:
    """Some tools take JSON and others code, but providers accept only an object."""
    text = _text(content, skipped)
    with suppress(ValueError):
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    return {"input": text}


def _text(content: Json, skipped: Skipped) -> str:
    parts = content.get("parts")
    if not isinstance(parts, list):
        parts = [content.get("text") or content.get("result") or content]
    texts = []
    for part in parts:
        match part:
            case str(text) | {"text": str(text)}:  # The second is what was said in voice mode.
                texts.append(text if text.isascii() else _MARK.sub(_shown, text))
            case {"content_type": str(kind)}:
                skipped[kind] += 1
            case _:
                skipped["unknown part"] += 1
    return "\n".join(filter(None, texts))


def _shown(mark: re.Match[str]) -> str:
    """The words of the sentence that a mark stands for. A citation stands for none."""
    match (mark[2] or "").split("\ue202"):
        case ["entity" | "product_entity", value, *_]:
            with suppress(ValueError, LookupError, TypeError):
                value = str(json.loads(value)[1])  # As in ["city", "Ghent", "in Belgium"].
            return mark[1] + value
        case ["url" | "link" | "link_title" | "video", words, *_]:
            return mark[1] + words
    return ""


FORMAT = ConversationFormat(lambda record: "mapping" in record, _read)
