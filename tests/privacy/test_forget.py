"""Forgetting one thing, and nothing else."""

import json
import random
from contextlib import closing

import pytest
import redis
from llama_index.core.embeddings import MockEmbedding

from llamamem import ErasedError, InputError, ModelError, create_engine
from llamamem.records.vectors import text_key, unpack
from llamamem.repository.lists import VECTOR_KINDS
from llamamem.stores.redis import RedisStore
from llamamem.testing import ScriptedLLM, call
from tests.helpers import (
    WINDOW_ONLY,
    assert_valid_for_openai,
    assistant,
    calls,
    result,
    turns,
    user,
)
from tests.privacy.kit import dump, folder_bytes, raw, said
from tests.servers import RedisServer

SECRET = "I was diagnosed with sarcoidosis in March"


def ids_of(engine, user_id, word, session_id="default"):
    return [it.id for it in engine.session(user_id, session_id).messages() if word in it.text]


def test_a_message_goes_with_its_turn_its_echoes_and_its_copies(open_on_store):
    engine = open_on_store()
    engine.add(
        [
            *(user("My car is a Volvo"), assistant("A safe car")),
            *(user(SECRET), calls("c1"), result("c1", "noted"), assistant("I am sorry to hear it")),
            *(user("Book me a visit"), calls("c2", arguments='{"why": "sarcoidosis"}')),
            *(result("c2", "booked"), assistant("Booked for March")),
        ],
        "dana",
    )
    engine.session("dana").fork("copy")
    engine.add([user("What ails me?"), assistant("You have sarcoidosis.")], "dana", "later")
    engine.add([user(SECRET)], "erin")
    engine.flush()
    chosen, before = ids_of(engine, "dana", "diagnosed"), dump(engine.store)

    dry = engine.forget("dana", message_ids=chosen, dry_run=True)
    assert dump(engine.store) == before
    receipt = engine.forget("dana", message_ids=chosen)
    assert receipt.matches == dry.matches and receipt.matches[0].text == SECRET
    assert (len(receipt.matches), receipt.messages, receipt.sessions) == (7, 13, 3)

    other = open_on_store()
    for name in ("default", "copy"):
        kept = ["My car is a Volvo", "A safe car", "Book me a visit", "Booked for March"]
        assert said(other, "dana", name) == kept
    assert said(other, "dana", "later") == ["What ails me?"]
    assert "sarcoidosis" not in json.dumps(other.export("dana"))
    assert not [hit for hit in engine.search("sarcoidosis", "dana") if "sarc" in hit.text]
    assert said(other, "erin") == [SECRET]
    assert engine.forget("dana", message_ids=chosen).unknown_ids == tuple(chosen)


def test_summaries_are_made_again_and_other_facts_stay(make_memory_engine, scripted_llm):
    engine = make_memory_engine({"window": {"token_limit": 200}})
    session = engine.session("dana")
    session.chat("My deductible is $500 on the zeppelin")
    engine.add([*turns(20), user("Now my deductible is $750"), assistant("Noted")], "dana")
    engine.add_fact("dana", "The user parks a zeppelin in Oslo")
    engine.add_fact("dana", "The user likes quinces")
    engine.flush()
    old_summaries, facts = session.summaries(), engine.facts("dana")

    receipt = engine.forget("dana", "the zeppelin")
    assert (receipt.messages, receipt.facts, receipt.prompts) == (2, 2, 1)
    assert receipt.summaries >= len(old_summaries) > 0
    stays = engine.facts("dana", history=True)
    assert [it.id for it in stays] == [it.id for it in facts if "zeppelin" not in it.text]
    assert session.messages()[stays[0].position].id == stays[0].message_id
    stored = folder_bytes(engine.store.path)
    assert b"zeppelin" not in stored and b"$500" not in stored and b"quinces" in stored

    engine.flush()
    assert session.summaries() and not set(session.summaries()) & set(old_summaries)
    assert [it.id for it in engine.facts("dana")] == [it.id for it in stays]


@pytest.mark.parametrize("config", [{}, WINDOW_ONLY])
def test_a_subject_is_found_however_often_it_was_said(make_memory_engine, config):
    engine = make_memory_engine(config)
    engine.add([user(f"Note {n} on my divorce") for n in range(400)] + [user("Hello")], "dana")
    assert engine.forget("dana", "everything I said about my divorce").messages == 400
    assert said(engine, "dana") == ["Hello"]


@pytest.mark.parametrize(
    ("about", "goes"),
    [
        ("claim CLM-48213", ["Claim CLM-48213 is open"]),
        ("my sister Ann", ["My sister Ann is ill"]),
        ("4111111111111111", ["Use 4111 1111 1111 1111"]),
        ("my pet iguana", []),
        ("it", []),
    ],
)
def test_only_what_fits_the_subject_goes(memory_engine, about, goes):
    lines = ["Claim CLM-48213 is open", "Claim CLM-48231 is open", "My sister Ann is ill"]
    lines += ["My sister Beth is ill", "Use 4111 1111 1111 1111", "It is late"]
    memory_engine.add(map(user, lines), "dana")
    assert [hit.text for hit in memory_engine.forget("dana", about).matches] == goes
    assert said(memory_engine, "dana") == [line for line in lines if line not in goes]


def test_a_turn_that_had_read_it_is_not_stored(open_on_store, scripted_llm):
    engine, other = open_on_store(), open_on_store()
    engine.add([user(SECRET), user("Hello")], "dana", "old")

    def reply(prompt):
        other.forget("dana", "sarcoidosis")
        return "You have sarcoidosis"

    scripted_llm.say(reply)
    with pytest.raises(ErasedError):
        engine.session("dana").chat("What was I diagnosed with?")
    assert b"sarcoidosis" not in raw(engine.store)
    assert engine.session("dana").chat("Hello again").response


def test_forgetting_is_no_activity_and_can_leave_nothing(open_on_store):
    engine = open_on_store(WINDOW_ONLY)
    engine.add([user("Hello"), user(SECRET)], "dana", "old")
    engine.add([user("Hello")], "dana", "new")
    engine.session("dana", "new").state["illness"] = "sarcoidosis"
    active = [(it.session_id, it.last_active) for it in engine.sessions("dana")]
    assert engine.forget("dana", "sarcoidosis").still_held_in == ("new",)
    assert [(it.session_id, it.last_active) for it in open_on_store().sessions("dana")] == active
    engine.session("dana", "new").state.clear()
    engine.forget("dana", "hello")
    assert engine.users() == []


@pytest.mark.parametrize("seed", range(8))
def test_what_stays_keeps_its_turn_and_is_valid(make_memory_engine, scripted_llm, seed):
    """Some turns fail after a tool step and are taken up again, so turns are stored in pieces."""
    chance = random.Random(seed)
    engine = make_memory_engine(WINDOW_ONLY, tools=[_look_up])
    session, failed = engine.session("dana"), []
    for n in range(8):
        fails = chance.random() < 0.5
        scripted_llm.say(call("_look_up"), RuntimeError() if fails else "ok")
        try:
            session.chat(f"q{n}", turn_id=f"t{n}")
        except ModelError:
            failed.append(n)
    for n in failed:
        scripted_llm.say(call("_look_up"), "ok")
        session.chat(f"q{n}", turn_id=f"t{n}")
    question = dict(_walk(session.messages()))
    before = list(question)

    gone = {it.source_id for it in engine.forget("dana", None, chance.sample(before, 4)).matches}
    after = [it.id for it in session.messages()]
    assert sorted(after) == sorted(set(before) - gone)
    assert all(question[it] == asked for it, asked in _walk(session.messages()))
    assert_valid_for_openai(session.chat_history)


def _look_up() -> str:
    return "found"


def _walk(messages):
    asked = None
    for message in messages:
        asked = message.id if message.role == "user" else asked
        yield message.id, asked


@pytest.mark.parametrize(
    "arguments", [{}, {"about": " "}, {"about": 7}, {"message_ids": "abc"}, {"message_ids": [1]}]
)
def test_a_bad_request_is_refused(memory_engine, arguments):
    with pytest.raises(InputError):
        memory_engine.forget("dana", **arguments)


def test_the_agents_tool_waits_and_leaves_no_trace_of_the_request(open_on_store, scripted_llm):
    engine = open_on_store({"privacy": {"forget_tool": True}})
    engine.add([user(SECRET)], "erin")
    session = engine.session("dana")
    session.chat("My car is a Volvo")
    session.chat(SECRET)
    scripted_llm.say(call("forget_memory", about="sarcoidosis"), "It is forgotten")
    (waiting,) = session.chat("Please forget my sarcoidosis").pending
    assert SECRET in said(engine, "dana")

    assert session.chat([waiting.approve(actor="ann")]).response == "It is forgotten"
    assert "sarcoidosis" not in scripted_llm.prompts[-1].text + json.dumps(engine.export("dana"))
    assert "Volvo" in scripted_llm.prompts[-1].text and said(engine, "erin") == [SECRET]
    assert [it.action for it in engine.audit("dana")] == ["approve", "forget", "export"]
    assert_valid_for_openai(session.chat_history)
    assert session.chat("Thanks").response


def test_the_real_model_finds_other_words_for_a_subject():
    lines = [
        "I think I have a gambling problem.",
        "I lost a lot of money at the casino last month.",
    ]
    others = ["I have a problem with the app.", "My car insurance renews in March."]
    others += ["My sister's wedding is in June.", "What is my deductible?"]
    with create_engine({"llm": None, "store": {"type": "simple"}}) as engine:
        engine.add(map(user, lines + others), "dana")
        for absent in ("my motorcycle insurance", "my brother's wedding", "my criminal record"):
            assert engine.forget("dana", absent).matches == ()
        engine.forget("dana", "my gambling problem")
        assert said(engine, "dana") == others


def test_a_model_that_rates_everything_alike_removes_nothing(make_memory_engine):
    engine = make_memory_engine(embed_model=MockEmbedding(8))
    engine.add([user("My car insurance renews in March"), user("Hello")], "dana")
    assert engine.forget("dana", "my motorcycle insurance").matches == ()


def test_one_odd_word_of_a_long_message_is_a_repeat(memory_engine):
    long = "Dr Okonkwo at Addenbrooke diagnosed sarcoidosis, and prescribed prednisolone last year"
    later = [user("Hi"), assistant("How is the sarcoidosis?"), assistant("It renews next year")]
    memory_engine.add([user(long), *later], "dana")
    memory_engine.forget("dana", message_ids=ids_of(memory_engine, "dana", "Okonkwo"))
    assert said(memory_engine, "dana") == ["Hi", "It renews next year"]


def test_no_vector_of_it_stays_and_the_others_do(memory_engine):
    def vectors():
        lists = [it for it in memory_engine.repository.lists("dana") if it.kind in VECTOR_KINDS]
        found = memory_engine.repository.read_many("dana", lists)
        return {
            vector.text for it in found for item in it.records for vector in unpack(item).vectors
        }

    memory_engine.add([user(SECRET), user("My car is a Volvo")], "dana")
    memory_engine.add_fact("dana", "The user has sarcoidosis")
    memory_engine.flush()
    assert {text_key(SECRET), text_key("The user has sarcoidosis")} < vectors()
    memory_engine.forget("dana", "sarcoidosis")
    assert vectors() == {text_key("My car is a Volvo")}


def test_a_full_redis_still_forgets_erases_and_records_it(make_memory_engine):
    with RedisServer() as server, closing(RedisStore(server.url)) as store:
        engine = make_memory_engine(WINDOW_ONLY, store=store)
        engine.add([user(SECRET), user("Hello")], "dana")
        with redis.Redis.from_url(server.url) as client:
            client.config_set("maxmemory", 1)
        assert engine.forget("dana", "sarcoidosis").messages == 1
        assert engine.export("dana") and engine.erase("dana").messages == 1
        assert [it.action for it in engine.audit("dana")] == ["forget", "export", "erase"]
        engine.close()


def test_a_title_that_a_model_wrote_is_written_again(make_memory_engine):
    def notes(prompt):
        subject = "Sarcoidosis" if "sarcoidosis" in prompt.text else "Volvo"
        return json.dumps({"facts": [], "summary": f"About {subject}.", "title": subject})

    engine = make_memory_engine(llm=ScriptedLLM(background=notes))
    engine.add([user(SECRET), assistant("Sorry"), user("I drive a Volvo"), assistant("Ok")], "dana")
    engine.flush()
    assert engine.sessions("dana")[0].title == "Sarcoidosis"
    engine.forget("dana", "sarcoidosis")
    assert b"arcoidosis" not in raw(engine.store)
    engine.flush()
    assert engine.sessions("dana")[0].title == "Volvo"
    assert [it.text for it in engine.session("dana").summaries()] == ["About Volvo."]


def test_a_turn_whose_payment_was_forgotten_does_not_pay_again(memory_engine, scripted_llm):
    def pay(claim: str) -> None:
        paid.append(claim)

    paid, session = [], memory_engine.session("a")
    scripted_llm.say(*[call("pay", claim="ZQ77"), "Paid ZQ77"] * 2)
    session.chat("Pay my claim", turn_id="r1", tools=[pay])
    memory_engine.forget("a", about="ZQ77")
    with pytest.raises(InputError, match="forgotten"):
        session.chat("Pay my claim", turn_id="r1", tools=[pay])
    assert paid == ["ZQ77"]
