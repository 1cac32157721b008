"""`engine.context` before a client's own model call, and `engine.add` after it."""

import asyncio

import openai
import pytest

from llamamem import ErasedError, InputError, create_engine
from llamamem.testing import KeywordEmbedding
from tests.helpers import assistant, calls, result, user

QUESTION = "What is my deductible?"


@pytest.fixture
def engine(memory_engine):
    memory_engine.add([user("My deductible is $750."), assistant("Noted.")], "dana", "march")
    memory_engine.add([user("The boiler deductible is $90.")], "house", "march")
    memory_engine.flush()
    return memory_engine


def test_the_messages_are_those_that_chat_sends(scripted_server, tmp_path):
    config = {"llm": {"base_url": scripted_server.url}, "store": {"path": tmp_path}}
    with create_engine(config, embed_model=KeywordEmbedding()) as engine:
        engine.add([user("My deductible is $750.")], "dana", "march")
        engine.add([user("Look it up"), calls("c1"), result("c1", "Done"), assistant("Ok")], "dana")
        engine.flush()
        context = engine.context(QUESTION, "dana")
        assert len(engine.session("dana").messages()) == 4
        engine.session("dana").chat(QUESTION)
    assert "$750" in context.text
    assert context.messages[-1]["content"] == f"{context.text}\n\n{QUESTION}"
    assert context.messages == scripted_server.prompts[-1]["messages"]


def test_a_turn_through_openais_own_client(engine, scripted_server):
    scripted_server.say("It is $750.")
    context = engine.context(QUESTION, "dana", "june")
    with openai.OpenAI(base_url=scripted_server.url, api_key="none") as client:
        reply = client.chat.completions.create(model="any", messages=context.messages)
    engine.add([user(QUESTION), reply], "dana", "june", fence=context.fence)
    assert [it.text for it in engine.session("dana", "june").messages()] == [
        QUESTION,
        "It is $750.",
    ]


def test_it_takes_shared_memories_a_zone_a_time_and_a_system_prompt(engine):
    options = {
        "timezone": "America/Denver",
        "now": "2027-03-02T03:00Z",
        "system_prompt": "Be brief",
    }
    context = asyncio.run(engine.acontext(QUESTION, "dana", shared=["house"], **options))
    assert {hit.owner for hit in context.hits} == {None, "house"}
    assert "Today is Monday 2027-03-01" in context.text
    assert context.messages[0] == {"role": "system", "content": "Be brief"}
    assert engine.context(QUESTION, "somebody else").text == ""


@pytest.mark.parametrize("erased", [("dana",), ("dana", "march"), ("dana", "june"), ("house",)])
def test_a_reply_is_refused_if_what_it_read_was_erased(engine, make_memory_engine, erased):
    context = engine.context(QUESTION, "dana", "june", shared=["house"])
    neighbour = make_memory_engine()
    neighbour.erase(*erased)
    neighbour.add([user("Hello again")], "dana", "july")
    with pytest.raises(ErasedError):
        engine.add([user(QUESTION), assistant("$750")], "dana", "june", fence=context.fence)
    assert engine.session("dana", "june").messages() == []


def test_other_removals_do_not_cross_the_fence(engine):
    engine.add([user("Good morning")], "dana", "unrelated")
    engine.erase("dana", "june")
    context = engine.context(QUESTION, "dana", "june")
    engine.erase("dana", "unrelated")
    engine.erase("house")
    engine.add([user(QUESTION)], "dana", "june", fence=context.fence)
    assert len(engine.session("dana", "june").messages()) == 1


def test_a_wrong_fence_is_refused(engine):
    for fence in ("nonsense", "W10=", "é", 7, engine.context("Hi", "house").fence):
        with pytest.raises(InputError, match="fence"):
            engine.add([user("Hi")], "dana", fence=fence)
