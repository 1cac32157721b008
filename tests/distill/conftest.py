import pytest

from llamamem.distill import asking, distiller
from llamamem.runtime import worker
from llamamem.testing import ScriptedLLM
from tests.distill.kit import FACTS_ONLY


@pytest.fixture(autouse=True)
def only_on_flush(monkeypatch):
    """Tests decide when work runs, and do not wait between tries."""
    monkeypatch.setattr(distiller, "NOTICE_SECONDS", 3600)
    monkeypatch.setattr(distiller, "FIRST_SWEEP_SECONDS", 3600)
    monkeypatch.setattr(worker, "FIRST_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(asking, "PAUSES", (0,) * len(asking.PAUSES))


@pytest.fixture
def engine_with(make_memory_engine):
    """An engine whose model answers the prompts for summaries and facts with `background`."""
    return lambda background, config=FACTS_ONLY: make_memory_engine(
        config, llm=ScriptedLLM(background=background)
    )
