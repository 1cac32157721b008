import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psycopg
import pytest

from llamamem.errors import ConfigError
from llamamem.stores.contract import Read, Write
from llamamem.stores.postgres import PostgresStore
from tests.servers import PASSWORD, new_prefix
from tests.stores.rig import TEXT, append, fails, items


@pytest.fixture
def store(open_store):
    return open_store("postgres")


@pytest.fixture
def admin(postgres_url):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        yield connection


def test_a_missing_driver_says_what_to_install(monkeypatch, postgres_url):
    monkeypatch.delitem(sys.modules, "llamamem.stores.postgres_database", raising=False)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigError, match="pip install"):
        PostgresStore(postgres_url)


def test_a_newer_format_is_refused(store, admin):
    append(store)
    store.close()
    admin.execute(f"UPDATE {store.prefix}_format SET version = 3")
    with fails(store, "format version 3"):
        append(store)
    admin.execute(f"UPDATE {store.prefix}_format SET version = 1")
    assert items(store) == [TEXT]


def test_another_programs_table_is_left_alone(store, admin):
    admin.execute(f"CREATE TABLE {store.prefix}_items (theirs int)")
    with fails(store, "already exists"):
        append(store)
    assert admin.execute("SELECT to_regclass(%s)", [f"{store.prefix}_lists"]).fetchone() == (None,)


def test_a_read_only_server_fails_writes_until_it_is_writable(store, admin):
    append(store)
    store.close()
    admin.execute("ALTER ROLE llamamem SET default_transaction_read_only = on")
    try:
        assert items(store) == [TEXT]
        with fails(store, "read-only"):
            append(store)
    finally:
        admin.execute("ALTER ROLE llamamem RESET default_transaction_read_only")
    assert append(store).length == 2


def test_a_refused_row_is_not_quoted_and_undoes_the_commit(store, admin, caplog):
    append(store)
    admin.execute(f"ALTER TABLE {store.prefix}_items ADD CHECK (position < 2)")
    with fails(store, "check constraint"):
        store.commit("u", [Write("a", [TEXT] * 50, keep=0)])
    assert items(store) == [TEXT]
    assert TEXT.hex()[:20] not in caplog.text


def test_reading_a_tail_touches_only_the_tail(store):
    def rows_fetched():
        query = store._database().query
        query("SELECT pg_stat_force_next_flush()", ())
        counts = "SELECT idx_tup_fetch + seq_tup_read FROM pg_stat_user_tables WHERE relname = %s"
        return query(counts, (f"{store.prefix}_items",))[0][0]

    store.commit("u", [Write("a", [b"x"] * 3000)])
    before = rows_fetched()
    for _ in range(10):
        store.read("u", [Read("a", -2)])
    assert rows_fetched() - before == 20


def test_a_server_at_its_connection_limit_serves_calls_in_turn(postgres_url, admin):
    role = new_prefix()
    admin.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 1")
    admin.execute(f"GRANT CREATE ON SCHEMA public TO {role}")
    url = postgres_url.replace("//llamamem:", f"//{role}:")
    with closing(PostgresStore(url, prefix=role)) as store, ThreadPoolExecutor(12) as threads:
        list(threads.map(lambda _: append(store), range(120)))
        assert len(items(store)) == 120


def test_writers_take_turns_whatever_the_default_isolation_level(postgres_url):
    url = f"{postgres_url}?options=-cdefault_transaction_isolation%3Dserializable"
    with closing(PostgresStore(url, new_prefix())) as store, ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda _: append(store), range(80)))
        assert len(items(store)) == 80
