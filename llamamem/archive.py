"""All that is held on one user as JSON data, and back. docs/privacy.md has the layout."""

import json
from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from llamamem.errors import InputError
from llamamem.records.codec import storable_json
from llamamem.records.convert import to_chat_message
from llamamem.records.derived import (
    Fact,
    FactBatch,
    FactEdit,
    Summary,
    removal_marks,
    resolve_facts,
)
from llamamem.records.message import Message, count_blocks
from llamamem.records.prompt_record import Pointer, PromptRecord
from llamamem.records.session_extras import Approval, SessionDetails
from llamamem.records.turns import in_turn_order
from llamamem.repository.core import Repository
from llamamem.repository.lists import (
    APPROVALS,
    DETAILS,
    FACT_EDITS,
    FACTS,
    MESSAGES,
    PROMPTS,
    STATE,
    SUMMARIES,
    Change,
    ListId,
    replacement,
    shared_start,
)
from llamamem.repository.names import user_id_of
from llamamem.repository.retrying import until_committed
from llamamem.repository.tail import place

type Records = dict[ListId[Any], list[Any]]

_EXPORTED = (MESSAGES, STATE, SUMMARIES, FACTS, PROMPTS, DETAILS, APPROVALS)
_EDITS = FACT_EDITS.of()
_POINTER_FIELDS = sum(field.required for field in msgspec.structs.fields(Pointer))


class SessionArchive(msgspec.Struct):
    """One session in an export."""

    session_id: str
    messages: list[Message] = []
    state: dict[str, Any] = {}
    summaries: list[Summary] = []
    fact_batches: list[FactBatch] = []
    prompts: list[PromptRecord] = []
    details: SessionDetails | msgspec.UnsetType = msgspec.UNSET
    approvals: list[Approval] | msgspec.UnsetType = msgspec.UNSET


class Archive(msgspec.Struct):
    """One user's export. Version 1 is a subset of version 2."""

    llamamem_export: Literal[1, 2]
    user_id: str
    sessions: list[SessionArchive]
    fact_edits: list[FactEdit] = []


def export(repository: Repository, owner: str) -> dict[str, Any]:
    """A user's records, as of one moment."""
    wanted = [_EDITS, *(it for it in repository.lists(owner) if it.kind in _EXPORTED)]
    stored = repository.read_many(owner, wanted)
    found = {list_id: it.records for list_id, it in zip(wanted, stored, strict=True)}
    sessions = []
    for name in sorted({it.session_id for it in wanted if it.session_id is not None}):
        messages, state, summaries, facts, prompts, details, approvals = (
            found.get(kind.of(name), []) for kind in _EXPORTED
        )
        session = SessionArchive(name, messages, next(iter(state), {}), summaries, facts, prompts)
        session.details = next(iter(details), msgspec.UNSET)
        session.approvals = approvals or msgspec.UNSET
        sessions.append(session)
    archive = Archive(2, user_id_of(owner), sessions, found[_EDITS])
    # For people to read. A restore works them out again from the batches and edits.
    facts = resolve_facts({it.session_id: it.fact_batches for it in sessions}, archive.fact_edits)
    data = msgspec.structs.asdict(archive) | {"facts": facts}
    saved = dict(json.loads(json.dumps(msgspec.to_builtins(data))))  # As a saved copy would be.
    for record in (it for session in saved["sessions"] for it in session["prompts"]):
        for pointer in (*record.get("recalled", ()), *record.get("missed", ())):
            # Fields at their defaults are left out, which msgspec does not do for arrays.
            while len(pointer) > _POINTER_FIELDS and not pointer[-1] and pointer[-1] != "":
                pointer.pop()
    return saved


def counts_of(data: Mapping[str, Any]) -> dict[str, int]:
    """How much an export holds."""
    messages = sum(len(session["messages"]) for session in data["sessions"])
    return {"sessions": len(data["sessions"]), "messages": messages, "facts": len(data["facts"])}


def parse(data: Mapping[str, Any]) -> Archive:
    """An export, checked for all that would break later prompts, or be lost."""
    try:
        archive = msgspec.convert(data, Archive)
        _check(archive)
    except msgspec.ValidationError as error:
        raise InputError(f"this is not an export that this version can read: {error}") from None
    except InputError:
        raise
    except KeyError, TypeError, ValueError:
        raise InputError("the export has a damaged block or text") from None
    return archive


def restore(repository: Repository, archive: Archive, owner: str) -> int:
    """Add what the store lacks of an export, in one commit. Returns the messages added."""
    given = _records_of(archive)
    if redactor := repository.redactor:  # First, so that a second restore finds what it stored.
        given = {list_id: list(redactor.records(records)) for list_id, records in given.items()}
        given |= {it: place(records, 0) for it, records in given.items() if it.kind is MESSAGES}

    def attempt() -> list[Change]:
        stored = dict(zip(given, repository.read_many(owner, given), strict=True))
        merged = _merged({list_id: found.records for list_id, found in stored.items()}, given)
        changes = [replacement(it, stored[it], records) for it, records in merged.items()]
        repository.commit(owner, *changes, is_removal=any(it.keep is not None for it in changes))
        return changes

    return sum(len(it.records) for it in until_committed(attempt) if it.list_id.kind is MESSAGES)


def _check(archive: Archive) -> None:
    if len({session.session_id for session in archive.sessions}) < len(archive.sessions):
        raise InputError("the export lists a session twice")
    dated: list[Message | Summary | Fact] = [it.added for it in archive.fact_edits if it.added]
    for session in archive.sessions:
        dated += [*session.messages, *session.summaries]
        dated += [fact for batch in session.fact_batches for fact in batch.facts]
        for message in session.messages:
            if _names_a_file(blocks := storable_json(message.blocks)):
                raise InputError("the export has a block with a `path`, which names a local file")
            count_blocks(blocks)
            to_chat_message(message)
        if len(in_turn_order(session.messages)) < len(session.messages):
            raise InputError("the export has a message whose `turn` is not in its session")
    if any(record.timestamp.tzinfo is None for record in dated):
        raise InputError("the export has a timestamp without a time zone")
    for list_id, records in _records_of(archive).items():
        list_id.kind.encode(records)


def _names_a_file(blocks: object) -> bool:
    """Stored attachments are inlined. One with a path would send that file to the model."""
    if isinstance(blocks, list):
        return any(map(_names_a_file, blocks))
    if not isinstance(blocks, dict):
        return False
    is_local = blocks.get("path") or str(blocks.get("url")).lower().startswith("file:")
    return bool(is_local) or any(
        _names_a_file(blocks.get(it)) for it in ("content", "cited_content")
    )


def _records_of(archive: Archive) -> Records:
    records: Records = {_EDITS: archive.fact_edits}
    for it in archive.sessions:
        state = [storable_json(it.state)] if it.state else []
        details = [it.details] if it.details else []
        lists: tuple[list[Any], ...] = (
            *(place(it.messages, 0), state, it.summaries, it.fact_batches, it.prompts),
            *(details, it.approvals or []),
        )
        records |= zip((kind.of(it.session_id) for kind in _EXPORTED), lists, strict=True)
    return records


def _merged(stored: Records, given: Records) -> Records:
    removed = removal_marks(stored[_EDITS] + given[_EDITS])
    merged = {}
    for list_id in given:
        _, kind, session_id = list_id
        ours, theirs = (_without_facts(list_id, side, removed) for side in (stored, given))
        messages = MESSAGES.of(session_id)
        if kind in (FACT_EDITS, APPROVALS):
            merged[list_id] = list(dict.fromkeys(ours + theirs))
        elif kind is STATE and 0 < len(stored[messages]) < len(given[messages]):
            merged[list_id] = theirs  # The session has gone on since it was last restored.
        elif shared_start(ours, theirs) == min(len(ours), len(theirs)):
            merged[list_id] = max(ours, theirs, key=len)
        elif kind is MESSAGES:
            raise InputError(f"session {session_id!r} holds other messages than the export does")
        else:
            merged[list_id] = ours
    return merged


def _without_facts(list_id: ListId[Any], side: Records, removed: set[str]) -> list[Any]:
    """A fact that was removed on one side must not live on in the other's records."""
    records = side[list_id]
    if list_id.kind is FACT_EDITS:
        return [it for it in records if not (it.added and it.added.id in removed)]
    if list_id.kind is FACTS:
        return [
            replace(it, facts=tuple(fact for fact in it.facts if fact.id not in removed))
            for it in records
        ]
    return records
