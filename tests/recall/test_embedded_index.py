"""The embedded index: a bounded cache, from which removed text goes without anyone asking."""

import gc
import os
import shutil
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from llamamem import create_engine
from llamamem.errors import RecallError
from llamamem.recall import history
from llamamem.recall.index import edge, embedded
from llamamem.recall.ranking.source import SEARCH_DEPTH
from llamamem.testing import KeywordEmbedding
from tests.recall.rig import eventually

SECRET = "my diagnosis is zygomycosis"
KEPT = "the kettle is red"
PRELUDE = """
import os, pathlib, sys
from tests.recall.rig import Rig
rig = Rig(pathlib.Path(sys.argv[1]))
rig.say("ann", "s", "red kettle")
assert rig.find("ann", "kettle")
"""


def run_script(script, folder):
    command = [sys.executable, "-c", PRELUDE + script, str(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes)


def filled(rig):
    rig.say("annabel", "clinic", SECRET)
    rig.say("annabel", "home", KEPT)
    rig.say("bob", "s", "the bicycle is green")
    assert len(rig.find("annabel", SECRET)) == 2
    assert rig.find("bob", "bicycle")
    assert rig.files_hold_vector(SECRET)
    return rig


def shards(rig):
    return set(rig.folder.glob("*/shard-*"))


@pytest.fixture
def copied(monkeypatch):
    """The texts that are copied into the index."""
    texts, vector = [], edge.document_vector
    monkeypatch.setattr(edge, "document_vector", lambda text: texts.append(text) or vector(text))
    return texts


def test_the_folder_is_private_holds_no_text_and_ends_with_the_engine(open_rig):
    rig = filled(open_rig())
    assert {stat.S_IMODE(it.stat().st_mode) for it in (rig.folder, *rig.folder.iterdir())} == {
        0o700
    }
    assert not any(rig.files_hold(word) for word in (b"annabel", b"zygomyc", b"clinic"))
    rig.close()
    assert list(rig.folder.iterdir()) == []


@pytest.mark.parametrize("remover", ["this process", "another machine"])
@pytest.mark.parametrize("what", ["session", "user", "rewind"])
def test_vectors_leave_the_disk_unasked(open_rig, monkeypatch, what, remover):
    monkeypatch.setattr(embedded, "SWEEP_SECONDS", 0.05 if remover == "another machine" else 600)
    rig = filled(open_rig())
    removing = open_rig(index="elsewhere") if remover == "another machine" else rig
    if what == "rewind":
        removing.rewind("annabel", "clinic", 1)
    else:
        removing.erase("annabel", "clinic" if what == "session" else None)
    eventually(lambda: not rig.files_hold_vector(SECRET) and not rig.recall.purge_pending)
    assert rig.find("annabel", SECRET) == ([] if what == "user" else [KEPT])
    assert rig.find("bob", "green") == ["the bicycle is green"]
    assert not rig.files_hold_vector(SECRET)
    assert len(rig.model.texts) == 3


@pytest.mark.parametrize("cause", ["idle", "store is down"])
def test_the_cache_is_dropped_when_it_is_idle_or_cannot_be_checked(open_rig, monkeypatch, cause):
    monkeypatch.setattr(embedded, "SWEEP_SECONDS", 0.05)
    rig = filled(open_rig())
    if cause == "idle":
        monkeypatch.setattr(embedded, "IDLE_SECONDS", 0)
    else:
        rig.repository.close()
    eventually(lambda: not shards(rig))


def test_a_rewind_leaves_large_users_in_place(open_rig, monkeypatch, copied):
    monkeypatch.setattr(embedded, "SHARED_POINTS", 10)
    rig, users = open_rig(), ["ann", "bob", "eve"]
    for user_id in users:
        rig.say(user_id, "s", *[f"{user_id} has boat {n}" for n in range(8)])
        rig.find(user_id, "boat")
    copied.clear()
    rig.rewind("bob", "s", 1)
    rig.recall.flush()
    assert [len(rig.find(user_id, "boat")) for user_id in users] == [8, 7, 8]
    assert {text.split()[0] for text in copied} == {"bob"}


def test_the_cache_is_bounded_and_evicted_users_come_back(open_rig, monkeypatch):
    monkeypatch.setattr(history, "CACHED_PASSAGES", 8 * history.USER_WEIGHT)
    monkeypatch.setattr(embedded, "SHARED_USERS", 3)
    rig = open_rig()
    for n in [*range(30), 0]:
        rig.say(f"user{n}", "s", f"boat {n}")
        assert rig.find(f"user{n}", "boat") == [f"boat {n}"]
        assert len(shards(rig)) <= 3
    assert len(rig.model.texts) == 30
    gc.collect()
    assert sum(f"user{n}" in rig.recall._histories for n in range(30)) <= 16


def test_a_user_larger_than_the_cache_stays_while_others_take_turns(open_rig, monkeypatch, copied):
    monkeypatch.setattr(history, "USER_WEIGHT", 1)
    monkeypatch.setattr(history, "CACHED_PASSAGES", 40)
    monkeypatch.setattr(embedded, "SHARED_POINTS", 10)
    rig = open_rig()
    rig.say("giant", "s", *[f"boat {n}" for n in range(60)])
    for n in range(30):
        rig.say(f"user{n}", "s", f"canoe {n}")
        assert rig.find("giant", "boat")
        assert rig.find(f"user{n}", "canoe")
    assert copied.count("boat 0") == 1


def test_users_share_shards_once_there_are_many(open_rig, monkeypatch):
    monkeypatch.setattr(embedded, "SHARED_POINTS", 1)
    monkeypatch.setattr(embedded, "MAX_SHARDS", 2)
    rig = open_rig()
    for n in range(6):
        rig.say(f"user{n}", "s", f"boat {n}")
    assert [rig.find(f"user{n}", "boat") for n in range(6)] == [[f"boat {n}"] for n in range(6)]
    assert len(shards(rig)) == 2


def test_what_a_killed_process_left_is_cleared_but_not_while_it_lives(open_rig, tmp_path):
    with run_script("print(flush=True); sys.stdin.read()", tmp_path) as process:
        process.stdout.readline()
        assert open_rig().files_hold_vector("red kettle")
        process.kill()
    assert list(open_rig().folder.iterdir()) == []


def test_the_index_of_version_1_is_cleared_and_other_files_are_left(open_rig, tmp_path):
    for name in ("slot-0/lock", "slot-0/manifest.json", "slot-0/shard-1/segment", "mine/lock"):
        (tmp_path / "index" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "index" / name).touch()
    assert [path.name for path in open_rig().folder.iterdir()] == ["mine"]


FORK = """
if (child := os.fork()) == 0:
    rig.say("ann", "s", "blue kettle")
    assert len(rig.find("ann", "kettle")) == 2
    assert len(list(rig.folder.iterdir())) == 2
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
assert len(rig.find("ann", "kettle")) == 2
assert rig.files_hold_vector("blue kettle")

if os.fork() == 0:
    print("the child outlives its parent", flush=True)
    sys.stdin.read()
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_its_own_cache_and_keeps_no_lock_alive(open_rig, tmp_path):
    with run_script(FORK, tmp_path) as process:
        assert process.stdout.readline()
        assert process.wait(120) == 0
        assert list(open_rig().folder.iterdir()) == []


def test_a_folder_that_is_deleted_while_in_use_is_made_again(open_rig):
    rig = filled(open_rig())
    shutil.rmtree(rig.folder)
    rig.say("annabel", "home", "the kettle has gone")
    assert len(rig.find("annabel", "kettle")) == 3
    assert rig.files_hold_vector(KEPT)


def test_a_folder_that_cannot_be_made_is_named_and_erasure_goes_on(open_rig, tmp_path):
    (tmp_path / "index").write_text("a file")
    rig = open_rig()
    rig.say("ann", "s", KEPT)
    rig.engine.add_fact("ann", "Is allergic to nuts", standing=True)
    recalled = rig.ask("ann", "Where is my kettle?")
    assert "nuts" in recalled.text
    assert str(rig.folder) in recalled.warnings[0]
    assert str(rig.folder) in rig.recall.status().error
    assert not rig.erase("ann").index_pending
    assert rig.engine.users() == []


def test_a_full_disk_is_an_error_and_not_a_crash(open_rig, monkeypatch):
    rig = open_rig()
    rig.say("ann", "s", KEPT)
    with monkeypatch.context() as patch:
        patch.setattr(edge, "MIN_FREE_BYTES", float("inf"))
        with pytest.raises(RecallError, match="disk is almost full"):
            rig.find("ann", "kettle")
    assert rig.find("ann", "kettle") == [KEPT]
    assert rig.recall.status().error is None


def test_workers_agree_where_the_search_ends_among_equal_scores(tmp_path):
    config = {"llm": None, "store": {"path": str(tmp_path)}}
    texts = [f"kettle model{number:03}" for number in range(SEARCH_DEPTH + 20)]
    found = []
    for worker in range(3):
        with create_engine(config, embed_model=KeywordEmbedding(size=4096)) as engine:
            if worker == 0:
                engine.add([{"role": "user", "content": text} for text in texts], "ann", "s")
                engine.flush()
            found.append({hit.text for hit in engine.search("kettle", "ann", limit=SEARCH_DEPTH)})
    assert found[0] == found[1] == found[2]
    assert texts[-1] in found[0]
