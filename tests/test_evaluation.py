import gzip
import json

import pytest
from typer import Typer
from typer.testing import CliRunner

from llamamem import LlamaMemError
from llamamem.cli import eval as command
from llamamem.config import load_config
from llamamem.evaluation.dataset import read_sets, sampled
from llamamem.evaluation.measures import answer_f1, evidence_recall
from llamamem.evaluation.run import evaluate
from llamamem.testing import KeywordEmbedding, ScriptedLLM
from tests.helpers import ROOT, run_python


def conversation(user_id="u", **question):
    said = ["My boat is moored in Kiel harbour."]
    said += [f"Note {n}: the weather stayed dull all day." for n in range(30)]
    messages = [{"id": f"m{n}", "role": "user", "content": text} for n, text in enumerate(said)]
    asked = {"question": "Where is my boat?", "answer": "Kiel", "kind": "place", "evidence": ["m0"]}
    sessions = [{"session_id": "s", "messages": messages}]
    return {"user_id": user_id, "sessions": sessions, "questions": [asked | question]}


@pytest.fixture
def data(tmp_path):
    path = tmp_path / "boats.jsonl.gz"
    path.write_bytes(gzip.compress("\n".join(json.dumps(conversation(u)) for u in "ab").encode()))
    return path


def test_the_measures():
    assert evidence_recall(["a b c d e f"], "x A, b c d e!") == 0.5
    assert evidence_recall(["yes", "no", "🙂"], "user: Yes. nothing") == 0.5
    assert answer_f1("In Kiel, Germany", "kiel") == 0.5


def test_it_compares_systems_and_scores_answers_in_a_scratch_store(data, tmp_path):
    own = {"store": {"path": tmp_path / "own"}, "recall": {"path": tmp_path / "own-index"}}
    llm = ScriptedLLM("Kiel", "In Kiel", "Oslo", "At Kiel")
    objects = {"llm": llm, "embed_model": KeywordEmbedding()}
    results = evaluate(read_sets([data]), load_config(own), [100], answers=True, **objects)
    assert {it.system: it.evidence_recall for it in results} == {
        "llamamem": 1,
        "dense": 1,
        "newest": 0,
    }
    assert all(it.max_tokens <= 100 and it.questions == 2 for it in results)
    assert (results[0].by_kind, results[0].answer_f1) == ({"place": 1}, 0.5)
    assert (results[1].answer_found, results[2].answer_found) == (1, None)
    assert all("Kiel harbour" in str(prompt) for prompt in llm.prompts)
    assert list(tmp_path.iterdir()) == [data]


def test_it_asks_at_the_labelled_moment_and_counts_overruled_and_unrelated_text(tmp_path):
    user = conversation(question="What did we discuss yesterday?", asked_at="2024-03-02T09:00:00Z")
    said = user["sessions"][0]["messages"]
    said[0]["timestamp"] = "2024-03-01T09:00:00Z"
    said.append({"id": "new", "role": "user", "content": "She lies at Hamburg these days."})
    user["questions"][0]["outdated"] = [["m0", "new"], ["m1", "new"]]
    (tmp_path / "a.jsonl").write_text(json.dumps(user))
    sets, config = read_sets([tmp_path / "a.jsonl"]), load_config({"llm": None})
    ours, *_ = evaluate(sets, config, [200], unrelated=["Define onomatopoeia."])
    assert (ours.evidence_recall, ours.overruled, ours.overruled_alone) == (1, 2, 1)
    assert ours.unrelated_tokens == 0
    ours, *_ = evaluate(sets, config, [200], unrelated=["Where is the boat moored?"])
    assert ours.unrelated_tokens > 0


def test_a_sample_of_the_questions_drops_the_users_who_have_none_left(data):
    (users,) = read_sets([data]).values()
    assert [user.user_id for user in sampled(users, 1)] == ["a"]
    assert sampled(users, 9) == users


def test_the_command_prints_a_table_or_json_and_plots(data, workplace):
    app = Typer()
    app.command()(command.evaluate)
    arguments = [str(data), "-b", "10", "-b", "100"]
    printed = CliRunner().invoke(app, [*arguments, "--plot", "out.png"], catch_exceptions=False)
    assert "llamamem 0.000 1.000 place 0.000 1.000" in " ".join(printed.stdout.split())
    assert (workplace / "out.png").read_bytes().startswith(b"\x89PNG")
    first = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)[0]
    assert (first["set"], first["budget"], first["tokens"]) == ("boats", 10, 0)
    assert not (workplace / ".llamamem").exists()


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", "", "holds no questions"),
        ("a.jsonl", "\n{", "line 2"),
        ("a.jsonl", '{"user_id": "u"}', "missing required field `sessions`"),
        ("a.jsonl", json.dumps(conversation(evidence=["m99"])), "cites 'm99'"),
        ("a.jsonl", json.dumps(conversation(evidence=[])), "no evidence"),
        ("a.jsonl", json.dumps(conversation(outdated=[["m0", "x"]])), "cites 'x'"),
        ("a.jsonl", json.dumps(conversation(asked_at="soon")), "asked_at"),
        ("a.jsonl.gz", "not gzip", "cannot read"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, name, content, complaint):
    (tmp_path / name).write_text(content)
    with pytest.raises(LlamaMemError, match=complaint):
        read_sets([tmp_path / name])


def test_the_fitting_script_learns_to_favour_matches(data):
    lines = run_python(str(ROOT / "scripts/fit_ranking.py"), str(data), check=True).stdout
    weights = json.loads(lines.splitlines()[0].removeprefix("FITTED = ").replace("'", '"'))
    assert weights["match"] > 0
    assert "each conversation left out 1.000" in " ".join(lines.split())
