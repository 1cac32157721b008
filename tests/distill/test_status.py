"""`engine.status()` as a health check, and on a tenant's engine."""

import pytest

from llamamem import RecallError, StoreError, create_engine
from llamamem.distill import status as task_status
from llamamem.stores.simple import SimpleStore
from llamamem.testing import KeywordEmbedding, ScriptedLLM
from tests.distill.kit import FACTS_ONLY, deductibles, turn, wait_for
from tests.servers import PASSWORD, RedisServer

SAID = turn("My deductible is $500")


@pytest.mark.parametrize("has_model", [True, False])
def test_a_store_that_is_down_or_full_shows_and_raises_nothing(has_model):
    with RedisServer(f"requirepass {PASSWORD}") as server:
        url = server.url.replace("//", f"//:{PASSWORD}@")
        config = {**FACTS_ONLY, "llm": None, "store": {"type": "redis", "url": url}}
        with create_engine(config, llm=ScriptedLLM() if has_model else None) as engine:
            assert engine.status().ok
            with server.stopped():
                for status in (engine.status(), engine.status("ann")):
                    assert not status.ok
                    assert str(server.port) in status.store.error
                    assert PASSWORD not in repr(status)
            assert engine.status().ok

            import redis

            with redis.Redis.from_url(url) as admin:
                admin.config_set("maxmemory", 1)
            assert not engine.status().ok


def test_a_failing_sweep_for_expired_sessions_shows(monkeypatch):
    def refuse(self):
        raise StoreError("no listing")

    config = {**FACTS_ONLY, "llm": None, "store": {"type": "simple", "ttl": 0.05}}
    with create_engine(config) as engine:
        engine.add(SAID, "ann")
        monkeypatch.setattr(SimpleStore, "users", refuse)
        wait_for(lambda: engine.status().store.expiry_error == "no listing")
        assert not engine.status().ok


def test_a_long_backlog_is_estimated_from_a_sample(engine_with, monkeypatch):
    monkeypatch.setattr(task_status, "SAMPLED_USERS", 5)
    monkeypatch.setattr(task_status, "SAMPLED_SESSIONS", 8)
    engine, reads = engine_with(deductibles), []
    for number in range(200):
        engine.add(SAID, f"user-{number // 2}", f"session-{number}")
    real = engine.repository.read_many
    monkeypatch.setattr(engine.repository, "read_many", lambda *it: reads.append(it) or real(*it))
    assert engine.status().facts.pending == 200
    assert len(reads) < 100


def test_a_tenant_sees_and_flushes_its_own_work_under_plain_ids(engine_with):
    engine = engine_with(lambda prompt: "no JSON" if "$500" in prompt else deductibles(prompt))
    acme, other = engine.tenant("acme inc"), engine.tenant("acme")
    acme.add(SAID, "ann/1", "s")
    for owner in (acme.tenant("branch"), other, engine):
        owner.add(turn("My deductible is $750"), "bob")
    assert [it.status().facts.pending for it in (acme, other, engine)] == [2, 1, 4]

    acme.flush()
    assert [it.status().facts.pending for it in (acme, other, engine)] == [0, 1, 2]
    assert [it.status().facts.calls for it in (acme, other, engine)] == [4, 0, 4]
    for status in (acme.status(), acme.status("ann/1")):
        assert [(it.tenant, it.user_id) for it in status.facts.failures] == [(None, "ann/1")]
    assert [it.tenant for it in engine.status().facts.failures] == ["acme inc"]
    assert other.status().facts.failures == []


def test_usage_adds_up_across_restarts(engine_with):
    for user in ("ann", "bob"):
        engine = engine_with(deductibles)
        engine.add(SAID, user)
        engine.flush()
        engine.close()
    engine = engine_with(deductibles)
    each = [engine.status(user).facts.prompt_tokens for user in ("ann", "bob")]
    assert engine.status().facts.prompt_tokens == sum(each) > 0


def test_indexing_that_keeps_failing_shows_its_cause_and_backlog(make_memory_engine):
    class Down(KeywordEmbedding):
        def get_text_embedding_batch(self, *arguments, **options):
            raise ConnectionError

    engine = make_memory_engine(embed_model=Down())
    engine.add(SAID, "ann")
    with pytest.raises(RecallError):
        engine.flush()
    status = engine.status()
    assert (status.ok, status.index.pending, status.store.error) == (False, 1, None)
    assert "ConnectionError" in status.index.error
