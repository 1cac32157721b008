"""Turns wait on the event loop, not on threads."""

import asyncio
import inspect
import threading
from collections import Counter

import pytest
from llama_index.core.llms import CompletionResponse, MockLLM

from llamamem import Engine, Session, create_engine
from llamamem.runtime.pools import ThreadPool
from llamamem.testing import KeywordEmbedding, ScriptedLLM, call
from tests.helpers import WINDOW_ONLY, run_python, texts, user


@pytest.mark.parametrize("is_streamed", [False, True])
def test_cancelling_closes_the_request_and_frees_the_turn_id(scripted_server, is_streamed):
    asked, closed = threading.Event(), threading.Event()

    async def hang(request):
        asked.set()
        try:
            await asyncio.sleep(60)
        finally:
            closed.set()

    async def read(session):
        reply = await session.astream_chat("Hi", turn_id="r1")
        return [it async for it in reply.async_response_gen()]

    async def run(session):
        task = asyncio.create_task(
            read(session) if is_streamed else session.achat("Hi", None, "r1")
        )
        await asyncio.to_thread(asked.wait, 30)
        task.cancel()
        assert await asyncio.to_thread(closed.wait, 20)
        return await session.achat("Hi", turn_id="r1")

    scripted_server.say(hang, "Hello")
    config = {**WINDOW_ONLY, "llm": {"base_url": scripted_server.url}, "store": {"type": "simple"}}
    with create_engine(config) as engine:
        assert asyncio.run(run(engine.session("a"))).response == "Hello"
    assert len(scripted_server.prompts) == 2


def many_turns_at_once(count):
    """Run in a process of its own, where no other test has left threads."""
    all_asked, threads = asyncio.Barrier(count), []

    async def answer(prompt):
        threads.append(Counter(thread.name for thread in threading.enumerate()))
        await all_asked.wait()
        return "recalled" if "Ada" in prompt else "forgotten"

    async def run(engine):
        sessions = [engine.session(str(number % 20), str(number)) for number in range(count)]
        return await asyncio.gather(*(it.achat("What is my boat called?") for it in sessions))

    config = {"store": {"type": "simple"}, "facts": {"enabled": False}}
    llm = ScriptedLLM(default=answer)
    with create_engine(config, llm=llm, embed_model=KeywordEmbedding()) as engine:
        for number in range(20):
            engine.add([user("My boat is called Ada")], str(number), "old")
        replies = asyncio.run(run(engine))
    assert {(reply.response, reply.warnings) for reply in replies} == {("recalled", ())}
    most = max(threads, key=Counter.total)
    assert most.total() < 64, most


def test_two_thousand_turns_queue_on_few_threads_and_all_recall(request):
    code = f"from {__name__} import many_turns_at_once; many_turns_at_once(2000)"
    run = run_python("-c", code, cwd=request.config.rootpath)
    assert run.returncode == 0, run.stderr


def test_a_model_with_only_sync_methods_blocks_no_loop(make_memory_engine):
    loop_ran = threading.Event()

    class Blocking(MockLLM):
        def complete(self, prompt, formatted=False, **kwargs):
            loop.call_soon_threadsafe(loop_ran.set)
            return CompletionResponse(text=str(loop_ran.wait(20)))

    async def run():
        nonlocal loop
        loop = asyncio.get_running_loop()
        return await make_memory_engine(WINDOW_ONLY, llm=Blocking()).session("a").achat("Hi")

    loop = None
    assert asyncio.run(run()).response == "True"


def test_a_thread_that_cannot_start_hangs_nothing(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    pool, release = ThreadPool("test", 4), threading.Event()
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(threading.Thread, "start", refuse)
        pool.submit(int)
    first = pool.submit(release.wait, 20)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        queued = pool.submit(int, "7")
    release.set()
    assert (first.result(20), queued.result(20)) == (True, 7)


def test_more_tools_than_threads_can_each_ask_another_agent(make_memory_engine):
    def inner() -> str:
        return "found"

    def outer(session: Session) -> str:
        return engine.session("helper", session.user_id).chat("inner", tools=[inner]).response

    async def act(prompt):
        last = prompt.messages[-1]
        return call(last.content) if last.role == "user" else last.content

    async def run():
        asking = (engine.session(str(number)).achat("outer") for number in range(70))
        return {reply.response for reply in await asyncio.gather(*asking)}

    engine = make_memory_engine(WINDOW_ONLY, llm=ScriptedLLM(default=act), tools=[outer])
    assert asyncio.run(run()) == {"found"}


def test_a_stream_that_is_read_late_stays_in_the_order_asked(open_on_store, scripted_llm):
    session = open_on_store(WINDOW_ONLY).session("a")
    scripted_llm.say(*[lambda prompt: f"re {prompt.messages[-1].content}"] * 2)
    unread = session.stream_chat("first")
    session.chat("second")
    assert "".join(unread.response_gen) == "re first"
    assert texts(session.chat_history) == ["first", "re first", "second", "re second"]


@pytest.mark.parametrize("kind", [Engine, Session])
def test_every_method_that_can_wait_has_a_twin(kind):
    at_once = {"owner", "session", "tenant", "bind", "chat_repl", "streaming_chat_repl"}
    methods = {name: it for name, it in vars(kind).items() if inspect.isfunction(it)}
    for name, method in methods.items():
        if not (name.startswith("_") or name in at_once or inspect.iscoroutinefunction(method)):
            twin = methods[f"a{name}"]
            assert inspect.iscoroutinefunction(twin)
            assert inspect.signature(twin) == inspect.signature(method)


def test_the_twins_do_the_same(memory_engine):
    async def run():
        await memory_engine.aadd([user("My boat is called Ada")], "a", "old")
        assert "Ada" in (await memory_engine.asearch("boat", "a"))[0].text
        assert "Ada" in (await memory_engine.session("a").apreview("My boat?")).recalled.text
        return await memory_engine.aerase("a")

    assert asyncio.run(run()).messages == 1


def test_an_async_tool_may_wait_for_a_turn_that_has_async_tools(memory_engine, scripted_llm):
    async def delegate(depth: int) -> str:
        return memory_engine.session("a", str(depth)).chat("Go on", tools=[delegate]).response

    scripted_llm.say(*(call("delegate", depth=depth) for depth in range(3)), *"dcba")
    reply = memory_engine.session("a").chat("Go", tools=[delegate])
    assert (reply.response, reply.sources[0].content) == ("a", "b")
