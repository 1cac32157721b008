import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llamamem import create_engine
from llamamem.memory.window import Window
from llamamem.records.tokens import count_tokens
from llamamem.testing import ScriptedLLM
from tests.distill.kit import SUMMARIES_ONLY, notes, turn, turns

WINDOW = Window(400, None, 100)


def summaries(engine):
    return engine.export("ann")["sessions"][0]["summaries"]


@settings(max_examples=15)
@given(st.lists(st.integers(1, 30), min_size=25, max_size=40), st.sampled_from([None, 1, 2, 5]))
def test_a_summary_is_ready_before_turns_leave(sizes, max_turns):
    window = {"token_limit": 400, "max_turns": max_turns}
    config = {**SUMMARIES_ONLY, "window": window, "store": {"type": "simple"}}
    with create_engine(config, llm=ScriptedLLM()) as engine:
        stops = []
        for size in sizes:
            engine.add(turn("word " * size), "ann")
            start = Window(400, max_turns, 100).first_kept(engine.session("ann").messages())
            # With a limit on turns the window moves on every turn, so a summary may overlap it.
            assert start in (0, *stops) or (max_turns and start < stops[-1])
            engine.flush()
            stops = [summary["stop"] for summary in summaries(engine)]
        assert [summary["start"] for summary in summaries(engine)] == [0, *stops[:-1]]


def test_each_call_builds_on_the_last_and_is_bounded(engine_with):
    engine = engine_with(notes("Rain.", "It rains on the coast. " * 100), SUMMARIES_ONLY)
    engine.add(turns(20), "ann")
    engine.flush()
    first, second, *_ = engine.llm.background_prompts
    assert "It rains" not in first and "It rains" in second
    assert len(engine.llm.background_prompts) == len(summaries(engine))
    record = summaries(engine)[0]
    assert (record["text"], record["timestamp"]) == ("Rain.", "2023-05-08T10:00:00Z")
    assert record["rolling"].endswith("coast.")
    assert 80 < count_tokens(record["rolling"]) <= WINDOW.summary_tokens


@pytest.mark.parametrize(
    "bad",
    [
        notes(summary="The user owes $9,999."),
        notes(overall="The claim is CLM-8."),
        notes(overall=" "),
        notes(overall="The whole story so far, keeping what matters of the earlier notes."),
    ],
)
def test_a_bad_summary_is_not_used_and_the_thread_is_kept(engine_with, bad):
    good = notes("Asked on 8 May 2023.", "It will rain.")
    engine = engine_with(lambda prompt: bad if "Question 7 " in prompt else good, SUMMARIES_ONLY)
    engine.add(turns(20), "ann")
    engine.flush()
    assert len(engine.status().summaries.failures) == 1
    first, failed, later, *_ = summaries(engine)
    assert "text" not in failed and failed["rolling"] == first["rolling"] == "It will rain."
    assert later["text"] == "Asked on 8 May 2023."


def test_the_model_is_told_what_was_wrong(engine_with):
    def reply(prompt):
        return notes() if 'Leave out "9,999"' in prompt else notes("They owe $9,999.")

    engine = engine_with(reply, SUMMARIES_ONLY)
    engine.add(turns(12), "ann")
    engine.flush()
    assert summaries(engine)[0]["usage"]["calls"] == 2


def test_giant_turns_are_bounded(make_memory_engine):
    engine = make_memory_engine({"recall": {"enabled": False}})
    replies = [{"role": "assistant", "content": "many words " * 500}] * 50
    engine.add([{"role": "user", "content": "long story " * 100_000}, *replies], "ann")
    engine.flush()
    assert len(engine.llm.background_prompts) == 2
    assert max(prompt.tokens for prompt in engine.llm.background_prompts) < 3000


def test_an_overridden_prompt_may_hold_braces(engine_with):
    mine = "Write like a {pirate}, 100%s of the time }{"
    config = {**SUMMARIES_ONLY, "summaries": {"prompt": mine}, "facts": {"prompt": mine}}
    engine = engine_with('{"facts": [], "summary": "Arr.", "overall": "Arr."}', config)
    engine.add(turns(12), "ann")
    engine.flush()
    assert all(prompt.text.startswith(mine) for prompt in engine.llm.background_prompts)
    assert engine.status().facts.calls and summaries(engine)[0]["text"] == "Arr."
