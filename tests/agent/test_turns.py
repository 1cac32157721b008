"""The guarantees of a turn, on every store."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from llamamem import ErasedError, InputError, LlamaMemError, ModelError, Session
from llamamem.repository.tail import Tail
from llamamem.testing import call
from tests.helpers import WAYS, WINDOW_ONLY, assert_valid_for_openai, roles, texts, user


@pytest.fixture
def restart(open_on_store, paid):
    def pay(claim: str) -> str:
        paid.append(claim)
        if claim == "crash" and paid.count(claim) == 1:
            raise SystemExit
        return f"paid {claim}"

    return lambda: open_on_store(WINDOW_ONLY, tools=[pay])


@pytest.mark.parametrize("way", WAYS)
def test_a_failed_call_stores_nothing_and_the_retry_stores_one_turn(restart, scripted_llm, way):
    scripted_llm.say(TimeoutError(), "Hello")
    with pytest.raises(ModelError, match="TimeoutError"):
        WAYS[way](restart().session("a"), "Hi")
    assert restart().users() == []
    assert WAYS[way](restart().session("a"), "Hi") == "Hello"
    assert texts(restart().session("a").chat_history) == ["Hi", "Hello"]


@pytest.mark.parametrize("way", WAYS)
def test_a_turn_id_resumes_after_a_stored_step_and_then_repeats(restart, scripted_llm, paid, way):
    scripted_llm.say(call("pay", claim="C1"), TimeoutError(), "Paid")
    with pytest.raises(ModelError):
        WAYS[way](restart().session("a"), "Pay C1", turn_id="t1")
    assert roles(restart().session("a").chat_history) == "uat"
    for _ in range(2):
        assert WAYS[way](restart().session("a"), "Pay C1", turn_id="t1") == "Paid"
    assert (paid, len(scripted_llm.prompts)) == (["C1"], 3)
    assert roles(restart().session("a").chat_history) == "uata"


def test_of_parallel_calls_the_interrupted_one_is_not_run_again(restart, scripted_llm, paid):
    scripted_llm.say([call("pay", claim="C1"), call("pay", claim="crash")], "Paid")
    with pytest.raises(SystemExit):
        restart().session("a").chat("Pay both", turn_id="t1")
    assert restart().session("a").chat("Pay both", turn_id="t1").response == "Paid"
    assert sorted(paid) == ["C1", "crash"]
    assert_valid_for_openai(scripted_llm.prompts[-1].messages)


def test_an_old_turn_id_is_found_and_a_resumed_turn_goes_last(restart, scripted_llm):
    session = restart().session("a")
    scripted_llm.say("First", call("pay", claim="C1"), TimeoutError())
    session.chat("One", turn_id="t1")
    with pytest.raises(ModelError):
        session.chat("Pay", turn_id="t2")
    restart().add([user("filler")] * 600, "a")
    assert session.chat("One", turn_id="t1").response == "First"
    session.chat("Pay", turn_id="t2")
    assert roles(session.chat_history) == "ua" + "u" * 600 + "uata"
    with pytest.raises(InputError, match="used for another message"):
        session.chat("Two", turn_id="t1")


def test_a_repeat_that_arrives_during_its_turn_runs_no_tool_twice(restart, scripted_llm, paid):
    scripted_llm.say(call("pay", claim="C1"), "Paid")
    session = restart().session("a")
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda _: str(session.chat("Pay", turn_id="t1")), range(6)))
    assert (replies, paid, roles(session.chat_history)) == (["Paid"] * 6, ["C1"], "uata")


def test_two_engines_store_one_turn_id_once(restart, scripted_llm):
    first, second = restart().session("a"), restart().session("a")
    scripted_llm.say(lambda _: f"not {second.chat('Hi', turn_id='t1')}", "Hello")
    assert first.chat("Hi", turn_id="t1").response == "Hello"
    assert texts(first.chat_history) == ["Hi", "Hello"]


def test_tool_turns_at_once_are_never_interleaved(restart, scripted_llm):
    def act(prompt):
        last = prompt.messages[-1]
        return call("pay", claim=last.content) if last.role == "user" else f"done: {last.content}"

    scripted_llm.say(*[act] * 48)
    sessions = [restart().session("a") for _ in range(4)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: sessions[n % 4].chat(str(n)), range(24)))
    said = texts(sessions[0].chat_history)
    found = sorted(said[start : start + 4] for start in range(0, len(said), 4))
    assert found == sorted([str(n), None, f"paid {n}", f"done: paid {n}"] for n in range(24))
    assert all(sessions[0].explain(number).turns for number in range(1, 25))


def test_a_tail_that_a_slow_thread_cached_late_costs_no_model_call(restart, scripted_llm, paid):
    session = restart().session("a")
    log = session.memory._parts[0].log

    def reply_after_the_cache_went_back(prompt):
        tail = log.tail()
        older = tail.version._replace(length=tail.version.length - 1)
        log._remember(Tail(older, tail.messages[:-1]), None)
        return "Done"

    scripted_llm.say(call("pay", claim="1"), reply_after_the_cache_went_back)
    assert session.chat("Pay").response == "Done"
    assert (paid, len(scripted_llm.prompts)) == (["1"], 2)


@pytest.mark.parametrize("session_id", ["old", "new"])
def test_a_reply_under_way_does_not_bring_an_erased_user_back(restart, scripted_llm, session_id):
    engine, other = restart(), restart()
    engine.add([user("My PIN is 1234")], "a", "old")
    scripted_llm.say(lambda _: other.erase("a") and "It is 1234")
    with pytest.raises(ErasedError):
        engine.session("a", session_id).chat("What is my PIN?")
    assert engine.users() == []


def test_erasing_or_rewinding_elsewhere_loses_no_turn(restart, scripted_llm):
    engine = restart()
    for session_id in ("one", "two"):
        engine.add([user("first"), user("second")], "a", session_id)
    session = engine.session("a", "one")
    scripted_llm.say(lambda _: engine.erase("a", "two") and session.rewind() and "Hello")
    session.chat("Hi")
    assert texts(session.chat_history) == ["first", "Hi", "Hello"]


ODD_IDS = ["", " ", "a", "A", "a:b", "a/b", "a%3Ab", "*", "a*", "%", "_", "{a}", "}{", "..", "\0"]
ODD_IDS += ["a:messages:b", "é", "e\u0301", "\ud83d", "\ufffd", "'; --", "x" * 9000, "x" * 9001]


def test_any_string_is_a_safe_id(restart):
    engine = restart()
    pairs = [*((name, "b") for name in ODD_IDS), *(("a", name) for name in ODD_IDS)]
    for number, (user_id, session_id) in enumerate(pairs):
        engine.add([user(str(number))], user_id, session_id)
    engine.erase("*")
    engine.erase("a", "%")
    assert engine.users() == sorted(set(ODD_IDS) - {"*"})
    for number, pair in enumerate(pairs):
        expected = [] if pair in (("*", "b"), ("a", "%")) else [str(number)]
        assert texts(engine.session(*pair).chat_history) == expected


def test_state_survives_restarts_and_writers_of_different_keys(restart):
    sessions = [restart().session("a") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: sessions[n % 4].state.update({f"k{n}": [n]}), range(40)))
    del sessions[0].state["k0"]
    assert restart().session("a").state == {f"k{n}": [n] for n in range(1, 40)}
    assert restart().session("a", "other").state == {}


def test_the_model_sees_only_the_named_state_keys(make_memory_engine, scripted_llm):
    def verify(session: Session) -> str:
        session.state["step"] = "verified"
        return "ok"

    config = {"window": {"state_keys": ["step"]}}
    session = make_memory_engine(config, tools=[verify]).session("a")
    session.state["pin"] = "1234"
    scripted_llm.say(call("verify"))
    session.chat("Hi")
    assert '{"step": "verified"}' in scripted_llm.prompts[1]
    assert "1234" not in scripted_llm.prompts[1]


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("act", "expected"),
    [
        (lambda e: e.session(None), "user_id must be a string"),
        (lambda e: e.session("a", 7), "session_id must be a string"),
        (lambda e: e.session("a").chat(None), "a message is a string"),
        (lambda e: e.session("a").chat("x" * 20_000_001), "over 20,000,000"),
        (lambda e: e.session("a").chat("Hi", turn_id=""), "turn_id"),
        (lambda e: e.session("a").state.update(x={1, 2}), "only JSON values"),
        (lambda e: e.session("a").state.update(x=float("nan")), "only JSON values"),
        (lambda e: e.session("a").state.update(x=nested(5000)), "nested"),
        (lambda e: e.session("a").rewind(-1), "zero or more"),
        (lambda e: e.add("Hi", "a"), "a list of messages"),
        (
            lambda e: e.add([user("Hi"), {"role": "robot", "content": ""}], "a"),
            "message 2: the role",
        ),
        (lambda e: e.add([{"role": "user", "text": "Hi"}], "a"), "needs `content`"),
        (lambda e: e.add([user("Hi", timestamp="Monday")], "a"), "not an ISO 8601"),
        (lambda e: e.add([user([{"type": "hologram"}])], "a"), "hologram"),
        (lambda e: e.add([user([{"image_url": {"url": "cat.png"}}])], "a"), "not valid"),
        (lambda e: e.search(None, "a"), "takes a string"),
        (lambda e: e.erase(None), "user_id must be a string"),
    ],
)
def test_bad_input_is_named_and_stores_nothing(memory_engine, scripted_llm, act, expected):
    with pytest.raises(InputError, match=expected):
        act(memory_engine)
    assert (memory_engine.users(), scripted_llm.prompts) == ([], [])


def test_a_session_writes_nothing_and_a_closed_engine_says_so(memory_engine):
    session = memory_engine.session("a")
    session.preview("Hi")
    assert memory_engine.users() == []
    memory_engine.close()
    with pytest.raises(LlamaMemError, match="closed"):
        session.chat("Hi")


def test_sync_calls_work_inside_a_running_loop(memory_engine):
    async def notebook_cell():
        return [WAYS[way](memory_engine.session("a"), "Hi") for way in ("sync", "stream")]

    assert asyncio.run(notebook_cell()) == ["OK.", "OK."]


def test_async_turns_overlap_and_a_cancelled_one_stores_nothing(memory_engine, scripted_llm):
    all_asked, release = threading.Barrier(31, timeout=30), threading.Event()
    scripted_llm.say(*[lambda _: f"{all_asked.wait()} {release.wait(30)}"] * 30)

    async def ask():
        tasks = [asyncio.create_task(memory_engine.session(str(n)).achat("Hi")) for n in range(30)]
        await asyncio.to_thread(all_asked.wait)
        tasks[0].cancel()
        await asyncio.wait(tasks[:1])
        release.set()
        await asyncio.gather(*tasks[1:])

    asyncio.run(ask())
    assert sorted(map(int, memory_engine.users())) == list(range(1, 30))


@pytest.mark.parametrize("repl", ["chat_repl", "streaming_chat_repl"])
def test_the_repl_resumes(memory_engine, monkeypatch, repl):
    memory_engine.add([user("Earlier")], "a")
    typed = iter(["Hi", "exit"])
    monkeypatch.setattr("builtins.input", lambda _: next(typed))
    getattr(memory_engine.session("a"), repl)()
    assert texts(memory_engine.session("a").chat_history) == ["Earlier", "Hi", "OK."]


def test_erasing_the_only_other_session_loses_no_turn(memory_engine, scripted_llm):
    memory_engine.add([user("first")], "a", "old")
    scripted_llm.say(lambda _: memory_engine.erase("a", "old") and "Hello")
    memory_engine.session("a", "new").chat("Hi")
    assert texts(memory_engine.session("a", "new").chat_history) == ["Hi", "Hello"]


def test_a_users_very_first_turn_is_erased_too(memory_engine, scripted_llm):
    scripted_llm.say(lambda _: memory_engine.erase("a") and "Hello")
    with pytest.raises(ErasedError):
        memory_engine.session("a").chat("Hi")
    assert memory_engine.users() == []


def test_emptied_state_leaves_no_user_behind(memory_engine):
    memory_engine.session("a").state.clear()
    memory_engine.session("b").state["step"] = 1
    del memory_engine.session("b").state["step"]
    assert memory_engine.users() == []
