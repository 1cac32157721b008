"""What becomes of a session's other lists when some of its messages are removed."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from llamamem.records.session_extras import SessionDetails
from llamamem.records.vectors import without_sources
from llamamem.repository.core import Repository
from llamamem.repository.lists import (
    APPROVALS,
    DETAILS,
    DOCUMENTS,
    FACTS,
    MESSAGE_VECTORS,
    PROMPTS,
    SUMMARIES,
    Change,
    ListKind,
    replacement,
)


class Removal(NamedTuple):
    """A change to a session's messages."""

    # The messages before this position stay as they are.
    keep: int
    # The ids of the messages that are no longer anywhere in the session.
    gone: Collection[str]
    # The ids of those that stay, but with other content.
    edited: Collection[str] = ()


def _details(records: list[SessionDetails], removal: Removal) -> list[SessionDetails]:
    given = [SessionDetails(None, it.metadata) if it.is_title_derived else it for it in records]
    return [details for details in given if details != SessionDetails()]


# For each kind of list: its records that outlast a removal.
SURVIVORS: dict[ListKind[Any], Callable[[list[Any], Removal], Sequence[Any]]] = {
    SUMMARIES: lambda summaries, removal: [it for it in summaries if it.stop <= removal.keep],
    FACTS: lambda batches, removal: [
        it.up_to(removal.keep) for it in batches if it.start < removal.keep
    ],
    DETAILS: _details,
    MESSAGE_VECTORS: lambda items, removal: without_sources(
        items, [*removal.gone, *removal.edited]
    ),
    PROMPTS: lambda records, removal: [
        it
        for it in records
        if it.question_id not in removal.gone and it.reply_id not in removal.gone
    ],
    DOCUMENTS: lambda records, removal: [
        it for it in records if it.question_id not in removal.gone
    ],
    APPROVALS: lambda records, removal: [
        it for it in records if it.call.rpartition("-")[0] not in removal.gone
    ],
}


def derived_changes(
    repository: Repository, owner: str, session_id: str, removal: Removal
) -> list[Change]:
    """The changes to commit together with a removal."""
    list_ids = [kind.of(session_id) for kind in SURVIVORS]
    return [
        replacement(list_id, stored, SURVIVORS[list_id.kind](stored.records, removal))
        for list_id, stored in zip(list_ids, repository.read_many(owner, list_ids), strict=True)
    ]
