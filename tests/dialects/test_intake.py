"""`engine.add` on the objects of the real client libraries, and on their dumps."""

import base64
import json
from datetime import UTC, datetime

import anthropic.types
import pytest
from langchain_core import messages as langchain
from langchain_core.load import dumpd
from llama_index.core.llms import ChatMessage, ImageBlock
from openai.types import chat, responses
from pydantic_ai import Agent, BinaryContent, ModelMessagesTypeAdapter
from pydantic_ai import messages as pydantic_ai
from pydantic_ai.models.function import FunctionModel

from llamamem import InputError
from llamamem.dialects.intake import to_messages
from llamamem.records.convert import to_chat_message
from llamamem.records.message import parsed_arguments

PNG = b"\x89PNG\r\n\x1a\n\xff\xfe\xfd\xfb"
PNG_BASE64 = base64.b64encode(PNG).decode()
QUESTION = {"role": "user", "content": "Where?"}
CLAIMS = {"c1": 7, "c2": 8}


def chat_completions():
    calls = [
        {"id": id, "type": "function", "function": {"name": "find", "arguments": f'{{"n": {n}}}'}}
        for id, n in CLAIMS.items()
    ]
    reply = {"role": "assistant", "content": "Paid."}
    choice = {"index": 0, "finish_reason": "stop", "message": reply}
    return [
        QUESTION,
        chat.ChatCompletionMessage(role="assistant", tool_calls=calls),
        *({"role": "tool", "tool_call_id": id, "content": "paid"} for id in CLAIMS),
        chat.ChatCompletion(
            id="r", object="chat.completion", created=1, model="m", choices=[choice]
        ),
    ]


def responses_items():
    text = {"type": "output_text", "text": "Paid.", "annotations": []}
    search = {"type": "search", "query": "claims"}
    return [
        {"role": "user", "content": [{"type": "input_text", "text": "Where?"}]},
        responses.ResponseReasoningItem(id="r", type="reasoning", summary=[]),
        responses.ResponseFunctionWebSearch(
            id="w", type="web_search_call", status="completed", action=search
        ),
        *(
            responses.ResponseFunctionToolCall(
                type="function_call", call_id=id, name="find", arguments=json.dumps({"n": n})
            )
            for id, n in CLAIMS.items()
        ),
        *({"type": "function_call_output", "call_id": id, "output": "paid"} for id in CLAIMS),
        responses.ResponseOutputMessage(
            id="m", type="message", role="assistant", status="completed", content=[text]
        ),
    ]


def anthropic_messages():
    thought = anthropic.types.ThinkingBlock(type="thinking", thinking="Hmm", signature="s")
    uses = [
        anthropic.types.ToolUseBlock(type="tool_use", id=id, name="find", input={"n": n})
        for id, n in CLAIMS.items()
    ]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "paid"} for id in CLAIMS]
    return [
        QUESTION,
        {"role": "assistant", "content": [thought, *uses]},
        {"role": "user", "content": results},
        anthropic.types.Message(
            id="m",
            type="message",
            role="assistant",
            model="claude",
            content=[thought, {"type": "text", "text": "Paid."}],
            usage={"input_tokens": 1, "output_tokens": 1},
        ),
    ]


def langchain_messages():
    calls = [{"name": "find", "args": {"n": n}, "id": id} for id, n in CLAIMS.items()]
    return [
        langchain.HumanMessage("Where?"),
        langchain.AIMessage("", tool_calls=calls),
        *(langchain.ToolMessage("paid", tool_call_id=id) for id in CLAIMS),
        langchain.AIMessageChunk([{"type": "reasoning", "reasoning": "Hmm"}, "Paid."]),
    ]


def pydantic_ai_messages():
    def model(messages, info):
        calls = [pydantic_ai.ToolCallPart("find", {"n": n}, id) for id, n in CLAIMS.items()]
        answer = [pydantic_ai.ThinkingPart("Hmm"), pydantic_ai.TextPart("Paid.")]
        return pydantic_ai.ModelResponse(calls if len(messages) == 1 else answer)

    def find(n: int) -> str:
        return "paid"

    return Agent(FunctionModel(model), tools=[find]).run_sync("Where?").all_messages()


def dumped(items):
    return json.loads(json.dumps(items, default=lambda it: it.model_dump()))


HISTORIES = {
    "chat completions": chat_completions,
    "chat completions, dumped": lambda: dumped(chat_completions()),
    "responses": responses_items,
    "responses, dumped": lambda: dumped(responses_items()),
    "anthropic": anthropic_messages,
    "anthropic, dumped": lambda: dumped(anthropic_messages()),
    "langchain": langchain_messages,
    "langchain, dumped": lambda: dumped(langchain_messages()),
    "langchain, to dict": lambda: langchain.messages_to_dict(langchain_messages()),
    "langchain, dumpd": lambda: dumpd(langchain_messages()),
    "pydantic-ai": pydantic_ai_messages,
    "pydantic-ai, dumped": lambda: json.loads(
        ModelMessagesTypeAdapter.dump_json(pydantic_ai_messages())
    ),
}


@pytest.fixture
def engine(make_memory_engine):
    return make_memory_engine({"recall": {"enabled": False}})


@pytest.mark.parametrize("name", HISTORIES)
def test_every_library_gives_the_same_records(engine, name):
    engine.add(HISTORIES[name](), "u")
    question, step, *results, answer = engine.session("u").messages()
    assert (question.role, question.text) == ("user", "Where?")
    assert step.blocks == step.tool_calls
    assert {it["tool_call_id"]: parsed_arguments(it)["n"] for it in step.tool_calls} == CLAIMS
    assert [(it.role, it.tool_call_id, it.text) for it in results] == [
        ("tool", id, "paid") for id in CLAIMS
    ]
    assert (answer.role, answer.text, len(answer.blocks)) == ("assistant", "Paid.", 1)


def test_a_custom_tool_call_keeps_its_text_in_both_apis():
    custom = {"name": "sql", "input": "SELECT 1"}
    item = responses.ResponseCustomToolCall(type="custom_tool_call", call_id="c", **custom)
    message = chat.ChatCompletionMessage(
        role="assistant", tool_calls=[{"id": "c", "type": "custom", "custom": custom}]
    )
    for given in (item, message):
        (record,) = to_messages([given])
        assert parsed_arguments(record.tool_calls[0]) == {"input": "SELECT 1"}


def test_each_record_of_an_item_keeps_its_time_and_metadata():
    results = [{"type": "tool_result", "tool_use_id": "c", "content": "paid"}, "Thanks"]
    details = {"timestamp": "2025-05-01", "metadata": {"channel": "web"}}
    records = to_messages([{"role": "user", "content": results, **details}])
    assert [it.metadata for it in records] == [{"channel": "web"}] * 2
    assert [it.timestamp for it in records] == [datetime(2025, 5, 1, tzinfo=UTC)] * 2


@pytest.mark.parametrize(
    "message",
    [
        pydantic_ai.ModelRequest(
            [pydantic_ai.UserPromptPart([BinaryContent(PNG, media_type="image/png")])]
        ),
        langchain.HumanMessage([{"type": "image", "base64": PNG_BASE64, "mime_type": "image/png"}]),
        {
            "role": "user",
            "content": [
                {"type": "image", "source": {"media_type": "image/png", "data": PNG_BASE64}}
            ],
        },
    ],
    ids=["pydantic-ai", "langchain", "anthropic"],
)
def test_an_image_keeps_its_bytes(message):
    (record,) = to_messages([message])
    assert to_chat_message(record).blocks[0].resolve_image().read() == PNG


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"role": "human", "content": "Hi"}, "the role 'human'"),
        ({"role": "user", "text": "Hi"}, "needs `content`"),
        ({"role": "user", "content": [{"type": "hologram"}]}, "'hologram' cannot be stored"),
        ({"role": "user", "content": 7}, "`content` is a string"),
        ({"type": "function_call", "call_id": "c"}, "needs `name`"),
        (langchain.RemoveMessage("id"), "the role"),
        ("Hi", "not str"),
    ],
)
def test_a_bad_message_is_named_and_nothing_is_stored(engine, bad, cause):
    with pytest.raises(InputError, match=f"^message 2: .*{cause}"):
        engine.add([QUESTION, bad], "u")
    assert engine.users() == []


def test_one_message_is_not_taken_for_a_list_of_its_fields():
    with pytest.raises(InputError, match="takes a list"):
        to_messages(langchain.HumanMessage("Hi"))


@pytest.mark.parametrize("url", ["https://example.invalid/a.png", "file:///tmp/a.png", "a.png"])
def test_untrusted_messages_cannot_point_at_a_file_or_a_url(url):
    image = {"type": "image", "source": {"type": "url", "url": url}}
    prompt = {"part_kind": "user-prompt", "content": [{"kind": "image-url", "url": url}]}
    for message in (
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]},
        {"role": "user", "content": [{"type": "input_image", "image_url": url}]},
        {"role": "user", "content": [{"type": "tool_result", "content": [image]}]},
        {"type": "human", "content": [{"type": "image", "url": url}]},
        {"kind": "request", "parts": [prompt]},
    ):
        with pytest.raises(InputError, match=r"^message 1: "):
            to_messages([message], untrusted=True)


def test_untrusted_messages_may_hold_their_own_bytes_but_no_path(tmp_path):
    inline = {"role": "user", "content": [{"image_url": f"data:image/png;base64,{PNG_BASE64}"}]}
    assert to_messages([inline], untrusted=True)[0].blocks[0]["block_type"] == "image"
    (path := tmp_path / "a.png").write_bytes(PNG)
    message = ChatMessage(blocks=[ImageBlock(path=path)])
    for given in (message, message.model_dump(mode="json")):
        with pytest.raises(InputError, match=r"^message 1: "):
            to_messages([given], untrusted=True)
