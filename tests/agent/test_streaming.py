import asyncio
import gc
import json

import pytest
from llama_index.core.base.llms.types import ChatMessage, ChatResponse, TextBlock, ThinkingBlock
from llama_index.core.llms import MockLLM

from llamamem import ModelError, create_engine
from llamamem.testing import Cut, ScriptedLLM, call
from tests.helpers import WAYS, WINDOW_ONLY, roles, texts
from tests.servers import wait_until


def balance() -> str:
    return "$7"


@pytest.fixture
def engine(scripted_server, tmp_path):
    llm = {"base_url": scripted_server.url, "max_retries": 0}
    config = {**WINDOW_ONLY, "llm": llm, "store": {"path": tmp_path}}
    with create_engine(config, tools=[balance]) as engine:
        yield engine


def assert_cut_and_usable(session, text):
    assert [(m.text, m.cut) for m in session.messages()] == [("Hi", False), (text, True)]
    assert session.chat_history[1].additional_kwargs == {"cut": True}
    assert session.chat("Go on").response == "OK."


@pytest.mark.parametrize("way", WAYS)
def test_one_event_loop_per_turn_with_tools(engine, scripted_server, way):
    session = engine.session("a")
    for _ in range(3):
        scripted_server.say([call("balance"), call("balance")], "You have $7")
        assert WAYS[way](session, "Balance?") == "You have $7"
    assert roles(session.chat_history) == "uatta" * 3
    keys = {key for message in scripted_server.prompts[-1]["messages"] for key in message}
    assert keys == {"role", "content", "tool_calls", "tool_call_id"}


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_a_broken_stream_is_marked_as_cut(engine, scripted_server, way):
    scripted_server.say(Cut("You have"))
    with pytest.raises(ModelError):
        WAYS[way](engine.session("a"), "Hi")
    assert_cut_and_usable(engine.session("a"), "You have")
    assert scripted_server.prompts[-1]["messages"][2]["content"] == "You have [cut off]"


@pytest.mark.parametrize("how", ["break", "aclose", "cancel", "drop", "close engine"])
def test_an_abandoned_stream_keeps_what_was_read(engine, scripted_server, how):
    scripted_server.say("You have seven dollars")
    session, read = engine.session("a"), "You"

    async def abandon():
        deltas = (await session.astream_chat("Hi")).async_response_gen()
        await anext(deltas)
        if how == "aclose":
            await deltas.aclose()
        else:
            with pytest.raises(asyncio.CancelledError):
                await deltas.athrow(asyncio.CancelledError())

    if how == "break":
        for _ in session.stream_chat("Hi").response_gen:
            break
    elif how == "drop":
        unread = session.stream_chat("Hi")
        wait_until(lambda: scripted_server.prompts)
        del unread
        gc.collect()
        wait_until(session.messages)
        read = ""
    elif how == "close engine":
        deltas = session.stream_chat("Hi").response_gen
        next(deltas)
        engine.close()
        with create_engine(engine.config) as restarted:
            assert_cut_and_usable(restarted.session("a"), read)
        return
    else:
        asyncio.run(abandon())
    assert_cut_and_usable(session, read)


def test_repeating_a_cut_turn_answers_it_afresh(engine, scripted_server):
    scripted_server.say(Cut("You"), "You have $7")
    session = engine.session("a")
    with pytest.raises(ModelError):
        WAYS["stream"](session, "Hi", turn_id="t1")
    assert WAYS["stream"](session, "Hi", turn_id="t1") == "You have $7"
    assert "You" not in json.dumps(scripted_server.prompts[-1]["messages"][1:])
    assert texts(session.chat_history) == ["Hi", "You", "You have $7"]


def test_all_blocks_of_a_streamed_reply_are_kept(make_memory_engine):
    blocks = [ThinkingBlock(content="Hmm", additional_information={"signature": "s"})]
    blocks += [TextBlock(text="Seven")]

    class Thinking(ScriptedLLM):
        def stream_chat(self, messages, **kwargs):
            yield ChatResponse(message=ChatMessage(role="assistant", blocks=blocks), delta="Seven")

    session = make_memory_engine(WINDOW_ONLY, llm=Thinking()).session("a")
    reply = session.stream_chat("Hi")
    assert list(reply.response_gen) == ["Seven"]
    assert (str(reply), reply.cut, reply.explanation.turns[0].text) == ("Seven", False, "Hi")
    assert session.chat_history[1].blocks == blocks


@pytest.mark.parametrize("way", WAYS)
def test_what_is_stored_is_what_was_streamed(make_memory_engine, way):
    session = make_memory_engine(WINDOW_ONLY, llm=MockLLM(max_tokens=3)).session("a")
    assert WAYS[way](session, "Hi").split() == ["text"] * 3
    assert session.chat_history[1].content.split() == ["text"] * 3


@pytest.mark.parametrize("way", WAYS)
def test_a_model_with_only_an_async_method(make_memory_engine, way):
    class OnlyAsync(ScriptedLLM):
        def stream_chat(self, messages, **kwargs):
            raise NotImplementedError

        async def achat(self, messages, **kwargs):
            return ChatResponse(message=ChatMessage("Hello", role="assistant"))

    assert WAYS[way](make_memory_engine(WINDOW_ONLY, llm=OnlyAsync()).session("a"), "Hi") == "Hello"


def test_an_unread_stream_keeps_its_place_while_it_waits_for_its_turn_id(memory_engine):
    session = memory_engine.session("a")

    async def ask_twice():
        unread = await session.astream_chat("first", turn_id="r1")
        session.chat("second")  # This blocks the loop, so the stream cannot have begun.
        return [delta async for delta in unread.async_response_gen()]

    assert asyncio.run(ask_twice()) == ["OK."]
    assert [it.text for it in session.messages()] == ["first", "OK.", "second", "OK."]


def test_a_whole_reply_is_stored_though_an_earlier_try_was_cut_meanwhile(
    memory_engine, scripted_llm, monkeypatch
):
    monkeypatch.setattr("llamamem.agent.stream.READER_SECONDS", 0)
    session = memory_engine.session("a")
    scripted_llm.say("First try", "Second try")
    stalled = session.stream_chat("Hi", turn_id="r1").response_gen
    next(stalled)
    repeat = session.stream_chat("Hi", turn_id="r1").response_gen
    start = next(repeat)
    stalled.close()
    assert start + "".join(repeat) == "Second try"
    assert session.messages()[-1].text == session.chat("Hi", turn_id="r1").response == "Second try"
