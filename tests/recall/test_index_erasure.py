"""Erased text is gone at once, and its vectors follow without anyone asking."""

import stat

import pytest

from llamamem.errors import RecallError
from llamamem.recall import service, upkeep
from llamamem.recall.index import edge
from llamamem.recall.index.contract import tenant_of
from tests.recall.rig import Words, eventually

SECRET = "my diagnosis is zygomycosis"
KEPT = "the kettle is red"


@pytest.fixture(autouse=True)
def quick_watch(monkeypatch):
    monkeypatch.setattr(upkeep, "WATCH_SECONDS", 0.05)


def filled(rig):
    rig.say("annabel", "clinic", SECRET)
    rig.say("annabel", "home", KEPT)
    rig.say("bob", "s", "the bicycle is green")
    assert len(rig.find("annabel", SECRET)) == 2
    rig.recall.flush()
    return rig


def no_model():
    return Words(hook=lambda text: pytest.fail("a purge needs no embedding model"))


def test_the_folder_is_private_and_holds_no_text_or_user_id(open_rig):
    rig = filled(open_rig())
    rig.recall.before_removal("annabel")
    assert stat.S_IMODE(rig.folder.stat().st_mode) == 0o700
    assert not any(rig.files_hold(word) for word in (b"annabel", b"zygomyc", b"clinic"))
    assert not list(rig.folder.rglob("*annabel*"))


@pytest.mark.parametrize("remove", ["session", "user", "rewind"])
def test_vectors_leave_the_files_unasked(open_rig, remove):
    rig = filled(open_rig())
    assert rig.files_hold_vector(SECRET)
    if remove == "rewind":
        rig.rewind("annabel", "clinic", 1)
    else:
        rig.erase("annabel", "clinic" if remove == "session" else None)
    eventually(lambda: not rig.recall.purge_pending)
    assert not rig.files_hold_vector(SECRET)
    rig.model.texts.clear()
    assert rig.find("annabel", SECRET) == ([] if remove == "user" else [KEPT])
    assert rig.find("bob", "green") == ["the bicycle is green"]
    assert rig.model.texts == []
    assert rig.files_hold(tenant_of("annabel").encode()) == (remove != "user")


def test_every_slot_is_purged_whether_owned_or_free(open_rig):
    owner, gone = filled(open_rig()), open_rig()
    assert SECRET in gone.find("annabel", SECRET)
    gone.close()
    eraser = open_rig(model=no_model, timeout=60)
    eraser.erase("annabel")
    assert owner.ask("annabel", SECRET).text == ""
    eraser.recall.purge()
    eventually(lambda: not owner.recall.purge_pending)
    assert not owner.files_hold_vector(SECRET)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_one_shot_process_purges_as_it_closes(open_rig, monkeypatch, enabled):
    filled(open_rig()).close()
    monkeypatch.setattr(upkeep, "WATCH_SECONDS", 600)
    monkeypatch.setattr(upkeep, "CLOSE_SECONDS", 60)
    eraser = open_rig(model=no_model, enabled=enabled)
    eraser.erase("annabel")
    assert eraser.recall.purge_pending
    eraser.close()
    assert not eraser.recall.purge_pending
    assert not eraser.files_hold_vector(SECRET)


def test_the_next_start_finishes_an_erasure_that_was_cut_short(open_rig, monkeypatch):
    monkeypatch.setattr(service, "ERASE_SECONDS", 0.2)
    monkeypatch.setattr(upkeep, "CLOSE_SECONDS", 0)
    rig = filled(open_rig())
    rig.recall.before_removal("annabel")
    rig.recall.close()
    rig.repository.on_removal = lambda user_id: None
    rig.repository.erase("annabel")
    assert rig.files_hold_vector(SECRET)
    later = open_rig(model=no_model)
    eventually(lambda: not later.recall.purge_pending)
    assert not later.files_hold_vector(SECRET)


def test_text_erased_while_it_is_embedded_does_not_stay(open_rig):
    rig = filled(open_rig())
    late = "a late confession"

    def erase_meanwhile(text):
        if text == late:
            rig.erase("annabel")
            rig.recall.purge()

    rig.model.hook = erase_meanwhile
    rig.say("annabel", "clinic", late)
    assert rig.ask("annabel", "What did I confess?").text == ""
    eventually(lambda: not rig.recall.purge_pending)
    assert not rig.files_hold_vector(late)


def test_what_is_added_during_a_purge_is_kept(open_rig, monkeypatch):
    rig = filled(open_rig())
    copy_chunk, added = edge.Edge.copy_chunk, []

    def add_meanwhile(*arguments):
        rest = copy_chunk(*arguments)
        if len(added) < 3:
            added.append(f"bicycle {len(added)}")
            rig.say("bob", "s", added[-1])
            rig.find("bob", "bicycle")
        return rest

    monkeypatch.setattr(edge, "COPY_CHUNK", 1)
    monkeypatch.setattr(edge.Edge, "copy_chunk", add_meanwhile)
    rig.erase("annabel", "clinic")
    rig.recall.purge()
    rig.model.texts.clear()
    assert set(rig.find("bob", "bicycle")) == {"the bicycle is green", *added}
    assert added
    assert rig.model.texts == []


@pytest.mark.parametrize("session_id", [None, "clinic"])
def test_flush_finds_an_erasure_made_on_another_machine(open_rig, session_id):
    filled(open_rig()).close()
    open_rig(index="elsewhere").erase("annabel", session_id)
    rig = open_rig()
    rig.recall.flush()
    assert not rig.files_hold_vector(SECRET)


def test_flush_empties_the_index_of_an_emptied_store(open_rig):
    filled(open_rig()).close()
    elsewhere = open_rig(index="elsewhere")
    for user_id in elsewhere.repository.owners():
        elsewhere.erase(user_id)
    rig = open_rig(model=no_model)
    rig.recall.flush()
    assert not rig.files_hold_vector(SECRET)


def test_expired_text_is_not_recalled(start):
    rig = filled(start())
    rig.repository.ttl = 1e-6
    assert rig.ask("annabel", SECRET).text == ""
    assert rig.find("annabel", SECRET) == []


def count_points(client, settings):
    names = [it.name for it in client.get_collections().collections]
    return sorted(client.count(it).count for it in names if it.startswith(settings["collection"]))


def test_a_server_drops_the_points_of_every_model_even_if_it_was_down(open_rig, qdrant):
    client, settings = qdrant
    rig = filled(open_rig(**settings))
    open_rig(model=lambda: Words(seed=1), **settings).recall.flush()
    other = {**settings, "collection": settings["collection"] + "-other"}
    open_rig(**other).recall.flush()
    assert count_points(client, settings) == [3, 3, 3]
    client.is_down = True
    rig.erase("annabel")
    with pytest.raises(RecallError, match="Qdrant server"):
        rig.recall.flush()
    rig.close()
    client.is_down = False
    later = open_rig(model=no_model, **settings)
    eventually(lambda: not later.recall.purge_pending)
    assert count_points(client, settings) == [1, 1, 3]
