"""Several processes on one store, and processes that die."""

import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from llamamem.records.convert import to_message
from llamamem.repository.core import Repository
from llamamem.repository.session_log import SessionLogs
from tests.helpers import user
from tests.servers import find_program
from tests.stores.rig import FORK, append, children, items, run_children

KILL_TEST = Path(__file__).parents[2] / "scripts" / "kill_test.py"
shared_stores = pytest.mark.parametrize(
    "kind", ["file", "redis", "redis_cluster", "postgres", "pgbouncer"]
)


@shared_stores
def test_forked_workers_and_their_parent_write_whole_turns_to_one_session(open_store, kind):
    log = SessionLogs(Repository(open_store(kind))).log("u", "s")

    def write(writer):
        for n in range(25):
            roles = ("user", "assistant")
            log.append([to_message({"role": role, "content": f"{writer}{n}"}) for role in roles])

    write("a")
    with children(*(partial(write, writer) for writer in "bcd")):
        write("e")
    messages = log.read().messages
    texts = [message.text for message in messages]
    assert texts[::2] == texts[1::2]
    for writer in "abcde":
        assert [t for t in texts[::2] if t[0] == writer] == [f"{writer}{n}" for n in range(25)]
    assert [m.offset for m in messages[1:]] == [m.end_offset for m in messages[:-1]]


@pytest.mark.parametrize("kind", ["file", "postgres"])
def test_processes_race_to_create_the_store(request, open_store, kind):
    if kind == "postgres":
        request.getfixturevalue("postgres_url")
    start = FORK.Barrier(8)

    def create():
        start.wait(30)
        append(open_store(kind))

    run_children(*[create] * 8)
    assert len(items(open_store(kind))) == 8


@shared_stores
def test_a_child_keeps_its_writes_after_the_parent_closes(open_store, kind):
    store, step = open_store(kind), FORK.Barrier(2)
    append(store, b"parent")

    def child():
        append(store, b"before")
        step.wait(30)
        step.wait(30)
        append(store, b"after")

    with children(child):
        step.wait(30)
        assert items(store) == [b"parent", b"before"]
        store.close()
        step.wait(30)
    assert items(open_store(kind)) == [b"parent", b"before", b"after"]


def test_acknowledged_turns_survive_kill_9():
    find_program("redis-server", "redis-server")
    find_program("postgres", "postgresql")
    command = [sys.executable, KILL_TEST, "--kills", "6"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["file", "redis", "postgres"]


def test_the_kill_test_notices_each_kind_of_harm(tmp_path):
    script = runpy.run_path(str(KILL_TEST))
    with script["open_engine"]({"type": "simple"}, tmp_path) as engine:
        for request in (0, 1):
            script["ask"](engine, request)
        engine.add([user("Pay 2")], "payer", "2")
        script["note"](tmp_path / "payments", 1)
        script["note"](tmp_path / "erasures", 1)
        for name in ("asked", "acknowledged"):
            (tmp_path / name).write_text("0 1 2 3")
        _, harm = script["audit"](engine, tmp_path)
    assert harm == {"lost": 1, "torn": 1, "double_payments": 1, "erased_words_found": 1}
