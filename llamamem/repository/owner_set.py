"""A set of users, kept in the bookkeeping so that finding them does not visit the others."""

import time
from collections import defaultdict
from contextlib import suppress
from itertools import batched
from typing import TYPE_CHECKING

import msgspec

from llamamem.repository.lists import Change, ListId, ListKind, Stored
from llamamem.repository.names import BOOKKEEPING, hashed
from llamamem.stores.contract import Conflict, Version

if TYPE_CHECKING:
    from llamamem.repository.core import Repository

# Writers to one shard share a lock, and listing the set takes a call for each.
SHARDS = 4
LISTS_PER_CALL = 500


class Member(msgspec.Struct, frozen=True, array_like=True):
    """One user's entry in a set."""

    owner: str
    added: float


MEMBERS = ListKind("member", Member)


class OwnerSet:
    """Each entry is a list of its own. Its name is a hash, and only its record holds the id."""

    def __init__(self, repository: Repository, name: str) -> None:
        self._repository = repository
        self._shards = [f"{BOOKKEEPING}{name}-{number}" for number in range(SHARDS)]

    def add(self, *owners: str) -> None:
        """Add these users. One who is there already gets a new version."""
        now = time.time()
        changes: dict[str, list[Change]] = defaultdict(list)
        for owner in owners:
            shard, entry = self._place(owner)
            changes[shard].append(Change(entry, [Member(owner, now)], keep=0))
        for shard, in_shard in changes.items():
            for some in batched(in_shard, LISTS_PER_CALL, strict=False):
                self._repository.commit(shard, *some)

    def entry(self, owner: str) -> Stored[Member]:
        """The user's entry, which has no record if they are not in the set."""
        return self._repository.read(*self._place(owner))

    def remove(self, owner: str, version: Version) -> None:
        """Remove the user, unless they have been added again since `version` was read."""
        shard, entry = self._place(owner)
        if version.length:
            with suppress(Conflict):
                self._repository.commit(shard, Change(entry, keep=0, expect=version))

    def members(self, scope: str = "", limit: int | None = None) -> tuple[list[str], int]:
        """The `limit` users in `scope` who were added last, and how many there are in all."""
        prefix = f"{MEMBERS.name}:{_tenant_tags(scope)}"
        entries = sorted(
            (head.written, shard, entry)
            for shard in self._shards
            for entry, head in self._repository.lists(shard).items()
            if entry.name.startswith(prefix)
        )
        wanted: dict[str, list[ListId[Member]]] = defaultdict(list)
        for _, shard, entry in entries if limit is None else entries[-limit:]:
            wanted[shard].append(entry)
        found = [
            member
            for shard, in_shard in wanted.items()
            for some in batched(in_shard, LISTS_PER_CALL, strict=False)
            for stored in self._repository.read_many(shard, some)
            for member in stored.records
        ]
        return [member.owner for member in sorted(found, key=lambda it: it.added)], len(entries)

    def _place(self, owner: str) -> tuple[str, ListId[Member]]:
        name = hashed(owner)
        return self._shards[int(name[0], 16) % SHARDS], MEMBERS.of(_tenant_tags(owner) + name)


def _tenant_tags(name: str) -> str:
    """A hash for each tenant in an owner's name or a scope, so that a prefix selects a tenant."""
    return "".join(f"{hashed(tenant)}." for tenant in name.split("/")[:-1])
