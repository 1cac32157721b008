"""Attachments in a prompt: fetching them off the event loop, and leaving out earlier ones."""

import re
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, TextBlock

from llamamem.models.providers import with_chat_blocks
from llamamem.records.convert import MEDIA_FIELDS

_MARK = re.compile(rf"\n?\[(?:{'|'.join(MEDIA_FIELDS)})(?: .{{1,900}}?)? not shown\]")


def attachment_mark(kind: str, title: str | None) -> str:
    """What stands in a prompt for an attachment that is not sent."""
    return f"[{kind} {title[:80]!r} not shown]" if title else f"[{kind} not shown]"


def without_marks(text: str) -> str:
    """A message's own text, from its copy in a prompt."""
    return _MARK.sub("", text).removeprefix("\n") if "not shown]" in text else text


def without_earlier_attachments(messages: list[ChatMessage]) -> list[ChatMessage]:
    """`messages` with a mark for each attachment, but for those of the question itself."""
    question = max((i for i, m in enumerate(messages) if m.role == "user"), default=0)
    return [
        message if i == question else with_chat_blocks(message, list(map(_marked, message.blocks)))
        for i, message in enumerate(messages)
    ]


def has_links(messages: list[ChatMessage]) -> bool:
    """Whether an attachment is given by its address on the web."""
    return any(_is_link(block) for message in messages for block in message.blocks)


def with_links_fetched(messages: list[ChatMessage]) -> list[ChatMessage]:
    """`messages` with the content of each linked attachment. This blocks."""
    return [with_chat_blocks(m, list(map(_fetched, m.blocks))) for m in messages]


def _marked(block: Any) -> Any:
    if block.block_type not in MEDIA_FIELDS:
        return block
    return TextBlock(text=attachment_mark(block.block_type, getattr(block, "title", None)))


def _is_link(block: Any) -> bool:
    return block.block_type in MEDIA_FIELDS and str(block.url).startswith("http")


def _fetched(block: Any) -> Any:
    if not _is_link(block):
        return block
    content = getattr(block, f"resolve_{block.block_type}")().read()
    return type(block)(**dict(block) | {"url": None, MEDIA_FIELDS[block.block_type]: content})
