"""The Codex CLI's session logs: one event a line, of which some hold a Responses item."""

from collections.abc import Iterator

from llamamem.dialects import openai_items
from llamamem.dialects.chat_dicts import Json, kind_of
from llamamem.transcripts.recorded import FileContext, MessageFormat, Placed

_EVENTS = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
# The program writes these under the user's role.
_NOT_TYPED = ("<environment_context>", "<user_instructions>", "# AGENTS.md instructions")


def _recognises(event: Json) -> bool:
    return "payload" in event and kind_of(event) in _EVENTS


def _arrange(events: Placed, context: FileContext) -> Placed:
    """The other events repeat the items, or hold settings."""
    return [(place, event) for place, event in events if kind_of(event) == "response_item"]


def _translate(event: Json, context: FileContext) -> Iterator[Json]:
    match event.get("payload"):
        case {"role": "user", "content": [{"text": str(text)}, *_]} if text.startswith(_NOT_TYPED):
            context.report.skipped["hidden message"] += 1
        case dict(item):
            for chat in openai_items.translate(item, context.report.skipped):
                yield {**chat, "timestamp": event.get("timestamp")}


FORMAT = MessageFormat(_recognises, _translate, _arrange)
