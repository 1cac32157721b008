"""`session.bind` inside LlamaIndex's own agents."""

import asyncio

import pytest
from llama_index.core.agent.workflow import AgentWorkflow, FunctionAgent, ReActAgent
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.core.tools import FunctionTool
from llama_index.core.workflow import Context, HumanResponseEvent, InputRequiredEvent

from llamamem import CallId, InputError, Session, tool
from llamamem.testing import call
from tests.helpers import WINDOW_ONLY, assert_valid_for_openai, roles, texts


def pay(claim: str, session: Session, key: CallId) -> str:
    assert key and session.messages()[1].tool_calls
    return f"paid {claim} to {session.user_id}"


def look() -> str:
    return "looked"


def run(agent, session, message="Pay"):
    async def answer():
        return str(await agent.run(message, memory=session.memory))

    return asyncio.run(answer())


@pytest.mark.parametrize("is_workflow", [False, True])
def test_steps_are_stored_and_sent_once(open_on_store, scripted_llm, is_workflow):
    session = open_on_store(WINDOW_ONLY).session("a")
    agent = FunctionAgent(llm=scripted_llm, tools=[*session.bind([pay]), look])
    both = [call("pay", claim="C1"), call("pay", claim="C2", session="bo")]
    scripted_llm.say(call("look"), both, call("look"), "Done")
    assert run(AgentWorkflow([agent]) if is_workflow else agent, session) == "Done"
    assert roles(session.chat_history) == "uatattata"
    assert sorted(texts(session.chat_history)[4:6]) == ["paid C1 to a", "paid C2 to a"]
    assert roles(scripted_llm.prompts[-1].messages) == "uatattat"
    assert_valid_for_openai(scripted_llm.prompts[-1].messages)


@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
def test_a_step_is_on_record_though_the_model_then_fails(open_on_store, scripted_llm, kind):
    session = open_on_store(WINDOW_ONLY).session("a")
    action = 'Thought: x\nAction: pay\nAction Input: {"claim": "C1"}'
    scripted_llm.say(
        action if kind is ReActAgent else call("pay", claim="C1"), TimeoutError("late")
    )
    with pytest.raises(Exception, match="late"):
        run(kind(llm=scripted_llm, tools=session.bind([pay])), session)
    assert texts(session.chat_history) == ["Pay", None, "paid C1 to a"]
    assert scripted_llm.prompts[-1].text.count("paid C1") == 1


def test_a_hand_off(memory_engine, scripted_llm):
    session = memory_engine.session("a")
    desk = FunctionAgent(name="desk", description="Greets", llm=scripted_llm)
    till = FunctionAgent(
        name="till", description="Pays", llm=scripted_llm, tools=session.bind([pay])
    )
    scripted_llm.say(call("handoff", to_agent="till", reason="money"), call("pay", claim="C1"))
    assert run(AgentWorkflow([desk, till], root_agent="desk"), session) == "OK."
    assert roles(session.chat_history) == "uatata"
    assert scripted_llm.prompts[-1].text.count("paid C1") == 1


def test_a_tool_that_waits_for_input(memory_engine, scripted_llm):
    async def confirm(ctx: Context) -> str:
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(), waiter_id="sure")
        return "confirmed"

    async def answer():
        handler = agent.run("Go", memory=session.memory)
        async for event in handler.stream_events():
            if isinstance(event, InputRequiredEvent):
                handler.ctx.send_event(HumanResponseEvent())
        await handler

    session = memory_engine.session("a")
    agent = FunctionAgent(llm=scripted_llm, tools=session.bind([confirm]))
    scripted_llm.say(call("confirm"))
    asyncio.run(answer())
    assert texts(session.chat_history) == ["Go", None, "confirmed", "OK."]


def test_it_does_not_act_for_another_session(memory_engine, scripted_llm):
    agent = FunctionAgent(llm=scripted_llm, tools=memory_engine.session("a").bind([pay]))
    scripted_llm.say(call("pay", claim="C1"))
    run(agent, memory_engine.session("b"))
    assert "memory=session.memory" in scripted_llm.prompts[-1]
    assert "paid" not in scripted_llm.prompts[-1]


def test_a_tool_that_needs_approval_is_refused(memory_engine):
    with pytest.raises(InputError, match="needs approval"):
        memory_engine.session("a").bind([tool(pay, approval=True)])


@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
def test_documents_that_an_agent_copies_into_its_reply_are_not_memory(
    memory_engine, scripted_llm, kind
):
    def policy() -> list[NodeWithScore]:
        return [NodeWithScore(node=TextNode(text="Zeppelins are covered"))]

    is_react, session = kind is ReActAgent, memory_engine.session("a")
    action = "Thought: x\nAction: policy\nAction Input: {}"
    scripted_llm.say(action if is_react else call("policy"), "Thought: y\nAnswer: Yes")
    tools = session.bind([FunctionTool.from_defaults(policy, return_direct=not is_react)])
    run(kind(llm=scripted_llm, tools=tools), session)
    assert "Zeppelins" in session.messages()[2].text and roles(session.chat_history) == "uata"
    assert not any("Zeppelins" in hit.text for hit in memory_engine.search("Zeppelins", "a"))
