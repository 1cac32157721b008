"""The same conversations with every provider, through its real integration and client."""

import json
import re

import pytest
from llama_index.core.tools import FunctionTool
from pydantic import BaseModel

from llamamem import ModelError
from llamamem.models import TokenUsage
from llamamem.records.convert import to_chat_message, to_message
from llamamem.testing import KeywordEmbedding
from tests.helpers import WAYS, assistant, calls, result, turns, user
from tests.providers import stand_ins
from tests.providers.kit import PDF, PDF_PART, PNG, PNG_PART, ask, model_for, weather, with_part
from tests.providers.stand_ins import Reply

whole_and_streamed = pytest.mark.parametrize("way", ["sync", "astream"])
streamed_or_not = pytest.mark.parametrize("streamed", [False, True])


def checks(*cities, thinking="I should look."):
    return Reply(calls=[("weather", {"city": city}) for city in cities], thinking=thinking)


def said(text):
    return Reply(text, thinking="Now I know.")


def test_a_conversation_in_all_four_ways(provider, open_engine):
    session = open_engine(provider, {"system_prompt": "Be brief."}).session("ann")
    for way, say in WAYS.items():
        provider.say(f"An answer by {way}")
        assert say(session, f"A question by {way}") == f"An answer by {way}"
    assert all(text in provider.last for text in ("Be brief.", "question by sync", "by stream"))
    assert [message.cut for message in session.messages()] == [False] * 8
    assert not provider.refusals


@whole_and_streamed
def test_parallel_tools_with_thinking_then_a_restart(provider, open_engine, way):
    engine = open_engine(provider, tools=[weather])
    provider.say(checks("Oslo", "Rome"), checks("Lima", thinking=""), said("All sunny"))
    assert WAYS[way](engine.session("ann"), "Weather?") == "All sunny"
    assert all(f"Sunny in {city}" in provider.last for city in ("Oslo", "Rome", "Lima"))
    engine.close()

    provider.say(checks("Kyiv"), said("Sunny too"))
    assert WAYS[way](open_engine(provider, tools=[weather]).session("ann"), "And?") == "Sunny too"
    assert "Sunny in Oslo" in provider.last
    assert WAYS[way](open_engine(provider).session("ann"), "No tools now") == "OK."
    assert not provider.refusals


@whole_and_streamed
def test_recalled_text_leaves_the_prompt_after_its_turn(provider, open_engine, way):
    config = {"recall": {"search_tool": False}}
    engine = open_engine(provider, config, tools=[weather], embed_model=KeywordEmbedding())
    engine.add([user("My cabin is near Oslo")], "ann", "earlier")
    engine.flush()
    provider.say(checks("Oslo"), said("Sunny"), said("Welcome"))
    WAYS[way](engine.session("ann"), "Weather at my cabin?")
    assert "near Oslo" in provider.last
    assert WAYS[way](engine.session("ann"), "Thanks") == "Welcome"
    assert not provider.refusals


@whole_and_streamed
def test_the_window_moves_inside_a_tool_loop(provider, open_engine, way):
    def weather(city: str) -> str:
        return f"Sunny in {city}" + " and warm" * 60

    engine = open_engine(provider, {"window": {"token_limit": 600}}, tools=[weather])
    engine.add(turns(20), "ann")
    provider.say(checks("Oslo"), checks("Rome"), checks("Lima"), said("All sunny"))
    assert WAYS[way](engine.session("ann"), "Weather?") == "All sunny"
    assert "question 5 " in json.dumps(provider.requests[0])
    assert "question 5 " not in provider.last
    assert not provider.refusals


@whole_and_streamed
def test_a_failure_after_a_tool(provider, open_engine, way):
    session = open_engine(provider, tools=[weather]).session("ann")
    provider.say(checks("Oslo"), 500, 500)  # Bedrock always tries twice.
    with pytest.raises(ModelError) as caught:
        WAYS[way](session, "Weather?")
    assert caught.value.status == 500
    provider.replies.clear()
    assert WAYS[way](session, "Hello?") == "OK."
    assert "Sunny in Oslo" in provider.last
    assert not provider.refusals


def test_an_untidy_history(provider, open_engine):
    engine = open_engine(provider, tools=[weather])
    greeting = [assistant("Welcome"), assistant("How can I help?")]
    asked = [user("One"), user("Two"), assistant(" \n"), user(""), assistant("")]
    steps = [user("Look"), calls("c 1", arguments="{broken"), user("Again"), calls("c", "c")]
    engine.add([*greeting, *asked, *steps, result("c", ""), user("Last")], "ann")
    assert engine.session("ann").chat("Well?").response == "OK."
    assert all(text in provider.last for text in ("Welcome", "can I help", "One", "Two", "Last"))
    assert "outcome unknown" in provider.last
    assert not provider.refusals


@pytest.mark.parametrize(("part", "data"), [(PNG_PART, PNG), (PDF_PART, PDF)], ids=["png", "pdf"])
def test_an_attachment_is_sent_for_two_turns_and_blocks_none(provider, open_engine, part, data):
    engine = open_engine(provider)
    session = engine.session("ann")
    if not (provider.reads_images if data == PNG else provider.reads_pdfs):
        engine.add([with_part("See this", part), assistant("I see")], "ann")
        assert session.chat("What was it?").response == "OK."
        assert "not shown" in provider.last
        return
    for question in (to_chat_message(to_message(with_part("See this", part))), "What is it?"):
        session.chat(question)
        assert data[:20] in provider.last
    session.chat("Something else")
    assert data[:20] not in provider.last and "not shown" in provider.last
    assert not provider.refusals


@pytest.mark.parametrize(
    "first", [stand_ins.Anthropic, stand_ins.Gemini, stand_ins.DeepSeek, stand_ins.GeminiChat]
)
def test_a_change_of_provider_in_the_middle_of_a_turn(provider, open_engine, first):
    with first() as other:
        session = open_engine(other, tools=[weather]).session("ann")
        other.say(checks("Oslo"), said("Sunny"), checks("Rome", "Lima"), 500)
        session.chat("Weather?")
        with pytest.raises(ModelError):
            session.chat("And elsewhere?", turn_id="t")
        provider.say(checks("Kyiv"), said("All sunny"))
        moved = open_engine(provider, tools=[weather]).session("ann")
        assert moved.chat("And elsewhere?", turn_id="t").response == "All sunny"
        assert all(f"Sunny in {city}" in provider.last for city in ("Oslo", "Rome", "Kyiv"))
        assert session.chat("And back").response == "OK."
        assert not provider.refusals and not other.refusals


@streamed_or_not
def test_usage_is_the_providers_own(provider, streamed):
    cached = 0 if isinstance(provider, stand_ins.Ollama) else 30
    assert ask(model_for(provider), streamed=streamed).usage == TokenUsage(100, 7, cached)


@streamed_or_not
def test_a_reply_that_is_not_whole_is_cut_or_fails(provider, streamed):
    model, tools = model_for(provider), [FunctionTool.from_defaults(weather)]
    if streamed and isinstance(provider, stand_ins.Bedrock):
        provider.filtered = provider.failed = None  # Its integration drops a stream's reason.
    for end in filter(None, (provider.cut, provider.filtered)):
        provider.say(Reply("You have", end=end))
        reply = ask(model, streamed=streamed)
        assert (reply.message.cut, reply.refused) == (True, end == provider.filtered)
    if provider.failed:
        provider.say(Reply("You have", end=provider.failed))
        with pytest.raises(ModelError):
            ask(model, streamed=streamed)
    provider.say(Reply(calls=[("weather", {"city": "Os"})], end=provider.cut))
    try:
        message = ask(model, streamed=streamed, tools=tools).message
    except ModelError as error:
        assert "cut off" in str(error)
    else:  # Some integrations drop the call themselves.
        assert message.cut and not message.tool_calls


def test_a_stream_that_just_stops_is_cut(provider):
    provider.say(Reply("You have", stops=True))
    message = ask(model_for(provider), streamed=True).message
    # Gemini's integration hides a last chunk that has no parts, so a missing reason says nothing.
    assert (message.text, message.cut) == ("You have", type(provider) is not stand_ins.Gemini)


class Forecast(BaseModel):
    city: str
    degrees: int | None = None


@streamed_or_not
def test_a_schema_goes_in_the_providers_own_way_and_as_an_instruction(provider, streamed):
    model = model_for(provider)
    for tools in ([FunctionTool.from_defaults(weather)], []):
        provider.say('{"city": "Oslo"}')
        reply = ask(model, schema=Forecast, tools=tools, streamed=streamed)
        assert Forecast.model_validate_json(reply.message.text).city == "Oslo"
        assert "degrees" in provider.last
    if provider.schema_key:
        assert f'"{provider.schema_key}": {{' in provider.last and not provider.refusals


def test_background_calls_are_not_held_to_the_limit_on_replies(provider, open_engine):
    limit = {} if isinstance(provider, stand_ins.Ollama) else {"max_tokens": 77}
    engine = open_engine(provider.llm | limit, {"facts": {}})
    provider.say("Noted", '{"facts": []}')
    engine.session("ann").chat("I live in Leeds")
    engine.flush()
    turn, background, *_ = map(json.dumps, provider.requests)
    assert not limit or (": 77" in turn and not re.search(r": 77\b", background))
