"""`forget`, `audit`, `erase --all`, `keygen` and `encrypt`."""

import json

import pytest
from typer.testing import CliRunner

from llamamem import ConfigError, InputError, create_engine
from llamamem.cli import app
from tests.helpers import WINDOW_ONLY, assistant, user
from tests.privacy.kit import folder_bytes


@pytest.fixture(autouse=True)
def store(workplace):
    with create_engine(WINDOW_ONLY) as engine:
        engine.add([user("My \x1b[2J divorce is final"), assistant("Noted"), user("Hello")], "dana")
        engine.tenant("acme").add([user("Hello")], "erin")
    (workplace / "c.yaml").write_text(json.dumps(WINDOW_ONLY))


def run(*arguments, answer=""):
    options = {"input": answer, "catch_exceptions": False}
    return CliRunner().invoke(app, [*arguments, "--config", "c.yaml"], **options)


def test_forget_shows_the_matches_and_asks_first():
    dry = run("forget", "my divorce", "--user", "dana", "--dry-run")
    assert "Would forget: messages 2" in dry.stdout and "\x1b" not in dry.stdout
    with pytest.raises(InputError, match="nothing was forgotten"):
        run("forget", "my divorce", "--user", "dana", answer="n\n")
    done = run(
        "forget", "--about", "divorce", "-u", "dana", "--actor", "ann", "--json", answer="y\n"
    )
    assert "Noted" in done.stderr and json.loads(done.stdout)["messages"] == 2
    assert "Nothing matches" in run("forget", "my divorce", "--user", "dana", "--yes").stdout
    assert "no message or fact" in run("forget", "--id", "x", "--user", "dana").stderr
    first = json.loads(run("audit", "--user", "dana", "--json").stdout)[0]
    assert (first["action"], first["actor"], first["counts"]["messages"]) == ("forget", "ann", 2)
    assert "forget" in run("audit").stdout


def test_a_whole_tenant_is_erased():
    for arguments in (["--all"], ["--tenant", "acme"], ["--tenant", "acme", "--all", "-u", "erin"]):
        with pytest.raises(InputError):
            run("erase", *arguments, "--yes")
    assert "messages 1" in run("erase", "--tenant", "acme", "--all", answer="y\n").stdout
    assert "Hello" in run("export", "--user", "dana").stdout


def test_a_new_key_encrypts_the_store(workplace):
    with pytest.raises(ConfigError, match="keygen"):
        run("encrypt")
    key = CliRunner().invoke(app, ["keygen"]).stdout.strip()
    (workplace / "c.yaml").write_text(json.dumps(WINDOW_ONLY | {"privacy": {"key": key}}))
    assert "users 2" in run("encrypt").stdout
    assert "records 0" in run("encrypt").stdout
    assert b"divorce" not in folder_bytes(workplace / ".llamamem")
    assert "divorce" in run("export", "--user", "dana").stdout
