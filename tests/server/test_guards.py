"""Tokens and their limits, odd ids, and bad input."""

import itertools
import json
import re

import pytest
import schemathesis
from aiohttp import web
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from schemathesis.specs.openapi.checks import positive_data_acceptance

from llamamem import ConfigError
from llamamem.config import load_config
from llamamem.server import create_app
from llamamem.testing.server import LoopbackServer
from tests.helpers import calls, result, user
from tests.server.conftest import bearer, path

JUNE = path("dana", "june")
HELLO = {"messages": [user("Hello")]}
# For each route that takes a body, by the last part of its path.
BODIES = {
    "messages": HELLO,
    "context": {"question": "Hello"},
    "preview": {"question": "Hello"},
    "search": {"query": "Hello"},
    "chat": {"message": "Hello"},
    "reply": {"message": "Hello"},
    "facts": {"text": "Likes tea"},
    "forget": {"about": "Hello"},
    "june": {"title": "Hello"},
}
READING_POSTS = ("context", "preview", "search")


def statuses(http, headers, user_id="dana", **params):
    """The status of a valid request to every route in the OpenAPI description."""
    found = {}
    for template, methods in http.get("/openapi.json").json()["paths"].items():
        target = template.format(user=user_id, session="june", id="none")
        for method in map(str.upper, methods):
            body = BODIES.get(target.rpartition("/")[2]) if method != "GET" else None
            response = http.request(method, target, headers=headers, json=body, params=params)
            found[method, template] = response.status_code
    return found


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer wrong", "Basic secret-staff"])
def test_every_route_needs_a_token(http, header):
    assert set(statuses(http, {"authorization": header}).values()) == {401}
    assert http.post("/mcp", headers={"authorization": header}).status_code == 401


def test_a_users_token_reaches_no_other_user_or_tenant(http):
    for (_, template), status in statuses(http, bearer("dana"), "sam").items():
        assert status == (200 if template in ("/v1/health", "/v1/token") else 403), template
    for name in ("dana", "acme"):
        assert set(statuses(http, bearer(name), tenant="other").values()) == {403}
    for route in ("context", "preview", "chat", "reply"):
        for shared, status in ((["house"], 200), (["house", "sam"], 403)):
            body = BODIES[route] | {"shared": shared}
            assert (
                http.post(f"{JUNE}/{route}", json=body, headers=bearer("dana")).status_code
                == status
            )


def test_a_read_only_token_changes_nothing(http, engine):
    engine.add([user("Hello")], "dana", "june")
    for (method, template), status in statuses(http, bearer("auditor")).items():
        assert (status != 403) == (method == "GET" or template.endswith(READING_POSTS)), template
    assert [it.text for it in engine.session("dana", "june").messages()] == ["Hello"]


def test_a_tenants_token_acts_in_its_tenant(http, engine):
    http.post(f"{JUNE}/messages", json=HELLO, headers=bearer("acme"))
    assert (engine.users(), engine.tenant("acme").users()) == ([], ["dana"])
    assert http.get("/v1/users").json()["users"] == []
    assert http.get("/v1/users?tenant=acme").json()["users"] == ["dana"]
    assert http.get(path("dana"), headers=bearer("dana")).json()["messages"] == 0
    assert http.get(path("dana"), headers=bearer("acme-dana")).json()["messages"] == 1


def test_any_id_is_safe_in_a_path(http, engine):
    awkward = [
        "",
        ".",
        "..",
        "=",
        "=.",
        "a/b",
        "a%2Fb",
        "a/sessions/b",
        "?#",
        " ",
        "\0\n",
        "\ud83d",
    ]

    def check(name):
        assert http.post(f"{path(name, name)}/messages", json=HELLO).status_code == 200
        assert engine.users() == http.get("/v1/users").json()["users"] == [name]
        assert http.get(f"{path(name)}/sessions").json()[0]["session_id"] == name
        found = http.post(f"{path(name, 'other')}/context", json={"question": "Hello"})
        assert found.status_code == http.get(f"{path(name)}/export").status_code == 200
        assert http.delete(path(name)).json()["messages"] == 1

    for name in awkward:
        check(name)
    settings(max_examples=15)(given(st.text())(check))()


def test_a_slip_in_the_url_erases_nothing(http, engine):
    engine.add([user("Hello")], "dana")
    for target in ("/", "/sessions/", "?dry_run=true", "?tenat=acme"):
        response = http.delete(f"/v1/users/dana{target}")
        assert response.status_code in (400, 404, 405)
    for session in ("..", ".", ""):
        assert http.post(f"/v1/users/dana/sessions/{session}/erase").status_code in (404, 405)
    assert engine.users() == ["dana"]
    assert http.put(path("dana")).headers["allow"] == "GET, DELETE"


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("messages", b"{", 422, "JSON"),
        ("messages", b"\xff", 400, "parsing"),
        ("messages", b"[" * 50_000, 422, "JSON"),
        ("messages", {"mesages": []}, 422, "messages: Field required"),
        (
            "messages",
            {"messages": [user("Fine"), {"role": "king", "content": "x"}]},
            400,
            "2:.*king",
        ),
        ("messages", {"messages": [user("x", metadata={"a": float("nan")})]}, 400, "JSON values"),
        ("messages", {"messages": [user("x" * 100_000)]}, 413, "over 100,000 bytes"),
        ("messages", {"messages": [user("x", metadata={"responses_items": []})]}, 400, "reserved"),
        ("messages", HELLO | {"fence": "x"}, 400, "fence"),
        ("context", {"question": 5}, 422, "question"),
        ("context", {"question": "x", "timezone": "../../etc/passwd"}, 400, "time zone"),
        ("context", {"question": "x", "now": "soon"}, 400, "ISO 8601"),
        ("context", {"question": "x", "now": "0001-01-01T00:00+14:00"}, 400, "time"),
        ("chat", {}, 400, "either"),
        ("chat", {"decisions": [{"call_id": "x", "approve": "no"}]}, 422, "approve"),
        ("chat", {"decisions": [{"call_id": "x", "approve": True}]}, 400, "not waiting"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_input_is_refused_with_its_cause(http, engine, route, body, status, cause):
    content = body if isinstance(body, bytes) else json.dumps(body)
    headers = {"content-type": "application/json"}
    response = http.post(f"{JUNE}/{route}", content=content, headers=headers)
    assert (response.status_code, engine.users()) == (status, [])
    assert re.search(cause, response.json()["detail"])


WORDS = """user assistant tool system text image image_url input_audio file tool_use tool_result
function_call function_call_output human ai model request data:image/png;base64,AAAA AAAA"""
KEYS = """role content type text name id call_id tool_call_id tool_calls function arguments output
input image_url url file file_data filename input_audio data format source media_type parts kind
timestamp metadata refusal choices message tool_use_id"""
keys = st.sampled_from(KEYS.split())
values = st.recursive(
    st.sampled_from([*WORDS.split(), "", "\ud83d", "\0", None, True, 7, 1e30, 10**30]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)
SHAPES = [
    user("Hello"),
    calls("c1"),
    result("c1", "Done"),
    user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]),
    user([{"type": "file", "file": {"file_data": "AAAA", "filename": "a.txt"}}]),
    user([{"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}]),
    user([{"type": "tool_result", "tool_use_id": "c1", "content": "Done"}]),
    {"type": "function_call", "call_id": "c1", "name": "look_up", "arguments": "{}"},
    {"type": "ai", "content": "Hello", "tool_calls": [{"name": "look_up", "args": {}}]},
    {"role": "model", "parts": [{"function_call": {"name": "look_up", "args": {}}}]},
]


def damaged(value):
    """`value`, with one part of it replaced or added."""
    if isinstance(value, list):
        return values | damaged(value[0]).map(lambda it: [it])
    if not isinstance(value, dict):
        return values
    changes = [damaged(it).map(lambda new, key=key: {key: new}) for key, it in value.items()]
    added = st.dictionaries(keys, values, max_size=1)
    return st.one_of(*changes, added).map(lambda change: value | change)


def test_a_damaged_message_is_refused_or_else_does_no_harm(http):
    numbers = itertools.count()

    def send(method, target, body=None):
        headers = {"content-type": "application/json"}
        content = body and json.dumps(body)
        return http.request(method, target, content=content, headers=headers).status_code

    @settings(max_examples=100, phases=[Phase.generate])
    @given(st.one_of(*map(damaged, SHAPES)))
    def check(message):
        session = path(f"user-{next(numbers)}", "june")
        status = send("POST", f"{session}/messages", {"messages": [user("Hi"), message]})
        assert status in (200, 400)
        if status == 200:
            assert send("GET", f"{session}/messages") == 200
            assert send("POST", f"{session}/context", BODIES["context"]) == 200
            assert send("POST", f"{session}/reply", BODIES["reply"]) == 200

    check()


def test_a_body_of_unstated_length_is_limited_too(http):
    headers = {"content-type": "application/json"}
    chunks = iter([b" " * 60_000] * 2)
    assert http.post(f"{JUNE}/messages", content=chunks, headers=headers).status_code == 413
    assert "Content-Type" in http.post(f"{JUNE}/messages", content=json.dumps(HELLO)).text
    assert http.get("/v1/users/%ff").status_code == 400


def test_no_request_makes_the_server_read_a_file_or_a_url(http, engine, tmp_path, scripted_llm):
    class Watcher(LoopbackServer):
        visits = 0

        async def respond(self, request):
            self.visits += 1
            return web.Response(text="private")

    (file := tmp_path / "private.txt").write_text("private")
    with Watcher() as watcher:
        for place in (watcher.url, file.as_uri(), str(file)):
            parts = [
                {"type": "image_url", "image_url": {"url": place}},
                {"type": "input_image", "image_url": place},
                {"type": "input_file", "file_url": place},
                {"type": "image", "source": {"type": "url", "url": place}},
                {"type": "document", "source": {"type": "url", "url": place}},
                {"block_type": "document", "path": place},
            ]
            for part in parts:
                messages = [user([part]), {"role": "user", "blocks": [part]}]
                bodies = [("messages", {"messages": [it]}) for it in messages]
                for route, body in [
                    *bodies,
                    *((it, {"message": [part]}) for it in ("chat", "reply")),
                ]:
                    assert http.post(f"{JUNE}/{route}", json=body).status_code == 400, part
        assert (watcher.visits, engine.users(), scripted_llm.prompts) == (0, [], [])
    photo = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    assert http.post(f"{JUNE}/reply", json={"message": [photo]}).status_code == 200
    assert http.get(f"{JUNE}/messages").json()[0]["attachments"] == ["image"]


def test_tokens_are_checked_at_the_start_and_never_shown(make_memory_engine):
    with pytest.raises(ConfigError, match="needs a token"):
        create_app(make_memory_engine())
    twice = {"server": {"tokens": {name: {"token": "hush"} for name in "ab"}}}
    with pytest.raises(ConfigError, match="a and b are the same"):
        create_app(make_memory_engine(twice))
    assert "hush" not in repr(load_config(twice)) + load_config(twice).model_dump_json()
    for token in ("hush", {"token": "hush hush"}, {"token": ""}, {"token": "hush", "usr": "dana"}):
        with pytest.raises(ConfigError, match=r"server\.tokens\.a") as caught:
            load_config({"server": {"tokens": {"a": token}}})
        assert "hush" not in str(caught.value)


def test_generated_requests_get_the_answers_that_openapi_describes(url, engine, workplace):
    engine.add([user("Hello")], "dana", "june")
    schema = schemathesis.openapi.from_url(f"{url}/openapi.json")
    schema.config.generation.update(with_security_parameters=False)
    # The engine refuses much that fits the schema, such as an unknown role or time zone.
    excluded = [positive_data_acceptance]
    for operation in (it.ok() for it in schema.get_all_operations()):
        modes = schemathesis.GenerationMode
        strategy = st.one_of([operation.as_strategy(generation_mode=it) for it in modes])

        @settings(max_examples=15, phases=[Phase.generate])
        @given(strategy)
        def check(case):
            case.call_and_validate(headers=bearer("staff"), excluded_checks=excluded, timeout=60)

        check()
