import traceback

import pytest
from aiohttp import web
from llama_index.core.storage.chat_store import SimpleChatStore

from llamamem import ConfigError, ModelError, create_engine
from llamamem.testing import HttpError, ScriptedServer
from llamamem.testing.server import LoopbackServer
from tests.helpers import WAYS, WINDOW_ONLY, user


def engine_with(**llm):
    return create_engine({**WINDOW_ONLY, "store": {"type": "simple"}, "llm": llm})


def test_any_model_name_goes_to_the_configured_server(scripted_server, monkeypatch):
    with ScriptedServer() as other:
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        with engine_with(model="our-own/7b", base_url=scripted_server.url) as engine:
            engine.session("a").chat("hello")
        assert not other.prompts
    assert scripted_server.prompts[0]["model"] == "our-own/7b"
    assert "temperature" not in scripted_server.prompts[0]


def test_the_environment_can_name_the_server(scripted_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", scripted_server.url)
    with engine_with(temperature=0, options={"seed": 7}) as engine:
        engine.session("a").chat("hello")
    assert scripted_server.prompts[0].items() >= {"temperature": 0, "seed": 7}.items()


def test_a_redirect_is_not_followed(scripted_server):
    class Redirect(LoopbackServer):
        async def respond(self, request):
            raise web.HTTPTemporaryRedirect(f"{scripted_server.url}/chat/completions")

    with Redirect() as first, engine_with(base_url=first.url) as engine:
        with pytest.raises(ModelError, match="307"):
            engine.session("a").chat("private")
        assert engine.users() == []
    assert not scripted_server.prompts


@pytest.mark.parametrize("config", [{}, {"llm": None}])
def test_memory_works_without_a_model_and_chat_says_why_not(config):
    with create_engine({**config, "store": {"type": "simple"}, "recall": {"enabled": False}}) as e:
        e.add([user("hello")], "a")
        e.flush()
        with pytest.raises(ModelError, match="no language model is set"):
            e.session("a").chat("hello?")
        assert len(e.session("a").chat_history) == 1


@pytest.mark.parametrize("way", WAYS)
def test_a_wrong_key_is_explained_and_never_shown(scripted_server, way):
    key = "sk-" + "hunter2"
    scripted_server.say(HttpError(401, f"Incorrect API key: {key}"))
    with engine_with(base_url=scripted_server.url, api_key=key) as engine:
        with pytest.raises(ModelError, match="OPENAI_API_KEY") as caught:
            WAYS[way](engine.session("a"), "hello")
        shown = [*traceback.format_exception(caught.value), repr(engine.llm), engine.llm.to_json()]
        assert key not in "".join(shown)
        assert engine.users() == []


def test_base_url_reaches_a_class_that_calls_it_api_base(scripted_server):
    llm = {"class": "llama_index.llms.openai.OpenAI", "model": "gpt-4o", "api_key": "key-1"}
    with engine_with(**llm, base_url=scripted_server.url) as engine:
        assert engine.session("a").chat("hello").response == "OK."


def test_an_embedding_model_from_the_config():
    embedding = {"class": "llamamem.testing.KeywordEmbedding", "model": "k", "options": {"size": 9}}
    with create_engine({"store": {"type": "simple"}, "recall": {"embedding": embedding}}) as engine:
        engine.add([user("I like rowing")], "a")
        assert engine.search("rowing", "a")[0].text == "I like rowing"


@pytest.mark.parametrize(
    ("llm", "expected"),
    [
        ({"class": "llama_index.llms.nope.Nope"}, "pip install llama-index-llms-nope"),
        ({"class": "pathlib.Path"}, "is not a LlamaIndex LLM"),
        ({"class": "llama_index.llms.openai.OpenAI", "options": {"base_url": "x"}}, "no base_url"),
    ],
)
def test_a_class_that_cannot_be_used(llm, expected):
    with pytest.raises(ConfigError, match=expected):
        engine_with(model="gpt-4o", **llm)


def test_a_stock_store_is_refused():
    with pytest.raises(ConfigError, match="not SimpleChatStore"):
        create_engine(store=SimpleChatStore())


def test_a_cheaper_model_does_the_background_work(scripted_server):
    llm = {"base_url": scripted_server.url, "max_tokens": 5}
    config = {"llm": llm, "facts": {"model": "cheap"}, "recall": {"enabled": False}}
    with create_engine({**config, "store": {"type": "simple"}}) as engine:
        engine.session("a").chat("I live in Leeds")
        engine.flush()
    (request,) = scripted_server.background_prompts
    assert (request["model"], request.get("max_tokens")) == ("cheap", None)
