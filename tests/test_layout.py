"""Imports point one way, and the heavy ones wait until they are needed."""

import ast

import pytest

from tests.helpers import ROOT, run_python

# Each may import only from its own line's earlier names and from the lines above it.
LAYERS = """
errors runtime privacy.numbers privacy.masking config records privacy.redaction dialects
stores.contract repository
privacy.audit privacy.keyring privacy.encryption privacy.rekeying
stores models
recall
memory privacy
distill agent
archive erasure retention health
session client_context catalogue layers engine factory
adapters server
transcripts evaluation testing
cli __main__
""".split()  # noqa: SIM905


def layer_of(parts):
    return ".".join(parts) if ".".join(parts) in LAYERS else parts[0]


def imported_at_run_time(node):
    if isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test):
        return
    if isinstance(node, ast.ImportFrom) and node.module.startswith("llamamem."):
        yield layer_of(node.module.split(".")[1:])
    for child in ast.iter_child_nodes(node):
        yield from imported_at_run_time(child)


def test_imports_point_one_way():
    package, upward = ROOT / "llamamem", []
    for path in set(package.rglob("*.py")) - {package / "__init__.py"}:
        own = LAYERS.index(layer_of(path.relative_to(package).with_suffix("").parts))
        imported = imported_at_run_time(ast.parse(path.read_text(encoding="utf-8")))
        upward += [(path.name, name) for name in imported if LAYERS.index(name) > own]
    assert upward == []


LIGHT = {"llama_index", "numpy", "pydantic"}
WHEN_USED = {
    "openai",
    "qdrant_client",
    "fastembed",
    "onnxruntime",
    "redis",
    "psycopg",
    "matplotlib",
}


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import llamamem, llamamem.testing", LIGHT),
        ("from llamamem.cli import app; app(['--help'], standalone_mode=False)", LIGHT),
        (
            "from llamamem.cli import app; app(['show'], standalone_mode=False)",
            {"llama_index.core"},
        ),
        ("import llamamem; llamamem.create_engine({'llm': {'api_key': 'k'}})", set()),
    ],
)
def test_heavy_libraries_load_late(code, unwanted, tmp_path):
    run = run_python("-c", f"{code}; import sys; print(*sys.modules)", check=True, cwd=tmp_path)
    assert not set(run.stdout.splitlines()[-1].split()) & (unwanted | WHEN_USED)
