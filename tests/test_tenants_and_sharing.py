"""Tenants keep users apart, and shared memory lets chosen ones read each other's."""

import json
import pickle

import pytest

from llamamem import ErasedError, InputError
from tests.helpers import WINDOW_ONLY, texts, user

QUESTION = "What is the boat called?"


def test_no_ids_reach_into_another_tenant(open_on_store):
    root = open_on_store(WINDOW_ONLY)
    names = ["", "a", "a/b", "a%2Fb", "b", "/", "!erasures-0", "a:b"]
    engines = {None: root, ("a", "b"): root.tenant("a").tenant("b")}
    engines |= {name: root.tenant(name) for name in names}
    for tenant, engine in engines.items():
        for user_id in names:
            engine.add([user(repr((tenant, user_id)))], user_id)
    assert root.tenant("b").erase_all().messages == len(names)
    for tenant, engine in engines.items():
        assert engine.users() == ([] if tenant == "b" else sorted(names))
        for user_id in engine.users():
            assert texts(engine.session(user_id).chat_history) == [repr((tenant, user_id))]
    with pytest.raises(InputError, match="one tenant"):
        root.erase_all()


def test_every_layer_keeps_to_the_tenant(memory_engine):
    acme, other = memory_engine.tenant("acme"), memory_engine.tenant("other")
    acme.session("dana", "old").chat("My boat is called Ada")
    acme.add_fact("dana", "The user's boat is Ada")
    memory = acme.session("dana").memory
    assert "Ada" in pickle.loads(pickle.dumps(memory)).get(QUESTION)[0].content
    for stranger in (other, memory_engine):
        session = stranger.session("dana", shared=["acme/dana", "../acme/dana"])
        assert not session.preview(QUESTION).recalled.hits
        assert stranger.search("boat", "dana") == stranger.facts("dana") == []
        assert session.memory.chat_store.get_messages(acme.store.key("dana", "old")) == []
        assert session.memory.chat_store.get_keys() == []
        assert stranger.erase("dana").messages == 0
    assert other.restore(acme.export("dana")) == 2 and other.users() == ["dana"]
    acme.close()
    assert acme.session("dana").chat("Hi").response == "OK."


@pytest.fixture
def household(open_on_store):
    engine = open_on_store({"recall": {"token_limit": 200}})
    engine.add([user(f"The boat is called Ada, I say {n} times") for n in range(30)], "home:okafor")
    engine.add([user("The boat is called Bea")], "home:other")
    engine.add([user("The boat that I called about is blue")], "dana", "old")
    return engine


def test_shared_lines_are_labelled_and_within_the_one_budget(household, scripted_llm):
    before = household.export("home:okafor")["sessions"][0]["messages"]
    recalled = household.session("dana", shared=["home:okafor"]).chat(QUESTION).explanation.recalled
    assert {hit.owner for hit in recalled.hits} == {None, "home:okafor"}
    assert "home:okafor" in recalled.text and "Bea" not in recalled.text and recalled.tokens <= 200
    assert household.export("home:okafor")["sessions"][0]["messages"] == before
    assert "Ada" not in household.session("dana", "alone").preview(QUESTION).recalled.text


def test_an_erased_owner_is_gone_from_recall_and_explain(household, open_on_store):
    session = household.session("dana", shared=["home:okafor"])
    session.chat(QUESTION)
    assert "Ada" in repr(session.explain())
    open_on_store().erase("home:okafor")
    assert "Ada" not in repr([session.explain(), session.preview(QUESTION).messages])
    assert "Ada" not in json.dumps(household.export("dana"))


def test_a_reply_that_quotes_an_owner_erased_meanwhile_is_not_stored(household, scripted_llm):
    scripted_llm.say(lambda _: household.erase("home:okafor") and "It is Ada")
    with pytest.raises(ErasedError):
        household.session("dana", shared=["home:okafor"]).chat(QUESTION)
    assert "Ada" not in json.dumps(household.export("dana"))
