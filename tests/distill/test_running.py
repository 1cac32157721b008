"""When the work runs, and what happens when the model, the store or the user gets in its way."""

import itertools
import json
import logging
import re
import threading
from contextlib import nullcontext, suppress

import pytest
from llama_index.core.llms import ChatMessage, ChatResponse
from msgspec.structs import replace

from llamamem import ModelError, StoreError, create_engine
from llamamem.distill import distiller
from llamamem.distill.asking import PAUSES
from llamamem.health import Status
from llamamem.records.convert import to_message
from llamamem.repository import leases
from llamamem.stores.simple import SimpleStore
from llamamem.testing import HttpError, ScriptedLLM, ScriptedServer
from tests.distill.kit import (
    FACTS_ONLY,
    SUMMARIES_ONLY,
    Slow,
    claims,
    deductibles,
    notes,
    texts,
    turn,
    turns,
    wait_for,
)

FIVE = "The user's deductible is $500."
SAID = turn("My deductible is $500")
BOTH = {**SUMMARIES_ONLY, "facts": {}}
EITHER = pytest.mark.parametrize(
    ("config", "reply", "records"),
    [(FACTS_ONLY, deductibles, "fact_batches"), (SUMMARIES_ONLY, notes(), "summaries")],
    ids=["facts", "summaries"],
)


def answer_both(prompt):
    return notes() if "New messages:" in prompt else deductibles(prompt)


def spans(engine, records):
    return [(r["start"], r["stop"]) for s in engine.export("ann")["sessions"] for r in s[records]]


def test_a_short_session_yields_facts_when_it_goes_idle(engine_with, monkeypatch):
    monkeypatch.setattr(distiller, "NOTICE_SECONDS", 0.01)
    engine = engine_with(deductibles, {**FACTS_ONLY, "facts": {"idle": 0.05}})
    engine.add(SAID, "ann")
    wait_for(lambda: texts(engine.facts("ann")) == [FIVE])


def test_a_long_session_is_worked_on_without_going_idle(engine_with, monkeypatch):
    monkeypatch.setattr(distiller, "NOTICE_SECONDS", 0.01)
    engine = engine_with(answer_both, BOTH)
    engine.add(SAID + turns(21), "ann")
    wait_for(lambda: len(spans(engine, "fact_batches")) == 2 and spans(engine, "summaries"))
    assert spans(engine, "fact_batches") == [(0, 20), (20, 40)]
    assert engine.status("ann").facts.pending == 1


def test_close_does_not_wait_and_the_next_start_carries_on(engine_with, monkeypatch):
    slow = Slow(deductibles)
    first = engine_with(slow)
    first.add(SAID, "ann")
    slow.during(first.distiller.flush, first.close)
    assert engine_with(deductibles).facts("ann") == []

    monkeypatch.setattr(distiller, "FIRST_SWEEP_SECONDS", 0)
    second = engine_with(deductibles, {**FACTS_ONLY, "facts": {"idle": 0.01}})
    wait_for(lambda: texts(second.facts("ann")) == [FIVE])


def test_flush_and_the_background_do_not_both_pay(engine_with, monkeypatch):
    monkeypatch.setattr(distiller, "NOTICE_SECONDS", 0.01)
    slow = Slow(deductibles)
    engine = engine_with(slow)
    engine.add(SAID + turns(9), "ann")
    assert slow.entered.wait(30)
    threading.Timer(0.05, slow.released.set).start()
    engine.flush()
    assert texts(engine.facts("ann")) == [FIVE]
    assert len(engine.llm.background_prompts) == 1


@EITHER
def test_an_engine_that_has_lost_its_claim_commits_nothing(
    open_on_store, monkeypatch, config, reply, records
):
    monkeypatch.setattr(leases, "BEAT_SECONDS", 3600)
    monkeypatch.setattr(leases, "SILENCE_SECONDS", 0.05)
    slow = Slow(reply)
    first = open_on_store(config, llm=ScriptedLLM(background=slow))
    second = open_on_store(config, llm=ScriptedLLM(background=reply))
    first.add(SAID + turns(14), "ann")
    slow.during(first.flush, second.flush)
    assert len(spans(first, records)) == len(second.llm.background_prompts) > 1
    assert all(a[1] == b[0] for a, b in itertools.pairwise(spans(first, records)))


@EITHER
def test_new_turns_during_a_call_cost_no_second_call(engine_with, config, reply, records):
    slow = Slow(reply)
    engine = engine_with(slow, config)
    engine.add(turns(14), "ann")
    slow.during(engine.flush, lambda: engine.add(turns(1), "ann"))
    assert len(spans(engine, records)) == len(engine.llm.background_prompts) > 0


@EITHER
def test_a_session_that_is_never_quiet_gets_its_result(
    engine_with, monkeypatch, config, reply, records
):
    engine = engine_with(reply, config)
    engine.add(turns(14), "ann")
    real, tries = engine.repository.commit, []

    def commit(user_id, *writes, **options):
        if writes[0].list_id.kind.name in ("facts", "summaries") and len(tries) < 20:
            tries.append(writes)
            engine.add(turns(1), "ann")
        return real(user_id, *writes, **options)

    monkeypatch.setattr(engine.repository, "commit", commit)
    engine.flush()
    assert len(spans(engine, records)) == len(tries) > 0


@EITHER
def test_an_erasure_during_a_call_brings_nothing_back(open_on_store, config, reply, records):
    slow = Slow(reply)
    engine = open_on_store(config, llm=ScriptedLLM(background=slow))
    engine.add(SAID + turns(14), "ann")
    slow.during(engine.flush, lambda: engine.erase("ann"))
    assert engine.users() == []


def test_erased_text_is_not_sent_again_on_a_retry(engine_with):
    slow = Slow("no JSON here")
    engine = engine_with(slow)
    engine.add(SAID, "ann")
    slow.during(engine.flush, lambda: engine.erase("ann"))
    assert len(engine.llm.background_prompts) == 1


@pytest.mark.parametrize("undo", ["rewind", "erase"])
def test_a_result_is_dropped_if_its_turns_were_replaced(engine_with, undo):
    slow = Slow(deductibles)
    engine = engine_with(slow)
    engine.add(turn("Hello") + SAID, "ann")

    def say_something_else():
        engine.session("ann").rewind(2) if undo == "rewind" else engine.erase("ann")
        engine.add(turn("Hello") + turn("My deductible is $750"), "ann")

    slow.during(engine.flush, say_something_else)
    assert texts(engine.facts("ann", history=True)) == ["The user's deductible is $750."]


@pytest.mark.parametrize("commits_first", [False, True])
def test_a_failure_at_any_commit_loses_and_repeats_nothing(monkeypatch, commits_first):
    real = SimpleStore.commit

    def outcome(fail_at):
        calls = itertools.count()

        def commit(*arguments):
            fails = next(calls) == fail_at
            versions = real(*arguments) if commits_first or not fails else None
            if fails:
                raise StoreError("the store went away")
            return versions

        config = {**BOTH, "store": {"type": "simple"}}
        with create_engine(config, llm=ScriptedLLM(background=answer_both)) as engine:
            engine.add(SAID + turns(14) + turn("Sorry, my deductible is $750"), "ann")
            with monkeypatch.context() as patch:
                patch.setattr(SimpleStore, "commit", commit)
                with suppress(StoreError):  # A lease that cannot be released raises nothing.
                    engine.flush()
                engine.flush()
            facts = texts(engine.facts("ann", history=True))
            return (spans(engine, "summaries"), spans(engine, "fact_batches"), facts), next(calls)

    expected, commits = outcome(None)
    assert len(expected[2]) == 2
    for fail_at in range(commits):
        assert outcome(fail_at)[0] == expected


def test_a_bad_batch_is_given_up_visibly_and_can_be_tried_again(engine_with, caplog):
    engine = engine_with(lambda p: "Sorry, no $500" if "$500" in p else deductibles(p))
    engine.add(SAID + turns(9) + turn("My deductible is $750"), "ann", "s")
    with caplog.at_level(logging.INFO, "llamamem"):
        engine.flush()
    assert "gave up on facts" in caplog.text and "$500" not in caplog.text
    status = engine.status().facts
    assert (status.pending, status.calls) == (0, len(PAUSES) + 1)
    assert [(f.session_id, f.start, f.stop) for f in status.failures] == [("s", 0, 20)]

    mended = engine_with(deductibles)
    mended.flush(retry_failed=True)
    assert texts(mended.facts("ann", history=True)) == [FIVE, "The user's deductible is $750."]
    assert mended.status().facts.failures == []


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        ({"choices": [{"finish_reason": "length"}]}, "cut off"),
        ({"stop_reason": "max_tokens"}, "cut off"),
        ({"choices": [{"finish_reason": "content_filter"}]}, "refused"),
        ({"choices": [{"message": {"refusal": "No."}}]}, "refused"),
    ],
)
def test_a_cut_or_refused_reply_is_not_used_even_if_it_parses(make_memory_engine, raw, reason):
    class Stopped(ScriptedLLM):
        def chat(self, messages, **kwargs):
            usage = {"usage": {"input_tokens": 1000, "output_tokens": 7}}
            return ChatResponse(message=ChatMessage(claims()), raw=raw | usage)

    engine = make_memory_engine(FACTS_ONLY, llm=Stopped())
    engine.add(SAID, "ann")
    engine.flush()
    status = engine.status().facts
    assert re.search(reason, status.failures[0].reason)
    assert (status.prompt_tokens, status.completion_tokens) == (3000, 21)


@pytest.fixture
def served(tmp_path):
    """An engine that reaches its model over HTTP, with one turn pending."""
    with ScriptedServer() as server:
        llm = {"base_url": server.url, "max_retries": 0}
        with create_engine({**FACTS_ONLY, "llm": llm, "store": {"type": "simple"}}) as engine:
            engine.add(SAID, "ann")
            yield engine, server


@pytest.mark.parametrize("code", [400, 401, 429, 500, 503])
def test_an_outage_only_delays(served, code):
    engine, server = served
    server.script.default = server.script.background = HttpError(code, "about: My deductible")
    for _ in range(len(PAUSES) + 1):
        with pytest.raises(ModelError, match=f"HTTP {code}"):
            engine.flush()
    status = engine.status().facts
    assert (status.pending, status.failures) == (1, [])
    assert f"HTTP {code}" in status.delayed_by and "deductible" not in status.delayed_by

    server.script.background = claims()
    engine.flush()
    assert (engine.status().facts.pending, engine.status().facts.delayed_by) == (0, None)
    assert server.background_prompts[-1]["response_format"]["json_schema"]["strict"]


def test_a_batch_that_the_server_rejects_does_not_block_the_next(served):
    engine, server = served
    server.script.background = lambda p: HttpError(400) if "$500" in json.dumps(p) else claims()
    engine.add(turns(12), "ann")
    engine.flush()
    assert "rejected the batch" in engine.status().facts.failures[0].reason
    assert spans(engine, "fact_batches") == [(0, 20), (20, 26)]


def test_a_server_without_structured_output_is_asked_for_it_once(served):
    engine, server = served
    server.script.background = lambda p: HttpError(400) if "response_format" in p else claims()
    engine.add(turns(32), "ann")
    engine.flush()
    # The session's last batch has another schema, since it also asks for a recap.
    assert ["response_format" in p for p in server.background_prompts[:4]] == [1, 0, 0, 0]


def test_imported_history_is_skipped_without_a_call(engine_with):
    engine = engine_with(answer_both, BOTH)
    imported = [replace(to_message(message), distill=False) for message in turns(500)]
    engine.logs.log("ann", "default").append(imported)
    engine.flush()
    assert engine.llm.background_prompts == []
    engine.add(SAID + turn("word " * 200), "ann")
    engine.flush()
    assert texts(engine.facts("ann")) == [FIVE]
    assert spans(engine, "summaries")[-1][1] > 1000
    assert not any("weather" in p or "rain" in p for p in engine.llm.background_prompts)


def test_nothing_is_pending_without_a_model():
    with create_engine({**BOTH, "llm": None, "store": {"type": "simple"}}) as engine:
        engine.add(turns(30), "ann")
        engine.flush()
        assert engine.status() == Status()
        assert engine.distiller.estimate(engine.session("ann").messages()) > 0


def test_one_user_can_be_flushed_alone(engine_with):
    engine = engine_with(deductibles)
    engine.add(SAID, "ann")
    engine.add(SAID, "bob")
    engine.distiller.flush(owner="bob")
    assert (engine.facts("ann"), texts(engine.facts("bob"))) == ([], [FIVE])


def test_two_hundred_turns_stay_within_the_budget_and_near_the_estimate(engine_with):
    wordy = notes(overall="It rains on the coast. " * 100)
    engine = engine_with(
        lambda p: wordy if "New messages:" in p else claims(), {"recall": {"enabled": False}}
    )
    for number in range(30):
        engine.add_fact("ann", f"The user once ran {number} miles.")
    engine.add(turn("How about the weather? " * 7, reply="It will rain all day. " * 6) * 200, "ann")
    engine.flush()
    status = engine.status()
    spent = status.facts.prompt_tokens + status.summaries.prompt_tokens
    assert spent <= 400 * 200
    estimate = engine.distiller.estimate(engine.session("ann").messages())
    assert estimate == pytest.approx(spent, rel=0.1)


@pytest.mark.parametrize("is_outage", [False, True])
def test_a_time_out_gives_a_batch_up_only_if_the_model_answers_otherwise(
    make_memory_engine, is_outage
):
    probe = TimeoutError() if is_outage else "OK"
    llm = ScriptedLLM(default=probe, background=TimeoutError())
    engine = make_memory_engine(FACTS_ONLY, llm=llm)
    engine.add(SAID, "ann")
    with pytest.raises(ModelError) if is_outage else nullcontext():
        engine.flush()
    status = engine.status().facts
    assert (status.pending, len(status.failures)) == ((1, 0) if is_outage else (0, 1))
