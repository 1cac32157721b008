"""What a session stores beside its messages, its state and what a model derived from them."""

from typing import Any

import msgspec


class SessionDetails(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a list of chats shows of a session."""

    title: str | None = None
    metadata: dict[str, Any] = {}
    # A model wrote the title from the messages, so it goes when any of them is removed.
    is_title_derived: bool = False


class Approval(msgspec.Struct, frozen=True, omit_defaults=True):
    """The decision on a call that waited. It is stored before the call runs."""

    call: str
    is_granted: bool
    # Of the request that brought it, so that a repeat of it gets the same reply.
    turn_id: str | None = None


class Document(msgspec.Struct, frozen=True, omit_defaults=True):
    """A passage from a retriever or a document tool. It is never recalled or summarised."""

    node_id: str
    text: str
    score: float | None = None
    metadata: dict[str, Any] = {}
    # The id of the tool result that brought it. None for the turn's own retriever.
    result_id: str | None = None


class SeenDocuments(msgspec.Struct, frozen=True):
    """Documents that the model saw in one turn."""

    question_id: str
    documents: tuple[Document, ...]
