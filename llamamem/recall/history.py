"""One user's passages, mirrored from the store. Recalled text only ever comes from here."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from llamamem.recall.index.contract import Points, point_id, tenant_of
from llamamem.recall.passages import Passage, fact_passages, message_passages, summary_passages
from llamamem.recall.table import PassageTable
from llamamem.records.derived import outdated_statements, resolve_facts
from llamamem.repository.core import Repository
from llamamem.repository.lists import (
    FACT_EDITS,
    FACTS,
    MESSAGES,
    SUMMARIES,
    ListId,
    ListKind,
    Span,
    Stored,
)
from llamamem.stores.contract import ABSENT, Version

LISTS_PER_READ = 200


class _Mirror(NamedTuple):
    """One list of the store: as passages, or for facts as its records."""

    kind: ListKind[Any]
    session_id: str
    version: Version
    items: list[Any]


class History:
    """Hold `lock` to use it."""

    def __init__(
        self, repository: Repository, user_id: str, kinds: Iterable[ListKind[Any]]
    ) -> None:
        self.user_id, self.tenant = user_id, tenant_of(user_id)
        self.lock = threading.Lock()
        # Held while a batch is embedded, so that two threads do not embed the same one.
        self.indexing = threading.Lock()
        self._repository, self._kinds = repository, frozenset(kinds)
        # Of the user's journal, when it was last read.
        self.version: Version | None = None
        self._lists: dict[ListId[Any], _Mirror] = {}
        # How often it has had to start over because text was removed.
        self.removals = 0
        self._clear()

    def _clear(self) -> None:
        self.table = PassageTable()
        # Each row's point, and each point's rows: a text that was said twice is one point.
        self.ids: list[int] = []
        self.rows: dict[int, list[int]] = {}
        # The points of all facts in the store, superseded ones too.
        self.fact_ids: set[int] = set()
        # The index that this was last compared with, and the points that it lacks.
        self.points: Points | None = None
        self.pending: dict[int, None] = {}

    def refresh(self) -> None:
        """Read what was written since the last call, and drop what has gone."""
        journal, changed = self._repository.changes(self.user_id, self.version)
        names = set(changed or ())
        if changed is None:
            heads = self._repository.lists(self.user_id)
            known = {name: mirror.version for name, mirror in self._lists.items()}
            current = {name: head.version for name, head in heads.items()}
            names = {name for name, _ in known.items() ^ current.items()}
        # Everything is read before anything changes, since a read may fail.
        wanted = sorted(name for name in names if name.kind in self._kinds)
        if wanted:
            self._apply(dict(self._read(wanted)))
        self.version = journal

    def compared(self, points: Points, indexed: set[int]) -> None:
        """Note what `points` holds. The rest is pending, newest last."""
        missing = [rows[-1] for id_, rows in self.rows.items() if id_ not in indexed]
        missing.sort(key=lambda row: self.table.passages[row].timestamp)
        self.points, self.pending = points, dict.fromkeys(self.ids[row] for row in missing)

    def text(self, id_: int) -> str:
        return self.table.passages[self.rows[id_][0]].indexed_text

    def _read(self, names: list[ListId[Any]]) -> Iterator[tuple[ListId[Any], _Mirror]]:
        """Each list's new items, or all its items if it was rewritten."""
        for first in range(0, len(names), LISTS_PER_READ):
            chunk = names[first : first + LISTS_PER_READ]
            reads = [Span(name, self._list_version(name).length) for name in chunk]
            for read, found in zip(
                reads, self._repository.read_many(self.user_id, reads), strict=True
            ):
                if read.start and found.version.epoch != self._list_version(read.list_id).epoch:
                    found = self._repository.read(self.user_id, read.list_id)
                yield read.list_id, _mirror(read.list_id, found)

    def _list_version(self, name: ListId[Any]) -> Version:
        return self._lists[name].version if name in self._lists else ABSENT

    def _apply(self, news: dict[ListId[Any], _Mirror]) -> None:
        has_lost_text = False
        for name, new in news.items():
            old = self._lists.pop(name, None)
            if old and old.version.epoch == new.version.epoch:
                old.items.extend(new.items)
                new = new._replace(items=old.items)
            elif old:
                has_lost_text = True
            if new.version != ABSENT:
                self._lists[name] = new
        if has_lost_text or not self._add(news.values()):
            self.removals += 1
            self._clear()
            self._add([self._lists[name] for name in sorted(self._lists)])

    def _add(self, mirrors: Iterable[_Mirror]) -> bool:
        """Returns False if a fact was removed, which only starting over can undo."""
        passages: list[Passage] = []
        has_facts = False
        for mirror in mirrors:
            if mirror.kind in (MESSAGES, SUMMARIES):
                passages += mirror.items
            else:
                has_facts = True
        self.table.extend(passages)
        known_facts = self.fact_ids
        if has_facts:
            self._resolve_facts()
        for row in range(len(self.ids), len(self.table)):
            id_ = point_id(self.tenant, self.table.passages[row].indexed_text)
            self.ids.append(id_)
            if id_ in self.rows:
                self.rows[id_].append(row)
            else:
                self.rows[id_], self.pending[id_] = [row], None
        return not has_facts or known_facts <= self.fact_ids

    def _resolve_facts(self) -> None:
        batches = {it.session_id: it.items for it in self._lists.values() if it.kind == FACTS}
        edits = self._lists.get(FACT_EDITS.of())
        facts = resolve_facts(batches, edits.items if edits else ())
        self.fact_ids = {point_id(self.tenant, fact.statement) for fact in facts}
        outdated = outdated_statements(batches, edits.items if edits else ())
        self.table.set_facts(fact_passages(facts, outdated))


def _mirror(name: ListId[Any], found: Stored[Any]) -> _Mirror:
    _, kind, session = name
    session_id = session or ""
    items: list[Any]
    if kind == MESSAGES:
        first = found.version.length - len(found.records)
        items = message_passages(found.records, session_id, first)
    elif kind == SUMMARIES:
        items = summary_passages(found.records, session_id)
    else:
        items = found.records
    return _Mirror(kind, session_id, found.version, items)
