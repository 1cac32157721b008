"""Recall, search and catching up, on both back ends."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from llama_index.core.postprocessor import SimilarityPostprocessor
from llama_index.core.postprocessor.types import BaseNodePostprocessor

from llamamem.distill.factbook import FactBook
from llamamem.errors import InputError, RecallError, StoreError
from llamamem.recall import indexer, reader
from llamamem.recall.embedding import PROBE
from llamamem.recall.history import History
from llamamem.stores.contract import Write
from tests.recall.rig import SIZE, Words, eventually

GOAL = "I am saving for a sailing boat"
QUESTION = "What boat am I saving for?"


def embedded(rig):
    return [text for text in rig.model.texts if text != PROBE]


def refuse(text):
    raise RuntimeError(f"secret {text}")


def test_a_message_is_recalled_at_once_and_only_by_its_user(start):
    rig = start()
    assert rig.ask("ann", QUESTION).text == ""
    rig.say("ann", "monday", GOAL)
    rig.say("bob", "monday", "I am saving for a rowing boat")
    assert GOAL in rig.ask("ann", QUESTION).text
    assert GOAL not in rig.ask("bob", QUESTION).text
    assert rig.find("eve", QUESTION) == []


def test_the_window_is_neither_embedded_nor_repeated(start):
    rig = start()
    rig.say("ann", "s", GOAL, "The boat is blue")
    assert rig.ask("ann", QUESTION, "s").text == ""
    assert rig.model.texts == rig.model.queries == []
    assert [hit.text for hit in rig.ask("ann", QUESTION, "s", window_start=1).hits] == [GOAL]
    assert embedded(rig) == [GOAL]
    assert rig.model.queries


def test_repeats_rewinds_and_restarts_embed_nothing_again(start):
    rig = start()
    rig.say("ann", "s", GOAL, GOAL, "The boat is blue")
    rig.recall.flush()
    rig.say("ann", "branch", GOAL)
    rig.rewind("ann", "s", 1)
    assert rig.find("ann", "blue boat") == [GOAL]
    assert sorted(embedded(rig)) == [GOAL, "The boat is blue"]
    rig.close()
    again = start()
    assert again.find("ann", QUESTION) == [GOAL]
    assert embedded(again) == []


@pytest.mark.parametrize("seed", [0, 1])
def test_another_model_of_the_same_name_and_size_is_noticed(start, seed):
    first = start()
    first.say("ann", "s", GOAL)
    first.recall.flush()
    first.close()
    second = start(model=lambda: Words(seed=seed))
    assert second.find("ann", QUESTION) == [GOAL]
    assert embedded(second) == [GOAL] * seed


def test_search_filters_reach_past_the_top_hits(start):
    rig = start()
    rig.say("ann", "old", "a boat trip to the far northern islands", timestamp="2020-01-01T00:00Z")
    rig.say("ann", "recent", *[f"boat {n}" for n in range(150)])
    FactBook(rig.repository).add("ann", "Owns a canoe")
    cut = datetime(2021, 1, 1, tzinfo=UTC)
    old = ["a boat trip to the far northern islands"]
    assert rig.find("ann", "boat", session_id="old") == rig.find("ann", "boat", until=cut) == old
    assert len(rig.find("ann", "boat", 500, since=cut, kind=["message"])) == 150
    assert rig.find("ann", "boat", kind="fact") == ["Owns a canoe"]
    assert rig.find("ann", "boat", session_id="none") == []
    with pytest.raises(InputError, match="kind must be one of"):
        rig.find("ann", "boat", kind="facts")


def test_superseded_and_removed_facts_are_not_found(start):
    rig = start()
    facts = FactBook(rig.repository)
    facts.add("ann", "The deductible is 500", "deductible")
    assert rig.find("ann", "deductible") == ["The deductible is 500"]
    newer = facts.add("ann", "The deductible is 750", "deductible")
    assert rig.find("ann", "deductible") == ["The deductible is 750"]
    assert not rig.recall.purge_pending
    facts.remove("ann", newer.id)
    assert rig.find("ann", "deductible") == []


def test_inspect_gives_raw_scores_by_row(open_rig):
    rig = open_rig()
    rig.say("ann", "s", "red kettle", GOAL)
    dense, _ = rig.recall.inspect("ann", lambda table, search: search(GOAL, None))
    assert dense[0] < dense[1] == pytest.approx(1, abs=0.002)
    assert rig.recall.inspect("eve", lambda table, search: len(search(GOAL, None)[0])) == 0


def test_odd_queries_are_answered(start):
    rig = start()
    rig.say("ann", "s", GOAL)
    assert rig.find("ann", "boat \ud83d") == rig.find("ann", "boat " * 50_000) == [GOAL]
    assert rig.find("ann", " ") == []


def test_noticed_text_is_indexed_in_the_background_newest_first(start):
    rig = start()
    rig.say("ann", "b", "older", timestamp="2020-01-01T00:00Z")
    rig.say("ann", "a", "newer")
    rig.recall.notice("ann")
    eventually(lambda: len(embedded(rig)) == 2)
    assert embedded(rig) == ["newer", "older"]


def test_a_reply_does_not_outwait_a_backlog_and_says_so(start):
    go_on = threading.Event()
    rig = start(timeout=1)
    rig.say("ann", "s", GOAL)
    rig.recall.flush()
    rig.model.hook = lambda text: text == "slow boat" and go_on.wait(60) and None
    rig.say("ann", "s", "slow boat")
    early = rig.ask("ann", QUESTION)
    assert GOAL in early.text
    assert early.warnings == (reader.BACKLOG,)
    go_on.set()
    rig.recall.flush()
    assert rig.ask("ann", QUESTION).warnings == ()


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (refuse, "RuntimeError"),
        (lambda text: [float("nan")] * SIZE, "NaN"),
        (lambda text: [1.0, 2.0], "wrong size"),
    ],
)
def test_a_failing_embedder_leaves_facts_and_a_warning_then_recovers(start, caplog, hook, cause):
    rig = start()
    FactBook(rig.repository).add("ann", "Is allergic to nuts", standing=True)
    rig.recall.flush()
    rig.say("ann", "s", GOAL)
    rig.model.hook = hook
    recalled = rig.ask("ann", QUESTION)
    assert [hit.text for hit in recalled.hits] == ["Is allergic to nuts"]
    assert cause in recalled.warnings[0]
    assert cause in caplog.text
    assert "secret" not in caplog.text + recalled.warnings[0]
    with pytest.raises(RecallError, match=cause):
        rig.recall.flush()
    rig.model.hook = None
    rig.recall.flush()
    assert GOAL in rig.ask("ann", QUESTION).text


def test_a_hanging_embedder_holds_up_one_reply_only(open_rig):
    go_on = threading.Event()
    rig = open_rig(timeout=0.2)
    rig.say("ann", "s", GOAL)
    rig.recall.flush()
    rig.model.hook = lambda text: go_on.wait(60) and None
    for _ in range(3):
        assert "recall.timeout" in rig.ask("ann", QUESTION).warnings[0]
    assert len(rig.model.queries) == 1
    go_on.set()


def test_a_damaged_store_is_an_error_not_a_warning(start):
    rig = start()
    rig.store.commit("ann", [Write("messages:s", [b"garbage"]), Write("journal", [b"messages:s"])])
    for _ in range(2):
        with pytest.raises(StoreError):
            rig.ask("ann", QUESTION)


def test_with_recall_off_there_are_only_facts(open_rig):
    rig = open_rig(enabled=False)
    rig.say("ann", "s", GOAL)
    FactBook(rig.repository).add("ann", "Lives in Oslo")
    rig.recall.notice("ann")
    rig.recall.flush()
    assert [hit.text for hit in rig.ask("ann", QUESTION).hits] == ["Lives in Oslo"]
    with pytest.raises(RecallError, match=r"recall\.enabled"):
        rig.find("ann", QUESTION)
    assert rig.model.texts == []
    assert not rig.folder.exists()


def test_reindex_embeds_everything_again_with_progress(start):
    rig = start()
    for user_id in ("ann", "bob"):
        rig.say(user_id, "s", *[f"note {n}" for n in range(40)])
    rig.recall.flush()
    steps = []
    assert rig.recall.reindex(lambda *step: steps.append(step)) == 80
    assert len(embedded(rig)) == 160
    assert steps == sorted(steps)
    assert (steps[0], steps[-1]) == ((0, 80), (80, 80))
    assert rig.find("bob", "note 7", 1) == ["note 7"]
    rig.say("bob", "s", "one more")
    rig.recall.flush(lambda *step: steps.append(step))
    assert steps[-1] == (1, 1)


class Reverse(BaseNodePostprocessor):
    def _postprocess_nodes(self, nodes, query_bundle=None):
        assert query_bundle.query_str == "red boat"
        for rank, node in enumerate(nodes):
            node.score = rank
            node.node.set_content("forged")
        return nodes[::-1]


class Broken(BaseNodePostprocessor):
    def _postprocess_nodes(self, nodes, query_bundle=None):
        refuse(nodes[0].text)


@pytest.mark.parametrize(
    ("postprocessor", "expected"),
    [(Reverse(), ["blue boat", "red boat"]), (SimilarityPostprocessor(similarity_cutoff=1e6), [])],
)
def test_postprocessors_reorder_and_drop_but_cannot_rewrite(open_rig, postprocessor, expected):
    rig = open_rig(postprocessors=[postprocessor])
    rig.say("ann", "a", "red boat")
    rig.say("ann", "b", "blue boat")
    assert rig.find("ann", "red boat") == expected


def test_a_failing_postprocessor_costs_a_reply_only_the_reranking(open_rig):
    rig = open_rig(postprocessors=[Broken()])
    rig.say("ann", "s", GOAL)
    recalled = rig.ask("ann", QUESTION)
    assert GOAL in recalled.text
    assert recalled.warnings == ("the postprocessor Broken failed: RuntimeError",)


def test_the_cache_of_histories_is_bounded_and_evicted_users_come_back(open_rig, monkeypatch):
    monkeypatch.setattr(indexer, "CACHED_PASSAGES", 4 * indexer.USER_WEIGHT)
    rig = open_rig()
    for n in [*range(10), 0]:
        rig.say(f"user {n}", "s", f"boat {n}")
        assert rig.find(f"user {n}", "boat") == [f"boat {n}"]
    assert len(rig.recall._indexer.histories.keys()) < 4
    assert len(embedded(rig)) == 10
    rig.say("user 1", "s", "unnoticed")
    loaded = []
    monkeypatch.setattr(indexer, "History", lambda *it: loaded.append(it[1]) or History(*it))
    rig.recall.flush()
    assert (loaded, embedded(rig)[10:]) == (["user 1"], ["unnoticed"])


def test_many_threads_write_recall_and_erase_at_once(start):
    rig = start(timeout=60)

    def converse(n):
        user_id = f"user{n % 8}"
        rig.say(user_id, f"s{n}", f"{user_id} owns boat b{n}")
        rig.recall.notice(user_id)
        recalled = rig.ask(user_id, f"Who owns boat b{n}?")
        assert recalled.warnings == ()
        assert f"boat b{n}" in recalled.text
        assert all(hit.text.startswith(user_id) for hit in recalled.hits)
        if n % 5 == 0:
            rig.erase(user_id, f"s{n}")
            rig.recall.purge()
            assert f"{user_id} owns boat b{n}" not in rig.find(user_id, f"boat b{n}")

    with ThreadPoolExecutor(40) as pool:
        list(pool.map(converse, range(40)))


STEPS = st.tuples(
    st.sampled_from(["say", "say", "say", "rewind", "erase session", "erase user", "flush"]),
    st.integers(0, 1),
    st.sampled_from("ab"),
    st.sampled_from("st"),
    st.integers(0, 3),
)


def test_two_processes_always_find_exactly_what_the_store_holds(start):
    rigs = [start(), start()]

    @settings(derandomize=True, max_examples=8, deadline=None, suppress_health_check=HealthCheck)
    @given(st.lists(STEPS, min_size=8, max_size=16))
    def check(steps):
        for action, who, user_id, session_id, n in steps:
            rig = rigs[who]
            if action == "say":
                rig.say(user_id, session_id, f"boat {n}")
            elif action == "rewind":
                rig.rewind(user_id, session_id, 1)
            elif action == "flush":
                rig.recall._upkeep.purge()
            else:
                rig.erase(user_id, session_id if action == "erase session" else None)
            stored = {m.text for it in "st" for m in rig.logs.log(user_id, it).read().messages}
            assert set(rigs[n % 2].find(user_id, "boat")) == stored

    check()


def test_a_message_that_the_window_holds_in_part_can_be_recalled(open_rig):
    rig = open_rig()
    rig.say("ann", "s", "List my payments")
    rig.say("ann", "s", "TX-7450 went to the bakery", role="tool", tool_call_id="1")
    window = rig.logs.log("ann", "s").read().messages
    asking = "ann", "s", "What was TX-7450?", window, 0
    assert not rig.recall.recall(*asking).hits
    assert [hit.text for hit in rig.recall.recall(*asking, {window[1].id}).hits] == [window[1].text]
