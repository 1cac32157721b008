"""What is particular to a Qdrant server: the requests that go over the wire, and its refusals."""

import json

import pytest
from qdrant_client import models

from llamamem.config.schema import RecallConfig
from llamamem.errors import RecallError
from llamamem.recall.index import qdrant_collections, qdrant_server
from llamamem.recall.index.disguise import Disguise
from tests.recall.rig import Words, eventually

TEXT = "the kettle is red"
NOTES = [f"note {n} about the kettle" for n in range(40)]


@pytest.fixture
def served(qdrant, open_rig):
    return lambda **options: open_rig(**qdrant.settings | options)


def filled(rig):
    rig.say("annabel", "clinic", "my diagnosis is zygomycosis")
    rig.say("annabel", "home", TEXT)
    rig.say("bob", "s", "the bicycle is green")
    rig.recall.flush()
    return rig


def bodies(qdrant, route):
    return [body for name, body in qdrant.requests if name == route]


def test_requests_carry_a_tenant_index_own_idf_shards_and_replicas_but_no_text(qdrant, served):
    rig = filled(served(shards=3, replicas=2))
    assert rig.find("annabel", "kettle", 1) == [TEXT]
    assert not any(word in json.dumps(qdrant.requests) for word in ("kettle", "annabel", "clinic"))
    created = bodies(qdrant, "PUT")
    assert [(it["shard_number"], it["replication_factor"]) for it in created] == [(3, 2)] * 2
    schemas = [body["field_schema"] for body in bodies(qdrant, "PUT index")]
    assert schemas == [{"type": "keyword", "is_tenant": True}] * 2
    own = {"must": [{"key": "tenant", "match": {"value": Disguise("annabel", None).tenant}}]}
    dense, keywords = bodies(qdrant, "POST points/query")
    assert dense["filter"] == keywords["filter"] == keywords["params"]["idf"]["corpus"] == own


def test_a_second_process_uploads_nothing_again(qdrant, served):
    filled(served())
    qdrant.requests.clear()
    assert served().find("annabel", "kettle", 1) == [TEXT]
    assert not [route for route, _ in qdrant.requests if route.startswith("PUT")]


@pytest.mark.parametrize("loss", ["points", "collections"])
def test_lost_points_are_refilled_from_the_store(qdrant, served, loss):
    rig = filled(served())
    for collection in qdrant.local.get_collections().collections:
        if loss == "points":
            qdrant.local.delete(collection.name, models.Filter())
        else:
            qdrant.local.delete_collection(collection.name)
    assert TEXT in rig.ask("annabel", "What colour is my kettle?").text
    assert len(rig.model.texts) == 3


def test_at_its_disk_quota_it_still_searches_and_erases(qdrant, served):
    filled(served()).close()
    qdrant.is_at_quota = True
    rig = served()
    rig.say("annabel", "home", "the toaster is new")
    recalled = rig.ask("annabel", "What colour is my kettle?")
    assert TEXT in recalled.text
    assert "507" in recalled.warnings[0]
    assert "over the quota" in rig.recall.status().error
    assert TEXT in rig.find("annabel", "kettle")
    rig.erase("annabel")
    rig.recall.flush()
    assert qdrant.counts() == [1, 1]


def test_it_keeps_within_the_limits_of_strict_mode(qdrant, served):
    qdrant.limits = {"max_query_limit": 10, "upsert_max_batchsize": 7, "condition_max_size": 5}
    rig = served()
    rig.say("ann", "s", *NOTES)
    rig.say("ann", "t", *[f"bicycle {n}" for n in range(8)])
    rig.recall.flush()
    assert qdrant.counts() == [48, 48]
    later = served()
    assert later.find("ann", "note 7", 1) == [NOTES[7]]
    assert later.find("ann", "bicycle 3", 1, session_id="t") == ["bicycle 3"]
    assert later.recall.status().error is None
    later.erase("ann", "s")
    later.recall.purge()
    assert qdrant.counts() == [8, 8]


def test_an_old_server_is_refused_until_it_is_upgraded(qdrant, served):
    qdrant.version = "1.18.2"
    rig = served()
    rig.say("ann", "s", TEXT)
    with pytest.raises(RecallError, match=r"version 1\.18\.2; upgrade it to 1\.19"):
        rig.find("ann", "kettle")
    assert qdrant.counts() == []
    qdrant.version = "1.20.0-dev"
    assert rig.find("ann", "kettle") == [TEXT]


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("https://qdrant.invalid", "https://qdrant.invalid:443"),
        ("https://qdrant.invalid:6333/db", "https://qdrant.invalid:6333/db"),
        ("http://qdrant.invalid", "http://qdrant.invalid:6333"),
    ],
)
def test_the_default_port_follows_the_scheme(url, address):
    client = qdrant_collections.connect(RecallConfig(url=url))  # It sends nothing.
    assert client.http.client.host == address


@pytest.mark.parametrize("fault", ["401 Unauthorized: not now", "ReadTimeout"])
def test_a_refusing_or_silent_server_is_reported_then_used_again(qdrant, served, fault):
    rig = served(timeout=1 if fault == "ReadTimeout" else 60)
    qdrant.is_silent, qdrant.status = fault == "ReadTimeout", 401
    rig.say("ann", "s", TEXT)
    with pytest.raises(RecallError, match=f"Qdrant server .* {fault}"):
        rig.find("ann", "kettle")
    assert fault in rig.ask("ann", "Where is my kettle?").warnings[0]
    assert "hunter2" not in rig.recall.status().error
    qdrant.is_silent, qdrant.status = False, 200
    eventually(lambda: TEXT in rig.ask("ann", "Where is my kettle?").text)


def test_a_rewind_deletes_only_its_own_points_unasked(qdrant, served):
    rig = filled(served())
    rig.rewind("annabel", "clinic", 1)
    eventually(lambda: not rig.recall.purge_pending)
    assert qdrant.counts() == [2, 2]


def test_another_process_finishes_an_erasure_that_the_server_missed(qdrant, served, monkeypatch):
    monkeypatch.setattr(qdrant_server, "SWEEP_SECONDS", 0.1)
    rig = filled(served())
    assert served(model=lambda: Words(seed=1)).find("annabel", "kettle")
    unrelated = served(collection="llamamem-other")
    assert unrelated.find("annabel", "kettle")
    unrelated.close()
    assert sum(qdrant.counts()) == 12
    qdrant.status = 503
    assert rig.erase("annabel").index_pending
    with pytest.raises(RecallError, match="Qdrant server"):
        rig.recall.flush()
    assert rig.recall.status().purge_pending
    rig.close()
    qdrant.status = 200
    eventually(lambda: sum(qdrant.counts()) == 6)


def test_text_that_is_erased_while_it_is_uploaded_does_not_stay(qdrant, served, monkeypatch):
    rig, other = filled(served()), served()
    add = qdrant_collections.TenantCollection.add_keywords

    def erase_first(*arguments):
        monkeypatch.undo()
        other.erase("annabel")
        other.recall.purge()
        add(*arguments)

    monkeypatch.setattr(qdrant_collections.TenantCollection, "add_keywords", erase_first)
    rig.say("annabel", "clinic", "a late confession")
    rig.recall.flush()
    eventually(lambda: not rig.recall.purge_pending and qdrant.counts() == [1, 1])
