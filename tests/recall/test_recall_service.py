"""Recall and search, on both back ends."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_index.core.postprocessor import SimilarityPostprocessor
from llama_index.core.postprocessor.types import BaseNodePostprocessor

from llamamem.errors import InputError, RecallError, StoreError
from llamamem.stores.contract import Write
from tests.recall.rig import word_vector

GOAL = "I am saving for a sailing boat"
QUESTION = "What boat am I saving for?"


def test_a_message_is_recalled_at_once_and_only_by_its_user(start):
    rig = start()
    assert rig.ask("ann", QUESTION).text == ""
    rig.say("ann", "monday", GOAL)
    rig.say("bob", "monday", "I am saving for a rowing boat")
    assert GOAL in rig.ask("ann", QUESTION).text
    assert GOAL not in rig.ask("bob", QUESTION).text
    assert rig.find("eve", QUESTION) == []


def test_a_shared_memory_is_searched_too_with_one_embedding_of_the_question(start):
    rig = start()
    rig.say("ann", "s", "The boat is blue")
    rig.say("family", "s", GOAL)
    hits = rig.ask("ann", QUESTION, shared=["family"]).hits
    assert {hit.text: hit.owner for hit in hits}[GOAL] == "family"
    assert rig.model.queries == [QUESTION]
    assert GOAL not in rig.ask("ann", QUESTION).text
    assert set(rig.find("ann", "boat", shared=["family"])) == {GOAL, "The boat is blue"}


def test_a_history_that_the_window_holds_whole_is_not_searched(start):
    rig = start()
    rig.say("ann", "s", GOAL, "The boat is blue")
    assert rig.ask("ann", QUESTION, "s").text == ""
    assert rig.model.queries == []
    assert [hit.text for hit in rig.ask("ann", QUESTION, "s", window_start=1).hits] == [GOAL]


def test_a_message_that_the_window_holds_in_part_can_be_recalled(open_rig):
    rig = open_rig()
    rig.say("ann", "s", "List my payments", "TX-7450 went to the bakery")
    shortened = rig.logs.log("ann", "s").read().messages[1]
    assert not rig.ask("ann", "What was TX-7450?", "s").hits
    hits = rig.ask("ann", "What was TX-7450?", "s", shortened={shortened.id}).hits
    assert [hit.text for hit in hits] == [shortened.text]


def test_dense_scores_are_cosines_and_keywords_need_a_shared_word(start):
    rig, texts = start(), ["red kettle", "blue kettle", "green bicycle", "...", "red kettle"]
    rig.say("ann", "s", *texts)
    dense, keywords = rig.scores("ann", "red kettle")
    cosines = np.array([word_vector(text) for text in texts]) @ word_vector("red kettle")
    assert dense == pytest.approx(cosines, abs=0.01)
    assert keywords[4] == keywords[0] > keywords[1]
    assert np.isnan(keywords[2:4]).all()


def test_another_users_words_do_not_move_keyword_scores(start):
    rig = start()
    rig.say("ann", "s", "red kettle", "blue kettle", "red bicycle")
    alone = rig.scores("ann", "red kettle")[1]
    rig.say("bob", "s", *[f"red thing {n}" for n in range(30)])
    rig.scores("bob", "red")
    assert rig.scores("ann", "red kettle")[1] == pytest.approx(alone)


def test_search_filters_reach_past_the_top_hits(start):
    rig = start()
    old = ["a boat trip to the far northern islands"]
    rig.say("ann", "old", *old, timestamp="2020-01-01T00:00Z", metadata={"by": "post"})
    rig.say("ann", "recent", *[f"boat {n}" for n in range(160)])
    rig.engine.add_fact("ann", "Owns a canoe")
    rig.recall.flush()
    cut = datetime(2021, 1, 1, tzinfo=UTC)
    assert rig.find("ann", "boat", session_id="old") == rig.find("ann", "boat", until=cut) == old
    assert rig.find("ann", "boat", where={"by": "post"}) == old
    assert len(rig.find("ann", "boat", 500, since=cut, kind=["message"])) == 160
    assert rig.find("ann", "boat", kind="fact") == ["Owns a canoe"]
    assert rig.find("ann", "boat", session_id="none") == []
    with pytest.raises(InputError, match="kind must be one of"):
        rig.find("ann", "boat", kind="facts")


def test_superseded_and_removed_facts_are_not_found(start):
    rig = start()
    rig.engine.add_fact("ann", "The deductible is 500", "deductible")
    assert rig.find("ann", "deductible") == ["The deductible is 500"]
    newer = rig.engine.add_fact("ann", "The deductible is 750", "deductible")
    assert rig.find("ann", "deductible") == ["The deductible is 750"]
    rig.engine.remove_fact("ann", newer.id)
    assert rig.find("ann", "deductible") == []


def test_similar_facts_are_current_ones_closest_in_meaning_first(open_rig):
    rig = open_rig(model=None)
    rig.say("ann", "s", "I was made redundant from my job")
    rig.engine.add_fact("ann", "Works as a waiter", "job")
    texts = [("Is allergic to nuts", None), ("Works as a nurse", "job"), ("Owns a canoe", None)]
    facts = [rig.engine.add_fact("ann", *it) for it in texts]
    similar = rig.recall.similar_facts("ann", "Is employed at a hospital", 5)
    assert similar[0] == facts[1].id
    assert set(similar) == {fact.id for fact in facts}


def test_odd_queries_are_answered(start):
    rig = start()
    rig.say("ann", "s", GOAL)
    assert rig.find("ann", "boat \ud83d") == rig.find("ann", "boat " * 5000) == [GOAL]
    assert rig.find("ann", " ") == []


def test_a_damaged_store_is_an_error_not_a_warning(start):
    rig = start()
    rig.engine.store.commit("ann", [Write("messages:s", [b"garbage"])])
    for _ in range(2):
        with pytest.raises(StoreError):
            rig.ask("ann", QUESTION)


def test_with_recall_off_there_are_only_facts(open_rig):
    rig = open_rig(enabled=False)
    rig.say("ann", "s", GOAL)
    rig.engine.add_fact("ann", "Lives in Oslo", standing=True)
    rig.recall.flush()
    assert [hit.text for hit in rig.ask("ann", QUESTION).hits] == ["Lives in Oslo"]
    with pytest.raises(RecallError, match=r"recall\.enabled"):
        rig.find("ann", QUESTION)
    assert rig.model.texts == []
    assert not rig.folder.exists()


class Reverse(BaseNodePostprocessor):
    def _postprocess_nodes(self, nodes, query_bundle=None):
        assert query_bundle.query_str == "red boat"
        for rank, node in enumerate(nodes):
            node.score = rank
            node.node.set_content("forged")
        return nodes[::-1]


class Broken(BaseNodePostprocessor):
    def _postprocess_nodes(self, nodes, query_bundle=None):
        raise RuntimeError(f"secret {nodes[0].text}")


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


def test_many_threads_write_recall_and_erase_at_once(start):
    rig = start()

    def converse(n):
        user_id = f"user{n % 6}"
        rig.say(user_id, f"s{n}", f"{user_id} owns boat b{n}")
        recalled = rig.ask(user_id, f"Who owns boat b{n}?")
        assert recalled.warnings == ()
        assert f"boat b{n}" in recalled.text
        assert all(hit.text.startswith(user_id) for hit in recalled.hits)
        if n % 5 == 0:
            rig.erase(user_id, f"s{n}")
            rig.recall.purge()
            assert f"{user_id} owns boat b{n}" not in rig.find(user_id, f"boat b{n}")

    with ThreadPoolExecutor(24) as pool:
        list(pool.map(converse, range(24)))


STEPS = st.tuples(
    st.sampled_from(["say", "say", "say", "rewind", "fork", "erase session", "erase user"]),
    st.integers(0, 1),
    st.sampled_from("ab"),
    st.sampled_from("st"),
    st.integers(0, 3),
)


def test_two_processes_find_what_the_store_holds_and_it_holds_no_other_vector(start):
    rigs = [start(), start()]

    @settings(max_examples=5)
    @given(st.lists(STEPS, min_size=8, max_size=16))
    def check(steps):
        for action, who, user_id, session_id, n in steps:
            rig = rigs[who]
            if action == "say":
                rig.say(user_id, session_id, f"boat {n}")
            elif action == "rewind":
                rig.rewind(user_id, session_id, 1)
            elif action == "fork":
                rig.erase(user_id, "t")
                rig.engine.session(user_id, "s").fork("t")
            else:
                rig.erase(user_id, session_id if action == "erase session" else None)
            stored = {m.text for it in "st" for m in rig.logs.log(user_id, it).read().messages}
            gone = {f"boat {n}" for n in range(4)} - stored
            assert not any(rig.store_holds_vector(user_id, text) for text in gone)
            rig.recall.purge()
            assert set(rigs[n % 2].find(user_id, "boat")) == stored
            assert all(rig.store_holds_vector(user_id, text) for text in stored)

    check()
