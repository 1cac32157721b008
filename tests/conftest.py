import os

import pytest
from hypothesis import HealthCheck, settings

from llamamem import create_engine
from llamamem.testing import KeywordEmbedding

pytest_plugins = ["tests.servers", "pytester"]

PROVIDER_VARIABLES = ("OPENAI_", "ANTHROPIC_", "AZURE_", "AWS_", "GOOGLE_", "GEMINI_", "OLLAMA_")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def no_real_models(monkeypatch):
    """A developer's own key must never be used by a test, and no library may send traces."""
    for name in [name for name in os.environ if name.startswith(PROVIDER_VARIABLES)]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("LLAMAMEM_TOKEN", raising=False)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    # Or AWS's client would look for credentials in files and at a metadata address.
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "dummy-id")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "dummy-key")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture
def open_on_store(store_config, scripted_llm, tmp_path):
    """Opens engines on one store of each type. A second engine is a restart, or a neighbour."""
    engines = []

    def open_engine(config=None, **objects):
        config = dict(config or {})
        config["store"] = {"path": tmp_path / "store", **store_config, **config.get("store", {})}
        if engines and store_config["type"] == "simple":
            objects["store"] = engines[0].store
        defaults = {"llm": scripted_llm, "embed_model": KeywordEmbedding()}
        engines.append(create_engine(config, **defaults | objects))
        return engines[-1]

    yield open_engine
    for engine in reversed(engines):
        engine.close()


@pytest.fixture
def workplace(tmp_path, monkeypatch, scripted_server):
    """An empty working folder, with the scripted server as the default model's."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENAI_BASE_URL", scripted_server.url)
    return tmp_path
