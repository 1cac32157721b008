"""Explain, export, erase, rewind, fork and expiry, on every store."""

import json
import threading
import time

import pytest

from llamamem import InputError
from llamamem.stores.contract import Write
from llamamem.testing import ScriptedLLM, call
from tests.helpers import deductible_facts, run_python, stored_users, texts, turns, user
from tests.servers import wait_until

SMALL = {"window": {"token_limit": 200}}


@pytest.fixture
def scripted_llm():
    return ScriptedLLM(background=deductible_facts)


def look_up() -> str:
    return "policy P-77"


def fill(engine, llm, user_id="alexandria"):
    """Something in every layer."""
    old = engine.session(user_id, "old")
    old.chat("My deductible is $500 on the zeppelin")
    engine.add(turns(20), user_id, "old")
    old.state["customer"] = "C-zeppelin"
    engine.add_fact(user_id, "The user is allergic to quinces", standing=True)
    engine.flush()
    llm.say(call("look_up"))
    return engine.session(user_id, "new").chat("What is my deductible?", turn_id="t1")


def test_a_past_turn_is_explained_as_its_reply_was(open_on_store, scripted_llm):
    engine = open_on_store({**SMALL, "recall": {"token_limit": 150}}, tools=[look_up])
    fill(engine, scripted_llm)
    reply = engine.session("alexandria", "old").chat("Was question 2 about my deductible?")
    live, past = reply.explanation, open_on_store().session("alexandria", "old").explain()

    def items(hits):
        return [(h.kind, h.text, h.session_id, h.tokens, round(h.score, 3)) for h in hits]

    assert live.summary and live.recalled.missed
    assert {"fact", "message"} <= {hit.kind for hit in live.recalled.hits}
    assert (past.tokens, past.summary, past.turns) == (live.tokens, live.summary, live.turns)
    assert items(past.recalled.hits) == items(live.recalled.hits)
    assert items(past.recalled.missed) == items(live.recalled.missed)
    assert live.messages == scripted_llm.prompts[-1].messages
    assert scripted_llm.prompts[-1].tokens == pytest.approx(sum(live.tokens.values()) - 10, abs=4)


def test_an_export_restores_whole_into_another_store(
    open_on_store, make_memory_engine, scripted_llm
):
    source, target = make_memory_engine(SMALL, tools=[look_up]), open_on_store(SMALL)
    fill(source, scripted_llm)
    source.flush()
    data = source.export("alexandria")
    assert [target.restore(json.loads(json.dumps(data))) for _ in range(2)] == [46, 0]
    assert target.export("alexandria") == data
    assert all(
        data["sessions"][1][key] for key in ("state", "summaries", "fact_batches", "prompts")
    )
    assert target.facts("alexandria") == source.facts("alexandria") != []
    assert "zeppelin" in target.search("zeppelin", "alexandria")[0].text
    assert target.session("alexandria", "new").explain("t1").recalled.hits


def test_a_bad_or_clashing_export_changes_nothing(memory_engine):
    memory_engine.add([user("one")], "a")
    data = memory_engine.export("a")
    memory_engine.add([user("other")], "b")
    with pytest.raises(InputError, match="holds other messages"):
        memory_engine.restore(data, "b")
    with pytest.raises(InputError, match="llamamem_export"):
        memory_engine.restore({**data, "llamamem_export": 3}, "c")
    with pytest.raises(InputError, match="twice"):
        memory_engine.restore({**data, "sessions": data["sessions"] * 2}, "c")
    data["sessions"][0]["messages"][0]["timestamp"] = "2024-01-01T00:00:00"
    with pytest.raises(InputError, match="time zone"):
        memory_engine.restore(data, "c")
    data["sessions"][0]["messages"][0]["blocks"] = [{"block_type": "text"}]
    with pytest.raises(InputError, match="damaged block"):
        memory_engine.restore(data, "c")
    assert memory_engine.users() == ["a", "b"]


def test_a_later_export_brings_its_state_and_an_earlier_one_does_not(
    open_on_store, make_memory_engine
):
    source, target = make_memory_engine(), open_on_store()
    session, exports = source.session("a"), []
    for step in (1, 2):
        session.chat("Next")
        session.state["step"] = step
        exports.append(source.export("a"))
    assert [target.restore(data) for data in (*exports, exports[0])] == [2, 2, 0]
    assert target.session("a").state["step"] == 2


def test_a_restore_keeps_no_text_of_a_fact_that_either_side_removed(
    open_on_store, make_memory_engine
):
    source, target = make_memory_engine(), open_on_store()
    source.add([user("My deductible is $500")], "a")
    source.add_fact("a", "The user is allergic to quinces")
    source.flush()
    before = source.export("a")
    target.restore(before)
    for fact in source.facts("a"):
        source.remove_fact("a", fact.id)
    after = source.export("a")
    target.restore(after)
    source.restore(before)
    assert len(before["facts"]) == 2
    assert source.export("a") == target.export("a") == after


def test_any_id_that_can_be_stored_can_be_exported(memory_engine):
    memory_engine.add([user("one")], "\ud83d", "\udc80")
    data = memory_engine.export("\ud83d")
    memory_engine.erase("\ud83d")
    assert memory_engine.restore(json.loads(json.dumps(data))) == 1
    assert texts(memory_engine.session("\ud83d", "\udc80").chat_history) == ["one"]


def test_the_command_does_not_claim_to_have_erased_a_stranger(workplace):
    done = run_python("-m", "llamamem", "erase", "--user", "dnaa", "--yes")
    assert done.stdout.startswith("Nothing is held on the user 'dnaa'")


def test_erasing_a_user_reaches_every_layer_and_engine(open_on_store, scripted_llm):
    engine, other = open_on_store(SMALL, tools=[look_up]), open_on_store(SMALL)
    for user_id in ("alexandria", "bo"):
        fill(engine, scripted_llm, user_id)
    engine.flush()
    assert other.search("zeppelin", "alexandria")
    untouched = engine.export("bo")
    receipt = engine.erase("alexandria")
    assert (receipt.sessions, receipt.messages, receipt.state_keys) == (2, 46, 1)
    assert (receipt.facts, receipt.prompts) == (2, 2)
    assert receipt.summaries > 0
    for each in (engine, other):
        assert each.users() == ["bo"]
        assert each.search("zeppelin", "alexandria") == each.facts("alexandria") == []
        assert len(each.session("alexandria", "old").preview("zeppelin").messages) == 2
    assert engine.export("bo") == untouched
    wait_until(lambda: not engine.recall.purge_pending)


def test_erasing_a_session_leaves_no_text_in_other_records(open_on_store, scripted_llm):
    engine = open_on_store(SMALL, tools=[look_up])
    assert "zeppelin" in fill(engine, scripted_llm).explanation.recalled.text
    assert engine.erase("alexandria", "old").sessions == 1
    held = json.dumps(engine.export("alexandria"))
    assert "zeppelin" not in held and "$500" not in held and '"old"' not in held
    explained = engine.session("alexandria", "new").explain()
    assert "[since removed]" in [hit.text for hit in explained.recalled.hits]
    assert "quinces" in held and "policy P-77" in held


def test_a_damaged_record_does_not_prevent_erasure(memory_engine):
    memory_engine.add([user("Hi")], "a", "other")
    memory_engine.store.commit("a", [Write("messages:s", [b"{bad"]), Write("state:s", [b"{bad"])])
    assert memory_engine.erase("a").messages == 2
    assert memory_engine.users() == []


FIND_BYTES = """
import contextlib, os, pathlib, sys
found = set()
for folder, _, names in os.walk(sys.argv[1]):
    for path in [pathlib.Path(folder, name) for name in names]:
        with contextlib.suppress(FileNotFoundError):  # The index is being rebuilt.
            data = bytes(path) + path.read_bytes()
            found |= {word for word in sys.argv[2:] if word.encode() in data}
print(*[word in found for word in sys.argv[2:]])
"""


def test_no_byte_of_an_erased_user_stays_in_the_folder(make_memory_engine, scripted_llm):
    engine = make_memory_engine(SMALL, tools=[look_up])
    fill(engine, scripted_llm)
    engine.add([user("still here")], "bo")
    make_memory_engine().search("zeppelin", "alexandria")

    def found():
        words = ("alexandria", "zeppelin", "quinces", "still here")
        return run_python("-c", FIND_BYTES, engine.store.path, *words).stdout.split()

    assert found() == ["True"] * 4
    engine.erase("alexandria")
    assert found() == ["False", "False", "False", "True"]


def test_rewound_text_leaves_the_files_though_its_engine_closes_at_once(make_memory_engine):
    stays_open, engine = make_memory_engine(), make_memory_engine()
    engine.session("a").chat("About the zeppelin")
    engine.session("a").rewind()
    engine.close()
    assert run_python("-c", FIND_BYTES, stays_open.store.path, "zeppelin").stdout == "False\n"


def test_an_erasure_during_a_slow_summary_brings_nothing_back(open_on_store):
    asked, erased = threading.Event(), threading.Event()

    def slow(prompt):
        asked.set()
        erased.wait(20)
        return deductible_facts(prompt)

    engine = open_on_store(SMALL, llm=ScriptedLLM(background=slow))
    engine.add([user("My deductible is $500"), *turns(20)], "a")
    assert asked.wait(20)
    engine.erase("a")
    erased.set()
    engine.flush()
    assert engine.users() == []


def test_rewind_makes_a_superseded_fact_current_again(open_on_store):
    engine = open_on_store(SMALL)
    session = engine.session("a")
    session.chat("My deductible is $500")
    session.chat("Sorry, my deductible is $750", turn_id="t2")
    engine.add(turns(20), "a")
    engine.flush()
    assert [fact.quote for fact in engine.facts("a")] == ["deductible is $750"]
    assert len(session.rewind(21)) == 42
    assert [fact.quote for fact in engine.facts("a", history=True)] == ["deductible is $500"]
    assert "750" not in json.dumps([hit.text for hit in engine.search("deductible $750", "a", 50)])
    (held,) = engine.export("a")["sessions"]
    assert (len(held["messages"]), len(held["prompts"]), held["summaries"]) == (2, 1, [])
    session.chat("Something else", turn_id="t2")
    assert len(session.rewind(9)) == 4
    assert engine.users() == []


def test_a_fork_branches_and_its_shared_turns_are_shown_once(open_on_store):
    engine = open_on_store()
    main = engine.session("a", "main")
    main.chat("My deductible is $500")
    main.state["step"] = 1
    engine.flush()
    branch = main.fork("branch")
    branch.state["step"] += 1
    assert "recalled_memory" not in "".join(texts(branch.preview("My deductible?").messages))
    branch.chat("Only here")
    assert (len(main.chat_history), len(branch.chat_history), main.state["step"]) == (2, 4, 1)
    assert engine.session("a", "new").preview("deductible").recalled.text.count("My deduct") == 1
    assert len(engine.search("deductible", "a", kind="fact")) == len(engine.facts("a")) == 1
    with pytest.raises(InputError, match="exists"):
        main.fork("branch")


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock on."""

    def skip(seconds):
        now = time.time
        monkeypatch.setattr(time, "time", lambda: now() + seconds)

    return skip


@pytest.mark.parametrize(
    "look",
    [
        lambda engine: engine.search("deductible", "a", 50),
        lambda engine: engine.facts("a"),
        lambda engine: engine.session("a", "idle").chat_history,
        lambda engine: engine.session("a", "idle").state,
        lambda engine: engine.session("a", "new").preview("My deductible?").recalled,
        lambda engine: engine.export("a"),
    ],
    ids=["search", "facts", "history", "state", "prompt", "export"],
)
def test_idle_sessions_expire_with_what_was_derived(open_on_store, wait, look):
    engine = open_on_store({"store": {"ttl": "1h"}})
    for session_id, text in [("idle", "My deductible is $500"), ("busy", "Hello")]:
        engine.session("a", session_id).chat(text)
    engine.session("a", "idle").state["deductible"] = "$500"
    wait(3000)
    engine.flush()  # Background work must not keep a session alive.
    engine.session("a", "busy").chat("Hello again")
    assert "$500" in repr(look(engine))
    wait(1000)
    assert "$500" not in repr(look(engine))
    assert [(info.session_id, info.messages) for info in engine.sessions("a")] == [("busy", 4)]


def test_a_turn_during_which_its_session_expires_is_kept(make_memory_engine, scripted_llm, wait):
    session = make_memory_engine({"store": {"ttl": "1h"}}).session("a")
    session.chat("Long ago")
    scripted_llm.say(lambda _: wait(4000) or "Welcome back")
    session.chat("Hello")
    assert texts(session.chat_history) == ["Hello", "Welcome back"]


def test_expiry_needs_no_visit(open_on_store):
    engine = open_on_store({"store": {"ttl": 0.3}})
    engine.add([user("Hello")], "a")
    assert stored_users(engine.store) == ["a"]
    wait_until(lambda: not stored_users(engine.store))
