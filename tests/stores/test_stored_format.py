"""What a release has stored must open whole in every later one. Never rewrite the fixtures."""

import json
import random
import shutil
import sqlite3
import time
from contextlib import closing

import psycopg
import pytest
import redis

from llamamem import InputError, create_engine
from llamamem.stores.contract import FORMAT_VERSION, Read, Write
from llamamem.stores.sqlite import FileStore
from llamamem.testing import KeywordEmbedding, ScriptedLLM
from tests.helpers import ROOT, roles, user
from tests.stores.rig import FORK

FIXTURES = ROOT / "tests" / "fixtures"


def exports_of(version):
    exports = json.loads((FIXTURES / f"store_v{version}/exports.json").read_text(encoding="utf-8"))
    return [export | {"llamamem_export": FORMAT_VERSION} for export in exports]


def open_engine(store, llm=None):
    config = {"llm": None, "store": store, "window": {"token_limit": 200}}
    return create_engine(config, llm=llm, embed_model=KeywordEmbedding())


def copy_lists(source, target):
    for name in source.users():
        lists = list(source.lists(name))
        found = source.read(name, list(map(Read, lists)))
        target.commit(name, [Write(n, it.items) for n, it in zip(lists, found, strict=True)])


def stamps(store, new=None):
    """The format versions that the store is stamped with, after setting them to `new`."""
    if store["type"] == "redis":
        with redis.Redis.from_url(store["url"]) as client:
            keys = client.keys(f"{store['prefix']}:{{u:*}}")
            for key in keys if new else ():
                client.hset(key, "{format}", new)
            return {int(client.hget(key, "{format}")) for key in keys}
    if store["type"] == "postgres":
        with psycopg.connect(store["url"]) as connection:
            table = f"{store['prefix']}_format"
            connection.execute(f"UPDATE {table} SET version = coalesce(%s::int, version)", [new])
            return set(connection.execute(f"SELECT version FROM {table}").fetchone())
    with closing(sqlite3.connect(f"{store['path']}/chat.sqlite3")) as connection:
        return set(connection.execute("PRAGMA user_version").fetchone())


@pytest.fixture(params=["file", "redis", "postgres"])
def old_store(request, tmp_path, open_store):
    """The config of a store of each type that holds the version 1 fixture, as that stored it."""
    shutil.copy(FIXTURES / "store_v1/chat.sqlite3", tmp_path)
    store = {"type": request.param, "path": tmp_path}
    if request.param != "file":
        target = open_store(request.param)
        with closing(FileStore(tmp_path)) as source:
            copy_lists(source, target)
        store |= {"url": request.getfixturevalue(f"{request.param}_url"), "prefix": target.prefix}
    assert stamps(store, 1) == {1}
    return store


def test_all_of_version_1_reads_as_it_was_exported(old_store):
    with open_engine(old_store) as engine:
        assert [engine.export(user_id) for user_id in engine.users()] == exports_of(1)
        for user_id in engine.users():
            engine.add([user("Hello again")], user_id)
    assert stamps(old_store) == {FORMAT_VERSION}


def test_version_1_is_still_in_working_order(old_store, scripted_llm):
    with open_engine(old_store, scripted_llm) as engine:
        claims = engine.session("dana", "claims")
        assert roles(claims.chat_history) == "uauauataua"
        assert claims.chat("Pay CLM-48213", turn_id="pay-1").response == "It is paid."
        assert claims.state == {"customer_id": "C-1001"}
        assert claims.explain("pay-1").recalled.hits
        assert [fact.text for fact in engine.facts("dana")] == [
            "The user's deductible is $750",
            "The user wants replies in French",
        ]
        assert engine.search("Grüße", "Zoë/☃")[0].session_id == "a:b"
        engine.session("dana", "long").chat("Hello again")
    assert "<conversation_summary>" in scripted_llm.prompts[0]


def test_upgrades_that_race_and_are_killed_lose_nothing(old_store):
    def upgrade():
        with open_engine(old_store, ScriptedLLM()) as engine:
            engine.add([user("Hello")], "newcomer")
            engine.flush()

    rng = random.Random(0)
    for _ in range(8):
        processes = [FORK.Process(target=upgrade) for _ in range(2)]
        for process in processes:
            process.start()
        for process in processes:
            time.sleep(rng.uniform(0, 0.05))
            process.kill()
            process.join()
    with open_engine(old_store) as engine:
        for old in exports_of(1):
            new = engine.export(old["user_id"])
            assert new["facts"] == old["facts"]
            for was, now in zip(old["sessions"], new["sessions"], strict=True):
                assert now["state"] == was["state"]
                for key in ("messages", "summaries", "fact_batches", "prompts"):
                    assert now[key][: len(was[key])] == was[key]


@pytest.mark.parametrize("version", [1, 2])
def test_exports_restore_whole(open_on_store, version):
    engine = open_on_store({"llm": None}, llm=None)
    for export in exports_of(version):
        engine.restore(export | {"llamamem_export": version})
        assert engine.export(export["user_id"]) == export


@pytest.mark.parametrize("block", [{"path": "notes.png"}, {"url": "file:///notes.png"}])
def test_an_export_cannot_name_a_local_file(memory_engine, block):
    export = exports_of(1)[0]
    export["sessions"][0]["messages"][0]["blocks"] = [{"block_type": "image", **block}]
    with pytest.raises(InputError, match="local file"):
        memory_engine.restore(export)
    assert memory_engine.users() == []


def test_version_2_reads_whole_and_is_in_working_order(tmp_path, scripted_llm):
    def pay(claim: str) -> str:
        return f"paid {claim}"

    shutil.copy(FIXTURES / "store_v2/chat.sqlite3", tmp_path)
    with open_engine({"path": tmp_path}, scripted_llm) as engine:
        assert {"forget", "approve"} <= {entry.action for entry in engine.audit("dana")}
        assert [engine.export(user_id) for user_id in engine.users()] == exports_of(2)
        assert engine.tenant("acme").users() == ["dana"]
        assert engine.sessions("dana", where={"claim": "CLM-48213"})[0].title == "Hail claim"
        assert roles(engine.session("dana", "claims").chat_history).endswith("uauata")
        explained = engine.session("dana", "cover").explain("cover")
        assert explained.documents[0].text == "Hail is covered"
        assert "Our boat is called Ada" in [hit.text for hit in explained.recalled.hits]
        payments = engine.session("dana", "payments")
        reply = payments.chat([call.approve() for call in payments.pending()], tools=[pay])
        assert reply.sources[0].content == "paid CLM-2"
