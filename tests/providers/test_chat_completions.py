"""What OpenAI-compatible servers really send, and what they must be sent."""

import asyncio
import inspect
import json
import re

import pytest
from aiohttp import web
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.tools import FunctionTool
from llama_index.llms.deepseek import DeepSeek
from llama_index.llms.openai import OpenAI
from openai.types.shared import chat_model

from llamamem import Config, ModelError
from llamamem.models import Model, TokenUsage
from llamamem.testing import HttpError, ScriptedServer
from tests.helpers import ROOT, WAYS
from tests.providers import stand_ins
from tests.providers.kit import ask, model_for, weather
from tests.providers.stand_ins import Reply
from tests.providers.stand_ins.base import need, sse

TOOLS = [FunctionTool.from_defaults(weather)]
SCHEMA = {"type": "object", "properties": {}, "additionalProperties": False}


class Verbatim(stand_ins.OpenAIChat):
    """Sends the JSON that it is given: a dict whole, and a list as a stream."""

    async def respond(self, request):
        self.requests.append((request.path_qs, await request.json()))
        reply = self.replies.popleft()
        reply = reply.text if isinstance(reply, Reply) else reply
        return sse(reply) if isinstance(reply, list) else web.json_response(reply)


@pytest.fixture
def verbatim():
    with Verbatim() as server:
        yield server


@pytest.fixture(params=["from the config", "the caller's own"])
def model(request, verbatim):
    if request.param == "from the config":
        return model_for(verbatim)
    return Model.of(OpenAI("gpt-6-luna", api_base=verbatim.url, api_key="dummy-key"))


def completion(message, reason="stop"):
    return {"choices": [{"message": message, "finish_reason": reason}]}


def call_stream(*chunks):
    deltas = [{"choices": [{"delta": {"tool_calls": list(calls)}}]} for calls in chunks]
    return [*deltas, {"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}]


def piece(arguments, name="weather", **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def test_the_default_and_the_examples_name_no_deprecated_model():
    from anthropic.resources.messages.messages import DEPRECATED_MODELS
    from anthropic.types import Model as ClaudeModel

    listed, _, deprecated = inspect.getsource(chat_model).partition("Deprecated values")
    assert '"gpt-4o-mini"' in deprecated, "the client no longer lists its deprecated models there"
    examples = "".join(path.read_text() for path in (ROOT / "configs").glob("*.yaml"))
    for name in {Config().llm.model, *re.findall(r"model: (gpt-\S+)", examples)}:
        assert f'"{name}"' in listed and f'"{name}"' not in deprecated
    for name in re.findall(r"claude-[\w-]+", examples):
        assert f"'{name}'" in repr(ClaudeModel) and name not in DEPRECATED_MODELS


OSLO, ROME = '{"city": "Oslo"}', '{"city": "Rome"}'


@pytest.mark.parametrize(
    "stream",
    [
        call_stream([piece(OSLO, index=0, id="a"), piece(ROME, index=1, id="b")]),
        call_stream([piece(OSLO, id="a")], [piece(ROME, id="b")]),
        call_stream([piece(OSLO)], [piece(ROME)]),
        call_stream([piece(OSLO, index=0, id="a")], [piece(ROME, index=0, id="a")]),
        call_stream(
            [piece("", id="a")], [piece(OSLO, None)], [piece("", id="b")], [piece(ROME, None)]
        ),
        call_stream(
            [piece(OSLO[:5], index=0, id="a"), piece(ROME[:5], index=1, id="b")],
            [piece(OSLO[5:], index=0, id="a"), piece(ROME[5:], None, index=1)],
        ),
    ],
    ids=["one chunk", "no index", "no index or id", "one index and id", "pieces", "interleaved"],
)
def test_two_streamed_calls_stay_two(model, verbatim, stream):
    verbatim.say(stream)
    calls = ask(model, streamed=True, tools=TOOLS).message.tool_calls
    assert [(it["tool_name"], it["tool_kwargs"]) for it in calls] == [
        ("weather", OSLO),
        ("weather", ROME),
    ]
    assert len({it["tool_call_id"] for it in calls}) == 2


@pytest.mark.parametrize(
    ("sent", "expected"),
    [
        ({"choices": []}, "no choices"),
        ({"error": {"message": "Out of credit", "code": 402}}, "HTTP 402.*Out of credit"),
        ({"error": "Model not loaded"}, "Model not loaded"),
        ({"choices": [{"error": {"message": "Upstream fell over"}}]}, "Upstream fell over"),
        ([{"choices": [{"delta": {"content": "a"}}]}, {"error": {"message": "Lost"}}], "Lost"),
        ("a page", "not a chat completion"),
    ],
)
def test_an_error_inside_a_200_is_reported(model, verbatim, sent, expected):
    verbatim.say(sent)
    with pytest.raises(ModelError, match=expected):
        ask(model, streamed=isinstance(sent, list))


def test_content_may_be_a_list_and_a_stream_may_come_whole(model, verbatim):
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    verbatim.say(completion({"content": [thinking, {"type": "text", "text": "Hello"}]}))
    reply = ask(model, streamed=True)
    assert (reply.message.text, reply.message.cut) == ("Hello", False)
    assert reply.usage == TokenUsage(5, 3)  # Ours, as the server gave none.


def test_a_refusal_is_the_reply(model, verbatim):
    verbatim.say(completion({"content": None, "refusal": "I cannot."}))
    reply = ask(model)
    assert (reply.message.text, reply.refused) == ("I cannot.", True)


def test_the_url_keeps_its_query_and_the_body_any_option(verbatim):
    verbatim.say(completion({"content": "Hi"}))
    options = {"top_k": 20, "extra_body": {"min_p": 0.1}, "extra_headers": {"X-Team": "a"}}
    ask(model_for(verbatim, base_url=f"{verbatim.url}?api-version=2026-01-01", options=options))
    ((path, body),) = verbatim.requests
    assert path == "/v1/chat/completions?api-version=2026-01-01"
    assert (body["top_k"], body["min_p"], "extra_headers" in body) == (20, 0.1, False)


@pytest.mark.parametrize(("name"), ["gpt-6.2-sol", "a-deployment"])
def test_parameters_take_the_form_that_openai_wants(name):
    with stand_ins.OpenAIChat() as server:
        model = model_for(server, model=name, max_tokens=50)
        for _ in range(2):
            assert ask(model, tools=TOOLS).message.text == "OK."
        assert all("max_tokens" not in it for it in server.requests if name.startswith("gpt"))
        assert server.requests[-1]["max_completion_tokens"] == 50
        assert len(server.refusals) == 1  # It is refused once, and then knows.


def test_the_callers_own_model_may_have_a_name_that_llamaindex_does_not_list():
    with stand_ins.OpenAIChat() as server:
        llm = OpenAI("gpt-6.2-sol", max_tokens=50, api_base=server.url, api_key="dummy-key")
        assert ask(Model.of(llm), tools=TOOLS).message.text == "OK."
        assert server.requests[-1]["max_completion_tokens"] == 50


def test_a_password_in_the_url_is_sent_as_basic_auth():
    class Guarded(stand_ins.OpenAIChat):
        def check(self, body, request):
            need(request.headers["Authorization"] == "Basic YW5uOmh1bnRAcjI=", "who are you?")

    with Guarded() as server:
        url = server.url.replace("//", "//ann:hunt%40r2@")
        assert ask(model_for(server, base_url=url)).message.text == "OK."


def test_only_a_refusal_turns_a_schema_off():
    with ScriptedServer(HttpError(500), "{}", HttpError(400, "no response_format")) as server:
        server.llm = {"base_url": server.url}
        model = model_for(server)
        with pytest.raises(ModelError):
            ask(model, schema=SCHEMA)
        for _ in range(3):
            ask(model, schema=SCHEMA)
        assert ["response_format" in it for it in server.prompts] == [True] * 3 + [False] * 2


@pytest.mark.parametrize("way", ["sync", "astream"])
def test_the_callers_own_deepseek_gets_its_reasoning_back(open_engine, way):
    with stand_ins.DeepSeek() as server:
        llm = DeepSeek("deepseek-v4-flash", "dummy-key", server.url, is_function_calling_model=True)
        session = open_engine({}, llm=llm, tools=[weather]).session("ann")
        server.say(Reply(calls=[("weather", {"city": "Oslo"})], thinking="Look it up"), "Sunny")
        assert [WAYS[way](session, text) for text in ("Weather?", "Thanks")] == ["Sunny", "OK."]
        assert "Look it up" in server.last and not server.refusals


@pytest.mark.parametrize("streaming", [False, True])
def test_a_stock_agent_holds_the_same_conversation(provider, open_engine, streaming):
    engine = open_engine(provider)
    memory = engine.session("ann").memory
    agent = FunctionAgent(llm=engine.llm, tools=[weather], streaming=streaming)
    provider.say(Reply(calls=[("weather", {"city": "Oslo"})], thinking="Look"), "Sunny")
    provider.say(400, Reply("Welcome", thinking="Be kind"))

    async def converse():
        first = await agent.run("Weather?", memory=memory)
        with pytest.raises(Exception, match="a scripted failure"):
            await agent.run("Lost", memory=memory)
        return [str(first), str(await agent.run("Thanks", memory=memory))]

    assert asyncio.run(converse()) == ["Sunny", "Welcome"]
    assert "Sunny in Oslo" in json.dumps(provider.requests[-1]) and not provider.refusals
