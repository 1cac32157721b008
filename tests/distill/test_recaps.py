"""Each finished session's title, and its summary of what was done and what is open."""

import json

import pytest

from tests.distill.kit import FACTS_ONLY, SUMMARIES_ONLY, notes, texts, turn

BOTH = {"recall": {"enabled": False}}
CANCEL = {"id": "c1", "type": "function", "function": {"name": "cancel", "arguments": "{}"}}
CALL = [
    {"role": "user", "content": "Please cancel my Boston trip.", "timestamp": "2024-03-02T06:00Z"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [CANCEL],
        "timestamp": "2024-03-02T06:00Z",
    },
    {"role": "tool", "tool_call_id": "c1", "content": "secret", "timestamp": "2024-03-02T06:00Z"},
    {
        "role": "assistant",
        "content": "Z7GOZK is cancelled. Shall I rebook for June?",
        "timestamp": "2024-03-02T06:00Z",
    },
]


def reply(**fields):
    done = {"summary": "Cancelled Z7GOZK.", "open": "Rebooking for June.", "title": "Boston trip"}
    return json.dumps({"facts": [], **done, **fields})


def finish(engine, messages=CALL):
    engine.add(messages, "ann", "s")
    engine.flush()
    return texts(engine.session("ann", "s").summaries()), engine.sessions("ann")[0].title


def test_the_call_for_facts_gives_a_title_and_a_dated_summary(engine_with):
    engine = engine_with(reply(), BOTH | {"timezone": "America/Denver"})
    assert finish(engine) == (["Cancelled Z7GOZK. Still open: Rebooking for June."], "Boston trip")
    assert str(engine.session("ann", "s").summaries()[0].timestamp.date()) == "2024-03-01"
    (prompt,) = engine.llm.background_prompts
    assert 'assistant (used "cancel"): "Z7GOZK' in prompt and "secret" not in prompt


def test_a_customer_who_calls_again_is_told_what_was_done(engine_with):
    engine = engine_with(reply(), {})
    (summary,), _ = finish(engine)
    assert texts(engine.search("Z7GOZK", "ann", kind="summary")) == [summary]
    recalled = engine.session("ann", "new").preview("What did we talk about last time?").recalled
    assert summary in texts(hit for hit in recalled.hits if hit.kind == "summary")


def test_a_given_title_stays(engine_with):
    engine = engine_with(reply(), BOTH)
    engine.session("ann", "s").describe(title="Mine")
    assert finish(engine)[1] == "Mine"


@pytest.mark.parametrize(
    ("fields", "summary", "title"),
    [
        ({"open": "No further action needed."}, ["Cancelled Z7GOZK."], "Boston trip"),
        ({"summary": "Cancelled. Refunded $90.", "open": None}, ["Cancelled."], "Boston trip"),
        ({"summary": "Cancelled Z8GOZK.", "title": "Z8GOZK"}, [], "Please cancel my Boston trip."),
        ({"summary": None, "title": None}, [], "Please cancel my Boston trip."),
    ],
)
def test_what_is_invented_or_missing_is_left_out(engine_with, fields, summary, title):
    engine = engine_with(reply(**fields), BOTH)
    assert finish(engine) == (summary, title)
    assert not engine.status().facts.failures


@pytest.mark.parametrize("first", ["word " * 99, "字" * 999])
def test_a_title_is_short(engine_with, first):
    title = finish(engine_with(reply(title=""), BOTH), turn(first))[1]
    assert 50 < len(title) <= 60


def test_a_session_that_goes_on_keeps_one_summary(engine_with):
    engine = engine_with(
        lambda it: reply(summary="Rebooked.", open="") if "Yes" in it else reply(), BOTH
    )
    finish(engine)
    assert finish(engine, turn("Yes")) == (["Rebooked."], "Boston trip")
    assert "Cancelled Z7GOZK." in engine.llm.background_prompts[-1]


def test_a_rewind_has_both_made_again_and_doubles_no_fact(engine_with):
    def read(prompt):
        words = "a kitten" if "kitten" in prompt else "a trip"
        found = {"quote": "my Boston trip", "fact": f"The user has {words} in Boston."}
        return reply(facts=[found], summary=f"About {words}.", title=words, open="")

    engine = engine_with(read, BOTH)
    assert finish(engine, CALL + turn("I got a kitten")) == (["About a kitten."], "a kitten")
    facts = engine.facts("ann")
    engine.session("ann", "s").rewind()
    assert engine.session("ann", "s").summaries() == [] and not engine.sessions("ann")[0].title
    assert finish(engine, []) == (["About a trip."], "a trip")
    assert engine.facts("ann") == facts != []


def test_without_facts_the_summariser_gives_them(engine_with):
    engine = engine_with(notes("Cancelled Z7GOZK."), SUMMARIES_ONLY)
    assert finish(engine) == (["Cancelled Z7GOZK."], "Please cancel my Boston trip.")


def test_without_summaries_there_are_none(engine_with):
    assert finish(engine_with(reply(), FACTS_ONLY)) == ([], None)
