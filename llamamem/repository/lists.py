"""The kinds of list that a store holds, and the record type of each. See docs/format.md."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from llamamem.records.codec import decode, encode
from llamamem.records.derived import FactBatch, FactEdit, Summary
from llamamem.records.message import Message
from llamamem.records.prompt_record import PromptRecord
from llamamem.records.session_extras import Approval, SeenDocuments, SessionDetails
from llamamem.repository.names import decode_id, encode_id
from llamamem.stores.contract import JOURNAL_NAME, Version

_KINDS: dict[str, ListKind[Any]] = {}


class ListKind[R]:
    """Lists of one type of record. `bytes` records are stored as they are, and others as JSON."""

    def __init__(self, name: str, record: type[R], *, is_journalled: bool = True) -> None:
        self.name, self.record, self.is_journalled = name, record, is_journalled
        _KINDS[name] = self

    def __repr__(self) -> str:
        return self.name

    def of(self, session_id: str | None = None) -> ListId[R]:
        """A session's list of this kind or, with no session, the owner's own."""
        name = self.name if session_id is None else f"{self.name}:{encode_id(session_id)}"
        return ListId(name, self, session_id)

    def encode(self, records: Sequence[Any]) -> Sequence[bytes]:
        """The records as they are stored."""
        return records if self.record is bytes else [encode(record) for record in records]

    def decode(self, items: list[Any]) -> list[R]:
        """The records that `encode` was given."""
        return items if self.record is bytes else decode(items, self.record)


class ListId[R](NamedTuple):
    """One list of one owner."""

    name: str
    kind: ListKind[R]
    session_id: str | None

    def head(self) -> Span:
        """Reads the list's version, and none of its records."""
        return Span(self, 0, 0)


class Span(NamedTuple):
    """`records[start:stop]` of a list. A negative `start` counts from the end; `stop` cannot."""

    list_id: ListId[Any]
    start: int = 0
    stop: int | None = None


class Stored[R](NamedTuple):
    """Records that were read, and the version of their whole list."""

    version: Version
    records: list[R]


class Change(NamedTuple):
    """Cut a list down to `keep` records, if that is given, then append `records`.

    The commit fails unless the list is at `expect`: a version, or an epoch if appends are harmless.
    """

    list_id: ListId[Any]
    records: Sequence[Any] = ()
    keep: int | None = None
    expect: Version | int | None = None


# Each session has these.
MESSAGES = ListKind("messages", Message)
STATE: ListKind[dict[str, Any]] = ListKind("state", dict)
DETAILS = ListKind("details", SessionDetails)
SUMMARIES = ListKind("summaries", Summary)
FACTS = ListKind("facts", FactBatch)
PROMPTS = ListKind("prompts", PromptRecord, is_journalled=False)
DOCUMENTS = ListKind("documents", SeenDocuments, is_journalled=False)
APPROVALS = ListKind("approvals", Approval)
# Packed `VectorBatch`es: of the session's messages, and of its summaries and facts. The user's own
# list of note vectors is for the facts that were added by hand.
MESSAGE_VECTORS = ListKind("vectors", bytes)
NOTE_VECTORS = ListKind("note-vectors", bytes)
VECTOR_KINDS = (MESSAGE_VECTORS, NOTE_VECTORS)
SESSION_KINDS: tuple[ListKind[Any], ...] = (
    *VECTOR_KINDS,
    *(MESSAGES, STATE, DETAILS, SUMMARIES, FACTS, PROMPTS, DOCUMENTS, APPROVALS),
)
# Each user has these.
FACT_EDITS = ListKind("fact-edits", FactEdit)
JOURNAL = ListKind(JOURNAL_NAME, bytes)
_UNKNOWN = ListKind("unknown", bytes)


def parse_list_name(name: str) -> ListId[Any]:
    """The list that has this name in a store."""
    kind, has_session, session = name.partition(":")
    return ListId(name, _KINDS.get(kind, _UNKNOWN), decode_id(session) if has_session else None)


def stale_note_vectors(changes: Sequence[Change]) -> list[Change]:
    """The changes that remove the vectors of any summaries and facts that `changes` cut."""
    cut = [it.list_id for it in changes if it.keep is not None]
    notes = [it for it in cut if it.kind in (SUMMARIES, FACTS, FACT_EDITS)]
    stale = {NOTE_VECTORS.of(it.session_id) for it in notes} - {it.list_id for it in changes}
    return [Change(list_id, keep=0) for list_id in stale]


def shared_start(first: Sequence[object], second: Sequence[object]) -> int:
    """How many items the two have in common, counting from the start."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))


def replacement[R](list_id: ListId[R], old: Stored[R], new: Sequence[R]) -> Change:
    """The smallest change that turns the whole list `old` into `new`."""
    same = shared_start(old.records, new)
    return Change(list_id, new[same:], same if same < len(old.records) else None, old.version)
