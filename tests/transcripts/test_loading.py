import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamamem import ModelError, create_engine, replay
from llamamem.transcripts import replay as replay_module
from llamamem.transcripts import session_writer
from tests.transcripts.conftest import chat, jsonl, only_session, sessions, texts

WITH_AND_WITHOUT_ID = pytest.mark.parametrize("fields", [{}, {"sessionId": "s"}])


@pytest.fixture(autouse=True)
def new_users_skip_reads(monkeypatch):
    """Take the short cut for new users even in small files. A second replay takes the long way."""
    monkeypatch.setattr(session_writer, "LARGE_BATCH", 1)


@WITH_AND_WITHOUT_ID
def test_the_same_a_grown_and_an_older_file(engine, load, fields):
    assert load(chat("Why?", "So.", **fields)).added == 2
    assert load(chat("Why?", "So.", **fields)).added == 0
    assert load(chat("Why?", "So.", "Why?", "So.", **fields)).added == 2
    assert load(chat("Why?", **fields)).added == 0
    assert texts(engine) == [["Why?", "So.", "Why?", "So."]]


@WITH_AND_WITHOUT_ID
def test_live_turns_stay_and_do_not_hide_the_import(engine, load, fields):
    load(chat("a", "b", **fields))
    (session_id,) = sessions(engine)
    engine.session("u", session_id).chat("live")
    assert load(chat("a", "b", **fields)).added == 0
    assert load(chat("a", "b", "c", "d", **fields)).added == 2
    assert load(chat("a", "b", "c", "d", **fields)).added == 0
    assert texts(engine) == [["a", "b", "live", "OK.", "c", "d"]]


def test_a_reused_id_never_merges_and_says_so(engine, load):
    engine.session("u", "1").chat("live")
    for text in ("one", "two"):
        (note,) = load(chat("Hi", text, id=1)).notes
        assert "session '1' holds other messages" in note
    assert load(chat("Hi", "two", "more", id=1)).added == 1
    assert texts(engine) == [["Hi", "one"], ["Hi", "two", "more"], ["live", "OK."]]


def test_a_transcript_of_a_live_session_adds_nothing(engine, load):
    engine.session("u", "s").chat("live")
    assert load(chat("live", "OK.", session_id="s")).added == 0


def test_the_same_words_on_another_day_are_another_conversation(engine, load):
    for day in (1, 2, 1):
        load([{"role": "user", "content": "Hi", "timestamp": f"2025-01-0{day}"}])
    assert texts(engine) == [["Hi"], ["Hi"]]


def test_a_conversation_is_found_after_its_neighbour_is_erased(engine, load):
    load(chat("Hi", "one"))
    (first,) = sessions(engine)
    load(chat("Hi", "two"))
    engine.erase("u", first)
    assert load(chat("Hi", "two")).added == 0


@WITH_AND_WITHOUT_ID
def test_a_mended_message_fills_its_gap(engine, load, fields):
    record = chat("a", "b", "c", **fields)
    record["messages"][1]["role"] = "boss"
    assert load(record).problem_count == 1
    assert load(record, roles={"boss": "assistant"}).added == 1
    assert load(record).added == 0
    assert texts(engine) == [["a", "b", "c"]]


USERS = itertools.count()
CONVERSATIONS = st.lists(
    st.lists(st.sampled_from("ab"), min_size=1, max_size=4), min_size=1, max_size=8
)


@settings(max_examples=60)
@given(conversations=CONVERSATIONS, random=st.randoms(), batch=st.sampled_from([1, 5, 100]))
def test_a_file_is_stored_whole_and_once_in_any_order(
    engine, load, monkeypatch, conversations, random, batch
):
    monkeypatch.setattr(replay_module, "BATCH_MESSAGES", batch)
    user_id = str(next(USERS))
    load(jsonl(*(chat(*it) for it in conversations)), user_id)
    stored = texts(engine, user_id)
    assert stored == sorted(conversations)
    random.shuffle(conversations)
    assert load(jsonl(*(chat(*it) for it in conversations)), user_id).added == 0


def test_an_interrupted_run_resumes(engine, write, monkeypatch):
    monkeypatch.setattr(replay_module, "BATCH_MESSAGES", 100)
    path = write(jsonl(*(chat("Hi", f"{number} " + "word " * 200) for number in range(600))))

    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        replay(engine, path, user_id="u", progress=interrupt)
    report = replay(engine, path, user_id="u")
    assert report.added and report.already_stored
    assert [len(messages) for messages in texts(engine)] == [2] * 600


def test_replays_at_once_add_nothing_twice(open_on_store, write, monkeypatch):
    monkeypatch.setattr(replay_module, "BATCH_MESSAGES", 10)
    conversations = [["Hi", str(number % 30)] for number in range(40)]
    path = write(jsonl(*(chat(*it) for it in conversations)))
    engines = [open_on_store({"recall": {"enabled": False}}) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda it: replay(it, path, user_id="u"), engines))
    assert sum(report.added for report in reports) == 80
    assert texts(engines[0]) == sorted(conversations)


def test_a_file_that_names_nobody_needs_a_user(engine, load):
    report = load(jsonl(chat("a"), chat("b"), chat("c", user_id="ann")), user_id=None)
    (problem,) = report.problems
    assert "pass --user" in problem
    assert (engine.users(), report.skipped) == (["ann"], {"conversation without a clear user": 2})


def test_the_given_user_overrides_one_person(engine, load):
    load(jsonl(chat("a", user_id="ann"), chat("b")))
    assert (engine.users(), texts(engine)) == (["u"], [["a"], ["b"]])


def test_several_people_are_pooled_only_on_request(engine, load):
    two_people = jsonl(chat("a", user_id="ann"), chat("b", user_id="bob"))
    load(two_people, user_id="bob")
    assert (texts(engine, "ann"), texts(engine, "bob")) == ([["a"]], [["b"]])
    assert "several users" in load(two_people).notes[0]
    assert texts(engine) == [["a"], ["b"]]


def test_each_conversation_can_be_its_own_user(engine, load):
    store = {"store": {"ann": chat("a")["messages"], "bob": chat("b")["messages"]}}
    load(store, user_id=None, user_per_conversation=True)
    assert (texts(engine, "ann"), texts(engine, "bob")) == ([["a"]], [["b"]])


def test_no_model_is_called_until_asked(engine, load, make_memory_engine, scripted_llm):
    record = chat(*[f"My number {number} is " + "long " * 100 for number in range(40)])
    load(record)
    engine.flush()
    make_memory_engine().flush()
    assert scripted_llm.prompts == scripted_llm.background_prompts == []
    ids = [message.id for message in only_session(engine)]
    assert load(record, dry_run=True).distill_tokens > 4000

    assert load(record, distill=True).added == 0

    assert any("My number 0 is" in prompt for prompt in scripted_llm.background_prompts)
    assert engine.session("u", next(iter(sessions(engine)))).summaries()
    assert [message.id for message in only_session(engine)] == ids
    assert load(record, dry_run=True).distill_tokens == 0


def test_distilling_without_a_model_stores_nothing(write):
    with create_engine({"store": {"type": "simple"}, "recall": {"enabled": False}}) as engine:
        with pytest.raises(ModelError):
            replay(engine, write(chat("Hi")), user_id="u", distill=True)
        assert engine.users() == []


def test_a_dry_run_stores_nothing(engine, load):
    assert load(chat("a", "b"), dry_run=True).added == 2
    assert engine.users() == []


def test_an_export_is_restored(engine, load):
    session = engine.session("ann", "s")
    session.chat("Hi")
    session.state["step"] = 2
    export = engine.export("ann")
    engine.erase("ann")
    assert (load(export, None, dry_run=True).added, engine.users()) == (2, [])
    report = load(export, user_id=None, actor="clerk")
    assert [it.actor for it in engine.audit("ann") if it.action == "restore"] == ["clerk"]
    assert (report.added, report.user_messages, session.state["step"]) == (2, 1, 2)
    assert load(export, user_id=None).already_stored == 2


@pytest.mark.parametrize("version", [1, 2])
def test_a_tenant_gets_what_is_replayed_on_it(engine, write, version):
    engine.add(chat("From an export")["messages"], "bo")
    export = engine.export("bo") | {"llamamem_export": version}
    engine.erase("bo")
    path = write(jsonl(chat("Hi", user_id="ann"), {"memory": "Rows", "user_id": "ann"}, export))
    bank = engine.tenant("bank")
    assert [replay(bank, path).added for _ in range(2)] == [2, 0]
    assert (texts(bank, "ann"), texts(bank, "bo")) == ([["Hi"]], [["From an export"]])
    assert [fact.text for fact in bank.facts("ann")] == ["Rows"]
    assert engine.users() == engine.tenant("other").users() == []


def test_an_imported_session_can_be_continued_and_recalled(make_memory_engine, write, scripted_llm):
    engine = make_memory_engine()
    record = chat("My deductible is $750", id="s")
    record["messages"].append({"role": "assistant", "function_call": {"name": "save"}})
    replay(engine, write(record), user_id="u")
    for session_id in ("s", "new"):
        engine.session("u", session_id).chat("What is my deductible?")
        assert "$750" in scripted_llm.prompts[-1]


@WITH_AND_WITHOUT_ID
def test_a_bad_message_does_not_join_two_conversations(engine, load, fields):
    load(chat("Hi", "one", "two", **fields))
    other = chat("Hi", "bad", "other", **fields)
    other["messages"][1]["role"] = "boss"
    assert [load(other).added for _ in range(2)] == [2, 0]
    assert texts(engine) == [["Hi", "one", "two"], ["Hi", "other"]]


def test_conversations_that_share_an_id_never_become_one_user(engine, load):
    options = {"user_id": None, "user_per_conversation": True}
    load(chat("I am Ann", id=1), **options)
    (problem,) = load(chat("I am Bob", id=1), **options).problems
    assert "another conversation has the id '1'" in problem
    assert load(chat("I am Ann", "Hi", id=1), **options).added == 1
    assert texts(engine, "1") == [["I am Ann", "Hi"]]


def test_the_note_about_pooled_users_comes_first(load):
    late = [{"role": "user", "content": "c", "chat_id": 1, "time": f"2025-01-0{n}"} for n in "213"]
    named = [{"role": "user", "content": "d", "user_id": it, "chat_id": it} for it in "xy"]
    first, second = load(jsonl(*late, *named)).notes[:2]
    assert "several users" in first and "order of their times" in second
