"""The audit log: who exported, removed or approved how much, and when. It holds no text.

Entries are bookkeeping, so they outlive an erasure. Each user has a list of them, which is named
by a hash of the user's id.
"""

import logging
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec.structs import replace

from llamamem.errors import InputError, StoreError
from llamamem.repository.core import Repository
from llamamem.repository.lists import Change, ListId, ListKind
from llamamem.repository.names import hashed, scope_of, shard, user_id_of

log = logging.getLogger("llamamem")

MAX_ACTOR_CHARS = 256
# Stands for an actor who is the user in question, whose id must not be kept.
THE_USER = "(the user)"

type Action = Literal[
    "export",
    "restore",
    "erase",
    "erase_all",
    "forget",
    "add_fact",
    "remove_fact",
    "approve",
    "refuse",
    "encrypt",
    "add_key",
    "rotate_key",
]


class AuditEntry(msgspec.Struct, frozen=True):
    """One thing that was done to a user's data, or to a whole tenant or store."""

    action: Action
    # Who did it, if the caller said.
    actor: str | None
    timestamp: datetime
    counts: dict[str, int]
    # The same for all of one user's entries. None if the entry is about no single user.
    pseudonym: str | None


AUDIT = ListKind("audit", AuditEntry)


class AuditLog:
    """The entries of one tenant, or of the users who are in none."""

    def __init__(self, repository: Repository, scope: str = "") -> None:
        self._repository, self._tenant = repository, hashed("tenant", scope)

    @classmethod
    def of(cls, repository: Repository, owner: str) -> AuditLog:
        """The log that holds this owner's entries."""
        return cls(repository, scope_of(owner))

    def record(
        self, action: Action, owner: str | None, actor: str | None, counts: Mapping[str, int]
    ) -> None:
        """Add an entry, or raise `StoreError`."""
        if owner is not None and actor == user_id_of(owner):
            actor = THE_USER
        pseudonym = None if owner is None else hashed("audit", owner)
        entry = AuditEntry(action, actor, datetime.now(UTC), dict(counts), pseudonym)
        keeper, entries = self._place(pseudonym)
        # A full Redis refuses a commit only if that starts by adding.
        self._repository.commit(keeper, Change(AUDIT.of(), keep=0), Change(entries, [entry]))

    def record_done(
        self, action: Action, owner: str | None, actor: str | None, counts: Mapping[str, int]
    ) -> None:
        """Add an entry for a change that is stored already, so that it must not seem to fail."""
        try:
            self.record(action, owner, actor, counts)
        except StoreError as error:
            log.error("the audit log lacks an entry for %s %s: %s", action, dict(counts), error)

    def entries(self, owner: str | None = None) -> list[AuditEntry]:
        """One user's entries, or all of them, oldest first."""
        if owner is not None:
            found = self._repository.read(*self._place(hashed("audit", owner))).records
            user_id = user_id_of(owner)
            return [replace(it, actor=user_id) if it.actor == THE_USER else it for it in found]
        found = []
        for keeper in [shard("audit", digit) for digit in "0123456789abcdef"]:
            lists = self._repository.lists(keeper)
            ours = [it for it in lists if (it.session_id or "").startswith(self._tenant)]
            for stored in self._repository.read_many(keeper, ours):
                found += stored.records
        return sorted(found, key=lambda entry: entry.timestamp)

    def _place(self, pseudonym: str | None) -> tuple[str, ListId[AuditEntry]]:
        return shard("audit", pseudonym or self._tenant), AUDIT.of(self._tenant + (pseudonym or ""))


def check_actor(actor: object) -> None:
    """Refuse what cannot name an actor."""
    if actor is not None and not (
        isinstance(actor, str) and actor.isprintable() and 0 < len(actor) <= MAX_ACTOR_CHARS
    ):
        raise InputError(f"actor must be a name of 1 to {MAX_ACTOR_CHARS} printable characters")
