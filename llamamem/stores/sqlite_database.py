"""The file store's SQLite database, shared by threads and processes. It needs no LlamaIndex."""

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from llamamem.runtime.fair_pool import FairPool
from llamamem.runtime.forking import restart_after_fork
from llamamem.stores import sqlite_format
from llamamem.stores.failures import failure
from llamamem.stores.sql import Row, SqlLists, Transaction

FILE_NAME = "chat.sqlite3"
READERS = 8
RETRY_SECONDS = 0.001
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class FileLists(SqlLists):
    """The lists in the folder `path`. `FileStore` adds LlamaIndex's chat methods to the same."""

    def __init__(self, path: Path, timeout: float) -> None:
        self._file = SqliteDatabase(path.expanduser().absolute() / FILE_NAME, timeout)

    def _database(self) -> SqliteDatabase:
        return self._file

    def scrub(self) -> None:
        """Deleted items are zeroed at once, but their old pages stay until the log is emptied."""
        self._file.empty_log()


class _Stale(OSError):
    """The files are not as they were when this process opened them."""


class _Connection:
    """A connection that opens when it is needed."""

    def __init__(self, file: Path) -> None:
        # The -shm file stands for the log. On Linux, a stat of the log itself slows its next sync.
        self._file, self._paths = file, (str(file), f"{file}-shm")
        self._connection: sqlite3.Connection | None = None
        # Held while in use. Reentrant, since a signal handler may close the store or fork.
        self.lock = threading.RLock()

    def run[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self.lock:
            if self._connection is None:
                self._connection = sqlite_format.connect(self._file)
                self._opened = self._inodes()
            elif self._inodes() != self._opened:
                # SQLite would go on writing to a deleted file. Another process deletes the log
                # if our locks are gone, as they are once this process has copied the folder.
                raise _Stale("its files were deleted or replaced")
            return work(self._connection)

    def _inodes(self) -> list[int] | None:
        try:
            return [found.st_ino for found in map(os.stat, self._paths)]
        except FileNotFoundError:
            return None

    def close(self) -> None:
        with self.lock:
            if self._connection is not None:
                self._connection.close()
                self._connection = None


class SqliteDatabase:
    """One writing connection and several reading ones, each lent to one thread at a time."""

    sql = sqlite_format.SQL

    def __init__(self, file: Path, timeout: float) -> None:
        self.location, self._timeout = sqlite_format.locate(file), timeout
        self.connections = [_Connection(file) for _ in range(1 + READERS)]
        self.after_fork()
        restart_after_fork(self)
        try:
            with _registry_lock:
                _databases.add(self)
                sqlite_format.create_file(file)
        except OSError as error:
            raise failure(self.location, str(error)) from None
        self.query("SELECT 1", ())

    def after_fork(self) -> None:
        """Forget the parent's queues of waiting threads."""
        self._writer = FairPool(self.connections[:1], self._timeout)
        self._readers = FairPool(self.connections[1:], self._timeout)

    def query(self, statement: str, values: Row) -> list[Row]:
        """Run one statement, which sees the data as of one moment."""
        # Each commit empties the page cache of every connection but the one that made it.
        pool = self._writer if self._writer.has_idle else self._readers
        return self._run(pool, lambda db: db.execute(statement, values).fetchall())

    def transact[T](self, user_key: str, work: Callable[[Transaction], T]) -> T:
        """Run and commit `work`, with no other writer on the file."""

        def in_transaction(connection: sqlite3.Connection) -> T:
            with connection:
                connection.execute("BEGIN IMMEDIATE")
                return work(connection)

        return self._run(self._writer, in_transaction)

    def empty_log(self) -> None:
        """Move the write-ahead log into the database, and cut it to nothing."""

        def checkpoint(connection: sqlite3.Connection) -> None:
            [(blocked, _, _)] = connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            if blocked:
                raise BlockingIOError("another connection keeps its write-ahead log in use")

        self._run(self._writer, checkpoint)

    def close(self) -> None:
        """Close the connections. They open again when needed."""
        for connection in self.connections:
            connection.close()

    def _run[T](self, pool: FairPool[_Connection], work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            with pool.borrow() as (connection, time_left):
                try:
                    return _when_free(connection, work, time_left)
                except (sqlite3.Error, _Stale) as error:
                    if not isinstance(error, _Stale) and _code(error) != sqlite3.SQLITE_READONLY:
                        raise
                # A process's connections share their files, so only closing all starts afresh.
                _close_all()
                _resume()
                return _when_free(connection, work, time_left)
        except (sqlite3.Error, OSError) as error:
            reason = "it is damaged" if _code(error) in _DAMAGED else str(error)
            problem = failure(self.location, reason)
        raise problem


def _when_free[T](
    connection: _Connection, work: Callable[[sqlite3.Connection], T], time_left: Callable[[], float]
) -> T:
    while True:
        try:
            return connection.run(work)
        except (sqlite3.Error, BlockingIOError) as error:
            is_busy = _code(error) in _BUSY or isinstance(error, BlockingIOError)
            if not is_busy or time_left() <= 0:
                raise
        time.sleep(RETRY_SECONDS)


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


_databases: weakref.WeakSet[SqliteDatabase] = weakref.WeakSet()
_registry_lock = threading.RLock()
_held = ExitStack()


def _close_all() -> None:
    """Close this process's connections, and keep them closed until `_resume`."""
    _registry_lock.acquire()
    for database in list(_databases):
        for connection in database.connections:
            _held.enter_context(connection.lock)
            connection.close()


def _resume() -> None:
    _held.close()
    _registry_lock.release()


# A child inherits SQLite's record of its file locks, but not the locks. Even its new connections
# would trust that record, and lose commits once the parent has gone. So none is open at a fork.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_close_all, after_in_parent=_resume, after_in_child=_resume)
