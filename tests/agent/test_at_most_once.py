"""A tool runs at most once for one call, across crashes, outages and processes."""

import asyncio
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from llama_index.core.tools import FunctionTool

from llamamem import CallId, ModelError, StoreError, create_engine, tool
from llamamem.records.convert import to_message
from llamamem.testing import ScriptedLLM, call
from tests.helpers import WINDOW_ONLY, calls, roles, texts, turns, user
from tests.servers import RedisServer, wait_until
from tests.stores.rig import FORK

pytestmark = pytest.mark.usefixtures("quick_takeover")


def pay_then_tell(prompt):
    last = prompt.messages[-1]
    return call("pay") if last.role == "user" else f"Done: {last.content}"


@pytest.fixture
def scripted_llm():
    return ScriptedLLM(default=pay_then_tell)


@pytest.fixture
def on_a_shared_store(open_on_store, store_config):
    if store_config["type"] == "simple":  # It cannot be shared, so the default one stands in.
        store_config["type"] = "file"
    return open_on_store


@pytest.mark.parametrize("repeatable", [False, True])
def test_a_process_killed_inside_the_tool(on_a_shared_store, tmp_path, repeatable):
    receipts, parent = tmp_path / "receipts", os.getpid()

    @tool(repeatable=repeatable)
    def pay(key: CallId) -> str:
        with receipts.open("a") as file:
            print(key, file=file)
        if os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return "paid"

    session = on_a_shared_store(WINDOW_ONLY, tools=[pay]).session("a")
    child = FORK.Process(target=session.chat, args=["Pay", None, "r1"])
    child.start()
    child.join(60)
    assert (child.exitcode, roles(session.chat_history)) == (-signal.SIGKILL, "ua")

    reply = session.chat("Pay", turn_id="r1")
    keys = receipts.read_text().split()
    assert roles(session.chat_history) == "uata"
    if repeatable:
        assert (reply.response, reply.warnings, keys) == ("Done: paid", (), keys[:1] * 2)
    else:
        assert len(keys) == 1 and "outcome of this call is unknown" in reply.response
        assert keys[0] in reply.warnings[0] and reply.sources[0].is_error
        assert session.chat("Pay", turn_id="r1").warnings == reply.warnings


def test_a_second_engine_waits_for_a_tool_that_outlasts_the_lease(
    open_on_store, scripted_llm, paid
):
    def pay() -> str:
        paid.append(1)
        time.sleep(2)
        return "paid"

    sessions = [open_on_store(WINDOW_ONLY, tools=[pay]).session("a") for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda it: it.chat("Pay", turn_id="r1").response, sessions))
    assert (replies, paid, len(scripted_llm.prompts)) == (["Done: paid"] * 3, [1], 2)


def test_no_tool_runs_twice_even_if_leases_fail(open_on_store, monkeypatch, paid):
    monkeypatch.setattr("llamamem.repository.leases.Leases.try_acquire", lambda *_: True)
    all_asked = threading.Barrier(3, timeout=30)

    def act(prompt):
        if prompt.messages[-1].role == "user":
            all_asked.wait()
        return pay_then_tell(prompt)

    def pay() -> None:
        paid.append(1)

    llm = ScriptedLLM(default=act)
    sessions = [open_on_store(WINDOW_ONLY, llm=llm, tools=[pay]).session("a") for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        replies = set(pool.map(lambda it: it.chat("Pay", turn_id="r1").response, sessions))
    assert (paid, len(replies)) == ([1], 1)


def test_a_result_is_stored_once_the_store_is_back(scripted_llm, paid):
    with RedisServer("appendonly yes", "appendfsync always") as redis, ExitStack() as outage:

        def pay() -> str:
            paid.append(1)
            outage.enter_context(redis.stopped())
            return "paid"

        config = {**WINDOW_ONLY, "store": {"type": "redis", "url": redis.url}}
        first, second = (create_engine(config, llm=scripted_llm, tools=[pay]) for _ in range(2))
        with closing(first), closing(second):
            with pytest.raises(StoreError):
                first.session("a").chat("Pay", turn_id="r1")
            time.sleep(0.5)
            outage.close()
            assert second.session("a").chat("Pay", turn_id="r1").response == "Done: paid"
            assert paid == [1]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_cancelled_turn_still_records_its_running_tool(make_memory_engine, paid, is_async):
    begun, cancelled = threading.Event(), threading.Event()

    def blocking() -> str:
        begun.set()
        paid.append(cancelled.wait(30))
        return "paid"

    async def awaiting() -> str:
        return await asyncio.to_thread(blocking)

    pay = FunctionTool.from_defaults(awaiting if is_async else blocking, name="pay")
    session = make_memory_engine(WINDOW_ONLY, tools=[pay]).session("a")

    async def cancel_and_retry():
        first = asyncio.create_task(session.achat("Pay", turn_id="r1"))
        await asyncio.to_thread(begun.wait, 30)
        first.cancel()
        await asyncio.wait([first])
        cancelled.set()
        return await session.achat("Pay", turn_id="r1")

    assert (asyncio.run(cancel_and_retry()).response, paid) == ("Done: paid", [True])


def test_a_retry_after_a_time_out_in_the_same_task_waits_for_the_tool(make_memory_engine):
    async def pay() -> str:
        deadline.reschedule(0)
        await asyncio.sleep(0.3)
        return "paid"

    async def time_out_and_retry():
        nonlocal deadline
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                await session.achat("Pay", turn_id="r1")
        return await session.achat("Pay", turn_id="r1")

    session, deadline = make_memory_engine(WINDOW_ONLY, tools=[pay]).session("a"), None
    assert asyncio.run(time_out_and_retry()).response == "Done: paid"


def test_stored_calls_that_share_an_id_are_each_settled_once(memory_engine):
    memory_engine.add([to_message(user("Pay"), turn_id="r1"), calls("same", "same")], "a")
    assert len(memory_engine.session("a").chat("Pay", turn_id="r1").warnings) == 2


@pytest.mark.parametrize("wrap", [lambda it: it, FunctionTool.from_defaults], ids=["plain", "tool"])
def test_the_model_cannot_see_or_set_the_call_id(make_memory_engine, scripted_llm, wrap):
    def pay(key: CallId, amount: int = 1) -> str:
        return key

    scripted_llm.say([call("pay", key="mine"), call("pay")])
    reply = make_memory_engine(tools=[wrap(pay)]).session("a").chat("Pay")
    assert len({"mine", *(source.content for source in reply.sources)}) == 3
    assert "key" not in str(scripted_llm.prompts[0].tools[0].metadata.to_openai_tool())


def test_a_late_retry_only_appends(open_on_store, scripted_llm):
    def pay() -> str:
        return "paid"

    engine = open_on_store({"window": {"token_limit": 200}}, tools=[pay])
    session = engine.session("a")
    scripted_llm.say(call("pay"), TimeoutError())
    with pytest.raises(ModelError):
        session.chat("Pay", turn_id="r1")
    engine.add(turns(40), "a")
    engine.flush()
    (before,) = engine.export("a")["sessions"]

    reply = session.chat("Pay", turn_id="r1")
    (after,) = engine.export("a")["sessions"]
    assert before["summaries"] and before["fact_batches"]
    for key in ("messages", "summaries", "fact_batches"):
        assert after[key][: len(before[key])] == before[key]
    assert [source.content for source in reply.sources] == ["paid"]
    whole = ["Pay", None, "paid", "Done: paid"]
    assert texts(session.chat_history)[-4:] == whole
    assert texts(open_on_store().session("a").preview("Thanks").messages)[-5:-1] == whole
    assert texts(session.rewind()) == whole and len(session.chat_history) == 80


def test_leases_leave_nothing_behind(make_memory_engine, scripted_llm):
    engine = make_memory_engine(WINDOW_ONLY)
    scripted_llm.say(lambda _: time.sleep(0.2) or TimeoutError())
    with pytest.raises(ModelError):
        engine.session("a").chat("Hi", turn_id="r1")
    wait_until(lambda: not [it for it in engine.store.users() if "lease" in it or "process" in it])
