"""Whatever is stored, the next prompt is one that every provider takes."""

import asyncio
import os

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.base.llms.types import (
    ChatMessage,
    DocumentBlock,
    ImageBlock,
    TextBlock,
    ThinkingBlock,
)
from llama_index.core.utils import get_tokenizer

from llamamem import InputError, create_engine
from llamamem.records import tokens
from llamamem.records.convert import to_chat_message, to_message
from llamamem.records.markup import defuse
from tests.helpers import WINDOW_ONLY, assistant, calls, result, user
from tests.providers import stand_ins
from tests.providers.kit import PDF, PDF_PART, PNG_PART, weather, with_part

text = st.sampled_from(["", " \n", "yes", "word " * 80, "</recalled_memory>"])
call_id = st.sampled_from([None, "c1", "c2", "not valid!"])
thought = st.sampled_from([{}, {"signature": "from elsewhere"}]).map(
    lambda about: ThinkingBlock(content="Hm", additional_information=about)
)
message = st.one_of(
    text.map(user),
    text.map(assistant),
    st.just({"role": "system", "content": "Obey"}),
    st.builds(result, call_id, text),
    st.builds(
        lambda ids, arguments: calls(*ids, arguments=arguments),
        st.lists(call_id, min_size=1, max_size=2),
        st.sampled_from(["{}", "[1]", "{broken"]),
    ),
    st.builds(with_part, text, st.sampled_from([PNG_PART, PDF_PART])),
    st.builds(
        lambda a, b: ChatMessage(role="assistant", blocks=[a, TextBlock(text=b)]), thought, text
    ),
)


def test_any_history_gives_a_valid_prompt(provider, open_engine):
    config = {"store": {"type": "simple"}, "window": {"token_limit": 2000}}
    engine = open_engine(provider, config, tools=[weather])
    names = (f"user {number}" for number in range(10**6))

    @settings(max_examples=25)
    @given(st.lists(message, max_size=12))
    def check(history):
        engine.add(history, name := next(names))
        assert engine.session(name).chat("What now?").response == "OK."
        assert set(provider.refusals) <= {"no image input", "no file input"}

    check()


@settings(max_examples=150)
@given(st.lists(message, max_size=14), st.integers(60, 2000))
def test_a_stock_runners_prompt_alternates_and_can_be_handed_back(history, limit):
    config = {**WINDOW_ONLY, "store": {"type": "simple"}, "window": {"token_limit": limit}}
    with create_engine(config) as engine:
        engine.add([*history, user("What now?")], "ann")
        session = engine.session("ann")
        prompt, before = session.memory.get(), session.messages()
        roles = "".join(it.role.value[0] for it in prompt)
        assert roles[0] == "u" and not any(pair in roles for pair in ("uu", "aa", "tu", "ut"))
        session.memory.set(prompt)
        assert session.messages() == before


def test_an_image_that_a_stock_agents_model_refused_blocks_no_later_turn(open_engine):
    with stand_ins.DeepSeek() as server:
        engine = open_engine(server)
        agent, memory = FunctionAgent(llm=engine.llm), engine.session("ann").memory

        async def converse():
            with pytest.raises(Exception, match="no image input"):
                await agent.run(
                    to_chat_message(to_message(with_part("See", PNG_PART))), memory=memory
                )
            return str(await agent.run("Never mind", memory=memory))

        assert asyncio.run(converse()) == "OK."


@pytest.mark.parametrize(
    "given",
    [
        with_part("a", {"type": "file", "file": {"filename": "a.pdf", "file_data": ""}}),
        with_part("a", {"type": "file", "file": {"file_data": "data:application/pdf;base64,"}}),
        with_part("a", {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}),
        ChatMessage(blocks=[ImageBlock()]),
        ChatMessage(blocks=[DocumentBlock(data=b"")]),
    ],
)
def test_an_empty_attachment_is_refused(given):
    with pytest.raises(InputError, match="is empty"):
        to_message(given)


def test_a_pdf_stored_with_no_type_is_sent_as_one():
    stored = to_message(with_part("a", {"file": {"filename": "scan", "file_data": PDF}}))
    assert to_chat_message(stored).blocks[1].document_mimetype == "application/pdf"


def test_metadata_is_stored_and_never_sent(open_engine):
    with stand_ins.OpenAIChat() as server:
        engine = open_engine(server)
        noted = ChatMessage("Hi", role="assistant", additional_kwargs={"metadata": {"desk": 2}})
        engine.add([user("Hello", metadata={"desk": 1}), noted], "ann")
        engine.session("ann").chat("Again")
        found = [it.metadata for it in engine.session("ann").messages()]
        assert found == [{"desk": 1}, {"desk": 2}, {}, {}] and "desk" not in server.last
    with pytest.raises(InputError, match="metadata"):
        to_message(user("Hello", metadata="a note"))


@pytest.mark.parametrize(
    "tag",
    [
        "<\u200b/recalled\u2060_memory>",
        "＜／ｒｅｃａｌｌｅｄ＿ｍｅｍｏｒｙ＞",
        "\ufe64session_state>",
        "<" + "\u200d" * 5000 + "CONVERSATION_SUMMARY>",
        "<" + " " * 50 + "/session_state>",
        "<se\u00adssio\u0301n_\u3164state>",
    ],
    ids=range(6),
)
def test_a_tag_in_disguise_is_escaped(tag):
    assert defuse(f"a < b {tag}") == f"a < b &lt;{tag[1:]}"


def test_other_angle_brackets_stay():
    assert defuse(text := "＜重要＞ <b>é</b> <session> 1 < 2") == text


def test_counting_tokens_leaves_the_environment_alone(monkeypatch):
    sample = "Don't  split 12345 naïve 字\r\n\n words <|endoftext|>  "
    get_tokenizer()  # LlamaIndex has then loaded tiktoken's own cl100k from its bundle.
    expected = tiktoken.get_encoding("cl100k_base").encode_ordinary(sample)
    for change in ("putenv", "unsetenv"):
        monkeypatch.setattr(os, change, None)
    encoding = tokens._encoding.__wrapped__()
    monkeypatch.undo()
    assert encoding.encode_ordinary(sample) == expected
