"""A marked tool's call waits in the store, and runs once it is approved."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from llama_index.core.llms import ChatMessage
from llama_index.core.tools import FunctionTool
from llama_index.core.workflow import InputRequiredEvent

from llamamem import Decision, InputError, ModelError, Session, tool
from llamamem.testing import call
from tests.helpers import WINDOW_ONLY, assert_valid_for_openai, roles, texts, turns, user


@pytest.fixture
def pay(paid):
    @tool(approval=True)
    def pay(claim: str, session: Session) -> str:
        paid.append(claim)
        return f"paid {claim} to {session.user_id}"

    return pay


@pytest.fixture
def restart(open_on_store, pay):
    return lambda: open_on_store(WINDOW_ONLY, tools=[pay])


@pytest.fixture
def waiting(make_memory_engine, scripted_llm, pay):
    session = make_memory_engine(WINDOW_ONLY, tools=[pay]).session("a")
    scripted_llm.say(call("pay", claim="C1"))
    session.chat("Pay C1", turn_id="r1")
    return session


def test_a_call_waits_across_a_restart_and_runs_once(restart, scripted_llm, paid, ask):
    scripted_llm.say(call("pay", claim="C1"), "Paid")
    reply = ask(restart().session("a"), "Pay C1", turn_id="r1")
    (pending,) = reply.pending
    assert (pending.name, pending.arguments, reply.response) == ("pay", {"claim": "C1"}, "")
    assert all(type(it) is InputRequiredEvent for it in getattr(reply, "seen", ()))
    later = restart().session("a")
    assert later.pending() == ask(later, "Pay C1", turn_id="r1").pending == [pending]
    assert (paid, len(scripted_llm.prompts)) == ([], 1)

    reply = ask(later, [pending.approve()])
    assert (reply.response, reply.pending, later.pending()) == ("Paid", [], [])
    assert texts(later.chat_history) == ["Pay C1", None, "paid C1 to a", "Paid"]
    with pytest.raises(InputError, match="not waiting"):
        ask(later, [pending.approve()])
    assert (ask(later, "Pay C1", turn_id="r1").response, paid) == ("Paid", ["C1"])


def test_a_refusal_goes_to_the_model_with_its_reason(waiting, scripted_llm, paid, ask):
    reply = ask(waiting, [waiting.pending()[0].refuse("over the limit")])
    assert "over the limit" in scripted_llm.prompts[-1] and reply.sources[0].is_error
    assert (paid, roles(waiting.chat_history)) == ([], "uata")


@pytest.mark.parametrize("how", ["chat", "add", "put"])
def test_a_new_message_refuses_it(waiting, make_memory_engine, scripted_llm, paid, how):
    (pending,) = waiting.pending()
    if how == "add":
        make_memory_engine().add([user("Never mind")], "a")
    elif how == "put":
        waiting.memory.put(ChatMessage("Never mind"))
    waiting.chat("What now?")
    assert "refused" in scripted_llm.prompts[-1] and waiting.pending() == []
    assert_valid_for_openai(scripted_llm.prompts[-1].messages)
    with pytest.raises(InputError, match="not waiting"):
        waiting.chat([pending.approve()])
    assert paid == []


def test_a_wrong_decision_changes_nothing(waiting, make_memory_engine, pay, paid):
    engine, (pending,) = make_memory_engine(tools=[pay]), waiting.pending()
    altered, before = waiting.pending()[0], waiting.messages()
    altered.arguments["claim"] = "C2"
    for session, decisions, options, expected in [
        (engine.session("b"), [pending.approve()], {}, "not waiting"),
        (engine.session("a", "other"), [pending.approve()], {}, "not waiting"),
        (engine.tenant("t").session("a"), [pending.approve()], {}, "not waiting"),
        (waiting.fork("copy"), [pending.approve()], {}, "not waiting"),
        (waiting, [pending.approve(), Decision("unknown", True)], {}, "not waiting"),
        (waiting, [pending.approve(), pending.refuse()], {}, "two decisions"),
        (waiting, [altered.approve()], {}, "other arguments"),
        (waiting, [pending.approve()], {"tools": []}, "no tool named pay"),
        (waiting, [pending], {}, "approve"),
        (waiting, [], {}, "one or more"),
    ]:
        for method in (session.chat, session.stream_chat):
            with pytest.raises(InputError, match=expected):
                method(decisions, **options)
    assert (paid, waiting.messages(), waiting.pending()) == ([], before, [pending])


def test_several_calls_are_decided_one_by_one(restart, scripted_llm, pay, paid):
    def look() -> str:
        return "looked"

    scripted_llm.say([call("pay", claim="C1"), call("look"), call("pay", claim="C2")], "Done")
    session = restart().session("a")
    first, second = session.chat("Pay", tools=[pay, look]).pending
    assert texts(session.chat_history)[2:] == ["looked"]
    assert session.chat([second.approve()]).pending == [first]
    assert (session.chat([first.refuse()]).response, paid) == ("Done", ["C2"])
    assert_valid_for_openai(scripted_llm.prompts[-1].messages)


@pytest.mark.parametrize("has_leases", [True, False])
def test_many_approvers_at_once_pay_once(restart, scripted_llm, paid, monkeypatch, has_leases):
    if not has_leases:
        monkeypatch.setattr("llamamem.repository.leases.Leases.try_acquire", lambda *_: True)
    scripted_llm.say(call("pay", claim="C1"))
    sessions = [restart().session("a") for _ in range(4)]
    decisions = [it.approve() for it in sessions[0].chat("Pay").pending]
    with ThreadPoolExecutor() as pool:
        failures = [it.exception() for it in [pool.submit(s.chat, decisions) for s in sessions]]
    assert paid == ["C1"] and None in failures
    assert all(isinstance(failure, InputError | None) for failure in failures)


def test_an_approval_can_be_sent_again_after_a_failure_or_with_its_turn_id(
    waiting, scripted_llm, paid
):
    decisions = [waiting.pending()[0].approve()]
    scripted_llm.say(TimeoutError(), "Paid")
    with pytest.raises(ModelError):
        waiting.chat(decisions, turn_id="r2")
    assert [waiting.chat(decisions, turn_id="r2").response for _ in range(2)] == ["Paid"] * 2
    assert paid == ["C1"]


def test_a_waiting_call_moves_with_an_export(waiting, open_on_store, make_memory_engine, pay, paid):
    target = open_on_store(tools=[pay])
    target.restore(make_memory_engine().export("a"))
    target.session("a").chat([waiting.pending()[0].approve()])
    assert paid == ["C1"]


def test_every_shape_of_tool_keeps_its_mark(make_memory_engine, scripted_llm, paid):
    def plain(claim: str = "") -> None:
        paid.append(claim)

    async def awaited() -> None:
        paid.append("awaited")

    marked = tool(approval=True)
    tools = [
        marked(FunctionTool.from_defaults(plain, name="outside")),
        FunctionTool.from_defaults(marked(plain), name="inside"),
        partial(marked(plain), claim="partial"),
        marked(awaited),
    ]
    scripted_llm.say([call(name) for name in ("outside", "inside", "plain", "awaited")])
    session = make_memory_engine(tools=tools).session("a")
    pending = session.chat("Go").pending
    assert (len(pending), paid) == (4, [])
    session.chat([it.approve() for it in pending])
    assert sorted(paid) == ["", "", "awaited", "partial"]


@pytest.mark.parametrize(
    "wrong", [{"is_approved": "false"}, {"is_approved": None}, {"call_id": [1]}, {"reason": 3}]
)
def test_a_decision_of_the_wrong_types_changes_nothing(waiting, paid, wrong):
    (pending,) = waiting.pending()
    with pytest.raises(InputError, match=next(iter(wrong))):
        waiting.chat([Decision(**{"call_id": pending.id, "is_approved": False} | wrong)])
    assert waiting.pending() == [pending] and not paid


@pytest.mark.parametrize("wrap", [lambda it: it, FunctionTool.from_defaults])
def test_a_second_mark_keeps_the_need_for_approval(memory_engine, scripted_llm, pay, paid, wrap):
    scripted_llm.say(call("pay", claim="C1"))
    reply = memory_engine.session("a").chat("Pay", tools=[tool(repeatable=True)(wrap(pay))])
    assert reply.pending and not paid


def test_only_a_tool_can_be_marked():
    with pytest.raises(InputError, match="not bool"):
        tool(True)


def test_a_late_repeat_of_a_decision_gets_the_stored_reply(waiting, scripted_llm, paid):
    decisions = [it.approve() for it in waiting.pending()]
    scripted_llm.say("Paid")
    waiting.chat(decisions, turn_id="r2")
    waiting.memory.put_messages(turns(40, words=200))
    assert waiting.chat(decisions, turn_id="r2").response == "Paid"
    with pytest.raises(InputError, match="not waiting"):
        waiting.chat(decisions)
    assert paid == ["C1"]
