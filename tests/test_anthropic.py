"""LlamaIndex's Anthropic model, from the config, against a scripted Messages API on loopback."""

import json

import pytest
from aiohttp import web

from llamamem import ModelError, create_engine
from llamamem.testing.server import LoopbackServer
from tests.helpers import WAYS, WINDOW_ONLY, calls, result, user

TEXT = {"type": "text", "text": "Done"}
PAY = {"type": "tool_use", "id": "toolu_1", "name": "pay", "input": {"amount": 12}}


def as_stream(message):
    (block,), reason = message["content"], message["stop_reason"]
    if block is TEXT:
        start, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
    else:
        start = {**block, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    events = [
        {"type": "message_start", "message": {**message, "content": [], "stop_reason": None}},
        {"type": "content_block_start", "index": 0, "content_block": start},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": message["usage"]},
        {"type": "message_stop"},
    ]
    sent = events if reason else events[:3]
    return "".join(f"event: {it['type']}\ndata: {json.dumps(it)}\n\n" for it in sent)


@pytest.fixture
def claude():
    """The engine, the (block, stop reason) pairs to reply with, and what was asked and paid."""
    replies, requests, paid = [], [], []

    class Messages(LoopbackServer):
        async def respond(self, request):
            requests.append(await request.json())
            (block, reason), streams = replies.pop(0), requests[-1].get("stream")
            message = {"id": "m", "type": "message", "role": "assistant", "content": [block]}
            message |= {"stop_reason": reason, "usage": {"input_tokens": 1, "output_tokens": 1}}
            if streams:
                return web.Response(text=as_stream(message), content_type="text/event-stream")
            return web.json_response(message)

    def pay(amount: int) -> None:
        paid.append(amount)

    with Messages() as server:
        llm = {"class": "llama_index.llms.anthropic.Anthropic", "model": "claude-sonnet-4-5"}
        llm |= {"api_key": "key-1", "base_url": server.url, "max_retries": 0}
        config = {**WINDOW_ONLY, "llm": llm, "store": {"type": "simple"}}
        with create_engine(config, tools=[pay]) as engine:
            yield engine, replies, requests, paid


@pytest.mark.parametrize("way", WAYS)
def test_a_tool_turn_after_history_from_openai(claude, way):
    engine, replies, requests, paid = claude
    engine.add([user(""), calls("c1", arguments='{"claim": 7}'), result("c1", "open")], "a")
    replies += [(PAY, "tool_use"), (TEXT, "end_turn")]
    assert WAYS[way](engine.session("a"), "Pay 12") == "Done"
    assert paid == [12] and not engine.session("a").messages()[-1].cut
    assert all(message["content"] for message in requests[1]["messages"])
    assert requests[1]["messages"][1]["content"][0]["input"] == {"claim": 7}


@pytest.mark.parametrize(
    ("way", "reason"), [("sync", "max_tokens"), ("stream", "max_tokens"), ("stream", None)]
)
def test_a_reply_that_broke_off_is_marked(claude, way, reason):
    engine, replies, _, _ = claude
    replies.append((TEXT, reason))
    WAYS[way](engine.session("a"), "Hi")
    assert [(m.text, m.cut) for m in engine.session("a").messages()][1:] == [("Done", True)]


@pytest.mark.parametrize("way", ["sync", "stream"])
def test_a_cut_call_is_not_run(claude, way):
    engine, replies, _, paid = claude
    replies.append((PAY, "max_tokens"))
    with pytest.raises(ModelError, match="cut off"):
        WAYS[way](engine.session("a"), "Pay 1200")
    assert paid == []
