"""Stores conversations in batches. Each is one commit, checked against what it was planned on."""

from collections.abc import Iterable, Sequence
from itertools import chain, count
from typing import NamedTuple

from llamamem.errors import InputError
from llamamem.records.message import Message
from llamamem.repository.lists import MESSAGES, Change, shared_start
from llamamem.repository.names import owner_of
from llamamem.repository.retrying import until_committed
from llamamem.repository.session_log import SessionLogs
from llamamem.repository.tail import Tail, place
from llamamem.transcripts.conversations import Conversation, Entry
from llamamem.transcripts.disk_tally import DiskTally
from llamamem.transcripts.session_matching import Match, match, merge, session_names

# A batch this large is worth asking whether its user is new, which spares most of its reads.
LARGE_BATCH = 100
_UNCLAIMED = -1


class Placement(NamedTuple):
    """Where a conversation was stored, and how much of it was new."""

    # None if it was refused, since its id may stand for another person.
    session_id: str | None
    added: int
    # The session's messages that nobody had asked to distill before this run.
    undistilled: list[Message]


class SessionWriter:
    """Adds to each session what it lacks of its conversation."""

    def __init__(self, logs: SessionLogs, *, scope: str, distill: bool, dry_run: bool) -> None:
        self._scope = scope
        self._logs, self._distill, self._dry_run = logs, distill, dry_run
        # Two conversations in one file are two, even if one is the start of the other. So this
        # holds which file last claimed each session, and how many copies of a conversation it had.
        self._tally = DiskTally()
        # Those who had nothing stored before this run. The tally knows all their sessions.
        self._new_owners: set[str] = set()

    def close(self) -> None:
        """Delete the temporary file."""
        self._tally.close()

    def write(self, batch: Sequence[Conversation]) -> list[Placement]:
        """Store conversations of one user, in one commit."""
        if redactor := self._logs.repository.redactor:  # They are compared with masked sessions.
            batch = [
                it._replace(
                    entries=[e._replace(message=redactor.message(e.message)) for e in it.entries]
                )
                for it in batch
            ]
        owner, attempts = owner_of(batch[0].user_id, self._scope), count()
        if len(batch) >= LARGE_BATCH and not self._logs.repository.changes(owner, None)[0].length:
            self._new_owners.add(owner)

        def attempt() -> list[Placement]:
            if next(attempts):  # Somebody else is writing too.
                self._new_owners.discard(owner)
            self._tally.discard()
            plan, options = _Plan(self._logs, owner), self._options(batch)
            self._read(plan, list(chain.from_iterable(options)))
            placements = [self._place(*it, plan) for it in zip(batch, options, strict=True)]
            if not self._dry_run:
                plan.commit()
            self._tally.save()
            return placements

        return until_committed(attempt)

    def _options(self, batch: Sequence[Conversation]) -> list[list[str]]:
        """For each: its own id, or a name for each of its starts and a last resort."""
        options = [
            [it.session_id] if it.session_id is not None else session_names(it) for it in batch
        ]
        unnamed = [
            (it.file, names)
            for it, names in zip(batch, options, strict=True)
            if it.session_id is None
        ]
        self._tally.fetch((file, names[-1]) for file, names in unnamed)
        for file, names in unnamed:
            self._tally[file, names[-1]] += 1
            names.append(f"{names[-1]}-{self._tally[file, names[-1]]}")
        return options

    def _read(self, plan: _Plan, names: list[str]) -> None:
        self._tally.fetch([(plan.owner, name) for name in names])
        if plan.owner in self._new_owners:
            names = [name for name in names if self._tally[plan.owner, name]]
        plan.read(names)

    def _place(self, conversation: Conversation, options: list[str], plan: _Plan) -> Placement:
        entries, claim = conversation.entries, conversation.file + 1
        has_id = conversation.session_id is not None
        taken = plan.matches(entries, options)
        if has_id and not all(it.fits for it in taken.values()):
            if conversation.is_own_user:
                return Placement(None, 0, [])
            self._read(plan, options := [*options, *session_names(conversation)])
            taken = plan.matches(entries, options)
        fitting = [
            it
            for it in taken
            if taken[it].fits and (has_id or self._tally[plan.owner, it] != claim)
        ]
        if fitting:
            name = max(fitting, key=lambda it: (taken[it].shared, taken[it].is_whole))
        else:
            name = _free_name(options, taken, has_id)
        before = plan.sessions.get(name, ())
        best = taken.get(name, Match(True, []))
        key = plan.owner, name
        self._tally[key] = claim if best.is_whole and not has_id else self._tally[key] or _UNCLAIMED
        plan.sessions[name] = after = merge(entries, before, best, self._distill)
        done = {message.id for message in before if message.distill}
        return Placement(name, len(after) - len(before), [it for it in after if it.id not in done])


class _Plan:
    """One user's sessions as they were read, and as they are to be."""

    def __init__(self, logs: SessionLogs, owner: str) -> None:
        self._logs, self.owner = logs, owner
        self._stored: dict[str, Tail] = {}
        self.sessions: dict[str, Sequence[Message]] = {}

    def read(self, session_ids: Iterable[str]) -> None:
        unread = {it for it in session_ids if it not in self.sessions}
        found = self._logs.repository.read_many(self.owner, map(MESSAGES.of, unread))
        for name, stored in zip(unread, found, strict=True):
            if stored.records:
                self._stored[name] = Tail(*stored)
                self.sessions[name] = self._stored[name].history

    def matches(self, entries: Sequence[Entry], session_ids: list[str]) -> dict[str, Match]:
        return {it: match(entries, self.sessions[it]) for it in session_ids if it in self.sessions}

    def commit(self) -> None:
        writes = []
        for name, messages in self.sessions.items():
            old = self._stored.get(name, Tail())
            if shared_start(old.history, messages) < len(old.messages):
                self._logs.log(self.owner, name).set_history(old, messages)
            elif added := place(messages[len(old.messages) :], old.end_offset):
                writes.append(Change(MESSAGES.of(name), added, expect=old.version))
        if writes:
            # Waking the background work for each session would only slow the load.
            self._logs.repository.commit(self.owner, *writes, is_quiet=True)


def _free_name(options: list[str], taken: dict[str, Match], has_id: bool) -> str:
    """Its own id, or else the first free name that its differing start gives."""
    if options[0] not in taken:
        return options[0]
    shared = max(it.shared for it in taken.values())
    start = min(shared + has_id, len(options) - 2 + has_id)
    free = (name for name in (*options[start:], *options[:start]) if name not in taken)
    if (name := next(free, None)) is None:
        raise InputError("every session that it could go in holds another conversation")
    return name
