"""A store written by format version 1 must open whole in every later release. Never rewrite it."""

import json
import shutil

import pytest

from llamamem import create_engine
from llamamem.testing import KeywordEmbedding
from tests.helpers import ROOT, roles

FIXTURE = ROOT / "tests" / "fixtures" / "store_v1"


@pytest.fixture
def engine(tmp_path, scripted_llm):
    shutil.copy(FIXTURE / "chat.sqlite3", tmp_path)
    config = {"store": {"path": tmp_path}, "window": {"token_limit": 200}}
    with create_engine(config, llm=scripted_llm, embed_model=KeywordEmbedding()) as engine:
        yield engine


def test_all_of_it_reads_as_it_was_exported(engine):
    exports = json.loads((FIXTURE / "exports.json").read_text(encoding="utf-8"))
    exports = [export | {"llamamem_export": 2} for export in exports]
    assert [engine.export(user_id) for user_id in engine.users()] == exports


def test_it_is_still_in_working_order(engine, scripted_llm):
    claims = engine.session("dana", "claims")
    assert roles(claims.chat_history) == "uauauataua"
    assert claims.chat("Pay CLM-48213", turn_id="pay-1").response == "It is paid."
    assert claims.state == {"customer_id": "C-1001"}
    assert claims.explain("pay-1").recalled.hits
    assert [fact.text for fact in engine.facts("dana")] == [
        "The user's deductible is $750",
        "The user wants replies in French",
    ]
    assert engine.search("Grüße", "Zoë/☃")[0].session_id == "a:b"
    engine.session("dana", "long").chat("Hello again")
    assert "<conversation_summary>" in scripted_llm.prompts[0]
