"""The Postgres store behind a real PgBouncer in transaction mode."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest

from llamamem import create_engine
from llamamem.stores.contract import Conflict, Version, Write
from llamamem.stores.postgres import PostgresStore
from llamamem.testing import ScriptedLLM
from tests.servers import PgBouncer, PostgresServer, new_prefix
from tests.stores.rig import TEXT, append, fails, items

_LEFT_BEHIND = """
    SELECT name FROM pg_settings WHERE source = 'session'
    UNION ALL SELECT statement FROM pg_prepared_statements
    UNION ALL SELECT locktype FROM pg_locks WHERE locktype = 'advisory'"""


def left_behind(url):
    """What another app finds on each of the pooler's server connections."""
    with ExitStack() as held:
        found = set()
        for _ in range(PgBouncer.server_connections):
            app = held.enter_context(psycopg.connect(url, prepare_threshold=None))
            found |= {name for (name,) in app.execute(_LEFT_BEHIND)}
        return found


def test_four_hundred_turns_from_eight_threads_are_all_stored(pgbouncer_url):
    off = {"enabled": False}
    store = {"type": "postgres", "url": pgbouncer_url, "prefix": new_prefix()}
    config = {"store": store, "recall": off, "summaries": off, "facts": off}
    with create_engine(config, llm=ScriptedLLM(default="OK.")) as engine:

        def talk(user):
            session = engine.session(user)
            for number in range(50):
                session.chat(f"{user} {number}")
            return [message.text for message in session.messages()]

        with ThreadPoolExecutor(8) as threads:
            for user, texts in zip("abcdefgh", threads.map(talk, "abcdefgh"), strict=True):
                assert texts == [text for n in range(50) for text in (f"{user} {n}", "OK.")]


def test_other_apps_find_no_setting_statement_or_lock_of_ours(open_store, pgbouncer_url):
    before = left_behind(pgbouncer_url)
    store = open_store("pgbouncer")
    for _ in range(20):
        append(store)
        items(store)
        with pytest.raises(Conflict):
            store.commit("u", [Write("a", [TEXT], expect=Version(1, 1))])
    assert left_behind(pgbouncer_url) == before


def test_an_outage_behind_the_pooler_is_a_clear_failure():
    with (
        PostgresServer() as server,
        PgBouncer(server.url) as pooler,
        closing(PostgresStore(pooler.url, timeout=1)) as store,
    ):
        append(store)
        with server.frozen(), fails(store, "time-out"):
            append(store)
        with pooler.stopped(), fails(store):
            append(store)
        assert append(store).length == 2
