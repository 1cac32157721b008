"""Passages and their vectors, mirrored from the store. Recalled text only comes from here."""

import threading
from array import array
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import batched
from typing import Any
from weakref import WeakValueDictionary

from llamamem.recall.embedding import is_same_model
from llamamem.recall.passages import Passage, fact_passages, message_passages, summary_passages
from llamamem.recall.table import PassageTable
from llamamem.records.derived import outdated_statements, recap_of, resolve_facts
from llamamem.records.vectors import StoredVector, packed, source_key, text_key, unpack
from llamamem.repository.core import Repository
from llamamem.repository.lists import (
    FACT_EDITS,
    FACTS,
    MESSAGE_VECTORS,
    MESSAGES,
    NOTE_VECTORS,
    SUMMARIES,
    VECTOR_KINDS,
    Change,
    ListId,
    ListKind,
    Span,
    Stored,
)
from llamamem.runtime.cache import Cache
from llamamem.runtime.forking import restart_after_fork
from llamamem.stores.contract import ABSENT, Version

LISTS_PER_READ = 200
CACHED_PASSAGES = 200_000
# What a user weighs beside their passages, which keeps a cache to 2,000 users.
USER_WEIGHT = 100

type Mirrors = dict[ListId[Any], Stored[Any]]


class History:
    """One owner's passages, as of the last `refresh`. Hold `lock` to use it.

    A text that was said twice has two rows in the table, and is known here by the first of them.
    Within one `generation`, the table, `texts` and `embedded` are only ever added to.
    """

    def __init__(self, repository: Repository, owner: str, kinds: Collection[ListKind[Any]]):
        self.owner, self.secret = owner, repository.secret(owner)
        self.lock = threading.Lock()
        # Held while a batch is embedded, so that two threads do not embed the same one.
        self.embedding = threading.Lock()
        self._repository, self._kinds = repository, kinds
        self._journal: Version | None = None
        # Messages and summaries as passages, vectors as batches, and facts as their records.
        self._lists: Mirrors = {}
        # The fingerprint of the embedding model in use, once that is known.
        self.model: bytes | None = None
        # By text key: vectors that left the store with one copy of a text, while another stays.
        self.reusable: dict[int, bytes] = {}
        self.generation = 0
        self._clear()

    def _clear(self) -> None:
        self.generation += 1
        self.table = PassageTable()
        # By row: the first row that has the same text.
        self.first_rows = array("q")
        # The first rows: of all texts, of those with a vector, and by text key of those without.
        self.texts: list[int] = []
        self.embedded: list[int] = []
        self.pending: dict[int, int] = {}
        # By first row.
        self.keys: dict[int, int] = {}
        self._rows: dict[int, int] = {}
        # By text key.
        self._vectors: dict[int, bytes] = {}
        # By id: the list that holds each summary and fact.
        self._homes: dict[str, ListId[Any]] = {}

    @property
    def weight(self) -> int:
        """Its share of a cache. A huge history counts as less, so that it stays beside others."""
        return min(USER_WEIGHT + len(self.first_rows), CACHED_PASSAGES // 4)

    def text(self, row: int) -> str:
        """What is embedded and indexed of a row."""
        return self.table.passages[row].indexed_text

    def vector(self, row: int) -> bytes | None:
        """The stored vector of a first row, if it has one."""
        return self._vectors.get(self.keys[row])

    def refresh(self) -> None:
        """Read what was written since the last call, and drop what has gone."""
        journal, written = self._repository.changes(self.owner, self._journal)
        changed = set(written or ())
        if written is None:
            heads = self._repository.lists(self.owner)
            known = {list_id: mirror.version for list_id, mirror in self._lists.items()}
            current = {list_id: head.version for list_id, head in heads.items()}
            changed = {list_id for list_id, _ in known.items() ^ current.items()}
        # Everything is read before anything changes, since a read may fail.
        if wanted := _in_order(it for it in changed if it.kind in self._kinds):
            self._apply(dict(self._read(wanted)))
        self._journal = journal

    def is_behind(self) -> bool:
        """Whether the store has changed since the last `refresh`."""
        return self._repository.changes(self.owner, self._journal)[0] != self._journal

    def use_model(self, fingerprint: bytes) -> None:
        """From now on, only this model's vectors count."""
        if fingerprint != self.model:
            self.model, self.reusable = fingerprint, {}
            if self.embedded:
                self._vectors = {}
                self._start_over()
            else:
                self._add_vectors(self._lists)

    def storing(self, model: bytes, vectors: Mapping[int, bytes]) -> list[Change]:
        """The changes that store those vectors, given by text key, whose texts still lack one.

        The commit fails if a list that holds one of the texts has been cut meanwhile.
        """
        batches: defaultdict[ListId[bytes], list[StoredVector]] = defaultdict(list)
        homes: set[ListId[Any]] = set()
        for key in sorted(vectors.keys() & self.pending.keys(), key=self.pending.__getitem__):
            passage = self.table.passages[self.pending[key]]
            home = MESSAGES.of(passage.session_id) if passage.role else self._home_of(passage)
            kind = MESSAGE_VECTORS if passage.role else NOTE_VECTORS
            vector = StoredVector(key, source_key(passage.source_id), vectors[key])
            batches[kind.of(home.session_id)].append(vector)
            homes.add(home)
        return [
            *(Change(it, packed(model, batch)) for it, batch in batches.items()),
            *(Change(home, expect=self._version(home).epoch) for home in homes),
        ]

    def _home_of(self, note: Passage) -> ListId[Any]:
        return self._homes.get(note.source_id) or SUMMARIES.of(note.session_id)

    def _version(self, list_id: ListId[Any]) -> Version:
        return self._lists[list_id].version if list_id in self._lists else ABSENT

    def _read(self, list_ids: list[ListId[Any]]) -> Iterator[tuple[ListId[Any], Stored[Any]]]:
        """Each list's new records, or all its records if it was rewritten."""
        for chunk in batched(list_ids, LISTS_PER_READ, strict=False):
            spans = [Span(it, self._version(it).length) for it in chunk]
            found = self._repository.read_many(self.owner, spans)
            for (list_id, start, _), stored in zip(spans, found, strict=True):
                if start and stored.version.epoch != self._version(list_id).epoch:
                    stored = self._repository.read(self.owner, list_id)
                yield list_id, Stored(stored.version, _mirrored(list_id, stored))

    def _apply(self, news: Mirrors) -> None:
        has_lost_some = False
        for list_id, (version, records) in news.items():
            old = self._lists.pop(list_id, None)
            if old and old.version.epoch == version.epoch:
                old.records.extend(records)
                self._lists[list_id] = Stored(version, old.records)
                continue
            has_lost_some |= old is not None
            if version != ABSENT:
                self._lists[list_id] = Stored(version, records)
        if has_lost_some:
            self._start_over()
        else:
            self._add(news)

    def _start_over(self) -> None:
        known = self.reusable | self._vectors
        self._clear()
        self._add({list_id: self._lists[list_id] for list_id in _in_order(self._lists)})
        self.reusable = {key: known[key] for key in self.pending if key in known}

    def _add(self, mirrors: Mirrors) -> None:
        said = [it.records for of, it in mirrors.items() if of.kind in (MESSAGES, SUMMARIES)]
        self.table.extend([passage for passages in said for passage in passages])
        if any(list_id.kind in (FACTS, FACT_EDITS) for list_id in mirrors):
            self._resolve_facts()
        for row in range(len(self.first_rows), len(self.table)):
            key = text_key(self.text(row))
            self.first_rows.append(self._rows.setdefault(key, row))
            if self.first_rows[row] == row:
                self.texts.append(row)
                self.keys[row] = key
                if key in self._vectors:
                    self.embedded.append(row)
                else:
                    self.pending[key] = row
        self._add_vectors(mirrors)

    def _add_vectors(self, mirrors: Mirrors) -> None:
        for list_id, mirror in mirrors.items():
            for batch in mirror.records if list_id.kind in VECTOR_KINDS else ():
                if self.model and is_same_model(batch.model, self.model):
                    for vector in batch.vectors:
                        self._vectors[vector.text] = vector.values
                        if vector.text in self.pending:
                            self.embedded.append(self.pending.pop(vector.text))

    def _resolve_facts(self) -> None:
        lists = {it: mirror.records for it, mirror in self._lists.items() if it.kind is FACTS}
        batches = {list_id.session_id or "": records for list_id, records in lists.items()}
        edits = self._lists.get(FACT_EDITS.of(), Stored(ABSENT, [])).records
        self._homes |= {edit.added.id: FACT_EDITS.of() for edit in edits if edit.added}
        recaps: list[Passage] = []
        for list_id, records in lists.items():
            self._homes |= {fact.id: list_id for batch in records for fact in batch.facts}
            if MESSAGES in self._kinds and (recap := recap_of(records)):
                self._homes[recap.id] = list_id
                recaps += summary_passages([recap], list_id.session_id or "")
        outdated = outdated_statements(batches, edits)
        self.table.set_facts(fact_passages(resolve_facts(batches, edits), outdated))
        self.table.set_recaps(recaps)


class Histories:
    """The histories of the users who were served last."""

    def __init__(self, repository: Repository, kinds: Collection[ListKind[Any]]) -> None:
        self._repository, self._kinds = repository, kinds
        self._recent: Cache[str, History] = Cache(CACHED_PASSAGES, lambda it: it.weight)
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's histories, whose locks may be held."""
        self._lock = threading.Lock()
        # Also those that only the index, or a call in progress, still holds.
        self._alive: WeakValueDictionary[str, History] = WeakValueDictionary()

    def get(self, owner: str) -> History:
        """The owner's history, as the store has it now."""
        with self._lock:
            if (history := self._alive.get(owner)) is None:
                history = self._alive[owner] = History(self._repository, owner, self._kinds)
        with history.lock:
            history.refresh()
        if history.texts:
            self._recent.put(owner, history)  # It is weighed when it is put.
        else:
            self._recent.drop(owner)
        return history

    def __contains__(self, owner: str) -> bool:
        return owner in self._alive

    def forget(self, owner: str) -> None:
        """Read the owner afresh next time."""
        with self._lock:
            self._alive.pop(owner, None)
        self._recent.drop(owner)


def _in_order(list_ids: Iterable[ListId[Any]]) -> list[ListId[Any]]:
    return sorted(list_ids, key=lambda it: it.name)


def _mirrored(list_id: ListId[Any], stored: Stored[Any]) -> list[Any]:
    session_id = list_id.session_id or ""
    if list_id.kind is MESSAGES:
        first = stored.version.length - len(stored.records)
        return message_passages(stored.records, session_id, first)
    if list_id.kind is SUMMARIES:
        return summary_passages(stored.records, session_id)
    if list_id.kind in VECTOR_KINDS:
        return list(map(unpack, stored.records))
    return stored.records
