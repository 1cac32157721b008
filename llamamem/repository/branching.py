"""Undoing a session's last turns, and copying a session."""

from collections.abc import Sequence

from llamamem.errors import InputError
from llamamem.records.message import Message, split_turns
from llamamem.repository.lists import MESSAGES, SESSION_KINDS, Change
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLog
from llamamem.repository.tail import Tail, place, with_whole_turns
from llamamem.stores.contract import ABSENT


def rewind(log: SessionLog, turns: int) -> list[Message]:
    """Remove the last `turns` turns, or as many as there are, and return their messages."""
    if isinstance(turns, bool) or not isinstance(turns, int) or turns < 0:
        raise InputError("turns must be a whole number, zero or more")

    def is_enough(stored: Sequence[Message]) -> bool:
        questions = [index for index, message in enumerate(stored) if message.role == "user"]
        return len(questions) >= turns and with_whole_turns(stored, questions[-turns]) is not None

    def attempt() -> list[Message]:
        old = log.read_back(is_enough)
        removed = [message for turn in split_turns(old.history)[-turns:] for message in turn]
        doomed = set(map(id, removed))
        if removed:
            log.rewrite(old, [message for message in old.messages if id(message) not in doomed])
        return removed

    return until_committed(attempt) if turns else []


def fork(source: SessionLog, target: SessionLog) -> None:
    """Copy all of `source`. Records keep their ids, which is how shared ones are shown once."""
    repository, owner = source.repository, source.owner
    originals = [kind.of(source.session_id) for kind in SESSION_KINDS]
    copies = [kind.of(target.session_id) for kind in SESSION_KINDS]

    def attempt() -> None:
        taken = repository.read_many(owner, [it.head() for it in copies])
        if source.key == target.key or any(found.version != ABSENT for found in taken):
            raise InputError(f"cannot fork to {target.session_id!r}: that session exists")
        changes = []
        for original, copy, stored in zip(
            originals, copies, repository.read_many(owner, originals), strict=True
        ):
            refusals = _refusals(source, Tail(*stored)) if copy.kind is MESSAGES else []
            changes.append(Change(copy, stored.records + refusals, expect=ABSENT))
            # If the source is erased meanwhile, the copy must not bring it back.
            changes.append(Change(original, expect=stored.version))
        repository.commit(owner, *changes)

    until_committed(attempt)


def _refusals(source: SessionLog, whole: Tail) -> list[Message]:
    """A call that waited in both sessions could be approved twice."""
    refusals, _ = source.refusals(whole, "it can only be decided in the session that made it.")
    return place(refusals, whole.end_offset)
