"""pytest fixtures. Installing llamamem makes them available, with no import."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from llamamem import Engine
    from llamamem.config import ConfigSource
    from llamamem.testing import ScriptedLLM, ScriptedServer

pytest.register_assert_rewrite("llamamem.testing.store_contract")


@pytest.fixture
def scripted_llm() -> ScriptedLLM:
    """The model of `memory_engine`. Give it lines with `say`, and read its `prompts`."""
    from llamamem.testing import ScriptedLLM

    return ScriptedLLM()


@pytest.fixture
def scripted_server() -> Iterator[ScriptedServer]:
    """A scripted model behind an OpenAI-compatible `url`, for testing whole processes."""
    from llamamem.testing import ScriptedServer

    with ScriptedServer() as server:
        yield server


@pytest.fixture
def make_memory_engine(
    scripted_llm: ScriptedLLM, tmp_path: Path
) -> Iterator[Callable[..., Engine]]:
    """Like `create_engine`, but never on the config's own store, index or models.

    The engines of one test share a throwaway file store, so a second one is a restart.
    """
    from llamamem import create_engine
    from llamamem.config import load_config
    from llamamem.testing import KeywordEmbedding

    def make(config: ConfigSource = None, **objects: Any) -> Engine:
        defaults: dict[str, Any] = {"llm": scripted_llm, "embed_model": KeywordEmbedding()}
        scratch = load_config(config).with_changes(
            store={"type": "file", "url": None, "path": tmp_path / "llamamem"},
            recall={"url": None, "path": None},
            summaries={"model": None},
            facts={"model": None},
        )
        return engines.enter_context(create_engine(scratch, **defaults | objects))

    with ExitStack() as engines:
        yield make


@pytest.fixture
def memory_engine(make_memory_engine: Callable[..., Engine]) -> Engine:
    """A throwaway engine with default settings, `scripted_llm` and an offline embedder."""
    return make_memory_engine()
