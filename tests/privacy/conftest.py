import pytest

from llamamem.testing import ScriptedLLM
from tests.helpers import deductible_facts


@pytest.fixture
def scripted_llm():
    return ScriptedLLM(background=deductible_facts)
