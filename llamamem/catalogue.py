"""Listing and searching what is stored. This needs no LlamaIndex, which takes a second to load."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from llamamem.config import Config
from llamamem.config.schema import time_zone
from llamamem.errors import InputError
from llamamem.recall.service import Recall
from llamamem.records.codec import to_timestamp
from llamamem.records.prompt_record import Hit, Kind
from llamamem.repository.core import Repository
from llamamem.repository.directory import SessionDirectory, SessionInfo
from llamamem.repository.names import check_id, check_limit, owner_of, scope_of, user_id_of
from llamamem.repository.session_log import SessionLogs


@dataclass(eq=False, repr=False, kw_only=True)
class Catalogue:
    """The part of an `Engine` that lists users and sessions, and searches their memories."""

    config: Config
    logs: SessionLogs
    recall: Recall
    _directory: SessionDirectory
    # What its users' owner names start with. Empty outside any tenant.
    scope: str = ""

    @property
    def repository(self) -> Repository:
        """The typed layer over the store. It knows users by the names that `owner` gives."""
        return self.logs.repository

    def owner(self, user_id: str) -> str:
        """A user's name in the repository, which includes this engine's tenant."""
        return owner_of(user_id, self.scope)

    def users(self) -> list[str]:
        """The ids of this engine's users, sorted. Those of its tenants are not among them."""
        owners = self.repository.owners(self.scope)
        return sorted(user_id_of(owner) for owner in owners if scope_of(owner) == self.scope)

    def sessions(
        self,
        user_id: str,
        limit: int | None = None,
        *,
        before: str | SessionInfo | None = None,
        where: Mapping[str, Any] | None = None,
    ) -> list[SessionInfo]:
        """A user's sessions, the most recently active last.

        `limit` takes the newest, `before` is the first session of the previous page, and `where`
        holds values that a session's metadata must have.
        """
        check_limit(limit)
        if isinstance(before, SessionInfo):
            before = before.session_id
        elif before is not None:
            check_id(before, "before")
        if not isinstance(where, Mapping | None):
            raise InputError("`where` takes a dict of metadata keys and values")
        return self._directory.page(self.owner(user_id), limit, before, where or {})

    def search(
        self,
        query: str,
        user_id: str,
        limit: int = 5,
        *,
        session_id: str | None = None,
        kind: Kind | Sequence[Kind] | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        where: Mapping[str, Any] | None = None,
        min_relevance: float = 0.0,
    ) -> list[Hit]:
        """The best matches in one user's memory, best first.

        `where` keeps the messages whose metadata has those values, and `min_relevance` the hits
        that match at least that well, from 0 to 1. Times without a zone are in the config's.
        """
        owner = self.owner(user_id)
        if not isinstance(query, str) or not isinstance(limit, int) or limit < 1:
            raise InputError("`search` takes a string, and a limit of 1 or more")
        if not isinstance(where, Mapping | None):
            raise InputError("`where` takes a dict of metadata keys and values")
        if not (isinstance(min_relevance, int | float) and 0 <= min_relevance <= 1):
            raise InputError("`min_relevance` takes a number from 0 to 1")
        zone = time_zone(self.config.timezone)
        start, end = (None if time is None else to_timestamp(time, zone) for time in (since, until))
        return self.recall.search(
            query,
            owner,
            limit,
            session_id=session_id,
            kind=kind,
            since=start,
            until=end,
            where=where,
            min_relevance=min_relevance,
            now=datetime.now(zone),
        )
