import json
import runpy
import sys
from pathlib import Path

import pytest

from llamamem.cli import main
from tests.transcripts.conftest import chat, jsonl

SCRIPTS = Path(__file__).parents[2] / "scripts"
EXAMPLE = SCRIPTS / "example_transcript.jsonl"


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def command(*arguments, program=main):
        monkeypatch.setattr(sys, "argv", ["llamamem", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            program()
        return ended.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def config(write, scripted_server):
    return write({"llm": {"base_url": scripted_server.url}, "recall": {"enabled": False}})


def test_ask_without_a_model_says_so_and_shows_what_was_recalled(command):
    status, out, _ = command("replay", EXAMPLE, "--ask", "What is my deductible?")
    assert status == 0
    assert "Added 10 messages" in out and "No model is set" in out and "$750" in out


def test_ask_with_a_model(command, scripted_server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", scripted_server.url)
    scripted_server.say("It is $750.")
    _, out, _ = command("replay", EXAMPLE, "--ask", "What is my deductible?", "--json")
    assert json.loads(out)["response"] == "It is $750."
    (prompt,) = scripted_server.prompts
    assert "not $500" in prompt["messages"][-1]["content"]


def test_ask_needs_to_know_who_asks(command, write, config):
    path = write(jsonl(chat("a", user_id="ann"), chat("b", user_id="bob")))
    status, _, errors = command("replay", path, "--ask", "Who?", "-c", config)
    assert status == 1 and "--ask needs --user" in errors


def test_a_bad_record_sets_the_status_and_stays_text(command, write, config):
    path = write([{"role": "user", "content": "a"}, {"role": "[red]\x1b[2J", "content": "b"}])
    status, out, errors = command("replay", path, "-u", "u", "-c", config)
    assert status == 1 and "Added 1 message" in out
    assert "item 2" in errors and "[red]" in errors and "\x1b" not in errors


def test_a_dry_run_creates_nothing(command, tmp_path):
    status, out, _ = command("replay", EXAMPLE, "--dry-run", "--json")
    report = json.loads(out)
    assert (status, report["added"], list(tmp_path.iterdir())) == (0, 10, [])
    assert report["distill_tokens"] > 0


def test_rerun_writes_private_lines_and_a_table(command, config, tmp_path):
    status, out, _ = command("replay", EXAMPLE, "--rerun", "-c", config, "-o", "new.jsonl")
    turns = list(map(json.loads, (tmp_path / "new.jsonl").read_text().splitlines()))
    assert (status, [turn["new_reply"] for turn in turns]) == (0, ["OK."] * 5)
    assert "median latency" in out
    assert (tmp_path / "new.jsonl").stat().st_mode & 0o077 == 0
    assert not (tmp_path / ".llamamem").exists()


def test_rerun_never_overwrites_its_input(command, write, config):
    path = write(chat("a"))
    status, _, _ = command("replay", path, "-u", "u", "--rerun", "-c", config, "-o", path)
    assert (status, json.loads(path.read_text())) == (1, chat("a"))


def test_the_script_compares_two_configs(command, write, config, scripted_server):
    folder = write(EXAMPLE.read_text(), "logs/dana.jsonl").parent
    other = write({**json.loads(config.read_text()), "window": {"max_turns": 1}})
    scripted_server.script.default = lambda prompt: f"I see {len(prompt['messages'])} messages."

    def script():
        runpy.run_path(str(SCRIPTS / "compare_configs.py"), run_name="__main__")

    status, out, _ = command(folder, config, other, program=script)
    assert status == 0 and "3 of 5 replies differ." in out


def test_export_writes_utf_8_and_escapes_what_a_terminal_would_obey(command, write, config):
    text = "Café 東京 \x9b2J \u202e"
    command("replay", write(chat(text)), "-u", "u", "-c", config)
    _, out, _ = command("export", "-u", "u", "-c", config)
    assert "Café 東京 \\u009b2J \\u202e" in out
    assert json.loads(out)["sessions"][0]["messages"][0]["blocks"][0]["text"] == text


@pytest.mark.parametrize(
    "setting", ["  enabled:\xa0false", "\xa0\xa0enabled: false", "  enabled\xa0: false"]
)
def test_a_no_break_space_in_the_config_is_named(command, write, setting):
    config = write(f"recall:\n{setting}\n  max_tokens: 500\n")
    status, _, errors = command("replay", EXAMPLE, "-c", config)
    assert status == 1 and "line 2: replace the no-break space" in errors
