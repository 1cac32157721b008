"""Tables and transactions on a Postgres server.

Nothing here outlasts a transaction: no session setting, session lock or prepared statement. So it
works behind a pooler that gives each transaction a different server connection.
"""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.errors import ReadOnlySqlTransaction

from llamamem.errors import ConfigError
from llamamem.stores.contract import FORMAT_VERSION, READABLE_VERSIONS, Conflict
from llamamem.stores.failures import failure, format_error
from llamamem.stores.postgres_pool import PostgresPool, TimedConnection
from llamamem.stores.sql import Row, Statements, Transaction

_TABLES = """
    CREATE TABLE "{prefix}_lists" (
        key text COLLATE "C" PRIMARY KEY, id bigint, epoch bigint, length bigint, written float8);
    CREATE TABLE "{prefix}_items" (
        list bigint, position integer, data bytea, PRIMARY KEY (list, position));
    CREATE TABLE "{prefix}_format" AS SELECT {version} AS version"""
_WANTED = "json_to_recordset(%s::json) AS wanted (n int, list_key text, start bigint, stop bigint)"
# OFFSET keeps the planner from merging the look-up into a join that reads a whole list.
_LOOK_UP = " LEFT JOIN LATERAL (SELECT * FROM {table} WHERE {condition} OFFSET 0) {table} ON true"
# Every statement is a look-up by key, whatever the planner guesses about the size of a list.
# The time-outs free a user's lock if its holder hangs, and drop waiters that have given up.
_SETTINGS = """SELECT set_config('enable_seqscan', 'off', true), set_config('jit', 'off', true),
    set_config('lock_timeout', '{ms}', true),
    set_config('idle_in_transaction_session_timeout', '{idle_ms}', true)"""
_LOCK = "SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))"


class _PipelinedTransaction:
    """Takes two round trips: the lock travels with the query, and the writes with the COMMIT."""

    def __init__(self, connection: TimedConnection, settings: str, lock: str) -> None:
        self._connection, self._settings, self._lock = connection, settings, lock
        self._writes: list[tuple[str, list[Row]]] = []

    def execute(self, statement: str, values: Row) -> Iterable[Row]:
        with self._connection.pipeline():
            # At a stricter level, the query would see the data as it was before the lock.
            self._connection.execute("BEGIN ISOLATION LEVEL READ COMMITTED")
            self._connection.execute(self._settings)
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


class PostgresDatabase:
    """Runs the SQL store's statements on Postgres, and creates its tables on first use."""

    def __init__(self, url: str, prefix: str, timeout: float) -> None:
        options, self._prefix = _parse(url), prefix
        host, port, name = (options.get(key, "") for key in ("host", "port", "dbname"))
        self.location = f"the Postgres store at {host}:{port or 5432}/{name}"
        self.sql = Statements(f'"{prefix}_lists"', f'"{prefix}_items"', _WANTED, _LOOK_UP, "%s")
        ms = math.ceil(timeout * 1000)
        self._settings = _SETTINGS.format(ms=ms, idle_ms=max(2 * ms, 10_000))
        self._pool = PostgresPool(options, timeout)

    def query(self, statement: str, values: Row) -> list[Row]:
        """Run one statement, which sees the data as of one moment."""

        def fetch(connection: TimedConnection) -> list[Row]:
            with connection.pipeline():  # One round trip, and one transaction.
                connection.execute(self._settings)
                rows = connection.execute(statement, values, binary=True)
            return rows.fetchall()

        return self._run(fetch)

    def transact[T](self, user_key: str, work: Callable[[Transaction], T]) -> T:
        """Run and commit `work`, with no other writer on this user. It may be run again."""

        def in_transaction(connection: TimedConnection) -> T:
            transaction = _PipelinedTransaction(connection, self._settings, self._prefix + user_key)
            try:
                result = work(transaction)
            except Conflict:
                connection.rollback()
                raise
            transaction.commit()
            return result

        return self._run(in_transaction)

    def close(self) -> None:
        """Release the connections. Calls under way finish first, and a later call reconnects."""
        self._pool.close()

    def _run[T](self, work: Callable[[TimedConnection], T]) -> T:
        started, connection = time.monotonic(), None
        try:
            try:
                with self._pool.connection(started) as connection:
                    return work(self._with_tables(connection))
            except psycopg.Error as error:
                if connection is None or not _was_stale(connection, error):
                    raise
            self._pool.reconnect()
            with self._pool.connection(started) as connection:
                return work(self._with_tables(connection))
        except (psycopg.Error, TimeoutError) as error:
            # Lines after the first may quote a row.
            problem = failure(self.location, str(error).partition("\n")[0])
        raise problem

    def _with_tables(self, connection: TimedConnection) -> TimedConnection:
        if not connection.tables_checked:
            self._check_tables(connection)
            connection.tables_checked = True
        return connection

    def _check_tables(self, connection: TimedConnection) -> None:
        table = f"{self._prefix}_format"
        exists = "SELECT 1 FROM pg_class WHERE relname = %s AND pg_table_is_visible(oid)"
        transaction = _PipelinedTransaction(connection, self._settings, lock=table)
        if not list(transaction.execute(exists, (table,))):
            connection.execute(_TABLES.format(prefix=self._prefix, version=FORMAT_VERSION))
        [(version,)] = connection.execute(f'SELECT max(version) FROM "{table}"')
        if version not in READABLE_VERSIONS:
            raise format_error(self.location, version)
        if version != FORMAT_VERSION:  # So that older releases keep out from now on.
            connection.execute(f'UPDATE "{table}" SET version = {FORMAT_VERSION}')
        connection.commit()


def _parse(url: str) -> dict[str, Any]:
    with suppress(psycopg.Error):  # Its message quotes the URL.
        return conninfo_to_dict(url)
    raise ConfigError("the store's URL is not like postgresql://user:password@host:5432/database")


def _was_stale(connection: TimedConnection, error: psycopg.Error) -> bool:
    """Whether a restart or a failover explains the error, and nothing can have been stored."""
    if isinstance(error, ReadOnlySqlTransaction):
        return True
    ended_by_server = error.diag.severity_nonlocalized == "FATAL"
    was_cut = isinstance(error, psycopg.OperationalError) and not error.sqlstate
    return (ended_by_server or was_cut) and not connection.commit_sent
