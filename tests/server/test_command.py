"""`llamamem serve`, as a process."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil

from llamamem.testing import call
from tests.helpers import ROOT, WINDOW_ONLY, run_python, user
from tests.server.conftest import path
from tests.servers import free_port, wait_until

TOOLS = """
from llamamem import tool

@tool(approval=True)
def pay(claim_id: str) -> str:
    "Pay a claim."
    with open("payments.txt", "a") as file:
        file.write(claim_id)
    return "Paid"
"""
JUNE = path("dana", "june")


@contextmanager
def command(folder, workers, *arguments, **variables):
    (folder / "c.yaml").write_text(str(WINDOW_ONLY))
    port, log = free_port(), folder / "output.txt"
    arguments = ["serve", "-c", "c.yaml", "--port", port, "--workers", workers, *arguments]
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "llamamem", *map(str, arguments)],
            env={**os.environ, "PYTHONPATH": str(ROOT), **variables},
            stdout=output,
            stderr=output,
        )

    def is_ready():
        assert process.poll() is None, log.read_text()
        text = log.read_text()
        return text.count("startup complete") == workers and "running on" in text

    try:
        wait_until(is_ready, 110)
        # Without keep-alive, each request may go to another worker.
        options = {"timeout": 60, "trust_env": False, "headers": {"connection": "close"}}
        transport = httpx.HTTPTransport(retries=3)
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", transport=transport, **options
        ) as http:
            yield process, http, log
    finally:
        process.terminate()
        process.wait(60)


def test_workers_share_the_printed_token_the_store_and_approvals(workplace, scripted_server):
    (workplace / "claims.py").write_text(TOOLS)
    scripted_server.say(call("pay", claim_id="CLM-1"), "It is paid.")
    with command(workplace, 2, "--tools", "claims:pay") as (process, http, log):
        assert {it.laddr.ip for it in psutil.Process(process.pid).net_connections()} == {
            "127.0.0.1"
        }
        assert http.get("/v1/health").status_code == 401
        http.headers["authorization"] = f"Bearer {log.read_text().splitlines()[0].split()[-1]}"
        for number in range(10):
            http.post(f"{JUNE}/messages", json={"messages": [user(f"Note {number}")]})
            assert len(http.get(f"{JUNE}/messages").json()) == number + 1
        (waiting,) = http.post(f"{JUNE}/reply", json={"message": "Pay"}).json()["pending"]
        approval = {"decisions": [{"call_id": waiting["id"], "approve": True}], "turn_id": "r1"}
        for _ in range(4):
            assert http.post(f"{JUNE}/reply", json=approval).json()["response"] == "It is paid."
    assert (workplace / "payments.txt").read_text() == "CLM-1"
    assert "dana" not in log.read_text() and "Traceback" not in log.read_text()


def test_a_given_token_is_used_and_not_printed(workplace):
    with command(workplace, 1, LLAMAMEM_TOKEN="hush") as (_, http, log):
        assert (
            http.get("/v1/token", headers={"authorization": "Bearer hush"}).json()["name"]
            == "admin"
        )
    assert "hush" not in log.read_text()


def test_workers_that_could_not_share_a_store_are_refused(tmp_path):
    (config := tmp_path / "c.yaml").write_text("store: {type: simple}")
    run = run_python("-m", "llamamem", "serve", "-c", config, "--workers", 2)
    assert run.returncode == 1 and "`simple` store" in run.stderr
