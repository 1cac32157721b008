import socket
import threading
from contextlib import contextmanager
from urllib.parse import quote

import httpx
import pytest
import uvicorn

from llamamem import tool
from llamamem.server import create_app
from tests.servers import wait_until

# Each token's secret is its name, after "secret-".
LIMITS = {
    "staff": {},
    "auditor": {"read_only": True},
    "acme": {"tenant": "acme"},
    "dana": {"user": "dana", "shared": ["house"]},
    "dana-reading": {"user": "dana", "read_only": True},
    "acme-dana": {"tenant": "acme", "user": "dana"},
}
SERVER = {
    "tokens": {name: {"token": f"secret-{name}", **limits} for name, limits in LIMITS.items()},
    "max_request_bytes": 100_000,
}


def bearer(name):
    return {"Authorization": f"Bearer secret-{name}"}


def path(user, session=None):
    def segment(name):
        return f"={name}" if name in ("", ".", "..") else quote(name, "", errors="surrogatepass")

    return f"/v1/users/{segment(user)}" + (
        "" if session is None else f"/sessions/{segment(session)}"
    )


@contextmanager
def serving(app):
    """Runs an app on a loopback port, and gives its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", access_log=False))
    with socket.socket(proto=socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(30)


@pytest.fixture
def payments():
    return []


@pytest.fixture
def engine(make_memory_engine, payments):
    @tool(approval=True)
    def pay(claim_id: str, amount: int = 0, card: str = "") -> str:
        """Pay a claim."""
        payments.append(card or claim_id)
        return f"Paid {claim_id}"

    def look_up(claim_id: str) -> str:
        """Find a claim."""
        return f"{claim_id}: water damage, assessed at $2,400"

    return make_memory_engine(
        {"server": SERVER, "privacy": {"redact": ["card"]}}, tools=[pay, look_up]
    )


@pytest.fixture
def url(engine):
    with serving(create_app(engine)) as url:
        yield url


@pytest.fixture
def http(url):
    with httpx.Client(base_url=url, headers=bearer("staff"), timeout=60, trust_env=False) as client:
        yield client
