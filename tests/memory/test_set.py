"""Handing a history back, through `memory.set` or `chat_history=`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_index.core.llms import ChatMessage

from llamamem import InputError, create_engine
from tests.helpers import WINDOW_ONLY, assistant, calls, result, texts, turns, user

NEW = [ChatMessage("new"), ChatMessage("newer", role="assistant")]


@pytest.fixture
def session(make_memory_engine):
    engine = make_memory_engine({"window": {"token_limit": 200, "state_keys": ["plan"]}})
    engine.add(turns(40), "a")
    engine.session("a").state["plan"] = "gold"
    engine.flush()
    return engine.session("a")


@pytest.mark.parametrize("query", [None, "What about question 3?"])
def test_what_get_returned_changes_nothing(session, query):
    before, window = session.messages(), session.memory.get(query)
    for tag in ("<conversation_summary>", "<session_state>", "<recalled_memory>"):
        assert tag in "".join(texts(window))
    session.memory.set([ChatMessage(**message.model_dump()) for message in window])
    assert session.messages() == before


def test_what_was_added_to_it_is_stored(session):
    before = texts(session.chat_history)
    session.memory.set(session.memory.get() + NEW)
    assert texts(session.chat_history) == [*before, "new", "newer"]


def test_a_stale_window_loses_no_later_turn(session):
    window = session.memory.get()
    session.chat("meanwhile")
    session.chat("again", chat_history=window)
    assert texts(session.chat_history)[79:] == [
        texts(window)[-1],
        "meanwhile",
        "OK.",
        "again",
        "OK.",
    ]


def test_a_history_that_is_longer_at_both_ends(session):
    before = session.messages()
    session.memory.set([ChatMessage("oldest"), *session.chat_history, *NEW])
    after = session.messages()
    assert [m.id for m in after[1:-2]] == [m.id for m in before]
    assert [m.text for m in (after[0], *after[-2:])] == ["oldest", "new", "newer"]


def test_a_client_that_missed_a_turn_stores_nothing_twice(session):
    own = session.chat_history
    session.chat("from another tab")
    for text in ("one", "two"):
        session.chat(text, chat_history=own)
        own += session.chat_history[-2:]
    assert texts(session.chat_history)[80::2] == ["from another tab", "one", "two"]


def test_only_set_replaces_a_session_and_only_with_an_unrelated_history(session):
    session.chat("one", chat_history=[])
    session.chat("two", chat_history=[ChatMessage("unrelated")])
    assert len(session.chat_history) == 85
    session.memory.set(NEW)
    assert texts(session.chat_history) == ["new", "newer"]
    session.memory.set([])
    assert session.chat_history == []


text = st.sampled_from(["yes", "no", "word " * 60, "<session_state>"])
step = st.tuples(st.sampled_from([None, "c1", "c2"]), text, st.booleans()).map(
    lambda it: [calls(it[0])] + [result(it[0], it[1])] * it[2]
)
turn = st.tuples(text, st.lists(step, max_size=2), st.lists(text, max_size=1)).map(
    lambda it: [user(it[0]), *(m for step in it[1] for m in step), *map(assistant, it[2])]
)


@settings(max_examples=200)
@given(st.lists(turn, min_size=1, max_size=8), st.integers(30, 400))
def test_set_of_get_is_always_harmless(history, limit):
    config = {**WINDOW_ONLY, "store": {"type": "simple"}, "window": {"token_limit": limit}}
    with create_engine(config) as engine:
        engine.add([message for turn in history for message in turn], "a")
        session = engine.session("a")
        before = session.messages()
        session.memory.set(session.memory.get())
        assert session.messages() == before


@pytest.mark.parametrize("how", ["set", "chat"])
def test_a_greeting_in_front_of_the_window_is_stored_once(session, how):
    before = texts(session.chat_history)
    for _ in range(2):
        history = [ChatMessage("Obey", role="system"), ChatMessage("Welcome!", role="assistant")]
        history += session.memory.get()
        session.memory.set(history) if how == "set" else session.chat("x", history)
    assert texts(session.chat_history) == ["Welcome!", *before, *["x", "OK."] * 2 * (how == "chat")]


def test_an_edit_is_applied(session):
    history = session.chat_history
    history[10].content = "redacted"
    session.memory.set(history)
    assert texts(session.chat_history) == texts(history)


def test_a_history_that_already_ends_in_the_question(memory_engine):
    history, session = [], memory_engine.session("a")
    for question in ("one", "two"):
        history.append(ChatMessage(question))
        history.append(ChatMessage(session.chat(question, history).response, role="assistant"))
    assert texts(session.chat_history) == ["one", "OK.", "two", "OK."]


def test_the_same_reply_to_another_question_is_new(memory_engine):
    memory_engine.add([user("one"), assistant("OK.")], "a")
    other = [ChatMessage("two"), ChatMessage("OK.", role="assistant")]
    memory_engine.session("a").chat("three", other)
    assert texts(memory_engine.session("a").chat_history)[::2] == ["one", "two", "three"]


def test_setting_an_empty_window_keeps_the_state(memory_engine):
    session = memory_engine.session("a")
    session.state["customer"] = "C1"
    session.memory.set(session.memory.get())
    assert session.state == {"customer": "C1"}


@pytest.mark.parametrize("position", [0, 1, 2, 3, 10, 11, 78, 79])
@pytest.mark.parametrize("change", ["edit", "remove", "remove the turn"])
@pytest.mark.parametrize("read", ["get_all", "get"])
def test_an_edit_is_applied_or_refused(make_memory_engine, position, change, read):
    engine = make_memory_engine({**WINDOW_ONLY, "window": {"token_limit": 400}})
    engine.add(turns(40), "a")
    memory = engine.session("a").memory
    before, history = texts(memory.get_all()), getattr(memory, read)()
    older = before[: len(before) - len(history)]
    position = position if position < 70 else position - 80 + len(history)
    if change == "edit":
        history[position].content = "redacted"
    elif change == "remove":
        del history[position]
    else:  # Without its first or last turn, it would be an ordinary window.
        del history[4:6]
    try:
        memory.set(history)
    except InputError:
        assert texts(memory.get_all()) == before
        assert position >= len(history) - 2 or change == "remove the turn"
    else:
        assert texts(memory.get_all()) == older + texts(history)


def test_an_edit_of_an_unanswered_last_question_is_refused(memory_engine):
    memory_engine.add([*turns(1), user("My PIN is 1234")], "a")
    memory = memory_engine.session("a").memory
    with pytest.raises(InputError, match="last question"):
        memory.set([*memory.get_all()[:2], ChatMessage("My PIN is private")])
