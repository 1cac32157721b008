"""All that is held on one user as JSON data, and back. docs/privacy.md has the layout."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from llamamem.errors import InputError
from llamamem.records.codec import decode, encode, storable_json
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
from llamamem.records.prompt import PromptRecord
from llamamem.stores.contract import Read, Write
from llamamem.stores.ledger import Ledger, until_committed
from llamamem.stores.names import (
    FACT_EDITS,
    FACTS,
    JOURNAL,
    MESSAGES,
    PROMPTS,
    STATE,
    SUMMARIES,
    list_name,
    parse_list_name,
)
from llamamem.stores.session_log import place, replacement, shared_start

# Encoded records, by the name of their list.
Lists = dict[str, list[bytes]]


class SessionArchive(msgspec.Struct):
    session_id: str
    messages: list[Message] = []
    state: dict[str, Any] = {}
    summaries: list[Summary] = []
    fact_batches: list[FactBatch] = []
    prompts: list[PromptRecord] = []


class Archive(msgspec.Struct):
    llamamem_export: Literal[1]
    user_id: str
    sessions: list[SessionArchive]
    fact_edits: list[FactEdit] = []


def _read_archive(ledger: Ledger, user_id: str) -> Archive:
    """A user's records, as of one moment."""
    names = [name for name in ledger.lists(user_id) if name != JOURNAL]
    found = dict(zip(names, ledger.read(user_id, *map(Read, names)), strict=True))

    def items(name: str) -> list[bytes]:
        return found[name].items if name in found else []

    sessions = [
        SessionArchive(
            session,
            decode(items(list_name(MESSAGES, session)), Message),
            next(iter(decode(items(list_name(STATE, session)), dict)), {}),
            decode(items(list_name(SUMMARIES, session)), Summary),
            decode(items(list_name(FACTS, session)), FactBatch),
            decode(items(list_name(PROMPTS, session)), PromptRecord),
        )
        for session in sorted({s for _, s in map(parse_list_name, names) if s is not None})
    ]
    return Archive(1, user_id, sessions, decode(items(FACT_EDITS), FactEdit))


def export(ledger: Ledger, user_id: str) -> dict[str, Any]:
    archive = _read_archive(ledger, user_id)
    batches = {session.session_id: session.fact_batches for session in archive.sessions}
    # For people to read. A restore works them out again from the batches and edits.
    facts = resolve_facts(batches, archive.fact_edits)
    data = msgspec.structs.asdict(archive) | {"facts": facts}
    return dict(json.loads(json.dumps(msgspec.to_builtins(data))))  # As a saved copy would be.


def restore(ledger: Ledger, data: Mapping[str, Any], user_id: str | None = None) -> int:
    """Add what the store lacks of an export, in one commit. Returns the messages added."""
    try:
        archive = msgspec.convert(data, Archive)
        _check(archive)
        given = _lists_of(archive)
    except msgspec.ValidationError as error:
        raise InputError(f"this is not an export that this version can read: {error}") from None
    except InputError:
        raise
    except KeyError, TypeError, ValueError:
        raise InputError("the export has a damaged block or text") from None
    user_id = archive.user_id if user_id is None else user_id

    def attempt() -> list[Write]:
        stored = dict(zip(given, ledger.read(user_id, *map(Read, given)), strict=True))
        merged = _merged({name: found.items for name, found in stored.items()}, given)
        writes = [replacement(name, stored[name], items) for name, items in merged.items()]
        ledger.commit(user_id, *writes)
        return writes

    writes = until_committed(attempt)
    if any(write.keep is not None for write in writes):
        ledger.on_removal(user_id)
    return sum(len(write.items) for write in writes if write.name.startswith(MESSAGES))


def _check(archive: Archive) -> None:
    """Refuse what would break every later prompt, or be lost."""
    if len({session.session_id for session in archive.sessions}) < len(archive.sessions):
        raise InputError("the export lists a session twice")
    dated: list[Message | Summary | Fact] = [it.added for it in archive.fact_edits if it.added]
    for session in archive.sessions:
        dated += [*session.messages, *session.summaries]
        dated += [fact for batch in session.fact_batches for fact in batch.facts]
        for message in session.messages:
            count_blocks(storable_json(message.blocks))
            to_chat_message(message)
    if any(record.timestamp.tzinfo is None for record in dated):
        raise InputError("the export has a timestamp without a time zone")


def _lists_of(archive: Archive) -> Lists:
    lists = {FACT_EDITS: list(map(encode, archive.fact_edits))}
    for session in archive.sessions:
        records: dict[str, Sequence[object]] = {
            MESSAGES: place(session.messages, 0),
            STATE: [storable_json(session.state)] if session.state else [],
            SUMMARIES: session.summaries,
            FACTS: session.fact_batches,
            PROMPTS: session.prompts,
        }
        for kind, values in records.items():
            lists[list_name(kind, session.session_id)] = list(map(encode, values))
    return lists


def _merged(stored: Lists, given: Lists) -> Lists:
    removed = removal_marks(decode(stored[FACT_EDITS] + given[FACT_EDITS], FactEdit))
    merged = {}
    for name in given:
        kind, session_id = parse_list_name(name)
        ours, theirs = (_without_facts(kind, side[name], removed) for side in (stored, given))
        messages = list_name(MESSAGES, session_id or "")
        if kind == FACT_EDITS:
            merged[name] = list(dict.fromkeys(ours + theirs))
        elif kind == STATE and 0 < len(stored[messages]) < len(given[messages]):
            merged[name] = theirs  # The session has gone on since it was last restored.
        elif shared_start(ours, theirs) == min(len(ours), len(theirs)):
            merged[name] = max(ours, theirs, key=len)
        elif kind == MESSAGES:
            raise InputError(f"session {session_id!r} holds other messages than the export does")
        else:
            merged[name] = ours
    return merged


def _without_facts(kind: str, items: list[bytes], removed: set[str]) -> list[bytes]:
    """A fact that was removed on one side must not live on in the other's records."""
    if kind == FACT_EDITS:
        edits = decode(items, FactEdit)
        return [encode(it) for it in edits if not (it.added and it.added.id in removed)]
    if kind == FACTS:
        return [
            encode(replace(it, facts=tuple(f for f in it.facts if f.id not in removed)))
            for it in decode(items, FactBatch)
        ]
    return items
