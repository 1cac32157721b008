"""Connections, tables and transactions on a Postgres server."""

import math
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from llamamem.errors import ConfigError
from llamamem.runtime.fair_pool import FairPool
from llamamem.runtime.forking import restart_after_fork
from llamamem.stores.contract import FORMAT_VERSION, Conflict
from llamamem.stores.failures import failure, format_error
from llamamem.stores.sql import Row, Statements, Transaction

CONNECTIONS = 8
# The shortest time-out that libpq accepts for connecting.
MIN_CONNECT_SECONDS = 2

_TABLES = """
    CREATE TABLE "{prefix}_lists" (
        key text COLLATE "C" PRIMARY KEY, id bigint, epoch bigint, length bigint, written float8);
    CREATE TABLE "{prefix}_items" (
        list bigint, position integer, data bytea, PRIMARY KEY (list, position));
    CREATE TABLE "{prefix}_format" AS SELECT {version} AS version"""
_WANTED = "json_to_recordset(%s::json) AS wanted (n int, list_key text, start bigint, stop bigint)"
# OFFSET keeps the planner from merging the look-up into a join that reads a whole list.
_LOOK_UP = " LEFT JOIN LATERAL (SELECT * FROM {table} WHERE {condition} OFFSET 0) {table} ON true"
# Plans are kept, and one made while the tables were small must not go on scanning them.
# The time-outs free a user's lock if its holder hangs, and drop waiters that have given up.
_SETTINGS = """
    SET plan_cache_mode = force_generic_plan; SET enable_seqscan = off; SET jit = off;
    SET default_transaction_isolation = 'read committed';
    SET lock_timeout = {ms}; SET idle_in_transaction_session_timeout = {idle_ms}"""
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))"


class _Connection(psycopg.Connection[Row]):
    """libpq waits for ever on a server that has hung. This gives up after `patience` seconds."""

    patience = math.inf
    commit_sent = False

    def wait[T](self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        return super().wait(self._until_silent(gen), *args, **kwargs)

    def _until_silent[T](self, steps: Generator[Any, Any, T]) -> Generator[Any, Any, T]:
        last_heard = time.monotonic()
        try:
            awaited = next(steps)
            while time.monotonic() - last_heard < self.patience:
                if ready := (yield awaited):
                    last_heard = time.monotonic()
                awaited = steps.send(ready)
        except StopIteration as done:
            result: T = done.value
            return result
        self.close()
        raise TimeoutError("no answer within its time-out")


class _Transaction:
    """Holds writes back, so that they travel with the COMMIT."""

    def __init__(self, connection: _Connection, lock: str) -> None:
        self._connection, self._lock = connection, lock
        self._writes: list[tuple[str, list[Row]]] = []

    def execute(self, statement: str, values: Row) -> Iterable[Row]:
        with self._connection.pipeline():
            self._connection.execute("BEGIN")
            self._connection.execute(_LOCK, (self._lock,))
            return self._connection.execute(statement, values)

    def executemany(self, statement: str, rows: list[Row]) -> None:
        self._writes.append((statement, rows))

    def commit(self) -> None:
        with self._connection.pipeline():
            for statement, rows in self._writes:
                self._connection.cursor().executemany(statement, rows)
            self._connection.commit_sent = True
            self._connection.execute("COMMIT")


class Server:
    def __init__(self, url: str, prefix: str, timeout: float) -> None:
        self._options, self._prefix, self._timeout = _parse(url), prefix, timeout
        host, port, name = (self._options.get(key, "") for key in ("host", "port", "dbname"))
        self.location = f"the Postgres store at {host}:{port or 5432}/{name}"
        self.sql = Statements(f'"{prefix}_lists"', f'"{prefix}_items"', _WANTED, _LOOK_UP, "%s")
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        # Inherited connections are only dropped: closing them would end the parent's sessions.
        self._connections: dict[int, _Connection] = {}
        self._pool = FairPool(range(CONNECTIONS), self._timeout)

    def query(self, statement: str, values: Row) -> list[Row]:
        return self._run(lambda db: db.execute(statement, values, binary=True).fetchall())

    def transact[T](self, user_key: str, work: Callable[[Transaction], T]) -> T:
        def in_transaction(connection: _Connection) -> T:
            transaction = _Transaction(connection, self._prefix + user_key)
            try:
                result = work(transaction)
            except Conflict:
                connection.execute("COMMIT")  # Of nothing. ROLLBACK drops prepared statements.
                raise
            transaction.commit()
            return result

        return self._run(in_transaction)

    def close(self) -> None:
        """Calls under way finish first."""
        slots: list[int] = []
        with suppress(TimeoutError):
            slots += (self._pool.take(time.monotonic()) for _ in range(CONNECTIONS))
        for slot in slots:
            if connection := self._connections.pop(slot, None):
                connection.close()
            self._pool.give(slot)

    def _run[T](self, work: Callable[[_Connection], T]) -> T:
        try:
            with self._pool.borrow() as (slot, time_left):
                if kept := self._connections.pop(slot, None):
                    try:
                        return self._use(slot, kept, work, time_left())
                    except psycopg.Error as error:
                        # The server may have dropped it while it lay idle.
                        if kept.commit_sent or not _is_disconnect(error):
                            raise
                return self._use(slot, self._connect(time_left()), work, time_left())
        except (psycopg.Error, TimeoutError) as error:
            # Lines after the first may quote a row.
            problem = failure(self.location, str(error).partition("\n")[0])
        raise problem

    def _use[T](
        self, slot: int, connection: _Connection, work: Callable[[_Connection], T], patience: float
    ) -> T:
        connection.patience, connection.commit_sent = patience, False
        try:
            result = work(connection)
        except Conflict:
            self._connections[slot] = connection
            raise
        except BaseException:
            connection.close()
            raise
        self._connections[slot] = connection
        return result

    def _connect(self, patience: float) -> _Connection:
        if patience < min(MIN_CONNECT_SECONDS, self._timeout / 2):
            raise TimeoutError("no answer within its time-out")
        options = {"connect_timeout": max(int(patience), MIN_CONNECT_SECONDS), **self._options}
        connection = _Connection.connect(autocommit=True, **options)
        try:
            connection.patience = patience
            ms = math.ceil(self._timeout * 1000)
            connection.execute(_SETTINGS.format(ms=ms, idle_ms=max(2 * ms, 10_000)))
            self._check_tables(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_tables(self, connection: _Connection) -> None:
        table = f"{self._prefix}_format"
        with connection.transaction():
            connection.execute(_LOCK, (table,))
            exists = "SELECT 1 FROM pg_class WHERE relname = %s AND pg_table_is_visible(oid)"
            if connection.execute(exists, (table,)).fetchone() is None:
                connection.execute(_TABLES.format(prefix=self._prefix, version=FORMAT_VERSION))
            [(version,)] = connection.execute(f'SELECT max(version) FROM "{table}"')
        if version != FORMAT_VERSION:
            raise format_error(self.location, version)


def _parse(url: str) -> dict[str, Any]:
    with suppress(psycopg.Error):  # Its message quotes the URL.
        return conninfo_to_dict(url)
    raise ConfigError("the store's URL is not like postgresql://user:password@host:5432/database")


def _is_disconnect(error: psycopg.Error) -> bool:
    ended_by_server = error.diag.severity_nonlocalized == "FATAL"
    return ended_by_server or (isinstance(error, psycopg.OperationalError) and not error.sqlstate)
