from contextlib import ExitStack

import pytest

from llamamem import create_engine
from tests.helpers import WINDOW_ONLY
from tests.providers import stand_ins


@pytest.fixture(params=stand_ins.ALL, ids=lambda kind: kind.__name__)
def provider(request):
    with request.param() as server:
        yield server


@pytest.fixture
def open_engine(tmp_path):
    """Opens engines on one store, each for a stand-in or an `llm` section."""
    with ExitStack() as engines:

        def open_engine(server, config=None, **objects):
            llm = {"max_retries": 0, **getattr(server, "llm", server)}
            config = {**WINDOW_ONLY, "store": {"path": tmp_path}, "llm": llm, **(config or {})}
            return engines.enter_context(create_engine(config, **objects))

        yield open_engine
