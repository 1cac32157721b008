import socket
from contextlib import closing

import pytest
import redis
from llama_index.core.base.llms.types import ChatMessage, ToolCallBlock
from llama_index.storage.chat_store.redis import RedisChatStore
from redis.backoff import NoBackoff
from redis.retry import Retry

from llamamem.errors import ConfigError
from llamamem.repository.core import Repository
from llamamem.repository.lists import Change
from llamamem.stores.contract import ABSENT, Conflict, Write
from llamamem.stores.keys import full_name
from llamamem.stores.redis import RedisStore
from tests.helpers import raw_list
from tests.servers import RedisServer
from tests.stores.rig import TEXT, answer_lost, append, fails, items

CHAT = [
    ChatMessage(role="user", content="Où est CLM-1?"),
    ChatMessage(role="assistant", blocks=[ToolCallBlock(tool_call_id="c", tool_name="find")]),
    ChatMessage(role="tool", content="paid", additional_kwargs={"tool_call_id": "c"}),
]
HEADS = "llamamem:{u:u}"


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def client(server):
    with redis.Redis.from_url(server.url) as client:
        yield client


@pytest.fixture
def store(server):
    with closing(RedisStore(server.url)) as store:
        yield store


def key(name):
    return full_name("llamamem", "u", name)


def test_the_stock_class_reads_a_session(server, store):
    store.set_messages(store.key("a:b", "s"), CHAT)
    assert isinstance(store, RedisChatStore)
    assert RedisChatStore(server.url).get_messages(store.key("a:b", "s")) == CHAT


def test_keys_are_only_ours_and_are_found_without_blocking(store, client):
    client.mset({f"theirs:{n}": "x" for n in range(3000)})
    client.rpush("their list", "x")
    store.set_messages("ours", CHAT)
    assert store.get_keys() == ["ours"]
    assert "cmdstat_keys" not in client.info("commandstats")


def test_a_read_and_a_commit_are_one_round_trip_each(store, client):
    append(store), items(store)
    client.config_resetstat()
    append(store), items(store)
    assert client.info("stats")["total_reads_processed"] == 3  # With the INFO itself.


@pytest.mark.parametrize("options", [{}, {"decode_responses": True}, {"protocol": 3}])
def test_a_given_client_is_the_only_one_used_and_stays_open(server, monkeypatch, options):
    ports, connect = [], socket.socket.connect

    def watched(sock, address):
        ports.append(address[1])
        assert address[1] == server.port
        connect(sock, address)

    monkeypatch.setattr(socket.socket, "connect", watched)
    with redis.Redis.from_url(server.url, **options) as client:
        with closing(RedisStore(redis_client=client)) as store:
            append(store, b"\xff")
            assert (items(store), store.users()) == ([b"\xff"], ["u"])
            assert str(server.port) in store.location
        client.ping()
    assert ports == [server.port]


def test_a_given_clients_retries_do_not_repeat_a_commit(server, store):
    append(store, b"first")
    with answer_lost(server.port, [TEXT]) as port:
        retrying = RedisStore(
            redis_client=redis.Redis("127.0.0.1", port, retry=Retry(NoBackoff(), 3))
        )
        with fails(retrying):
            append(retrying)
    assert items(store) == [b"first", TEXT]


def test_no_server_is_assumed():
    with pytest.raises(ConfigError, match="url"):
        RedisStore()


def test_a_full_server_refuses_a_whole_commit_and_still_erases(store, client):
    repository = Repository(store)
    repository.commit("u", Change(raw_list("a"), [TEXT]))
    client.config_set("maxmemory", 1)
    with fails(store, "memory"):
        repository.commit("u", Change(raw_list("b"), [TEXT]), Change(raw_list("a"), [TEXT]))
    assert (items(store), items(store, name="b")) == ([TEXT], [])
    repository.erase("u")
    assert client.keys("*{u:u}*") == []
    client.config_set("maxmemory", 0)
    assert append(store).length == 1


def test_a_commit_that_fills_the_server_is_still_whole(store, client):
    append(store)
    client.config_set("maxmemory", client.info("memory")["used_memory"] + 3_000_000)
    store.commit("u", [Write("a", [bytes(1000)] * 2000), Write("b", [TEXT])])
    assert (len(items(store)), items(store, name="b")) == (2001, [TEXT])


def test_a_replica_refuses_writes_until_it_is_promoted(store, client):
    append(store)
    with socket.create_server(("127.0.0.1", 0)) as silent_master:
        client.replicaof(*silent_master.getsockname())
        with fails(store, "read only"):
            append(store)
        client.replicaof("NO", "ONE")
    assert append(store).length == 2


def test_a_key_of_the_wrong_type_stops_the_commit_before_it_writes(store, client):
    client.set(key("b"), "theirs")
    with fails(store, "wrong kind"):
        store.commit("u", [Write("a", [TEXT]), Write("b", [TEXT])])
    assert client.keys() == [key("b").encode()]


def test_a_newer_format_is_refused_and_untouched(store, client):
    append(store)
    client.hset(HEADS, "{format}", 3)
    before = client.hgetall(HEADS)
    for call in (append, items, lambda store: store.lists("u")):
        with fails(store, "format version 3"):
            call(store)
    assert (client.hgetall(HEADS), client.lrange(key("a"), 0, -1)) == (before, [TEXT])


def test_a_list_deleted_behind_our_back_reads_as_absent_and_indexes_are_told(store, client):
    repository = Repository(store)
    old, _ = repository.commit("u", Change(raw_list("a"), [TEXT]), Change(raw_list("b"), [TEXT]))
    seen, _ = repository.changes("u", None)
    client.delete(key("a"))
    with pytest.raises(Conflict):
        repository.commit("u", Change(raw_list("a"), [TEXT], expect=old))
    assert repository.read("u", raw_list("a")).version == ABSENT
    assert set(store.lists("u")) == {"b", "journal"}
    assert repository.changes("u", seen)[1] is None


def test_a_list_trimmed_behind_our_back_gets_a_new_epoch(store, client):
    [old] = store.commit("u", [Write("a", [b"1", b"2"])])
    client.lpop(key("a"))
    assert append(store, b"3").epoch != old.epoch
    assert items(store) == [b"2", b"3"]


@pytest.mark.parametrize("evicted", [HEADS, key("journal"), key("a")])
def test_erasure_finds_everything_after_an_eviction(store, client, evicted):
    repository = Repository(store)
    repository.commit("u", Change(raw_list("a"), [TEXT]), Change(raw_list("b"), [TEXT]))
    client.delete(evicted)
    repository.erase("u")
    assert client.keys("*{u:u}*") == []


def test_stock_data_is_brought_over_once_and_left_in_place(server, store, client):
    stock = RedisChatStore(server.url)
    stock.set_messages("alex", CHAT[:2])
    client.rpush("older", '{"role": "user", "content": "hi", "additional_kwargs": {}}')
    client.rpush("jobs", '{"job": 1}')
    client.rpush("binary", b"\xff")
    client.set("counter", 1)
    assert store.import_stock() == ({"alex": 2, "older": 1}, ["binary", "jobs"])
    assert store.import_stock().added == {"alex": 0, "older": 0}
    stock.add_message("alex", CHAT[2])
    assert store.import_stock("al*").added == {"alex": 1}
    assert store.get_messages(store.key("alex")) == stock.get_messages("alex") == CHAT
    assert store.get_messages(store.key("older")) == [ChatMessage(content="hi")]

    store.import_stock("alex", session_of=lambda key: ("customer", key))
    assert store.get_messages(store.key("customer", "alex")) == CHAT


def test_a_stock_list_that_began_again_is_brought_over_whole(server, store):
    stock = RedisChatStore(server.url)
    for texts in (["Pay Ann?", "yes"], ["Pay Bob?", "yes"]):
        stock.set_messages("alex", [ChatMessage(content=text) for text in texts])
        assert store.import_stock().added == {"alex": 2}
