"""The manual's examples, with the real packages, do what it says of them."""

import re

import pytest

from llamamem.testing import KeywordEmbedding
from tests.helpers import ROOT, sent_text

PAGE = (ROOT / "docs/any-client.md").read_text(encoding="utf-8")
EXAMPLES = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL))


@pytest.mark.parametrize("name", ["openai", "agents_sdk", "langgraph", "pydantic_ai"])
def test_recall_and_recent_turns_are_sent_and_only_the_turn_is_stored(
    name, workplace, scripted_server, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    definitions = re.sub(r"^(print\(|engine.close).*", "", EXAMPLES, flags=re.MULTILINE)
    names = {"embedder": KeywordEmbedding()}
    exec(definitions.replace("create_engine()", "create_engine(embed_model=embedder)"), names)
    ask = names[f"ask_{name}"]
    scripted_server.say("Noted.", "Good morning.", "It is $750.")
    with names["engine"] as engine:
        ask("My deductible is $750.", "dana", "march")
        ask("Hello there", "dana", "june")
        assert ask("What is my deductible?", "dana", "june") == "It is $750."
        stored = [it.text for it in engine.session("dana", "june").messages()]
        ask("What is my deductible?", "sam", "june")
    assert stored == ["Hello there", "Good morning.", "What is my deductible?", "It is $750."]
    for_dana, for_sam = map(sent_text, scripted_server.prompts[-2:])
    assert "$750" in for_dana and "$750" not in for_sam
    assert for_dana.count("Good morning.") == for_dana.count("What is my deductible?") == 1
