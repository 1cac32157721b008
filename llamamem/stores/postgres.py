"""The Postgres store. It needs the `postgres` extra."""

from typing import Any

from pydantic import PrivateAttr

from llamamem.errors import ConfigError
from llamamem.stores.base import Store
from llamamem.stores.failures import check_prefix, check_url
from llamamem.stores.sql import Database, SqlLists


class PostgresStore(SqlLists, Store):
    """Connects on first use, and then creates its tables, whose names start with `prefix`."""

    timeout: float = 5
    _server: Database = PrivateAttr()

    def __init__(self, url: str, prefix: str = "llamamem", timeout: float = 5) -> None:
        check_prefix(prefix)
        check_url(url)
        try:
            from llamamem.stores.postgres_database import PostgresDatabase
        except ImportError:
            raise ConfigError(
                'the Postgres store needs psycopg: pip install "psycopg[binary,pool]"'
            ) from None
        fields: dict[str, Any] = {"prefix": prefix, "timeout": timeout}
        super().__init__(**fields)
        # A URL from a secret file ends in a newline.
        self._server = PostgresDatabase(url.strip(), prefix, timeout)

    def _database(self) -> Database:
        return self._server
