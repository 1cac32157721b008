"""The store contract in SQL, written once for SQLite and Postgres.

    lists(key, id, epoch, length, written)      items(list, position, data)

A key is a digest of the user followed by a digest of the list's name. So ids of any length fit
an index, and no index holds one. The ids themselves are the list's label, at position -1.
"""

import secrets
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from hashlib import blake2b
from typing import Any, Protocol

import msgspec

from llamamem.errors import StoreError
from llamamem.stores.contract import ABSENT, Head, Lists, Read, Slice, Version, Write, new_epoch

Row = tuple[Any, ...]

DIGEST_BYTES = 16
LABEL = -1
END = 2**53


class Statements:
    """`wanted` turns a JSON array of `_Wanted` into a table.

    `look_up` is a join of a `{table}` on a `{condition}` that searches its index once per row.
    """

    def __init__(self, lists: str, items: str, wanted: str, look_up: str, mark: str = "?") -> None:
        version = "coalesce(epoch, 0), coalesce(length, 0)"
        heads = wanted + look_up.format(table=lists, condition="key = list_key")
        in_slice = """list = id AND position < stop AND position >= CASE
            WHEN start >= 0 THEN start WHEN length + start > 0 THEN length + start ELSE 0 END"""
        label = f"(SELECT data FROM {items} WHERE list = id AND position = {LABEL})"

        self.heads = f"SELECT n, id, {version} FROM {heads}"
        self.slices = f"""SELECT n, position, {version}, data
            FROM {heads} {look_up.format(table=items, condition=in_slice)}"""
        self.labelled_heads = f"""SELECT {label}, epoch, length, written
            FROM {lists} WHERE key > {mark} AND key < {mark}"""
        self.one_label_per_user = f"""SELECT {label} FROM (SELECT min(id) AS id FROM {lists}
            GROUP BY substr(key, 1, {2 * DIGEST_BYTES})) AS firsts"""
        self.cut = f"DELETE FROM {items} WHERE list = {mark} AND position >= {mark}"
        self.append = f"INSERT INTO {items} VALUES ({mark}, {mark}, {mark})"
        self.drop_head = f"DELETE FROM {lists} WHERE key = {mark}"
        self.put_head = f"""
            INSERT INTO {lists} VALUES ({", ".join([mark] * 5)}) ON CONFLICT (key) DO UPDATE
            SET epoch = excluded.epoch, length = excluded.length, written = excluded.written"""


class _Wanted(msgspec.Struct):
    n: int
    list_key: str
    start: int = 0
    stop: int = END


class Transaction(Protocol):
    """One query, then the writes."""

    def execute(self, statement: str, values: Row, /) -> Iterable[Row]:
        """Run the query, and return its rows."""

    def executemany(self, statement: str, rows: list[Row], /) -> object:
        """Run a statement once for each row."""


class Database(Protocol):
    """What the SQL store needs of SQLite or Postgres."""

    sql: Statements
    location: str

    def query(self, statement: str, values: Row) -> list[Row]:
        """Run one statement, which sees the data as of one moment."""

    def transact[T](self, user_key: str, work: Callable[[Transaction], T]) -> T:
        """Run and commit `work`, with no other writer on this user. It may be run again."""

    def close(self) -> None:
        """Close the connections."""


class SqlLists(Lists):
    """The store contract on a `Database`."""

    @abstractmethod
    def _database(self) -> Database: ...

    @property
    def location(self) -> str:
        """Where the data is, in words fit for an error message."""
        return self._database().location

    def read(self, user: str, reads: Sequence[Read]) -> list[Slice]:
        """Read several lists as of one moment."""
        database, user_key = self._database(), _digest(user)
        wanted = [
            _Wanted(n, user_key + _digest(name), start, END if stop is None else stop)
            for n, (name, start, stop) in enumerate(reads)
        ]
        found: list[Slice] = []
        rows = database.query(database.sql.slices, _as_json(wanted))
        for n, position, epoch, length, data in sorted(rows):
            if n == len(found):
                found.append(Slice(Version(epoch, length), []))
            if position is not None:
                found[n].items.append(data)
        for (_, start, stop), (version, items) in zip(reads, found, strict=True):
            if len(items) != len(range(version.length)[start:stop]) or None in items:
                raise StoreError(f"{database.location} is damaged: a list has lost items")
        return found

    def commit(self, user: str, writes: Sequence[Write]) -> list[Version]:
        """Apply all the writes or none, and return the new versions."""
        database, user_key = self._database(), _digest(user)
        sql, keys = database.sql, [user_key + _digest(write.name) for write in writes]
        wanted = _as_json([_Wanted(n, key) for n, key in enumerate(keys)])

        def work(transaction: Transaction) -> list[Version]:
            changes = _Changes(user)
            versions = [
                changes.add(writes[n], keys[n], list_id or secrets.randbits(63), Version(*version))
                for n, list_id, *version in sorted(transaction.execute(sql.heads, wanted))
            ]
            changes.apply(transaction, sql)
            return versions

        return database.transact(user_key, work)

    def lists(self, user: str) -> dict[str, Head]:
        """The version and time of each of one user's lists."""
        database, user_key = self._database(), _digest(user)
        rows = database.query(database.sql.labelled_heads, (user_key, user_key + "g"))
        return {
            self._parse_label(label)[1]: Head(Version(epoch, length), written)
            for label, epoch, length, written in rows
        }

    def users(self) -> list[str]:
        """Everyone who has a list."""
        database = self._database()
        rows = database.query(database.sql.one_label_per_user, ())
        return [self._parse_label(label)[0] for (label,) in rows]

    def close(self) -> None:
        """Release the connections that the store opened itself."""
        self._database().close()

    def _parse_label(self, label: bytes | None) -> tuple[str, str]:
        if not label or not label.isascii():
            raise StoreError(f"{self.location} is damaged: a list has lost its name")
        user, _, name = label.decode().partition(" ")
        return user, name


class _Changes:
    """The rows that one commit changes, gathered so that each statement runs once."""

    def __init__(self, user: str) -> None:
        self.user = user
        self.cuts: list[Row] = []
        self.items: list[Row] = []
        self.dropped: list[Row] = []
        self.heads: list[Row] = []

    def add(self, write: Write, key: str, list_id: int, old: Version) -> Version:
        write.check(old)
        if write.keep is None and not write.items:
            return old
        kept = old.length if write.keep is None else min(write.keep, old.length)
        if not kept and not write.items:
            self.cuts.append((list_id, LABEL))
            self.dropped.append((key,))
            return ABSENT
        if old == ABSENT:
            self.items.append((list_id, LABEL, f"{self.user} {write.name}".encode()))
        if kept < old.length:
            self.cuts.append((list_id, kept))
        self.items += [(list_id, at, item) for at, item in enumerate(write.items, kept)]
        epoch = old.epoch if write.keep is None and old != ABSENT else new_epoch()
        new = Version(epoch, kept + len(write.items))
        self.heads.append((key, list_id, *new, write.written or time.time()))
        return new

    def apply(self, transaction: Transaction, sql: Statements) -> None:
        for statement, rows in (
            (sql.cut, self.cuts),
            (sql.append, self.items),
            (sql.drop_head, self.dropped),
            (sql.put_head, self.heads),
        ):
            if rows:
                transaction.executemany(statement, rows)


@lru_cache(maxsize=1024)
def _digest(name: str) -> str:
    return blake2b(name.encode(), digest_size=DIGEST_BYTES).hexdigest()


def _as_json(wanted: list[_Wanted]) -> Row:
    return (msgspec.json.encode(wanted).decode(),)
