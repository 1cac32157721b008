from contextlib import ExitStack, closing

import pytest

from llamamem.stores.postgres import PostgresStore
from llamamem.stores.redis import RedisStore
from llamamem.stores.simple import SimpleStore
from llamamem.stores.sqlite import FileStore
from tests.servers import new_prefix


@pytest.fixture
def open_store(request, tmp_path):
    """Opens stores of a kind. Within a test, those of one kind share their data."""
    prefix = new_prefix()

    def build(kind):
        if kind == "simple":
            return SimpleStore()
        if kind == "file":
            return FileStore(tmp_path / "store")
        store_class = PostgresStore if kind in ("postgres", "pgbouncer") else RedisStore
        return store_class(request.getfixturevalue(f"{kind}_url"), prefix=prefix)

    with ExitStack() as opened:
        yield lambda kind: opened.enter_context(closing(build(kind)))
