"""Connections to Postgres from psycopg's pool, with a bound on every wait."""

import math
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self

import psycopg
from psycopg_pool import ConnectionPool, PoolClosed, PoolTimeout

from llamamem.runtime.forking import restart_after_fork
from llamamem.stores.contract import Conflict
from llamamem.stores.sql import Row

CONNECTIONS = 8
# The shortest time-out that libpq accepts for connecting.
MIN_CONNECT_SECONDS = 2
FIRST_WAIT_SECONDS = 0.05


@dataclass
class _Contact:
    """When the server last completed a call, and when and why it last refused a connection."""

    succeeded_at: float = -math.inf
    refused_at: float = -math.inf
    refusal: str = ""


class TimedConnection(psycopg.Connection[Row]):
    """Gives up after `patience` seconds of silence. libpq would wait for ever on a hung server."""

    patience = math.inf
    commit_sent = False
    tables_checked = False

    @classmethod
    def connect(cls, conninfo: str = "", **options: Any) -> Self:
        """Connect, and note a refusal: the pool connects on its own thread, and only logs it."""
        contact: _Contact = options.pop("contact")
        try:
            return super().connect(conninfo, **options)
        except psycopg.Error as error:
            contact.refusal, contact.refused_at = str(error), time.monotonic()
            raise

    def wait[T](self, gen: Generator[Any, Any, T], *args: Any, **kwargs: Any) -> T:
        """Drive one exchange with the server. psycopg calls this for each."""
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


class PostgresPool:
    """Opens on first use, and again after `close` or a fork.

    Time-outs count from the last success, so that a long queue that moves is no failure.
    """

    def __init__(self, options: dict[str, Any], timeout: float) -> None:
        self._timeout, self._contact = timeout, _Contact()
        self._options = {
            "connect_timeout": max(int(timeout), MIN_CONNECT_SECONDS),
            **options,
            "autocommit": True,
            # A prepared statement lives on one server connection, which a pooler swaps.
            "prepare_threshold": None,
            "contact": self._contact,
        }
        self._lock = threading.Lock()
        self._pool: ConnectionPool[TimedConnection] | None = None
        self._inherited: list[object] = []
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Set the parent's pool aside. Closing or dropping it would touch the parent's locks."""
        self._inherited.append(self._pool)
        self._lock, self._pool = threading.Lock(), None

    @contextmanager
    def connection(self, started: float) -> Iterator[TimedConnection]:
        """Lend a connection to a call that began at the monotonic time `started`."""
        pool, connection = self._take(started)
        connection.patience, connection.commit_sent = self._time_left(started), False
        try:
            yield connection
            self._contact.succeeded_at = time.monotonic()
        except Conflict:
            raise
        except BaseException:
            connection.close()  # It may be in the middle of an exchange.
            raise
        finally:
            pool.putconn(connection)

    def reconnect(self) -> None:
        """Replace all connections."""
        self._open().drain()

    def close(self) -> None:
        """Close idle connections now, and the others as their calls end."""
        with self._lock:
            pool, self._pool = self._pool, None
        if pool:
            pool.close(self._timeout)

    def _take(self, started: float) -> tuple[ConnectionPool[TimedConnection], TimedConnection]:
        """Waits in growing steps, so that a refusal is reported as soon as it is known."""
        wait, contact = FIRST_WAIT_SECONDS, self._contact
        while (left := self._time_left(started)) > 0:
            with suppress(PoolTimeout, PoolClosed):
                pool = self._open()
                return pool, pool.getconn(min(wait, left))
            # A server at its connection limit refuses new ones while the open ones work.
            if contact.refused_at > started and not pool.get_stats()["pool_size"]:
                raise psycopg.OperationalError(contact.refusal)
            wait *= 2
        raise TimeoutError("no connection within its time-out")

    def _time_left(self, started: float) -> float:
        return max(started, self._contact.succeeded_at) + self._timeout - time.monotonic()

    def _open(self) -> ConnectionPool[TimedConnection]:
        with self._lock:
            if self._pool is None:
                self._pool = ConnectionPool(
                    connection_class=TimedConnection,
                    kwargs=self._options,
                    name="llamamem",
                    min_size=0,
                    max_size=CONNECTIONS,
                    num_workers=1,
                    # The next call tries again. A back-off would outlast the outage.
                    reconnect_timeout=0,
                    open=True,
                )
            return self._pool
