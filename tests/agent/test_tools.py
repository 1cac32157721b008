import asyncio
import json
import threading
import time
from functools import partial
from typing import Annotated

import pytest
from llama_index.core.base.llms.types import CitableBlock, TextBlock
from llama_index.core.tools import FunctionTool
from llama_index.core.workflow import Context

from llamamem import ConfigError, ModelError, Session, create_engine
from llamamem.testing import ScriptedLLM, call
from tests.helpers import WAYS, WINDOW_ONLY, assert_valid_for_openai, roles, texts, user


def balance(session: Session, currency: str) -> str:
    """The caller's balance."""
    return f"{session.user_id} has 7 {currency}"


async def quoted(currency: str, caller: Session) -> str:
    return f"{caller.user_id} has 7 {currency}"


def bare(currency, session):
    return f"{session.user_id} has 7 {currency}"


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("function", [balance, quoted, bare])
@pytest.mark.parametrize("wrap", [lambda f: f, FunctionTool.from_defaults], ids=["plain", "tool"])
def test_the_model_cannot_see_or_set_the_session(
    make_memory_engine, scripted_llm, wrap, function, way
):
    name = "caller" if function is quoted else "session"
    scripted_llm.say(call(function.__name__, currency="EUR", **{name: "bo"}), "You have 7")
    session = make_memory_engine(tools=[wrap(function)]).session("alex")
    assert WAYS[way](session, "Balance?") == "You have 7"
    assert texts(session.chat_history)[2] == "alex has 7 EUR"
    described = json.dumps(scripted_llm.prompts[0].tools[0].metadata.to_openai_tool())
    assert "currency" in described
    assert f"{name}:" not in described and f'"{name}"' not in described


def test_failures_go_back_to_the_model(make_memory_engine, scripted_llm):
    def lock() -> str:
        raise PermissionError("the account is locked")

    scripted_llm.say(call("lock"), call("unknown"), call("lock", extra=1), "Sorry")
    reply = make_memory_engine(tools=[lock]).session("a").chat("Go")
    assert [source.is_error for source in reply.sources] == [True] * 3
    assert "the account is locked" in scripted_llm.prompts[1]
    assert "no tool named unknown" in scripted_llm.prompts[2]


def test_parallel_calls_run_side_by_side(make_memory_engine, scripted_llm):
    both = threading.Barrier(2, timeout=10)

    def meet() -> int:
        return both.wait()

    scripted_llm.say([call("meet"), call("meet")])
    reply = make_memory_engine(tools=[meet]).session("a").chat("Go")
    assert sorted(source.content for source in reply.sources) == ["0", "1"]


def test_an_async_tool_runs_on_the_callers_loop(make_memory_engine, scripted_llm):
    async def which_loop() -> int:
        return id(asyncio.get_running_loop())

    async def ask():
        reply = await make_memory_engine(tools=[which_loop]).session("a").achat("Go")
        assert reply.sources[0].raw_output == id(asyncio.get_running_loop())

    scripted_llm.say(call("which_loop"))
    asyncio.run(ask())


def test_a_tool_may_take_a_workflow_context(make_memory_engine, scripted_llm):
    async def count(ctx: Context) -> int:
        await ctx.store.set("n", await ctx.store.get("n", default=0) + 1)
        return await ctx.store.get("n")

    scripted_llm.say(call("count"), call("count"))
    reply = make_memory_engine(tools=[count]).session("a").chat("Go")
    assert [source.content for source in reply.sources] == ["1", "2"]
    assert "ctx" not in json.dumps(scripted_llm.prompts[0].tools[0].metadata.to_openai_tool())


@pytest.mark.parametrize("way", WAYS)
def test_a_tools_result_can_be_the_reply(make_memory_engine, scripted_llm, way):
    tool = FunctionTool.from_defaults(balance, return_direct=True)
    scripted_llm.say(call("balance", currency="EUR"))
    session = make_memory_engine(tools=[tool]).session("a")
    assert WAYS[way](session, "Go") == "a has 7 EUR"
    assert (roles(session.chat_history), len(scripted_llm.prompts)) == ("uata", 1)


def test_a_result_past_the_size_limit_is_still_recorded(make_memory_engine, scripted_llm):
    def dump() -> str:
        return "x" * 20_000_001

    scripted_llm.say(call("dump"))
    session = make_memory_engine(tools=[dump]).session("a")
    session.chat("Go")
    assert session.chat_history[2].content.startswith("The tool ran")


def test_an_endless_tool_loop_ends(make_memory_engine):
    llm = ScriptedLLM(default=lambda _: call("balance", currency="EUR"))
    session = make_memory_engine({"max_tool_steps": 2}, llm=llm, tools=[balance]).session("a")
    with pytest.raises(ModelError, match="max_tool_steps"):
        session.chat("Go")
    assert roles(session.chat_history) == "uatat"


@pytest.mark.parametrize("way", WAYS)
def test_a_model_without_function_calling_gets_react(make_memory_engine, way):
    action = 'Thought: I will look.\nAction: balance\nAction Input: {"currency": "EUR"}'
    llm = ScriptedLLM(
        "Action: oops", action, "Thought: So.\nAnswer: You have 7", function_calling=False
    )
    session = make_memory_engine({"system_prompt": "Be {kind}"}, llm=llm, tools=[balance]).session(
        "a"
    )
    assert WAYS[way](session, "Balance?") == "You have 7"
    assert texts(session.chat_history) == ["Balance?", None, "a has 7 EUR", "You have 7"]
    assert WAYS[way](session, "Thanks") == "OK."
    assert roles(llm.prompts[-1].messages) == "suauau"
    assert "Observation: a has 7 EUR" in llm.prompts[-1] and "Be {kind}" in llm.prompts[-1]


def test_the_search_tool_sees_only_its_own_user(make_memory_engine, scripted_llm):
    engine = make_memory_engine({"recall": {"search_tool": True}})
    engine.add([user("My boat is called Ada")], "a", "old")
    engine.add([user("My boat is called Bea")], "b", "old")
    scripted_llm.say(call("search_memory", query="boat", session="b"))
    found = engine.session("a").chat("Hello").sources[0].content
    assert "Ada" in found and "Bea" not in found


def test_two_tools_cannot_share_a_name(make_memory_engine):
    with pytest.raises(ConfigError, match="two tools are named balance"):
        make_memory_engine(tools=[balance, balance])


@pytest.mark.parametrize("way", ["sync", "stream"])
@pytest.mark.parametrize("arguments", ["not json", '{"amount": 12', '{"amount": NaN}'])
def test_a_tool_never_runs_on_guessed_arguments(scripted_server, monkeypatch, arguments, way):
    def pay(amount: int = 100) -> None:
        paid.append(amount)

    paid, sent = [], {"id": "c1", "function": {"name": "pay", "arguments": arguments}}
    monkeypatch.setattr("llamamem.testing.server._call", lambda _: sent | {"type": "function"})
    scripted_server.say(call("pay"))
    config = {**WINDOW_ONLY, "llm": {"base_url": scripted_server.url}, "store": {"type": "simple"}}
    with create_engine(config, tools=[pay]) as engine:
        WAYS[way](engine.session("a"), "Pay")
    assert paid == []
    assert "not a JSON object" in scripted_server.prompts[1]["messages"][-1]["content"]


def test_other_shapes_of_tool(make_memory_engine, scripted_llm):
    class Database:
        pass

    def annotated(who: Annotated[Session | None, "the caller"]) -> str:
        return who.user_id

    def scaled(value: int, factor: int, session: Database) -> str:
        return f"{value * factor} {type(session).__name__}"

    class Greeter:
        async def __call__(self, name: str) -> str:
            return f"Hello {name}"

    tools = [annotated, partial(scaled, factor=2, session=Database()), Greeter()]
    scripted_llm.say(
        [call("annotated", who="bo"), call("scaled", value=4, factor=9), call("Greeter", name="Al")]
    )
    reply = make_memory_engine(tools=tools).session("alex").chat("Go")
    assert [source.content for source in reply.sources] == ["alex", "8 Database", "Hello Al"]
    with pytest.raises(ConfigError, match="needs a name"):
        make_memory_engine(tools=[lambda: 1])


def test_async_tools_keep_one_loop_under_sync_callers(make_memory_engine, scripted_llm):
    async def which_loop():
        return asyncio.get_running_loop()

    scripted_llm.say(call("which_loop"), call("which_loop"))
    first, second = make_memory_engine(tools=[which_loop]).session("a").chat("Go").sources
    assert first.raw_output is second.raw_output and first.raw_output.is_running()


def test_a_block_that_providers_refuse_is_sent_as_text(make_memory_engine, scripted_llm):
    def cite() -> CitableBlock:
        return CitableBlock(title="Policy", source="p.pdf", content=[TextBlock(text="Covers hail")])

    scripted_llm.say(call("cite"))
    make_memory_engine(tools=[cite]).session("a").chat("Go")
    assert_valid_for_openai(scripted_llm.prompts[1].messages)
    assert "Policy\nCovers hail" in scripted_llm.prompts[1]


def test_closing_waits_to_record_a_running_tool(make_memory_engine, scripted_llm):
    running = threading.Event()

    def pay() -> str:
        running.set()
        time.sleep(0.3)
        return "paid"

    scripted_llm.say(call("pay"))
    engine = make_memory_engine(tools=[pay])
    stream = engine.session("a").stream_chat("Pay")
    assert running.wait(20)
    engine.close()
    assert "paid" in texts(make_memory_engine().session("a").chat_history)
    assert not stream.response
