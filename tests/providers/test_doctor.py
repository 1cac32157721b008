import json

import pytest
import yaml
from typer.testing import CliRunner

from llamamem import create_engine
from llamamem.cli import app
from llamamem.testing import HttpError
from tests.helpers import user
from tests.servers import free_port

KEYWORDS = {"class": "llamamem.testing.KeywordEmbedding", "model": "k"}


@pytest.fixture
def doctor(workplace):
    def run(*arguments, **config):
        config["recall"] = {"embedding": KEYWORDS, **config.get("recall", {})}
        (workplace / "app.yaml").write_text(yaml.safe_dump(config))
        return CliRunner().invoke(app, ["doctor", "-c", "app.yaml", *arguments])

    return run


def test_a_sound_set_up_passes_and_is_left_as_it_was(doctor, scripted_server):
    with create_engine({"llm": None, "recall": {"enabled": False}}) as engine:
        engine.add([user("I live in Leeds")], "ann")
    result = doctor(facts={"model": "cheap"})
    lines = [line.split(":")[0].split() for line in result.output.splitlines()]
    assert lines == [
        ["ok", it] for it in ("config", "store", "embedder", "index", "model", "model")
    ]
    assert result.exit_code == 0
    assert [it["model"] for it in scripted_server.prompts] == ["gpt-6-luna", "cheap"]
    assert not scripted_server.background_prompts
    with create_engine({"llm": None, "recall": {"enabled": False}}) as engine:
        assert (engine.users(), engine.tenant("llamamem-doctor").users()) == (["ann"], [])


@pytest.mark.parametrize(
    ("config", "part", "advice"),
    [
        ({"windw": {}}, "config", "docs/configuration.md"),
        ({"store": {"type": "redis", "url": "redis://:hunter2@{dead}"}}, "store", "store.url"),
        ({"store": {"path": "app.yaml"}}, "store", "store.path"),
        ({"recall": {"embedding": KEYWORDS | {"class": "no.Such"}}}, "embedder", "its class"),
        ({"recall": {"url": "http://{dead}", "api_key": "hunter2"}}, "index", "recall.url"),
        ({"llm": {"base_url": "http://{dead}/v1?key=hunter2"}}, "model", "server is running"),
        ({"llm": {"class": "no.Such", "model": "m"}}, "model", "Install"),
    ],
)
@pytest.mark.filterwarnings("ignore:Api key is used with an insecure connection")
def test_each_failure_is_named_with_what_to_do(doctor, config, part, advice):
    config = json.loads(json.dumps(config).replace("{dead}", f"127.0.0.1:{free_port()}"))
    result = doctor("--json", **config)
    (failed,) = [it for it in json.loads(result.stdout) if it["status"] == "failed"]
    assert (result.exit_code, failed["name"]) == (1, part)
    assert advice in failed["advice"] and "hunter2" not in result.output


@pytest.mark.parametrize(
    ("status", "advice"),
    [(401, "api_key"), (404, "/v1"), (429, "credit"), (400, "function_calling")],
)
def test_a_refusal_by_the_model_is_explained(doctor, scripted_server, status, advice):
    scripted_server.say(HttpError(status))
    result = doctor(recall={"enabled": False})
    assert result.exit_code == 1 and advice in result.output.splitlines()[-1]
