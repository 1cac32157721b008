"""A text is embedded once for all workers, and is found by its keywords until then."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from llamamem.errors import RecallError
from llamamem.recall import backlog, embedding, reader
from llamamem.recall.embedding import is_same_model
from llamamem.records.convert import to_message
from llamamem.repository.lists import MESSAGE_VECTORS, Change
from tests.recall.rig import SIZE, Words, eventually, word_vector

GOAL = "I am saving for a sailing boat"
QUESTION = "What boat am I saving for?"
POLICY = "My policy number is P-7741"
NOTES = [f"note {n} about the kettle" for n in range(200)]


@pytest.fixture
def no_background(monkeypatch):
    monkeypatch.setattr(backlog, "DELAY_SECONDS", 600)


@pytest.fixture
def gate():
    """Holds up embedding calls until it is set."""
    gate = threading.Event()
    yield gate
    gate.set()


def refuse(text):
    raise RuntimeError(f"secret {text}")


def test_a_worker_with_an_empty_disk_embeds_nothing_and_recalls_all(start):
    first = start()
    first.say("ann", "s", *NOTES, GOAL)
    first.engine.add_fact("ann", "Owns a canoe")
    first.engine.flush()
    second = start(index="another disk")
    recalled = second.ask("ann", QUESTION)
    assert GOAL in recalled.text
    assert recalled.warnings == ()
    assert second.scores("ann", "canoe")[0] == pytest.approx(
        first.scores("ann", "canoe")[0], nan_ok=True
    )
    assert second.model.texts == []


def test_four_workers_that_serve_one_user_share_the_embedding(open_rig):
    workers = [open_rig(index=f"disk {n}") for n in range(4)]
    workers[0].say("ann", "s", *NOTES)

    def serve(worker):
        worker.find("ann", "kettle")
        worker.recall.flush()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, workers))
    assert sorted(text for worker in workers for text in worker.model.texts) == sorted(NOTES)


def test_repeats_forks_rewinds_and_restarts_embed_nothing_again(start):
    rig = start()
    rig.say("ann", "s", GOAL, GOAL, "The boat is blue")
    rig.recall.flush()
    rig.say("ann", "other", GOAL)
    rig.engine.session("ann", "s").fork("branch")
    rig.rewind("ann", "s", 1)
    rig.erase("ann", "branch")
    assert rig.find("ann", "blue boat") == [GOAL]
    rig.erase("ann", "s")  # The vector was stored with this copy of the text.
    rig.recall.flush()
    assert sorted(rig.model.texts) == [GOAL, "The boat is blue"]
    again = start()
    assert again.find("ann", QUESTION) == [GOAL]
    assert again.model.texts == []


@pytest.mark.parametrize("seed", [0, 1])
def test_another_model_of_the_same_name_and_size_is_noticed(start, seed):
    first = start()
    first.say("ann", "s", GOAL)
    first.recall.flush()
    second = start(model=lambda: Words(seed=seed))
    for rig in (second, first):
        assert rig.scores("ann", GOAL)[0] == pytest.approx([1], abs=0.01)
    assert (first.model.texts, second.model.texts) == ([GOAL], [GOAL] * seed)


def test_a_fingerprint_allows_for_noise_but_not_for_another_model():
    def fingerprint(seed, noise_seed=0, noise=0.0):
        pairs = zip(word_vector("a", seed), word_vector("b", noise_seed), strict=True)
        vector = [value + noise * other for value, other in pairs]
        return embedding.LlamaIndexEmbedder(Words(hook=lambda text: vector)).fingerprint()

    assert all(is_same_model(fingerprint(n), fingerprint(n, n, 0.15)) for n in range(100))
    assert not any(is_same_model(fingerprint(n), fingerprint(n + 1)) for n in range(100))


def test_a_large_backlog_is_searched_by_keyword_at_once(start, no_background):
    rig = start(model=None)
    rig.say("ann", "s", POLICY, *NOTES)
    recalled = rig.ask("ann", "What is my policy number?")
    assert POLICY in recalled.text
    assert recalled.warnings == (reader.BACKLOG,)
    assert rig.find("ann", "policy number", 1) == [POLICY]
    assert not rig.repository.read("ann", MESSAGE_VECTORS.of("s")).records
    assert rig.recall.status().pending == 1
    rig.recall.flush()
    assert rig.recall.status().pending == 0
    assert rig.ask("ann", "What is my policy number?").warnings == ()


def test_text_without_a_vector_is_not_outranked_by_weaker_matches(open_rig, no_background):
    rig = open_rig()
    rig.say("ann", "old", *NOTES[:20], "the red kettle leaks", "a shiny red kettle", "it whistles")
    rig.recall.flush()
    rig.say("ann", "new", *NOTES[100:], newest := "the shiny red kettle whistles")
    assert rig.find("ann", newest, 1) == [newest]
    assert newest not in rig.model.texts


def test_a_reply_does_not_wait_for_a_turn_or_two_in_a_long_history(open_rig, no_background):
    rig = open_rig()
    rig.say("ann", "s", *NOTES)
    rig.recall.flush()
    rig.say("ann", "elsewhere", POLICY)
    recalled = rig.ask("ann", "What is my policy number?")
    assert POLICY in recalled.text
    assert (recalled.warnings, rig.model.texts.count(POLICY)) == ((), 0)
    assert rig.find("ann", "policy", 1) == [POLICY]
    assert rig.model.texts.count(POLICY) == 1


def test_new_text_is_embedded_in_the_background_newest_first(open_rig):
    rig = open_rig()
    rig.say("ann", "s", "older", "newer")
    eventually(lambda: rig.store_holds_vector("ann", "older"))
    assert rig.model.texts == ["newer", "older"]


def test_one_users_sessions_embed_their_questions_side_by_side(open_rig):
    rig, together = open_rig(), threading.Barrier(8, timeout=50)
    rig.say("ann", "past", GOAL)
    rig.recall.flush()
    rig.model.hook = lambda text: together.wait() is None
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda n: rig.ask("ann", QUESTION, f"s{n}"), range(8)))
    assert [(GOAL in it.text, it.warnings) for it in replies] == [(True, ())] * 8


def test_one_slow_call_costs_only_its_own_reply_the_search_by_meaning(open_rig, gate):
    rig = open_rig(wait=2)
    for user_id in ("ann", "bob"):
        rig.say(user_id, "s", GOAL)
    rig.recall.flush()
    rig.model.hook = lambda text: "slow" in text and gate.wait(60) and None
    slow = rig.ask("ann", "What slow boat am I saving for?")
    assert GOAL in slow.text
    assert "recall.wait" in slow.warnings[0]
    assert rig.ask("bob", QUESTION).warnings == ()


def test_a_hung_embedder_leaves_keywords_to_everyone_and_takes_few_threads(open_rig, gate):
    rig = open_rig(wait=0.1)
    rig.model.hook = lambda text: gate.wait(60) and None
    users = [f"user{n}" for n in range(30)]
    for user_id in users:
        rig.say(user_id, "s", GOAL)
    with ThreadPoolExecutor(30) as pool:
        replies = list(pool.map(lambda user_id: rig.ask(user_id, QUESTION), users))
    assert all(GOAL in reply.text for reply in replies)
    assert rig.find("user0", "boat") == [GOAL]
    threads = [it for it in threading.enumerate() if it.name == "llamamem embedding"]
    assert len(threads) <= embedding.TIMED_THREADS
    gate.set()


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        (refuse, "RuntimeError"),
        (lambda text: [float("nan")] * SIZE, "NaN"),
        (lambda text: [1.0, 2.0], "wrong size"),
    ],
)
def test_a_failing_embedder_leaves_keywords_and_shows_in_the_status(start, caplog, hook, cause):
    rig = start()
    rig.say("ann", "s", POLICY)
    rig.recall.flush()
    rig.model.hook = hook
    rig.say("ann", "s", GOAL)
    recalled = rig.ask("ann", QUESTION)
    assert GOAL in recalled.text
    assert cause in recalled.warnings[0]
    with pytest.raises(RecallError, match=cause):
        rig.recall.flush()
    status = rig.recall.status()
    assert (status.pending, cause in status.error) == (1, True)
    assert cause in caplog.text
    assert "secret" not in caplog.text + recalled.warnings[0] + status.error
    rig.model.hook = None
    rig.recall.flush()
    assert rig.recall.status() == backlog.IndexStatus()


@pytest.mark.parametrize("how", ["user", "session", "rewind", "edit", "expiry"])
def test_a_vector_leaves_the_store_in_the_commit_that_removes_its_text(open_rig, how, monkeypatch):
    rig = open_rig(store={"ttl": 1000})
    rig.say("ann", "s", GOAL, POLICY)
    rig.recall.flush()
    commit, outlived = rig.engine.store.commit, []

    def watched(user, writes):
        versions = commit(user, writes)
        if any(it.name == "messages:s" and it.keep is not None for it in writes):
            outlived.append(
                not any(it.name == "vectors:s" and it.keep is not None for it in writes)
            )
        return versions

    monkeypatch.setattr(type(rig.engine.store), "commit", lambda _, *given: watched(*given))
    if how == "rewind":
        rig.rewind("ann", "s", 1)
    elif how == "edit":
        old = (log := rig.logs.log("ann", "s")).read()
        edited = replace(to_message({"role": "user", "content": "Private"}), id=old.messages[1].id)
        log.rewrite(old, [old.messages[0], edited])
    elif how == "expiry":
        later = time.time() + 2000
        monkeypatch.setattr("time.time", lambda: later)
        assert rig.find("ann", "policy") == []
    else:
        rig.erase("ann", "s" if how == "session" else None)
    assert outlived == [False]
    assert not rig.store_holds_vector("ann", POLICY)
    assert rig.store_holds_vector("ann", GOAL) == (how in ("rewind", "edit"))


def test_a_removed_fact_takes_its_vector_along(open_rig, no_background):
    rig = open_rig()
    fact, _ = (rig.engine.add_fact("ann", text) for text in ("Has diabetes", "Owns a canoe"))
    rig.recall.flush()
    assert rig.store_holds_vector("ann", "Has diabetes")
    rig.engine.remove_fact("ann", fact.id)
    assert not rig.store_holds_vector("ann", "Has diabetes")
    rig.recall.flush()
    assert rig.store_holds_vector("ann", "Owns a canoe")
    assert len(rig.model.texts) == 2


@pytest.mark.parametrize("how", ["user", "rewind"])
def test_text_that_is_removed_while_it_is_embedded_gets_no_vector(open_rig, no_background, how):
    rig, other = open_rig(), open_rig()
    rig.say("ann", "s", GOAL, POLICY)
    commit = rig.repository.commit

    def remove_first(owner, *changes, **options):
        if any(it.list_id.kind is MESSAGE_VECTORS for it in changes):
            rig.repository.commit = commit
            other.erase("ann") if how == "user" else other.rewind("ann", "s", 1)
        return commit(owner, *changes, **options)

    rig.repository.commit = remove_first
    rig.recall.flush()
    assert POLICY in rig.model.texts
    assert not rig.store_holds_vector("ann", POLICY)
    assert rig.store_holds_vector("ann", GOAL) == (how == "rewind")
    assert rig.engine.users() == ["ann"] * (how == "rewind")


def test_vectors_are_small_and_stay_out_of_exports(open_rig, no_background):
    rig = open_rig(model=None)
    rig.say("ann", "s", *NOTES[:20])
    before = json.dumps(rig.engine.export("ann")["sessions"])
    rig.recall.flush()
    stored = rig.repository.read("ann", MESSAGE_VECTORS.of("s")).records
    assert 384 < sum(map(len, stored)) / 20 < 410
    assert json.dumps(rig.engine.export("ann")["sessions"]) == before


def test_reindex_embeds_everything_again_and_mends_damaged_vectors(start):
    rig = start()
    for user_id in ("ann", "bob"):
        rig.say(user_id, "s", *NOTES[:40])
    rig.recall.flush()
    rig.repository.commit("bob", Change(MESSAGE_VECTORS.of("s"), [b"garbage"]))
    steps = []
    assert rig.engine.reindex(lambda *step: steps.append(step)) == 80
    assert len(rig.model.texts) == 160
    assert steps == sorted(steps)
    assert steps[-1][0] == steps[-1][1]
    assert rig.find("bob", "note 7", 1) == [NOTES[7]]


@pytest.mark.parametrize("end", ["closes", "dies"])
def test_flush_finishes_what_another_process_left_and_visits_no_other_user(
    open_rig, no_background, monkeypatch, end
):
    monkeypatch.setattr(backlog, "NOTE_SECONDS", 600 if end == "closes" else 0.05)
    first = open_rig()
    first.say("bob", "s", POLICY)
    first.recall.flush()
    for user_id in ("ann", "eve"):
        first.say(user_id, "s", GOAL)
    second, noted = open_rig(), lambda: second.repository.pending_work.unembedded.members()[0]
    if end == "dies":
        eventually(lambda: len(noted()) == 2)
    second.erase("eve")
    if end == "closes":
        first.close()
    assert noted() == ["ann"]
    second.recall.flush()
    assert second.model.texts == [GOAL]
    assert "bob" not in second.recall._histories
    assert noted() == []


def test_after_a_change_of_model_flush_embeds_every_user(open_rig):
    first = open_rig()
    first.say("ann", "s", GOAL)
    first.recall.flush()
    second = open_rig(model=lambda: Words(model_name="another"))
    second.recall.flush()
    assert second.model.texts == [GOAL]
