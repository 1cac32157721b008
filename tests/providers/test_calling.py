"""Where a model's call runs, and how it ends early."""

import asyncio
import threading

import httpx2
import pytest
from aiohttp import web
from llama_index.core.llms import (
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    CustomLLM,
    LLMMetadata,
)
from llama_index.llms.openai import OpenAI
from pydantic import BaseModel

from llamamem import ModelError
from llamamem.config.schema import LLMConfig
from llamamem.models import Model, TokenUsage
from llamamem.models.building import build_model
from llamamem.testing import Billed, HttpError, ScriptedLLM, ScriptedServer
from tests.helpers import WAYS, run_python
from tests.providers import stand_ins
from tests.providers.kit import ask, model_for, weather
from tests.providers.stand_ins import Reply
from tests.servers import free_port

HI = [ChatMessage("Hi")]


@pytest.fixture
def server():
    with ScriptedServer() as server:
        server.llm = {"base_url": server.url}
        yield server


def test_a_model_that_the_caller_uses_on_their_own_loop_works_on_any(provider):
    llm = model_for(provider).llm
    if type(llm).__module__.startswith("llamamem."):
        llm = OpenAI("gpt-6-luna", api_base=provider.url, api_key="dummy-key")
        provider.check = lambda *_: None

    async def both():
        for _ in range(2):
            await llm.achat(HI)
            await Model.of(llm).reply(HI)

    asyncio.run(both())
    assert [ask(Model.of(llm), streamed=it).message.text for it in (False, True)] == ["OK."] * 2


@pytest.mark.parametrize("streamed", [False, True])
def test_cancelling_closes_the_request_and_nothing_retries_it(server, streamed):
    arrived, closed = threading.Event(), threading.Event()

    async def never(_):
        arrived.set()
        try:
            await asyncio.Event().wait()
        finally:
            closed.set()

    async def cancel():
        model = model_for(server, max_retries=2)
        call = asyncio.create_task(model.reply(HI, on_delta=print if streamed else None))
        await asyncio.to_thread(arrived.wait)
        call.cancel()

    server.say(never)
    asyncio.run(cancel())
    assert closed.wait(30) and len(server.prompts) == 1


def test_hundreds_of_calls_are_open_at_once_with_no_thread_for_each(server):
    count, everyone, threads = 300, asyncio.Event(), []

    async def together(_):
        if len(server.prompts) == count:
            threads.append(threading.active_count())
            everyone.set()
        await everyone.wait()
        return "All here"

    async def crowd(model):
        return await asyncio.gather(*(model.reply(HI, on_delta=len) for _ in range(count)))

    server.script.default, before = together, threading.active_count()
    assert {it.message.text for it in asyncio.run(crowd(model_for(server)))} == {"All here"}
    assert threads[0] - before < 60


class OnlySync(CustomLLM):
    threads: list = []  # noqa: RUF012

    @property
    def metadata(self):
        return LLMMetadata()

    def complete(self, prompt, formatted=False, **kwargs):
        self.threads.append(threading.current_thread().name)
        return CompletionResponse(text="Hello")

    def stream_complete(self, prompt, formatted=False, **kwargs):
        raise NotImplementedError


@pytest.mark.parametrize("streamed", [False, True])
def test_a_sync_model_runs_on_a_pool_and_an_async_one_on_the_callers_loop(streamed):
    class OwnAsync(OnlySync):
        async def achat(self, messages, **kwargs):
            self.threads.append(threading.current_thread().name)
            return ChatResponse(message=ChatMessage("Hello", role="assistant"))

    for llm, thread in ((OnlySync(), "llamamem calls"), (OwnAsync(), "MainThread")):
        assert ask(Model.of(llm), streamed=streamed).message.text == "Hello"
        assert llm.threads == [thread]


def test_a_client_that_the_caller_gave_is_not_gone_round(server):
    seen = []
    client = httpx2.Client(event_hooks={"request": [seen.append]})
    llm = OpenAI("gpt-6-luna", api_base=server.url, api_key="dummy-key", http_client=client)
    assert ask(Model.of(llm)).message.text == "OK." and len(seen) == 1


def test_failures_say_what_happened(server):
    async def slow(_):
        await asyncio.sleep(60)

    server.say(HttpError(429, retry_after=7), slow)
    dead = model_for(server, base_url=f"http://127.0.0.1:{free_port()}/v1")
    found = []
    for model in (model_for(server), model_for(server, timeout=0.3), dead):
        with pytest.raises(ModelError) as caught:
            ask(model)
        found.append((caught.value.status, caught.value.retry_after, caught.value.timed_out))
    assert found == [(429, 7, False), (None, None, True), (None, None, False)]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_script_can_give_json_and_usage(server, streamed):
    class Claim(BaseModel):
        amount: int

    lines = [Billed(Claim(amount=5), 11, 3, 2), {"amount": 6}]
    server.say(*lines)
    for model in (model_for(server), Model.of(ScriptedLLM(*lines))):
        first, second = ask(model, streamed=streamed), ask(model, streamed=streamed)
        assert (first.message.text, first.usage) == ('{"amount":5}', TokenUsage(11, 3, 2))
        assert second.message.text == '{"amount": 6}'


@pytest.mark.parametrize("way", ["sync", "astream"])
def test_react_alternates_too(open_engine, way):
    action = 'Thought: Look.\nAction: weather\nAction Input: {"city": "Oslo"}'
    with stand_ins.MistralTemplate() as server:
        engine = open_engine(server.llm | {"function_calling": False}, tools=[weather])
        server.say("Thought: Hm.", action, "Thought: Done.\nAnswer: Sunny")
        assert WAYS[way](engine.session("ann"), "Weather?") == "Sunny"
        assert "Observation: Sunny in Oslo" in server.last and not server.refusals


@pytest.mark.parametrize("thought", ["Look it up", ""], ids=["shown", "omitted"])
@pytest.mark.parametrize("way", ["sync", "astream"])
def test_claude_gets_its_thinking_back_within_the_turn(open_engine, way, thought):
    with stand_ins.Anthropic() as server:
        session = open_engine(server, tools=[weather]).session("ann")
        server.say(Reply(calls=[("weather", {"city": "Oslo"})], thinking=thought))
        WAYS[way](session, "Weather?")
        assert server.requests[-1]["messages"][1]["content"][0]["thinking"] == thought
        assert not server.refusals


def test_an_older_claude_with_a_thinking_budget_can_finish_a_turn_that_changed(open_engine):
    with stand_ins.Anthropic() as server:
        options = {"thinking_dict": {"type": "enabled", "budget_tokens": 1024}}
        llm = server.llm | {"model": "claude-haiku-4-5", "options": options}
        session = open_engine(llm, tools=[weather]).session("ann")
        server.say(Reply(calls=[("weather", {"city": "Oslo"})], thinking="Look"), 500)
        with pytest.raises(ModelError):
            session.chat("Weather?", turn_id="t")
        assert session.chat("Weather?", turn_id="t", system_prompt="Changed").response == "OK."
        assert not server.refusals


def test_a_class_gets_the_documented_time_out_and_retries():
    with stand_ins.Anthropic() as server:
        llm = build_model(LLMConfig.model_validate(server.llm)).llm
    assert (llm.timeout, llm.max_retries, llm.max_tokens) == (60, 2, 4096)


FORKING = """
import os, sys, warnings
from llamamem import create_engine

warnings.simplefilter("ignore", DeprecationWarning)  # About forking beside threads.
off = {name: {"enabled": False} for name in ("recall", "summaries", "facts")}
engine = create_engine({**off, "store": {"type": "simple"}, "llm": {"base_url": sys.argv[1]}})
engine.session("ann").chat("Before")
child = os.fork()
if child:
    os.waitpid(child, 0)
print(engine.session("ann").chat("After").response)
"""


def test_a_forked_child_and_its_parent_both_go_on_and_end_quietly(server):
    server.say("One", "Two", "Three")
    run = run_python("-c", FORKING, server.url)
    assert (run.stdout.split(), run.stderr) == (["Two", "Three"], "")


def test_a_stock_stream_that_is_dropped_closes_its_request():
    closed = threading.Event()

    class Endless(stand_ins.OpenAIChat):
        async def respond(self, request):
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await response.prepare(request)
            try:
                await response.write(b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n')
                await asyncio.Event().wait()
            finally:
                closed.set()

    with Endless() as endless:
        stream = model_for(endless).llm.stream_chat(HI)
        assert next(stream).delta == "a"
        stream.close()
        assert closed.wait(30)


def test_a_sync_stream_stays_off_the_loop_beside_an_async_chat():
    class Mixed(OnlySync):
        async def achat(self, messages, **kwargs):
            await asyncio.sleep(0)

        def stream_complete(self, prompt, formatted=False, **kwargs):
            yield CompletionResponse(text="Hi", delta=threading.current_thread().name)

    assert ask(Model.of(Mixed()), streamed=True).message.text == "llamamem calls"


@pytest.mark.parametrize("streamed", [False, True])
def test_a_scripted_async_line_is_awaited_on_the_callers_loop(streamed):
    async def line(_):
        return threading.current_thread().name

    assert ask(Model.of(ScriptedLLM(line)), streamed=streamed).message.text == "MainThread"
