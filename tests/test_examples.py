import json
import re
import subprocess
import sys
import uuid
from contextlib import contextmanager

import httpx
import pytest

from llamamem.testing import HttpError, call
from tests.helpers import ROOT, run_python, sent_text
from tests.servers import RedisServer, free_port, wait_until

pytestmark = pytest.mark.usefixtures("workplace")


def run_example(name):
    return run_python(ROOT / "scripts" / "examples" / f"{name}.py", check=True).stdout


def test_claims_assistant(scripted_server):
    for claim_id in ("CLM-48213", "CLM-48231"):
        scripted_server.say(call("find_claim", claim_id=claim_id), "Here you are.")
    printed = run_example("claims_assistant")
    assert "CLM-48213 is approved" in printed and "has no claim CLM-48231" in printed
    sent = sent_text(scripted_server.prompts[-1])
    assert '"open_claim": "CLM-48213"' in sent and "C-1001" not in sent


def test_finance_coach():
    assert "recalled from monday: I'm trying to save $20k" in run_example("finance_coach")


def test_stock_agent(scripted_server):
    scripted_server.say("Noted.", call("monthly_saving", goal=6000, months=12), "$500 a month.")
    assert run_example("stock_agent") == "Noted.\n$500 a month.\n"
    assert "$6,000 saved" in sent_text(scripted_server.prompts[1])


@contextmanager
def claims_service(workplace):
    port, log = free_port(), workplace / "uvicorn.log"
    command = [sys.executable, "-m", "uvicorn", "scripts.examples.claims_service:app"]
    command += ["--app-dir", ROOT, "--workers", "2", "--port", str(port)]
    command += ["--timeout-worker-healthcheck", "60"]
    with log.open("w") as output, subprocess.Popen(command, stderr=output) as server:
        try:
            wait_until(lambda: log.read_text().count("startup complete") == 2, 120)
            # Each request is on a new connection, which either worker may take.
            headers = {"X-User": "dana", "Connection": "close"}
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers=headers) as client:
                client.timeout = 60
                yield client
        finally:
            server.terminate()


def events(response):
    found = re.findall(r"event: (\w+)\ndata: (.*)", response.raise_for_status().text)
    return [(name, json.loads(data)) for name, data in found]


def test_claims_service_with_two_workers_and_a_restart(workplace, scripted_server, monkeypatch):
    def ask(path, message):
        return client.post(path, json={"message": message})

    with RedisServer() as redis:
        monkeypatch.setenv("REDIS_URL", redis.url)
        with claims_service(workplace) as client:
            for insurer, deductible in [("acme", "$750"), ("birch", "$1,200")]:
                *_, (_, done) = events(ask(f"/{insurer}/sessions/may", "Is hail damage covered?"))
                assert deductible in done["citations"][0]["text"]
                assert deductible in sent_text(scripted_server.prompts[-1])

            ask("/acme/sessions/may", "My boat is called Ada")
            for insurer in ["acme", "birch"] * 3:
                ask(f"/{insurer}/sessions/{uuid.uuid4()}", "What is my boat called?")
                assert ("Ada" in sent_text(scripted_server.prompts[-1])) == (insurer == "acme")

            scripted_server.say(HttpError(400))
            assert events(ask("/acme/sessions/june", "Hello?"))[0][0] == "error"
            scripted_server.say(*(call(it, claim_id="CLM-1") for it in ("find_claim", "pay_claim")))
            seen = events(ask("/acme/sessions/june", "Please pay CLM-1"))
            assert [name for name, _ in seen] == ["tool", "progress", "result", "done"]
            assert not (workplace / "payments.sqlite3").exists()

        with claims_service(workplace) as client:
            (pending,) = client.get("/acme/sessions/june").json()["pending"]
            assert [pending] == seen[-1][1]["pending"]
            approval = [{"call_id": pending["id"], "is_approved": True}]
            assert ask("/birch/sessions/june", approval).status_code == 400
            assert ("result", "Paid $1250 for CLM-1.") in events(
                ask("/acme/sessions/june", approval)
            )
            assert ask("/acme/sessions/june", approval).status_code == 400
            page = client.get("/acme/sessions/june", params={"limit": 2}).json()["messages"]
            assert [it["text"] for it in page] == ["Paid $1250 for CLM-1.", "OK."]
            assert client.get("/acme/sessions").json()[-1]["session_id"] == "june"
            assert client.delete("/acme/me").json()["sessions"] == 5
            assert len(client.get("/birch/sessions").json()) == 4
