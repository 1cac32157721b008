"""Removal from every layer, on request."""

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from llamamem.errors import StoreError
from llamamem.privacy.audit import AuditLog
from llamamem.recall.service import Recall
from llamamem.repository.core import Repository, Written
from llamamem.repository.lists import (
    FACT_EDITS,
    FACTS,
    MESSAGES,
    PROMPTS,
    STATE,
    SUMMARIES,
    ListKind,
)
from llamamem.runtime.tracing import span
from llamamem.runtime.worker import Worker

log = logging.getLogger("llamamem")

SCRUB_DELAY_SECONDS = 1
# For lists whose records are not what a receipt counts: how many a record holds.
_COUNTERS: dict[ListKind[Any], Callable[[Any], int]] = {
    STATE: len,
    SUMMARIES: lambda summary: bool(summary.text),
    FACTS: lambda batch: len(batch.facts),
    FACT_EDITS: lambda edit: edit.added is not None,
}


@dataclass(frozen=True)
class Receipt:
    """What an erasure removed."""

    sessions: int = 0
    messages: int = 0
    state_keys: int = 0
    summaries: int = 0
    facts: int = 0
    prompts: int = 0
    # Nothing can be recalled any more, but deleted vectors are still in the index's files.
    index_pending: bool = False


class Eraser:
    """Erases users, sessions and tenants, and clears the store's files after any removal."""

    def __init__(self, repository: Repository, recall: Recall) -> None:
        self._repository, self._recall = repository, recall
        self._worker: Worker[None] = Worker("scrubbing the store", lambda _: self._scrub())
        self._needs_scrub = False
        repository.watch(self._scrub_soon)

    def erase(self, owner: str, session_id: str | None = None, actor: str | None = None) -> Receipt:
        """Remove a user, or one of their sessions."""
        with span("erase"):
            counts = self._remove(owner, session_id)
            AuditLog.of(self._repository, owner).record_done("erase", owner, actor, counts)
            self._scrub()
        return Receipt(**counts, index_pending=self._recall.purge_pending)

    def erase_tenant(self, scope: str, actor: str | None = None) -> Receipt:
        """Remove every user in a tenant, each in one commit."""
        counts: Counter[str] = Counter()
        with span("erase"):
            for owner in self._repository.owners(scope):
                counts.update(removed := self._remove(owner, None))
                AuditLog.of(self._repository, owner).record_done("erase", owner, actor, removed)
            AuditLog(self._repository, scope).record_done("erase_all", None, actor, counts)
            self._scrub()
        return Receipt(**counts, index_pending=self._recall.purge_pending)

    def close(self) -> None:
        """Finish the scrub that a recent removal is waiting for."""
        self._worker.close(wait=1)
        if self._needs_scrub:  # No other process knows that it is due.
            try:
                self._scrub()
            except StoreError as error:
                log.warning("removed text may stay in the store's files for now: %s", error)

    def _remove(self, owner: str, session_id: str | None) -> dict[str, int]:
        held = self._count_records(owner, session_id)
        # Noted first, so that the index is cleaned even if this process dies in between.
        self._recall.before_removal(owner)
        if not (removed := self._repository.erase(owner, session_id)):
            self._recall.after_removal(owner)  # Finishes an erasure that a crash cut short.
        for list_id, head in removed.items():
            if list_id.kind not in _COUNTERS:
                held[list_id.kind] += head.version.length
        return {
            "sessions": len({list_id.session_id for list_id in removed} - {None}),
            "messages": held[MESSAGES],
            "state_keys": held[STATE],
            "summaries": held[SUMMARIES],
            "facts": held[FACTS] + held[FACT_EDITS],
            "prompts": held[PROMPTS],
        }

    def _count_records(self, owner: str, session_id: str | None) -> Counter[ListKind[Any]]:
        counts: Counter[ListKind[Any]] = Counter()
        for list_id in self._repository.lists(owner):
            if list_id.kind in _COUNTERS and session_id in (None, list_id.session_id):
                with suppress(StoreError):  # A damaged record must not keep a user from erasure.
                    records = self._repository.read(owner, list_id).records
                    counts[list_id.kind] += sum(map(_COUNTERS[list_id.kind], records))
        return counts

    def _scrub_soon(self, written: Written) -> None:
        if written.is_removal:
            self._needs_scrub = True
            self._worker.schedule(None, SCRUB_DELAY_SECONDS)

    def _scrub(self) -> None:
        self._needs_scrub = False  # First, so that a removal meanwhile gets its own.
        self._repository.scrub()
