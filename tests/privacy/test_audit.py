"""The audit log."""

import asyncio
from datetime import UTC, datetime

import pytest

from llamamem import InputError, tool
from llamamem.testing import call
from tests.helpers import assistant, user
from tests.privacy.kit import raw


def test_each_action_is_recorded_and_outlives_the_user(open_on_store):
    engine, start = open_on_store(), datetime.now(UTC)
    engine.add([user("I own a zeppelin"), assistant("Nice"), user("Bye")], "alexandria")
    fact = engine.add_fact("alexandria", "The user likes quinces", actor="ann")
    data = engine.export("alexandria", actor="bob")
    engine.remove_fact("alexandria", fact.id, actor="cy")
    engine.forget("alexandria", "zeppelin", dry_run=True, actor="nobody")
    engine.forget("alexandria", "zeppelin", actor="alexandria")
    engine.erase("alexandria", actor="dee")
    engine.restore(data, "other", actor="eve")
    engine.erase("other")

    entries = open_on_store().audit("alexandria")
    assert [(it.action, it.actor) for it in entries] == [
        ("add_fact", "ann"),
        ("export", "bob"),
        ("remove_fact", "cy"),
        ("forget", "alexandria"),
        ("erase", "dee"),
    ]
    assert [it.counts.get("messages") for it in entries] == [None, 3, None, 2, 1]
    assert all(start <= it.timestamp <= datetime.now(UTC) for it in entries)
    everything = asyncio.run(engine.aaudit())
    assert [it.action for it in everything[5:]] == ["restore", "erase"]
    assert len({it.pseudonym for it in everything}) == 2
    assert engine.users() == [] and engine.audit("stranger") == []
    assert not any(word in raw(engine.store) for word in (b"alexandria", b"zeppelin", b"quince"))


def test_decisions_are_recorded_with_who_made_them(make_memory_engine, scripted_llm):
    @tool(approval=True)
    def pay(claim: str) -> str:
        return "paid"

    engine = make_memory_engine(tools=[pay])
    session = engine.session("dana")
    for decide in (lambda it: it.approve(actor="ann"), lambda it: it.refuse("no", actor="bob")):
        scripted_llm.say(call("pay", claim="CLM-1"))
        decisions = list(map(decide, session.chat("Pay it").pending))
        for _ in range(2):
            session.chat(decisions, turn_id=decisions[0].actor)
    assert [(it.action, it.actor, it.counts) for it in engine.audit("dana")] == [
        ("approve", "ann", {"calls": 1}),
        ("refuse", "bob", {"calls": 1}),
    ]


def test_a_tenant_sees_only_its_own_entries(memory_engine):
    first, second = memory_engine.tenant("first"), memory_engine.tenant("second")
    first.add([user("Hello")], "dana")
    first.erase_all(actor="ann")
    assert [it.action for it in first.audit()] == ["erase", "erase_all"]
    assert [it.counts["messages"] for it in first.audit("dana")] == [1]
    assert second.audit() == second.audit("dana") == memory_engine.audit() == []


@pytest.mark.parametrize("actor", ["", 7, "a\nb", "x" * 300])
def test_a_bad_actor_changes_nothing(memory_engine, actor):
    memory_engine.add([user("Hello")], "dana")
    with pytest.raises(InputError, match="actor"):
        memory_engine.erase("dana", actor=actor)
    assert memory_engine.users() == ["dana"]
