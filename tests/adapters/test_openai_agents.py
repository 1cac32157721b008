"""`AgentsSession` under the Agents SDK's own runner."""

import asyncio
import json

import pytest
from agents import Agent, RunConfig, Runner, RunState, SessionSettings, function_tool
from agents.memory import Session
from agents.testing import ScriptedModel, assistant_message, function_call
from hypothesis import given, settings
from hypothesis import strategies as st

from llamamem import ErasedError, create_engine
from llamamem.adapters.openai_agents import AgentsSession
from tests.helpers import (
    WINDOW_ONLY,
    assert_valid_for_openai,
    assistant,
    calls,
    result,
    turns,
    user,
)

run = asyncio.run
QUESTION = "What is my deductible?"
ITEMS = [
    {"role": "user", "content": "Look up both"},
    {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "gAAAA"},
    {
        "type": "function_call",
        "id": "fc_1",
        "call_id": "c1",
        "name": "look",
        "arguments": '{"a":1}',
    },
    {"type": "function_call", "id": "fc_2", "call_id": "c2", "name": "look", "arguments": ""},
    {"type": "function_call_output", "call_id": "c1", "output": "first result"},
    {"type": "function_call_output", "call_id": "c2", "output": ""},
    {"type": "web_search_call", "id": "ws_1", "status": "completed"},
    {"type": "message", "role": "assistant", "id": "m1", "status": "completed"}
    | {"content": [{"type": "output_text", "text": "Both found", "annotations": []}]},
    {"role": "developer", "content": "Be brief"},
    {
        "role": "user",
        "content": [
            {"type": "input_text", "text": "Two files"},
            {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "low"},
            {"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,aGk="},
        ],
    },
    {"type": "mcp_approval_request", "id": "ap_1", "name": "pay", "arguments": "{}"},
]


@pytest.fixture
def engine(memory_engine):
    memory_engine.add([user("My deductible is $750.")], "dana", "march")
    return memory_engine


@pytest.fixture
def memory(engine):
    return AgentsSession(engine.session("dana", "june"))


def config(memory):
    return RunConfig(call_model_input_filter=memory.recall, tracing_disabled=True)


def ask(memory, agent, question=QUESTION):
    return run(Runner.run(agent, question, session=memory, run_config=config(memory)))


@function_tool
def look_up() -> str:
    return "Policy P-1"


def call_to(name):
    return [function_call(name, {}, call_id="c1")]


def test_items_come_back_as_they_were_added_after_a_restart(memory, make_memory_engine):
    assert isinstance(memory, Session)
    run(memory.add_items(ITEMS))
    restarted = make_memory_engine().session("dana", "june")
    assert run(AgentsSession(restarted).get_items()) == ITEMS
    assert run(AgentsSession(restarted, SessionSettings(limit=2)).get_items()) == ITEMS[-2:]
    kept = json.dumps([it.metadata for it in restarted.messages()])
    assert not any(text in kept for text in ("Both found", "first result", "Two files", "aGk="))
    assert_valid_for_openai(restarted.preview("And now?").messages)
    run(memory.clear_session())
    assert run(memory.get_items()) == [] and run(memory.pop_item()) is None


@settings(max_examples=30)
@given(st.lists(st.lists(st.sampled_from(ITEMS), max_size=4) | st.none(), max_size=8))
def test_it_behaves_as_a_list(steps):
    async def compare(memory, expected):
        for step in steps:
            if step is None:
                assert await memory.pop_item() == (expected.pop() if expected else None)
            else:
                await memory.add_items(step)
                expected += step
            assert await memory.get_items() == expected
            assert await memory.get_items(3) == expected[-3:]
        assert await memory.get_items(0) == []

    with create_engine({"llm": None, "store": {"type": "simple"}, **WINDOW_ONLY}) as engine:
        run(compare(AgentsSession(engine.session("dana")), []))


def test_it_reads_what_other_doors_stored(engine, memory):
    engine.add(
        [user("Hi"), calls("c1", "c2"), result("c1", "One"), assistant("Ok")], "dana", "june"
    )
    call = {"type": "function_call", "name": "look_up", "arguments": "{}"}
    assert run(memory.get_items()) == [
        user("Hi"),
        call | {"call_id": "c1"},
        call | {"call_id": "c2"},
        {"type": "function_call_output", "call_id": "c1", "output": "One"},
        assistant("Ok"),
    ]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_each_model_call_gets_recall_and_a_bounded_window(engine, memory, is_streamed):
    engine.add(turns(300, words=30), "dana", "june")
    model = ScriptedModel([call_to("look_up"), [assistant_message("It is $750.")]])
    agent = Agent(name="Claims", model=model, tools=[look_up])

    async def stream():
        streamed = Runner.run_streamed(agent, QUESTION, session=memory, run_config=config(memory))
        return [event async for event in streamed.stream_events()]

    run(stream()) if is_streamed else ask(memory, agent)
    for call in model.calls:
        sent = json.dumps(call.input)
        assert "deductible is $750" in sent and "answer 299" in sent
        assert sent.count(QUESTION) == 1 and len(call.input) < 100
    assert [it.get("type") for it in model.calls[1].input[-2:]] == [
        "function_call",
        "function_call_output",
    ]
    stored = memory.session.messages()[600:]
    assert [it.text for it in stored] == [QUESTION, "", "Policy P-1", "It is $750."]


@pytest.mark.parametrize("erased", [("dana",), ("dana", "march")])
def test_a_run_stores_nothing_after_an_erasure(engine, memory, erased):
    @function_tool
    def slow() -> str:
        engine.erase(*erased)
        return "Done"

    model = ScriptedModel([call_to("slow"), [assistant_message("It is $750.")]])
    with pytest.raises(ErasedError):
        ask(memory, Agent(name="Claims", model=model, tools=[slow]))
    assert "$750" not in json.dumps(engine.export("dana"))
    ask(memory, Agent(name="Claims", model=ScriptedModel([[assistant_message("Hello")]])), "Hi")
    assert memory.session.messages()[-1].text == "Hello"


@pytest.mark.parametrize("is_erased", [False, True])
def test_a_run_that_paused_for_approval_resumes_unless_it_was_erased(engine, memory, is_erased):
    @function_tool(needs_approval=True)
    def pay() -> str:
        return "Paid"

    model = ScriptedModel([call_to("pay"), [assistant_message("I paid.")]])
    agent = Agent(name="Claims", model=model, tools=[pay])
    dumped = ask(memory, agent, "Pay it").to_state().to_json()
    state = run(RunState.from_json(agent, dumped))
    state.approve(state.get_interruptions()[0])
    later = AgentsSession(engine.session("dana", "june"))
    if is_erased:
        engine.erase("dana")
        with pytest.raises(ErasedError):
            ask(later, agent, state)
        assert engine.users() == []
    else:
        ask(later, agent, state)
        assert [it.text for it in later.session.messages()] == ["Pay it", "", "Paid", "I paid."]


def test_forget_and_redaction_see_the_words_of_items_and_not_their_labels(make_memory_engine):
    engine = make_memory_engine({"privacy": {"redact": ["card", "secret"]}})
    memory = AgentsSession(engine.session("dana"))

    def reply(text):
        return assistant_message(text, item_id="msg_4111111111111111").model_dump(exclude_none=True)

    def thought(text):
        return {
            "type": "reasoning",
            "id": "rs_1",
            "summary": [{"type": "summary_text", "text": text}],
        }

    kept = [user("Good morning"), reply("Hello there")]
    run(memory.add_items([user("I am getting a divorce."), reply("A divorce is hard."), *kept]))
    run(memory.add_items([user("Any tips?"), thought("Mind the divorce."), reply("Rest.")]))
    engine.forget("dana", about="divorce")
    assert run(memory.get_items())[:2] == kept and "divorce" not in json.dumps(
        engine.export("dana")
    )
    assert engine.forget("dana", about="completed", dry_run=True).matches == ()
    run(memory.add_items([thought("Card 4242 4242 4242 4242"), reply("It is 4242 4242 4242 4242")]))
    assert "4242 4242" not in json.dumps([run(memory.get_items()), engine.export("dana")])
