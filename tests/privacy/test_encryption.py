"""Encryption at rest, on every store."""

import warnings
from contextlib import closing
from itertools import count

import pytest
import redis

from llamamem import ConfigError, StoreError, create_engine, encrypt_store, new_key
from llamamem.privacy import keyring
from llamamem.recall.index.disguise import Disguise
from llamamem.recall.keywords import document_vector
from llamamem.records.vectors import text_key
from llamamem.stores.contract import Write
from llamamem.stores.redis import RedisStore
from llamamem.stores.simple import SimpleStore
from llamamem.testing import KeywordEmbedding
from tests.helpers import WINDOW_ONLY, turns, user
from tests.privacy.kit import dump, folder_bytes, raw, said
from tests.recall.qdrant_stand_in import QdrantStandIn
from tests.servers import RedisServer

FIRST, SECOND = new_key(), new_key()
CLEAR = (
    b"alexandria",
    b"zeppelin",
    b"june",
    b"acme",
    b"Airships",
    b"quinces",
    b"messages",
    b"role",
)


@pytest.fixture(autouse=True)
def prompt_checks(monkeypatch):
    monkeypatch.setattr(keyring, "RECHECK_SECONDS", 0.01)


def keyed(key, *old_keys, **config):
    return {**config, "privacy": {"key": key, "old_keys": old_keys}}


def fill(engine):
    session = engine.session("alexandria", "june")
    session.chat("My deductible is $500 on the zeppelin", turn_id="t1")
    session.describe("Airships")
    session.state["craft"] = "zeppelin"
    engine.add(turns(2), "alexandria", "may")
    engine.add_fact("alexandria", "The user likes quinces")
    engine.tenant("acme").add([user("Another zeppelin")], "alexandria")
    engine.flush()
    return held(engine)


def held(engine):
    owners = engine, engine.tenant("acme")
    return [(it.export("alexandria"), it.sessions("alexandria")) for it in owners]


def shows(data):
    return [word for word in CLEAR if word in data]


def test_nothing_is_in_the_clear_and_all_still_works(open_on_store):
    before = fill(open_on_store(keyed(FIRST)))
    engine = open_on_store(keyed(FIRST))
    assert shows(raw(engine.store)) == []
    assert held(engine) == before and engine.users() == ["alexandria"]
    assert "zeppelin" in engine.search("zeppelin", "alexandria")[0].text
    assert len(engine.store.get_messages(engine.store.key("alexandria", "june"))) == 2
    assert engine.forget("alexandria", "quinces").facts == 1
    assert engine.erase("alexandria").messages == 6 and engine.users() == []
    assert engine.audit("alexandria")[-1].action == "erase"


@pytest.mark.parametrize("name", ["", "é" * 65_536, "!encryption", "=x"], ids=range(4))
def test_any_id_works(make_memory_engine, name):
    engine = make_memory_engine(keyed(FIRST, **WINDOW_ONLY))
    engine.add([user("Hello")], name, name)
    assert engine.users() == [name] == [it.session_id for it in engine.sessions(name)]


def test_a_key_that_does_not_fit_is_refused_with_nothing_changed(open_on_store):
    engine = open_on_store(keyed(FIRST, **WINDOW_ONLY))
    engine.add([user("Hello")], "dana")
    before = dump(engine.store)
    for config in ({}, keyed(SECOND)):
        with pytest.raises(ConfigError, match="is encrypted") as refusal:
            open_on_store(config)
        assert FIRST not in str(refusal.value) and SECOND not in str(refusal.value)
    with pytest.raises(ConfigError, match="is encrypted"):
        encrypt_store(keyed(SECOND), store=engine.store)
    assert dump(engine.store) == before
    assert FIRST not in repr(engine.config) + engine.config.model_dump_json()


def test_a_store_alone_refuses_its_encrypted_data(make_memory_engine):
    make_memory_engine(keyed(FIRST), store=(store := SimpleStore())).add([user("Hello")], "dana")
    with pytest.raises(ConfigError, match="is encrypted"):
        store.get_keys()
    store.commit(keyring.KEEPER, [Write(keyring.KEYRING, keep=0)])
    with pytest.raises(StoreError, match="keyring"):
        make_memory_engine(keyed(FIRST), store=store).users()


@pytest.mark.parametrize("key", ["", "short", "A" * 40, "A" * 88, "é" * 44])
def test_a_malformed_key_is_refused(make_memory_engine, key):
    with pytest.raises(ConfigError, match="32 bytes"):
        make_memory_engine(keyed(key))


@pytest.mark.parametrize("source", ["another user", "another session", "a changed bit"])
def test_a_record_cannot_be_swapped_in(make_memory_engine, source):
    store, places = SimpleStore(), []
    engine = make_memory_engine(keyed(FIRST, **WINDOW_ONLY), store=store)
    for ids in [("dana", "a"), ("dana", "b"), ("erin", "a")]:
        before = dump(store)
        engine.add([user("Hello " * 100)], *ids)
        new = dump(store)
        places.append(max(new.keys() - before.keys(), key=lambda it: len(new[it][0])))
    (own,), (session,), (other,) = (dump(store)[place] for place in places)
    flipped = own[:-1] + bytes([own[-1] ^ 1])
    item = {"another user": other, "another session": session}.get(source, flipped)
    store.commit(places[0][0], [Write(places[0][1], [item], 0)])
    with pytest.raises(StoreError, match="damaged"):
        said(engine, "dana", "a")
    assert engine.erase("dana").messages == 2


def test_a_store_is_encrypted_and_then_rotated(open_on_store):
    plain = open_on_store()
    before, store = fill(plain), plain.store
    with pytest.raises(ConfigError, match="llamamem encrypt"):
        open_on_store(keyed(FIRST))
    assert (
        encrypt_store(keyed(FIRST, store={"type": "simple"}), store=store, actor="ann").users == 2
    )
    assert shows(raw(store)) == []
    with pytest.raises(ConfigError, match="is encrypted"):  # It was running all along.
        plain.users()

    old, both = open_on_store(keyed(FIRST)), open_on_store(keyed(SECOND, FIRST))
    assert held(old) == held(both) == before
    with pytest.raises(ConfigError, match="old_keys"):
        open_on_store(keyed(SECOND))
    records = {item for items in dump(store).values() for item in items}
    assert encrypt_store(keyed(SECOND, FIRST), store=store, actor="bob").is_rotation
    assert not [
        it
        for items in dump(store).values()
        for it in items
        if it.startswith(keyring.MasterKey(FIRST).id)
    ]
    assert any(it.startswith(keyring.MasterKey(FIRST).id) for it in records)

    new = open_on_store(keyed(SECOND))
    assert held(new) == held(both) == before
    changes = [(it.action, it.actor) for it in new.audit() if it.pseudonym is None]
    assert changes == [("encrypt", "ann"), ("add_key", None), ("rotate_key", "bob")]
    assert new.audit("alexandria")[0].action == "add_fact"
    for config in (keyed(FIRST), keyed(FIRST, SECOND)):
        with pytest.raises(ConfigError):
            open_on_store(config)


def test_the_folder_keeps_no_byte_in_the_clear(make_memory_engine):
    engine = make_memory_engine()
    fill(engine)
    assert engine.search("zeppelin", "alexandria") and shows(folder_bytes(engine.store.path))
    engine.close()
    encrypt_store(keyed(FIRST, store={"path": engine.store.path}))
    assert shows(folder_bytes(engine.store.path).replace(b"role", b"")) == []


class Killed(BaseException):
    pass


class Mortal(SimpleStore):
    """Stops its caller for good after a number of commits."""

    commits_left: int = -1

    def commit(self, user, writes):
        if self.commits_left == 0:
            raise Killed
        self.commits_left -= 1
        return super().commit(user, writes)


@pytest.mark.parametrize("old_keys", [(), (FIRST,)])
def test_a_run_that_is_killed_at_any_commit_is_finished_by_the_next(make_memory_engine, old_keys):
    config = keyed(SECOND, *old_keys, **WINDOW_ONLY, store={"type": "simple"})
    for commits in count(1):
        store = Mortal()
        start = keyed(FIRST, **WINDOW_ONLY) if old_keys else WINDOW_ONLY
        with make_memory_engine(start, store=store) as engine:
            for name in ("dana", "erin"):
                engine.add([user(f"I am {name}")], name)
        store.commits_left = commits
        try:
            encrypt_store(config, store=store)
            break
        except Killed:
            store.commits_left = -1
        for refused in (WINDOW_ONLY, start, keyed(SECOND)):
            with pytest.raises(ConfigError):
                make_memory_engine(refused, store=store)
        encrypt_store(config, store=store)
        engine = make_memory_engine(keyed(SECOND), store=store)
        assert [said(engine, name) for name in engine.users()] == [["I am dana"], ["I am erin"]]
    assert commits > 3


def test_turns_go_on_during_a_rotation(make_memory_engine):
    store = SimpleStore()
    make_memory_engine(keyed(FIRST), store=store).add(turns(1), "dana")
    session = make_memory_engine(keyed(SECOND, FIRST), store=store).session("dana")
    asked = []

    def chat(done, total):
        asked.append(session.chat(f"Step {done}"))

    encrypt_store(keyed(SECOND, FIRST), store=store, progress=chat)
    assert (
        len(said(make_memory_engine(keyed(SECOND), store=store), "dana")) == 2 + 2 * len(asked) > 2
    )


def test_the_qdrant_server_keeps_nothing_that_confirms_a_guess(tmp_path):
    sentence = "my diagnosis is zygomycosis"
    unkeyed = Disguise("dana", None)
    guesses = [unkeyed.tenant, unkeyed.point_id(text_key(sentence)), *document_vector(sentence)[0]]

    def confirmed(server):
        names = [it.name for it in server.local.get_collections().collections]
        points = [it for name in names for it in server.local.scroll(name, with_vectors=True)[0]]
        assert points
        return {str(guess) in repr(points) for guess in guesses}

    def search(config):
        with create_engine(config, embed_model=KeywordEmbedding()) as engine:
            if not engine.users():
                engine.add([user(sentence)], "dana")
            assert engine.search("zygomycosis", "dana")[0].text == sentence

    warnings.filterwarnings("ignore", "Api key is used")
    with QdrantStandIn() as server:
        plain = {"llm": None, "store": {"path": tmp_path}, "recall": server.settings}
        search(plain)
        assert confirmed(server) == {True}
        encrypt_store(keyed(FIRST, **plain))
        search(keyed(FIRST, **plain))
        assert confirmed(server) == {False}

        encrypt_store(keyed(SECOND, FIRST, **plain))
        with create_engine(keyed(SECOND, **plain)) as engine:
            engine.erase("dana")
            engine.recall.purge()
        assert server.counts() == [0, 0]


def test_redis_still_repairs_a_users_keys(make_memory_engine):
    with RedisServer() as server, closing(RedisStore(server.url)) as store:
        engine = make_memory_engine(keyed(FIRST, **WINDOW_ONLY), store=store)
        engine.add([user("Hello " * 100), user("Bye")], "dana")
        assert engine.sessions("dana")[0].messages == 2
        with redis.Redis.from_url(server.url) as client:
            lists = list(client.scan_iter(_type="list"))
            client.rpop(max(lists, key=lambda key: len(client.lindex(key, 0))))
        assert len(said(engine, "dana")) == engine.sessions("dana")[0].messages == 1
        engine.close()
