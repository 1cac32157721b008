import pytest

from tests.agent.kit import ASK


@pytest.fixture(params=ASK)
def ask(request):
    return ASK[request.param]


@pytest.fixture
def paid():
    return []


@pytest.fixture
def quick_takeover(monkeypatch):
    monkeypatch.setattr("llamamem.repository.leases.BEAT_SECONDS", 0.05)
    monkeypatch.setattr("llamamem.repository.leases.SILENCE_SECONDS", 1.5)
