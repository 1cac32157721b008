"""Servers that are down, hung or cut off, and what a store shows of its password."""

import pickle
from contextlib import closing

import pytest

from llamamem.errors import ConfigError
from llamamem.stores.postgres import PostgresStore
from llamamem.stores.redis import RedisStore
from tests.servers import PASSWORD, PostgresServer, RedisServer, new_prefix
from tests.stores.rig import TEXT, answer_lost, append, fails, items


@pytest.fixture(scope="module", params=["redis", "postgres"])
def server(request):
    if request.param == "postgres":
        server = PostgresServer()
    else:
        server = RedisServer(f"requirepass {PASSWORD}", "appendonly yes", "appendfsync always")
        server.url = server.url.replace("//", f"//:{PASSWORD}@")
    with server:
        yield server


def connect(url):
    store_class = RedisStore if url.startswith("redis") else PostgresStore
    return closing(store_class(url, prefix=new_prefix(), timeout=1))


@pytest.fixture
def store(server):
    with connect(server.url) as store:
        yield store


def test_a_server_that_is_down_is_named_and_used_again_when_back(server, store):
    append(store)
    with server.stopped():
        for call in (append, items, type(store).users):
            with fails(store, f"127.0.0.1:{server.port}"):
                call(store)
    assert items(store) == [TEXT]


def test_a_restart_between_calls_goes_unnoticed(server, store):
    append(store)
    with server.stopped():
        pass
    assert append(store).length == 2


def test_a_hung_server_times_out(server, store):
    append(store)
    with server.frozen():
        for _ in ("on an open connection", "on a new one"):
            with fails(store, "(?i)time-?out"):
                items(store)
    assert append(store).length == 2


def test_a_commit_whose_answer_is_lost_is_not_sent_again(server):
    armed = []
    with (
        answer_lost(server.port, armed) as port,
        connect(server.url.replace(str(server.port), str(port))) as store,
    ):
        append(store, b"first")
        armed.append(TEXT)  # It travels with the commit.
        with fails(store):
            append(store)
        assert append(store, b"last").length == 3


def test_a_wrong_password_is_told_and_not_shown(server):
    with connect(server.url.replace(PASSWORD, f"{PASSWORD}x")) as store, fails(store, "password"):
        items(store)


def test_no_dump_holds_the_password_or_text(store):
    append(store)
    dumps = [repr(store), str(store), store.model_dump_json(), str(pickle.dumps(store))]
    assert not any(secret in dump for dump in dumps for secret in (PASSWORD, TEXT.decode()))
    assert items(store) == [TEXT]


@pytest.mark.parametrize("scheme", ["redis", "postgresql"])
@pytest.mark.parametrize("login", ["u:12/{}", "u:12#{}", "u:12?{}", "u:12@{}"])
def test_an_unescaped_password_is_refused_and_not_shown(scheme, login):
    with pytest.raises(ConfigError, match="%40") as caught:
        connect(f"{scheme}://{login.format(PASSWORD)}@127.0.0.1/0")
    assert PASSWORD not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "http://:{}@127.0.0.1",
        "postgresql://u:{}%zz@127.0.0.1",
        "redis://:{}",
        "redis://:{}@",
        "redis://:{}@127.0.0.1/zero",
        "redis://:{}@127.0.0.1:1,127.0.0.1:2",
        "redis://:{}@127.0.0.1?no_such_option=1",
        "redis://:{}@127.0.0.1?ssl_ca_certs=needs-rediss",
        "redis+cluster://:{}@127.0.0.1/3",
        "redis+other://:{}@127.0.0.1",
    ],
)
def test_a_bad_url_is_refused_and_not_shown(url):
    with pytest.raises(ConfigError, match="URL") as caught:
        connect(url.format(PASSWORD))
    assert PASSWORD not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("prefix", ["", "a*", "{a}", 'a"b', "a" * 41])
def test_a_bad_prefix_is_refused(server, store, prefix):
    with pytest.raises(ConfigError, match="prefix"):
        type(store)(server.url, prefix=prefix)


def test_prefixes_keep_stores_apart(server, store):
    append(store)
    for prefix in (store.prefix.upper(), store.prefix[:-1], f"{store.prefix}:x.y-z"):
        with closing(type(store)(server.url, prefix=prefix)) as other:
            assert (other.users(), items(other)) == ([], [])
            append(other, user="other")
    assert store.users() == ["u"]


def test_a_url_from_a_secret_file_may_end_in_white_space(server):
    with connect(f"{server.url} \n") as store:
        append(store)
        assert items(store) == [TEXT]
