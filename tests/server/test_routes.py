"""Each route does what the engine's own method does."""

import json
import threading

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from llamamem.server import create_app
from llamamem.testing import Cut, HttpError, call
from tests.helpers import assistant, user
from tests.server.conftest import bearer, path
from tests.servers import wait_until

DANA, JUNE = path("dana"), path("dana", "june")
QUESTION = {"question": "What is my deductible?"}


def events(response):
    assert response.headers["content-type"].startswith("text/event-stream")
    blocks = [it.split("\n") for it in response.text.split("\n\n") if it.startswith("event")]
    return [(kind.removeprefix("event: "), json.loads(data[6:])) for kind, data in blocks]


@pytest.fixture(autouse=True)
def march(http):
    said = [user("My deductible is $750.", metadata={"channel": "phone"}), assistant("Noted.")]
    assert http.post(f"{path('dana', 'march')}/messages", json={"messages": said}).json() == {
        "added": 2
    }


def test_context_is_the_engines(http, engine):
    found = http.post(f"{JUNE}/context", json=QUESTION).json()
    direct = engine.context(QUESTION["question"], "dana", "june")
    assert "$750" in found["text"]
    assert (found["text"], found["messages"]) == (direct.text, direct.messages)
    assert [hit["source_id"] for hit in found["hits"]] == [hit.source_id for hit in direct.hits]


def test_a_fenced_reply_is_refused_after_an_erasure(http, engine):
    fence = http.post(f"{JUNE}/context", json=QUESTION).json()["fence"]
    assert http.delete(DANA).json()["messages"] == 2
    late = http.post(f"{JUNE}/messages", json={"messages": [assistant("$750")], "fence": fence})
    assert (late.status_code, engine.users()) == (409, [])


def test_search_takes_filters(http):
    def texts(**filters):
        found = http.post(f"{DANA}/search", json={"query": "deductible", "limit": 1, **filters})
        return [hit["text"] for hit in found.json()["hits"]]

    assert texts() == texts(where={"channel": "phone"}) == ["My deductible is $750."]
    assert texts(where={"channel": "web"}) == texts(kind="fact") == texts(until="2020-01-01") == []


def test_chat_streams_steps_and_waits_for_approval(http, scripted_llm, payments):
    scripted_llm.say(
        call("look_up", claim_id="CLM-1"), call("pay", claim_id="CLM-1"), "It is paid."
    )
    asked = events(http.post(f"{JUNE}/chat", json={"message": "Pay CLM-1"}))
    assert [kind for kind, _ in asked if kind != "tool_call"] == ["tool_result", "done"]
    (waiting,) = asked[-1][1]["pending"]
    assert [waiting] == http.get(f"{JUNE}/pending").json() and payments == []
    assert http.get(f"{DANA}/sessions").json()[-1]["pending"] == 1

    decision = {"call_id": waiting["id"], "approve": True}
    other = {"decisions": [decision | {"arguments": {"claim_id": "CLM-2"}}]}
    assert http.post(f"{JUNE}/chat", json=other).status_code == 400
    approval = {"decisions": [decision], "turn_id": "r2"}
    resumed = events(http.post(f"{JUNE}/chat", json=approval))
    assert [data["text"] for kind, data in resumed if kind == "delta"] == ["It", " is", " paid."]
    assert http.post(f"{JUNE}/reply", json=approval).json()["response"] == "It is paid."
    assert payments == ["CLM-1"]


def test_a_failing_model_is_reported_without_its_own_words(http, scripted_llm):
    scripted_llm.say(Cut("It is"), HttpError(401, "Incorrect key sk-123"))
    streamed = events(http.post(f"{JUNE}/chat", json={"message": "Hello"}))
    assert [kind for kind, _ in streamed] == ["delta", "delta", "error"]
    whole = http.post(f"{JUNE}/reply", json={"message": "Hello"})
    assert whole.status_code == 502 and "sk-123" not in whole.text


def test_a_client_that_leaves_ends_the_turn(http, engine, scripted_llm):
    started, released = threading.Event(), threading.Event()
    scripted_llm.say(lambda prompt: started.set() or (released.wait(60) and "Too late"))
    with http.stream("POST", f"{JUNE}/chat", json={"message": "Hello"}):
        wait_until(started.is_set)
    wait_until(engine.session("dana", "june").messages)
    released.set()
    assert [it.cut for it in engine.session("dana", "june").messages()] == [False, True]


def test_sessions_and_messages_come_in_pages(http):
    for number in range(3):
        http.post(f"{JUNE}/reply", json={"message": f"Deductible question {number}"})
    assert http.patch(JUNE, json={"title": "Questions"}).status_code == 204
    assert [it["title"] for it in http.get(f"{DANA}/sessions?limit=1").json()] == ["Questions"]
    assert http.get(f"{DANA}/sessions?before=june").json()[0]["session_id"] == "march"
    last = http.get(f"{JUNE}/messages?limit=2").json()
    earlier = http.get(f"{JUNE}/messages", params={"before": last[0]["id"]}).json()
    assert (len(earlier), last[0]["text"]) == (4, "Deductible question 2")
    why = http.get(f"{JUNE}/messages/{earlier[1]['id']}/explanation").json()
    assert "$750" in why["recalled"]["hits"][0]["text"] and len(why["turns"]) == 1
    assert http.get(f"{JUNE}/messages/none/explanation").status_code == 404


def test_facts_are_added_corrected_and_removed(http):
    old = http.post(f"{DANA}/facts", json={"text": "Dana lives in Denver"}).json()
    new = http.post(f"{DANA}/facts", json={"text": "Dana lives in Reno", "topic": old["topic"]})
    history = http.get(f"{DANA}/facts?history=true").json()
    assert [it["superseded_by"] for it in history] == [new.json()["id"], None]
    assert http.post(f"{DANA}/facts/{old['id']}/remove").status_code == 204
    assert http.get(f"{DANA}/facts").json() == []


def test_removals_and_exports_name_the_token_in_the_audit_log(http, engine):
    assert http.get(DANA).json() == {"sessions": 1, "messages": 2, "facts": 0}
    assert http.get(f"{DANA}/export", headers=bearer("auditor")).json()["user_id"] == "dana"
    preview = http.post(f"{DANA}/forget", json={"about": "deductible", "dry_run": True}).json()
    assert preview["matches"] and len(engine.session("dana", "march").messages()) == 2
    http.post(f"{DANA}/forget", json={"about": "deductible"}, headers=bearer("dana"))
    assert "$750" not in http.post(f"{JUNE}/context", json=QUESTION).text
    http.post(f"{DANA}/facts", json={"text": "Dana lives in Reno"})
    http.delete(DANA)
    entries = [(it["action"], it["actor"]) for it in http.get(f"{DANA}/audit").json()]
    assert entries == [(it.action, it.actor) for it in engine.audit("dana")]
    assert [actor for _, actor in entries] == ["auditor", "dana", "staff", "staff"]


def test_users_are_found_by_part_of_their_id_from_one_listing(http, engine, monkeypatch):
    for name in ("Dan", "danielle", "sam"):
        engine.add([user("Hi")], name)
    monkeypatch.setattr("llamamem.server.user_listing.QUICK_SECONDS", -1)

    def found(**query):
        return http.get("/v1/users", params=query).json()

    assert found(q="DAN", limit=2) == {"users": ["Dan", "dana"], "total": 3}
    monkeypatch.setattr(engine, "users", None)
    assert found(q="DAN", after="dana")["users"] == ["danielle"]
    engine.erase("sam")
    engine.add([user("Hi")], "new")
    assert (found(q="sam"), found(q="new")["users"]) == ({"users": [], "total": 0}, ["new"])


def test_health_follows_the_store(http, engine):
    assert http.get("/v1/health").json() == {"ok": True}
    engine.close()
    assert http.get("/v1/health").status_code == 503


def test_the_app_can_be_mounted_in_another(engine):
    outer = FastAPI()
    outer.mount("/memory", create_app(engine))
    with TestClient(outer) as client:
        assert client.get("/memory/").status_code == 200
        assert client.get(f"/memory{DANA}").status_code == 401
        assert client.get(f"/memory{DANA}", headers=bearer("staff")).json()["messages"] == 2
