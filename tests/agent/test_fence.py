"""Nothing that read a user's data before an erasure is stored after it."""

import asyncio
import json
import threading
import time
from contextlib import nullcontext

import pytest
from llama_index.core import VectorStoreIndex
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.chat_engine import ContextChatEngine, SimpleChatEngine
from llama_index.core.llms import ChatMessage
from llama_index.core.schema import TextNode
from llama_index.core.workflow import (
    Context,
    HumanResponseEvent,
    InputRequiredEvent,
    JsonSerializer,
)

from llamamem import ErasedError, Session
from llamamem.testing import KeywordEmbedding, call
from tests.helpers import WAYS, texts, user

QUESTION, LEAK = "What is my boat called?", "It is the zeppelin"


@pytest.fixture(params=[None, "1h"], ids=["kept", "ttl"])
def engines(request, open_on_store):
    engine, other = (open_on_store({"store": {"ttl": request.param}}) for _ in range(2))
    engine.add([user("My boat is called zeppelin")], "a", "old")
    return engine, other


def erase_and_return(other):
    """A line of the script: the user is erased and comes back, while the model has their secret."""

    def line(prompt):
        assert "zeppelin" in prompt
        other.erase("a")
        other.add([user("Hello again")], "a", "later")
        return LEAK

    return line


def assert_no_leak(engine):
    assert "zeppelin" not in json.dumps(engine.export("a"))


def test_our_runner(engines, scripted_llm, ask):
    engine, other = engines
    scripted_llm.say(erase_and_return(other))
    with pytest.raises(ErasedError):
        ask(engine.session("a", "new"), QUESTION)
    assert_no_leak(engine)
    assert ask(engine.session("a", "new"), QUESTION).response == "OK."


@pytest.mark.parametrize("kind", ["simple", "context", "agent", "by hand"])
def test_stock_runners(engines, scripted_llm, kind):
    engine, other = engines
    memory = engine.session("a", "new").memory
    options = {"llm": scripted_llm, "memory": memory}

    async def run_agent():
        await FunctionAgent(llm=scripted_llm).run(QUESTION, memory=memory)

    def by_hand():
        reply = scripted_llm.chat([*memory.get(QUESTION), ChatMessage(QUESTION)]).message
        memory.put_messages([ChatMessage(QUESTION), reply])

    def with_context():
        index = VectorStoreIndex([TextNode(text="Rates")], embed_model=KeywordEmbedding())
        ContextChatEngine.from_defaults(index.as_retriever(), **options).chat(QUESTION)

    run = {
        "simple": lambda: SimpleChatEngine.from_defaults(**options).chat(QUESTION),
        "context": with_context,
        "agent": lambda: asyncio.run(run_agent()),
        "by hand": by_hand,
    }[kind]
    scripted_llm.say(erase_and_return(other))
    with pytest.raises(ErasedError):
        run()
    assert_no_leak(engine)
    run()
    assert texts(memory.get_all()) == [QUESTION, "OK."]


@pytest.mark.parametrize("is_erased", [False, True])
def test_an_agent_that_was_paused_and_dumped(memory_engine, scripted_llm, is_erased):
    async def confirm(ctx: Context) -> str:
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(), waiter_id="sure")
        return "confirmed"

    agent, session = FunctionAgent(llm=scripted_llm, tools=[confirm]), memory_engine.session("a")
    scripted_llm.say(call("confirm"), LEAK)

    async def pause():
        handler = agent.run(QUESTION, memory=session.memory)
        async for event in handler.stream_events():
            if isinstance(event, InputRequiredEvent):
                dump = json.dumps(handler.ctx.to_dict(serializer=JsonSerializer()))
                await handler.cancel_run()
                return dump
        raise AssertionError("it never paused")

    async def resume(dump):
        handler = agent.run(ctx=Context.from_dict(agent, json.loads(dump), JsonSerializer()))
        handler.ctx.send_event(HumanResponseEvent())
        await handler

    dump = asyncio.run(pause())
    if is_erased:
        memory_engine.erase("a")
        with pytest.raises(ErasedError):
            asyncio.run(resume(dump))
        assert memory_engine.users() == []
    else:
        asyncio.run(resume(dump))
        assert texts(session.chat_history) == [QUESTION, None, "confirmed", LEAK]


def test_over_a_thousand_open_stock_turns(make_memory_engine):
    engine = make_memory_engine({"recall": {"enabled": False}})

    async def turn(number, all_asked, erased):
        memory = engine.session("a", str(number)).memory
        await memory.aput(ChatMessage(QUESTION))
        await all_asked.wait()
        await erased.wait()
        with pytest.raises(ErasedError):
            await memory.aput(ChatMessage(LEAK, role="assistant"))

    async def run():
        all_asked, erased = asyncio.Barrier(1101), asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for number in range(1100):
                tasks.create_task(turn(number, all_asked, erased))
            await all_asked.wait()
            await engine.aerase("a")
            erased.set()

    asyncio.run(run())
    assert engine.users() == []


def test_erasing_the_session_that_was_recalled_from(engines, scripted_llm):
    engine, other = engines
    scripted_llm.say(lambda _: other.erase("a", "old") and LEAK)
    with pytest.raises(ErasedError):
        engine.session("a", "new").chat(QUESTION)
    assert engine.users() == []


def test_what_a_tool_writes_is_fenced_too(engines, scripted_llm):
    engine, other = engines

    def note(boat: str, session: Session) -> None:
        other.erase("a")
        for write in (
            lambda: session.state.update(boat=boat),
            lambda: engine.add([user(boat)], "a", "notes"),
        ):
            with pytest.raises(ErasedError):
                write()

    scripted_llm.say(call("note", boat="zeppelin"))
    with pytest.raises(ErasedError):
        engine.session("a", "new").chat(QUESTION, tools=[note])
    assert engine.users() == []


def test_a_first_turn_is_fenced_by_another_engine(open_on_store, scripted_llm):
    engine, other = open_on_store(), open_on_store()
    scripted_llm.say(lambda _: other.erase("a") and "Hello")
    with pytest.raises(ErasedError):
        engine.session("a").chat("Hi")
    assert engine.users() == []


def test_racing_erasures_leave_nothing_that_was_read_before(open_on_store, scripted_llm):
    engine, other = (open_on_store({"recall": {"enabled": False}}) for _ in range(2))
    stop = threading.Event()

    def echo(prompt):
        return " ".join(sorted({it for it in prompt.text.split() if it.startswith("secret")}))

    def chat():
        while not stop.is_set():
            try:
                WAYS["sync"](engine.session("a"), "Say it")
            except ErasedError:
                continue

    scripted_llm.say(*[echo] * 100_000)
    chatting = [threading.Thread(target=chat) for _ in range(2)]
    for thread in chatting:
        thread.start()
    try:
        for number in range(25):
            other.add([user(f"secret{number}x")], "a")
            time.sleep(0.002 * (number % 8))
            other.erase("a")
            other.add([user("Hello again")], "a", "later")
            time.sleep(0.02)
            assert "secret" not in json.dumps(other.export("a"))
    finally:
        stop.set()
        for thread in chatting:
            thread.join()


def test_the_memorys_chat_store_does_not_revive_an_expired_session(open_on_store, monkeypatch):
    memory = open_on_store({"store": {"ttl": "1h"}}).session("a").memory
    memory.put(ChatMessage("Long ago"))
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 4000)
    store, key = memory.chat_store, memory.chat_store_key
    assert store.get_messages(key) == store.get_keys() == []
    store.add_message(key, ChatMessage("Now"))
    assert texts(memory.get_all()) == ["Now"]


@pytest.mark.parametrize("way", ["put", "chat"])
def test_a_tool_cannot_store_what_it_read_in_a_turn_of_its_own(memory_engine, scripted_llm, way):
    def note(session: Session) -> None:
        memory_engine.erase("a")
        notes = memory_engine.session("a", "notes")
        notes.memory.put(user(LEAK)) if way == "put" else notes.chat(LEAK)

    scripted_llm.say(call("note"))
    with pytest.raises(ErasedError):
        memory_engine.session("a").chat(QUESTION, tools=[note])
    assert memory_engine.users() == []


@pytest.mark.parametrize("removal", ["reset", "erase"])
@pytest.mark.parametrize("way", ["put_messages", "set", "agent"])
def test_a_memory_starts_afresh_after_an_agents_turn_is_erased(memory_engine, removal, way):
    memory, agent = memory_engine.session("a").memory, FunctionAgent(llm=memory_engine.llm)
    fresh = [user("Hello"), ChatMessage("Welcome", role="assistant")]

    async def start_afresh():
        await agent.run(LEAK, memory=memory)
        memory.reset() if removal == "reset" else memory_engine.erase("a")
        if way == "agent":
            await agent.run("Next", chat_history=fresh, memory=memory)
        else:
            getattr(memory, way)(fresh)

    asyncio.run(start_afresh())
    assert texts(memory.get_all())[:2] == ["Hello", "Welcome"]


@pytest.mark.parametrize("is_erased", [False, True])
def test_a_resumed_agent_stays_behind_a_shared_owners_fence(memory_engine, scripted_llm, is_erased):
    memory_engine.add([user("Our boat is called the zeppelin")], "home")
    session = memory_engine.session("a", shared=["home"])

    async def confirm(ctx: Context, note: str) -> str:
        asking = InputRequiredEvent(prefix="Sure?")
        return (await ctx.wait_for_event(HumanResponseEvent, asking, "confirm")).response

    async def pause_and_resume():
        agent = FunctionAgent(llm=scripted_llm, tools=[confirm])
        run = agent.run(QUESTION, memory=session.memory)
        await anext(it async for it in run.stream_events() if isinstance(it, InputRequiredEvent))
        saved = json.dumps(run.ctx.to_dict(serializer=JsonSerializer()))
        await run.cancel_run()
        if is_erased:
            memory_engine.erase("home")
        run = agent.run(ctx=Context.from_dict(agent, json.loads(saved), JsonSerializer()))
        run.ctx.send_event(HumanResponseEvent(response="yes"))
        await run

    scripted_llm.say(call("confirm", note=LEAK))
    with pytest.raises(ErasedError) if is_erased else nullcontext():
        asyncio.run(pause_and_resume())
    assert "zeppelin" in scripted_llm.prompts[0]
    assert (LEAK in json.dumps(memory_engine.export("a"))) is not is_erased
