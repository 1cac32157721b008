import threading

import pytest

from llamamem import ModelError, rerun
from llamamem.testing import KeywordEmbedding, call
from llamamem.testing.server import HttpError
from llamamem.transcripts.tool_playback import NO_RESULT
from tests.transcripts.conftest import chat, jsonl
from tests.transcripts.test_json_formats import EXCHANGES


@pytest.fixture
def run(write, scripted_llm):
    def run(content, config=None, **options):
        turns = []
        objects = {"llm": scripted_llm, "embed_model": KeywordEmbedding(), "on_turn": turns.append}
        return rerun(config, write(content), **objects | options), turns

    return run


def test_a_rerun_recalls_and_leaves_the_configured_store_alone(run, scripted_llm, tmp_path):
    config = {"store": {"path": tmp_path / "real"}, "recall": {"path": tmp_path / "index"}}
    scripted_llm.say("Noted.", "It is $750.")
    lines = jsonl(chat("My deductible is $750", "Noted."), chat("My deductible?", "No idea."))

    report, (_, turn) = run(lines, config, user_id="u")

    assert (turn.recorded_reply, turn.new_reply) == ("No idea.", "It is $750.")
    assert "My deductible is $750" in [hit.text for hit in turn.recalled]
    assert turn.tokens["recalled"] and turn.tokens["reply"] and turn.latency_seconds
    assert (report.turns, report.same_reply, report.with_recall) == (2, 1, 1)
    assert [path.name for path in tmp_path.iterdir()] == ["input"]


@pytest.mark.parametrize("name", ["openai", "anthropic", "sharegpt", "chatgpt"])
def test_recorded_results_are_played_back(run, scripted_llm, name):
    scripted_llm.say(call("find", claim=7), call("find", claim=8), "Done.")
    _, (turn,) = run(EXCHANGES[name], user_id="u")
    assert [it["result"] for it in turn.new_tools] == ["paid", NO_RESULT]
    assert (turn.recorded_tools, turn.inexact_tools) == (["find"], ["find"])


def test_the_model_sees_the_recorded_definitions(write, scripted_server):
    schema = {"type": "object", "properties": {"claim": {"type": "integer"}}, "required": ["claim"]}
    tools = [{"name": "find", "description": "Finds a claim.", "input_schema": schema}]
    config = {"llm": {"base_url": scripted_server.url}, "recall": {"enabled": False}}
    rerun(config, write({**EXCHANGES["anthropic"], "tools": tools}), user_id="u")
    (sent,) = [tool["function"] for tool in scripted_server.prompts[0]["tools"]]
    assert sent["description"] == "Finds a claim."
    assert sent["parameters"]["properties"] == schema["properties"]


@pytest.mark.parametrize(("real_tools", "result"), [(False, "paid"), (True, "really paid")])
def test_real_tools_fire_only_when_asked(run, scripted_llm, real_tools, result):
    fired = []

    def find(claim: int) -> str:
        fired.append(claim)
        return "really paid"

    scripted_llm.say(call("find", claim=7))
    _, (turn,) = run(EXCHANGES["openai"], user_id="u", tools=[find], real_tools=real_tools)
    assert (turn.new_tools[0]["result"], bool(fired)) == (result, real_tools)


def test_users_run_side_by_side_up_to_the_bound(run, scripted_llm):
    pair, slots = threading.Barrier(2, timeout=30), threading.Semaphore(2)

    def answer(prompt):
        assert slots.acquire(blocking=False)
        pair.wait()
        slots.release()
        return "OK."

    scripted_llm.say(*[answer] * 6)
    lines = jsonl(*(chat(str(number)) for number in range(6)))
    report, turns = run(lines, concurrency=2, user_per_conversation=True)
    assert (report.problems, report.with_recall) == ([], 0)
    assert [turn.question for turn in turns] == list("012345")


def test_after_a_failed_turn_the_recorded_one_stands_in(run, scripted_llm):
    scripted_llm.say(HttpError(500))
    report, turns = run(chat("one", "recorded", "two"), user_id="u")
    assert (report.failed, [turn.new_reply for turn in turns]) == (1, [None, "OK."])
    assert "turn 1" in report.problems[0]
    assert "recorded" in scripted_llm.prompts[-1]


def test_a_wrong_key_stops_the_run(run, scripted_llm):
    scripted_llm.say(HttpError(401))
    with pytest.raises(ModelError, match="401"):
        run(jsonl(chat("one", "a", "two"), chat("three")), user_id="u")
    assert len(scripted_llm.prompts) == 1


def test_a_turn_that_fails_after_a_tool_is_in_the_history_once(run, scripted_llm):
    record = chat("first question", "recorded", "second", tools=[{"name": "find"}])
    scripted_llm.say(call("find"), HttpError(500))
    report, _ = run(record, {"recall": {"enabled": False}}, user_id="u")
    sent = [message.content for message in scripted_llm.prompts[-1].messages]
    assert (report.failed, sent[1:]) == (1, ["first question", "recorded", "second"])


def test_the_agents_own_search_is_not_played_back(run, scripted_llm):
    scripted_llm.say(call("search_memory", query="boat"))
    record = chat("My boat?", tools=[{"name": "search_memory"}])
    _, (turn,) = run(record, {"recall": {"search_tool": True}}, user_id="u")
    assert turn.new_tools[0]["result"] == "Nothing was found."
