import io
import json
import os
import sys

import pytest

from llamamem import create_engine
from llamamem.cli import main
from llamamem.testing import HttpError, call
from tests.helpers import assistant, calls, result, run_python, sent_text, user
from tests.servers import free_port

HOSTILE = "[bold red]hi[/] :smile: \x1b[2J\x1b]0;owned\x07\r\u202e"


@pytest.fixture
def llamamem(workplace, monkeypatch, capsys):
    """Runs the command in this process, and gives what it printed."""

    def run(*arguments, typed="", status=0):
        monkeypatch.setattr("sys.argv", ["llamamem", *arguments])
        data = io.BytesIO(typed.encode(errors="surrogateescape"))
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(data, "utf-8"))
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        assert ended.value.code == status, err
        return err if status else out

    return run


@pytest.fixture
def stored(workplace):
    with create_engine() as engine:
        step = [calls("c1", arguments='{"claim": 7}'), result("c1", "approved")]
        said = user("My boat is called Ada", timestamp="2024-03-01T09:30:00Z")
        engine.add([said, *step, assistant(HOSTILE)], "alex", "monday")
        engine.session("alex", "monday").state["plan"] = "gold"
        engine.add([user("My boat is called Bea")], HOSTILE, HOSTILE)


def test_the_loop_resumes_the_session(llamamem, scripted_server):
    scripted_server.say("One", HOSTILE)
    llamamem("chat", "First", "--user", "alex")
    printed = llamamem("chat", "--user", "alex", typed="Second\n\nThird\nexit\nNever\n")
    assert printed.splitlines()[1:] == ["OK."] and "\x1b" not in printed
    assert sent_text(scripted_server.prompts[-1]).split("\n")[1:4] == ["First", "One", "Second"]


@pytest.mark.usefixtures("stored")
def test_show(llamamem):
    assert "alex" in llamamem("show")
    assert "monday" in llamamem("show", "--user", "alex")
    printed = llamamem("show", "--user", "alex", "--session", "monday")
    for expected in ("2024-03-01 09:30", 'look_up({"claim": 7})', "approved", '"plan": "gold"'):
        assert expected in printed
    data = json.loads(llamamem("show", "--user", "alex", "--session", "monday", "--json"))
    assert (len(data["messages"]), data["state"]) == (4, {"plan": "gold"})
    assert "has no session" in llamamem("show", "--user", "alex", "--session", "x", status=1)


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize(
    "arguments",
    [
        ["show"],
        ["show", "--user", HOSTILE],
        ["show", "--user", HOSTILE, "--session", HOSTILE],
        ["show", "--user", "alex", "--session", "monday"],
        ["search", "boat", "--user", HOSTILE],
        ["search", "hi smile owned", "--user", "alex"],
        ["explain", "hi smile owned", "--user", "alex"],
    ],
)
def test_stored_text_is_never_markup_or_control_codes(llamamem, arguments):
    printed = llamamem(*arguments)
    assert "[bold red]hi[/] :smile:" in printed
    assert not set(printed) & set("\x1b\x07\r\u202e")


@pytest.mark.usefixtures("stored")
def test_search_and_reindex(llamamem):
    assert json.loads(llamamem("reindex", "--json"))["passages"] >= 4
    (hit,) = json.loads(llamamem("search", "boat", "-u", "alex", "--until", "2025-01-01", "--json"))
    assert (hit["text"], hit["session_id"]) == ("My boat is called Ada", "monday")
    assert "Nothing found" in llamamem("search", "boat", "--user", "nobody")


@pytest.mark.usefixtures("stored")
def test_explain_previews_without_a_model_and_shows_a_past_turn(llamamem, scripted_server):
    preview = llamamem("explain", "What is my boat called?", "--user", "alex")
    assert "called Ada" in preview and "of 4,000 tokens" in preview and "▒" in preview
    assert not scripted_server.prompts
    reply = json.loads(llamamem("chat", "What is my boat called?", "--user", "alex", "--json"))
    past = json.loads(llamamem("explain", "--user", "alex", "--turn", "1", "--json"))
    assert [hit["text"] for hit in past["recalled"]] == [hit["text"] for hit in reply["recalled"]]
    assert "no turn 2" in llamamem("explain", "--user", "alex", "--turn", "2", status=1)


@pytest.mark.usefixtures("stored")
def test_export_erase_and_replay(llamamem, workplace):
    llamamem("reindex")
    exported = llamamem("export", "--user", "alex")
    for typed in ("", "n\n"):
        assert "nothing was erased" in llamamem("erase", "--user", "alex", typed=typed, status=1)
    receipt = json.loads(llamamem("erase", "--user", "alex", "--json", typed="y\n"))
    assert (receipt["messages"], receipt["index_pending"]) == (4, False)
    assert json.loads(llamamem("erase", "--user", "alex", "--yes", "--json"))["messages"] == 0
    (workplace / "alex.json").write_text(exported)
    llamamem("replay", "alex.json")
    assert llamamem("export", "--user", "alex") == exported


def test_errors_are_one_message(llamamem, scripted_server, workplace, monkeypatch):
    (workplace / "typo.yaml").write_text("windw: {}")
    url = f"redis://:hunter2@127.0.0.1:{free_port()}"
    (workplace / "down.yaml").write_text(f"store: {{type: redis, url: '{url}'}}")
    scripted_server.say(HttpError(401))
    failures = {
        "did you mean window": llamamem("show", "--config", "typo.yaml", status=1),
        "127.0.0.1": llamamem("show", "--config", "down.yaml", status=1),
        "OPENAI_API_KEY": llamamem("chat", "Hi", status=1),
    }
    monkeypatch.delenv("OPENAI_BASE_URL")
    failures["no language model is set"] = llamamem("chat", status=1)
    for expected, printed in failures.items():
        assert expected in printed and printed.count("\n") == 1 and "hunter2" not in printed


def test_a_dotenv_file_is_read(workplace):
    (workplace / ".env").write_text(f"OPENAI_BASE_URL={os.environ['OPENAI_BASE_URL']}\n")
    without = {name: value for name, value in os.environ.items() if name != "OPENAI_BASE_URL"}
    assert run_python("-m", "llamamem", "chat", "Hi", env=without).stdout == "OK.\n"


def test_the_loop_prints_json_when_asked(llamamem, scripted_server):
    scripted_server.say("One")
    assert json.loads(llamamem("chat", "--json", "-u", "alex", typed="Hi\n"))["response"] == "One"


def test_input_that_is_not_text_is_one_message(llamamem, scripted_server):
    assert "not utf-8 text" in llamamem("chat", "-u", "alex", typed="caf\udce9\n", status=1)


def test_a_container_with_no_login_name(llamamem, stored, monkeypatch):
    monkeypatch.setattr("getpass.getuser", lambda: {}["uid not found"])
    assert "alex" in llamamem("show")
    assert "pass --user" in llamamem("chat", "Hi", status=1)


TOOLS_MODULE = """
from pathlib import Path
from llamamem import tool

@tool(approval=True)
def pay(claim: str) -> str:
    with Path("paid").open("a") as file:
        file.write(claim)
    return "paid"
"""


def test_the_chat_asks_before_a_marked_tool_runs(llamamem, scripted_server, workplace, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (workplace / "claims_tools.py").write_text(TOOLS_MODULE)
    chat = ["chat", "--user", "alex", "--tools", "claims_tools:pay"]
    scripted_server.say(call("pay", claim="C1"), "Not paid", call("pay", claim="C2"), "Paid")
    assert llamamem(*chat, "Pay C1", typed="too much\n") == "Not paid\n"
    assert "Reason: too much" in sent_text(scripted_server.prompts[-1])
    assert llamamem(*chat, "Pay C2") == ""
    assert not (workplace / "paid").exists()
    assert llamamem(*chat, typed="y\n") == "Paid\n"
    assert (workplace / "paid").read_text() == "C2"
    assert "cannot import" in llamamem("chat", "--tools", "claims_tools:nothing", status=1)


def test_commands_keep_to_their_tenant(llamamem):
    llamamem("chat", "My boat is called Ada", "--user", "alex", "--tenant", "acme")
    assert "Ada" in llamamem("show", "--tenant", "acme")
    assert "Ada" in llamamem("export", "--user", "alex", "--tenant", "acme")
    for elsewhere in ([], ["--tenant", "other"]):
        assert "Nothing is stored" in llamamem("show", *elsewhere)
        assert "Ada" not in llamamem("search", "boat", "--user", "alex", *elsewhere)
