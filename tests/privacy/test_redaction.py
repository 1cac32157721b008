"""`privacy.redact`: the turn has the real value, and the store never does."""

import asyncio
import json
from base64 import b64decode

import pytest
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import ChatMessage, DocumentBlock, TextBlock
from llama_index.core.chat_engine import SimpleChatEngine
from msgspec.structs import replace

from llamamem import ConfigError, InputError, ModelError, Session, replay, tool
from llamamem.stores.simple import SimpleStore
from llamamem.testing import call
from tests.helpers import WAYS, WINDOW_ONLY, assistant, user
from tests.privacy.kit import raw, said

CARD, HIDDEN = "4111 1111 1111 1111", "**** **** **** ****"
REDACT = {"privacy": {"redact": ["card", "ssn", "email", "secret"]}}


@pytest.fixture
def engine(make_memory_engine):
    engine = make_memory_engine(REDACT)
    yield engine
    assert CARD.encode() not in raw(engine.store)


@pytest.fixture
def charged():
    return []


@pytest.fixture
def charge(charged):
    def charge(card: str, session: Session) -> str:
        charged.append(card)
        session.state["card"] = card
        return f"Charged {card}"

    return charge


@pytest.mark.parametrize("way", WAYS)
def test_the_turn_has_the_real_value_and_the_next_does_not(
    engine, scripted_llm, charge, charged, way
):
    session = engine.session("dana")
    scripted_llm.say(call("charge", card=CARD), f"I charged {CARD}")
    assert WAYS[way](session, f"Pay with {CARD}", tools=[charge]) == f"I charged {CARD}"
    assert charged == [CARD] and session.state["card"] == HIDDEN
    last = scripted_llm.prompts[-1].text
    assert f"Pay with {CARD}" in last and f"Charged {CARD}" in last
    session.chat("Thanks")
    assert CARD not in scripted_llm.prompts[-1].text and HIDDEN in scripted_llm.prompts[-1].text
    messages = session.messages()
    assert [it.offset for it in messages[1:]] == [it.end_offset for it in messages[:-1]]


def test_another_writer_does_not_cost_the_turn_its_values(engine, scripted_llm):
    def look_up() -> str:
        engine.add([user("Meanwhile"), assistant("Yes")], "dana")
        return "found"

    scripted_llm.say(call("look_up"), "Done")
    engine.session("dana").chat(f"Check {CARD}", tools=[look_up])
    assert f"Check {CARD}" in scripted_llm.prompts[-1].text


def test_stock_runners_get_the_real_value(engine, scripted_llm, charge, charged):
    session = engine.session("dana")
    SimpleChatEngine.from_defaults(llm=scripted_llm, memory=session.memory).chat(f"Note {CARD}")
    assert CARD in scripted_llm.prompts[-1].text

    async def run():
        agent = FunctionAgent(llm=scripted_llm, tools=session.bind([charge]))
        await agent.run(f"Pay with {CARD}", memory=session.memory)

    scripted_llm.say(call("charge", card=CARD), "Done")
    asyncio.run(run())
    last = scripted_llm.prompts[-1].text
    assert charged == [CARD] and f"Pay with {CARD}" in last and f"Note {HIDDEN}" in last
    assert len(session.messages()) == 6


def test_a_turn_id_can_be_repeated(engine, scripted_llm, charge, charged):
    session = engine.session("dana")
    scripted_llm.say(call("charge", card=CARD), RuntimeError(), "Done")
    with pytest.raises(ModelError):
        session.chat(f"Pay with {CARD}", turn_id="t", tools=[charge])
    for _ in range(2):
        assert session.chat(f"Pay with {CARD}", turn_id="t", tools=[charge]).response == "Done"
    assert charged == [CARD] and f"Pay with {CARD}" in scripted_llm.prompts[-1].text
    with pytest.raises(InputError, match="another message"):
        session.chat(f"Refund {CARD}", turn_id="t")


def test_a_history_that_is_handed_back_is_not_doubled(engine):
    session = engine.session("dana")
    reply = session.chat(f"Use {CARD}").response
    history = [ChatMessage(content=f"Use {CARD}"), ChatMessage(role="assistant", content=reply)]
    ids = [it.id for it in session.messages()]
    session.memory.set(history)
    session.chat("Next", chat_history=history)
    assert [it.id for it in session.messages()][:-2] == ids
    session.memory.set([ChatMessage(content=f"Unrelated {CARD}")])
    assert said(engine, "dana") == [f"Unrelated {HIDDEN}"]


def test_a_file_or_an_export_loads_once(engine, make_memory_engine, tmp_path):
    messages = [user(f"Use {CARD}"), assistant("Done")]
    (path := tmp_path / "chat.json").write_text(json.dumps({"messages": messages}))
    assert [replay(engine, path, user_id="dana").added for _ in range(2)] == [2, 0]

    source = make_memory_engine(store=SimpleStore())
    source.add(messages, "erin")
    source.add_fact("erin", f"The user's card is {CARD}")
    source.session("erin").state["card"] = CARD
    assert [engine.restore(source.export("erin")) for _ in range(2)] == [2, 0]
    assert [it.text for it in engine.facts("erin")] == [f"The user's card is {HIDDEN}"]


def test_a_masked_call_runs_only_on_its_real_arguments(engine, scripted_llm, charge, charged):
    session, tools = engine.session("dana"), [tool(charge, approval=True)]
    scripted_llm.say(call("charge", card=CARD))
    (own,) = session.chat(f"Pay with {CARD}", tools=tools).pending
    (stored,) = session.pending()
    assert (own.arguments, own.is_masked) == ({"card": CARD}, False)
    assert (stored.arguments, stored.is_masked) == ({"card": HIDDEN}, True)
    with pytest.raises(InputError, match="masked arguments"):
        session.chat([stored.approve()], tools=tools)
    with pytest.raises(InputError, match="other arguments"):
        session.chat([stored.approve(arguments={"card": "mine"})], tools=tools)
    assert charged == []
    session.chat([stored.approve(arguments=own.arguments)], tools=tools)
    assert charged == [CARD]


def test_a_repeatable_call_is_not_repeated_on_its_mask(engine, charge, charged):
    function = {"name": "charge", "arguments": json.dumps({"card": CARD})}
    step = {"role": "assistant", "tool_calls": [{"id": "c1", "function": function}]}
    engine.add([user("Pay"), step], "dana")
    log = engine.logs.log("dana", "default")
    question, step = (old := log.read()).messages
    log.rewrite(old, [replace(question, turn_id="t"), step])
    reply = engine.session("dana").chat("Pay", turn_id="t", tools=[tool(charge, repeatable=True)])
    assert charged == [] and "unknown" in reply.sources[0].content


def test_every_place_is_masked(engine):
    note = DocumentBlock(data=f"Card {CARD}".encode(), document_mimetype="text/plain")
    engine.add([ChatMessage(blocks=[TextBlock(text="See"), note])], "dana")
    engine.add([user("Hi", metadata={"from": "dana@example.com"})], "dana")
    session = engine.session("dana")
    session.describe(f"About {CARD}", {"ssn": "536221847"})
    session.state.update({"pan": 4111111111111111, "password": "tr0ub4dor", "n": 536221847})
    session.state["by"] = {"ann@example.com": 1, "bob@example.com": 2}
    engine.add_fact("dana", f"The user's card is {CARD}")
    engine.store.add_message(engine.store.key("dana"), ChatMessage(content=CARD))

    assert b64decode(session.messages()[0].blocks[1]["data"]) == f"Card {HIDDEN}".encode()
    assert session.state["n"] == 536221847 and list(session.state["by"].values()) == [1, 2]
    stored = raw(engine.store)
    assert not [
        it for it in (b"example.com", b'"536221847"', b"41111111", b"tr0ub") if it in stored
    ]


def test_own_patterns_and_a_function(make_memory_engine):
    config = {**WINDOW_ONLY, "privacy": {"patterns": [r"EMP-\d+", r"PIN (?P<secret>\w+)"]}}
    engine = make_memory_engine(config, redact=lambda text: text.replace("Dana", "<PERSON>"))
    engine.session("u").chat("Dana is EMP-77, PIN abc")
    assert said(engine, "u")[0] == "<PERSON> is ***-**, PIN ***"
    with pytest.raises(ConfigError, match="must return a string"):
        make_memory_engine(config, redact=lambda text: None).add([user("Dana")], "v")
    assert engine.users() == ["u"]
    with pytest.raises(ConfigError, match="regular expression"):
        make_memory_engine({"privacy": {"patterns": ["("]}})
